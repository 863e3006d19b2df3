//! The temporary changes to one process, and their undoing. Undoing twice does no harm.

use super::{
    lever::Lever,
    pins::{self, Masks},
    target::{ProcessId, Target},
};
use crate::{
    cpus::CpuSet,
    kernel::sched::{Class, Standing},
};
use ballast_common::units::Pid;
use serde::{Deserialize, Serialize};

/// How a process was before an engine began to lend with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loan {
    /// The engine.
    pub engine: ProcessId,
    /// Each thread's mask.
    pub masks: Masks,
    /// The children that it had.
    pub children: Vec<Pid>,
    /// The threads that had a class of their own choosing, which is left alone.
    pub special: Vec<Pid>,
    /// The weights and cpusets that may be changed, in the order in which they are.
    pub levers: Vec<Lever>,
    /// Whether `sched_ext` does the lending.
    pub in_kernel: bool,
    /// Whether the process moves its own threads, which are then left where they are.
    pub moves_itself: bool,
}

impl Loan {
    /// Notes how `target` is now.
    pub fn new(engine: ProcessId, target: &Target, levers: Vec<Lever>) -> Self {
        let masks = target.masks();
        let is_special = |tid: &Pid| Class::of(*tid).is_ok_and(|class| class != Class::NORMAL);
        let special = masks.keys().copied().filter(is_special).collect();
        let children = target.children();
        Self { engine, masks, children, special, levers, in_kernel: false, moves_itself: false }
    }

    /// The masks that the threads which are there `now` would have without the loan.
    pub fn at_home(&self, now: &Masks) -> Masks {
        let whole: CpuSet = self.masks.values().collect();
        now.keys().map(|tid| (*tid, self.masks.get(tid).unwrap_or(&whole).clone())).collect()
    }

    /// Restores weights and cpusets, which may outlive the process.
    pub fn restore_groups(&self) {
        self.levers.iter().rev().for_each(Lever::restore);
    }

    /// Puts the process back on its own `mask`, at its own priority. So too the children that were
    /// born meanwhile and inherited either, unless they have `own_entries`.
    pub fn undo(&self, target: &Target, mask: &CpuSet, own_entries: impl Fn(Pid) -> bool) {
        self.restore_groups();
        if self.moves_itself {
            return;
        }
        let now = target.masks();
        let whole: CpuSet = self.masks.values().collect();
        let plan = pins::carry_over(&self.at_home(&now), &self.masks, &whole, mask);
        self.release(target, now, plan, mask);
        for child in target.family(|pid| !self.children.contains(&pid) && !own_entries(pid)) {
            self.release_child(&child, mask);
        }
    }

    /// Takes from a child what it inherited of the loan.
    pub fn release_child(&self, child: &Target, mask: &CpuSet) {
        let now = child.masks();
        let plan = now.keys().map(|tid| (*tid, mask.clone())).collect();
        self.release(child, now, plan, mask);
    }

    fn release(&self, process: &Target, now: Masks, plan: Masks, mask: &CpuSet) {
        for &tid in now.keys().filter(|tid| !self.special.contains(tid)) {
            drop(process.touch(tid, || Standing::restore(tid)));
        }
        if let Err(error) = process.pin(now, plan, |now| pins::strays(now, mask, mask)) {
            tracing::warn!("{error:#}");
        }
    }
}
