//! The changes to cgroups that last as long as a loan.

use super::{
    cgroup::{self, Cgroup},
    fence,
    target::Target,
};
use crate::{
    cpus::CpuSet,
    discover::{launcher::ancestors, slurm},
};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{collections::HashSet, fs, path::PathBuf};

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

impl Lever {
    /// The lever that lowers `cgroup`. That must be a part of a Slurm job, or hold nothing but the
    /// `parties`, their descendants, and the shells and launchers above them.
    pub fn lowering(cgroup: &Cgroup, parties: &[&Target]) -> Result<Self> {
        let above = parties.iter().flat_map(|it| ancestors(&it.process)).map(|it| it.pid);
        let below = parties.iter().flat_map(|it| it.family(|_| true)).map(|it| it.id.pid.raw());
        let kin: HashSet<_> =
            above.chain(below).chain(parties.iter().map(|it| it.id.pid.raw())).collect();
        // `ballast run` has a guard, and a `cat` that stands witness to signals.
        let is_kin = |pid: &str| {
            let stat =
                pid.parse().ok().and_then(|pid| Process::new(pid).and_then(|it| it.stat()).ok());
            stat.is_none_or(|it| {
                kin.contains(&it.pid)
                    || kin.contains(&it.ppid) && ["cat", "ballast-guard"].contains(&&*it.comm)
            })
        };
        let is_own = cgroup.children().next().is_none()
            && cgroup.read("cgroup.procs").unwrap_or_default().lines().all(is_kin);
        ensure!(
            is_own || slurm::is_within_job(&cgroup.path),
            "{} has other work in it",
            cgroup.path.display()
        );
        // Turning cpu.idle off again sets the usual weight.
        let is_usual = cgroup.lists("cpu.weight", "100") || cgroup.lists("cpu.shares", "1024");
        let mut files = WEIGHTS.iter().skip((!is_usual).into());
        let (file, becomes) =
            files.find(|(file, _)| cgroup.has(file)).context("it has no weight")?;
        let was = cgroup.read(file).context("its weight cannot be read")?;
        Ok(Self::File { path: cgroup.path.join(file), was, becomes: (*becomes).into() })
    }

    /// The levers that add `cpus` to the cpusets of `target`, outermost first.
    pub fn widening(target: &Target, cpus: &CpuSet) -> Vec<Self> {
        let widen = |cgroup: Cgroup| {
            let was = cgroup.read("cpuset.cpus")?;
            let own = was.parse::<CpuSet>().ok().filter(|own| !cpus.is_subset(own))?;
            Some(Self::File {
                path: cgroup.path.join("cpuset.cpus"),
                was,
                becomes: (&own | cpus).to_string(),
            })
        };
        let home = fence::home_of(&target.process);
        home.iter()
            .flat_map(Cgroup::lineage)
            .filter_map(widen)
            .collect_vec()
            .into_iter()
            .rev()
            .collect()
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
