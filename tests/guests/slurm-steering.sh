# shellcheck shell=bash disable=SC2154
# In a guest: steering under a Slurm that confines and binds its tasks, on one node of 8 CPUs.
. ./checks.sh
. ./slurm-setup.sh
cat >>/etc/slurm/slurm.conf <<CONF
TaskPlugin=task/cgroup,task/affinity
JobAcctGatherType=jobacct_gather/cgroup
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=300
NodeName=guest NodeAddr=127.0.0.1 Port=7001 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=3000
PartitionName=all Nodes=ALL Default=YES
CONF
echo ConstrainRAMSpace=yes >>/etc/slurm/cgroup.conf
mkdir -p /sys/fs/cgroup/system.slice/{slurmd.service,slurmstepd.scope} /var/spool/slurm/guest
echo '+cpuset +cpu +memory +pids' >/sys/fs/cgroup/system.slice/cgroup.subtree_control
useradd bob
printf '[allow]\nsteering = ["ann", "bob"]\nsharing = ["ann", "bob"]\n' >agent.toml
ballast agent --config agent.toml &
slurmctld -D &
(echo 0 >/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs && exec slurmd -D) &
becomes idle sinfo --noheader --format %T
as() { setpriv --reuid "$1" --regid "$1" --init-groups env HOME=/tmp "${@:2}"; }
cgroup() { echo "/sys/fs/cgroup$(cut -d: -f3 /proc/"$1"/cgroup)"; }
used() { awk '/^usage_usec/ { print $2 }' "$1/cpu.stat"; }
fences() { find /sys/fs/cgroup -name 'ballast-*' | wc -l; }

# A task keeps its limits and its accounting inside its own cpuset, and scancel reaches it.
crowd task as ann srun -n 1 -c 4 --mem 500 crowd 4 nap
home=$(cgroup "$task") given=$(ballast mask get "$task")
is "${given%-*}" as ann ballast mask set "$task" "${given%-*}"
is "$home/ballast-$task" cgroup "$task"
refuses "its job was given CPUs $given" as ann ballast mask set "$task" 0-7
refuses "is not yours" as bob ballast mask set "$task" "$given"
is "$task" cat "$home/cgroup.procs"
is $((500 << 20)) cat "${home%/step_*}/memory.max"
before=$(used "$home")
sleep 1
[ "$(used "$home")" -gt "$before" ]
is 1 eval "sstat --noheader --allsteps --format NTasks --jobs 1 | xargs"
scancel 1
becomes "" squeue --noheader
[ ! -e "/proc/$task" ]
becomes 0 fences

# Each task has a cpu cgroup of its own, and is bound to one core.
as ann env OMP_NUM_THREADS=2 ballast run --lend -o srun.json -- \
    srun -n 4 -c 2 --cpu-bind=cores skew.openmpi 10 2000000 70 2 fixed >srun.txt

# bob's analysis borrows from ann's job, across cpusets, until that ends.
as bob srun -n 1 -c 2 ballast run --borrow -- analysis 6 mark >analysis.txt &
becomes 1 pgrep -c -x analysis
borrower=$(cgroup "$(pgrep -x analysis)")
own=$(cat "$borrower/cpuset.cpus.effective")
touch mark
as ann ballast run --lend -o lender.json -- srun -n 2 -c 2 --cpu-bind=cores steps.openmpi 10 500000 >lender.txt
is "$own" cat "$borrower/cpuset.cpus.effective"
becomes "$own" masks "$(pgrep -x analysis)"
rm mark
wait $!
becomes idle sinfo --noheader --format %T
