# shellcheck shell=bash
# In a guest: Slurm with two nodes, each with its own name, pids, /run, cgroups and agent, and one
# batch job of ann's that launches in each of the three ways.
if [ "${1-}" = --node ]; then
    hostname "$2"
    for private in /run/ballast /tmp /dev/shm; do mount -t tmpfs none $private; done
    umount /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
    mkdir -p /sys/fs/cgroup/{init,system.slice}
    while read -r pid; do echo "$pid" >/sys/fs/cgroup/init/cgroup.procs || true; done </sys/fs/cgroup/cgroup.procs
    ballast agent --listen 127.0.0.1:0 --state-dir "/var/lib/ballast-$2" &
    until ballast jobs >/dev/null 2>&1; do sleep 0.2; done
    slurmd -D -N "$2" &
    until [ -e finish ]; do sleep 0.5; done
    ballast jobs >>jobs.txt
    exit
fi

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
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=pmix
SlurmdLogFile=/var/log/slurmd-%n.log
MessageTimeout=60
Epilog=/usr/share/ballast/slurm-epilog
NodeName=n1 NodeAddr=127.0.0.1 Port=7001 CPUs=4
NodeName=n2 NodeAddr=127.0.0.1 Port=7002 CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF
mount -t cgroup2 none /sys/fs/cgroup
echo '+cpuset +cpu +memory' >/sys/fs/cgroup/cgroup.subtree_control
slurmctld -D &
for node in n1 n2; do
    mkdir /sys/fs/cgroup/$node
    unshare --uts --pid --fork --mount-proc sh -c \
        "echo 0 >/sys/fs/cgroup/$node/cgroup.procs; exec unshare --cgroup bash -e slurm.sh --node $node" &
    nodes+=($!)
done
state() { sinfo --noheader --format %T; }
until [ "$(state)" = idle ]; do sleep 1; done

install -d -o ann /home/ann/job
cd /home/ann/job || exit
cat >job.sh <<'JOB'
#!/bin/bash -e
export OMPI_MCA_btl=self,tcp OMPI_MCA_mpi_yield_when_idle=1
steps=(steps.openmpi 30 100000)
ballast run -o around.json -- srun -n 4 --ntasks-per-node 2 "${steps[@]}" >around.txt 2>around.err
srun -n 4 --ntasks-per-node 2 ballast run -o inside.json -- "${steps[@]}" >inside.txt 2>inside.err
ballast run -o mpirun.json -- mpirun.openmpi -np 4 --map-by ppr:2:node --bind-to none "${steps[@]}" >mpirun.txt 2>mpirun.err
JOB
setpriv --reuid ann --regid ann --init-groups sbatch --nodes 2 --exclusive job.sh
while [ -n "$(squeue --noheader)" ]; do sleep 2; done
tail /var/log/slurmd-n1.log ./*.out ./*.err
grep -q truth mpirun.txt
cp -r . /exchange/job
cd /exchange || exit
state >nodes.txt
touch finish
wait "${nodes[@]}"
