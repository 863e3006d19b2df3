//! Runs a command on CPUs that are reserved for it, as `dlb_run` and `dlb_taskset` do.

use crate::{drom, system};
use ballast_common::cpus::CpuSet;
use std::{error::Error, ffi::OsString, os::unix::process::CommandExt, process::Command};

/// Becomes `command`, with this process's CPUs reserved for it. With `placement` it gets those CPUs
/// instead, under those flags of DROM. The reservation ends with the process. It returns only if it fails.
pub fn launch(command: &[OsString], placement: Option<(CpuSet, u32)>) -> Box<dyn Error> {
    let Some((program, arguments)) = command.split_first() else {
        return "no command was given".into();
    };
    let (flags, pid) = (placement.as_ref().map(|it| it.1), system::pid());
    let cpus = placement.map_or_else(system::affinity, |it| it.0);
    if let Err(code) = drom::attach().and_then(|_| drom::reserve(pid, &cpus, flags.unwrap_or(0))) {
        let _ = drom::detach();
        return format!("cannot reserve {}: {code}", cpus.named()).into();
    }
    let mut command = Command::new(program);
    let words = format!(
        "{} {}",
        std::env::var("DLB_ARGS").unwrap_or_default(),
        drom::reservation_arguments(pid, flags)
    );
    command.args(arguments).env("DLB_ARGS", words.trim());
    if flags.is_some() && std::env::var_os("OMP_NUM_THREADS").is_some() {
        command.env("OMP_NUM_THREADS", cpus.len().to_string());
    }
    let error =
        if system::set_affinity(&cpus) { command.exec() } else { std::io::Error::last_os_error() };
    let _ = (drom::cancel(pid, drom::RETURN_STOLEN), drom::detach());
    format!("cannot run {} on {}: {error}", program.display(), cpus.named()).into()
}
