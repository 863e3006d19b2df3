# shellcheck shell=bash
# In a guest: one agent for the whole node, and jobs in awkward surroundings.
ann() { setpriv --reuid ann --regid ann --init-groups env HOME=/home/ann "$@"; }
start_agent() {
    ballast agent --config agent.toml &
    until ballast jobs >/dev/null 2>&1; do sleep 0.2; done
}
echo 'sampling_percent = 2' >agent.toml
steps=(mpirun.openmpi -np 2 steps.openmpi 40 100000)

# With no agent, real sudo runs the job as ann.
echo 'ann ALL=(ALL) NOPASSWD: SETENV: ALL' >/etc/sudoers
ann sudo --preserve-env ballast run -o sudo.json -- sh -c "[ \$(id -un) = ann ] && ${steps[*]}" >sudo.txt

# A job's MPI is on a FUSE mount whose server stops answering. The agent starts after that.
ann install -D /usr/lib/x86_64-linux-gnu/libmpi.so.40 -t /home/ann/real
mkdir /mnt/hung
bindfs -f -o attr_timeout=0 /home/ann/real /mnt/hung &
server=$!
until [ -e /mnt/hung/libmpi.so.40 ]; do sleep 0.2; done
LD_LIBRARY_PATH=/mnt/hung SLURM_JOB_ID=5 mpirun.openmpi -np 2 steps.openmpi 9000 100000 sleep &
stuck=$!
until [ "$(pgrep --count --runstates R steps.openmpi)" = 1 ] && sleep 5; do sleep 1; done
kill -STOP $server
start_agent
ann ballast run -o beside.json -- "${steps[@]}" >beside.txt
until ballast jobs | grep 'does not answer' >hung.txt; do sleep 1; done
ballast report 5 -o hung.json
kill -CONT $server
kill $stuck
wait $stuck || true

# ann's own FUSE mount, which refuses root.
ann mkdir /home/ann/mount
ann bindfs --no-allow-other /home/ann/real /home/ann/mount
if cat /home/ann/mount/libmpi.so.40 >/dev/null; then exit 1; fi
ann LD_LIBRARY_PATH=/home/ann/mount ballast run -o fuse.json -- "${steps[@]}" >fuse.txt

# Slurm's cgroups, as versions that Debian does not have lay them out. The environment lies.
in_cgroup() { (echo 0 >"$1/cgroup.procs" && exec "${@:2}"); }
mount -t tmpfs none /sys/fs/cgroup
mkdir /sys/fs/cgroup/freezer
mount -t cgroup -o none,name=freezer none /sys/fs/cgroup/freezer
mkdir -p /sys/fs/cgroup/{freezer,cpuset}/slurm/uid_0/job_4141/step_0
echo 0-2 >/sys/fs/cgroup/cpuset/slurm/uid_0/job_4141/cpuset.cpus
SLURM_JOB_ID=1 in_cgroup /sys/fs/cgroup/freezer/slurm/uid_0/job_4141/step_0 steps.mpich 10 100000
ballast report 4141 -o v1.json

mount -t cgroup2 none /sys/fs/cgroup
job=/sys/fs/cgroup/system.slice/slurmstepd.scope/s5K1KKYAYG5D00
mkdir -p $job/step_0/{slurm,user/task_0}
for parent in /sys/fs/cgroup{,/system.slice{,/slurmstepd.scope}}; do echo +cpuset >"$parent/cgroup.subtree_control"; done
echo 4-7 >$job/cpuset.cpus
in_cgroup $job/step_0/slurm bash -c 'exec -a "slurmstepd: [4242.0]" sleep 600' &
until pgrep --full '^slurmstepd'; do sleep 0.2; done
SLURM_JOB_ID=1 in_cgroup $job/step_0/user/task_0 steps.mpich 10 100000
ballast report 4242 -o sluid.json
