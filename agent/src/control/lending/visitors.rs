//! Another job's threads, which ushers call onto a CPU for as long as its owner waits.
//!
//! Between visits a thread is on its job's own CPUs. A job that has none, beside the lender's, is
//! *meek*: its threads are in the idle class, on the CPUs where they are least in the way.

use crate::{
    control::{
        journal::Journal,
        lever::{Grip, Lever},
        loan::Loan,
        pins::Masks,
        steward::Steward,
        target::{ProcessId, Target},
    },
    cpus::CpuSet,
    kernel::{
        self,
        sched::{self, Class},
    },
    lock,
};
use anyhow::{Context, Result};
use ballast_common::units::{Cpu, Nanos, Pid};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

/// The end of a visit keeps the lender waiting for half a polling interval, on average. One
/// visit in this time holds that under 2%.
const SPACING: Nanos = Nanos::millis(30);
/// So many visits may be saved up.
const BURST: u64 = 8;

struct Visitor {
    process: Arc<Target>,
    tid: Pid,
    /// Where it is between visits.
    home: CpuSet,
}

impl Visitor {
    fn send(&self, cpus: &CpuSet, class: Option<Class>) {
        let tid = self.tid;
        drop(self.process.touch(tid, || {
            class.map_or(Ok(()), |class| class.give(tid, 0)).and(sched::set_affinity(tid, cpus))
        }));
    }
}

#[derive(Default)]
struct Hall {
    /// Threads that want a CPU and have none, the next to be called first.
    waiting: VecDeque<Visitor>,
    away: Vec<Pid>,
    /// For each CPU, the time up to which its visits have been paid for.
    paid: BTreeMap<Cpu, Nanos>,
}

/// The threads of one job that borrows.
pub struct Visitors {
    hall: Mutex<Hall>,
    is_meek: bool,
    /// The weight of a meek job's own scheduling group.
    group: Option<Grip>,
}

/// A thread on a lender's CPU. It goes home when this is dropped.
pub struct Visit(Arc<Visitors>, Option<Visitor>);

impl Visitors {
    /// Calls a thread onto `cpu`. The first of a wait has to be paid for.
    pub fn invite(self: &Arc<Self>, cpu: Cpu, is_first: bool) -> Option<Visit> {
        let (hall, now) = (&mut *lock(&self.hall), kernel::now());
        let paid = hall.paid.entry(cpu).or_default();
        let visitor = hall.waiting.pop_front_if(|_| !is_first || *paid + SPACING <= now)?;
        if is_first {
            *paid = (now - Nanos(SPACING.0 * BURST)).max(*paid) + SPACING;
        }
        visitor.send(&cpu.into(), self.is_meek.then_some(Class::NORMAL));
        hall.away.push(visitor.tid);
        self.weigh(hall, 1);
        Some(Visit(Arc::clone(self), Some(visitor)))
    }

    /// The group is lowered while no thread is away.
    fn weigh(&self, hall: &Hall, when_away: usize) {
        if let Some(group) = self.group.as_ref().filter(|_| hall.away.len() == when_away) {
            drop(group.set(hall.away.is_empty()));
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let Self(visitors, visitor) = self;
        let (Some(visitor), hall) = (visitor.take(), &mut *lock(&visitors.hall)) else { return };
        visitor.send(&visitor.home, visitors.is_meek.then_some(Class::IDLE));
        hall.away.retain(|tid| *tid != visitor.tid);
        visitors.weigh(hall, 0);
        hall.waiting.push_back(visitor);
    }
}

/// A job that borrows, as the lender's engine keeps it.
pub struct Borrower {
    /// The process that asked. Its descendants borrow too.
    pub root: Arc<Target>,
    /// Its threads.
    pub visitors: Arc<Visitors>,
    /// The lender's CPUs.
    lent: CpuSet,
    family: BTreeMap<Pid, (Arc<Target>, Loan)>,
}

impl Borrower {
    /// Enters the loan of `root`, to be committed by the caller before [`Borrower::gather`].
    pub fn new(
        steward: &mut Steward,
        engine: ProcessId,
        root: Arc<Target>,
        lent: &CpuSet,
        levers: [Vec<Lever>; 2],
    ) -> Result<Self> {
        let (dossier, tenant) = steward.entry(root.id.pid).context("it has ended")?;
        let [widening, lowering] = levers;
        let is_meek = tenant.mask().is_subset(lent);
        let group = lowering.first().filter(|_| is_meek).map(Lever::grip).transpose()?;
        let mut loan = Loan::new(engine, &root);
        loan.levers =
            widening.into_iter().chain(lowering.into_iter().filter(|_| is_meek)).collect();
        dossier.loan = Some(loan.clone());
        let visitors = Arc::new(Visitors { hall: Mutex::default(), is_meek, group });
        let family = [(root.id.pid, (Arc::clone(&root), loan))].into();
        Ok(Self { root, visitors, lent: lent.clone(), family })
    }

