{{- $name := include "cellblock.fullname" . }}
{{- $labels := merge (include "cellblock.labels" . | fromYaml) .Values.monitoring.labels }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "cellblock.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.monitoring.interval }}
      authorization:
        credentials:
          name: {{ .Values.operatorToken.secretName | quote }}
          key: {{ .Values.operatorToken.key | quote }}
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- $own := printf "job=%q, namespace=%q" $name .Release.Namespace }}
  {{- .Files.Get "monitoring/alerts.yml" | replace `job="cellblock"` $own | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $own := dict "name" (printf "%s-grafana" $name) "labels" (dict "grafana_dashboard" "1") }}
  {{- merge $own $metadata | toYaml | nindent 2 }}
data:
  cellblock.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
