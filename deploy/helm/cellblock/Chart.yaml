apiVersion: v2
name: cellblock
description: A self-hosted, stateful code interpreter, as one service over any number of nodes
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
