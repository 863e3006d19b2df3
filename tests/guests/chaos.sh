# shellcheck shell=bash
# In a guest: the node that `cargo xtask chaos` troubles. Its disks are small, so that they can be filled.
useradd --uid 2000 --create-home ann
chmod 777 /exchange
mount -t cgroup2 none /sys/fs/cgroup
echo +cpu +cpuset >/sys/fs/cgroup/cgroup.subtree_control
mkdir /etc/ballast /var/lib/ballast /run/ballast
mount -t tmpfs -o size=16m,nr_inodes=2k,mode=700 none /var/lib/ballast
mount -t tmpfs -o size=1m,nr_inodes=64,mode=755 none /run/ballast
cat >/etc/ballast/agent.toml <<CONFIG
[allow]
steering = ["ann"]
sharing = ["ann"]
sched_ext = ["ann"]
CONFIG
umask 077
