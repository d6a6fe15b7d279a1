{{- $name := .Release.Name }}
{{- $service := printf "%s-gateway" $name }}
{{- $inside := list $service (printf "%s.%s" $service .Release.Namespace) (printf "%s.%s.svc" $service .Release.Namespace) }}
{{- $outside := list "localhost" "127.0.0.1" .Values.ingress.host .Values.ingress.grpcHost }}
{{- $hosts := concat $outside $inside .Values.gateway.hosts | compact | join "," }}

{{- /* Makes the keys once. They are in Secrets that Helm does not own, and so does not remove. */}}
{{- $secrets := list (printf "%s-keys" $name) (printf "%s-workers" $name) (printf "%s-master-keys" $name) }}
{{- $init := dict "role" "init" "when" "pre-install,pre-upgrade"
  "args" (list "init-secrets" (printf "%s-" $name) "--nats" (printf "%s-nats" $name) "--gateway" $hosts)
  "rules" (list
    (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "create"))
    (dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get" "update") "resourceNames" $secrets)) }}

{{- /* The workers go first, since they need the rest to suspend their sandboxes. */}}
{{- $workers := list (printf "%s-worker" $name) }}
{{- $stop := dict "role" "stop" "when" "pre-delete"
  "args" (prepend $workers "stop-workers")
  "rules" (list
    (dict "apiGroups" (list "apps") "resources" (list "daemonsets") "verbs" (list "get" "delete") "resourceNames" $workers)) }}

{{- define "airlock.hookMetadata" -}}
{{- $hook := index . 1 -}}
{{ include "airlock.metadata" (list (first .) $hook.role) }}
annotations:
  helm.sh/hook: {{ $hook.when }}
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- range $hook := list $init $stop }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "airlock.hookMetadata" (list $ $hook 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "airlock.hookMetadata" (list $ $hook 0) | nindent 2 }}
rules: {{ toJson $hook.rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "airlock.hookMetadata" (list $ $hook 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $hook.role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $hook.role }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "airlock.hookMetadata" (list $ $hook 2) | nindent 2 }}
spec:
  template:
    metadata:
      labels:
        {{- include "airlock.selector" (list $ $hook.role) | nindent 8 }}
    spec:
      {{- include "airlock.controlPod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-{{ $hook.role }}
      restartPolicy: OnFailure
      containers:
        - name: {{ $hook.role }}
          image: {{ $.Values.images.services | quote }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          command: [airlockd]
          args: {{ toJson $hook.args }}
          {{- include "airlock.unprivileged" $ | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory}}
{{- end }}
