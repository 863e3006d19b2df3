//! One rank that lends: which of its threads work, how much, and putting them in their places.

use super::{
    gate::Period,
    layout::{Layout, Team},
    terms::Holding,
};
use crate::{
    control::{pins::Masks, reading::Reading},
    cpus::CpuSet,
    kernel::{desks::Desks, sched::Standing},
    record::Role,
};
use anyhow::Result;
use ballast_common::units::{Nanos, Pid};
use itertools::Itertools;
use std::collections::BTreeMap;

/// A thread that has worked stays a worker for so many periods.
const MEMORY: u32 = 100;
/// How much of a thread's load comes from the last period.
const FRESHNESS: f64 = 0.4;

#[derive(Default)]
struct Worker {
    /// The share of a CPU that it uses.
    load: f64,
    /// For how many more periods it counts as a worker.
    periods_left: u32,
    /// Whether a period has ended since it was first seen.
    is_judged: bool,
    standing: Option<Standing>,
}

/// One rank of a session.
pub(super) struct Member {
    pub(super) holding: Holding,
    /// Its reading at the end of the last period.
    pub(super) last: Reading,
    threads: BTreeMap<Pid, Worker>,
    /// The share of its time that it waits.
    pub(super) waiting: f64,
    /// What its desks had counted when they were last closed.
    pub(super) lent: Nanos,
}

impl Member {
    pub(super) fn new(holding: Holding) -> Self {
        let (last, threads, waiting, lent) = Default::default();
        Self { holding, last, threads, waiting, lent }
    }

    pub(super) fn on_desks(&self, desks: &Desks) -> Nanos {
        self.holding.own.iter().map(|cpu| desks.read(cpu).lent).sum()
    }

    pub(super) fn take_in(&mut self, reading: &Reading) -> Period {
        let period = reading.since(&std::mem::replace(&mut self.last, reading.clone()));
        for thread in self.threads.values_mut() {
            thread.load *= 1.0 - FRESHNESS;
            (thread.periods_left, thread.is_judged) = (thread.periods_left.saturating_sub(1), true);
        }
        for (tid, load) in period.loads() {
            let known = self.threads.entry(tid).or_default();
            (known.load, known.periods_left) = (known.load + FRESHNESS * load, MEMORY);
        }
        self.waiting += FRESHNESS * (period.waited.share_of(period.elapsed) - self.waiting);
        let outgrown =
            period.loads().map(|(_, load)| load).sum::<f64>() > 1.1 * self.holding.own.len() as f64;
        Period {
            elapsed: period.elapsed,
            waited: period.waited,
            gave_way: period.gave_way,
            outgrown,
        }
    }

    /// Its workers among the threads that it has now: callers, then the others by age.
    pub(super) fn team(&mut self, reading: &Reading, masks: &Masks) -> Team {
        let main = self.holding.owner.target.id.pid;
        let role = |tid: &Pid| match reading.threads.get(tid).map(|(role, _)| *role) {
            // Its first thread may have yet to be seen in MPI.
            _ if *tid == main && self.last.elapsed == Nanos::ZERO => Role::Caller,
            role => role.unwrap_or(Role::Unknown),
        };
        self.threads.retain(|tid, _| masks.contains_key(tid));
        // Until its times tell, a thread is a worker if it is newborn or is caught at work.
        for tid in masks.keys() {
            let thread = self.threads.entry(*tid).or_default();
            if !thread.is_judged
                && thread.periods_left == 0
                && (!reading.threads.contains_key(tid)
                    || self.holding.owner.target.is_runnable(*tid))
            {
                thread.periods_left = 2;
            }
        }
        let workers = self.threads.iter().filter(|(tid, thread)| match role(tid) {
            Role::Caller => true,
            Role::Progress => false,
            Role::Worker | Role::Unknown => thread.periods_left > 0,
        });
        let workers = workers.map(|(tid, thread)| (*tid, thread.load));
        let workers = workers.sorted_by_key(|(tid, load)| {
            let age = i64::from(tid.0.wrapping_sub(main.0));
            // A runtime's threads come after MPI's own.
            (role(tid) != Role::Caller, *load == 0.0, if *load == 0.0 { -age } else { age })
        });
        Team {
            own: self.holding.own.clone(),
            reach: self.holding.reach.clone(),
            workers: workers.collect(),
        }
    }

    /// Pins its workers by `layout`. Every other thread is at home.
    pub(super) fn arrange(&mut self, now: Masks, layout: &Layout, is_out: bool) -> Result<()> {
        let Holding { owner, own, loan, .. } = &self.holding;
        for (&tid, thread) in self.threads.iter_mut().filter(|(tid, _)| !loan.special.contains(tid))
        {
            // A waiter that spins would keep a guest that wakes off the CPU, so there the guest goes first.
            let standing = match layout.get(&tid).filter(|_| is_out) {
                Some(cpu) if own.contains(*cpu) => {
                    if owner.yields {
                        Standing::Ahead
                    } else {
                        Standing::Usual
                    }
                }
                Some(_) => {
                    if owner.yields {
                        Standing::Behind
                    } else {
                        Standing::Ahead
                    }
                }
                None => Standing::Usual,
            };
            if thread.standing.replace(standing) != Some(standing) {
                owner.target.touch(tid, || standing.give(tid))?;
            }
        }
        self.pin(now, |tid| layout.get(&tid).map(|cpu| (*cpu).into()))
    }

    /// Lets its workers run wherever they may be guests. MPI's threads and callers are at home.
    pub(super) fn let_roam(&self, reading: &Reading) -> Result<()> {
        let Holding { owner, reach, loan, .. } = &self.holding;
        let roams = |tid: Pid| {
            let role = reading.threads.get(&tid).map(|(role, _)| *role);
            let stays = tid == owner.target.id.pid || loan.special.contains(&tid);
            !stays && !matches!(role, Some(Role::Caller | Role::Progress))
        };
        self.pin(owner.target.masks(), |tid| roams(tid).then(|| reach.clone()))
    }

    /// Puts each thread where `away` says, or else at home.
    fn pin(&self, now: Masks, away: impl Fn(Pid) -> Option<CpuSet>) -> Result<()> {
        let Holding { owner, own, loan, .. } = &self.holding;
        let wanted = loan.at_home(&now).into_iter().map(|(tid, first)| {
            let home = Some(&first & own).filter(|it| !it.is_empty()).unwrap_or(own.clone());
            (tid, away(tid).unwrap_or(home))
        });
        let plan: Masks = wanted.filter(|(tid, mask)| now[tid] != *mask).collect();
        if plan.is_empty() { Ok(()) } else { owner.target.pin(now, plan, |_| Masks::new()) }
    }
}
