# shellcheck shell=bash
# In a guest: an agent, and what the scripts that test the sched_ext scheduler share.
. ./checks.sh
mount -t cgroup2 none /sys/fs/cgroup
unset BALLAST_SCHEDULER
export OMP_NUM_THREADS=2 OMPI_MCA_mpi_warn_on_fork=0
spinning=(mpirun.openmpi -np 4 --map-by core --bind-to core --mca mpi_yield_when_idle 0)

start_agent() {
    ballast agent 2>>agent.log &
    agent=$!
    becomes 0 eval 'ballast jobs >/dev/null; echo $?'
}
kill_agent() {
    kill -KILL "$agent"
    wait "$agent" || true
    becomes disabled state
}
state() { cat /sys/kernel/sched_ext/state; }
loads() { cat /sys/kernel/sched_ext/enable_seq; }
# How many ranks lend by sched_ext, and how many in any way.
lenders() { ballast mask list | awk '/lends by sched_ext/ { ours++ } /lends/ { all++ } END { print ours + 0, all + 0 }'; }

# Runs four ranks that check their sums, until the file `stop` is there.
start_steady() {
    rm -f stop
    ballast run --lend -- "${spinning[@]}" steady.openmpi stop >steady.txt 2>steady.log &
    steady=$!
    # shellcheck disable=SC2034 # The scripts use it.
    first=$(rank 0 steady.openmpi)
    becomes "4 4" lenders
}
end_steady() {
    touch stop
    wait "$steady"
    is 4 grep -c 'wrong=0$' steady.txt
}

hotplug() {
    echo 0 >"/sys/devices/system/cpu/cpu$1/online"
    echo 1 >"/sys/devices/system/cpu/cpu$1/online"
}
# hog CPU SECONDS: a real-time task holds the CPU.
hog() { timeout "$2" taskset -c "$1" chrt -f 50 sh -c 'while :; do :; done' || [ $? = 124 ]; }

# What the kernel has had to complain of, with the lines that follow.
complaints() { dmesg | grep -A 60 -e 'runnable task stall' -e 'runtime error' -e 'WARNING:'; }
