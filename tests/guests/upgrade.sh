# shellcheck shell=bash
# In a guest: the package is upgraded under ann's jobs, one that lends and one with the DLB library.
# The arguments are the prefix that is not to be used, and a program for that library.
if [ "$1" != --jobs ]; then
    mount -t tmpfs none "$1"
    cp "$2" /usr/bin/neighbour
    echo 0 >/proc/sys/kernel/sched_autogroup_enabled
    . ./boot-systemd.sh
    exit
fi

. ./checks.sh
ann() { setpriv --reuid ann --regid ann --init-groups env HOME=/home/ann "$@"; }
agent() { systemctl show --value --property MainPID ballast; }
count() { ballast mask list | grep -c "$1"; }
ask() { echo "$*" >&7 && head -1 <&8; }
echo 'steering = ["ann"]' >>/etc/ballast/agent.toml
systemctl reload ballast

ann ballast run --lend --spare-threads 1 -o lent.json -- mpirun.mpich -np 2 --bind-to core steady.mpich stop >lent.txt 2>lent.log &
lender=$!
mkfifo /run/to-library /run/from-library
ann neighbour 6 </run/to-library >/run/from-library &
library=$!
exec 7>/run/to-library 8</run/from-library
first=$(rank 0 steady.mpich)
becomes 1 count cooperates
becomes IDL has_class "$first" IDL

before=$(agent)
dpkg --install --no-triggers /tmp/next.deb
[ "$(agent)" != "$before" ]
member=$(pgrep -x neighbour)
grep 'libdlb.so (deleted)' "/proc/$member/maps"
becomes 2 count lends
becomes IDL has_class "$first" IDL
# The old library still hears of a mask from the new agent.
is 1 count cooperates
ann ballast mask set "$member" 5 --enforcer affinity
becomes 32 ask poll
exec 7>&-
wait $library
is 0 systemctl show --value --property NRestarts ballast

# The job ends in the midst of another restart, so the old `run` has to wait for its report.
systemctl stop ballast
touch stop
becomes 1 grep -c 'waiting for the agent' lent.log
systemctl start ballast
wait $lender
ballast report "$(ballast jobs | awk '/steady/ { print $1 }')" -o stored.json
is 0 eval "journalctl --unit ballast | grep -c -e SIGKILL -e Failed"
touch finished
