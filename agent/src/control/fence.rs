//! The enforcer that a process cannot escape: a cpuset of its own, just below its own cgroup.
//!
//! Under v2 the child is threaded, so the process stays in its parent's `cgroup.procs`, and under
//! its parent's limits, accounting and `cgroup.kill`. Nothing above the parent is touched.
//! Documentation/admin-guide/cgroup-v2.rst, "Threads".

use super::{cgroup::Cgroup, target::Target};
use crate::cpus::CpuSet;
use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, eaccess};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "ballast-";
const CONTROL: &str = "cgroup.subtree_control";

/// A process's cpuset, which may have yet to be made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    home: Cgroup,
    own: Cgroup,
}

fn is_fence(cgroup: &Cgroup) -> bool {
    let name = cgroup.path.file_name().and_then(|it| it.to_str()?.strip_prefix(PREFIX));
    name.is_some_and(|pid| pid.parse::<u32>().is_ok())
}

/// The cpuset cgroup that Slurm or systemd put the process in.
pub fn home_of(process: &Process) -> Option<Cgroup> {
    Cgroup::of(process, "cpuset")?.lineage().find(|it| !is_fence(it))
}

/// Moves a process out of a fence that it was born in.
pub fn leave_inherited(target: &Target) -> Result<()> {
    let is_inside = Cgroup::of(&target.process, "cpuset").is_some_and(|it| is_fence(&it));
    home_of(&target.process).filter(|_| is_inside).map_or(Ok(()), |home| home.take(target))
}

impl Fence {
    /// The fence that `target` can have. The error says why it can have none.
    pub fn plan(target: &Target) -> Result<Self> {
        let home = home_of(&target.process).context("no cgroup with cpusets is mounted")?;
        let place = home.path.display();
        ensure!(eaccess(&home.path, AccessFlags::W_OK).is_ok(), "{place} may not be written to");
        if home.unified && !home.lists(CONTROL, "cpuset") {
            // Before Linux 6.2, turning the controller on erases the masks in all cgroups below.
            ensure!(
                home.lists("cgroup.controllers", "cpuset") && home.has("cgroup.type"),
                "the cpuset controller is not turned on for {place}"
            );
            ensure!(home.children().all(|it| is_fence(&it)), "{place} has other cgroups below it");
        }
        let own = home.child(&format!("{PREFIX}{}", target.id.pid));
        Ok(Self { home, own })
    }

    /// Whether the process is in it.
    pub fn holds(&self, target: &Target) -> bool {
        Cgroup::of(&target.process, "cpuset").as_ref() == Some(&self.own)
    }

    /// Whether the process is in it, or where it was made for. Somebody may have moved it since.
    pub fn suits(&self, target: &Target) -> bool {
        home_of(&target.process).as_ref() == Some(&self.home)
    }

    /// Sets the CPUs of a fence that holds its process.
    pub fn resize(&self, cpus: &CpuSet) -> Result<()> {
        self.own.write("cpuset.cpus", cpus)
    }

    /// Makes the fence, and puts the process in.
    pub fn raise(&self, target: &Target, cpus: &CpuSet) -> Result<()> {
        let Self { home, own } = self;
        own.make()?;
        if home.unified {
            own.write("cgroup.type", "threaded")?;
            home.write(CONTROL, "+cpuset")?;
        } else {
            // A cpuset that balances its own load has the scheduler's domains rebuilt at each change.
            if home.lineage().any(|it| it.lists("cpuset.sched_load_balance", "1")) {
                own.write("cpuset.sched_load_balance", 0)?;
            }
            own.write("cpuset.mems", home.read("cpuset.effective_mems").unwrap_or_default())?;
        }
        self.resize(cpus)?;
        own.take(target)
    }

    /// Moves everybody back to the parent, children of the process too, and removes the fence.
    pub fn remove(&self) -> Result<()> {
        let Self { home, own } = self;
        own.dissolve()?;
        if home.unified && home.has("cgroup.type") && home.children().next().is_none() {
            drop(home.write(CONTROL, "-cpuset"));
        }
        Ok(())
    }
}
