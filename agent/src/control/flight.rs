//! One world that is steered: when its lending begins, begins anew and ends.

use super::{
    journal::{self, View},
    lending::{Means, Session, in_kernel, rivals::Crowded, terms},
    order::Rank,
    reading::Reading,
    rebalance::Rebalancing,
    target::ProcessId,
};
use crate::{
    cpus::CpuSet,
    kernel::{
        self,
        sched_ext::{Ejection, Reign},
    },
    lock,
    record::{Lending, Steering},
};
use anyhow::Error;
use ballast_common::{
    order::Scheduler,
    units::{Nanos, Pid},
};
use itertools::Itertools;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

/// When one rank ends, the others are likely about to.
const AFTER_A_LOSS: Nanos = Nanos::millis(500);
/// A journal that was full or locked is tried again after this long.
const AFTER_A_HINDRANCE: Nanos = Nanos::millis(2000);
const MAX_NOTES: usize = 4;

/// A world's ranks on this node, in order, and what is asked for them.
pub struct Crew<'a> {
    /// The ranks.
    pub ranks: Vec<Rank>,
    /// Their latest readings.
    pub readings: Vec<&'a Reading>,
    /// Whether they are to lend.
    pub lends: bool,
    /// With which scheduler.
    pub scheduler: Scheduler,
    /// Whether they are to be rebalanced.
    pub rebalances: bool,
}

/// What a session was begun for. When that changes, it is begun anew.
#[derive(PartialEq)]
struct Occasion {
    /// Each rank, with its mask and its job's CPUs once the journal has them.
    ranks: Vec<(ProcessId, Option<[CpuSet; 2]>)>,
    borrower: Option<ProcessId>,
}

/// One world that is steered.
#[derive(Default)]
pub struct Flight {
    occasion: Option<Occasion>,
    /// The wish that the scheduler was last chosen for, while it lends.
    chosen: Option<Scheduler>,
    /// Held for as long as it lends by `sched_ext`.
    reign: Option<Arc<Reign>>,
    /// Its lending, while that lasts.
    pub session: Option<Session>,
    /// What each rank lent in earlier sessions.
    earlier: HashMap<Pid, Lending>,
    rebalancing: Rebalancing,
    rebalanced: HashMap<Pid, CpuSet>,
    enrolled: HashSet<Pid>,
    /// The processes that asked to borrow, and may not.
    refused: Vec<ProcessId>,
    notes: Vec<String>,
    has_begun: bool,
    /// No session begins before this.
    resumes: Nanos,
}

