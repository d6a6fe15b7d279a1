# A machine with systemd, for `make test-hosts`. It has what the .deb depends on, since the test has no uplink.
ARG BASE
FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends systemd systemd-sysv dbus procps \
    qemu-system-x86 mmdebstrap e2fsprogs kmod debian-archive-keyring ca-certificates postgresql-17 nats-server && \
    rm -rf /var/lib/apt/lists/* /usr/sbin/policy-rc.d
# The kernel is shared, so nothing may set it up. The control host starts the servers that it needs.
RUN systemctl mask systemd-sysctl systemd-binfmt systemd-modules-load getty.target console-getty && \
    systemctl disable postgresql nats-server && : >/etc/machine-id
ENV container=docker
STOPSIGNAL SIGRTMIN+3
