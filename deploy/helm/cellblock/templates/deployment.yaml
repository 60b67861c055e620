{{- $isUnprivileged := eq .Values.backend "kubernetes" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cellblock.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  # A new pod is ready before an old one stops, so that its sessions have somewhere to go.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "cellblock.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "cellblock.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ include "cellblock.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "cellblock.fullname" . }}
      # A Service named cellblock would set CELLBLOCK_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.terminationGracePeriodSeconds }}
      {{- range $name, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- if $isUnprivileged }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "cellblock.selectorLabels" . | nindent 14 }}
        {{- end }}
      containers:
        - name: cellblock
          {{- $repository := required "image.repository is needed: build and push images/server.Dockerfile" .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- if $isUnprivileged }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            {{- else }}
            # gVisor needs namespaces, mounts, cgroups and an unmasked /proc.
            privileged: true
            {{- end }}
          ports:
            - {name: http, containerPort: 8888}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: CELLBLOCK_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: CELLBLOCK_NODE_URL, value: "http://$(POD_IP):8888"}
            - {name: CELLBLOCK_CONFIG, value: /etc/cellblock/settings/cellblock.toml}
            - {name: CELLBLOCK_KEYS_DIR, value: /etc/cellblock/keys}
            - name: CELLBLOCK_OPERATOR_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.operatorToken.secretName | quote }}
                  key: {{ .Values.operatorToken.key | quote }}
            - name: CELLBLOCK_CLUSTER_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.database.secretName | quote }}
                  key: {{ .Values.database.key | quote }}
            {{- if $isUnprivileged }}
            - {name: HOME, value: /tmp}
            {{- if eq (.Values.settings.kubernetes_namespace | default .Release.Namespace) .Release.Namespace }}
            - name: CELLBLOCK_KUBERNETES_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.objectStore.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: {{ int .Values.startupSeconds }}
          # Patient, since a restart costs the variables of every session that is awake.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          # The drain itself follows, on SIGTERM.
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote .Values.preStopSeconds }}]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: staging, mountPath: /dev/shm}
            - {name: settings, mountPath: /etc/cellblock/settings, readOnly: true}
            - {name: keys, mountPath: /etc/cellblock/keys, readOnly: true}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # Only a cache.
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: staging
          emptyDir: {medium: Memory}
        - name: settings
          configMap: {name: {{ include "cellblock.fullname" . }}}
        - name: keys
          secret: {secretName: {{ quote .Values.keys.secretName }}, defaultMode: 256}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
