{{- range $role := list "gateway" "scheduler" "broker" "builder" "worker" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "airlock.metadata" (list $ $role) | nindent 2 }}
  annotations: {{ toJson (dig $role dict $.Values.serviceAccountAnnotations) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: airlock:{{ .Release.Namespace }}:{{ .Release.Name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-scheduler, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "airlock.metadata" (list $ "broker") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ .Release.Name }}-master-keys]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "airlock.metadata" (list $ "broker") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-broker}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-broker, namespace: {{ .Release.Namespace | quote }}}
