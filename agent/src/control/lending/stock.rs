//! Lending on the stock scheduler.
//!
//! The [`gate`](super::gate) says when spare threads go out, and the [`layout`] where. An usher on each
//! CPU makes waiters give way, and calls in visitors from another job.

use super::{
    Means,
    borrower::Borrower,
    gate::{Gate, PERIOD, Period, Phase},
    layout::{self, Layout},
    member::Member,
    rivals::Rivals,
    trial::Trial,
    usher::Ushers,
    visitors::Visitors,
};
use crate::control::{reading::Reading, topology::Topology};
use anyhow::Result;
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::sync::Arc;

/// One world's guests and ushers.
pub(super) struct Stock {
    ushers: Option<Ushers>,
    gate: Gate,
    rivals: Rivals,
    trial: Option<Arc<Trial>>,
    layout: Layout,
    /// Whether that is a layout with guests.
    is_out: bool,
    /// Whether the next period can judge the layout.
    is_settled: bool,
    /// Whether any thread has been moved.
    has_moved: bool,
    topology: Arc<Topology>,
}

impl Stock {
    pub(super) fn new(topology: Arc<Topology>) -> Self {
        let (ushers, gate, trial, layout, is_out, is_settled, has_moved) = Default::default();
        Self {
            ushers,
            gate,
            rivals: Rivals::default(),
            trial,
            layout,
            is_out,
            is_settled,
            has_moved,
            topology,
        }
    }

    /// Takes in the ranks' latest `readings`, and moves what has to move.
    pub(super) fn step(
        &mut self,
        means: &Means,
        members: &mut [Member],
        readings: &[&Reading],
        mut borrower: Option<&mut Borrower>,
    ) -> Result<()> {
        let spins = members.iter().any(|it| !it.holding.owner.yields);
        if spins && self.has_moved && borrower.is_none() {
            self.rivals.check(members)?;
        } else {
            self.rivals = Rivals::default();
        }
        let lapse = members
            .iter()
            .zip(readings)
            .map(|(it, now)| now.elapsed - it.last.elapsed)
            .min()
            .unwrap_or_default();
        if self.trial.as_ref().is_some_and(|trial| trial.has_failed()) || means.desks.is_none() {
            self.gate.open();
        }
        if lapse >= PERIOD {
            let periods =
                members.iter_mut().zip(readings).map(|(it, now)| it.take_in(now)).collect_vec();
            if std::mem::replace(&mut self.is_settled, true) && means.desks.is_some() {
                self.gate.pass(Period::mean(&periods));
            }
        }
        let masks = members.iter().map(|it| it.holding.owner.target.masks()).collect_vec();
        let teams = members.iter_mut().zip(readings).zip(&masks);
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

        self.has_moved |= has_spares || borrower.is_some();
        for (member, now) in members.iter_mut().zip(masks).filter(|_| self.has_moved) {
            member.arrange(now, &self.layout, self.is_out)?;
        }
        if let Some(borrower) = &mut borrower {
            let idlest = members.iter().map(|it| it.waiting).fold(0.0, f64::max);
            let corner =
                members.iter().filter(|it| it.waiting >= idlest / 2.0).map(|it| &it.holding.own);
            borrower.gather(&means.journal, &corner.collect())?;
        }
        self.post_ushers(means, members, borrower.map(|it| &it.visitors), phase)
    }

    fn post_ushers(
        &mut self,
        means: &Means,
        members: &mut [Member],
        visitors: Option<&Arc<Visitors>>,
        phase: Phase,
    ) -> Result<()> {
        let Some(desks) = &means.desks else { return Ok(()) };
        let is_wanted = phase != Phase::Home || visitors.is_some();
        let begins_trial = phase == Phase::Trial && self.trial.is_none();
        if begins_trial || !is_wanted {
            self.dismiss_ushers(means, members);
        }
        if begins_trial {
            self.trial = Some(Trial::new(means.alarm.clone()).into());
        } else if phase != Phase::Trial
            && let Some(trial) = self.trial.take()
        {
            trial.end();
        }
        if is_wanted && self.ushers.is_none() {
            let posts = members.iter().flat_map(|it| {
                it.holding.own.iter().map(|cpu| (cpu, Arc::clone(&it.holding.owner)))
            });
            self.ushers = Some(Ushers::start(desks, posts, visitors, self.trial.as_ref())?);
        }
        Ok(())
    }

    pub(super) fn dismiss_ushers(&mut self, means: &Means, members: &mut [Member]) {
        if let Some(desks) = self.ushers.take().and(means.desks.as_ref()) {
            for member in members {
                member.lent += member.on_desks(desks);
            }
        }
    }

    /// The time that other measured processes have run on a rank's CPUs.
    pub(super) fn lent(&self, means: &Means, member: &Member) -> Nanos {
        let desks = means.desks.as_ref().filter(|_| self.ushers.is_some());
        member.lent + desks.map(|it| member.on_desks(it)).unwrap_or_default()
    }
}
