//! Answers a client's request, from the worlds in memory and those in the store. This blocks.
//!
//! Every lookup goes through [`Catalogue::of`], which is where users are kept to their own jobs.

use super::Agent;
use crate::{
    control::order::Setting,
    engine::{is_in_tree, registry::Entry},
    kernel::sched_ext,
    record::{
        Record,
        merge::merge,
        store::Name,
        summary::{JobSummary, RankSummary},
        user_and_job,
    },
    report::jobs::JobLine,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{
    order::{Order, Outcome, Scheduler},
    pop::Load,
    units::{Nanos, Pid},
    wire::{self, Permission, RankTimes, Reply, Request, Welcome},
};
use itertools::Itertools;
use nix::unistd::User;
use procfs::process::Process;
use serde::Serialize;
use std::{cmp::Reverse, collections::HashMap, fmt::Display, fs, os::unix::fs::MetadataExt};

/// How much of one job's stored records is read for a report, and for a line of `ballast jobs`.
const MAX_BYTES: u64 = 64 << 20;
const MAX_LISTED_BYTES: u64 = 32 << 20;

/// A client, as the kernel saw it connect.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub(super) uid: u32,
    pub(super) pid: Option<i32>,
}

/// The worlds that a caller may see and has asked about.
struct Catalogue<'a> {
    agent: &'a Agent,
    in_memory: HashMap<Name, Entry>,
    /// Those in memory too, newest first.
    names: Vec<Name>,
}

impl<'a> Catalogue<'a> {
    fn of(
        agent: &'a Agent,
        peer: Peer,
        stored: bool,
        wanted: impl Fn(&Name) -> bool + Clone + Send + 'static,
    ) -> Result<Self> {
        let owner = (peer.uid != 0).then_some(peer.uid);
        let wanted = move |name: &Name| owner.is_none_or(|uid| uid == name.uid) && wanted(name);
        let stored = if stored { agent.store.finished(owner) } else { Vec::new() };
        let stored = stored.into_iter().filter(wanted.clone());
        let entries = agent.core.entries(wanted)?;
        let in_memory: HashMap<_, _> =
            entries.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
        let names = stored.chain(in_memory.keys().cloned()).sorted_unstable().dedup().collect_vec();
        Ok(Self { agent, in_memory, names: names.into_iter().rev().collect() })
    }

    /// The worlds of each job, newest job first. Only a Slurm job has more than one: any other id
    /// that comes again is a launcher's name that was reused.
    fn jobs(&self) -> Vec<Vec<&Name>> {
        let job = |name: &&Name| {
            let launch =
                if name.job.starts_with("mpi-") { name.start_unix_ns } else { Nanos::ZERO };
            (name.uid, name.job.clone(), launch)
        };
        self.names
            .iter()
            .into_group_map_by(job)
            .into_values()
            .sorted_by_key(|names| Reverse(names[0]))
            .collect()
    }

    fn is_running(&self, names: &[&Name]) -> bool {
        names.iter().any(|name| self.in_memory.get(name).is_some_and(|entry| entry.running))
    }

    /// Reads the newest of `names` that fit in `room` bytes. What is left out or cannot be read is
    /// named in the record.
    fn record(&self, names: &[&Name], mut room: u64) -> Record {
        let read = |name: &&Name| {
            if let Some(entry) = self.in_memory.get(name) {
                return Ok(entry.record.clone());
            }
            room = room.saturating_sub(self.agent.store.bytes(name)?);
            ensure!(room > 0, "it is too large to read at once");
            self.agent.store.read(name)
        };
        let (parts, errors): (Vec<_>, Vec<_>) = names.iter().map(read).partition_result();
        let mut record = merge(parts);
        if let Some(error) = errors.first() {
            record.problems.push(format!(
                "{} of the job's {} worlds are left out: {error:#}",
                errors.len(),
                names.len()
            ));
        }
        record
    }
}

fn done(answer: impl Serialize) -> Result<Vec<u8>> {
    wire::frame(&Reply::Done(answer))
}

