# shellcheck shell=bash
# In a guest: four ranks of two CPUs lend under each launcher, and two ranks are rebalanced.
mount -t cgroup2 none /sys/fs/cgroup
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
export OMP_NUM_THREADS=2 OMP_PLACES=threads
work=(6 2000000 70 2)
ballast run --lend -o open-mpi.json -- mpirun.openmpi -np 4 --map-by core --bind-to core skew.openmpi "${work[@]}" fixed >open-mpi.txt
ballast run --lend -o hydra.json -- mpirun.mpich -np 4 skew.mpich "${work[@]}" moving >hydra.txt
unset OMP_PLACES
OMP_NUM_THREADS=8 OMP_WAIT_POLICY=passive ballast run --rebalance -o rebalanced.json -- \
    mpirun.openmpi -np 2 --map-by socket --bind-to socket skew.openmpi 30 500000 90 1 fixed >/dev/null

# Without a cpu cgroup to be had, Hydra's sessions cannot be brought together.
while pgrep ballast; do sleep 0.5; done
[ -z "$(find /sys/fs/cgroup -name 'ballast-*')" ]
echo -cpu >/sys/fs/cgroup/cgroup.subtree_control
echo 1 >/proc/sys/kernel/sched_autogroup_enabled
ballast run --lend -- mpirun.mpich -np 2 skew.mpich 1 500000 90 1 fixed 2>declined.txt
