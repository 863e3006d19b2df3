//! Threads that go on and off CPUs, and samples of those that are on one.
//!
//! Both hooks that walk a stack run with interrupts off, so one scratch area for each CPU is enough.

use crate::{
    lending,
    maps::SAMPLING,
    measured::Measured,
    process::{ask, may_be_measured, tell},
    stack,
    task::{self, Task},
};
use aya_ebpf::{
    helpers::generated::{bpf_get_prandom_u32, bpf_get_smp_processor_id},
    macros::{perf_event, raw_tracepoint},
    programs::{PerfEventContext, RawTracePointContext},
};
use ballast_common::{
    activity::Activity,
    event::{FileKey, Kind},
    thread::State,
    units::{Cpu, KernelPid, Nanos, Pid},
    unwind::Registers,
    window::Evidence,
};

/// A thread has about one pause classified in this time, when it makes more.
const PAUSE_BUDGET: Nanos = Nanos::millis(1);
/// A sample settles a clock that is older than this, in case the thread's state is wrong.
const STALE: Nanos = Nanos::millis(200);

#[raw_tracepoint(tracepoint = "sched_switch")]
fn switched(context: RawTracePointContext) -> i32 {
    if may_be_measured(task::current_tgid()) && leave_cpu(context.arg(0), context.arg(2)) != 0 {
        lending::ring(&context);
    }
    if may_be_measured(Task(context.arg(2)).tgid()) && take_cpu(context.arg(2)) != 0 {
        lending::ring(&context);
    }
    0
}

/// The outgoing thread is still current, so its stack can be read. Says whether to ring the bell.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn leave_cpu(preempted: u64, next: u64) -> u32 {
    let Some(mut measured) = Measured::current() else { return 0 };
    let now = task::now();
    measured.settle_running(now);
    visit(&mut measured, Task::current());
    let runnable = preempted & 1 != 0 || Task::current().wants_cpu();
    measured.thread.pause.state = if runnable { State::RUNNABLE } else { State::SLEEPING };
    if !measured.process.window.is_open() {
        return 0;
    }
    let registers = task::user_registers();
    let site = registers.ip ^ registers.sp.rotate_left(32);
    // SAFETY: the helper has no preconditions.
    let random = unsafe { bpf_get_prandom_u32() };
    let is_drawn = measured.thread.pause.begin(now, site, PAUSE_BUDGET, random);
    let may_wait = runnable && lending::desk_of(&measured).is_some();
    let mut activity = Activity::UNKNOWN;
    if is_drawn || may_wait {
        activity = classify(&mut measured, registers, now);
    }
    if is_drawn {
        measured.thread.pause.activity = activity;
    }
    if measured.process.exact != 0 {
        // The probes say what is MPI, and stacks what the rest is.
        let probed = probed_activity(&mut measured, registers, now);
        if probed.is_mpi() {
            measured.thread.pause.know(probed);
        } else if activity.is_mpi() || measured.thread.in_open_mp == 0 && !activity.is_runtime() {
            measured.thread.pause.activity = Activity::USEFUL;
        }
    }
    let (activity, next) =
        if may_wait { (activity, Task(next).pid()) } else { (Activity::USEFUL, Pid(0)) };
    lending::sight(&measured, activity, registers.ip, Some(next), now).into()
}

/// Says whether to ring the bell.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn take_cpu(next: u64) -> u32 {
    let task = Task(next);
    let Some(mut measured) = Measured::find(task, task.tgid(), State::RUNNABLE) else { return 0 };
    let now = task::now();
    // A thread that left the CPU inside Init has been there until now.
    let activity = measured.thread.pause.activity;
    measured.process.window.sight(activity, now, Evidence::STACK);
    if activity.is_mpi() {
        measured.thread.calls.still_inside(now);
    }
    measured.settle(now);
    measured.thread.pause.end(now, PAUSE_BUDGET);
    visit(&mut measured, task);
    let (tid, previous) = (measured.thread.tid, || {
        let previous = Task::current();
        // The idle task has no id.
        (previous.pid(), task::current_tgid() != KernelPid(0) && previous.wants_cpu())
    });
    lending::desk_of(&measured).is_some_and(|desk| desk.seat(tid, previous, now)).into()
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
fn woken(context: RawTracePointContext) -> i32 {
    let task = Task(context.arg(0));
    let tgid = task.tgid();
    // A thread can be woken before it has left its CPU: kernel/sched/core.c, ttwu_runnable.
    if may_be_measured(tgid)
        && let Some(mut measured) = Measured::find(task, tgid, State::SLEEPING)
        && measured.thread.pause.state == State::SLEEPING
    {
        measured.settle(task::now());
        measured.thread.pause.state = State::RUNNABLE;
    }
    0
}

#[perf_event]
fn sampled(context: PerfEventContext) -> u32 {
    let Some(mut measured) = Measured::current() else { return 0 };
    if !measured.process.window.is_open() {
        return 0;
    }
    let (now, registers) = (task::now(), task::user_registers());
    if now - measured.thread.since > STALE {
        measured.settle_running(now);
    }
    let period = visit(&mut measured, Task::current());
    measured.thread.name = Task::current().name();
    let activity = classify(&mut measured, registers, now);
    let booking = measured.thread.sample(activity, period, &measured.process.window);
    measured.attribute(&booking);
    if measured.process.exact != 0 {
        probed_activity(&mut measured, registers, now);
    }
    if lending::sight(&measured, activity, registers.ip, None, now) {
        lending::ring(&context);
    }
    0
}

/// Notes that the thread runs on this CPU, and gives the CPU's sampling period.
#[inline(always)]
fn visit(measured: &mut Measured, task: Task) -> Nanos {
    // SAFETY: the helper has no preconditions.
    let cpu = Cpu(unsafe { bpf_get_smp_processor_id() });
    let period = SAMPLING.get(cpu.0).map_or(Nanos::ZERO, |sampling| sampling.period);
    if measured.thread.cpu != cpu {
        lending::withdraw(measured.thread.cpu, measured.thread.tid);
    }
    if measured.thread.visit(cpu) && period == Nanos::ZERO {
        tell(Kind::NEW_CPU, task, u64::from(cpu.0), FileKey::default());
    }
    period
}

/// Walks the current thread's stack, and notes what that shows of the thread and the window.
#[inline(always)]
fn classify(measured: &mut Measured, registers: Registers, now: Nanos) -> Activity {
    let Some(walk) = stack::walk(measured.key.tgid, registers) else { return Activity::UNKNOWN };
    let activity = walk.verdict();
    let thread = &mut *measured.thread;
    thread.saw_application |= walk.saw_application;
    thread.saw_whole_stack |= walk.complete;
    if walk.complete | walk.in_open_mp != 0 {
        thread.in_open_mp = walk.in_open_mp;
    }
    if activity.is_mpi() {
        thread.saw_mpi = 1;
        if thread.calls.activity == Activity::USEFUL {
            thread.calls.unprobed_until = now;
        }
    }
    if activity.is_entry() {
        thread.saw_entry = 1;
    }
    measured.process.window.sight(activity, now, Evidence::STACK);
    if walk.pending != 0 {
        ask(measured.process, Kind::NO_TABLE, walk.at.ip, now);
    }
    activity
}

/// What the call probes say that the current thread is doing.
#[inline(always)]
fn probed_activity(measured: &mut Measured, registers: Registers, now: Nanos) -> Activity {
    let calls = &mut measured.thread.calls;
    calls.observe(now, registers.sp, crate::probes::word_in_slot(calls))
}
