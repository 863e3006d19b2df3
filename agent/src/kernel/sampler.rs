//! One cpu-clock event for each CPU that measured threads use.
//!
//! A timer's period is fixed, so a job whose steps keep time with it would always be caught at the
//! same point. Each CPU's period is therefore drawn anew, on its own, every few dozen samples.

use super::{
    maps::Maps,
    sys::{self, Trigger},
};
use anyhow::{Context, Result};
use ballast_common::{
    settings::Sampling,
    units::{Cpu, Nanos},
};
use itertools::Itertools;
use nix::{sched, unistd::Pid};
use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// A period is kept for about this many samples.
const SAMPLES_PER_DRAW: u64 = 48;
/// How far a drawn rate may be from the mean, as a share of it.
const JITTER: f64 = 0.25;

struct Timer {
    event: OwnedFd,
    mean_period: Nanos,
    /// The mean from the next draw on.
    planned: Nanos,
    redraw_at: Nanos,
}

/// The running samplers.
pub struct Samplers {
    program: OwnedFd,
    maps: Arc<Maps>,
    timers: BTreeMap<Cpu, Timer>,
}

fn draw(mean_period: Nanos) -> Nanos {
    mean_period.scaled(1.0 / (1.0 + JITTER * (2.0 * fastrand::f64() - 1.0)))
}

impl Samplers {
    pub(super) fn new(program: OwnedFd, maps: Arc<Maps>) -> Self {
        Self { program, maps, timers: BTreeMap::new() }
    }

    /// Samples exactly these CPUs, at these mean periods. Every CPU is tried, whichever fail.
    pub fn set(&mut self, plan: &BTreeMap<Cpu, Nanos>) -> Result<()> {
        for (cpu, _) in self.timers.extract_if(.., |cpu, _| !plan.contains_key(cpu)) {
            self.maps.sampling.insert(&cpu, &Sampling::default())?;
        }
        let results: Vec<_> = plan.iter().map(|(&cpu, &period)| self.start(cpu, period)).collect();
        results.into_iter().collect()
    }

    fn start(&mut self, cpu: Cpu, mean_period: Nanos) -> Result<()> {
        // Any change interrupts the CPU and waits for it, so a small one goes with the next draw.
        let is_near = |it: &&mut Timer| {
            it.mean_period.max(mean_period) < it.mean_period.min(mean_period).scaled(2.0)
        };
        if let Some(timer) = self.timers.get_mut(&cpu).filter(is_near) {
            timer.planned = mean_period;
            return Ok(());
        }
        tracing::debug!("CPU {cpu} is sampled every {} µs", mean_period.0 / 1000);
        self.maps.sampling.insert(&cpu, &Sampling { period: mean_period })?;
        let event = sys::perf_event(Trigger::Clock(cpu, draw(mean_period)), self.program.as_fd())
            .with_context(|| format!("cannot sample CPU {cpu}"))?;
        let redraw_at = super::now() + Nanos(mean_period.0 * SAMPLES_PER_DRAW);
        self.timers.insert(cpu, Timer { event, mean_period, planned: mean_period, redraw_at });
        Ok(())
    }

    /// Measures what a sample costs here. Nearly all of that is the interrupt, which takes
    /// twice as long in some virtual machines as in others.
    pub fn cost(&self) -> Result<Nanos> {
        const PERIOD: Nanos = Nanos(150_000);
        const SAMPLES: usize = 16;
        /// Walking a stack, which these samples do not.
        const WALK: Nanos = Nanos(1_500);
        let spin = || {
            let (cpu, mut only) = (sched::sched_getcpu()?, sched::CpuSet::new());
            only.set(cpu)?;
            sched::sched_setaffinity(Pid::from_raw(0), &only)?;
            let _event = sys::perf_event(
                Trigger::Clock(Cpu(u32::try_from(cpu)?), PERIOD),
                self.program.as_fd(),
            )?;
            let longest_pause = |_| {
                let start = Instant::now();
                let times = std::iter::repeat_with(Instant::now)
                    .take_while_inclusive(|now| *now - start < PERIOD.into());
                let gaps = times.tuple_windows().map(|(before, after)| after - before);
                let (count, longest) = gaps.fold((0, Duration::ZERO), |(count, longest), gap| {
                    (count + 1, longest.max(gap))
                });
                // If no gap stands out, the machine could not keep up with the interrupts.
                if longest * count < Duration::from(PERIOD) * 8 { PERIOD.into() } else { longest }
            };
            Ok(WALK
                + (0..SAMPLES)
                    .map(longest_pause)
                    .sorted()
                    .nth(SAMPLES / 2)
                    .unwrap_or_default()
                    .into())
        };
        std::thread::scope(|scope| crate::join(scope.spawn(spin)))
    }

    /// Draws the periods that are due, and says when the next are.
    pub fn jitter(&mut self, now: Nanos) -> Option<Nanos> {
        for (cpu, timer) in &mut self.timers {
            // Those that are nearly due come along, to save the agent a wake-up.
            if timer.redraw_at - now < Nanos(timer.mean_period.0 * SAMPLES_PER_DRAW / 2) {
                let period = timer.planned;
                if period != timer.mean_period
                    && self.maps.sampling.insert(cpu, &Sampling { period }).is_ok()
                {
                    timer.mean_period = period;
                }
                timer.redraw_at = now + Nanos(timer.mean_period.0 * SAMPLES_PER_DRAW);
                if let Err(error) = sys::set_period(timer.event.as_fd(), draw(timer.mean_period)) {
                    tracing::debug!("cannot change the sampling period of CPU {cpu}: {error}");
                }
            }
        }
        self.timers.values().map(|timer| timer.redraw_at).min()
    }
}
