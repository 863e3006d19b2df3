//! Turns one thread's kernel counters into times, with their error.
//!
//! In each state, the time that is not known is split as the draws are. With no draws it is unknown.

use super::timed::Timed;
use crate::{
    discover::names::Functions,
    kernel::probe_cost::ProbeCost,
    record::{self, FunctionTime, Role, Z},
};
use ballast_common::{
    activity::{Activity, Split},
    thread::{Function, Parallel, Tally, Thread},
    units::Nanos,
    window::{Process, Window},
};
use std::{collections::BTreeMap, ffi::CStr};

/// The threads of a process that is killed end within this time of one another.
const LAST_MOMENT: Nanos = Nanos::millis(50);

/// One thread's entries in the kernel's maps.
pub(super) struct Counters {
    pub(super) thread: Thread,
    pub(super) functions: BTreeMap<Activity, Function>,
}

struct Estimate {
    times: Split,
    parallel: Parallel,
    /// Of the time in MPI, in runtimes, and in parallel regions.
    errors: [Nanos; 3],
    /// The time that one unit of drawn weight stands for.
    scale: f64,
}

fn estimate(tally: &Tally) -> Estimate {
    let (rest, weight) = (tally.total - tally.known.total(), tally.drawn.total());
    let scale = rest.share_of(weight);
    let drawn = tally.drawn.scaled(scale);
    let drawn = Split { unknown_ns: rest - drawn.classified(), ..drawn };
    // Agresti and Coull's interval, on Kish's effective number of draws. When the draws are few or
    // all alike it is lopsided, and the error reaches its far end.
    let draws =
        (weight.0 as f64 / Tally::SQUARE_UNIT as f64).powi(2) / tally.drawn_squares.max(1) as f64;
    let error = |part: Nanos| {
        let share = part.share_of(weight);
        let centre = (share * draws + Z * Z / 2.0) / (draws + Z * Z);
        let reach = (centre - share).abs() + Z * (centre * (1.0 - centre) / (draws + Z * Z)).sqrt();
        drawn.classified().scaled(reach.min(1.0))
    };
    let in_runtimes = tally.drawn.open_mp_ns + tally.drawn.offload_ns;
    Estimate {
        times: tally.known + drawn,
        parallel: tally.known_parallel.plus(tally.drawn_parallel, scale),
        errors: [tally.drawn.mpi_ns, in_runtimes, tally.drawn_parallel.inside].map(error),
        scale,
    }
}

impl Counters {
    fn function(&mut self, activity: Activity) -> &mut Function {
        self.functions.entry(activity).or_default()
    }

    /// Brings the counters up to `now`, as the thread's next event would.
    fn settle(&mut self, now: Nanos, window: &Window, exact: bool) {
        self.functions.retain(|_, function| function.window_start == window.start);
        let now = if self.thread.ended == Nanos::ZERO { now } else { self.thread.ended };
        let booking = self.thread.settle(now, window);
        if let Some(booking) = booking.filter(|booking| booking.activity.is_mpi() && !exact) {
            self.function(booking.activity).book(&booking);
        }
        let calls = &mut self.thread.calls;
        calls.follow(window);
        if calls.is_open() && calls.activity != Activity::INIT {
            let (activity, time) = (calls.activity, calls.cut(now, window));
            self.function(activity).known += time;
        }
    }

    fn role(&self) -> Role {
        let thread = &self.thread;
        if thread.saw_entry != 0 {
            Role::Caller
        } else if thread.saw_mpi != 0 || thread.saw_application == 0 && thread.saw_whole_stack != 0
        {
            Role::Progress
        } else if thread.saw_application != 0 {
            Role::Worker
        } else {
            Role::Unknown
        }
    }

    /// What the thread's probes have cost it.
    pub(super) fn probe_time(&self, cost: ProbeCost) -> Nanos {
        Nanos(cost.entry.0 * self.thread.calls.entries + cost.exit.0 * self.thread.calls.exits)
    }

