{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "airlock.metadata" (list $ "metrics") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: airlock
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: metrics
    - port: egress-metrics
{{- end }}
