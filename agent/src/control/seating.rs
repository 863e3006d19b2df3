//! Places ranks as they start. Those that come while others are being placed are done together.

use super::{
    dossier::Reservation,
    journal::Journal,
    order::Rank,
    placement::{self, Policy},
    steward::Steward,
    table::Conflict,
    topology::Topology,
};
use crate::{cpus::CpuSet, kernel::sched, lock};
use anyhow::{Context, Result};
use ballast_common::{order::Line, units::Pid};
use itertools::Itertools;
use std::{collections::HashMap, sync::Mutex};

/// The ranks that wait to be placed, and what came of those that have been.
#[derive(Default)]
pub struct Seating {
    waiting: Mutex<Vec<(Rank, String)>>,
    done: Mutex<HashMap<Pid, Result<CpuSet, String>>>,
}

impl Seating {
    /// Binds a rank to its part of its launch's plan, and gives that part. `all` are the node's ranks.
    pub fn place(
        &self,
        journal: &Journal,
        rank: &Rank,
        policy: &str,
        all: impl Fn() -> Vec<Rank>,
    ) -> Result<CpuSet, String> {
        lock(&self.waiting).push((rank.clone(), policy.into()));
        let done = &mut *lock(&self.done);
        let waiting = std::mem::take(&mut *lock(&self.waiting)).into_iter();
        let launch = |(rank, policy): &(Rank, String)| {
            (rank.identity.uid, rank.identity.seat.world.clone(), policy.clone())
        };
        for ((.., policy), ranks) in waiting.into_group_map_by(launch) {
            let ranks = ranks.into_iter().map(|(rank, _)| rank).collect_vec();
            let masks =
                place_ranks(journal, &ranks, &policy, &all()).map_err(|error| format!("{error:#}"));
            let outcome = |index: usize| {
                masks.as_ref().map(|masks| masks[index].clone()).map_err(Clone::clone)
            };
            done.extend(
                ranks.iter().enumerate().map(|(index, rank)| (rank.identity.pid, outcome(index))),
            );
        }
        done.remove(&rank.identity.pid).unwrap_or(Err("it has ended".into()))
    }
}

/// Places some of one launch's ranks.
fn place_ranks(
    journal: &Journal,
    ranks: &[Rank],
    policy: &str,
    all: &[Rank],
) -> Result<Vec<CpuSet>> {
    const UNNUMBERED: &str = "its launcher does not number the ranks of a node";
    let (policy, first) = (policy.parse().map_err(anyhow::Error::msg)?, &ranks[0].identity);
    let (mut steward, world) = (Steward::open(journal)?, &first.seat.world);
    ranks.iter().try_for_each(|rank| steward.enter(&rank.target))?;
    let bound = steward.state.table.tenants[&first.pid].bound.clone();
    let peers = steward.state.dossiers.values().filter(|it| it.uid == first.uid);
    let earlier = peers.filter_map(|it| it.reservation.as_ref()).find(|it| it.world == *world);
    let earlier = earlier.map(|it| it.pool.clone());
    let pool = earlier.unwrap_or_else(|| {
        let others = all.iter().filter(|it| it.identity.seat.world != *world);
        steward.survey(&bound, others.map(|it| &it.target));
        free(&steward, &bound, |pid| ranks.iter().any(|it| it.identity.pid == pid))
    });
    let masks = plan(&policy, &bound, &pool, first.seat.local.context(UNNUMBERED)?.ranks)?;
    let reservation = Reservation { world: world.clone(), pool, cpus: masks.iter().collect() };
    let seat = |Rank { identity, .. }: &Rank| {
        let mask =
            identity.seat.local.and_then(|it| masks.get(it.index as usize)).context(UNNUMBERED)?;
        steward.entry(identity.pid).context("a rank has ended")?.0.reservation =
            Some(reservation.clone());
        steward.state.table.wish(identity.pid, mask, Conflict::Share)?;
        Ok(mask.clone())
    };
    let given = ranks.iter().map(seat).collect::<Result<_>>()?;
    steward.commit(ranks.iter().map(|it| it.identity.pid)).map(|()| given)
}

/// Fails if a launch from this process could not be placed beside the processes in `lines`.
pub fn check_room(policy: &Policy, ranks: u32, lines: &[Line]) -> Result<()> {
    let bound = sched::affinity(sched::SELF)?;
    let pool = lines.iter().fold(bound.clone(), |pool, line| &pool - &line.owns);
    plan(policy, &bound, &pool, ranks).map(drop)
}

/// The part of `bound` that other jobs neither hold nor were placed on.
pub fn free(steward: &Steward, bound: &CpuSet, ours: impl Fn(Pid) -> bool) -> CpuSet {
    let others = steward.state.dossiers.values().filter(|it| !ours(it.id.pid));
    let reserved: CpuSet = others.filter_map(|it| Some(&it.reservation.as_ref()?.cpus)).collect();
    &steward.state.table.free(bound, &ours) - &reserved
}

/// The masks of `ranks` within `pool`, which is what others have left of `bound`.
pub fn plan(policy: &Policy, bound: &CpuSet, pool: &CpuSet, ranks: u32) -> Result<Vec<CpuSet>> {
    let masks = placement::place(&*Topology::of_this_node()?, pool, policy, ranks, 1);
    match bound - pool {
        taken if taken.is_empty() => masks,
        taken => masks.with_context(|| format!("other jobs hold {}", taken.named())),
    }
}
