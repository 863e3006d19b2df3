//! Processes that fork, exec and exit.

use crate::{
    maps::setting,
    measured::Measured,
    process::{ask, process, send, tell},
    task::{self, Task},
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::info;
use ballast_common::{
    event::{Event, FileKey, Kind},
    units::Nanos,
    window::{Evidence, Process},
};

/// The agent is told each time that so many threads of a process have ended.
const CROWD: u32 = 256;

/// A copy of a process that has started MPI cannot be a rank. A copy made before that can.
#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn forked(context: RawTracePointContext) -> i32 {
    let (parent, child) = (task::current_tgid(), Task(context.arg(1)));
    let Some(process) = process(parent) else { return 0 };
    if child.tgid() == parent {
        if crate::lending::desk().is_some() {
            ask(process, Kind::BORN, 0, task::now());
        }
    } else if process.window.init == Evidence::NONE {
        tell(Kind::UNSEEN, child, 0, FileKey::default());
    }
    0
}

/// The agent asks about a process that is older than itself by waiting for it. `do_wait` traces
/// the `struct pid` before it finds that this is no child, and that holds the id which the maps use.
#[raw_tracepoint(tracepoint = "sched_process_wait")]
fn asked_about(context: RawTracePointContext) -> i32 {
    let subject = context.arg(0);
    if subject != 0 && Task::current().leader().pid() == setting!(agent) {
        let (tgid, pid) =
            (task::kernel(subject, setting!(offsets.pid_numbers)), task::number(subject));
        send(&Event { kind: Kind::UNSEEN, tgid, pid, tid: pid, ..Event::default() });
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn executed(context: RawTracePointContext) -> i32 {
    let tgid = task::current_tgid();
    if let Some(process) = process(tgid) {
        if process.window.is_open() && process.window.init != Evidence::NONE {
            info!(&context, "process {} called exec between MPI_Init and MPI_Finalize", tgid.0);
        }
        end(process, task::now());
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn exited(_: RawTracePointContext) -> i32 {
    let Some(process) = process(task::current_tgid()) else { return 0 };
    let now = task::now();
    if let Some(mut measured) = Measured::current() {
        measured.settle_running(now);
        measured.thread.ended = now;
        crate::lending::withdraw(measured.thread.cpu, measured.thread.tid);
    }
    process.threads_ended = process.threads_ended.wrapping_add(1);
    if Task::current().is_last() {
        end(process, now);
    } else if process.threads_ended.is_multiple_of(CROWD) {
        tell(Kind::CROWDED, Task::current(), 0, FileKey::default());
    }
    0
}

#[inline(always)]
fn end(process: &mut Process, now: Nanos) {
    process.window.close(now, Evidence::NONE);
    process.ended = now;
    tell(Kind::ENDED, Task::current(), 0, FileKey::default());
}
