//! A thread's clock: running, runnable and sleeping time, and what the time went to.
//!
//! The three totals are exact. Their split into useful and MPI time is partly *known* (a wait
//! whose stack was read) and partly *drawn*: a random sample, each draw weighted by the time that
//! it stands for. Only the thread's own CPU writes here, or a waker while the thread is off it.

use crate::{
    activity::{Activity, Split},
    call::Calls,
    units::{Cpu, KernelPid, Nanos, Pid},
    window::Window,
};
use bytemuck::{Pod, Zeroable};

/// CPU numbers must be below this.
pub const MAX_CPUS: u32 = 2048;

/// A bit for each CPU.
pub type CpuBits = [u64; MAX_CPUS as usize / 64];

/// The CPUs whose bits are set, in order.
pub fn cpus_in(bits: CpuBits) -> impl Iterator<Item = Cpu> + Clone {
    (0..).step_by(64).zip(bits).flat_map(|(base, word)| {
        let set = |rest: u64| (rest != 0).then_some(rest);
        let rests = core::iter::successors(set(word), move |rest| set(rest & (rest - 1)));
        rests.map(move |rest| Cpu(base + rest.trailing_zeros()))
    })
}

/// A pause of this length is too rare to be a fair draw, or to be judged by the draws.
const LONG_PAUSE: Nanos = Nanos::millis(20);

/// Names a thread for good: ids are reused, and start times are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadKey {
    /// When the thread was created.
    pub born: Nanos,
    /// Its id.
    pub tid: KernelPid,
    /// Its process.
    pub tgid: KernelPid,
}

/// What the scheduler has done with a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct State(u16);

impl State {
    /// On a CPU.
    pub const RUNNING: Self = Self(0);
    /// Waiting for a CPU.
    pub const RUNNABLE: Self = Self(1);
    /// Blocked.
    pub const SLEEPING: Self = Self(2);
}

/// Parts of a [`Split`] that tell why an OpenMP team was idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Parallel {
    /// The time with an OpenMP runtime anywhere on the stack.
    pub inside: Nanos,
    /// Of that, the time in MPI.
    pub mpi: Nanos,
    /// Of that, the time on a CPU in the runtime's own work.
    pub scheduling: Nanos,
}

impl Parallel {
    #[inline(always)]
    fn book(&mut self, booking: &Booking) {
        self.inside += booking.weight;
        if booking.activity.is_mpi() {
            self.mpi += booking.weight;
        } else if booking.activity == Activity::OMP_WORKING && booking.state == State::RUNNING {
            self.scheduling += booking.weight;
        }
    }

    /// This, and `factor` times `other`.
    #[must_use]
    pub fn plus(self, other: Self, factor: f64) -> Self {
        Self {
            inside: self.inside + other.inside.scaled(factor),
            mpi: self.mpi + other.mpi.scaled(factor),
            scheduling: self.scheduling + other.scheduling.scaled(factor),
        }
    }
}

/// The time that a thread spent in one [`State`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// All of it.
    pub total: Nanos,
    /// The part that was classified with certainty.
    pub known: Split,
    /// The weights of the draws from the rest.
    pub drawn: Split,
    /// The sum of the squared weights, each counted in [`Tally::SQUARE_UNIT`]s.
    pub drawn_squares: u64,
    /// Details of `known`.
    pub known_parallel: Parallel,
    /// Details of `drawn`.
    pub drawn_parallel: Parallel,
}

impl Tally {
    /// The unit, in nanoseconds, that keeps squares of weights within 64 bits.
    pub const SQUARE_UNIT: u64 = 1024;

    #[inline(always)]
    fn book(&mut self, booking: &Booking, in_open_mp: u8) {
        if in_open_mp != 0 && booking.activity != Activity::UNKNOWN {
            if booking.certain { &mut self.known_parallel } else { &mut self.drawn_parallel }
                .book(booking);
        }
        if booking.certain {
            self.known.book(booking.activity, booking.weight);
        } else {
            self.drawn.book(booking.activity, booking.weight);
            let units = (booking.weight.0 / Self::SQUARE_UNIT).min(u64::from(u32::MAX));
            self.drawn_squares = self.drawn_squares.saturating_add(units * units);
        }
    }
}

/// Time that was just put down to an activity. If that is MPI, its [`Function`] gets it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Booking {
    /// What the time went to.
    pub activity: Activity,
    /// The thread's state meanwhile.
    pub state: State,
    /// The time, or the weight of the draw.
    pub weight: Nanos,
    /// Whether this is known time and not a draw.
    pub certain: bool,
}

/// The spell off the CPU that a thread is in, and the memory that decides which spells to classify.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pause {
    began: Nanos,
    /// How far the recent time between pauses falls short of `8 * budget`; zero for a new thread.
    haste: u64,
    site: u64,
    /// The site of the last long pause.
    long_site: u64,
    /// For how many pauses this one stands; zero if it was not classified.
    stride: u32,
    /// What the thread was doing when it left the CPU.
    pub activity: Activity,
    /// The thread's state now.
    pub state: State,
}

