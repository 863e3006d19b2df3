//! Lends the CPUs of ranks that wait in MPI, on the stock scheduler.
//!
//! [`terms`] enters a world in the table. The [`gate`] says when its spare threads go out, and the
//! [`layout`] where. An [`usher`] on each CPU makes waiters give way, and calls in [`visitors`]
//! from another job.

pub mod borrower;
pub mod gate;
pub mod layout;
pub mod terms;
pub mod usher;
pub mod visitors;

use super::{
    journal::Journal,
    order::Rank,
    pins::Masks,
    reading::Reading,
    steward::Steward,
    target::{ProcessId, Target},
    topology::Topology,
};
use crate::{
    cpus::CpuSet,
    kernel::{self, desks::Desks, sched::Standing},
    record::{Lending, Role},
};
use anyhow::Result;
use ballast_common::units::{Nanos, Pid};
use borrower::Borrower;
use gate::{Gate, Period};
use itertools::Itertools;
use layout::{Layout, Team};
use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use terms::Holding;
use usher::Ushers;

/// Readings that are closer than this say too little.
const PERIOD: Nanos = Nanos::millis(80);
/// A thread that has worked stays a worker for this long.
const MEMORY: Nanos = Nanos::millis(10_000);
/// How much of a thread's load comes from the last period.
const FRESHNESS: f64 = 0.4;

/// What lending has to work with.
pub struct Means {
    /// The journal.
    pub journal: Journal,
    /// This process.
    pub engine: ProcessId,
    /// The kernel programs' desks, if there are any.
    pub desks: Option<Arc<Desks>>,
    /// Whether the operator lets a user lend and borrow across users and cpusets.
    pub may_share: Box<dyn Fn(u32) -> bool + Send + Sync>,
}

#[derive(Default)]
struct Worker {
    /// The share of a CPU that it uses.
    load: f64,
    /// Until when it counts as a worker.
    until: Nanos,
    /// When it was first seen.
    met: Nanos,
    standing: Option<Standing>,
}

struct Member {
    holding: Holding,
    last: Reading,
    threads: BTreeMap<Pid, Worker>,
    /// The share of its time that it waits.
    waiting: f64,
    /// What its desks had counted when they were last closed.
    lent: Nanos,
}

/// One world that lends. It must be ended with [`Session::end`].
pub struct Session {
    members: Vec<Member>,
    ushers: Option<Ushers>,
    borrower: Option<Borrower>,
    gate: Gate,
    /// Empty while the guests are at home.
    layout: Layout,
    /// Whether any thread has been moved.
    has_moved: bool,
    topology: Arc<Topology>,
    /// Why the job that asked to borrow does not.
    pub refusal: Option<String>,
}

impl Session {
    /// Enters `ranks` in the table as lenders, beside the `others` on the node.
    pub fn begin(
        means: &Means,
        ranks: &[Rank],
        others: &[Rank],
        borrower: Option<ProcessId>,
    ) -> Result<Self> {
        let (topology, mut steward) = (Topology::of_this_node()?, Steward::open(&means.journal)?);
        let root = borrower.filter(|_| means.desks.is_some()).and_then(Target::find);
        let asker = root
            .iter()
            .flat_map(|it| it.family(|_| true))
            .map(|it| it.id.pid)
            .chain(borrower.map(|it| it.pid))
            .collect_vec();
        let steered = others.iter().filter(|it| !asker.contains(&it.identity.pid));
        steward.survey(&CpuSet::ALL, steered.map(|it| &it.target));
        let (holdings, merging) =
            terms::hold(&mut steward, means.engine, ranks, means.desks.is_some())?;
        steward.commit(None)?;
        let lent = holdings.iter().map(|it| &it.own).collect();
        let pids = ranks.iter().map(|it| it.identity.pid).collect_vec();
        let admit = |steward: &mut Steward, root: Target| {
            terms::admit(steward, means, ranks, &lent, root.into())
        };
        let (borrower, refusal) = match merging.map_or(Ok(()), |lever| lever.set(true)) {
            Ok(()) => match root.map(|root| admit(&mut steward, root)).transpose() {
                Ok(borrower) => (borrower, None),
                Err(error) => {
                    (None, Some(format!("a job that asked to borrow was refused: {error:#}")))
                }
            },
            Err(error) => return undo(&mut steward, means, pids).and(Err(error)),
        };
        if refusal.is_some() {
            undo(&mut steward, means, asker)?;
        }
        let members = holdings.into_iter().map(|holding| {
            let (last, threads, waiting, lent) = Default::default();
            Member { holding, last, threads, waiting, lent }
        });
        let (ushers, gate, layout, has_moved) = Default::default();
        Ok(Self {
            members: members.collect(),
            ushers,
            borrower,
            gate,
            layout,
            has_moved,
            topology,
            refusal,
        })
    }

