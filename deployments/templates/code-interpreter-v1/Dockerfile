ARG BASE=base
FROM $BASE
ARG PACKAGES="matplotlib pandas"
# With PACKAGES empty this is too, so that build needs no network.
ARG DEBIAN_PACKAGES=${PACKAGES:+nodejs}
RUN [ -z "$PACKAGES" ] || pip install --no-cache-dir --no-compile $PACKAGES
RUN [ -z "$DEBIAN_PACKAGES" ] || { apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    $DEBIAN_PACKAGES \
 && apt-get clean && rm -rf /var/lib/apt/lists/*; }
COPY *.py *.cjs kernel.bash /opt/interpreter/
WORKDIR /home/user
