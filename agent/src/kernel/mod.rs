//! Loading and attaching the kernel programs, and the system calls that Rust has no safe form of.
//! This is the crate's only unsafe code.

#![expect(unsafe_code, reason = "bpf(2), perf_event_open(2), mmap and fork are raw")]

mod btf;
pub mod bulletin;
pub mod child;
pub mod closer;
pub mod desks;
pub mod environment;
pub mod features;
pub mod hold;
pub mod layers;
mod loader;
pub mod maps;
pub mod probe_cost;
pub mod programs;
pub mod sampler;
pub mod sched;
pub mod sched_ext;
mod sys;
mod tracefs;
pub mod unread;
pub mod uprobes;
pub mod ward;

use ballast_common::units::Nanos;
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// Puts this thread, and those that it starts, ahead of the job's where that is allowed. The work
/// that follows a rank's start is then done during Init, and not in the window.
pub fn hurry() {
    // SAFETY: the call takes only integers.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -15) };
}

/// Gives the memory that has been freed back to the system.
pub fn trim_heap() {
    // SAFETY: the call takes only an integer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Keeps the many short-lived threads from each holding a heap of its own. mallopt(3)
pub fn share_heaps() {
    // SAFETY: the call takes only integers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

fn read_clock(clock: ClockId) -> Nanos {
    clock_gettime(clock).map(Duration::from).unwrap_or_default().into()
}

/// Does `work`, and gives the CPU time that it took this thread.
pub fn cost_of<T>(work: impl FnOnce() -> T) -> (T, Nanos) {
    let start = read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID);
    (work(), read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID) - start)
}

/// The clock that the kernel programs read.
pub fn now() -> Nanos {
    read_clock(ClockId::CLOCK_MONOTONIC)
}
