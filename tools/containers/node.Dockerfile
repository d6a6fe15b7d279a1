# A node for `make test-kubernetes`, which mounts Kubernetes' own programs into it.
ARG BASE
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends containerd containernetworking-plugins \
    iptables iproute2 conntrack && rm -rf /var/lib/apt/lists/*