/// The reply to send.
pub(super) fn answer(agent: &Agent, peer: Peer, request: Request) -> Result<Vec<u8>> {
    match request {
        Request::Hello => {
            let caller = peer.pid.and_then(|pid| Process::new(pid).ok());
            let config = agent.config.borrow().clone();
            done(Welcome {
                version: env!("CARGO_PKG_VERSION").into(),
                watches_caller: caller.is_some_and(|caller| is_in_tree(&caller, agent.tree_root)),
                permissions: config.permissions(peer.uid),
            })
        }
        Request::Jobs(most) => {
            let all = Catalogue::of(agent, peer, most > 0, |_| true)?;
            let (running, finished): (Vec<_>, Vec<_>) =
                all.jobs().into_iter().partition(|it| all.is_running(it));
            let line = |names: &Vec<&Name>| {
                JobLine::of(
                    &names[0].job,
                    &all.record(names, MAX_LISTED_BYTES),
                    all.is_running(names),
                )
            };
            done(running.iter().chain(finished.iter().take(most)).map(line).collect_vec())
        }
        Request::Job(id) => done(job(agent, peer, &id)?),
        Request::Run(id) => {
            agent.core.let_run_end(id.clone())?;
            let all =
                Catalogue::of(agent, peer, true, move |name| !id.is_empty() && name.run == id)?;
            done(all.record(&all.names.iter().collect_vec(), MAX_BYTES))
        }
        Request::Steer(order) => done(steer(agent, peer, order)?),
        Request::Times => {
            let all = Catalogue::of(agent, peer, false, move |name| name.uid == peer.uid)?;
            let jobs = all
                .in_memory
                .values()
                .filter(|it| it.running)
                .map(|it| JobSummary::of(&it.record))
                .collect_vec();
            let times = |rank: &RankSummary| RankTimes {
                pid: rank.record.pid,
                load: Load { useful: rank.times.split.useful_ns, mpi: rank.times.split.mpi_ns },
                regions: rank
                    .record
                    .regions
                    .iter()
                    .map(|it| (it.name.clone(), it.times.load()))
                    .collect(),
            };
            done(jobs.iter().flat_map(JobSummary::ranks).map(times).collect_vec())
        }
        Request::Running => {
            let all = Catalogue::of(agent, peer, false, |_| true)?;
            done(
                all.jobs()
                    .iter()
                    .filter(|names| all.is_running(names))
                    .map(|names| all.record(names, MAX_BYTES))
                    .collect_vec(),
            )
        }
    }
}

/// A client in a container numbers processes in its own way.
fn own_number(peer: Peer, pid: Pid) -> Result<Pid> {
    let namespace =
        |pid: &dyn Display| fs::metadata(format!("/proc/{pid}/ns/pid")).map(|it| it.ino()).ok();
    let theirs =
        peer.pid.and_then(|pid| namespace(&pid)).context("the agent cannot see your processes")?;
    if Some(theirs) == namespace(&"self") {
        return Ok(pid);
    }
    let mut all =
        procfs::process::all_processes()?.flatten().filter(|it| namespace(&it.pid) == Some(theirs));
    let found = all.find(|it| {
        crate::discover::proc::status(it)
            .is_ok_and(|it| it.nspid.is_some_and(|ids| ids.last() == Some(&pid.raw())))
    });
    found
        .map(|it| Pid(it.pid.cast_unsigned()))
        .with_context(|| format!("there is no process {pid}"))
}

fn steer(agent: &Agent, peer: Peer, mut order: Order) -> Result<Outcome> {
    let config = agent.config.borrow().clone();
    if order.steers() && !config.authorize(peer.uid, Permission::Steering, &format!("{order:?}")) {
        return Err(Permission::Steering.refusal());
    }
    if let Order::Lend { on: true, scheduler: Scheduler::SchedExt, .. } = order {
        sched_ext::require()?;
        if !config.permissions(peer.uid).contains(&Permission::SchedExt) {
            return Err(Permission::SchedExt.refusal());
        }
    }
    if let Some(pid) = order.pid() {
        let given = std::mem::replace(pid, own_number(peer, *pid)?);
        let is_outside = Process::new(pid.raw()).is_ok_and(|it| !is_in_tree(&it, agent.tree_root));
        ensure!(!is_outside, "process {given} is outside the tree that this agent watches");
    }
    let pilot = &agent.core.pilot;
    let outcome = Setting { journal: pilot.journal(), uid: peer.uid, ranks: &pilot.ranks() }
        .carry_out(&order)?;
    if matches!(order, Order::Set { .. } | Order::Reset(_) | Order::Place { .. }) {
        pilot.announce_masks();
    }
    if pilot.is_flying()
        || matches!(order, Order::Lend { .. } | Order::Borrow(_) | Order::Cooperate(_))
    {
        pilot.stir();
        agent.core.wake();
    }
    Ok(outcome)
}

fn job(agent: &Agent, peer: Peer, given: &str) -> Result<Record> {
    let (user, id) = user_and_job(given);
    let uid = user.map(|user| {
        let known = User::from_name(user).ok().flatten().map(|it| it.uid.as_raw());
        known.or(user.parse().ok()).with_context(|| format!("there is no user {user:?}"))
    });
    let (uid, wanted) = (uid.transpose()?, id.to_owned());
    let all = Catalogue::of(agent, peer, true, move |name| {
        name.job == wanted && uid.is_none_or(|uid| uid == name.uid)
    })?;
    // A job's id can come from its environment, so anybody can claim any.
    match (all.names.iter().map(|name| name.uid).unique().collect_vec(), all.jobs().first()) {
        (users, _) if users.len() > 1 => {
            bail!("users {} each have a job {id}: ask for USER:{id}", users.iter().join(" and "))
        }
        (_, Some(newest)) => Ok(all.record(newest, MAX_BYTES)),
        (_, None) => bail!("the agent has no such job of yours: see `ballast jobs`"),
    }
}
