{{- $ports := dict
  "gateway" (dict "api" 7700)
  "scheduler" (dict "calls" 7701 "join" 7705)
  "broker" (dict "calls" 7702 "forward" 7703)
  "builder" dict }}
{{- range $role := list "gateway" "scheduler" "broker" "builder" }}
{{- $self := list $ $role }}
{{- $values := get $.Values $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "airlock.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "airlock.selector" $self | nindent 8 }}
    spec:
      {{- include "airlock.controlPod" $ | nindent 6 }}
      serviceAccountName: {{ $.Release.Name }}-{{ $role }}
      # Schedulers have pods' tokens checked, and brokers keep the master keys in a Secret.
      automountServiceAccountToken: {{ has $role (list "scheduler" "broker") }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "airlock.selector" $self | nindent 14 }}
      containers:
        - name: {{ $role }}
          image: {{ $.Values.images.services | quote }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          command: [airlockd, {{ $role }}]
          {{- include "airlock.unprivileged" $ | nindent 10 }}
          resources: {{ toJson $values.resources }}
          ports:
            - {name: metrics, containerPort: 7710}
            {{- range $name, $port := get $ports $role }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          {{- include "airlock.probes" 7710 | nindent 10 }}
          {{- include "airlock.liveness" 7710 | nindent 10 }}
          # It goes on serving until its Service has stopped sending to it.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
          env:
            {{- include "airlock.env" $self | trim | nindent 12 }}
            {{- if has $role (list "scheduler" "broker") }}
            {{- include "airlock.databaseEnv" $ | nindent 12 }}
            {{- end }}
            {{- if eq $role "scheduler" }}
            {{- include "airlock.storeEnv" (list $ $.Values.store.schedulerSecret "writer" "keys") | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if ne $role "scheduler" }}
            - {name: own, mountPath: /own}
            - {name: join, mountPath: /join, readOnly: true}
            {{- end }}
            {{- if has $role (list "gateway" "scheduler") }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- else }}
            {{- include "airlock.egressCAMount" $ | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if ne $role "scheduler" }}
        - {name: own, emptyDir: {}}
        {{- include "airlock.joinVolume" $ | nindent 8 }}
        {{- end }}
        {{- if eq $role "scheduler" }}
        {{- include "airlock.keys" (list $ "authority.pem" "operator.sha256") | nindent 8 }}
        {{- else if ne $role "gateway" }}
        {{- include "airlock.egressCAVolume" $ | nindent 8 }}
        {{- else if $values.tlsSecret }}
        - name: keys
          secret: {secretName: {{ $values.tlsSecret | quote }}, defaultMode: 0440}
        {{- else }}
        {{- include "airlock.keys" (list $ "gateway.pem") | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "airlock.selector" $self | nindent 6 }}
{{- with get $ports $role }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
  annotations: {{ toJson (dig "service" "annotations" dict $values) }}
spec:
  type: {{ dig "service" "type" "ClusterIP" $values }}
  selector:
    {{- include "airlock.selector" $self | nindent 4 }}
  ports:
    {{- range $name, $port := . }}
    - {name: {{ $name }}, port: {{ $port }}, appProtocol: https}
    {{- end }}
{{- end }}
{{- end }}
