//! A time in which guests are at home, and ushers watch whether the ranks wait.

use super::gate::WANTED;
use crate::kernel;
use ballast_common::units::Nanos;
use std::sync::{
    atomic::{AtomicBool, Ordering::Relaxed},
    mpsc::SyncSender,
};

/// Ranks of any job wait this long for one another now and then.
const TOLERANCE: Nanos = Nanos::millis(3);

/// One trial.
pub struct Trial {
    began: Nanos,
    is_over: AtomicBool,
    has_failed: AtomicBool,
    alarm: SyncSender<bool>,
}

impl Trial {
    /// Begins one, which sounds `alarm` if it fails.
    pub fn new(alarm: SyncSender<bool>) -> Self {
        Self { began: kernel::now(), is_over: false.into(), has_failed: false.into(), alarm }
    }

    /// Hears how long one CPU's owner has waited since it began, and says whether it goes on.
    pub fn hear(&self, waited: Nanos, now: Nanos) -> bool {
        if waited > TOLERANCE + (now - self.began).scaled(WANTED)
            && !self.has_failed.swap(true, Relaxed)
        {
            let _ = self.alarm.try_send(true);
        }
        !self.is_over.load(Relaxed)
    }

    /// Whether a rank has waited enough for the guests to be wanted.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Tells the ushers that it is over.
    pub fn end(&self) {
        self.is_over.store(true, Relaxed);
    }
}
