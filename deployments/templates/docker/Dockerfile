# With BASE=systemd, Docker runs as a unit beside your others.
ARG BASE=base
FROM $BASE
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    docker.io docker-cli docker-buildx docker-compose iptables \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && usermod --append --groups docker user