/// One thread's counters.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Thread {
    /// The `adopted` time of its process.
    pub adopted: Nanos,
    /// The start of the window that the counters belong to. They are dropped when it moves.
    pub window_start: Nanos,
    /// Time up to here is in the counters.
    pub since: Nanos,
    /// When it ended, or zero.
    pub ended: Nanos,
    /// The scheduler's count of its running time, when it last left a CPU.
    pub runtime: Nanos,
    /// The time that it has run on CPUs that other processes lent.
    pub borrowed: Nanos,
    /// Its state, and why.
    pub pause: Pause,
    /// Time on a CPU.
    pub running: Tally,
    /// Time waiting for a CPU.
    pub runnable: Tally,
    /// Time blocked.
    pub sleeping: Tally,
    /// What the call probes saw.
    pub calls: Calls,
    /// Its id.
    pub tid: Pid,
    /// The CPU that it was last on.
    pub cpu: Cpu,
    padding: [u8; 3],
    /// Not zero if its stack, when it was last read, held an OpenMP runtime.
    pub in_open_mp: u8,
    /// Not zero once it was seen in an MPI entry point.
    pub saw_entry: u8,
    /// Not zero once it was seen in MPI's own code.
    pub saw_mpi: u8,
    /// Not zero once it was seen in the application's code.
    pub saw_application: u8,
    /// Not zero once a walk of its stack reached the end.
    pub saw_whole_stack: u8,
    /// Its name, padded with zeroes.
    pub name: [u8; 16],
    /// A bit for each CPU that it ran on.
    pub cpus: CpuBits,
}

impl Thread {
    /// Drops the counters if they belong to an earlier window.
    #[inline(always)]
    fn follow(&mut self, window: &Window) {
        if self.window_start != window.start {
            self.window_start = window.start;
            (self.running, self.runnable, self.sleeping, self.borrowed) = Default::default();
            // hwloc visits every CPU during Init.
            self.cpus = Zeroable::zeroed();
        }
    }

    /// Adds the time up to `now` to the counters.
    #[inline(always)]
    pub fn settle(&mut self, now: Nanos, window: &Window) -> Option<Booking> {
        self.follow(window);
        let time = window.overlap(self.since, now);
        self.since = self.since.max(now);
        let Pause { activity, state, stride, began, .. } = self.pause;
        // A long pause stands for itself alone. If it was not classified, its activity is unknown.
        let stride = if now - began >= LONG_PAUSE { 1 } else { stride };
        let tally = match state {
            State::RUNNING => &mut self.running,
            State::RUNNABLE => &mut self.runnable,
            _ => &mut self.sleeping,
        };
        tally.total += time;
        if state == State::RUNNING || stride == 0 || time == Nanos::ZERO {
            return None;
        }
        let weight = Nanos(time.0.wrapping_mul(u64::from(stride)));
        let booking = Booking { activity, state, weight, certain: stride == 1 };
        tally.book(&booking, self.in_open_mp);
        Some(booking)
    }

    /// Counts a sample that stands for `period` of running time.
    #[inline(always)]
    pub fn sample(&mut self, activity: Activity, period: Nanos, window: &Window) -> Booking {
        self.follow(window);
        let booking = Booking { activity, state: State::RUNNING, weight: period, certain: false };
        self.running.book(&booking, self.in_open_mp);
        booking
    }

    /// Marks `cpu` as one that the thread ran on, and says whether that is news.
    #[inline(always)]
    pub fn visit(&mut self, cpu: Cpu) -> bool {
        self.cpu = cpu;
        let word = &mut self.cpus[(cpu.0 % MAX_CPUS) as usize / 64];
        let before = *word;
        *word |= 1 << (cpu.0 % 64);
        *word != before
    }

    /// The CPUs that the thread ran on.
    pub fn visited(&self) -> impl Iterator<Item = Cpu> {
        cpus_in(self.cpus)
    }
}

impl Pause {
    /// Starts a pause at `site` (any hash of the user registers), and says whether to classify it.
    ///
    /// While pauses come more than `budget` apart, all are classified. Faster ones are drawn at
    /// random, so that about one in each `budget` is. The site of the last long pause is always
    /// classified: a rare long sleep among many short ones would make a poor subject for chance.
    #[inline(always)]
    pub fn begin(&mut self, now: Nanos, site: u64, budget: Nanos, random: u32) -> bool {
        let relaxed = budget.0 * 8;
        let gap = (now - self.began).0.min(relaxed);
        self.haste = self.haste - self.haste / 16 + (relaxed - gap) / 16;
        let mean_gap = relaxed.saturating_sub(self.haste).max(256);
        let mut stride = u32::try_from(budget.0 / mean_gap).unwrap_or(u32::MAX).max(1);
        if site == self.long_site {
            (stride, self.long_site) = (1, 0);
        }
        self.stride = if random.is_multiple_of(stride) { stride } else { 0 };
        (self.began, self.site, self.activity) = (now, site, Activity::UNKNOWN);
        self.stride != 0
    }

