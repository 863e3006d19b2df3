//! Starts a process that its parent can always find and end, with all that it starts.

use super::sched;
use crate::cpus::CpuSet;
use nix::sys::{
    prctl,
    resource::{Resource, setrlimit},
    signal::Signal,
};
use std::{os::unix::process::CommandExt, process::Command};

/// Makes `command` start on `cpus` and in a process group of its own, adopt its own orphans, and be
/// killed with the thread that starts it. prctl(2) says that both settings outlast `execve`.
/// `descriptors` are its soft and hard limits on those.
pub fn keep(command: &mut Command, cpus: Option<CpuSet>, descriptors: Option<(u64, u64)>) {
    let prepare = move || {
        prctl::set_child_subreaper(true)?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        descriptors.iter().try_for_each(|it| setrlimit(Resource::RLIMIT_NOFILE, it.0, it.1))?;
        cpus.iter().try_for_each(|it| sched::set_affinity(sched::SELF, it))
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.process_group(0).pre_exec(prepare) };
}
