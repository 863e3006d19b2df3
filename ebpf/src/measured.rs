//! Finding a measured thread's counters.

use crate::{
    maps::{self, BLANK_THREAD, FUNCTIONS, NO_REPLACE, THREADS},
    process::process,
    task::Task,
};
use ballast_common::{
    activity::Activity,
    thread::{Booking, Function, FunctionKey, State, Thread, ThreadKey},
    units::{KernelPid, Nanos},
    window::Process,
};

/// A live thread of a measured process.
pub struct Measured {
    pub key: ThreadKey,
    pub thread: &'static mut Thread,
    pub process: &'static mut Process,
}

impl Measured {
    /// Finds the counters of `task`, and makes them if it is new. No event of a new thread has
    /// been seen since it was born or adopted, so it has been in `state` all that time.
    #[inline(always)]
    pub fn find(task: Task, tgid: KernelPid, state: State) -> Option<Self> {
        let process = process(tgid)?;
        let key = task.key(tgid);
        if let Some(thread) = maps::value(THREADS.get_ptr_mut(key)) {
            return (thread.ended == Nanos::ZERO).then_some(Self { key, thread, process });
        }
        if task.is_exiting() {
            return None;
        }
        let inserted = THREADS.insert(key, BLANK_THREAD.get(0)?, NO_REPLACE).is_ok();
        let Some(thread) = maps::value(THREADS.get_ptr_mut(key)) else {
            maps::count_drop(|drops| &mut drops.threads);
            return None;
        };
        if inserted {
            thread.adopted = process.adopted;
            thread.since = key.born.max(process.adopted);
            (thread.pause.state, thread.pause.activity) = (state, Activity::UNKNOWN);
            thread.runtime = task.runtime();
            thread.tid = task.pid();
            thread.name = task.name();
        }
        Some(Self { key, thread, process })
    }

    /// The thread that this CPU is running.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let tgid = crate::task::current_tgid();
        Self::find(Task::current(), tgid, State::RUNNING)
    }

    /// This thread's counters for an MPI function.
    #[inline(always)]
    pub fn function(&self, activity: Activity) -> Option<&'static mut Function> {
        let key = FunctionKey { thread: self.key, activity, padding: [0; 3] };
        let function = maps::value(FUNCTIONS.get_ptr_mut(key)).or_else(|| {
            let _ = FUNCTIONS.insert(key, Function::default(), NO_REPLACE);
            maps::value(FUNCTIONS.get_ptr_mut(key))
        });
        let Some(function) = function else {
            maps::count_drop(|drops| &mut drops.functions);
            return None;
        };
        function.follow(&self.process.window);
        Some(function)
    }

    /// Gives a booking of the thread's clock to its function too. Where there are call probes,
    /// the functions' times are theirs to keep.
    #[inline(always)]
    pub fn attribute(&self, booking: &Booking) {
        if booking.activity.is_mpi()
            && self.process.exact == 0
            && let Some(function) = self.function(booking.activity)
        {
            function.book(booking);
        }
    }

    /// Adds the time up to `now` to the counters.
    #[inline(always)]
    pub fn settle(&mut self, now: Nanos) {
        if let Some(booking) = self.thread.settle(now, &self.process.window) {
            self.attribute(&booking);
        }
    }

    /// Brings the current thread's counters up to `now`.
    ///
    /// A kernel may skip a tracepoint's program. If the thread was not seen to take its CPU, the
    /// scheduler's own count tells when it did.
    #[inline(always)]
    pub fn settle_running(&mut self, now: Nanos) {
        let runtime = Task::current().runtime();
        if self.thread.pause.state != State::RUNNING {
            self.settle(now - (runtime - self.thread.runtime));
            self.thread.pause.state = State::RUNNING;
        }
        let before = self.thread.running.total;
        self.thread.settle(now, &self.process.window);
        self.thread.runtime = runtime;
        crate::lending::book(self, self.thread.running.total - before);
    }
}

