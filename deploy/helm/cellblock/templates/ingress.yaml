{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "ingress.host is needed" .host }}
{{- $portsHost := printf "*.%s" .portsDomain }}
{{- if and .portsDomain (ne (empty .tlsSecretName) (empty .portsTlsSecretName)) }}
{{- fail "Set both ingress.tlsSecretName and ingress.portsTlsSecretName, or neither: ports have the server's scheme" }}
{{- end }}
{{- $backend := dict "service" (dict "name" (include "cellblock.fullname" $) "port" (dict "name" "http")) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "cellblock.metadata" $ | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote .tlsSecretName }}}
    {{- if .portsDomain }}
    - {hosts: [{{ quote $portsHost }}], secretName: {{ quote .portsTlsSecretName }}}
    {{- end }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: {{ $.Values.settings.base_path | default "/" | quote }}
            pathType: Prefix
            backend: {{ toJson $backend }}
    {{- if .portsDomain }}
    - host: {{ quote $portsHost }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {{ toJson $backend }}
    {{- end }}
{{- end }}
{{- end }}
