#!/bin/sh
# PID 1 of the lab's host. It mounts the payload and runs its job.
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev 2>/dev/null
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/shm /dev/pts /lib/modules /lab
mount -t tmpfs shm /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs run /run
ln -s /proc/self/fd /dev/fd
insmod /virtio_blk.ko
mount -o ro /dev/vda /lib/modules
mount -o ro /dev/vdb /lab
mount -o noinit_itable,nobarrier /dev/vdc /tmp
chmod 1777 /tmp
ip link set lo up
hostname lab
modprobe -a kvm-amd fuse tun nf_tables
sh /lab/job
echo "lab: exit status $?"
echo o >/proc/sysrq-trigger
sleep 60
