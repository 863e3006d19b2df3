# shellcheck shell=bash
# In a guest: the package's unit starts the agent, and ann's jobs run from a service of their own.
if [ "${1-}" = --jobs ]; then
    systemctl is-enabled ballast && systemctl is-active ballast
    printf 'probes = ["ann"]\nsteering = ["ann"]\n' >>/etc/ballast/agent.toml
    systemctl reload ballast
    ann() { setpriv --reuid ann --regid ann --init-groups env HOME=/home/ann "$@"; }
    ann ballast run -o sampled.json -- mpirun.openmpi -np 2 steps.openmpi 40 100000 >sampled.txt
    ann ballast run --exact -o exact.json -- mpirun.mpich -np 2 steps.mpich 20 100000 >exact.txt
    # An MPI that only ann can read, in the home directories that the unit hides.
    install -D -o ann -m 400 /usr/lib/x86_64-linux-gnu/libmpi.so.40 -t /home/ann/lib
    ann LD_LIBRARY_PATH=/home/ann/lib ballast run -o private.json -- mpirun.openmpi -np 2 steps.openmpi 40 100000 >private.txt
    ann OMP_NUM_THREADS=2 ballast run --lend -o lent.json -- mpirun.openmpi -np 2 --mca mpi_yield_when_idle 0 skew.openmpi 4 2000000 90 1 fixed
    # shellcheck disable=SC2016
    ann sh -c 'ballast mask set $$ 3 --enforcer cpuset && cat /proc/$$/cgroup' >fenced.txt
    curl --silent --fail http://127.0.0.1:9756/metrics >metrics.txt
    [ "$(systemctl show --value --property NRestarts ballast)" = 0 ]
    touch finished
    exit
fi

. ./boot-systemd.sh
