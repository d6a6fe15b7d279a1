{{- $self := list $ "worker" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "airlock.metadata" $self | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "airlock.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "airlock.selector" $self | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-worker
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
      nodeSelector: {{ toJson .Values.worker.nodeSelector }}
      tolerations: {{ toJson .Values.worker.tolerations }}
      priorityClassName: {{ .Values.worker.priorityClassName | quote }}
      terminationGracePeriodSeconds: {{ .Values.worker.stopSeconds }}
      # With a new one, each pod would seem another machine under its worker's name.
      hostname: airlock-worker
      initContainers:
        # As a sidecar it outlasts the worker, whose sandboxes need it until they have gone.
        - name: egress
          restartPolicy: Always
          image: {{ .Values.images.services | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          # The worker gives the identity to the owner of that folder.
          command: [sh, -c, "mkdir -p -m 700 /egress/own && exec airlockd egress"]
          {{- include "airlock.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.egress.resources }}
          ports:
            - {name: egress-metrics, containerPort: 7711}
          {{- include "airlock.liveness" 7711 | nindent 10 }}
          env:
            {{- include "airlock.env" (list $ "egress") | trim | nindent 12 }}
          volumeMounts:
            - {name: egress, mountPath: /egress}
            - {name: egress-tmp, mountPath: /tmp}
            {{- include "airlock.egressCAMount" . | nindent 12 }}
      containers:
        - name: worker
          image: {{ .Values.images.worker | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          # VMs end with their container. So a worker that dies is started again inside it, and no probe restarts it.
          command:
            - sh
            - -c
            - |
              trap 'stopping=1; kill $!' TERM
              while [ -z "$stopping" ]; do airlockd worker & wait $!; sleep 1; done
              wait
              # It may have died, or not yet have adopted its VMs.
              while ls /own/worker/machines/*/machine.json >/dev/null 2>&1 && ! airlockd drain; do sleep 1; done
          securityContext: {privileged: true}
          resources: {{ toJson .Values.worker.resources }}
          ports:
            - {name: metrics, containerPort: 7710}
            - {name: calls, containerPort: 7704}
          {{- include "airlock.probes" 7710 | nindent 10 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: AIRLOCK_WORKER_ADDRESS, value: "[$(POD_IP)]:7704"}
            {{- include "airlock.env" $self | trim | nindent 12 }}
            {{- include "airlock.storeEnv" (list $ .Values.store.workerSecret "reader" "workers") | nindent 12 }}
          volumeMounts:
            - {name: own, mountPath: /own}
            - {name: cache, mountPath: /var/cache/airlock}
            - {name: identity, mountPath: /identity}
            - {name: egress, mountPath: /egress}
            - {name: join, mountPath: /join, readOnly: true}
      volumes:
        - name: own
          hostPath:
            path: {{ printf "%s/%s.%s" .Values.worker.stateDir .Release.Name .Release.Namespace | quote }}
            type: DirectoryOrCreate
        - name: cache
          hostPath: {path: {{ .Values.worker.cacheDir | quote }}, type: DirectoryOrCreate}
        # Not on the node, where it would outlast the fleet that it is of.
        - {name: identity, emptyDir: {}}
        - {name: egress, emptyDir: {}}
        - {name: egress-tmp, emptyDir: {}}
        {{- include "airlock.joinVolume" . | nindent 8 }}
        {{- include "airlock.egressCAVolume" . | nindent 8 }}
