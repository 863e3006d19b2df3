//! The policy of the `sched_ext` scheduler. It has no effects but those of a [`Machine`], which is the
//! kernel in `ebpf/` and a simulation in the tests.
//!
//! Each CPU has four queues, and nothing is queued anywhere else. A thread of a job that lends is
//! queued on its own rank's CPUs, where it shares time fairly, so no guest can starve. It leaves
//! only for a CPU that is known to be free: [`place`] pushes it there, or that CPU pulls it in
//! [`pick`]. Free CPUs and full queues are found by their [`Signs`], 64 CPUs to a word, in at
//! most [`MAX_STEPS`] steps.
//!
//! A thread's affinity is all that says where it may run. The agent sets that from the table.

pub mod pick;
pub mod place;
pub mod search;
mod state;
#[cfg(test)]
mod tests;

pub use search::MAX_STEPS;
pub use state::*;

use crate::{
    thread::CpuBits,
    units::{Cpu, Nanos, Pid},
};
use core::cell::Cell;
use search::Query;

/// What the policy sees, and what it can do.
pub trait Machine {
    /// A thread.
    type Task: Copy;

    /// The time.
    fn now(&self) -> Nanos;
    /// How many words hold a bit for each CPU.
    fn words(&self) -> u32;

    /// A CPU's state.
    fn seat(&self, cpu: Cpu) -> Option<&Seat>;
    /// Its counters.
    fn tally(&self, cpu: Cpu) -> Option<&Cell<Tally>>;
    /// Who lends it.
    fn lease(&self, cpu: Cpu) -> Lease;
    /// The CPUs at one distance from it.
    fn ring(&self, cpu: Cpu, ring: u32) -> Option<&CpuBits>;
    /// The CPUs of one word that show any of `signs`.
    fn showing(&self, word: u32, signs: Signs) -> u64;
    /// Shows or removes one sign, in one atomic step, and says whether it was shown.
    fn show(&self, cpu: Cpu, sign: Signs, shown: bool) -> bool;

    /// A thread's state.
    fn ticket(&self, task: Self::Task) -> Option<&Ticket>;
    /// A process that lends or borrows.
    fn party(&self, process: Pid) -> Option<&Party>;
    /// A thread's weight. That of nice 0 is 100.
    fn weight(&self, task: Self::Task) -> u32;
    /// A number other than zero that stands for its affinity.
    fn affinity(&self, task: Self::Task) -> u64;
    /// One word of an affinity.
    fn allowed(&self, affinity: u64, word: u32) -> u64;
    /// What the running thread's stack shows, or `None` if it cannot be read.
    fn look(&self, task: Self::Task) -> Option<Sight>;

    /// How many threads a queue holds.
    fn length(&self, cpu: Cpu, queue: Queue) -> u32;
    /// The least virtual time in a CPU's main queue.
    fn earliest(&self, cpu: Cpu) -> Option<u64>;
    /// Has this CPU run the first thread of a queue that may run here, and says whether there was one.
    fn take(&self, from: Cpu, queue: Queue) -> bool;
    /// Moves the first thread of a CPU's bench to where [`place::evicted`] says.
    fn evict(&self, cpu: Cpu);
    /// Gives the running thread another slice.
    fn extend(&self, task: Self::Task);
    /// Has a CPU pick again: in any case if it is to `preempt`, and otherwise only if it idles.
    fn kick(&self, cpu: Cpu, preempt: bool);
    /// Calls [`pick::alarm`] at that time, in place of any other time that was set.
    fn set_alarm(&self, cpu: Cpu, at: Nanos);

    /// [`pick::replace`], which the kernel calls as a function that is verified once.
    fn replace(&self, cpu: Cpu, incumbent: [u64; 2]) -> bool;
    /// [`search::run`], likewise.
    fn search(&self, query: Query) -> Option<Cpu>;
    /// [`search::step`], likewise.
    fn step(&self, query: Query, step: u32) -> Option<Cpu>;
    /// [`search::attempt`], likewise.
    fn attempt(&self, query: Query, cpu: Cpu) -> bool;
}
