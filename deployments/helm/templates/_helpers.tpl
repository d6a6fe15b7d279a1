{{/* Those that take a role are called with a list: (list $ "gateway"). */}}

{{- define "airlock.selector" -}}
{{- $ := index . 0 -}}
app.kubernetes.io/name: airlock
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "airlock.metadata" -}}
{{- $ := index . 0 -}}
name: {{ $.Release.Name }}-{{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "airlock.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* The part of a pod's spec that all but the workers share. */}}
{{- define "airlock.controlPod" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
nodeSelector: {{ toJson .Values.controlPlane.nodeSelector }}
tolerations: {{ toJson .Values.controlPlane.tolerations }}
securityContext:
  fsGroup: 65534
  # Postgres refuses a folder that its group can write, as a change at each start would leave it.
  fsGroupChangePolicy: OnRootMismatch
{{- end }}

{{- define "airlock.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A volume "keys" with some files of the release's keys. Takes a list of the root and their names. */}}
{{- define "airlock.keys" -}}
- name: keys
  secret:
    secretName: {{ (first .).Release.Name }}-keys
    defaultMode: 0440
    items:
      {{- range rest . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}

{{/* The volume "join", with which a pod proves its role, and knows a scheduler. */}}
{{- define "airlock.joinVolume" -}}
- name: join
  projected:
    sources:
      - serviceAccountToken: {audience: airlock, expirationSeconds: 600, path: token}
      - secret:
          name: {{ .Release.Name }}-workers
          items: [{key: ca.pem, path: ca.pem}]
{{- end }}

{{- define "airlock.egressCAVolume" -}}
{{- with .Values.egressCASecret -}}
- name: egress-ca
  secret: {secretName: {{ . | quote }}}
{{- end }}
{{- end }}

{{- define "airlock.egressCAMount" -}}
{{- if .Values.egressCASecret -}}
- {name: egress-ca, mountPath: /egress-ca, readOnly: true}
{{- end }}
{{- end }}

{{- define "airlock.probes" -}}
readinessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 3
  timeoutSeconds: 5
{{- end }}

{{/* An outage of what a service depends on makes it unready. Only one that does not answer at all is restarted. */}}
{{- define "airlock.liveness" -}}
livenessProbe:
  httpGet: {path: /metrics, port: {{ . }}}
  periodSeconds: 20
  timeoutSeconds: 15
  failureThreshold: 6
{{- end }}
