{{- define "cellblock.fullname" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "cellblock.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: node
{{- end }}

{{- define "cellblock.labels" -}}
{{ include "cellblock.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "cellblock.metadata" -}}
name: {{ include "cellblock.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "cellblock.labels" . | nindent 2 }}
{{- end }}

{{/* A file and not variables, as the server refuses a misspelt name only in a file. */}}
{{- define "cellblock.settings" -}}
{{- $settings := dict "backend" .Values.backend -}}
{{- $_ := set $settings "object_store_url" (required "objectStore.url is needed, such as s3://bucket/prefix" .Values.objectStore.url) -}}
{{- if eq .Values.backend "kubernetes" -}}
{{- $secrets := list -}}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end -}}
{{- with $secrets }}{{ $_ := set $settings "kubernetes_pull_secrets" . }}{{ end -}}
{{- end -}}
{{- with .Values.ingress -}}
{{- if .enabled -}}
{{- $scheme := empty .tlsSecretName | ternary "http" "https" -}}
{{- $_ := set $settings "public_url" (printf "%s://%s%s" $scheme .host ($.Values.settings.base_path | default "")) -}}
{{- with .portsDomain }}{{ $_ := set $settings "ports_domain" . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- range $name, $value := mergeOverwrite $settings .Values.settings }}
{{- if not (kindIs "invalid" $value) }}{{ printf "%s = %s\n" $name (include "cellblock.toml" $value) }}{{ end }}
{{- end }}
{{- end }}

{{/* Helm's toToml writes 512 as 512.0, which a limit may not be. */}}
{{- define "cellblock.toml" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . }}{{ $parts = append $parts (printf "%s = %s" (toJson $key) (include "cellblock.toml" $value)) }}{{ end -}}
{{- printf "{%s}" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
{{- range . }}{{ $parts = append $parts (include "cellblock.toml" .) }}{{ end -}}
{{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
{{- toJson . -}}
{{- end -}}
{{- end }}
