{{- if .Values.networkPolicy.enabled }}
{{- /* For each role, who may call each of its ports. The gateway's API is open to all. */}}
{{- $members := list "gateway" "broker" "builder" "worker" }}
{{- $callers := dict
  "gateway" dict
  "scheduler" (dict "7701" $members "7705" $members)
  "broker" (dict "7702" (list "gateway" "scheduler" "worker") "7703" (list "worker"))
  "builder" dict
  "worker" (dict "7704" (list "gateway" "builder"))
  "postgres" (dict "5432" (list "scheduler" "broker"))
  "nats" (dict "4222" (list "scheduler" "worker"))
  "store" (dict "8333" (list "scheduler" "worker")) }}
{{- range $role, $ports := $callers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "airlock.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "airlock.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $role "gateway" }}
    - ports: [{port: 7700}]
    {{- end }}
    {{- range $port, $from := $ports }}
    - ports: [{port: {{ $port }}}]
      from:
        {{- range $from }}
        - podSelector:
            matchLabels:
              {{- include "airlock.selector" (list $ .) | nindent 14 }}
        {{- end }}
    {{- end }}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - ports: [{port: 7710}, {port: 7711}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
