{{- /* The servers that are not external. Each has one pod, and its container is in _included.tpl. */}}
{{- $servers := list
  (dict "role" "postgres" "port" 5432 "external" .Values.postgres.urlSecret "keys" (list "postgres.password"))
  (dict "role" "nats" "port" 4222 "external" .Values.nats.url "keys" (list "nats.conf" "nats.pem"))
  (dict "role" "store" "port" 8333 "external" .Values.store.url "keys" (list "s3.json")) }}
{{- range $server := $servers }}
{{- if not $server.external }}
{{- $self := list $ $server.role }}
{{- $values := get $.Values $server.role }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
spec:
  serviceName: {{ $.Release.Name }}-{{ $server.role }}
  selector:
    matchLabels:
      {{- include "airlock.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "airlock.selector" $self | nindent 8 }}
    spec:
      {{- include "airlock.controlPod" $ | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: {{ $server.role }}
          image: {{ $values.image | quote }}
          imagePullPolicy: IfNotPresent
          {{- include (printf "airlock.container.%s" $server.role) $ | nindent 10 }}
          {{- include "airlock.unprivileged" $ | nindent 10 }}
          resources: {{ toJson $values.resources }}
          ports:
            - containerPort: {{ $server.port }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- if $values.size }}
            - {name: own, mountPath: /own}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "airlock.keys" (prepend $server.keys $) | nindent 8 }}
  {{- with $values.size }}
  volumeClaimTemplates:
    - metadata: {name: own}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ . | quote }}}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "airlock.selector" $self | nindent 4 }}
  ports:
    - port: {{ $server.port }}
{{- end }}
{{- end }}
