//! An ordinary command with all that it starts: kept on its CPUs, stopped, and moved.

use crate::{
    control::pins,
    cpus::CpuSet,
    tasks::{graph::Command, host},
};
use anyhow::Result;
use ballast_common::units::{Nanos, Pid};
use nix::sys::signal::Signal;

/// Threads that have strayed are looked for after this time, and then ever more seldom.
const FIRST_LOOK: Nanos = Nanos::millis(40);
const LONGEST_REST: Nanos = Nanos::millis(2000);
/// Open MPI would bind each job's ranks to the node's first cores. These are for versions 4 and 5.
const UNBOUND: [&str; 2] =
    ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"];

pub(super) struct Process {
    pub(super) pid: Pid,
    /// Those that it has, or last had.
    cpus: CpuSet,
    /// Its resource and its units there, while it is running.
    pub(super) units: Option<(usize, Vec<u32>)>,
    /// Whether a `ballast` within it deals with the ownership table.
    pub(super) delegates: bool,
    born: Nanos,
    next_look: Nanos,
}

impl Process {
    pub(super) fn start<'a>(
        now: Nanos,
        command: &'a Command,
        cpus: CpuSet,
        more: impl Iterator<Item = (&'a str, String)>,
    ) -> Result<Self> {
        let mut child = std::process::Command::new(&command.words[0]);
        child.args(&command.words[1..]).current_dir(&command.dir);
        child.envs(
            UNBOUND.iter().filter(|it| std::env::var_os(it).is_none()).map(|it| (it, "none")),
        );
        child.env("BALLAST_CPUS", cpus.to_string()).envs(more).envs(&command.env);
        let pid = host::spawn(&mut child, Some(cpus.clone()))?;
        Ok(Self {
            pid,
            cpus,
            units: None,
            delegates: false,
            born: now,
            next_look: now + FIRST_LOOK,
        })
    }

    /// Brings every thread onto its CPUs. One that was pinned keeps its position in `old`.
    fn gather(&self, old: &CpuSet) {
        for process in host::family(self.pid) {
            let (masks, strays) =
                (process.masks(), |now: &pins::Masks| pins::strays(now, old, &self.cpus));
            let plan = strays(&masks);
            if !plan.is_empty() {
                drop(
                    process
                        .pin(masks, plan, strays)
                        .inspect_err(|error| tracing::debug!("{error:#}")),
                );
            }
        }
    }

    /// `all` are the CPUs that a launcher may have bound its ranks within.
    pub(super) fn tick(&mut self, now: Nanos, all: &CpuSet) {
        if self.units.is_some() && now >= self.next_look {
            self.gather(all);
            self.next_look = now + (now - self.born).scaled(0.5).min(LONGEST_REST);
        }
    }

    pub(super) fn stop(&self) {
        host::stop(|| host::family(self.pid));
    }

    pub(super) fn go_on(&mut self, cpus: CpuSet) {
        let old = std::mem::replace(&mut self.cpus, cpus);
        self.gather(&old);
        host::family(self.pid).iter().rev().for_each(|it| host::signal(it, Signal::SIGCONT));
    }
}
