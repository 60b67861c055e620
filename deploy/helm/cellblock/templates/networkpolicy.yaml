{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if and (or $.Values.ingress.enabled (ne $.Values.service.type "ClusterIP")) (not .clients) }}
{{- fail "networkPolicy.clients is empty, so nothing outside this namespace could connect. Name your ingress controller or your clients there" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "cellblock.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cellblock.selectorLabels" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8888}]
      from:
        - podSelector:
            matchExpressions: [{key: cellblock.sandbox, operator: DoesNotExist}]
        {{- with .clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- with .egress }}
  egress:
    - ports: [{port: 8888}]
      to:
        - podSelector:
            matchLabels:
              {{- include "cellblock.selectorLabels" $ | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
