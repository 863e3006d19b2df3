//! What the kernel programs note of a CPU that is lent, for the thread that lets guests onto it.
//!
//! Both sides touch a desk only while they run on its CPU, so neither sees the other's half-done
//! work. Only a waiter that has moved away is struck off from elsewhere.

use crate::units::{KernelPid, Nanos, Pid};
use bytemuck::{Pod, Zeroable};

/// What a resting usher is to be woken for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bell(u32);

impl Bell {
    /// Nothing.
    pub const OFF: Self = Self(0);
    /// A waiter that takes the CPU from a thread that wants it.
    pub const OVERTAKING: Self = Self(1);
    /// That, or one that gets it straight from the usher.
    pub const SEATED: Self = Self(2);
    /// A waiter that loses the CPU.
    pub const DISPLACED: Self = Self(3);
    /// That, or any other sight of a waiter.
    pub const SEEN: Self = Self(4);
    /// That, or a working thread of the owner that loses the CPU.
    pub const OUSTED: Self = Self(5);
}

/// One CPU. It fills a cache line.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Desk {
    /// The process that lends it, or zero.
    pub owner: KernelPid,
    /// The agent's thread on it.
    pub usher: Pid,
    /// Turned off when it is rung.
    pub bell: Bell,
    /// The owner's thread that was last seen polling in MPI here, or zero if it has stopped.
    pub waiter: Pid,
    /// When the waiter last lost the CPU, or zero if it has it.
    pub left: Nanos,
    /// When the waiter last lost the CPU to the usher.
    pub interrupted: Nanos,
    /// The time that other measured processes have run here.
    pub lent: Nanos,
    /// The time that waiters have been kept off it.
    pub displaced: Nanos,
    padding: [u64; 2],
}

impl Desk {
    /// Takes note of what a thread of the owner is doing. `next` is who takes the CPU from it, if
    /// anybody does: zero if it goes to sleep. Says whether to ring the bell.
    #[inline(always)]
    pub fn sight(&mut self, tid: Pid, waits: bool, next: Option<Pid>, now: Nanos) -> bool {
        if !waits {
            if self.waiter == tid {
                (self.waiter, self.left) = Default::default();
            }
            let is_ousted = next.is_some_and(|next| next != Pid(0) && next != self.usher);
            return self.ring_if(is_ousted && self.bell == Bell::OUSTED);
        }
        (self.waiter, self.left) = (tid, if next.is_some() { now } else { Nanos::ZERO });
        if next == Some(self.usher) {
            self.interrupted = now;
            return false;
        }
        self.ring_if(self.bell >= if next.is_some() { Bell::DISPLACED } else { Bell::SEEN })
    }

    #[inline(always)]
    fn ring_if(&mut self, rings: bool) -> bool {
        if rings {
            self.bell = Bell::OFF;
        }
        rings
    }

    /// Takes note that a thread of the owner gets the CPU. `previous` gives the thread that had it,
    /// and whether that still wants it. Says whether to ring the bell.
    #[inline(always)]
    pub fn seat(&mut self, tid: Pid, previous: impl FnOnce() -> (Pid, bool), now: Nanos) -> bool {
        if self.waiter != tid {
            return false;
        }
        if self.left != Nanos::ZERO {
            self.displaced += now - self.left;
            self.left = Nanos::ZERO;
        }
        let rings = (self.bell == Bell::OVERTAKING || self.bell == Bell::SEATED) && {
            let (previous, wants_cpu) = previous();
            if previous == self.usher { self.bell == Bell::SEATED } else { wants_cpu }
        };
        self.ring_if(rings)
    }
}

/// Whether a thread in MPI is moving or reducing data, and so is not waiting. `code` is the eight
/// bytes at its instruction pointer, and `call` the system call that it is in, if any.
///
/// Copies and reductions are vector or string instructions, or reads and writes. Polling is neither.
#[inline(always)]
pub fn moves_data(code: u64, call: u64) -> bool {
    // pread64, pwrite64, preadv, pwritev, process_vm_readv and process_vm_writev on x86-64.
    let transfers = matches!(call, 17 | 18 | 295 | 296 | 310 | 311);
    let [first, second, ..] = code.to_le_bytes();
    // VEX and EVEX prefixes, `rep movs`, and prefetches.
    transfers
        || matches!((first, second), (0xc4 | 0xc5 | 0x62, _) | (0xf3, 0xa4 | 0x48) | (0x0f, 0x18))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bell_rings_once_for_what_it_was_set_to() {
        let (waiter, guest) = (Pid(5), Some(Pid(6)));
        let mut desk = Desk { usher: Pid(1), bell: Bell::DISPLACED, ..Desk::default() };
        assert!(!desk.sight(waiter, true, None, Nanos(10)));
        assert!(!desk.sight(waiter, true, Some(Pid(1)), Nanos(15)));
        assert!(desk.sight(waiter, true, guest, Nanos(20)));
        desk.seat(Pid(7), || (Pid(6), true), Nanos(30));
        desk.seat(waiter, || (Pid(7), true), Nanos(50));
        assert!(!desk.sight(waiter, true, guest, Nanos(60)));
        assert_eq!((desk.displaced, desk.interrupted), (Nanos(30), Nanos(15)));
        desk.sight(Pid(7), false, guest, Nanos(70));
        assert_eq!(desk.waiter, waiter);
        desk.sight(waiter, false, guest, Nanos(80));
        assert_eq!(desk.waiter, Pid(0));
    }

    #[test]
    fn a_waiter_that_gets_ahead_of_a_guest_rings() {
        let rings = |bell, previous| {
            Desk { usher: Pid(1), waiter: Pid(5), bell, ..Desk::default() }.seat(
                Pid(5),
                || previous,
                Nanos(9),
            )
        };
        let previous = [(Pid(1), false), (Pid(6), true), (Pid(6), false)];
        assert_eq!(previous.map(|it| rings(Bell::OVERTAKING, it)), [false, true, false]);
        assert_eq!(previous.map(|it| rings(Bell::SEATED, it)), [true, true, false]);
    }

    #[test]
    fn copying_is_no_waiting() {
        let (vmovdqu, rep_movsb, pause, interrupted) = (0x6f_fe_c5, 0xa4_f3, 0x90_f3, u64::MAX);
        let cases = [
            (vmovdqu, interrupted),
            (rep_movsb, interrupted),
            (0x48, 310),
            (pause, interrupted),
            (0x48, 24),
        ];
        assert_eq!(
            cases.map(|(code, call)| moves_data(code, call)),
            [true, true, true, false, false]
        );
    }
}
