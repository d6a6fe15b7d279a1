# docs/kubernetes.md explains these.

# Built from deployments/Dockerfile.
images:
  services: airlock:latest
  worker: airlock-worker:latest
  pullPolicy: IfNotPresent
  pullSecrets: []

# Settings from docs/settings.md, for every service. Each service also has an `env` of its own.
env: {}

# Where all pods but the workers run.
controlPlane:
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: {}
  # More names for the certificate that is made for it.
  hosts: []
  # A Secret of the type kubernetes.io/tls, in place of that certificate.
  tlsSecret: ""
  service:
    type: ClusterIP
    annotations: {}

scheduler:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: {}

broker:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: {}

builder:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: {}

worker:
  nodeSelector:
    airlock/worker: "true"
  tolerations:
    - {key: airlock/worker, operator: Exists}
  # What each node hands out to guests. They count as the pod's, so request a quarter more than this.
  guestMemory: 4G
  resources:
    requests: {cpu: 500m, memory: 5Gi}
  env: {}
  # The kubelet evicts other pods with no time to suspend anything.
  priorityClassName: system-node-critical
  # How long a pod may take to put its sandboxes into the store.
  stopSeconds: 1800
  # A folder of the node. It gets a subfolder for each release, and is best on a disk of its own.
  stateDir: /var/lib/airlock-kubernetes
  cacheDir: /var/cache/airlock

egress:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: {}

# A Secret with more roots for the hosts that sandboxes call, under the key ca.pem.
egressCASecret: ""

postgres:
  # A Secret with the key `url`. Without one, a Postgres is included for a trial.
  urlSecret: ""
  image: postgres:17
  size: 10Gi
  resources:
    requests: {cpu: 100m, memory: 256Mi}

nats:
  # Without one, a NATS server is included. It stores nothing.
  url: ""
  image: nats:2.10-alpine
  resources:
    requests: {cpu: 50m, memory: 64Mi}

store:
  # As AIRLOCK_BLOB_URL. Without one, SeaweedFS is included for a trial.
  url: ""
  # Secrets with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. The workers' key must only read and list.
  schedulerSecret: ""
  workerSecret: ""
  image: chrislusf/seaweedfs:4.18
  size: 50Gi
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# For the volumes of what is included. Empty means the cluster's default.
storageClassName: ""

# For the service accounts of these roles, as a cloud's workload identity wants them.
serviceAccountAnnotations:
  scheduler: {}
  worker: {}

ingress:
  enabled: false
  className: ""
  # For HTTP, the SDKs and the console. Tell your controller to speak HTTP/1.1 with TLS to the gateway.
  host: ""
  annotations: {}
  # For the CLI and the Go client. Tell it to speak gRPC with TLS.
  grpcHost: ""
  grpcAnnotations: {}
  # Previews are at its subdomains.
  previewDomain: ""
  tlsSecret: ""

networkPolicy:
  enabled: true
  # Peers that may read /metrics, as in a NetworkPolicy's `from`.
  metricsFrom: []

metrics:
  # Needs the Prometheus Operator.
  podMonitor: false