    /// Takes in the ranks' latest `readings`, and moves what has to move.
    pub fn step(&mut self, means: &Means, readings: &[&Reading]) -> Result<()> {
        let is_due = self
            .members
            .iter()
            .zip(readings)
            .all(|(it, now)| now.elapsed - it.last.elapsed >= PERIOD);
        if is_due {
            let periods = self
                .members
                .iter_mut()
                .zip(readings)
                .map(|(it, now)| it.take_in(now))
                .collect_vec();
            let mean = |time: fn(&Period) -> Nanos| {
                periods.iter().map(time).sum::<Nanos>().scaled(1.0 / periods.len() as f64)
            };
            let outgrown = means.desks.is_none() || periods.iter().any(|it| it.outgrown);
            self.gate.pass(Period {
                elapsed: mean(|it| it.elapsed),
                waited: mean(|it| it.waited),
                gave_way: mean(|it| it.gave_way),
                outgrown,
            });
        }
        let masks = self.members.iter().map(|it| it.holding.owner.target.masks()).collect_vec();
        let teams = self.members.iter_mut().zip(readings).zip(&masks);
        let teams =
            teams.map(|((member, reading), masks)| member.team(reading, masks)).collect_vec();
        let has_spares = teams.len() > 1 && teams.iter().any(|team| !team.spares().is_empty());
        if !has_spares {
            self.gate = Gate::default();
        }
        let is_out = has_spares && !self.gate.is_shut;
        let distance = |a, b| self.topology.distance(a, b);
        let workers = teams.iter().flat_map(|team| &team.workers).map(|(tid, _)| tid);
        if !is_out {
            self.layout.clear();
        } else if !workers.sorted().eq(self.layout.keys()) {
            self.layout = layout::spread(&teams, &distance);
        } else if is_due && means.desks.is_some() {
            layout::follow(&teams, &mut self.layout, &distance);
        }
        tracing::trace!("the layout is {:?}", self.layout);

        let is_lending = is_out || self.borrower.is_some();
        self.has_moved |= is_lending || has_spares;
        for (member, now) in self.members.iter_mut().zip(masks).filter(|_| self.has_moved) {
            member.arrange(now, &self.layout)?;
        }
        if let Some(borrower) = &mut self.borrower {
            let idlest = self.members.iter().map(|it| it.waiting).fold(0.0, f64::max);
            let corner = self
                .members
                .iter()
                .filter(|it| it.waiting >= idlest / 2.0)
                .map(|it| &it.holding.own);
            borrower.gather(&means.journal, &corner.collect())?;
        }
        self.post_ushers(means, is_lending)
    }

    fn post_ushers(&mut self, means: &Means, wanted: bool) -> Result<()> {
        let Some(desks) = means.desks.as_ref().filter(|_| wanted != self.ushers.is_some()) else {
            return Ok(());
        };
        if wanted {
            let posts = self.members.iter().flat_map(|it| {
                it.holding.own.iter().map(|cpu| (cpu, Arc::clone(&it.holding.owner)))
            });
            self.ushers =
                Some(Ushers::start(desks, posts, self.borrower.as_ref().map(|it| &it.visitors))?);
        } else {
            self.ushers = None;
            self.members.iter_mut().for_each(|member| member.lent += member.on_desks(desks));
        }
        Ok(())
    }

    /// The process whose family borrows.
    pub fn borrower(&self) -> Option<ProcessId> {
        self.borrower.as_ref().map(|it| it.root.id)
    }

