# shellcheck shell=bash
# In a guest: all of a Slurm cluster's set-up but its nodes and how it treats tasks.
for daemon in slurmctld slurmd slurmstepd; do ln -sf $daemon-wlm /usr/sbin/$daemon; done
mkdir -p /etc/slurm /run/{munge,ballast} /var/{lib,log}/munge /var/spool/slurm/{control,n1,n2}
echo '127.0.0.1 n1 n2' >>/etc/hosts
# Slurm resolves addresses only on a machine that has one beside 127.0.0.1.
ip address add 127.0.1.1/8 dev lo
mungekey --force
munged --force
printf 'CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainCores=yes\n' >/etc/slurm/cgroup.conf
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=guest(127.0.0.1)
StateSaveLocation=/var/spool/slurm/control
SlurmdSpoolDir=/var/spool/slurm/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
MpiDefault=pmix
SlurmdLogFile=/var/log/slurmd-%n.log
MessageTimeout=60
CONF
mount -t cgroup2 none /sys/fs/cgroup
# Slurm 22.05 overlooks the last controller in the list.
echo '+cpuset +cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
