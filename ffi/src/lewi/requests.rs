//! The asynchronous mode. A request stands in the asker's slot. Whoever lends a CPU makes the first
//! who asked its guest, and rings for that one's helper thread, which tells the program.
//!
//! The helper compares what the words say with what the program was told, and also looks unasked now
//! and then. So a process that is killed between two steps delays the others, and no more.

use crate::{
    code::Code,
    instance::{Instance, Policy},
    lock, system,
};
use ballast_common::{
    cpus::CpuSet,
    ownership::Step,
    segment::{Slot, name_of},
    units::{Cpu, Nanos, Pid},
};
use std::{
    cell::Cell,
    sync::{
        MutexGuard,
        atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
    },
    thread::{self, JoinHandle},
};

const LOOK: Nanos = Nanos::millis(100);
/// The agent rings no bell, so its offers are polled for.
const LOOK_FOR_OFFERS: Nanos = Nanos::millis(1);
/// `DLB_MAX_CPUS`.
const MOST_WANTED: u32 = 0x7fff;

thread_local! {
    /// A callback may call the library again.
    static IS_TELLING: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the helper from telling the program of a change that a call is about to tell of.
pub(super) struct Telling(#[expect(dead_code, reason = "it is only held")] MutexGuard<'static, ()>);

impl Drop for Telling {
    fn drop(&mut self) {
        IS_TELLING.set(false);
    }
}

fn wants(slot: &Slot, cpu: Cpu) -> bool {
    slot.wanted.contains(cpu)
        || slot.wanted_count.load(Acquire) > 0 && slot.acceptable.contains(cpu)
}

impl Instance {
    #[inline]
    pub(super) fn telling(&'static self) -> Option<Telling> {
        (self.is_async && !IS_TELLING.replace(true)).then(|| Telling(lock(&self.lending.telling)))
    }

    fn note_request(&self) -> Code {
        self.pool.has_requests.store(1, SeqCst);
        // A CPU may have come free since it looked.
        self.segment.ring(self.index);
        Code::NOTED
    }

    fn join_the_queue(&self) {
        if self.slot.wanted_count.load(Relaxed) == 0 && self.slot.wanted.get().is_empty() {
            self.slot.asked.store(system::now().0, Relaxed);
            self.slot.acceptable.set(&CpuSet::default());
        }
    }

    pub(super) fn ask_for(&self, cpu: Cpu) -> Code {
        self.join_the_queue();
        self.slot.wanted.put(cpu, true);
        self.note_request()
    }

    pub(super) fn ask_among(&self, cpus: &[Cpu], count: usize) -> Code {
        self.join_the_queue();
        let cpus = if self.policy == Policy::Counts {
            CpuSet::ALL
        } else {
            cpus.iter().copied().collect()
        };
        self.slot.acceptable.set(&(&self.slot.acceptable.get() | &cpus));
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        let _ = self
            .slot
            .wanted_count
            .fetch_update(AcqRel, Acquire, |it| Some(it.saturating_add(count).min(MOST_WANTED)));
        self.note_request()
    }

    pub(super) fn withdraw_requests(&self) {
        self.slot.wanted_count.store(0, Release);
        self.slot.wanted.set(&CpuSet::default());
    }

    /// Makes `slot` the guest of `cpu`, and says whether it now is.
    fn serve(&self, slot: usize, cpu: Cpu) -> bool {
        let (asker, word) = (self.segment.slot(slot), self.words.word(cpu));
        let step = if word.owner() == Some(name_of(slot)) { Step::Reclaim } else { Step::Borrow };
        let is_served = self.words.take(cpu, name_of(slot), step).is_ok();
        if is_served && !asker.wanted.put(cpu, false) {
            let _ = asker.wanted_count.fetch_update(AcqRel, Acquire, |it| it.checked_sub(1));
        }
        is_served
    }

    /// Hands a CPU that may have come free to the first who has asked for it.
    #[cold]
    pub(super) fn pass_on(&self, cpu: Cpu, competes: bool) {
        let (segment, word) = (self.segment, self.words.word(cpu));
        if word.guest().is_some()
            || !(word.is_lent() || word.owner().is_none() && self.pool.public.contains(cpu))
        {
            return;
        }
        let is_asking = |slot: &usize| {
            (competes || *slot != self.index)
                && std::ptr::eq(segment.pool(*slot), self.pool)
                && wants(segment.slot(*slot), cpu)
        };
        // Threads are shared out evenly.
        let borrowed = |slot: usize| {
            let tokens = self.known().take_while(|_| self.policy == Policy::Counts);
            tokens.filter(|it| self.words.word(*it).guest() == Some(name_of(slot))).count()
        };
        let turn = |slot: &usize| {
            let asker = segment.slot(*slot);
            (!asker.wanted.contains(cpu), borrowed(*slot), asker.asked.load(Relaxed))
        };
        if let Some(first) =
            segment.taken().filter(is_asking).min_by_key(turn).filter(|it| self.serve(*it, cpu))
        {
            segment.ring(first);
        }
    }

    /// Sends a guest that has a helper away at once, and has it ask again. Says whether it had one.
    #[cold]
    pub(super) fn evict(&self, cpu: Cpu, guest: Pid) -> bool {
        let helped =
            self.segment.named(guest).filter(|it| self.segment.slot(*it).bell.load(Acquire) != 0);
        let Some(index) = helped else { return false };
        if self.words.take(cpu, guest, Step::Return).is_ok() {
            let slot = self.segment.slot(index);
            if self.policy == Policy::Counts {
                slot.acceptable.set(&CpuSet::ALL);
                slot.wanted_count.fetch_add(1, AcqRel);
                // One token is as good as another.
                self.known().for_each(|idle| self.pass_on(idle, false));
            } else {
                slot.wanted.put(cpu, true);
            }
            self.pool.has_requests.store(1, SeqCst);
        }
        self.segment.ring(index);
        true
    }

    pub(super) fn start_helper(&'static self) -> Result<JoinHandle<()>, Code> {
        self.slot.bell.store(1, Release);
        let help = move || {
            while let rung @ 1.. = self.slot.bell.load(Acquire) {
                self.catch_up();
                system::sleep_on(
                    &self.slot.bell,
                    rung,
                    if self.link.has_offers() { LOOK_FOR_OFFERS } else { LOOK },
                );
            }
        };
        thread::Builder::new().name("dlb-helper".into()).spawn(help).map_err(|_| Code::NO_ROOM)
    }

    pub(super) fn stop_helper(&self) {
        self.slot.bell.store(0, Release);
        system::wake(&self.slot.bell);
        let helper = lock(&self.lending.helper).take();
        // A callback may end the instance.
        drop(helper.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join));
    }

    fn catch_up(&'static self) {
        let _telling = self.telling();
        for cpu in self.known() {
            let word = self.words.word(cpu);
            match word.guest() {
                Some(guest) if guest == self.name && !self.is_open(cpu, word) => {
                    self.evict(cpu, guest);
                }
                Some(guest) if guest != self.name && wants(self.slot, cpu) => {
                    self.suspect(guest);
                }
                None if wants(self.slot, cpu) && !self.owns(cpu) && self.is_open(cpu, word) => {
                    self.serve(self.index, cpu);
                }
                _ => {}
            }
        }
        let (held, told) = (self.held(), self.lending.told.get());
        if held != told || self.policy == Policy::Counts {
            self.tell(&(&held - &told), &(&told - &held));
        }
    }
}
