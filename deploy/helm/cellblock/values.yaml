# docs/kubernetes.md has an example. No value is a secret: each secret is named by its Secret.

# Build it from images/server.Dockerfile.
image:
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

operatorToken:
  secretName: cellblock
  key: operator-token
# A URL such as postgresql://user:password@host/database.
database:
  secretName: cellblock
  key: database-url
# Each entry is a key file, such as 1.key.
keys:
  secretName: cellblock-keys
objectStore:
  # s3://bucket/prefix, gs://bucket, az://container, or file:// and a volume that all pods share.
  url: ""
  # Each entry becomes a variable, such as AWS_ACCESS_KEY_ID. Leave it empty if the service account has an identity.
  secretName: ""

# runsc: each pod is privileged, and runs many gVisor sandboxes. Sessions move with their memory.
# kubernetes: no pod is privileged, and each session is a pod. Sessions move with their files.
# It needs the settings runtime_class and kubernetes_images: see docs/kubernetes-backend.md.
backend: runsc

# The settings of docs/reference/settings.md, such as `pool_size: 4`.
settings: {}

replicaCount: 2
# Sessions may use four fifths of the memory limit. A CPU limit must be at least the setting max_cpus.
resources:
  requests:
    cpu: "1"
    memory: 8Gi
    ephemeral-storage: 10Gi
  limits:
    memory: 8Gi

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Percentages of the requests. 0 turns one off.
  targetCPUUtilization: 70
  targetMemoryUtilization: 60
  # Each pod that goes moves its sessions, so they go one by one.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# How long a new pod may take to answer. The first builds the default image, and the others wait for that.
startupSeconds: 1800
# How long a stopping pod goes on as usual, while the Service stops sending it requests.
preStopSeconds: 5
# How long it then has to move its sessions.
terminationGracePeriodSeconds: 900

service:
  type: ClusterIP
  port: 8888
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Sessions' ports are served on names under it. Use a domain that has nothing else of yours.
  portsDomain: ""
  # A wildcard certificate for those names.
  portsTlsSecretName: ""
  # Any controller must pass WebSockets, wait as long as a cell runs, and buffer nothing. URLs can hold tokens.
  annotations:
    nginx.ingress.kubernetes.io/proxy-read-timeout: "7200"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "7200"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/enable-access-log: "false"

networkPolicy:
  enabled: true
  # Peers that may connect, besides the pods of this namespace: your ingress controller, Prometheus and applications.
  clients: []
  # If there are rules here, nodes reach only these, DNS and each other.
  egress: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap that Grafana's sidecar finds.
  dashboard: false
  interval: 30s
  # For all three, as your Prometheus may select by them.
  labels: {}

serviceAccount:
  annotations: {}

fullnameOverride: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# By default, pods are spread over machines where that is possible.
topologySpreadConstraints: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
