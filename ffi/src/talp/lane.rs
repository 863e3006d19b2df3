//! The calling thread's own state: its clock, and its lane of the sheet.

use super::{clock::Clock, paper};
use crate::{lock, system::PerProcess, warn};
use ballast_common::{
    sheet::{LANES, Lane, Sheet},
    units::Nanos,
};
use std::{
    cell::Cell,
    sync::{
        Mutex,
        atomic::Ordering::{Relaxed, Release},
    },
};

/// The lanes of threads that have ended.
static SPARE: PerProcess<Mutex<Vec<&'static Lane>>> = PerProcess::new();

/// One thread.
pub(crate) struct Thread {
    clock: Clock,
    lane: Cell<Option<&'static Lane>>,
    /// Whether it has found no lane.
    is_lost: Cell<bool>,
    /// Whether the program wants it left out.
    pub(crate) is_observer: Cell<bool>,
    /// While it is in MPI, where its stack was at the outermost call. Otherwise zero.
    pub(crate) outer: Cell<usize>,
}

struct Ending;

thread_local! {
    // With nothing to drop, this is reached without a check.
    static THREAD: Thread = const {
        Thread { clock: Clock::new(), lane: Cell::new(None), is_lost: Cell::new(false), is_observer: Cell::new(false), outer: Cell::new(0) }
    };
    static ENDING: Ending = const { Ending };
}

impl Drop for Ending {
    fn drop(&mut self) {
        // The first thread's end is the process's, whose handlers may still call MPI.
        let is_first = nix::unistd::gettid() == nix::unistd::getpid();
        with(|thread| {
            if let Some(lane) = thread.lane.get().filter(|_| !is_first) {
                lane.life.set(false, thread.now().0);
                thread.lane.set(None);
                thread.is_lost.set(true);
                lock(SPARE.get_or_default()).push(lane);
            }
        });
    }
}

#[inline]
pub(crate) fn with<T>(work: impl FnOnce(&Thread) -> T) -> T {
    THREAD.with(work)
}

/// For the child of a fork, whose parent keeps the lane.
pub(crate) fn forget() {
    with(|thread| {
        thread.lane.set(None);
        thread.outer.set(0);
    });
}

/// The lanes that are in use.
#[inline]
pub(super) fn all(sheet: &Sheet) -> &[Lane] {
    &sheet.lanes[..usize::try_from(sheet.head.lanes.load(Relaxed)).unwrap_or(0).min(LANES)]
}

impl Thread {
    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.clock.now()
    }

    /// Its lane, which it is given at its first call.
    #[inline]
    pub(crate) fn lane(&self) -> Option<&'static Lane> {
        self.lane.get().or_else(|| self.take_lane())
    }

    #[cold]
    fn take_lane(&self) -> Option<&'static Lane> {
        let sheet = paper::get().filter(|_| !self.is_lost.get())?.sheet;
        let (spare, used) = (&mut *lock(SPARE.get_or_default()), all(sheet).len());
        let reused = (used == LANES).then(|| spare.pop()).flatten();
        let lane = reused.or(sheet.lanes.get(used));
        if let Some(lane) = lane {
            // A lane that threads have shared stands for none of them.
            let tid =
                if reused.is_some() { 0 } else { nix::unistd::gettid().as_raw().cast_unsigned() };
            lane.tid.store(tid.into(), Relaxed);
            lane.life.set(true, self.now().0);
            let _ = ENDING.try_with(|_| ());
        }
        if reused.is_none() && sheet.head.lanes.fetch_add(1, Release) == LANES as u64 {
            warn(format_args!("only {LANES} threads at once are timed, and there are more"));
        }
        self.is_lost.set(lane.is_none());
        self.lane.set(lane);
        lane
    }
}
