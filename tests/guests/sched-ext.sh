# shellcheck shell=bash
# In a guest: jobs lend by sched_ext where that is allowed, and live through all that can befall it.
# With the argument `brief`, they only lend.
. ./sched-ext-checks.sh
as_ann() { setpriv --reuid ann --regid ann --clear-groups env HOME=/home/ann "$@"; }
work=(6 2000000 70 2)
printf '[allow]\nsteering = ["ann"]\n' >/etc/ballast/agent.toml
start_agent

# The operator has to allow it.
refuses allow.sched_ext as_ann ballast run --lend --scheduler sched_ext -- true
as_ann ballast run --lend -o not-allowed.json -- mpirun.openmpi -np 2 skew.openmpi 2 500000 90 1 fixed
is 0 loads
echo 'sched_ext = ["ann"]' >>/etc/ballast/agent.toml
kill -HUP $agent
becomes 1 eval "as_ann ballast doctor | grep -c sched_ext"
as_ann ballast run --lend -o hydra.json -- mpirun.mpich -np 4 skew.mpich "${work[@]}" moving >hydra.txt
becomes disabled state

# Without an agent, and with another job that borrows.
touch mark
BALLAST_SOCKET=/run/none ballast run --borrow -- analysis 2 mark &
BALLAST_SOCKET=/run/none ballast run --lend -o open-mpi.json -- "${spinning[@]}" skew.openmpi "${work[@]}" fixed >open-mpi.txt 2>open-mpi.log
rm mark
wait $!
is disabled state
is '' complaints
[ "${1-}" != brief ] || exit 0

start_steady
becomes "0-1 0-7" masks "$first"
# Another process's scheduler is left alone, and gives a job that lends without it its share.
before=$(loads)
BALLAST_SOCKET=/run/none ballast run --lend -o rival.json -- mpirun.openmpi -np 2 --bind-to core skew.openmpi 2 200000 90 1 fixed >/dev/null
is "$before" loads

# A rank's caller keeps to a new mask, and its guests to what the job's ranks own.
ballast mask set "$first" 0
becomes "0 0,2-7" masks "$first"
ballast mask reset "$first"
becomes "0-1 0-7" masks "$first"

hotplug 5
becomes 1 eval "echo \$((\$(loads) > $before))"
becomes "4 4" lenders
hog 3 2
is enabled state
is "4 4" lenders

echo S >/proc/sysrq-trigger
becomes "0 4" lenders
grep -q 'the kernel ejected sched_ext: disabled by sysrq-S' agent.log
ballast lend on --scheduler sched_ext "$(job steady.openmpi)"
becomes "4 4" lenders

kill_agent
becomes 0-1 masks "$first"
start_agent
becomes "4 4" lenders
end_steady
becomes disabled state

# A rank that is killed takes its job along, and nothing else.
start_steady
kill -KILL "$first"
if wait $steady; then fail "the job succeeded"; fi
becomes disabled state

# It would let other work exceed its quota.
kill $agent && wait $agent
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/capped
echo 50000 >/sys/fs/cgroup/capped/cpu.max
sleep 600 &
echo $! >/sys/fs/cgroup/capped/cgroup.procs
ballast run --lend -o quota.json -- mpirun.openmpi -np 2 skew.openmpi 2 200000 90 1 fixed
is '' complaints
