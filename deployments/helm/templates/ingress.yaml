{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- $web := list $ingress.host }}
{{- with $ingress.previewDomain }}
{{- $web = append $web (printf "*.%s" .) }}
{{- end }}
{{- /* The gateway takes all HTTP/2 for gRPC, and a controller speaks one version to each backend. */}}
{{- $all := list (dict "role" "gateway" "hosts" $web "annotations" $ingress.annotations) }}
{{- with $ingress.grpcHost }}
{{- $all = append $all (dict "role" "grpc" "hosts" (list .) "annotations" $ingress.grpcAnnotations) }}
{{- end }}
{{- range $one := $all }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "airlock.metadata" (list $ $one.role) | nindent 2 }}
  annotations: {{ toJson $one.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {secretName: {{ . | quote }}, hosts: {{ toJson $one.hosts }}}
  {{- end }}
  rules:
    {{- range $one.hosts }}
    - host: {{ . | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-gateway, port: {name: api}}
    {{- end }}
{{- end }}
{{- end }}