    /// Sets what the whole of this pause goes to, whatever [`Pause::begin`] decided.
    #[inline(always)]
    pub fn know(&mut self, activity: Activity) {
        (self.stride, self.activity) = (1, activity);
    }

    /// Ends the pause: the thread is on a CPU again.
    #[inline(always)]
    pub fn end(&mut self, now: Nanos, budget: Nanos) {
        if now - self.began >= budget {
            self.long_site = self.site;
        }
        self.state = State::RUNNING;
    }
}

/// Names one thread's time in one MPI function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct FunctionKey {
    /// The thread.
    pub thread: ThreadKey,
    /// The function.
    pub activity: Activity,
    /// Zeroes.
    pub padding: [u16; 3],
}

/// One thread's time in one MPI function: the MPI part of its [`Tally`]s, broken down.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Function {
    /// As in [`Thread`].
    pub window_start: Nanos,
    /// Time that is certain.
    pub known: Nanos,
    /// The weights of the draws while running, runnable and sleeping.
    pub drawn: [Nanos; 3],
    /// Calls, where probes count them.
    pub calls: u64,
}

impl Function {
    /// Drops the counters if they belong to an earlier window.
    #[inline(always)]
    pub fn follow(&mut self, window: &Window) {
        if self.window_start != window.start {
            *self = Self { window_start: window.start, ..Self::default() };
        }
    }

    /// Adds what the thread's clock just booked.
    #[inline(always)]
    pub fn book(&mut self, booking: &Booking) {
        match booking.state {
            _ if booking.certain => self.known += booking.weight,
            State::RUNNING => self.drawn[0] += booking.weight,
            State::RUNNABLE => self.drawn[1] += booking.weight,
            _ => self.drawn[2] += booking.weight,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Nanos = Nanos::millis(1);
    const SEND: Activity = Activity(Activity::FIRST_NAMED);

    /// Runs for a microsecond, then sleeps. Says whether the sleep was classified.
    fn nap(thread: &mut Thread, activity: Activity, length: u64, random: u32) -> bool {
        let window = Window::default();
        let now = thread.since + Nanos(1000);
        thread.settle(now, &window);
        let classified = thread.pause.begin(now, u64::from(activity.0) + 1, BUDGET, random);
        thread.pause.state = State::SLEEPING;
        if classified {
            thread.pause.activity = activity;
        }
        thread.settle(now + Nanos(length), &window);
        thread.pause.end(thread.since, BUDGET);
        classified
    }

    fn random_numbers() -> impl Iterator<Item = u32> {
        let next = |x: &u64| Some(x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        core::iter::successors(Some(1), next).map(|x| (x >> 33) as u32)
    }

    #[test]
    fn slow_pauses_are_all_known() {
        let mut thread = Thread::zeroed();
        for random in random_numbers().take(100) {
            assert!(nap(&mut thread, SEND, 2_000_000, random));
        }
        assert_eq!(thread.sleeping.known.mpi_ns, Nanos::millis(200));
        assert_eq!(thread.running.total, Nanos(100_000));
    }

    #[test]
    fn fast_pauses_are_drawn_within_the_budget_and_without_bias() {
        let mut thread = Thread::zeroed();
        let mut classified = 0;
        for (turn, random) in random_numbers().take(1_000_000).enumerate() {
            let (activity, length) = [(SEND, 15_000), (Activity::USEFUL, 5_000)][turn % 2];
            classified += u64::from(nap(&mut thread, activity, length, random));
        }
        assert!(classified < thread.since.0 / BUDGET.0 * 11 / 10, "{classified}");
        let drawn = thread.sleeping.drawn;
        assert!((drawn.mpi_ns.share_of(drawn.total()) - 0.75).abs() < 0.02, "{drawn:?}");
    }

    #[test]
    fn a_long_sleep_after_each_burst_is_unknown_once_and_then_known() {
        let mut thread = Thread::zeroed();
        let mut random = random_numbers();
        for _ in 0..10 {
            for random in random.by_ref().take(1000) {
                nap(&mut thread, Activity::USEFUL, 2_000, random);
            }
            nap(&mut thread, SEND, 100_000_000, 1);
        }
        assert_eq!(thread.sleeping.known.mpi_ns, Nanos::millis(900));
        assert_eq!(thread.sleeping.known.unknown_ns, Nanos::millis(100));
    }

    #[test]
    fn counters_start_again_when_the_window_moves_and_stop_when_it_closes() {
        let mut thread = Thread::zeroed();
        thread.settle(Nanos(100), &Window::default());
        let window = Window { start: Nanos(150), end: Nanos(180), ..Window::default() };
        thread.settle(Nanos(200), &window);
        thread.settle(Nanos(300), &window);
        assert_eq!(thread.running.total, Nanos(30));
    }

    #[test]
    fn cpus_are_remembered() {
        let mut thread = Thread::zeroed();
        assert!(thread.visit(Cpu(1027)) && thread.visit(Cpu(3)) && !thread.visit(Cpu(1027)));
        assert_eq!(thread.visited().collect::<Vec<_>>(), [Cpu(3), Cpu(1027)]);
    }
}
