apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cellblock.metadata" . | nindent 2 }}
data:
  cellblock.toml: |
    {{- include "cellblock.settings" . | trim | nindent 4 }}
