//! Barriers among a node's processes, in which they sleep.
//!
//! There is no count to go wrong: whoever arrives looks whether all have. So a process that is
//! killed holds the others up only until one of them notices.

use crate::{
    code::{Answer, Code},
    instance::Instance,
    lock, mpi,
    segment::{Locked, Segment},
    system,
};
use ballast_common::{
    segment::{BARRIERS, Text},
    units::Nanos,
};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const DEFAULT: &str = "default";
/// Those who wait look for the dead this often.
const PATIENCE: Nanos = Nanos::millis(250);

/// A barrier's number. To the program it is a pointer, which is one more.
pub(crate) type Barrier = usize;

fn members(segment: Segment, barrier: Barrier) -> impl Iterator<Item = usize> + Clone {
    segment
        .taken()
        .filter(move |slot| segment.slot(*slot).barriers.load(SeqCst) >> barrier & 1 == 1)
}

fn find(segment: Segment, name: &[u8]) -> Option<Barrier> {
    let is_named =
        |barrier: &usize| segment.shared.barriers[*barrier].name.bytes() == Text::<56>::cut(name);
    (0..BARRIERS).filter(is_named).find(|barrier| members(segment, *barrier).next().is_some())
}

/// Ends a round, if all have arrived.
fn release(segment: Segment, barrier: Barrier) {
    let round = &segment.shared.barriers[barrier].round;
    let (now, mut all) = (round.load(SeqCst), members(segment, barrier).peekable());
    let next = now.wrapping_add(1);
    if all.peek().is_some()
        && all.all(|slot| segment.slot(slot).arrivals[barrier].load(SeqCst) == next)
        && round.compare_exchange(now, next, SeqCst, SeqCst).is_ok()
    {
        system::wake(round);
    }
}

pub(crate) fn leave_all(locked: &Locked, slot: usize) {
    let barriers = locked.slot(slot).barriers.swap(0, SeqCst);
    (0..BARRIERS).filter(|it| barriers >> it & 1 == 1).for_each(|it| release(**locked, it));
}

pub(crate) fn join_default(instance: &'static Instance) -> Result<(), Code> {
    if instance.has_barriers { instance.register_default().map(drop) } else { Ok(()) }
}

impl Instance {
    fn default_name(&self) -> String {
        match lock(&self.options).number("barrier-id") {
            0 => DEFAULT.into(),
            id => format!("{DEFAULT} (id: {id})"),
        }
    }

    fn selects(&self, name: &str) -> Option<bool> {
        let options = lock(&self.options);
        (!options.text("lewi-barrier-select").is_empty())
            .then(|| options.lists("lewi-barrier-select", name))
    }

    fn register_default(&self) -> Result<Barrier, Code> {
        let lends =
            self.selects(DEFAULT).unwrap_or_else(|| lock(&self.options).is_on("lewi-barrier"));
        self.register(self.default_name().as_bytes(), Some(lends))
    }

    /// Joins the barrier `name`, which is made if need be. Unless told, it `lends` if it is selected.
    pub(crate) fn register(&self, name: &[u8], lends: Option<bool>) -> Result<Barrier, Code> {
        if !self.has_barriers {
            return Err(Code::INCOMPATIBLE);
        }
        let lends = lends.or_else(|| self.selects(&String::from_utf8_lossy(name))).unwrap_or(false);
        let locked = self.segment.lock();
        let make = || {
            let barrier = (0..BARRIERS).find(|it| members(self.segment, *it).next().is_none())?;
            locked.shared.barriers[barrier].name.set(name);
            locked.shared.barriers[barrier].lends.store(lends.into(), Relaxed);
            Some(barrier)
        };
        let barrier = find(self.segment, name).or_else(make).ok_or(Code::NO_ROOM)?;
        self.slot.barriers.fetch_or(1 << barrier, SeqCst);
        Ok(barrier)
    }

    /// `barrier`, or else the default one, if this takes part in it.
    fn joined(&self, barrier: Option<Barrier>) -> Result<Option<Barrier>, Code> {
        if !self.has_barriers {
            return Err(Code::INCOMPATIBLE);
        }
        let barrier = barrier.or_else(|| find(self.segment, self.default_name().as_bytes()));
        Ok(barrier.filter(|it| *it < BARRIERS && self.slot.barriers.load(SeqCst) >> it & 1 == 1))
    }

    fn head_count(&self, barrier: Barrier) -> Code {
        Code(members(self.segment, barrier).count().try_into().unwrap_or(0))
    }

    /// Takes part again. The code is how many do.
    pub(crate) fn attach(&self, barrier: Option<Barrier>) -> Answer {
        let barrier = match (self.joined(barrier)?, barrier) {
            (None, None) => self.register_default()?,
            (None, Some(it)) if it < BARRIERS && members(self.segment, it).next().is_some() => {
                self.slot.barriers.fetch_or(1 << it, SeqCst);
                it
            }
            _ => return Err(Code::DENIED),
        };
        Ok(self.head_count(barrier))
    }

    /// Takes part no longer. The code is how many still do.
    pub(crate) fn detach(&self, barrier: Option<Barrier>) -> Answer {
        let barrier = self.joined(barrier)?.ok_or(Code::DENIED)?;
        self.slot.barriers.fetch_and(!(1 << barrier), SeqCst);
        release(self.segment, barrier);
        Ok(self.head_count(barrier))
    }

    /// Waits for all who take part.
    pub(crate) fn wait(&'static self, barrier: Option<Barrier>) -> Answer {
        let Some(barrier) = self.joined(barrier)? else { return Ok(Code::NO_UPDATE) };
        let shared = &self.segment.shared.barriers[barrier];
        let round = shared.round.load(SeqCst);
        let _wait = mpi::Call::node_barrier(shared.lends.load(Relaxed) != 0);
        self.slot.arrivals[barrier].store(round.wrapping_add(1), SeqCst);
        release(self.segment, barrier);
        while shared.round.load(SeqCst) == round {
            if system::sleep_on(&shared.round, round, PATIENCE) {
                let is_late = |slot: &usize| {
                    self.segment.slot(*slot).arrivals[barrier].load(SeqCst) != round.wrapping_add(1)
                };
                if members(self.segment, barrier)
                    .find(is_late)
                    .is_some_and(|it| self.segment.is_dead(it))
                {
                    self.segment.lock().reap();
                }
                release(self.segment, barrier);
            }
        }
        Ok(Code::SUCCESS)
    }
}
