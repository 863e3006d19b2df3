//! The monotonic clock, read through the time stamp counter in a third of the time.
//!
//! That is done only where the kernel itself trusts the counter. Each thread has its own line from
//! ticks to time, which it checks against the real clock at growing intervals.

use crate::system;
use ballast_common::units::Nanos;
use std::{cell::Cell, sync::OnceLock};

/// The counter's rate is first taken over this long.
const FIRST_SPAN: Nanos = Nanos(100_000);
/// A line is kept for at most so many ticks, which is under a second.
const MOST_TICKS: u64 = 1 << 30;

/// One thread's line. All zeroes is one that has to be drawn.
#[derive(Default)]
pub(super) struct Clock {
    tick: Cell<u64>,
    time: Cell<u64>,
    /// Nanoseconds for each tick, times 2^32.
    slope: Cell<u64>,
    /// For how many ticks it holds.
    ticks: Cell<u64>,
}

#[inline]
fn tick() -> u64 {
    cfg_select! {
        target_arch = "x86_64" => {
            #[expect(unsafe_code, reason = "the instruction has no safe form")]
            // SAFETY: every x86-64 has it.
            unsafe { std::arch::x86_64::_rdtsc() }
        }
        _ => { 0 }
    }
}

/// A tick and the time at it, from the closest of a few readings.
fn pair() -> (u64, u64) {
    let reading = |_| {
        let (before, time, after) = (tick(), system::now().0, tick());
        (after.wrapping_sub(before), before.midpoint(after), time)
    };
    (0..3).map(reading).min().map(|(_, tick, time)| (tick, time)).unwrap_or_default()
}

/// The pair that all lines go through, if the counter can be used.
fn origin() -> Option<(u64, u64)> {
    static ORIGIN: OnceLock<Option<(u64, u64)>> = OnceLock::new();
    *ORIGIN.get_or_init(|| {
        let source =
            std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
        let origin = source.is_ok_and(|it| it == b"tsc\n").then(pair)?;
        while system::now() < Nanos(origin.1) + FIRST_SPAN {}
        Some(origin)
    })
}

impl Clock {
    pub(super) const fn new() -> Self {
        Self { tick: Cell::new(0), time: Cell::new(0), slope: Cell::new(0), ticks: Cell::new(0) }
    }

    #[inline]
    pub(super) fn now(&self) -> Nanos {
        let passed = tick().wrapping_sub(self.tick.get());
        if passed < self.ticks.get() {
            Nanos(self.time.get() + ((passed * self.slope.get()) >> 32))
        } else {
            self.redraw()
        }
    }

    #[cold]
    fn redraw(&self) -> Nanos {
        let Some((first_tick, first_time)) = origin() else { return system::now() };
        let (tick, time) = pair();
        let span = tick.wrapping_sub(first_tick).max(1);
        let slope = (u128::from(time.saturating_sub(first_time)) << 32) / u128::from(span);
        // The old line may have run a little ahead, and time must not go back.
        let reached = self.time.get() + ((self.ticks.get() * self.slope.get()) >> 32);
        self.tick.set(tick);
        self.time.set(time.max(reached));
        self.slope.set(u64::try_from(slope).unwrap_or(0).min(u64::MAX / MOST_TICKS));
        self.ticks.set(span.min(MOST_TICKS));
        Nanos(self.time.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_never_goes_back_and_lies_between_two_readings_of_the_real_clock() {
        let (clock, margin) = (Clock::new(), Nanos(200_000));
        let mut last = Nanos::ZERO;
        for _ in 0..300_000 {
            let (before, now, after) = (system::now(), clock.now(), system::now());
            assert!(
                last <= now && before - margin <= now && now <= after + margin,
                "{before} {now} {after}"
            );
            last = now;
        }
    }
}
