{{/* A role's settings: ours, then the user's for all, then the user's for the role. Takes (list $ ROLE). */}}
{{- define "airlock.env" -}}
{{- $ := index . 0 }}
{{- $role := index . 1 }}
{{- $name := $.Release.Name }}
{{- $env := dict
  "AIRLOCK_SCHEDULER_ADDRESS" (printf "%s-scheduler:7701" $name)
  "AIRLOCK_BROKER_ADDRESS" (printf "%s-broker:7702" $name)
  "AIRLOCK_METRICS_LISTEN" ":7710" }}
{{- if has $role (list "gateway" "broker" "builder" "worker") }}
  {{- $_ := set $env "AIRLOCK_IDENTITY_FILE" "/own/identity.pem" }}
  {{- $_ := set $env "AIRLOCK_JOIN_ADDRESS" (printf "%s-scheduler:7705" $name) }}
  {{- $_ := set $env "AIRLOCK_JOIN_TOKEN_FILE" "/join/token" }}
  {{- $_ := set $env "AIRLOCK_JOIN_CA_FILE" "/join/ca.pem" }}
{{- end }}
{{- if has $role (list "scheduler" "worker") }}
  {{- $_ := set $env "AIRLOCK_NATS_URL" ($.Values.nats.url | default (printf "tls://%s-nats:4222" $name)) }}
  {{- $included := printf "s3://airlock?endpoint=http://%s-store:8333" $name }}
  {{- $_ := set $env "AIRLOCK_BLOB_URL" ($.Values.store.url | default $included) }}
{{- end }}
{{- if and $.Values.egressCASecret (has $role (list "egress" "broker" "builder")) }}
  {{- $_ := set $env "AIRLOCK_EGRESS_CA_FILE" "/egress-ca/ca.pem" }}
{{- end }}
{{- $own := include (printf "airlock.env.%s" $role) $ | fromYaml }}
{{- range $given := list $own $.Values.env (get $.Values $role).env }}
  {{- range $key, $value := $given }}
    {{- $_ := set $env $key $value }}
  {{- end }}
{{- end }}
{{- range $key, $value := $env }}
{{- /* Kubernetes would expand $(NAME), and Helm would write a large number as 1e+06. */}}
- name: {{ $key | quote }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{- define "airlock.env.gateway" }}
AIRLOCK_LISTEN: ":7700"
AIRLOCK_AUDIT_DIR: /own/audit
{{- if .Values.gateway.tlsSecret }}
AIRLOCK_TLS_CERT_FILE: /keys/tls.crt
AIRLOCK_TLS_KEY_FILE: /keys/tls.key
{{- else }}
AIRLOCK_TLS_CERT_FILE: /keys/gateway.pem
{{- end }}
{{- with .Values.ingress.previewDomain }}
AIRLOCK_PREVIEW_DOMAIN: {{ printf "%s:443" . | quote }}
{{- end }}
{{- end }}

{{- define "airlock.env.scheduler" }}
AIRLOCK_SCHEDULER_LISTEN: ":7701"
AIRLOCK_JOIN_LISTEN: ":7705"
AIRLOCK_JOIN_ACCOUNT_PREFIX: {{ .Release.Name }}-
AIRLOCK_AUTHORITY_FILE: /keys/authority.pem
AIRLOCK_FIRST_KEY_SHA256_FILE: /keys/operator.sha256
{{- end }}

{{- define "airlock.env.broker" }}
AIRLOCK_BROKER_LISTEN: ":7702"
AIRLOCK_BROKER_FORWARD_LISTEN: ":7703"
AIRLOCK_MASTER_KEY_SECRET: {{ .Release.Name }}-master-keys
{{- end }}

{{- define "airlock.env.builder" }}
AIRLOCK_BUILDER_DIR: /tmp
{{- end }}

{{- define "airlock.env.worker" }}
AIRLOCK_HOME: /own
AIRLOCK_IDENTITY_FILE: /identity/identity.pem
AIRLOCK_WORKER_LISTEN: ":7704"
AIRLOCK_WORKER_MEMORY: {{ .Values.worker.guestMemory | quote }}
AIRLOCK_WORKER_DRAIN_ON_STOP: "true"
AIRLOCK_BLOB_READ_ONLY: "true"
AIRLOCK_CGROUP: self
AIRLOCK_EGRESS_SOCKET: /egress/own/egress.sock
AIRLOCK_EGRESS_IDENTITY_FILE: /egress/own/identity.pem
{{- end }}

{{- define "airlock.env.egress" }}
AIRLOCK_EGRESS_LISTEN: unix:/egress/own/egress.sock
AIRLOCK_IDENTITY_FILE: /egress/own/identity.pem
AIRLOCK_BROKER_FORWARD_ADDRESS: {{ .Release.Name }}-broker:7703
AIRLOCK_METRICS_LISTEN: ":7711"
{{- end }}

{{- define "airlock.databaseEnv" -}}
{{- if .Values.postgres.urlSecret -}}
- name: AIRLOCK_DATABASE_URL
  valueFrom: {secretKeyRef: {name: {{ .Values.postgres.urlSecret | quote }}, key: url}}
{{- else -}}
- name: AIRLOCK_DATABASE_URL
  value: postgres://airlock@{{ .Release.Name }}-postgres/postgres
- name: PGPASSWORD
  valueFrom: {secretKeyRef: {name: {{ .Release.Name }}-keys, key: postgres.password}}
{{- end }}
{{- end }}

{{/* Takes (list $ EXTERNAL-SECRET IDENTITY SECRET), of which the last two are for the included store. */}}
{{- define "airlock.storeEnv" -}}
{{- $ := index . 0 }}
{{- if not $.Values.store.url -}}
- {name: AWS_ACCESS_KEY_ID, value: {{ index . 2 }}}
- name: AWS_SECRET_ACCESS_KEY
  valueFrom: {secretKeyRef: {name: {{ $.Release.Name }}-{{ index . 3 }}, key: s3.{{ index . 2 }}}}
{{- else if index . 1 }}
{{- $secret := index . 1 }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ $secret | quote }}, key: {{ . }}}}
{{- end }}
{{- end }}
{{- end }}
