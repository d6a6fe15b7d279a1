{{- define "airlock.container.postgres" -}}
command:
  - sh
  - -ec
  - |
    if [ ! -d /own/data ]; then
      rm -rf /own/new
      initdb -D /own/new -U airlock --pwfile /keys/postgres.password --auth-host scram-sha-256 --auth-local trust \
        -E UTF8 --locale C --data-checksums
      echo 'host all airlock all scram-sha-256' >>/own/new/pg_hba.conf
      mv /own/new /own/data
    fi
    chmod 700 /own/data
    exec postgres -D /own/data -k /tmp -h '*' -c jit=off -c max_connections=300
# On SIGTERM it would wait for its clients to leave.
lifecycle:
  preStop:
    exec: {command: [pg_ctl, stop, -D, /own/data, -m, fast]}
readinessProbe:
  exec: {command: [pg_isready, -q, -h, /tmp, -U, airlock, -d, postgres]}
  periodSeconds: 3
  timeoutSeconds: 10
{{- end }}

{{- define "airlock.container.nats" -}}
command: [nats-server, -c, /keys/nats.conf, --tls, --tlscert, /keys/nats.pem, --tlskey, /keys/nats.pem]
# Its monitoring port would tell every service about every other.
readinessProbe:
  exec: {command: [sh, -c, "grep -q ':107E [0:]* 0A' /proc/net/tcp /proc/net/tcp6"]}
  periodSeconds: 3
  timeoutSeconds: 10
{{- end }}

{{- define "airlock.container.store" -}}
# Only the S3 port asks for a key, so the others stay on loopback.
command:
  - weed
  - server
  - -dir=/own
  - -ip=127.0.0.1
  - -ip.bind=127.0.0.1
  - -volume.max=0
  - -volume.preStopSeconds=1
  - -master.volumeSizeLimitMB=1024
  - -s3
  - -s3.ip.bind=0.0.0.0
  - -s3.config=/keys/s3.json
  - -s3.iam=false
  - -s3.port.iceberg=0
workingDir: /own
env:
  # The image's own filer.toml names a folder under /data, which this user cannot write.
  - {name: WEED_LEVELDB2_DIR, value: /own/filerldb2}
# It also makes the bucket.
readinessProbe:
  exec:
    command:
      - sh
      - -ec
      - |
        wget -q -O /dev/null http://127.0.0.1:8333/healthz
        wget -q -O /dev/null http://127.0.0.1:8888/buckets/airlock/ ||
          { echo s3.bucket.create -name airlock | weed shell; false; }
  periodSeconds: 3
  timeoutSeconds: 30
{{- end }}
