//! Lends the CPUs of ranks that wait in MPI, on the stock scheduler.
//!
//! [`terms`] enters a world in the table. The [`gate`] says when its spare threads go out, and the
//! [`layout`] where. An [`usher`] on each CPU makes waiters give way, and calls in [`visitors`]
//! from another job.

pub mod borrower;
pub mod gate;
pub mod layout;
mod member;
pub mod terms;
pub mod trial;
pub mod usher;
pub mod visitors;

use super::{
    journal::Journal, order::Rank, reading::Reading, steward::Steward, target::ProcessId,
    topology::Topology,
};
use crate::{
    cpus::CpuSet,
    kernel::{self, desks::Desks},
    record::Lending,
};
use anyhow::{Error, Result};
use ballast_common::units::{Nanos, Pid};
use borrower::Borrower;
use gate::{Gate, PERIOD, Period, Phase};
use itertools::Itertools;
use layout::Layout;
use member::Member;
use std::collections::HashSet;
use std::sync::{Arc, atomic::Ordering::Relaxed, mpsc::SyncSender};
use terms::Holding;
use trial::Trial;
use usher::Ushers;

/// What lending has to work with.
pub struct Means {
    /// The journal.
    pub journal: Journal,
    /// This process.
    pub engine: ProcessId,
    /// The kernel programs' desks, if there are any.
    pub desks: Option<Arc<Desks>>,
    /// `true` has the next step taken at once, and `false` ends the steps.
    pub alarm: SyncSender<bool>,
    /// Whether the operator lets a user lend and borrow across users and cpusets.
    pub may_share: Box<dyn Fn(u32) -> bool + Send + Sync>,
}

impl Means {
    /// Whether two users' jobs may share CPUs that are not both jobs'.
    pub fn lets_share(&self, users: [u32; 2]) -> bool {
        users.into_iter().all(&self.may_share)
    }
}

/// One world that lends. It must be ended with [`Session::end`].
pub struct Session {
    members: Vec<Member>,
    ushers: Option<Ushers>,
    borrower: Option<Borrower>,
    gate: Gate,
    trial: Option<Arc<Trial>>,
    layout: Layout,
    /// Whether that is a layout with guests.
    is_out: bool,
    /// Whether the next period can judge the layout.
    is_settled: bool,
    /// Whether any thread has been moved.
    has_moved: bool,
    topology: Arc<Topology>,
    began: Nanos,
}

impl Session {
    /// Enters `ranks` in the table as lenders, among `all` the node's. If `asker` cannot borrow from
    /// them, the error says why. What is entered and not used is left for the caller to undo.
    pub fn begin(
        means: &Means,
        ranks: &[Rank],
        all: &[Rank],
        asker: Option<ProcessId>,
    ) -> Result<(Self, Option<Error>)> {
        let (topology, mut steward) = (Topology::of_this_node()?, Steward::open(&means.journal)?);
        let root = asker.filter(|_| means.desks.is_some()).and_then(|it| steward.target(it.pid));
        let family: HashSet<_> =
            root.iter().flat_map(|it| it.family(|_| true)).map(|it| it.id).chain(asker).collect();
        let others = all.iter().map(|it| &it.target).filter(|it| !family.contains(&it.id));
        steward.survey(&CpuSet::ALL, others);
        let (holdings, merging) =
            terms::hold(&mut steward, means.engine, ranks, means.desks.is_some())?;
        steward.commit(None)?;
        merging.map_or(Ok(()), |lever| lever.set(true))?;
        let lent = holdings.iter().map(|it| &it.own).collect();
        let root = root.filter(|_| !family.contains(&ranks[0].target.id));
        let admitted =
            root.map(|root| terms::admit(&mut steward, means, ranks, &lent, root)).transpose();
        let (borrower, refusal) =
            admitted.map_or_else(|error| (None, Some(error)), |it| (it, None));
        let (members, began) = (holdings.into_iter().map(Member::new).collect(), kernel::now());
        let (ushers, gate, trial, layout, is_out, is_settled, has_moved) = Default::default();
        Ok((
            Self {
                members,
                ushers,
                borrower,
                gate,
                trial,
                layout,
                is_out,
                is_settled,
                has_moved,
                topology,
                began,
            },
            refusal,
        ))
    }