impl Flight {
    /// Does what is due. `all` are the node's ranks.
    pub fn step(&mut self, means: &Means, view: &mut View, crew: &Crew, all: &[Rank]) {
        let Crew { ranks, readings, .. } = crew;
        // Until its team is there, a runtime that pins its threads shows only the first one's CPU.
        let is_ready = readings.iter().any(|it| it.is_ready)
            && ranks.iter().zip(readings).all(|(rank, it)| {
                it.has_team()
                    || self.has_begun
                    || !rank.target.origin().binds
                    || !rank.target.has_gnu_open_mp()
            });
        self.choose_scheduler(means, crew);
        if !is_ready && crew.lends {
            let new =
                ranks.iter().filter(|rank| self.enrolled.insert(rank.identity.pid)).collect_vec();
            terms::enrol(means, &new, means.help(self.reign.is_some()))
                .unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
        let expected = ranks[0].identity.seat.local.map_or(0, |local| local.ranks as usize);
        self.has_begun |= is_ready && ranks.len() >= expected;
        if self.has_begun && crew.rebalances {
            match self.rebalancing.step(&means.journal, ranks, readings) {
                Ok(masks) => self.rebalanced.extend(masks),
                Err(error) => self.note(ranks, format!("nothing was rebalanced: {error:#}")),
            }
        }
        if self.has_begun && crew.lends {
            self.lend(means, view, crew, all);
        } else {
            self.end_session(means);
        }
    }

    /// Follows the owner's wish, and falls back if the kernel has ejected the scheduler.
    fn choose_scheduler(&mut self, means: &Means, Crew { ranks, lends, scheduler, .. }: &Crew) {
        if let Some(Ejection { reason, is_routine }) =
            self.reign.as_ref().and_then(|it| it.ejection())
        {
            self.end_session(means);
            self.reign = None;
            if is_routine {
                tracing::info!("loading the scheduler again: {reason}");
                self.chosen = None;
            } else {
                means.sched_ext.iter().for_each(|it| *lock(&it.ejected) = Some(kernel::now()));
                self.note(ranks, format!("the stock scheduler took over, since the kernel ejected sched_ext: {reason}"));
            }
        }
        let wish = lends.then_some(*scheduler);
        if std::mem::replace(&mut self.chosen, wish) != wish {
            self.end_session(means);
            let reign =
                wish.map_or(Ok(None), |wish| in_kernel::reign(means, ranks[0].identity.uid, wish));
            self.reign = reign.unwrap_or_else(|error| {
                self.note(
                    ranks,
                    format!("lending is by the stock scheduler, and not sched_ext: {error:#}"),
                );
                None
            });
        }
    }

    fn lend(
        &mut self,
        means: &Means,
        view: &mut View,
        Crew { ranks, readings, .. }: &Crew,
        all: &[Rank],
    ) {
        let occasion = self.occasion(means, view, ranks);
        if self.occasion.as_ref() != Some(&occasion) {
            if self.occasion.as_ref().is_some_and(|it| it.ranks.len() > ranks.len()) {
                self.resumes = kernel::now() + AFTER_A_LOSS;
            }
            self.end_session(means);
            if kernel::now() < self.resumes || ranks.iter().any(|rank| rank.target.is_ending()) {
                return;
            }
            match Session::begin(means, ranks, all, occasion.borrower, self.reign.clone()) {
                Ok((session, refusal)) => {
                    self.session = Some(session);
                    if let Some(refusal) = refusal {
                        self.refused.extend(occasion.borrower);
                        self.note(
                            ranks,
                            format!("a job that asked to borrow was refused: {refusal:#}"),
                        );
                    }
                }
                Err(error) => return self.fail(means, view, ranks, "nothing was lent", &error),
            }
            self.occasion = Some(self.occasion(means, view, ranks));
        }
        if let Some(Err(error)) = self.session.as_mut().map(|session| session.step(means, readings))
        {
            self.end_session(means);
            self.fail(means, view, ranks, "lending was given up", &error);
        }
    }

    /// Pauses if the cause of `error` may pass, and else does nothing more on this occasion.
    fn fail(&mut self, means: &Means, view: &mut View, ranks: &[Rank], what: &str, error: &Error) {
        let pause = if error.is::<Crowded>() {
            terms::disband(means, ranks).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            Crowded::PAUSE
        } else if journal::is_passing(error) {
            AFTER_A_HINDRANCE
        } else {
            self.occasion = Some(self.occasion(means, view, ranks));
            return self.note(ranks, format!("{what}: {error:#}"));
        };
        self.note(ranks, format!("lending paused, since {error:#}"));
        self.resumes = kernel::now() + pause;
    }

    /// A borrower stays with the lender that has it.
    fn occasion(&mut self, means: &Means, view: &mut View, ranks: &[Rank]) -> Occasion {
        view.follow(&means.journal);
        let (state, lender) = (&view.state, ranks[0].identity.uid);
        let own = self.session.as_ref().and_then(Session::borrower);
        self.refused.retain(|id| state.dossiers.contains_key(&id.pid));
        let askers = state
            .dossiers
            .values()
            .filter(|it| it.borrows && (it.loan.is_none() || Some(it.id) == own))
            // Users of the DLB library ask unbidden, and need not be told that they are strangers.
            .filter(|it| {
                !it.cooperates
                    || means.bulletin.is_some()
                        && it.uid == lender
                        && ranks.iter().all(|rank| rank.target.id != it.id)
            });
        let askers = askers
            .sorted_by_key(|it| (Some(it.id) != own, it.cooperates, it.uid != lender))
            .filter(|it| {
                let is_new_stranger =
                    it.uid != lender && Some(it.id) != own && !self.refused.contains(&it.id);
                if is_new_stranger && !means.lets_share([lender, it.uid]) {
                    self.refused.push(it.id);
                }
                !self.refused.contains(&it.id)
            });
        let borrower = { askers }.next().map(|it| it.id);
        let masks = |rank: &Rank| {
            state.table.tenants.get(&rank.identity.pid).map(|it| [it.mask(), it.bound.clone()])
        };
        Occasion {
            ranks: ranks.iter().map(|rank| (rank.target.id, masks(rank))).collect(),
            borrower,
        }
    }

    /// Ends its lending, for now.
    pub fn end_session(&mut self, means: &Means) {
        if let Some(Err(error)) = self.session.as_mut().map(|session| session.end(means)) {
            tracing::warn!("{error:#}");
        }
        self.earlier = self.accounts(means);
        (self.session, self.occasion) = (None, None);
    }

    fn accounts(&self, means: &Means) -> HashMap<Pid, Lending> {
        let mut accounts = self.earlier.clone();
        for (pid, now) in self.session.iter().flat_map(|session| session.accounts(means)) {
            accounts.entry(pid).and_modify(|earlier| *earlier = now.after(earlier)).or_insert(now);
        }
        accounts
    }

    /// Gives a function that brings a rank's record up to date.
    pub fn reporter(&self, means: &Means) -> impl Fn(Pid, &mut Steering) {
        let accounts = self.accounts(means);
        move |pid, steering| {
            steering.lending = accounts.get(&pid).copied().or(steering.lending);
            steering.cpus = self.rebalanced.get(&pid).cloned().or(steering.cpus.take());
            steering.notes = steering
                .notes
                .iter()
                .chain(&self.notes)
                .unique()
                .take(MAX_NOTES)
                .cloned()
                .collect();
        }
    }

    /// What goes wrong because the job is ending is not worth a note.
    fn note(&mut self, ranks: &[Rank], note: String) {
        if self.notes.len() < MAX_NOTES
            && !self.notes.contains(&note)
            && !ranks.iter().any(|rank| rank.target.is_ending())
        {
            tracing::info!("job {}: {note}", ranks[0].identity.job());
            self.notes.push(note);
        }
    }
}
