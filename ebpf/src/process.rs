//! Finding a measured process, and telling the agent about it.

use crate::{
    maps::{self, EVENTS, FILTER, PROCESSES},
    task::Task,
};
use ballast_common::{
    event::{Event, FileKey, Kind},
    units::{KernelPid, Nanos},
    window::{Process, filter_slot},
};

/// The agent hears of one process's code or threads at most once in this time.
const ASKING_INTERVAL: Nanos = Nanos::millis(10);

/// False for most processes that are not measured, and quick.
#[inline(always)]
pub fn may_be_measured(tgid: KernelPid) -> bool {
    FILTER.get(filter_slot(tgid)).is_some_and(|set| *set != 0)
}

/// The process, if it is being measured.
#[inline(always)]
pub fn process(tgid: KernelPid) -> Option<&'static mut Process> {
    maps::value(PROCESSES.get_ptr_mut(tgid)).filter(|process| process.ended == Nanos::ZERO)
}

/// Wakes the agent with an event about `task`'s process.
#[inline(always)]
pub fn tell(kind: Kind, task: Task, address: u64, file: FileKey) {
    let (pid, tid) = (task.leader().pid(), task.pid());
    send(&Event { kind, tgid: task.tgid(), pid, tid, address, file });
}

/// Wakes the agent with an event.
#[inline(always)]
pub fn send(event: &Event) {
    if let Some(mut entry) = EVENTS.reserve(0) {
        entry.write(*event);
        entry.submit(0);
    } else {
        maps::count_drop(|drops| &mut drops.events);
    }
}

/// Tells the agent something of the current process, unless it was just told something.
#[inline(always)]
pub fn ask(process: &mut Process, kind: Kind, address: u64, now: Nanos) {
    if now - process.asked >= ASKING_INTERVAL {
        process.asked = now;
        tell(kind, Task::current(), address, FileKey::default());
    }
}