    /// The thread's times up to `now`.
    pub(super) fn times(
        &mut self,
        now: Nanos,
        process: &Process,
        cost: ProbeCost,
        names: &Functions,
    ) -> Timed {
        let exact = process.exact != 0;
        self.settle(now, &process.window, exact);
        let thread = &self.thread;
        let states = [&thread.running, &thread.runnable, &thread.sleeping].map(estimate);
        let mut functions = BTreeMap::<_, FunctionTime>::new();
        for (&activity, function) in &self.functions {
            let drawn =
                function.drawn.iter().zip(&states).map(|(weight, it)| weight.scaled(it.scale));
            // A call's two time stamps enclose all of its probes' cost but one step's worth. That
            // is not the application's work either.
            let time_ns = function.known + drawn.sum() + Nanos(cost.exit.0 * function.calls);
            let calls = (exact && activity.is_named()).then_some(function.calls);
            functions.entry(names.name(activity)).or_default().add(FunctionTime { time_ns, calls });
        }
        let [mpi_error_ns, runtime_error, serial_error] =
            [0, 1, 2].map(|it| record::combined_error(states.iter().map(|state| state.errors[it])));
        let parallel =
            states.iter().fold(Parallel::default(), |sum, it| sum.plus(it.parallel, 1.0));
        let [mut on_cpu, mut runnable, mut sleeping] = states.map(|state| state.times);
        if exact {
            let in_calls: Nanos = functions.values().map(|function| function.time_ns).sum();
            let total = thread.running.total;
            let mpi_ns = (in_calls - runnable.mpi_ns - sleeping.mpi_ns).min(total);
            let unprobed = process.window.overlap(Nanos::ZERO, thread.calls.unprobed_until);
            let unknown_ns = (thread.calls.unknown + unprobed).min(total - mpi_ns);
            on_cpu = on_cpu.corrected(mpi_ns, unknown_ns);
        }
        let role = self.role();
        if role == Role::Progress {
            functions.clear();
            for state in [&mut on_cpu, &mut runnable, &mut sleeping] {
                *state = Split { mpi_ns: state.total(), ..Split::default() };
            }
        }
        let end = if process.window.is_open() { now } else { process.window.end };
        let left_early = thread.ended != Nanos::ZERO && thread.ended + LAST_MOMENT < end;
        let thread = record::Thread {
            tid: Some(thread.tid),
            count: 1,
            borrowed_ns: thread.borrowed,
            name: CStr::from_bytes_until_nul(&thread.name)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            role,
            is_in_team: false,
            cpus: thread.visited().collect(),
            last_cpu: (thread.ended == Nanos::ZERO && thread.visited().any(|it| it == thread.cpu))
                .then_some(thread.cpu),
            on_cpu,
            runnable,
            sleeping,
            mpi_error_ns: if exact || role == Role::Progress { Nanos::ZERO } else { mpi_error_ns },
        };
        Timed { thread, functions, parallel, runtime_error, serial_error, left_early }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::Zeroable;

    const SECOND: Nanos = Nanos::millis(1000);

    fn sampled(activities: impl IntoIterator<Item = Activity>) -> Timed {
        let mut counters = Counters { thread: Thread::zeroed(), functions: BTreeMap::new() };
        counters.thread.saw_entry = 1;
        for activity in activities {
            let booking = counters.thread.sample(activity, Nanos::millis(2), &Window::default());
            if activity.is_mpi() {
                counters.function(activity).book(&booking);
            }
        }
        counters.times(SECOND, &Process::default(), ProbeCost::default(), &Functions::default())
    }

    #[test]
    fn samples_split_the_exact_time_and_unknown_stays_unknown() {
        let Timed { thread, functions, .. } =
            sampled([Activity::USEFUL, Activity::INTERNAL, Activity::INTERNAL, Activity::UNKNOWN]);
        let [quarter, half] = [250, 500].map(Nanos::millis);
        assert_eq!(
            thread.on_cpu,
            Split { useful_ns: quarter, mpi_ns: half, unknown_ns: quarter, ..Split::default() }
        );
        assert_eq!(functions[Functions::OTHER], FunctionTime { time_ns: half, calls: None });
        assert_eq!(sampled([]).thread.on_cpu, Split { unknown_ns: SECOND, ..Split::default() });
    }

    #[test]
    fn the_error_covers_the_truth_about_99_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        for (samples, share) in [(10, 0.5), (100, 0.02), (400, 0.3)] {
            let misses = (0..1000).filter(|_| {
                let draw =
                    |_| if random.f64() < share { Activity::INTERNAL } else { Activity::USEFUL };
                let thread = sampled((0..samples).map(draw)).thread;
                thread.on_cpu.mpi_ns.0.abs_diff(SECOND.scaled(share).0) > thread.mpi_error_ns.0
            });
            let misses = misses.count();
            assert!(misses <= 25, "{misses} misses with {samples} samples");
        }
        let error =
            sampled([Activity::USEFUL, Activity::INTERNAL].repeat(5000)).thread.mpi_error_ns;
        assert!((Nanos::millis(12)..Nanos::millis(14)).contains(&error), "{error}");
    }
}