    /// What each rank has lent in this session.
    pub fn accounts(&self, means: &Means) -> impl Iterator<Item = (Pid, Lending)> {
        self.members.iter().map(|member| {
            let open = means
                .desks
                .as_ref()
                .filter(|_| self.ushers.is_some())
                .map(|it| member.on_desks(it));
            let Holding { owner, own, .. } = &member.holding;
            let (lent_ns, lent_to_jobs_ns) =
                (member.lent + open.unwrap_or_default(), Nanos(owner.visited.load(Relaxed)));
            (owner.target.id.pid, Lending { cpus: own.len() as f64, lent_ns, lent_to_jobs_ns })
        })
    }

    /// Undoes everything.
    pub fn end(&mut self, means: &Means) -> Result<()> {
        self.post_ushers(means, false)?;
        let borrowers = self.borrower.iter().flat_map(Borrower::pids);
        let pids = borrowers.chain(self.members.iter().map(|it| it.holding.owner.target.id.pid));
        undo(&mut Steward::open(&means.journal)?, means, pids)
    }
}

fn undo(steward: &mut Steward, means: &Means, pids: impl IntoIterator<Item = Pid>) -> Result<()> {
    for pid in pids {
        steward.end_loan(pid, means.engine);
    }
    steward.commit(None)
}

impl Member {
    fn on_desks(&self, desks: &Desks) -> Nanos {
        self.holding.own.iter().map(|cpu| desks.read(cpu).lent).sum()
    }

    fn take_in(&mut self, reading: &Reading) -> Period {
        let period = reading.since(&std::mem::replace(&mut self.last, reading.clone()));
        for thread in self.threads.values_mut() {
            thread.load *= 1.0 - FRESHNESS;
        }
        for (tid, load) in period.loads() {
            let known = self.threads.entry(tid).or_default();
            (known.load, known.until) = (known.load + FRESHNESS * load, kernel::now() + MEMORY);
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
    fn team(&mut self, reading: &Reading, masks: &Masks) -> Team {
        let now = kernel::now();
        let role = |tid: &Pid| reading.threads.get(tid).map_or(Role::Unknown, |(role, _)| *role);
        self.threads.retain(|tid, _| masks.contains_key(tid));
        // Until its times tell, a thread is a worker if it is newborn or is caught at work.
        for tid in masks.keys() {
            let thread =
                self.threads.entry(*tid).or_insert(Worker { met: now, ..Worker::default() });
            let is_on_trial = now - thread.met < PERIOD && thread.until < now;
            if is_on_trial
                && (!reading.threads.contains_key(tid)
                    || self.holding.owner.target.is_runnable(*tid))
            {
                thread.until = now + PERIOD + PERIOD;
            }
        }
        let workers = self.threads.iter().filter(|(tid, thread)| match role(tid) {
            Role::Caller => true,
            Role::Progress => false,
            Role::Worker | Role::Unknown => thread.until > now,
        });
        let main = self.holding.owner.target.id.pid;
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
    fn arrange(&mut self, now: Masks, layout: &Layout) -> Result<()> {
        let Holding { owner, own, loan, .. } = &self.holding;
        for (&tid, thread) in self.threads.iter_mut().filter(|(tid, _)| !loan.special.contains(tid))
        {
            let standing = match layout.get(&tid) {
                Some(cpu) if own.contains(*cpu) => Standing::Host,
                Some(_) => Standing::Guest,
                None => Standing::Usual,
            };
            if thread.standing.replace(standing) != Some(standing) {
                owner.target.touch(tid, || standing.give(tid))?;
            }
        }
        let wanted = loan.at_home(&now).into_iter().map(|(tid, first)| {
            let home = Some(&first & own).filter(|it| !it.is_empty()).unwrap_or(own.clone());
            (tid, layout.get(&tid).map_or(home, |cpu| (*cpu).into()))
        });
        let plan: Masks = wanted.filter(|(tid, mask)| now[tid] != *mask).collect();
        if plan.is_empty() { Ok(()) } else { owner.target.pin(now, plan, |_| Masks::new()) }
    }
}
