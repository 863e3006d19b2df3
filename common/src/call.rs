//! Timing every MPI call from probes on entries and on `ret` instructions.
//!
//! No return address is ever rewritten. A call is known by the stack slot that holds its return
//! address: it is still running while the stack pointer is below that slot and the slot is
//! unchanged. That tells a nested layer from a new call, and repairs an exit that no probe saw.

use crate::{activity::Activity, units::Nanos, window::Window};
use bytemuck::{Pod, Zeroable};

/// Where a call began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    /// The address of the entry probe.
    pub ip: u64,
    /// The address of the return address; zero when no call is open.
    pub slot: u64,
    /// The return address.
    pub returns_to: u64,
}

impl Site {
    /// Whether an entry at `site` is within the call that began here, whose slot holds `in_slot`.
    #[inline(always)]
    pub fn contains(&self, site: &Self, in_slot: u64) -> bool {
        in_slot == self.returns_to
            // A tail jump keeps the slot. The same probe with the same slot is the next call.
            && (site.slot < self.slot || site.slot == self.slot && site.ip != self.ip)
    }

    /// Whether an exit probe that fires with these registers ends the call that began here: it is a
    /// `ret` about to pop the slot, or the instruction that the call returned to.
    #[inline(always)]
    pub fn ends_at(&self, ip: u64, sp: u64) -> bool {
        sp == self.slot || sp == self.slot.wrapping_add(8) && ip == self.returns_to
    }
}

/// One thread's outermost open call, and the sums over its closed ones.
///
/// A probe can be interrupted, so the scheduler's and the sampler's programs write only
/// `last_inside`, `first_outside` and `unprobed_until`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Calls {
    /// The open call.
    pub site: Site,
    began: Nanos,
    last_inside: Nanos,
    first_outside: Nanos,
    /// The last time that the thread was seen in MPI before any probe fired.
    pub unprobed_until: Nanos,
    /// The start of the window that the sums belong to.
    pub window_start: Nanos,
    /// Time that lies between the last sight of a call and the proof that it had ended.
    pub unknown: Nanos,
    /// Entry probes that fired, nested ones too.
    pub entries: u64,
    /// Exit probes that fired.
    pub exits: u64,
    /// The open call's function.
    pub activity: Activity,
    padding: [u16; 3],
}

impl Calls {
    /// Drops the sums if they belong to an earlier window.
    #[inline(always)]
    pub fn follow(&mut self, window: &Window) {
        if self.window_start != window.start {
            self.window_start = window.start;
            (self.unknown, self.entries, self.exits) = (Nanos::ZERO, 0, 0);
        }
    }

    /// Whether a call is open, as far as the probes know.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.site.slot != 0
    }

    /// Looks at the thread's stack pointer and at the word in the call's slot, and says what the
    /// thread is doing.
    #[inline(always)]
    pub fn observe(&mut self, now: Nanos, sp: u64, in_slot: u64) -> Activity {
        if !self.is_open() || self.first_outside != Nanos::ZERO {
            Activity::USEFUL
        } else if sp <= self.site.slot && in_slot == self.site.returns_to {
            self.last_inside = now;
            self.activity
        } else {
            self.first_outside = now;
            Activity::USEFUL
        }
    }

    /// Says that the thread was inside the open call until `now`, being off the CPU.
    #[inline(always)]
    pub fn still_inside(&mut self, now: Nanos) {
        self.last_inside = now;
    }

    /// Whether an entry at `site` is an inner layer of the open call.
    #[inline(always)]
    pub fn contains(&self, site: &Site, in_slot: u64) -> bool {
        self.is_open() && self.first_outside == Nanos::ZERO && self.site.contains(site, in_slot)
    }

    /// Whether an exit probe that fires with these registers ends the open call.
    #[inline(always)]
    pub fn ends_at(&self, ip: u64, sp: u64) -> bool {
        self.is_open() && self.site.ends_at(ip, sp)
    }

    /// Opens a call.
    #[inline(always)]
    pub fn open(&mut self, now: Nanos, site: Site, activity: Activity) {
        (self.began, self.last_inside, self.first_outside) = (now, now, Nanos::ZERO);
        self.activity = activity;
        self.site = site;
    }

    /// Closes the open call, which ends now, and gives its time within the window.
    #[inline(always)]
    pub fn close(&mut self, now: Nanos, window: &Window) -> Nanos {
        self.site.slot = 0;
        window.overlap(self.began, now)
    }

    /// Closes the open call, whose exit was missed, and gives the time that it surely took.
    #[inline(always)]
    pub fn repair(&mut self, now: Nanos, window: &Window) -> Nanos {
        let over = if self.first_outside == Nanos::ZERO { now } else { self.first_outside };
        self.unknown += window.overlap(self.last_inside, over);
        self.close(self.last_inside, window)
    }

    /// Closes the open call for a reader of the counters, by what was last seen of it.
    pub fn cut(&mut self, now: Nanos, window: &Window) -> Nanos {
        if self.first_outside == Nanos::ZERO {
            self.close(now, window)
        } else {
            self.repair(now, window)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: Activity = Activity(Activity::FIRST_NAMED);
    const OUTER: Site = Site { ip: 0x10, slot: 0x8000, returns_to: 0x99 };

    fn opened() -> Calls {
        let mut calls = Calls::default();
        calls.open(Nanos(100), OUTER, SEND);
        calls
    }

    #[test]
    fn layers_nest_by_call_and_by_tail_jump() {
        let calls = opened();
        assert!(calls.contains(&Site { ip: 0x20, slot: 0x7f00, returns_to: 0x11 }, 0x99));
        assert!(calls.contains(&Site { ip: 0x20, ..OUTER }, 0x99));
        assert!(!calls.ends_at(0x28, 0x7f00));
        assert!(calls.ends_at(0x18, 0x8000) && calls.ends_at(0x99, 0x8008));
        assert!(!calls.ends_at(0x18, 0x8008));
    }

    #[test]
    fn a_call_after_a_missed_exit_is_new() {
        let calls = opened();
        assert!(!calls.contains(&OUTER, 0x99), "the same site again");
        assert!(!calls.contains(&Site { slot: 0x9000, ..OUTER }, 0x99), "further out");
        assert!(!calls.contains(&Site { slot: 0x7000, ..OUTER }, 0x42), "deeper, over the slot");
    }

    #[test]
    fn the_end_of_a_call_with_no_exit_is_bracketed() {
        let mut calls = opened();
        assert_eq!(calls.observe(Nanos(130), 0x7f00, 0x99), SEND);
        assert_eq!(calls.observe(Nanos(150), 0x8100, 0x99), Activity::USEFUL);
        assert_eq!(calls.observe(Nanos(170), 0x7f00, 0x99), Activity::USEFUL);
        assert_eq!(calls.repair(Nanos(500), &Window::default()), Nanos(30));
        assert_eq!((calls.unknown, calls.is_open()), (Nanos(20), false));
    }
}
