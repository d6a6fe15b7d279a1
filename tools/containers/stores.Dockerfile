# Stands in for the images of Postgres, NATS and SeaweedFS, with the same programs on its PATH.
ARG BASE
FROM ${BASE}
RUN mkdir -p /etc/postgresql-common/createcluster.d && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.d/none.conf && \
    apt-get update && apt-get install -y --no-install-recommends postgresql-17 nats-server wget && rm -rf /var/lib/apt/lists/*
COPY weed /usr/local/bin/
# SeaweedFS's image keeps its index there, whatever -dir says.
RUN mkdir /etc/seaweedfs /data && printf '[leveldb2]\nenabled = true\ndir = "/data/filerldb2"\n' >/etc/seaweedfs/filer.toml
ENV PATH=/usr/lib/postgresql/17/bin:/usr/local/bin:/usr/sbin:/usr/bin
