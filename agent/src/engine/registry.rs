//! The worlds on this node that are running or have just ended, each with its name in the store.
//!
//! The ledger knows processes. This groups them by user, job and world, remembers those that have
//! ended, and carries on from the checkpoints of an earlier agent.

use super::Engine;
use crate::{
    control::target::Target,
    kernel,
    measure::{member::Member, worlds},
    record::{Edge, Rank, Record, merge::merge, store::Name},
};
use ballast_common::{event::Drops, units::Nanos};
use itertools::Itertools;
use std::collections::HashMap;

/// A world keeps this many ended processes. A launch has far fewer ranks on one node, unless its
/// ranks run one MPI program after another.
const MAX_ENDED: usize = 4096;
/// This many ended worlds stay in memory. Older ones are in the store.
const MAX_LINGERING: usize = 1024;
/// The ranks of a checkpoint have this long to be found again. After that, their ids have been reused.
const GRACE: Nanos = Nanos::millis(60_000);

/// User, job and world.
type Key = (u32, String, String);

fn key(member: &Member) -> Key {
    let identity = member.identity();
    (identity.uid, identity.job(), identity.seat.world.clone())
}

/// Whether a rank of a checkpoint may still be found.
fn is_awaited(rank: &Rank, past_grace: bool) -> bool {
    !past_grace && Target::open(rank.pid).is_ok()
}

struct Launch {
    name: Name,
    ended: Vec<Member>,
    /// What an earlier agent measured.
    earlier: Option<Record>,
    drops_before: Drops,
    drops: Drops,
    /// When its last process ended.
    idle_since: Option<Nanos>,
    left_out: bool,
}

/// One world's record, and whether any of its processes is left.
pub struct Entry {
    /// Its name.
    pub name: Name,
    /// Its record.
    pub record: Record,
    /// Whether it runs.
    pub running: bool,
}

/// The worlds in memory.
pub struct Registry {
    launches: HashMap<Key, Launch>,
    grace_until: Nanos,
    /// Processes that ended and were not kept.
    pub left_out: u64,
}

impl Launch {
    fn new(name: Name, drops_before: Drops) -> Self {
        let (ended, earlier, drops, idle_since, left_out) = Default::default();
        Self { name, ended, earlier, drops_before, drops, idle_since, left_out }
    }

    fn entry(&self, live: &[&Member], engine: &Engine, past_grace: bool) -> Option<Entry> {
        let mut record = worlds::assemble(live.iter().copied().chain(&self.ended), &engine.node);
        (record.job, record.drops) = (Some(self.name.job.clone()), self.drops);
        record.user =
            live.first().copied().or(self.ended.first()).map(|it| it.identity().user.clone());
        if self.left_out {
            record.problems.push(format!(
                "Only the first {MAX_ENDED} processes of a launch on one node are kept"
            ));
        }
        let parts =
            self.earlier.iter().cloned().chain([record]).filter(|part| !part.worlds.is_empty());
        let mut record = merge(parts.collect());
        for rank in record.worlds.iter_mut().flat_map(|world| &mut world.ranks) {
            if rank.window.end == Edge::Open
                && live.iter().all(|it| it.identity().pid != rank.pid)
                && !is_awaited(rank, past_grace)
            {
                rank.window.end = Edge::Missed;
                rank.problems.push("the end came while the agent was not running".into());
            }
        }
        (!record.worlds.is_empty()).then(|| Entry {
            name: self.name.clone(),
            record,
            running: self.idle_since.is_none(),
        })
    }
}

impl Registry {
    /// Starts from the `checkpoints` of an earlier agent.
    pub fn new(checkpoints: Vec<(Name, Record)>) -> Self {
        let launches = checkpoints.into_iter().map(|(name, record)| {
            let key = (name.uid, name.job.clone(), name.world.clone());
            (key, Launch { earlier: Some(record), ..Launch::new(name, Drops::default()) })
        });
        Self { launches: launches.collect(), grace_until: kernel::now() + GRACE, left_out: 0 }
    }

    /// Whether there is nothing in memory.
    pub fn is_empty(&self) -> bool {
        self.launches.is_empty()
    }

    fn launch(&mut self, member: &Member, engine: &Engine, drops: Drops) -> &mut Launch {
        self.launches.entry(key(member)).or_insert_with_key(|(uid, job, world)| {
            let run = member.identity().run.as_ref().map(|tag| tag.id.clone()).unwrap_or_default();
            let start_unix_ns = engine.node.boot_unix + member.admission.adopted;
            Launch::new(
                Name { start_unix_ns, uid: *uid, job: job.clone(), world: world.clone(), run },
                drops,
            )
        })
    }

    /// Takes in the engine's last reading, and gives the worlds that have ended since the one
    /// before. Worlds that ended more than `linger` ago are forgotten.
    pub fn update(&mut self, engine: &mut Engine, drops: Drops, linger: Nanos) -> Vec<Entry> {
        for member in std::mem::take(&mut engine.ended) {
            let launch = self.launch(&member, engine, drops);
            launch.idle_since = None;
            if launch.ended.len() >= MAX_ENDED {
                launch.ended.retain(Member::uses_mpi);
            }
            if launch.ended.len() < MAX_ENDED {
                launch.ended.push(member);
            } else {
                launch.left_out = true;
                self.left_out += 1;
            }
        }
        let live = engine.members().into_group_map_by(|member| key(member));
        for members in live.values() {
            self.launch(members[0], engine, drops).idle_since = None;
        }

        let now = kernel::now();
        let (mut finished, past_grace) = (Vec::new(), now >= self.grace_until);
        self.launches.retain(|key, launch| {
            if let Some(since) = launch.idle_since {
                return now - since <= linger;
            }
            launch.drops = drops - launch.drops_before;
            let awaits = |earlier: &Record| earlier.ranks().any(|it| is_awaited(it, past_grace));
            if live.contains_key(key) || launch.earlier.as_ref().is_some_and(awaits) {
                return true;
            }
            launch.idle_since = Some(now);
            launch.entry(&[], engine, true).map(|entry| finished.push(entry)).is_some()
        });
        let newest_first =
            self.launches.values().filter_map(|it| it.idle_since).sorted_unstable().rev();
        if let Some(cut) = { newest_first }.nth(MAX_LINGERING) {
            self.launches.retain(|_, launch| launch.idle_since.is_none_or(|since| since > cut));
        }
        finished
    }

    /// The worlds that are `wanted`, by their name and by whether they run.
    pub fn entries(&self, engine: &Engine, wanted: impl Fn(&Name, bool) -> bool) -> Vec<Entry> {
        let live = engine.members().into_group_map_by(|member| key(member));
        let launches = self.launches.iter().filter(|(key, launch)| {
            // The runs that follow one another in one task are all in its world.
            let members = live.get(key).into_iter().flatten().copied().chain(&launch.ended);
            let runs = members.filter_map(|it| Some(&it.identity().run.as_ref()?.id));
            let mut runs = [&launch.name.run].into_iter().chain(runs).dedup();
            runs.any(|run| {
                wanted(
                    &Name { run: run.clone(), ..launch.name.clone() },
                    launch.idle_since.is_none(),
                )
            })
        });
        let past_grace = kernel::now() >= self.grace_until;
        launches
            .filter_map(|(key, it)| {
                it.entry(live.get(key).map_or(&[], Vec::as_slice), engine, past_grace)
            })
            .collect()
    }
}
