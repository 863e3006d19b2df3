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
    Preparing {
        calls: Vec<u64>,
        deadline: Nanos,
    },
    /// So many have yet to come to the call that was agreed on.
    Meeting {
        missing: usize,
        deadline: Nanos,
    },
    /// So many leaders have yet to finish. The ranks that join are called once one has begun.
    Resizing {
        next: Layout,
        missing: usize,
        has_begun: bool,
    },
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
        if let Phase::Resizing { next, .. } = &self.phase { next } else { &self.layout }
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

    /// Begins the agreement, if the tasks' steps are known by now.
    pub(super) fn prepare(&mut self, now: Nanos) -> Option<Lead> {
        let longest =
            self.tenants.iter().try_fold(Nanos::ZERO, |most, it| Some(it.step?.max(most)))?;
        self.phase = Phase::Preparing {
            calls: Vec::new(),
            deadline: now + PATIENCE + longest.scaled(PATIENT_STEPS),
        };
        Some(Lead::Prepare)
    }

    /// A leader was in this `call` as it heard. No leader goes more than one further.
    pub(super) fn prepared(&mut self, call: u64) -> Option<Lead> {
        let Phase::Preparing { calls, deadline } = &mut self.phase else { return None };
        calls.push(call);
        let last = calls.iter().copied().max().filter(|_| calls.len() == self.tenants.len())?;
        self.phase = Phase::Meeting { missing: self.tenants.len(), deadline: *deadline };
        Some(Lead::Meet(last.saturating_add(1)))
    }

    /// When the agreement has failed.
    pub(super) fn deadline(&self) -> Option<Nanos> {
        match self.phase {
            Phase::Preparing { deadline, .. } | Phase::Meeting { deadline, .. } => Some(deadline),
            _ => None,
        }
    }
}
