//! A gang while it runs: its tasks' sizes and times, and the steps by which a resize is agreed.

use super::allot::{Claim, Scaling};
use crate::tasks::{graph::Member, report::Account};
use ballast_common::{
    hints::Hints,
    pool::{Layout, Lead},
    units::Nanos,
};

/// Coupled tasks get this long to meet, and some of their steps.
const PATIENCE: Nanos = Nanos::millis(1000);
const PATIENT_STEPS: f64 = 4.0;
/// They rest four times as long after each failure, and give up after so many.
const MAX_FAILURES: u32 = 4;

/// One task of a gang.
pub(super) struct Tenant {
    pub(super) hints: Hints,
    /// The size that the user wants.
    pub(super) wish: Option<u32>,
    /// The size that it should have.
    pub(super) target: u32,
    /// Whether it has called `dtg_task_adapt`.
    pub(super) adapts: bool,
    pub(super) scaling: Scaling,
    /// The time from one such call to the next, of late.
    pub(super) step: Option<Nanos>,
    pub(super) account: Account,
}

pub(super) enum Phase {
    Steady,
    /// The leaders say which call they are in.
    Preparing(Vec<u64>),
    /// So many have yet to come to the call that was agreed on.
    Meeting(usize),
    /// So many leaders have yet to reach this layout.
    Resizing(Layout, usize),
}

pub(super) struct Gang {
    pub(super) tenants: Vec<Tenant>,
    /// It is empty until the gang starts.
    pub(super) layout: Layout,
    pub(super) phase: Phase,
    /// Whether it is ending, or its tasks could not meet.
    pub(super) is_fixed: bool,
    /// How many ranks it holds, and since when.
    pub(super) held: (u32, Nanos),
    round: u32,
    /// When this round has failed. That is known once a leader may be waiting for another.
    deadline: Option<Nanos>,
    /// How many rounds in a row have failed, and when the next may begin.
    failures: (u32, Nanos),
}

pub(super) fn size(ranks: &[u32]) -> u32 {
    ranks.len().try_into().unwrap_or(u32::MAX)
}

impl Gang {
    pub(super) fn new(members: &[Member]) -> Self {
        let tenant = |it: &Member| Tenant {
            hints: it.hints.clone(),
            wish: None,
            target: 0,
            adapts: false,
            scaling: Scaling::default(),
            step: None,
            account: Account { name: it.spec.id.clone(), ..Account::default() },
        };
        let tenants = members.iter().map(tenant).collect();
        Self {
            tenants,
            layout: Layout::new(),
            phase: Phase::Steady,
            is_fixed: false,
            held: (0, Nanos::ZERO),
            round: 0,
            deadline: None,
            failures: Default::default(),
        }
    }

    pub(super) fn has_started(&self) -> bool {
        !self.layout.is_empty()
    }

    /// Whether its sizes are still open to choice.
    pub(super) fn is_malleable(&self) -> bool {
        !self.has_started() || !self.is_fixed && self.tenants.iter().all(|it| it.adapts)
    }

    /// Its ranks once the resize that is under way is done.
    pub(super) fn coming(&self) -> &Layout {
        if let Phase::Resizing(next, _) = &self.phase { next } else { &self.layout }
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.tenants.iter().enumerate().map(|(index, it)| Claim {
            hints: &it.hints,
            size: self.coming().get(index).map(|it| size(it)),
            wish: it.wish,
            measured: it.scaling.serial_share(),
        })
    }

    /// How many ranks it lacks for its targets, and whether it is off them at all.
    pub(super) fn shortfall(&self) -> (usize, bool) {
        let sizes = self
            .claims()
            .zip(&self.tenants)
            .map(|(claim, it)| (claim.size.unwrap_or(0), it.target));
        sizes.fold((0, false), |(lack, is_off), (size, target)| {
            (lack + target.saturating_sub(size) as usize, is_off || size != target)
        })
    }

    /// Its layout at its targets, as far as `spare` has ranks for them.
    pub(super) fn relaid(&self, spare: &mut impl ExactSizeIterator<Item = u32>) -> Layout {
        let ranks = |(index, tenant): (usize, &Tenant)| {
            let mut ranks = self.layout.get(index).cloned().unwrap_or_default();
            ranks.truncate(tenant.target as usize);
            let lack = tenant.target as usize - ranks.len();
            ranks.extend(spare.take(if lack <= spare.len() { lack } else { 0 }));
            ranks
        };
        self.tenants.iter().enumerate().map(ranks).collect()
    }

    /// Begins a round, if it is time for one.
    pub(super) fn prepare(&mut self, now: Nanos) -> Option<Lead> {
        (self.round, self.deadline) = (self.round.wrapping_add(1), None);
        if self.tenants.len() == 1 {
            self.phase = Phase::Meeting(1);
            return Some(Lead::Meet(self.round, 0));
        }
        (now >= self.failures.1).then(|| {
            self.phase = Phase::Preparing(Vec::new());
            Lead::Prepare(self.round)
        })
    }

    /// A leader was in this `call` as it heard. No leader goes more than one further.
    pub(super) fn prepared(&mut self, now: Nanos, round: u32, call: u64) -> Option<Lead> {
        let (Phase::Preparing(calls), true) = (&mut self.phase, round == self.round) else {
            return None;
        };
        let longest = self.tenants.iter().filter_map(|it| it.step).max().unwrap_or_default();
        self.deadline = Some(now + PATIENCE + longest.scaled(PATIENT_STEPS));
        calls.push(call);
        let last = calls.iter().copied().max().filter(|_| calls.len() == self.tenants.len())?;
        self.phase = Phase::Meeting(self.tenants.len());
        Some(Lead::Meet(round, last.saturating_add(1)))
    }

    pub(super) fn met(&mut self, round: u32) {
        if let (Phase::Meeting(missing), true) = (&mut self.phase, round == self.round) {
            *missing = missing.saturating_sub(1);
            if *missing == 0 {
                (self.deadline, self.failures) = Default::default();
            }
        }
    }

    /// Ends a round that has not led to a resize. Gives whether the leaders have to be told.
    pub(super) fn cancel(&mut self) -> bool {
        let is_open = matches!(self.phase, Phase::Preparing(_) | Phase::Meeting(_));
        if is_open {
            (self.phase, self.deadline) = (Phase::Steady, None);
        }
        is_open
    }

    /// Gives whether the round has failed just now.
    pub(super) fn expire(&mut self, now: Nanos) -> bool {
        if self.deadline.is_none_or(|it| it > now) {
            return false;
        }
        let count = self.failures.0 + 1;
        (self.failures, self.is_fixed) = (
            (count, now + PATIENCE.scaled(4_f64.powf(f64::from(count - 1)))),
            count >= MAX_FAILURES,
        );
        self.cancel()
    }
}
