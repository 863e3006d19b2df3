# shellcheck shell=bash
# In a guest: the DLB library from the package, with four CPUs a process, and for four ranks of two.
# The arguments are the prefix that is not to be used, a cooperative skew, and the checkers.
. ./checks.sh
mount -t tmpfs none "$1"
cp "$2" cooperative
for checker in "${@:3}"; do cp "$checker" checker && setpriv --reuid ann ./checker || exit; done >checkers.txt
export OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive DLB_ARGS=--lewi
job=(mpirun.openmpi -np 4 --map-by core --bind-to core --mca mpi_yield_when_idle 1)
work=(3 4000000 70 8 fixed)
"${job[@]}" skew.openmpi "${work[@]}" >alone.txt
ballast run -o lent.json -- "${job[@]}" dlb_run ./cooperative "${work[@]}" >lent.txt
is '' find /dev/shm -name 'ballast-dlb-*'
