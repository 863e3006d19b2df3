//! Scheduling groups, and the changes to them that lending needs.
//!
//! The kernel shares a CPU between groups first, and only then between a group's threads. So a
//! thread of low priority gives way only within its group. Where a process has a group to itself,
//! as Hydra's sessions and Slurm's task cgroups make it, that group's weight has to go down too.
//! sched(7), "The autogroup feature".

use super::{
    cgroup::{self, Cgroup},
    fence,
    target::{ProcessId, Target},
};
use crate::{
    cpus::CpuSet,
    discover::{launcher::ancestors, slurm},
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Pid;
use itertools::Itertools;
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Read, Write},
    path::PathBuf,
};

/// Each file that lowers a cgroup, best first, with its lowest value.
const WEIGHTS: [(&str, &str); 3] = [("cpu.idle", "1"), ("cpu.weight", "1"), ("cpu.shares", "2")];

/// One group that a process is scheduled in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    /// A cgroup with the cpu controller.
    Cgroup(Cgroup),
    /// The autogroup of the session with this id.
    Session(i32),
}

/// The groups that `process` is in, outermost first.
pub fn groups_of(process: &Process) -> Vec<Group> {
    let own = Cgroup::of(process, "cpu");
    let mut lineage = own.iter().flat_map(Cgroup::lineage).collect_vec();
    // A v1 root has a weight that counts for nothing.
    lineage.retain(|it| {
        it.has(if it.unified { "cpu.weight" } else { "cpu.shares" }) && !it.has("release_agent")
    });
    if !lineage.is_empty() {
        return lineage.into_iter().rev().map(Group::Cgroup).collect();
    }
    let is_on =
        fs::read("/proc/sys/kernel/sched_autogroup_enabled").is_ok_and(|it| it.starts_with(b"1"));
    let session = process.stat().ok().filter(|_| is_on && autogroup_nice(process).is_some());
    session.map(|stat| Group::Session(stat.session)).into_iter().collect()
}

fn autogroup_nice(process: &Process) -> Option<String> {
    let mut text = String::new();
    process.open_relative("autogroup").ok()?.read_to_string(&mut text).ok()?;
    Some(text.split_once(" nice ")?.1.trim().to_owned())
}

/// Something that a loan may change, with the value that it had.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lever {
    /// A session's weight, reached through any of these processes that is left in it.
    Session(Vec<ProcessId>, String),
    /// A cgroup's file, and the value that a loan gives it.
    File {
        /// The file.
        path: PathBuf,
        /// What it held.
        was: String,
        /// What it is given.
        becomes: String,
    },
}

/// A lever that is open for moving many times a second.
pub struct Grip {
    file: File,
    /// Up and down.
    values: [String; 2],
}

impl Lever {
    /// The lever that lowers `group`, which must hold nothing but `target`'s own line of processes,
    /// or be a part of its Slurm job.
    pub fn lowering(group: &Group, target: &Target) -> Result<Self> {
        let above = ancestors(&target.process).map(|it| Pid(it.pid.cast_unsigned()));
        let family = target.family(|_| true).into_iter().map(|it| it.id.pid);
        let kin: HashSet<_> = above.chain(family).chain([target.id.pid]).collect();
        // The helpers of the `ballast run` above it are no strangers.
        let is_kin = |pid: &Pid| {
            let process = Process::new(pid.raw());
            kin.contains(pid)
                || process.and_then(|it| it.stat()).ok().is_none_or(|it| {
                    it.comm == "cat" && kin.contains(&Pid(it.ppid.cast_unsigned()))
                        || it.state == 'Z'
                })
        };
        match group {
            Group::Session(session) => {
                let all = procfs::process::all_processes()?.flatten();
                let members = all.filter(|it| it.stat().is_ok_and(|stat| stat.session == *session));
                let members = members.map(|it| Pid(it.pid.cast_unsigned())).collect_vec();
                ensure!(members.iter().all(is_kin), "its session has other work in it");
                let ids = members.into_iter().filter_map(|pid| Some(Target::open(pid).ok()?.id));
                let nice =
                    autogroup_nice(&target.process).context("its autogroup cannot be read")?;
                Ok(Self::Session(ids.take(8).collect(), nice))
            }
            Group::Cgroup(cgroup) => {
                let members = cgroup.read("cgroup.procs").unwrap_or_default();
                let mut members = members.lines().filter_map(|pid| pid.parse().ok().map(Pid));
                let is_own = cgroup.children().next().is_none() && members.all(|pid| is_kin(&pid));
                let place = cgroup.path.display();
                ensure!(
                    is_own || slurm::is_within_job(&cgroup.path),
                    "{place} has other work in it"
                );
                // Turning cpu.idle off again sets the usual weight.
                let is_usual =
                    cgroup.lists("cpu.weight", "100") || cgroup.lists("cpu.shares", "1024");
                let mut files = WEIGHTS.iter().skip((!is_usual).into());
                let (file, becomes) =
                    files.find(|(file, _)| cgroup.has(file)).context("it has no weight")?;
                let was = cgroup.read(file).context("its weight cannot be read")?;
                Ok(Self::File { path: cgroup.path.join(file), was, becomes: (*becomes).into() })
            }
        }
    }

    /// The levers that add `cpus` to the cpusets of `target`, outermost first.
    pub fn widening(target: &Target, cpus: &CpuSet) -> Vec<Self> {
        let home = fence::home_of(&target.process);
        let widen = |cgroup: Cgroup| {
            let was = cgroup.read("cpuset.cpus")?;
            let own = was.parse::<CpuSet>().ok().filter(|own| !cpus.is_subset(own))?;
            Some(Self::File {
                path: cgroup.path.join("cpuset.cpus"),
                was,
                becomes: (&own | cpus).to_string(),
            })
        };
        home.iter()
            .flat_map(Cgroup::lineage)
            .filter_map(widen)
            .collect_vec()
            .into_iter()
            .rev()
            .collect()
    }

    /// Opens it.
    pub fn grip(&self) -> Result<Grip> {
        let open = |path: &PathBuf| {
            File::options()
                .write(true)
                .open(path)
                .with_context(|| format!("cannot change {}", path.display()))
        };
        match self {
            Self::File { path, was, becomes } => {
                Ok(Grip { file: open(path)?, values: [was.clone(), becomes.clone()] })
            }
            Self::Session(members, nice) => {
                let opened = members.iter().rev().find_map(|id| {
                    let file = open(&format!("/proc/{}/autogroup", id.pid).into());
                    Target::find(*id).map(|_| file)
                });
                Ok(Grip {
                    file: opened.context("its session has ended")??,
                    values: [nice.clone(), "19".into()],
                })
            }
        }
    }

    /// Gives it the value that it had, unless somebody else has changed it since.
    pub fn restore(&self) {
        let restored = match self {
            Self::File { path, was, becomes } => match fs::read_to_string(path) {
                Ok(now) if now.trim() == becomes => cgroup::write(path, was),
                _ => Ok(()),
            },
            Self::Session(..) => self.grip().map_or(Ok(()), |grip| grip.set(false)),
        };
        restored.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
}

impl Grip {
    /// Moves the lever to its other value, or back.
    pub fn set(&self, pulled: bool) -> Result<()> {
        let value = &self.values[usize::from(pulled)];
        (&self.file)
            .write_all(value.as_bytes())
            .context("cannot change a cgroup or a session's weight")
    }
}
