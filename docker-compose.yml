# A fleet on one machine; docs/deploying.md explains it.
#   make build && docker compose up --build --detach --wait
name: airlock

x-unprivileged: &unprivileged
  user: "65534:65534"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  depends_on:
    init: {condition: service_completed_successfully}

x-service: &service
  <<: *unprivileged
  image: airlock
  pull_policy: never

x-member: &member
  AIRLOCK_SCHEDULER_ADDRESS: scheduler:7701
  AIRLOCK_BROKER_ADDRESS: broker:7702
  AIRLOCK_IDENTITY_FILE: /own/identity.pem
  AIRLOCK_JOIN_TOKEN_FILE: /own/token
  # Those without a value are passed on from your environment.
  AIRLOCK_LOG_FORMAT:
  OTEL_EXPORTER_OTLP_ENDPOINT:

x-database: &database
  AIRLOCK_DATABASE_URL: postgres://airlock@postgres/postgres
  PGPASSFILE: /own/pgpass

x-fleet: &fleet
  AIRLOCK_NATS_URL: tls://nats:4222
  AIRLOCK_BLOB_URL: s3://airlock?endpoint=http://s3:8333
  AWS_SHARED_CREDENTIALS_FILE: /own/s3-key
  AWS_EC2_METADATA_DISABLED: "true"

x-outbound: &outbound
  AIRLOCK_EGRESS_RESOLVER:
  AIRLOCK_EGRESS_ALLOW_PRIVATE:
  AIRLOCK_EGRESS_DENY:
  AIRLOCK_EGRESS_PROXY:
  AIRLOCK_EGRESS_PROXY_NAMES:

x-egress: &egress
  <<: *service
  command: [airlockd, egress]
  networks: [fleet, outside]
  environment:
    <<: [*member, *outbound]
    AIRLOCK_EGRESS_LISTEN: unix:/own/egress.sock
    AIRLOCK_BROKER_FORWARD_ADDRESS: broker:7703
    AIRLOCK_SANDBOX_NETWORK_RATE:
    AIRLOCK_APPROVAL_WAIT:
    AIRLOCK_EGRESS_CACHE:

x-worker: &worker
  image: airlock-worker
  pull_policy: never
  restart: unless-stopped
  init: true
  # VMs end with their container, so a worker that dies is started again inside it.
  command: [sh, -c, "trap 'kill $$!; wait; exit' TERM; while :; do airlockd worker & wait $$!; sleep 1; done"]
  networks: [fleet, store, outside]
  depends_on:
    broker: {condition: service_healthy}
  cap_drop: [ALL]
  cap_add:
    - SYS_ADMIN # Each VM's namespaces and mounts,
    - SYS_CHROOT # its root,
    - MKNOD # its devices,
    - NET_ADMIN # its taps and firewall,
    - NET_BIND_SERVICE # and its DNS port.
    - SETUID # Each VMM runs as a user of its own,
    - SETGID
    - CHOWN # whose files,
    - FOWNER
    - DAC_OVERRIDE
    - SYS_PTRACE # memory
    - KILL # and process the worker must reach.
  # Docker's profiles forbid pivot_root, mounts, and a namespace's own sysctls.
  security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
  cgroup: host
  devices: [/dev/net/tun, /dev/fuse, "${AIRLOCK_KVM_DEVICE:-/dev/kvm}"]

x-worker-settings: &worker-settings
  <<: [*member, *fleet]
  AIRLOCK_WORKER_LISTEN: :7704
  AIRLOCK_BLOB_READ_ONLY: "true"
  AIRLOCK_EGRESS_SOCKET: /egress/egress.sock
  AIRLOCK_EGRESS_IDENTITY_FILE: /egress/identity.pem
  # The two share this machine.
  AIRLOCK_WORKER_MEMORY: ${AIRLOCK_WORKER_MEMORY:-4G}
  AIRLOCK_WORKER_OVERCOMMIT: ${AIRLOCK_WORKER_OVERCOMMIT:-1}
  AIRLOCK_VMM:
  AIRLOCK_FIRECRACKER_DOWNLOAD:
  AIRLOCK_DEBIAN_MIRROR:

