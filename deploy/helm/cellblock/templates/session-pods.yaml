{{- if eq .Values.backend "kubernetes" }}
{{- $settings := .Values.settings }}
{{- $class := required "The kubernetes backend needs settings.runtime_class: a RuntimeClass that isolates its pods, such as gVisor's" $settings.runtime_class }}
{{- $_ := required "The kubernetes backend needs settings.kubernetes_images, such as {default: team/kernel:1}" $settings.kubernetes_images }}
{{- $labels := include "cellblock.labels" . | fromYaml }}
{{- /* These can lie outside the release's namespace, so their name says which that is. */}}
{{- $name := printf "%s.%s.sessions" .Release.Namespace (include "cellblock.fullname" .) }}
{{- $global := dict "name" $name "labels" $labels }}
{{- $local := merge (dict "namespace" ($settings.kubernetes_namespace | default .Release.Namespace)) $global }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "cellblock.fullname" .) "namespace" .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $local | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, get, list, watch]}
  - {apiGroups: [""], resources: [pods/attach], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $local | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{{ toJson $account }}]
---
# A node checks at start that the class does not share the machine's kernel.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- toYaml $global | nindent 2 }}
rules:
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [{{ quote $class }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- toYaml $global | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{{ toJson $account }}]
---
# A session's pod needs no network: its link runs over attach. networkPolicy.enabled does not turn this off.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- toYaml $local | nindent 2 }}
spec:
  podSelector:
    matchExpressions: [{key: cellblock.sandbox, operator: Exists}]
  policyTypes: [Ingress, Egress]
{{- end }}
