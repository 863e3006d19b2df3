//! Lending by the `sched_ext` scheduler. All that is left to do here is to tell it who owns which
//! CPUs, and to let threads go wherever the table allows.

use super::{Means, borrower::Borrower, member::Member};
use crate::{
    control::{cgroup::Cgroup, reading::Reading, topology::Topology},
    cpus::CpuSet,
    kernel::{
        self,
        desks::KeptDesk,
        sched_ext::{self, Reign},
    },
    lock,
    record::KernelLending,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{
    order::Scheduler,
    scheduler::{Lease, Part, Party, RINGS, Tally},
    units::{Cpu, Nanos, Pid},
};
use itertools::Itertools;
use std::{collections::BTreeMap, sync::Arc};

/// A process that uses the DLB library is offered the CPUs of ranks that wait for this share of their time.
const OFFERED: f64 = 0.3;
/// After an ejection, the scheduler is not chosen unasked for this long.
const DISGRACE: Nanos = Nanos::millis(600_000);

/// Has the scheduler run the node for a job of `user`. `None` is for the stock scheduler, when
/// nothing else was asked for or is to be expected.
pub fn reign(means: &Means, user: u32, wish: Scheduler) -> Result<Option<Arc<Reign>>> {
    if wish == Scheduler::Stock {
        return Ok(None);
    }
    let allowed = sched_ext::require().and_then(|()| {
        let scheduler = means.sched_ext.as_ref().context("it needs the agent, or root")?;
        ensure!((means.consent.sched_ext)(user), "`allow.sched_ext` does not list the user");
        Ok(scheduler)
    });
    if wish == Scheduler::Auto {
        let Ok(scheduler) = allowed else { return Ok(None) };
        let was_ejected = lock(&scheduler.ejected).is_some_and(|it| kernel::now() - it < DISGRACE);
        ensure!(!was_ejected, "the kernel has ejected it in the last ten minutes");
        if let Some(cgroup) = scheduler.reign().is_none().then(Cgroup::with_quota).flatten() {
            bail!("it would not enforce the CPU quota of {}", cgroup.path.display());
        }
    }
    let topology = Topology::of_this_node()?;
    allowed?.start(|cpu| rings(&topology, cpu)).map(Some)
}

/// The other CPUs: SMT siblings, then by distance. The last ring has all that are left.
fn rings(topology: &Topology, cpu: Cpu) -> [CpuSet; RINGS as usize] {
    const SIBLINGS: u32 = 2;
    let others = (&topology.cpus() - &cpu.into()).iter();
    let by_distance = others.map(|it| (topology.distance(cpu, it), it)).into_grouping_map();
    let mut by_distance: BTreeMap<_, _> = by_distance.collect::<CpuSet>().into_iter().collect();
    let mut rings = [by_distance.remove(&SIBLINGS).unwrap_or_default()]
        .into_iter()
        .chain(by_distance.into_values());
    let mut all: [CpuSet; RINGS as usize] =
        std::array::from_fn(|_| rings.next().unwrap_or_default());
    all[RINGS as usize - 1] = all
        .iter()
        .take(RINGS as usize - 1)
        .fold(&CpuSet::ALL - &cpu.into(), |rest, ring| &rest - ring);
    all
}

/// One world's entries in the scheduler. They go when this is dropped.
pub(super) struct InKernel {
    reign: Arc<Reign>,
    /// Each lent CPU, with its counters at the start.
    cpus: BTreeMap<Cpu, (KeptDesk, Tally)>,
    ranks: Vec<Pid>,
    borrowers: Vec<Pid>,
}

impl InKernel {
    pub(super) fn new(means: &Means, reign: Arc<Reign>, members: &[Member]) -> Result<Self> {
        let desks = means.desks.as_ref().context("there are no kernel programs")?;
        let ranks = members.iter().map(|it| it.holding.owner.target.id.pid).collect_vec();
        let mut this = Self { reign, cpus: BTreeMap::new(), ranks, borrowers: Vec::new() };
        for (Member { holding, .. }, &owner) in members.iter().zip(&this.ranks) {
            this.reign.enter(owner, &Party::new(Part::LENDER, holding.own.0))?;
            for cpu in holding.own.iter() {
                let desk = desks.keep(cpu, holding.owner.tgid, Pid(0))?;
                this.cpus.insert(cpu, (desk, this.reign.tally(cpu)));
                this.reign.lease(cpu, Lease { owner, world: this.ranks[0] })?;
            }
        }
        Ok(this)
    }

    /// Follows the threads and processes that have come or gone.
    pub(super) fn step(
        &mut self,
        means: &Means,
        members: &mut [Member],
        readings: &[&Reading],
        borrower: Option<&mut Borrower>,
    ) -> Result<()> {
        members.iter().zip(readings).try_for_each(|(member, reading)| member.let_roam(reading))?;
        let Some(borrower) = borrower else { return Ok(()) };
        borrower.follow_family(&means.journal)?;
        let homes = borrower.homes().collect_vec();
        for pid in self.borrowers.extract_if(.., |pid| homes.iter().all(|it| it.0 != *pid)) {
            self.reign.leave(pid);
        }
        for (pid, home) in homes {
            if !self.borrowers.contains(&pid) {
                let part = if home.is_empty() { Part::MEEK } else { Part::BORROWER };
                self.reign.enter(pid, &Party::new(part, home.0))?;
                self.borrowers.push(pid);
            }
        }
        let idle = members.iter_mut().zip(readings).filter_map(|(member, reading)| {
            member.take_in(reading);
            (member.waiting > OFFERED).then_some(&member.holding.own)
        });
        if !borrower.offer(&idle.collect()) {
            borrower.let_roam();
        }
        Ok(())
    }

    /// What has happened on a rank's CPUs: the counters, and the time that its own job's other
    /// ranks and other jobs have run there.
    pub(super) fn account(&self, own: &CpuSet, lasted_ns: Nanos) -> (KernelLending, Nanos, Nanos) {
        let (mut counts, mut lent, mut visited) =
            (KernelLending { lasted_ns, ..KernelLending::default() }, Nanos::ZERO, Nanos::ZERO);
        for (cpu, (desk, start)) in self.cpus.iter().filter(|(cpu, _)| own.contains(**cpu)) {
            let (now, booked) = (self.reign.tally(*cpu), desk.read().lent);
            counts.loans += now.loans - start.loans;
            counts.reclaims += now.reclaims - start.reclaims;
            counts.polls += now.polls - start.polls;
            visited += now.visited - start.visited;
            // A desk also counts a borrower that is measured.
            lent += if now.visited == start.visited {
                booked
            } else {
                booked.min(now.hosted - start.hosted)
            };
        }
        (counts, lent, visited)
    }
}

impl Drop for InKernel {
    fn drop(&mut self) {
        self.ranks.iter().chain(&self.borrowers).for_each(|pid| self.reign.leave(*pid));
        self.cpus.keys().for_each(|cpu| drop(self.reign.lease(*cpu, Lease::default())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_go_from_the_core_through_the_cache_and_the_node_to_all_the_rest() {
        let topology = Topology::load("pack:2 numa:2 l3:2 core:2 pu:2").unwrap();
        let rings = rings(&topology, Cpu(9)).map(|it| it.to_string());
        assert_eq!(rings, ["8", "10-11", "12-15", "0-7", "16-2047"]);
    }
}