services:
  init:
    image: airlock
    build: {context: ., dockerfile: deployments/Dockerfile, target: services}
    command: [sh, /init.sh]
    user: root
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    healthcheck: {disable: true}
    environment:
      # The names in the gateway's certificate.
      AIRLOCK_HOSTS: ${AIRLOCK_HOSTS:-localhost,127.0.0.1}
    volumes:
      - ./deployments/compose/init.sh:/init.sh:ro
      - credentials:/fleet
      - postgres:/volumes/postgres
      - nats:/volumes/nats
      - s3:/volumes/s3
      - scheduler:/volumes/scheduler
      - broker:/volumes/broker
      - gateway:/volumes/gateway
      - builder:/volumes/builder
      - worker-1:/volumes/worker-1
      - worker-2:/volumes/worker-2
      - egress-1:/volumes/egress-1
      - egress-2:/volumes/egress-2

  postgres:
    <<: *unprivileged
    image: ${AIRLOCK_POSTGRES_IMAGE:-postgres:17}
    entrypoint:
      - sh
      - -ec
      - |
        if [ ! -d /own/data ]; then
          rm -rf /own/new
          initdb -D /own/new -U airlock --pwfile /own/password --auth-host scram-sha-256 --auth-local trust -E UTF8 --locale C --data-checksums
          echo 'host all airlock all scram-sha-256' >>/own/new/pg_hba.conf
          mv /own/new /own/data
        fi
        exec postgres -D /own/data -k /tmp -h '*' -c jit=off -c log_min_messages=log
    stop_signal: SIGINT
    networks: [database]
    volumes: [postgres:/own]
    healthcheck: {test: pg_isready -q -h /tmp -U airlock -d postgres, interval: 2s, start_period: 2m}

  nats:
    <<: *unprivileged
    image: ${AIRLOCK_NATS_IMAGE:-nats:2.10-alpine}
    entrypoint: [nats-server, -c, /own/nats.conf, --tls, --tlscert, /own/nats.pem, --tlskey, /own/nats.pem]
    networks: [fleet]
    volumes: ["nats:/own:ro"]
    # Its monitoring port would tell every service about every other.
    healthcheck: {test: "grep -q ':107E [0:]* 0A' /proc/net/tcp /proc/net/tcp6", interval: 2s, start_period: 2m}

  s3:
    <<: *unprivileged
    image: ${AIRLOCK_S3_IMAGE:-chrislusf/seaweedfs:4.18}
    # Only the S3 port asks for a key, so the others stay on loopback.
    entrypoint: >-
      weed server -dir=/own -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -s3 -s3.ip.bind=0.0.0.0 -s3.config=/own/s3.json -s3.iam=false -s3.port.iceberg=0
    # The image's own filer.toml names a folder under /data, which this user cannot write.
    environment: {WEED_LEVELDB2_DIR: /own/filerldb2}
    working_dir: /own
    networks: [store]
    volumes: [s3:/own]
    healthcheck:
      test: >-
        wget -q -O /dev/null http://127.0.0.1:8333/healthz &&
        { wget -q -O /dev/null http://127.0.0.1:8888/buckets/airlock/ || { echo s3.bucket.create -name airlock | weed shell; false; }; }
      interval: 2s
      start_period: 2m

  scheduler:
    <<: *service
    command: [airlockd, scheduler]
    networks: [database, fleet, store, outside]
    depends_on:
      postgres: {condition: service_healthy}
      nats: {condition: service_healthy}
      s3: {condition: service_healthy}
    volumes: ["scheduler:/own:ro"]
    environment:
      <<: [*member, *database, *fleet]
      AIRLOCK_SCHEDULER_LISTEN: :7701
      AIRLOCK_AUTHORITY_FILE: /own/authority.pem
      AIRLOCK_FIRST_KEY_SHA256_FILE: /own/operator.sha256

  broker:
    <<: *service
    command: [airlockd, broker]
    networks: [database, fleet, outside]
    depends_on:
      scheduler: {condition: service_healthy}
    volumes: [broker:/own]
    environment:
      <<: [*member, *database, *outbound]
      AIRLOCK_BROKER_LISTEN: :7702
      AIRLOCK_BROKER_FORWARD_LISTEN: :7703
      AIRLOCK_MASTER_KEY_FILE: /own/master-keys.json

  gateway:
    <<: *service
    command: [airlockd, gateway]
    networks: [fleet, outside]
    ports: ["${AIRLOCK_LISTEN:-127.0.0.1:7700}:7700"]
    depends_on:
      broker: {condition: service_healthy}
    volumes: [gateway:/own]
    environment:
      <<: *member
      AIRLOCK_LISTEN: :7700
      AIRLOCK_TLS_CERT_FILE: /own/gateway.pem
      AIRLOCK_PREVIEW_DOMAIN:
      AIRLOCK_AUDIT_DIR: /own/audit
      TMPDIR: /own

  builder:
    <<: *service
    command: [airlockd, builder]
    networks: [fleet, outside]
    depends_on:
      scheduler: {condition: service_healthy}
    volumes: [builder:/own]
    environment:
      <<: [*member, *outbound]
      AIRLOCK_BUILDER_DIR: /own
      AIRLOCK_BUILDER_JOBS:
      AIRLOCK_TEMPLATE_MAX_SIZE:

  # A worker's cgroup is named after its home, so the homes differ.
  worker-1:
    <<: *worker
    build: {context: ., dockerfile: deployments/Dockerfile, target: worker}
    hostname: worker-1
    volumes: [worker-1:/own, egress-1:/egress, cache:/var/cache/airlock, /sys/fs/cgroup:/sys/fs/cgroup]
    environment: {<<: *worker-settings, AIRLOCK_HOME: /own/1}

  worker-2:
    <<: *worker
    hostname: worker-2
    volumes: [worker-2:/own, egress-2:/egress, cache:/var/cache/airlock, /sys/fs/cgroup:/sys/fs/cgroup]
    environment: {<<: *worker-settings, AIRLOCK_HOME: /own/2}

  egress-1:
    <<: *egress
    volumes: [egress-1:/own]

  egress-2:
    <<: *egress
    volumes: [egress-2:/own]

networks:
  database: {internal: true}
  store: {internal: true}
  fleet: {internal: true}
  outside:

volumes:
  credentials:
  postgres:
  nats:
  s3:
  scheduler:
  broker:
  gateway:
  builder:
  worker-1:
  worker-2:
  egress-1:
  egress-2:
  cache:
