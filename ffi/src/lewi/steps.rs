//! What a process does to one CPU. Each is one atomic change of its word, or none.

use crate::{code::Code, instance::Instance, system};
use ballast_common::{
    ownership::{Step, Word},
    units::{Cpu, Nanos, Pid},
};
use std::sync::atomic::Ordering::Relaxed;

/// A process that is in the way is suspected of having died at most once in this time.
const TRUST: Nanos = Nanos::millis(100);

/// A step's code, and whether the program is to be told that it has gained the CPU, or lost it.
pub(super) type Outcome = (Code, Option<bool>);

const NOTHING: Outcome = (Code::NO_UPDATE, None);
const DENIED: Outcome = (Code::DENIED, None);
const GAINED: Outcome = (Code::SUCCESS, Some(true));
const LOST: Outcome = (Code::SUCCESS, Some(false));

impl Instance {
    #[inline]
    pub(super) fn owns(&self, cpu: Cpu) -> bool {
        self.words.word(cpu).owner() == Some(self.name)
    }

    /// Whether it runs on `cpu`, or will once a guest has left.
    #[inline]
    pub(super) fn uses(&self, cpu: Cpu) -> bool {
        let word = self.words.word(cpu);
        word.guest() == Some(self.name) || word.owner() == Some(self.name) && !word.is_lent()
    }

    /// Whether guests are welcome. A CPU that nobody here owns may be another job's, on offer.
    pub(super) fn is_open(&self, cpu: Cpu, word: Word) -> bool {
        let is_public = || self.tuning.takes_any.load(Relaxed) || self.pool.public.contains(cpu);
        match word.owner() {
            Some(_) => word.is_lent() && self.lending.reach.contains(cpu),
            None => self.link.is_offered(cpu) || is_public() && self.lending.reach.contains(cpu),
        }
    }

    /// Clears away `other` if it has died, and says whether it has.
    #[cold]
    pub(super) fn suspect(&self, other: Pid) -> bool {
        let now = system::roughly_now();
        if now.0 < self.lending.next_suspicion.load(Relaxed) {
            return false;
        }
        self.lending.next_suspicion.store((now + TRUST).0, Relaxed);
        let is_dead = self.segment.named(other).is_some_and(|slot| self.segment.is_dead(slot));
        if is_dead {
            self.segment.lock().reap();
        }
        is_dead
    }

    /// Lets others have a CPU that it owns or has borrowed.
    #[inline]
    pub(super) fn lend(&self, cpu: Cpu) -> Outcome {
        self.offer(cpu, false)
    }

    /// The same. If it `competes`, a request of its own may be the one that the CPU meets.
    #[inline]
    pub(super) fn offer(&self, cpu: Cpu, competes: bool) -> Outcome {
        if self.words.take(cpu, self.name, Step::Lend).is_err() {
            self.slot.wanted.put(cpu, false);
            let _ = self.words.take(cpu, self.name, Step::Return);
        }
        if self.is_async {
            self.lending.told.put(cpu, false);
        }
        if self.pool.has_requests.load(Relaxed) != 0 {
            self.pass_on(cpu, competes);
        }
        (Code::SUCCESS, None)
    }

    /// The same, but the program did not ask for it, and has to be told.
    pub(super) fn shed(&self, cpu: Cpu) -> Outcome {
        if !self.uses(cpu) {
            return NOTHING;
        }
        self.lend(cpu);
        LOST
    }

    /// Takes its own CPU back. A guest that polls stays until it does so.
    #[inline]
    pub(super) fn reclaim(&self, cpu: Cpu) -> Outcome {
        match self
            .words
            .take(cpu, self.name, Step::Reclaim)
            .map(|before| (before.guest(), before.is_lent()))
        {
            Err(_) => DENIED,
            Ok((None, false)) => NOTHING,
            Ok((None, true)) => GAINED,
            Ok((Some(guest), _)) if !self.evict(cpu, guest) && self.suspect(guest) => GAINED,
            Ok((Some(_), _)) => (Code::NOTED, Some(true)),
        }
    }

    /// Takes a CPU if it is idle.
    pub(super) fn borrow(&self, cpu: Cpu) -> Outcome {
        let word = self.words.word(cpu);
        match (word.owner(), word.guest()) {
            (_, Some(guest)) if guest != self.name && self.suspect(guest) => self.borrow(cpu),
            (_, Some(_)) => NOTHING,
            (Some(owner), None) if owner == self.name => self.reclaim(cpu),
            _ if self.is_open(cpu, word) => {
                self.words.take(cpu, self.name, Step::Borrow).map_or(NOTHING, |_| GAINED)
            }
            (None, None) => DENIED,
            (Some(_), None) => NOTHING,
        }
    }

    /// Takes a CPU back or borrows it, or else asks for it if requests can stand.
    pub(super) fn acquire(&self, cpu: Cpu) -> Outcome {
        match self.words.word(cpu) {
            word if word.guest() == Some(self.name) => NOTHING,
            word if word.owner() == Some(self.name) => self.reclaim(cpu),
            _ => match self.borrow(cpu) {
                (_, None) if self.is_async => (self.ask_for(cpu), None),
                outcome => outcome,
            },
        }
    }

    /// Leaves a borrowed CPU, if guests are no longer welcome there.
    pub(super) fn give_back(&self, cpu: Cpu) -> Outcome {
        let word = self.words.word(cpu);
        if word.guest() != Some(self.name) || self.is_open(cpu, word) {
            return NOTHING;
        }
        self.words.take(cpu, self.name, Step::Return).map_or(NOTHING, |_| LOST)
    }

    /// `DLB_CheckCpuAvailability`, which also takes a CPU that is idle.
    pub(super) fn check(&self, cpu: Cpu) -> Code {
        let word = self.words.word(cpu);
        let is_own = word.owner() == Some(self.name);
        match word.guest() {
            _ if !is_own && !self.is_open(cpu, word) => Code::DENIED,
            Some(guest) if guest == self.name => Code::SUCCESS,
            Some(guest) if self.suspect(guest) => self.check(cpu),
            Some(_) if is_own && word.is_lent() => Code::NO_UPDATE,
            Some(_) => Code::NOTED,
            None => {
                self.borrow(cpu);
                self.lending.told.put(cpu, self.uses(cpu));
                if self.uses(cpu) { Code::SUCCESS } else { Code::NOTED }
            }
        }
    }
}
