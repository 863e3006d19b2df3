//! A measured process, and its window: from the return of `MPI_Init` to the call of `MPI_Finalize`.
//!
//! Nobody knows at first whether Init is still to come, so the window opens when the process is
//! adopted, and every later sight of Init opens it again. A probe gives an exact edge; a stack
//! gives one that is good to a sampling interval.

use crate::{
    activity::Activity,
    units::{KernelPid, Nanos},
};
use bytemuck::{Pod, Zeroable};

/// How an edge of the window was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Evidence(u32);

impl Evidence {
    /// The function was not seen at all.
    pub const NONE: Self = Self(0);
    /// It was on a stack.
    pub const STACK: Self = Self(1);
    /// A probe fired.
    pub const PROBE: Self = Self(2);
}

/// The part of a process's life that counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    /// When it opened.
    pub start: Nanos,
    /// When it closed, or zero.
    pub end: Nanos,
    /// What is known of Init.
    pub init: Evidence,
    /// What is known of Finalize.
    pub finalize: Evidence,
}

impl Window {
    /// Whether time still counts.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.end == Nanos::ZERO
    }

    /// How much of `from..to` lies inside.
    #[inline(always)]
    pub fn overlap(&self, from: Nanos, to: Nanos) -> Nanos {
        let to = if self.is_open() { to } else { to.min(self.end) };
        to - from.max(self.start)
    }

    /// Takes note that a thread was seen in `activity`.
    #[inline(always)]
    pub fn sight(&mut self, activity: Activity, now: Nanos, how: Evidence) {
        if activity == Activity::FINALIZE {
            self.close(now, how);
            // A sample can land in the probe's own trap.
            if how == Evidence::PROBE {
                self.finalize = how;
            }
        } else if activity == Activity::INIT
            && self.is_open()
            // Layers of Init return one after another, and the outermost is the last.
            && (how == Evidence::PROBE || self.init != Evidence::PROBE)
        {
            self.start = now;
            self.init = how;
        }
    }

    /// Closes the window unless it is closed.
    #[inline(always)]
    pub fn close(&mut self, now: Nanos, how: Evidence) {
        if self.is_open() {
            self.finalize = how;
            self.end = now;
        }
    }
}

/// The slots of a filter that spares other processes' context switches a lookup in a hash map.
pub const FILTER_SLOTS: u32 = 4096;

/// A process's slot in that filter. It is set while any measured process has it.
#[inline(always)]
pub fn filter_slot(tgid: KernelPid) -> u32 {
    tgid.0 % FILTER_SLOTS
}

/// A process that is measured. The agent inserts it, the kernel keeps it up, the agent deletes it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// When measuring began. With the pid, this names the process for good.
    pub adopted: Nanos,
    /// When it exited or called exec, or zero.
    pub ended: Nanos,
    /// When the kernel last asked the agent about its code.
    pub asked: Nanos,
    /// Its window.
    pub window: Window,
    /// Not zero when call probes time it, and samples do not.
    pub exact: u32,
    /// How many of its threads have ended, roughly.
    pub threads_ended: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_sight_of_init_opens_and_a_probe_outranks_a_stack() {
        let mut window = Window { start: Nanos(5), ..Window::default() };
        window.sight(Activity::INIT, Nanos(10), Evidence::STACK);
        assert_eq!((window.start, window.init), (Nanos(10), Evidence::STACK));
        window.sight(Activity::INIT, Nanos(20), Evidence::PROBE);
        window.sight(Activity::INIT, Nanos(25), Evidence::STACK);
        assert_eq!((window.start, window.init), (Nanos(20), Evidence::PROBE));
        window.sight(Activity::INIT, Nanos(30), Evidence::PROBE);
        assert_eq!(window.start, Nanos(30));
    }

    #[test]
    fn the_first_sight_of_finalize_closes_for_good() {
        let mut window = Window { start: Nanos(10), ..Window::default() };
        window.sight(Activity::FINALIZE, Nanos(50), Evidence::PROBE);
        window.sight(Activity::FINALIZE, Nanos(60), Evidence::STACK);
        window.sight(Activity::INIT, Nanos(70), Evidence::PROBE);
        assert_eq!(window.finalize, Evidence::PROBE);
        assert_eq!(window.overlap(Nanos(0), Nanos(100)), Nanos(40));
        assert_eq!(window.overlap(Nanos(55), Nanos(100)), Nanos::ZERO);
    }
}
