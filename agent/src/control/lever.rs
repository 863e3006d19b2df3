//! The changes to cgroups that last as long as a loan.

use super::{
    cgroup::{self, Cgroup},
    fence,
    target::{HELPERS, Target},
};
use crate::{
    cpus::CpuSet,
    discover::{launcher::ancestors, slurm},
};
use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

/// Each file that lowers a cgroup, best first, with its lowest value.
const WEIGHTS: [(&str, &str); 3] = [("cpu.idle", "1"), ("cpu.weight", "1"), ("cpu.shares", "2")];

/// One such change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lever {
    /// The cpu controller is turned off for this cgroup's children.
    Controller(Cgroup),
    /// A file gets another value.
    File {
        /// The file.
        path: PathBuf,
        /// What it held.
        was: String,
        /// What it is given.
        becomes: String,
    },
}

/// The `parties`, their descendants, and the shells and launchers above them.
fn kin(parties: &[&Target]) -> HashSet<i32> {
    let above = parties.iter().flat_map(|it| ancestors(&it.process)).map(|it| it.pid);
    let below = parties.iter().flat_map(|it| it.family(|_| true)).map(|it| it.id.pid.raw());
    above.chain(below).chain(parties.iter().map(|it| it.id.pid.raw())).collect()
}

/// Fails if `cgroup` holds a stranger to `kin`, or one of those below it that `follow` it does.
fn require_own(
    cgroup: &Cgroup,
    kin: &HashSet<i32>,
    follows: &dyn Fn(&Cgroup) -> bool,
) -> Result<()> {
    let is_kin = |pid: &str| {
        let stat = pid.parse().ok().and_then(|pid| Process::new(pid).and_then(|it| it.stat()).ok());
        stat.is_none_or(|it| {
            kin.contains(&it.pid) || kin.contains(&it.ppid) && HELPERS.contains(&&*it.comm)
        })
    };
    let members = cgroup.read("cgroup.procs").unwrap_or_default();
    ensure!(members.lines().all(is_kin), "{} has other work in it", cgroup.path.display());
    cgroup.children().filter(follows).try_for_each(|child| require_own(&child, kin, follows))
}

impl Lever {
    /// The lever that lowers `cgroup`, which must be a part of a Slurm job or be the `parties`' alone.
    pub fn lowering(cgroup: &Cgroup, parties: &[&Target]) -> Result<Self> {
        if !slurm::is_within_job(&cgroup.path) {
            require_own(cgroup, &kin(parties), &|_| true)?;
        }
        // Turning cpu.idle off again sets the usual weight.
        let is_usual = cgroup.lists("cpu.weight", "100") || cgroup.lists("cpu.shares", "1024");
        let mut files = WEIGHTS.iter().skip((!is_usual).into());
        let (file, becomes) =
            files.find(|(file, _)| cgroup.has(file)).context("it has no weight")?;
        let was = cgroup.read(file).context("its weight cannot be read")?;
        Ok(Self::File { path: cgroup.path.join(file), was, becomes: (*becomes).into() })
    }

    /// The levers that add `cpus` to the cpusets of `target`, outermost first.
    pub fn widening(target: &Target, cpus: &CpuSet) -> Result<Vec<Self>> {
        let (mut levers, kin) = (Vec::new(), kin(&[target]));
        for cgroup in fence::home_of(&target.process).iter().flat_map(Cgroup::lineage) {
            let was = cgroup.read("cpuset.cpus").unwrap_or_default();
            if let Some(own) = was.parse::<CpuSet>().ok().filter(|own| !cpus.is_subset(own)) {
                // A child with no CPUs of its own has its parent's.
                require_own(&cgroup, &kin, &|child| {
                    child.read("cpuset.cpus").is_none_or(|it| it.is_empty())
                })?;
                let (path, becomes) = (cgroup.path.join("cpuset.cpus"), (&own | cpus).to_string());
                levers.insert(0, Self::File { path, was, becomes });
            }
        }
        Ok(levers)
    }

    /// What it changes.
    pub fn path(&self) -> &Path {
        match self {
            Self::Controller(cgroup) => &cgroup.path,
            Self::File { path, .. } => path,
        }
    }

    /// Makes the change, or takes it back.
    pub fn set(&self, pulled: bool) -> Result<()> {
        match self {
            Self::Controller(cgroup) => {
                cgroup.write("cgroup.subtree_control", if pulled { "-cpu" } else { "+cpu" })
            }
            Self::File { path, was, becomes } => {
                cgroup::write(path, if pulled { becomes } else { was })
            }
        }
    }

    /// Takes it back, unless the cgroup has gone or somebody else has changed it since.
    pub fn restore(&self) {
        let is_pulled = match self {
            Self::Controller(cgroup) => cgroup.path.exists(),
            Self::File { path, becomes, .. } => {
                fs::read_to_string(path).is_ok_and(|now| now.trim() == becomes)
            }
        };
        if is_pulled && let Err(error) = self.set(false) {
            tracing::warn!("{error:#}");
        }
    }
}