    /// The processes that it has loans on.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.family.keys().copied()
    }

    /// Takes in new processes and threads, and lines up those that want a CPU. A meek job is kept
    /// to `corner`.
    pub fn gather(&mut self, journal: &Journal, corner: &CpuSet) -> Result<()> {
        self.family
            .retain(|pid, (target, _)| *pid == self.root.id.pid || !target.threads().is_empty());
        let mut new = self.root.family(|_| true);
        new.retain(|child| !self.family.contains_key(&child.id.pid));
        if !new.is_empty() {
            self.enter(journal, new)?;
        }
        let Visitors { hall, is_meek, .. } = &*self.visitors;
        let (mut eager, mut own) = (Vec::new(), CpuSet::default());
        for (process, loan) in self.family.values() {
            let now = process.masks();
            for (tid, start) in
                loan.at_home(&now).into_iter().filter(|(tid, _)| !loan.special.contains(tid))
            {
                let apart = &start - &self.lent;
                let home = [apart.clone(), &start & corner]
                    .into_iter()
                    .find(|it| !it.is_empty())
                    .unwrap_or(start);
                let visitor = Visitor { process: Arc::clone(process), tid, home };
                let class = is_meek.then_some(Class::IDLE);
                if now[&tid] != visitor.home
                    || class.is_some_and(|class| Class::of(tid).ok() != Some(class))
                {
                    let hall = lock(hall);
                    if !hall.away.contains(&tid) {
                        visitor.send(&visitor.home, class);
                    }
                }
                own = &own | &apart;
                eager.extend(process.is_runnable(tid).then_some(visitor));
            }
        }
        let hall = &mut *lock(hall);
        // Those that its own CPUs are enough for stay there.
        eager.retain(|visitor| !hall.away.contains(&visitor.tid));
        hall.waiting = eager.into_iter().skip(own.len()).collect();
        self.visitors.weigh(hall, 0);
        Ok(())
    }

    fn enter(&mut self, journal: &Journal, new: Vec<Target>) -> Result<()> {
        let mut steward = Steward::open(journal)?;
        let root = self.family[&self.root.id.pid].1.clone();
        let whole: CpuSet = root.masks.values().collect();
        for child in new.into_iter().map(Arc::new) {
            // What it inherited of the loan is not its own choice.
            let masks: Masks = child.masks();
            let cpus: CpuSet = masks.values().collect();
            if !root.children.contains(&child.id.pid)
                && (cpus.is_subset(&self.lent) || cpus == &whole - &self.lent)
            {
                root.release_child(&child, &whole);
            }
            if steward.enter(&child).is_ok()
                && let Some((dossier, _)) =
                    steward.entry(child.id.pid).filter(|(it, _)| it.loan.is_none())
            {
                let loan = dossier.loan.insert(Loan::new(root.engine, &child)).clone();
                self.family.insert(child.id.pid, (child, loan));
            }
        }
        steward.commit(None)
    }

    /// Adds the lender's CPUs to its cpusets, where they lack them.
    pub fn widen(levers: &[Lever]) -> Result<()> {
        levers.iter().map(|lever| lever.grip()?.set(true)).try_collect()
    }
}
