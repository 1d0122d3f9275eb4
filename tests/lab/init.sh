#!/busybox sh
# A guest's first process: mounts its disks, then runs lab.agent, by itself or under systemd.
# The kernel hands over lab_cgroups and lab_systemd from its command line.
set -e
/busybox mkdir -p /bin /dev /proc /root
/busybox --install -s /bin
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin HOME=/root LANG=C.UTF-8
mount -t devtmpfs none /dev
mount -t proc none /proc
release=$(uname -r)
for module in $(cat /boot-modules); do insmod "/lib/modules/$release/$module"; done
until [ -e /dev/vdb ]; do sleep 0.1; done
mount -t ext4 /dev/vda /root
mount -t ext4 /dev/vdb /root/usr/local
mkdir -p "/root/usr/lib/modules/$release"
mv "/lib/modules/$release"/* "/root/usr/lib/modules/$release"
hostname lab

if [ -n "$lab_systemd" ]; then
    cat >/root/etc/systemd/system/lab.service <<END
[Service]
ExecStart=/usr/bin/python3 -m lab.agent
StandardOutput=tty
END
    echo lab >/root/etc/hostname
    tr -d - </proc/sys/kernel/random/uuid >/root/etc/machine-id
    exec switch_root /root /lib/systemd/systemd --unit=lab.service
fi

mkdir /dev/shm
mount -t tmpfs none /dev/shm
mount --move /dev /root/dev
mount --move /proc /root/proc
mount -t sysfs none /root/sys
mount -t debugfs none /root/sys/kernel/debug
cgroups=/root/sys/fs/cgroup
if [ "$lab_cgroups" = 1 ]; then
    mount -t tmpfs none $cgroups
    for controller in cpu memory blkio; do
        mkdir $cgroups/$controller
        mount -t cgroup -o $controller none $cgroups/$controller || true # a kernel may have it only in v2
    done
else
    mount -t cgroup2 none $cgroups
    echo "+cpu +cpuset +memory +io" >$cgroups/cgroup.subtree_control
fi
# The shell stays, to reap orphans.
exec switch_root /root /bin/bash -c 'python3 -m lab.agent; exit'
