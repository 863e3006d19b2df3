# shellcheck shell=bash disable=SC2154
# In a guest: masks under cgroups of the version in $1, with ann's job confined to CPUs 1 to 7.
. ./checks.sh
if [ "$1" = 2 ]; then
    root=/sys/fs/cgroup
    mount -t cgroup2 none $root
    echo '+cpuset +cpu +pids' >$root/cgroup.subtree_control
else
    root=/sys/fs/cgroup/cpuset
    mount -t tmpfs none /sys/fs/cgroup
    mkdir $root
    mount -t cgroup -o cpuset none $root
fi
mkdir $root/job
echo 0-1 >$root/job/cpuset.mems
echo 1-7 >$root/job/cpuset.cpus
printf '[allow]\nsteering = ["ann"]\n' >agent.toml
start_agent() {
    ballast agent --config agent.toml &
    agent=$!
    until ballast jobs >/dev/null 2>&1; do sleep 0.2; done
}
ann() { (echo 0 >$root/job/cgroup.procs && exec setpriv --reuid ann --regid ann --init-groups env HOME=/home/ann "$@"); }
cgroup() { sed -En 's/^(0:|[0-9]+:cpuset)://p' /proc/"$1"/cgroup | sort | tail -1; }
fences() { find $root/job -name 'ballast-*' | wc -l; }
start_agent

# Pins keep their positions, in the child of the job's cgroup, and come back.
crowd pinned ann taskset -c 1-3 crowd 3 pin
is 5-7 ann ballast mask set "$pinned" 0xe0
is "5 6 7" pins "$pinned"
becomes "5 6 7" ran "$pinned"
is "/job/ballast-$pinned" cgroup "$pinned"
refuses "its job was given CPUs 1-7, and not CPU 0" ann ballast mask set "$pinned" 0-1
is 4 ann ballast mask set "$pinned" 4
is 1-3 ann ballast mask reset "$pinned"
is "1 2 3" pins "$pinned"
is /job cgroup "$pinned"
is 0 fences

# Neither a thread that pins itself nor one that is being born gets out.
crowd stray ann crowd 4 stray
crowd breed ann crowd 6 breed
for cpus in 2 3 6-7 4; do
    is $cpus ann ballast mask set "$breed" $cpus
    is $cpus masks "$breed"
done
is 2 ann ballast mask set "$stray" 2
refuses "Invalid argument" taskset -pc 1 "$stray"
becomes 2 ran "$stray"
kill "$breed"
becomes 1 fences

# A chain of takers, one of whom ends while no agent runs.
is 3-6 ann ballast mask set "$pinned" 3-6
refuses "process $pinned owns CPUs 5-6" ann ballast mask set "$stray" 5-6
is 5-6 ann ballast mask set "$stray" 5-6 --steal
is "3 4" masks "$pinned"
kill -KILL $agent
kill "$stray"
becomes "3 4 5" pins "$pinned"
start_agent

# A CPU goes and comes.
is 4,6 ann ballast mask set "$pinned" 4,6
echo 0 >/sys/devices/system/cpu/cpu6/online
becomes 4 ballast mask get "$pinned"
refuses "no CPU 6 online" ann ballast mask set "$pinned" 6
echo 1 >/sys/devices/system/cpu/cpu6/online
# Version 1 forgets such a CPU, and does not let a parent shrink below its child.
echo 1-7 >$root/job/cpuset.cpus
becomes "4 6 4" pins "$pinned"
[ "$1" = 2 ] || is 4,6 ann ballast mask set "$pinned" 4,6 --enforcer affinity
echo 1-4 >$root/job/cpuset.cpus
becomes 4 masks "$pinned"
echo 1-2 >$root/job/cpuset.cpus
becomes "1 2 1" pins "$pinned"
echo 1-7 >$root/job/cpuset.cpus
becomes "4 6 4" pins "$pinned"
is 1-3 ann ballast mask reset "$pinned"
is 0 fences
[ "$1" = 1 ] || is domain cat $root/job/cgroup.type
kill "$pinned"

# The guest's cores are 0-1, 2-3, 4-5 and 6-7, in two packages. A second job keeps off the first's.
mpirun=(mpirun.openmpi --oversubscribe --bind-to none)
ann ballast run --place scatter -- "${mpirun[@]}" -np 2 idlers placed 1 &
first=$(rank 0 idlers) second=$(rank 1 idlers)
becomes 1 masks "$first"
becomes 4 masks "$second"
ann ballast run --place bunch -o beside.json -- mpirun.mpich -np 2 steps.mpich 2 100000
refuses "other jobs hold CPUs 1,4" ann ballast run --place bunch -- "${mpirun[@]}" -np 6 true
is "0 1-3 1 4-7" eval "ann ballast place --job $(job idlers) --policy scatter:socket | xargs"
refuses "2 ranks" ann ballast place --job "$(job idlers)" --policy 7
is 4-7 masks "$second"
touch placed
wait $!
becomes "" pgrep ballast-guard
