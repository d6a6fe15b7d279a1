ARG BASE=base
FROM $BASE
# The masked units have no use in a sandbox, or would wake in every copy of its snapshot at once.
# /tmp stays on the disk, and keeps its files, as in base.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
    systemd systemd-sysv dbus \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && systemctl mask console-getty.service getty.target systemd-firstboot.service systemd-modules-load.service \
    apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer tmp.mount \
 && mkdir -p /etc/tmpfiles.d && ln -s /dev/null /etc/tmpfiles.d/tmp.conf \
 && ln -sf /etc/machine-id /var/lib/dbus/machine-id
