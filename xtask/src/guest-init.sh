#!/busybox sh
# shellcheck shell=dash
# A guest's first process: builds its root from the host's, runs one script there, and powers off.
set -e
/busybox mkdir -p /bin /host /memory /new
/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
mount -t tmpfs -o mode=755 memory /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work root /new
mkdir -p /new/exchange
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 exchange /new/exchange
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir /new/dev/shm /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs -o mode=755 run /new/run
ln -s /proc/self/fd /new/dev/fd
cp /busybox /new/run/busybox
hostname guest
echo "127.0.0.1 localhost guest" >/new/etc/hosts
ip link set lo up

# The kernel passes `limit` on from its command line. The host takes a guest for frozen
# once `.pulse` stops changing.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
# shellcheck disable=SC2016
exec /busybox switch_root /new /bin/bash -c '
    cd /exchange
    [ "$limit" = 0 ] || (
        mkfifo /run/silence
        while ((SECONDS < limit)); do
            echo "$SECONDS" >.pulse
            read -rt 2 <>/run/silence
        done
        echo "The script is out of time."
        ps -N --ppid 2 -L -o pid,tid,stat,psr,time,wchan:24,comm
        echo 8 >/proc/sys/kernel/printk
        echo w >/proc/sysrq-trigger
        echo l >/proc/sysrq-trigger
        echo o >/proc/sysrq-trigger
    ) &
    setsid --ctty --wait bash -e .script
    echo $? >.status
    sync
    /run/busybox poweroff -f'
