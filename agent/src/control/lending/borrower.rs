//! A job that borrows: its processes, their loans, and which of its threads want a CPU.

use super::visitors::{Visitor, Visitors};
use crate::{
    control::{
        groups::Room,
        journal::Journal,
        loan::Loan,
        steward::Steward,
        target::{ProcessId, Target},
    },
    cpus::CpuSet,
    kernel::{self, sched},
};
use anyhow::Result;
use ballast_common::{bulletin::Bulletin, units::Pid};
use itertools::Itertools;
use std::{collections::BTreeMap, sync::Arc};

/// A job that borrows, as the lender's engine keeps it.
pub struct Borrower {
    /// The process that asked. Its descendants borrow too.
    pub root: Arc<Target>,
    /// Its threads.
    pub visitors: Arc<Visitors>,
    /// The lender's CPUs.
    lent: CpuSet,
    room: Option<Room>,
    /// Descendants that have loans of their own.
    passed_over: Vec<ProcessId>,
    family: BTreeMap<Pid, (Arc<Target>, Loan)>,
}

impl Borrower {
    /// For `root`, whose `loan` is entered.
    pub fn new(
        root: Arc<Target>,
        loan: Loan,
        lent: &CpuSet,
        visitors: Visitors,
        room: Option<Room>,
    ) -> Self {
        let family = [(root.id.pid, (Arc::clone(&root), loan))].into();
        Self {
            root,
            visitors: visitors.into(),
            lent: lent.clone(),
            room,
            passed_over: Vec::new(),
            family,
        }
    }

    /// The processes that it has loans on.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.family.keys().copied()
    }

    fn newcomers(&self) -> impl Iterator<Item = Arc<Target>> {
        // The children of a process that uses the DLB library speak for themselves.
        let family = self.root.family(|_| self.visitors.bulletin.is_none()).into_iter();
        let new = family.filter(|child| {
            !self.family.contains_key(&child.id.pid) && !self.passed_over.contains(&child.id)
        });
        new.map(|child| Arc::new(child.coming_from(self.root.origin())))
    }

    /// Enters loans for the descendants that have none.
    pub fn enter_family(&mut self, steward: &mut Steward) -> Result<()> {
        let root = self.family[&self.root.id.pid].1.clone();
        let whole: CpuSet = root.masks.values().collect();
        for child in self.newcomers().collect_vec() {
            if steward.entry(child.id.pid).is_some_and(|(dossier, _)| dossier.loan.is_some()) {
                self.passed_over.push(child.id);
                continue;
            }
            // What it has inherited of the loan is not its own choice.
            let cpus: CpuSet = child.masks().values().collect();
            let is_inherited = cpus.is_subset(&self.lent)
                || [&whole - &self.lent, &whole | &self.lent].contains(&cpus);
            if self.visitors.has_begun() {
                root.release_child(&child, if is_inherited { &whole } else { &cpus });
            }
            if steward.enter(&child).is_ok()
                && let Some((dossier, _)) =
                    steward.entry(child.id.pid).filter(|(it, _)| it.loan.is_none())
            {
                let loan = dossier.loan.insert(Loan::new(root.engine, &child, Vec::new())).clone();
                self.family.insert(child.id.pid, (Arc::clone(&child), loan));
                // It may have ended.
                drop(self.room.as_ref().map(|room| steward.gather(&[&child], room)));
            }
        }
        steward.commit(None)
    }

    /// Takes in the processes that have come, and lets go of those that have ended.
    pub fn follow_family(&mut self, journal: &Journal) -> Result<()> {
        let root = self.root.id.pid;
        self.family.retain(|pid, (target, _)| *pid == root || !target.threads().is_empty());
        if self.newcomers().next().is_some() {
            self.enter_family(&mut Steward::open(journal)?)?;
        }
        Ok(())
    }

    /// Each process, with the CPUs that it has beside the lender's.
    pub fn homes(&self) -> impl Iterator<Item = (Pid, CpuSet)> {
        let home = |loan: &Loan| &loan.masks.values().collect::<CpuSet>() - &self.lent;
        self.family.iter().map(move |(pid, (_, loan))| (*pid, home(loan)))
    }

    /// Tells a process that uses the DLB library that the lender is still there.
    pub fn renew_promises(&self) {
        if let Some(bulletin) = self.visitors.bulletin {
            self.lent.iter().for_each(|cpu| bulletin.promise(cpu, self.root.id.pid, kernel::now()));
        }
    }

    /// Offers such a process these CPUs and no others, and says whether it is one.
    pub fn offer(&self, cpus: &CpuSet) -> bool {
        let offer = |bulletin: &Bulletin| {
            self.lent.iter().for_each(|cpu| bulletin.offer(cpu, cpus.contains(cpu)));
        };
        self.visitors.bulletin.map(offer).is_some()
    }

    /// Adds the lender's CPUs to every thread's, for a scheduler that knows whose they are.
    pub fn let_roam(&self) {
        self.visitors.line_up(Vec::new(), 0);
        for (process, loan) in self.family.values() {
            let now = process.masks();
            for (tid, start) in
                loan.at_home(&now).into_iter().filter(|(tid, _)| !loan.special.contains(tid))
            {
                let wanted = &start | &self.lent;
                if now[&tid] != wanted {
                    drop(process.touch(tid, || sched::set_affinity(tid, &wanted)));
                }
            }
        }
    }

    /// Takes in new processes and threads, and lines up those that want a CPU. A job with no CPUs
    /// of its own is kept to `corner`.
    pub fn gather(&mut self, journal: &Journal, corner: &CpuSet) -> Result<()> {
        if self.visitors.bulletin.is_some() {
            return Ok(());
        }
        self.follow_family(journal)?;
        let (mut eager, mut own) = (Vec::new(), CpuSet::default());
        for (process, loan) in self.family.values() {
            let now = process.masks();
            for (tid, start) in
                loan.at_home(&now).into_iter().filter(|(tid, _)| !loan.special.contains(tid))
            {
                let apart = &start - &self.lent;
                own = &own | &apart;
                let home =
                    [apart, &start & corner].into_iter().find(|it| !it.is_empty()).unwrap_or(start);
                let visitor = Visitor { process: Arc::clone(process), tid, home };
                self.visitors.keep_home(&visitor, &now[&tid]);
                eager.extend(process.is_runnable(tid).then_some(visitor));
            }
        }
        self.visitors.line_up(eager, own.len());
        Ok(())
    }
}
