//! Scheduling groups, and putting ranks into one.
//!
//! The kernel shares a CPU between groups first, and only then between a group's threads, so a
//! waiter gives way only within its own. Hydra starts each rank in a session, which is a group
//! (sched(7), "The autogroup feature"), and Slurm gives each task a cgroup.

use super::{cgroup::Cgroup, lever::Lever, target::Target};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{fs, time::Duration};

/// A group in a kernel that budgets real-time work gets this many microseconds a second, for turns.
const URGENT_BUDGET: u32 = 50_000;

const ROOM: &str = "ballast-lend-";
/// A room is entered as soon as it is made, so one that is empty at this age has been abandoned.
const ABANDONED: Duration = Duration::from_mins(1);

/// The groups that a process is scheduled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Groups {
    /// The cgroups with the cpu controller, outermost first.
    Cgroups(Vec<Cgroup>),
    /// The autogroup of the session with this id.
    Session(i32),
}

impl Groups {
    /// Those of `process`.
    pub fn of(process: &Process) -> Self {
        let own = Cgroup::of(process, "cpu");
        // A v1 root has a weight that counts for nothing.
        let has_weight =
            |it: &Cgroup| it.has("cpu.weight") || it.has("cpu.shares") && !it.has("release_agent");
        let mut lineage = own.iter().flat_map(Cgroup::lineage).filter(has_weight).collect_vec();
        lineage.reverse();
        let is_on = || {
            fs::read("/proc/sys/kernel/sched_autogroup_enabled")
                .is_ok_and(|it| it.starts_with(b"1"))
        };
        let session = (lineage.is_empty() && is_on()).then(|| process.stat().ok()).flatten();
        session.map_or(Self::Cgroups(lineage), |stat| Self::Session(stat.session))
    }

    /// The cgroups among them.
    pub fn cgroups(&self) -> &[Cgroup] {
        match self {
            Self::Cgroups(cgroups) => cgroups,
            Self::Session(_) => &[],
        }
    }

    /// The outermost cgroup that `other` is not in.
    pub fn apart_from(&self, other: &Self) -> Option<&Cgroup> {
        self.cgroups().iter().find(|it| !other.cgroups().contains(it))
    }
}

/// The lever that turns the cpu controller off just above ranks that each have a cgroup, as Slurm's
/// tasks do. CPU time is still counted without it.
pub fn merging(ranks: &[Groups]) -> Result<Lever> {
    let parents = ranks.iter().map(|it| it.cgroups().iter().rev().nth(1)).all_equal_value();
    let parent = parents.ok().flatten().context("they are in different cgroups")?;
    let place = parent.path.display();
    ensure!(parent.unified, "each has a cpu cgroup of version 1 below {place}");
    let is_plain = |it: Cgroup| it.lists("cpu.weight", "100") && it.lists("cpu.max", "max");
    ensure!(parent.children().all(is_plain), "the cgroups below {place} have weights or quotas");
    Ok(Lever::Controller(parent.clone()))
}

/// A cpu cgroup for processes that are in none, and so are grouped by their sessions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room(Cgroup);

impl Room {
    /// The room of this name that `target` could enter.
    pub fn plan(target: &Target, name: &str) -> Result<Self> {
        let root = Cgroup::of(&target.process, "cpu").filter(|it| it.lineage().count() == 1);
        let root = root.filter(|it| !it.unified || it.lists("cgroup.subtree_control", "cpu"));
        let root = root.context("each is in a session of its own, and no cpu cgroup can be made: set kernel.sched_autogroup_enabled=0")?;
        Ok(Self(root.child(&format!("{ROOM}{name}"))))
    }

    /// Makes it if need be, and moves `target` in.
    pub fn enter(&self, target: &Target) -> Result<()> {
        if !self.0.path.exists() {
            self.remove_abandoned();
        }
        self.0.make()?;
        if self.0.has("cpu.rt_runtime_us") {
            self.0.write("cpu.rt_runtime_us", URGENT_BUDGET)?;
        }
        self.0.take(target)
    }

    /// A guard that is killed with its job leaves the room, and the real-time budget that it holds.
    /// The kernel refuses to remove one that is in use.
    fn remove_abandoned(&self) {
        let is_old = |it: &Cgroup| {
            let made = fs::metadata(&it.path).and_then(|it| it.modified());
            made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > ABANDONED))
        };
        let is_room = |it: &Cgroup| {
            it.path.file_name().is_some_and(|it| it.display().to_string().starts_with(ROOM))
        };
        let root = Cgroup { path: self.0.path.with_file_name(""), ..self.0 };
        for room in root.children().filter(is_room).filter(is_old) {
            drop(fs::remove_dir(room.path));
        }
    }

    /// Moves `target` out, if it is there.
    pub fn leave(&self, target: &Target) {
        if Cgroup::of(&target.process, "cpu").as_ref() == Some(&self.0) {
            drop(self.0.lineage().nth(1).map(|root| root.take(target)));
        }
    }

    /// Moves out whoever is left, and removes it.
    pub fn remove(&self) -> Result<()> {
        self.0.dissolve()
    }
}
