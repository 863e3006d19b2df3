//! The time for `dtg_task_adapt`. Reading it costs a third of a broadcast, so calls that come very
//! fast share a reading.

use std::time::{Duration, Instant};

/// When readings are closer than this, so many more calls share the next.
const FAST: Duration = Duration::from_micros(20);
const SHARERS: u8 = 15;

pub(super) struct Clock {
    last: Instant,
    sharers: u8,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { last: Instant::now(), sharers: 0 }
    }

    #[inline]
    pub(super) fn read(&mut self) -> Instant {
        if let Some(left) = self.sharers.checked_sub(1) {
            self.sharers = left;
        } else {
            let before = std::mem::replace(&mut self.last, Instant::now());
            self.sharers = if self.last - before < FAST { SHARERS } else { 0 };
        }
        self.last
    }
}
