//! Lets an unmodified job borrow what a process lends through the DLB library.
//!
//! A thread reads that process's words every millisecond, and calls the borrower's threads onto the
//! CPUs that are lent and that no other user of the library has taken. The words are only a user's
//! say, so they count only for CPUs that the table gives that process, and the borrower's job too.

use super::{
    Means,
    borrower::Borrower,
    visitors::{Visit, Visitors},
};
use crate::{
    control::{
        journal::State,
        loan::Loan,
        steward::Steward,
        target::{ProcessId, Target},
    },
    cpus::CpuSet,
    discover::shared,
};
use anyhow::{Context, Result, ensure};
use ballast_common::{
    scheduler::POLLING_INTERVAL,
    segment::{PREFIX, Place},
    units::{Cpu, Pid},
};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    thread,
};

/// The visits that are under way. `None` tells the thread to end.
type Visits = Mutex<Option<BTreeMap<Cpu, Visit>>>;

/// One lender and one borrower. It must be ended with [`Bridge::end`].
pub struct Bridge {
    /// The two.
    pub parties: [ProcessId; 2],
    borrower: Borrower,
    lent: CpuSet,
    visits: Arc<Visits>,
}

/// Each lender of the table, with each job of its user's that asks to borrow.
pub fn candidates(state: &State) -> impl Iterator<Item = [ProcessId; 2]> {
    let askers = || state.dossiers.values().filter(|it| it.borrows);
    askers().filter(|it| it.cooperates).flat_map(move |lender| {
        askers().filter(|it| !it.cooperates && it.uid == lender.uid).map(|it| [lender.id, it.id])
    })
}

fn watch(lender: &Target, cpus: &CpuSet, visitors: &Arc<Visitors>, visits: &Visits) -> Option<()> {
    let file = shared::open(&lender.process, lender.user().ok()?, PREFIX)?;
    let own_id = lender
        .process
        .status()
        .ok()?
        .nspid
        .and_then(|ids| ids.last().copied())
        .unwrap_or(lender.id.pid.raw());
    let place = Place::find(&file, Pid(own_id.cast_unsigned())).ok()??;
    loop {
        let idle = place.idle(&file, cpus).unwrap_or_default();
        let mut guard = crate::lock(visits);
        let visits = guard.as_mut()?;
        // A visitor that sleeps is of no use.
        visits.retain(|cpu, visit| idle.contains(*cpu) && visit.is_of_use());
        for cpu in idle.iter() {
            if !visits.contains_key(&cpu) {
                visits.extend(visitors.invite(cpu, false).map(|visit| (cpu, visit)));
            }
        }
        drop(guard);
        thread::sleep(POLLING_INTERVAL.into());
    }
}

impl Bridge {
    /// Enters the borrower's loans, and starts to watch the lender.
    pub fn begin(means: &Means, parties: [ProcessId; 2]) -> Result<Self> {
        let mut steward = Steward::open(&means.journal)?;
        let [lender, root] = parties.map(|it| steward.target(it.pid));
        let (lender, root) = lender.zip(root).context("one of them has ended")?;
        [&lender, &root].into_iter().try_for_each(|it| steward.enter(it))?;
        let own = steward.state.table.tenants[&lender.id.pid].mask();
        let (dossier, tenant) = steward.entry(root.id.pid).context("it has ended")?;
        let lent = &own & &tenant.bound;
        ensure!(
            dossier.loan.is_none() && dossier.fence.is_none() && !lent.is_empty(),
            "it cannot borrow there"
        );
        let loan = dossier.loan.insert(Loan::new(means.engine, &root, Vec::new())).clone();
        let visitors = Visitors::new(tenant.mask().is_subset(&lent), Default::default(), None);
        let mut borrower = Borrower::new(root, loan, &lent, visitors, None);
        borrower.enter_family(&mut steward)?;
        let visits = Arc::new(Mutex::new(Some(BTreeMap::new())));
        let (cpus, visitors, shared) =
            (lent.clone(), Arc::clone(&borrower.visitors), Arc::clone(&visits));
        thread::Builder::new()
            .name("bridge".into())
            .spawn(move || watch(&lender, &cpus, &visitors, &shared))?;
        Ok(Self { parties, borrower, lent, visits })
    }

    /// Follows the borrower's threads.
    pub fn step(&mut self, means: &Means) -> Result<()> {
        self.borrower.gather(&means.journal, &self.lent)
    }

    /// The processes that it has loans on.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.borrower.pids()
    }

    /// Undoes everything. What cannot be undone now is a debt that the pilot settles.
    pub fn end(self, means: &Means) {
        drop(crate::lock(&self.visits).take());
        drop(
            Steward::open(&means.journal)
                .and_then(|mut it| it.end_loans(self.pids(), means.engine)),
        );
    }
}

/// A pilot's bridges.
#[derive(Default)]
pub struct Bridges {
    /// Those that stand.
    pub open: Vec<Bridge>,
    refused: Vec<[ProcessId; 2]>,
}

impl Bridges {
    /// Builds and ends bridges as the table's processes come and go. Each has at most one.
    pub fn step(&mut self, means: &Means, state: &State) {
        let wanted: Vec<_> = candidates(state).collect();
        self.refused.retain(|it| wanted.contains(it));
        for bridge in
            self.open.extract_if(.., |it| !wanted.contains(&it.parties) || it.step(means).is_err())
        {
            bridge.end(means);
        }
        for parties @ [lender, borrower] in wanted {
            let is_busy =
                self.open.iter().any(|it| it.parties[0] == lender || it.parties[1] == borrower);
            if !is_busy
                && state.dossiers[&borrower.pid].loan.is_none()
                && !self.refused.contains(&parties)
            {
                match Bridge::begin(means, parties) {
                    Ok(bridge) => self.open.push(bridge),
                    Err(error) => {
                        tracing::info!(
                            "process {} does not borrow from process {}: {error:#}",
                            borrower.pid,
                            lender.pid
                        );
                        self.refused.push(parties);
                    }
                }
            }
        }
    }

    /// Ends them all, for now.
    pub fn end(&mut self, means: &Means) {
        self.open.drain(..).for_each(|bridge| bridge.end(means));
    }
}
