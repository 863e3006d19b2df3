//! Another job's threads, which ushers call onto a CPU for as long as its owner waits.
//!
//! Between visits a thread is on its job's own CPUs. A job that has none, beside the lender's, is
//! *meek*: its threads are in the idle class, on the CPUs where they are least in the way. A process
//! that uses the DLB library is only offered the CPU, and comes and goes by itself.

use crate::{
    control::{lever::Lever, target::Target},
    cpus::CpuSet,
    kernel::{
        self,
        sched::{self, Class},
    },
    lock,
};
use ballast_common::{
    bulletin::Bulletin,
    units::{Cpu, Nanos, Pid},
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

/// The end of a visit keeps the lender waiting for half a polling interval, on average. One
/// visit in this time holds that under 2%.
const SPACING: Nanos = Nanos::millis(30);
/// So many visits may be saved up.
const BURST: u64 = 8;

/// One thread.
pub struct Visitor {
    /// Its process.
    pub process: Arc<Target>,
    /// Its id.
    pub tid: Pid,
    /// Where it is between visits.
    pub home: CpuSet,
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
    offers: usize,
    /// Whether the weights were last set for visits.
    weighed: Option<bool>,
    /// For each CPU, the time up to which its visits have been paid for.
    paid: BTreeMap<Cpu, Nanos>,
}

/// The threads of one job that borrows.
pub struct Visitors {
    hall: Mutex<Hall>,
    /// Whether the job has no CPUs of its own.
    pub is_meek: bool,
    /// Where the two jobs are in different scheduling groups: the lender's weight, which is down
    /// during visits, and a meek borrower's, which is down between them.
    weights: [Option<Lever>; 2],
    /// Present if the job uses the DLB library.
    pub bulletin: Option<&'static Bulletin>,
}

/// A thread on a lender's CPU, or an offer of that CPU. It ends when this is dropped.
pub struct Visit(Arc<Visitors>, Cpu, Option<Visitor>);

impl Visitors {
    /// With nobody lined up yet.
    pub fn new(
        is_meek: bool,
        weights: [Option<Lever>; 2],
        bulletin: Option<&'static Bulletin>,
    ) -> Self {
        Self { hall: Mutex::default(), is_meek, weights, bulletin }
    }

    /// Calls a thread onto `cpu`. The first of a wait has to be paid for.
    pub fn invite(self: &Arc<Self>, cpu: Cpu, is_first: bool) -> Option<Visit> {
        let (hall, now) = (&mut *lock(&self.hall), kernel::now());
        let paid = hall.paid.entry(cpu).or_default();
        if is_first && *paid + SPACING > now || self.bulletin.is_none() && hall.waiting.is_empty() {
            return None;
        }
        if is_first {
            *paid = (now - Nanos(SPACING.0 * BURST)).max(*paid) + SPACING;
        }
        let visitor = hall.waiting.pop_front();
        if let Some(visitor) = &visitor {
            visitor.send(&cpu.into(), self.is_meek.then_some(Class::NORMAL));
            hall.away.push(visitor.tid);
        }
        if let Some(bulletin) = self.bulletin {
            bulletin.offer(cpu, true);
            hall.offers += 1;
        }
        self.weigh(hall);
        Some(Visit(Arc::clone(self), cpu, visitor))
    }

    fn weigh(&self, hall: &mut Hall) {
        let is_visiting = !hall.away.is_empty() || hall.offers > 0;
        if hall.weighed.replace(is_visiting) != Some(is_visiting) {
            for (lever, pulled) in self.weights.iter().zip([is_visiting, !is_visiting]) {
                drop(lever.as_ref().map(|lever| lever.set(pulled)));
            }
        }
    }

    /// Sends a thread that is on `mask` home, unless it is there or on a visit.
    pub fn keep_home(&self, visitor: &Visitor, mask: &CpuSet) {
        let class = self.is_meek.then_some(Class::IDLE);
        if *mask != visitor.home || class.is_some() && Class::of(visitor.tid).ok() != class {
            let hall = lock(&self.hall);
            if !hall.away.contains(&visitor.tid) {
                visitor.send(&visitor.home, class);
            }
        }
    }

    /// Lines up the `eager` threads, but for as many as the job's `own` CPUs can run.
    pub fn line_up(&self, eager: Vec<Visitor>, own: usize) {
        let hall = &mut *lock(&self.hall);
        hall.waiting =
            eager.into_iter().filter(|it| !hall.away.contains(&it.tid)).skip(own).collect();
        self.weigh(hall);
    }

    /// Whether anything has been done to the job.
    pub fn has_begun(&self) -> bool {
        lock(&self.hall).weighed.is_some()
    }
}

impl Visit {
    /// Whether it is an offer, which stands whether or not it is taken.
    pub fn is_offer(&self) -> bool {
        self.2.is_none()
    }

    /// Whether it is that, or its thread wants the CPU.
    pub fn is_of_use(&self) -> bool {
        self.2.as_ref().is_none_or(|it| it.process.is_runnable(it.tid))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let Self(visitors, cpu, visitor) = self;
        let hall = &mut *lock(&visitors.hall);
        if let Some(bulletin) = visitors.bulletin {
            bulletin.offer(*cpu, false);
            hall.offers -= 1;
        }
        if let Some(visitor) = visitor.take() {
            visitor.send(&visitor.home, visitors.is_meek.then_some(Class::IDLE));
            hall.away.retain(|tid| *tid != visitor.tid);
            hall.waiting.push_back(visitor);
        }
        visitors.weigh(hall);
    }
}
