//! Who owns a CPU and who may be a guest on it: one word, and the steps that change it.
//!
//! The same rules serve two stores. The agent's grants are private words. A user's shared segment
//! is a [`Segment`] of atomic words, which that user's processes change without a lock, so one that
//! is killed at any moment leaves every word valid. A segment holds only CPUs that were granted.

use crate::units::Pid;
use bytemuck::{Pod, Zeroable};

/// Process ids are below 2^22: `PID_MAX_LIMIT` in include/linux/threads.h.
const PID_BITS: u32 = 24;
const PID_MASK: u64 = (1 << PID_BITS) - 1;
const LENT: u64 = 1 << (2 * PID_BITS);
const OPEN: u64 = LENT << 1;

/// The state of one CPU. All zeroes is a CPU that this store may not hand out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Word(u64);

/// What a process does to a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It becomes the owner of a CPU that has none.
    Claim,
    /// The owner lets guests in.
    Lend,
    /// The owner wants it back. A guest stays on record until it returns the CPU.
    Reclaim,
    /// It becomes the guest.
    Borrow,
    /// The guest goes.
    Return,
    /// It gives up whatever it has of the CPU. This is also done for a process that has died.
    Leave,
}

/// Why a step is not allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The CPU is outside the grants.
    Closed,
    /// This process has it.
    Taken(Pid),
    /// The step is the owner's, or the guest's, and the process is not that.
    NotYours,
}

impl Word {
    /// A CPU that may be handed out, and that nobody has.
    pub const FREE: Self = Self(OPEN);

    fn pid(self, shift: u32) -> Option<Pid> {
        u32::try_from(self.0 >> shift & PID_MASK).ok().filter(|pid| *pid != 0).map(Pid)
    }

    /// Its owner.
    pub fn owner(self) -> Option<Pid> {
        self.pid(0)
    }

    /// Its guest.
    pub fn guest(self) -> Option<Pid> {
        self.pid(PID_BITS)
    }

    /// Whether its owner lets guests in.
    pub fn is_lent(self) -> bool {
        self.0 & LENT != 0
    }

    /// The word after `who` has taken `step`.
    pub fn after(self, who: Pid, step: Step) -> Result<Self, Refusal> {
        if self.0 & OPEN == 0 {
            return Err(Refusal::Closed);
        }
        let (mut owner, mut guest, mut lent) = (self.owner(), self.guest(), self.is_lent());
        let me = Some(who).filter(|pid| (1..=PID_MASK).contains(&pid.0.into()));
        let other = |holder: Option<Pid>| holder.filter(|it| *it != who).map(Refusal::Taken);
        match step {
            _ if me.is_none() => return Err(Refusal::NotYours),
            Step::Claim => {
                other(owner).map_or(Ok(()), Err)?;
                (owner, guest) = (me, guest.filter(|it| *it != who));
            }
            Step::Lend | Step::Reclaim if owner == me => lent = step == Step::Lend,
            Step::Borrow if owner != me => {
                other(guest).or(other(owner).filter(|_| !lent)).map_or(Ok(()), Err)?;
                guest = me;
            }
            Step::Leave if owner == me => (owner, lent) = (None, false),
            Step::Return | Step::Leave if guest == me => guest = None,
            Step::Leave => {}
            _ => return Err(Refusal::NotYours),
        }
        let [owner, guest] = [owner, guest].map(|pid| u64::from(pid.unwrap_or_default().0));
        Ok(Self(OPEN | owner | guest << PID_BITS | if lent { LENT } else { 0 }))
    }
}

#[cfg(target_has_atomic = "64")]
pub use segment::Segment;

#[cfg(target_has_atomic = "64")]
mod segment {
    use super::{OPEN, Refusal, Step, Word};
    use crate::units::{Cpu, Pid};
    use core::sync::atomic::{
        AtomicU64,
        Ordering::{AcqRel, Acquire},
    };

    /// One word for each CPU, in memory that several processes may share.
    #[derive(Clone, Copy)]
    pub struct Segment<'a>(pub &'a [AtomicU64]);

    impl Segment<'_> {
        /// The state of `cpu`.
        pub fn word(self, cpu: Cpu) -> Word {
            self.0.get(cpu.0 as usize).map(|word| Word(word.load(Acquire))).unwrap_or_default()
        }

        /// Takes a step in one atomic change, and gives the word as it was before.
        pub fn take(self, cpu: Cpu, who: Pid, step: Step) -> Result<Word, Refusal> {
            let slot = self.0.get(cpu.0 as usize).ok_or(Refusal::Closed)?;
            let mut seen = Word(slot.load(Acquire));
            loop {
                match slot.compare_exchange_weak(seen.0, seen.after(who, step)?.0, AcqRel, Acquire)
                {
                    Ok(_) => return Ok(seen),
                    Err(now) => seen = Word(now),
                }
            }
        }

        /// Opens the CPUs that are `granted`, and takes the others from whoever has them.
        pub fn confine(self, granted: impl Fn(Cpu) -> bool) {
            for (cpu, slot) in (0..).map(Cpu).zip(self.0) {
                if granted(cpu) {
                    slot.fetch_or(OPEN, AcqRel)
                } else {
                    slot.swap(0, AcqRel)
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Step::*, *};
    use crate::units::Cpu;
    use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
    use proptest::{collection::vec, prelude::*, sample::select};

    proptest! {
        #[test]
        fn nobody_takes_what_another_holds_and_leaving_restores_the_start(
            steps in vec((1..4_u32, select(vec![Claim, Lend, Reclaim, Borrow, Return, Leave])), 0..40)
        ) {
            let mut word = Word::FREE;
            for (who, step) in steps {
                prop_assert_eq!(Word::default().after(Pid(who), step), Err(Refusal::Closed));
                let Ok(next) = word.after(Pid(who), step) else { continue };
                for (before, after) in [(word.owner(), next.owner()), (word.guest(), next.guest())] {
                    let own = |pid: Option<Pid>| pid.is_none_or(|it| it == Pid(who));
                    prop_assert!(before == after || own(before) && own(after));
                }
                prop_assert!(next.owner().is_none() || next.owner() != next.guest());
                prop_assert!(step != Borrow || word.is_lent() || word.owner().is_none());
                word = next;
            }
            let left = (1..4).try_fold(word, |word, who| word.after(Pid(who), Leave));
            prop_assert_eq!(left, Ok(Word::FREE));
        }
    }

    #[test]
    fn a_shared_cpu_has_one_guest_at_a_time_and_only_within_the_grants() {
        let (words, inside) = ([const { AtomicU64::new(0) }; 2], AtomicU32::new(0));
        let segment = Segment(&words);
        segment.confine(|cpu| cpu == Cpu(1));
        assert_eq!(segment.take(Cpu(0), Pid(9), Claim), Err(Refusal::Closed));
        segment.take(Cpu(1), Pid(9), Claim).and(segment.take(Cpu(1), Pid(9), Lend)).unwrap();
        std::thread::scope(|scope| {
            for guest in (1..4).map(Pid) {
                let inside = &inside;
                scope.spawn(move || {
                    for _ in (0..50_000).filter(|_| segment.take(Cpu(1), guest, Borrow).is_ok()) {
                        assert_eq!(inside.swap(guest.0, SeqCst), 0);
                        inside.store(0, SeqCst);
                        segment.take(Cpu(1), guest, Return).unwrap();
                    }
                });
            }
        });
        assert_eq!(segment.word(Cpu(1)).owner(), Some(Pid(9)));
        segment.confine(|_| false);
        assert_eq!(segment.word(Cpu(1)).owner(), None);
    }
}
