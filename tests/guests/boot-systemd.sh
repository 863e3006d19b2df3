# shellcheck shell=bash
# In a guest: boots systemd in a pid namespace, with the agent and with a service that runs the calling
# script again, with --jobs. That has to make the file `finished`.
mount -t cgroup2 none /sys/fs/cgroup
env | grep -E '^(OMP|HYDRA|UCX)' >/etc/jobs.env
cat >/etc/systemd/system/jobs.service <<UNIT
[Unit]
Wants=ballast.service systemd-journald.service
After=ballast.service
DefaultDependencies=no
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
AllowedCPUs=0-7
EnvironmentFile=/etc/jobs.env
WorkingDirectory=/exchange
ExecStart=bash -ex $0 --jobs $*
ExecStopPost=journalctl --unit ballast --no-pager
StandardOutput=file:/exchange/jobs.log
UNIT
# The rest of a boot is of no use here, and slow under emulation.
mkdir /etc/systemd/system/ballast.service.d
printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/ballast.service.d/early.conf
container="test" unshare --pid --fork --mount-proc /lib/systemd/systemd --show-status=false --unit=jobs.service || true
cat jobs.log
[ -e finished ]
