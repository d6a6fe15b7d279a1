# Images of the programs that `make build` leaves in bin/:
#   docker build -f deployments/Dockerfile --target services -t airlock .
#   docker build -f deployments/Dockerfile --target worker -t airlock-worker .
ARG BASE=debian:13-slim

FROM ${BASE} AS common
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates wget && rm -rf /var/lib/apt/lists/*
ENV AIRLOCK_METRICS_LISTEN=:7710
HEALTHCHECK --interval=2s --start-period=20m CMD wget -q -O /dev/null http://127.0.0.1:7710/healthz

FROM common AS services
ARG BIN=bin
COPY ${BIN}/airlock ${BIN}/airlockd /usr/local/bin/
RUN chmod 755 /usr/local/bin/*
USER 65534:65534

# A worker builds the guests' kernel and template at its first start.
FROM common AS worker
RUN apt-get update && apt-get install -y --no-install-recommends qemu-system-x86 mmdebstrap e2fsprogs kmod && rm -rf /var/lib/apt/lists/*
ARG BIN=bin
COPY ${BIN}/airlockd ${BIN}/airlock-agent /usr/local/bin/
CMD ["airlockd", "worker"]
