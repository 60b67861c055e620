"""The Kubernetes backend: a pod for each sandbox, under a RuntimeClass that gives it a kernel of its own."""
