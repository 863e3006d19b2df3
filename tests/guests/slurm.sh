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
    ballast agent --config agent.toml --listen 127.0.0.1:0 --state-dir "/var/lib/ballast-$2" &
    until ballast jobs >/dev/null 2>&1; do sleep 0.2; done
    slurmd -D -N "$2" &
    until [ -e finish ]; do sleep 0.5; done
    ballast jobs >>jobs.txt
    exit
fi

. ./slurm-setup.sh
cat >>/etc/slurm/slurm.conf <<CONF
TaskPlugin=task/none
Epilog=/usr/share/ballast/slurm-epilog
NodeName=n1 NodeAddr=127.0.0.1 Port=7001 CPUs=4
NodeName=n2 NodeAddr=127.0.0.1 Port=7002 CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF
printf '[allow]\nsteering = ["ann"]\n' >agent.toml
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
OMP_NUM_THREADS=4 ballast run --lend -o lent.json -- srun -n 4 --ntasks-per-node 2 skew.openmpi 6 2000000 70 2 moving >lent.txt 2>lent.err
JOB
setpriv --reuid ann --regid ann --init-groups sbatch --nodes 2 --exclusive job.sh
while [ -n "$(squeue --noheader)" ]; do sleep 2; done
tail /var/log/slurmd-n1.log ./*.out ./*.err
grep -q truth lent.txt
cp -r . /exchange/job
cd /exchange || exit
state >nodes.txt
touch finish
wait "${nodes[@]}"