    /// Takes in the ranks' latest `readings`, and moves what has to move.
    pub fn step(&mut self, means: &Means, readings: &[&Reading]) -> Result<()> {
        let lapse = self
            .members
            .iter()
            .zip(readings)
            .map(|(it, now)| now.elapsed - it.last.elapsed)
            .min()
            .unwrap_or_default();
        if self.trial.as_ref().is_some_and(|trial| trial.has_failed()) || means.desks.is_none() {
            self.gate.open();
        }
        if lapse >= PERIOD {
            let periods = self
                .members
                .iter_mut()
                .zip(readings)
                .map(|(it, now)| it.take_in(now))
                .collect_vec();
            if std::mem::replace(&mut self.is_settled, true) && means.desks.is_some() {
                self.gate.pass(Period::mean(&periods));
            }
        }
        let masks = self.members.iter().map(|it| it.holding.owner.target.masks()).collect_vec();
        let teams = self.members.iter_mut().zip(readings).zip(&masks);
        let teams =
            teams.map(|((member, reading), masks)| member.team(reading, masks)).collect_vec();
        let has_spares = teams.len() > 1 && teams.iter().any(|team| !team.spares().is_empty());
        if !has_spares {
            self.gate = Gate::default();
        }
        let phase = if has_spares { self.gate.phase } else { Phase::Home };
        let distance = |a, b| self.topology.distance(a, b);
        let workers = teams.iter().flat_map(|team| &team.workers).map(|(tid, _)| tid);
        let was_out = std::mem::replace(&mut self.is_out, phase == Phase::Out);
        let is_new = self.is_out && !(was_out && workers.sorted().eq(self.layout.keys()));
        if is_new {
            self.layout = layout::spread(&teams, &distance);
        } else if !self.is_out {
            self.layout = layout::at_home(&teams);
        } else if lapse >= PERIOD && means.desks.is_some() {
            layout::follow(&teams, &mut self.layout, &distance);
        }
        if is_new || phase == Phase::Trial && self.trial.is_none() {
            // The period that is under way can judge a change only if most of it is still to come.
            self.is_settled = lapse >= PERIOD || lapse < PERIOD.scaled(0.25);
        }
        if is_new || was_out != self.is_out {
            tracing::debug!("{phase:?}: {:?}", self.layout);
        }

        self.has_moved |= has_spares || self.borrower.is_some();
        for (member, now) in self.members.iter_mut().zip(masks).filter(|_| self.has_moved) {
            member.arrange(now, &self.layout, self.is_out)?;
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
        self.post_ushers(means, phase)
    }

    fn post_ushers(&mut self, means: &Means, phase: Phase) -> Result<()> {
        let Some(desks) = &means.desks else { return Ok(()) };
        let is_wanted = phase != Phase::Home || self.borrower.is_some();
        let begins_trial = phase == Phase::Trial && self.trial.is_none();
        if begins_trial || !is_wanted {
            self.dismiss_ushers(means);
        }
        if begins_trial {
            self.trial = Some(Trial::new(means.alarm.clone()).into());
        } else if phase != Phase::Trial
            && let Some(trial) = self.trial.take()
        {
            trial.end();
        }
        if is_wanted && self.ushers.is_none() {
            let posts = self.members.iter().flat_map(|it| {
                it.holding.own.iter().map(|cpu| (cpu, Arc::clone(&it.holding.owner)))
            });
            let visitors = self.borrower.as_ref().map(|it| &it.visitors);
            self.ushers = Some(Ushers::start(desks, posts, visitors, self.trial.as_ref())?);
        }
        Ok(())
    }

    fn dismiss_ushers(&mut self, means: &Means) {
        if let Some(desks) = self.ushers.take().and(means.desks.as_ref()) {
            for member in &mut self.members {
                member.lent += member.on_desks(desks);
            }
        }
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
            (
                owner.target.id.pid,
                Lending {
                    cpus: own.len() as f64,
                    lent_ns,
                    lent_to_jobs_ns,
                    lasted_ns: kernel::now() - self.began,
                },
            )
        })
    }

    /// The processes that it has loans on.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        let borrowers = self.borrower.iter().flat_map(Borrower::pids);
        borrowers.chain(self.members.iter().map(|it| it.holding.owner.target.id.pid))
    }

    /// Undoes everything.
    pub fn end(&mut self, means: &Means) -> Result<()> {
        self.dismiss_ushers(means);
        Steward::open(&means.journal)?.end_loans(self.pids(), means.engine)
    }
}
