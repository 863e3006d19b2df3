//! What the agent tells the DLB library: a file beside its socket that only root writes.

use crate::{
    thread::MAX_CPUS,
    units::{Cpu, Nanos, Pid},
};
use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// A promise lapses unless it is renewed in this time, so none outlives the agent for long.
pub const LIFE: Nanos = Nanos::millis(400);

/// The whole file.
#[repr(C)]
pub struct Bulletin {
    /// It changes whenever some process is given a mask.
    pub edition: AtomicU64,
    /// For each CPU, the process that it is promised to, until when, and whether its owner waits.
    offers: [[AtomicU64; 3]; MAX_CPUS as usize],
}

impl Bulletin {
    /// Where it is, for the agent at `socket`.
    pub fn beside(socket: &Path) -> PathBuf {
        socket.with_extension("bulletin")
    }

    /// Says that `cpu` may come to be offered to a process, from `now` on.
    pub fn promise(&self, cpu: Cpu, to: Pid, now: Nanos) {
        if let Some([process, until, _]) = self.offers.get(cpu.0 as usize) {
            process.store(to.0.into(), Relaxed);
            until.store((now + LIFE).0, Relaxed);
        }
    }

    /// Offers it, or withdraws the offer.
    pub fn offer(&self, cpu: Cpu, is_open: bool) {
        if let Some([.., open]) = self.offers.get(cpu.0 as usize) {
            open.store(is_open.into(), Relaxed);
        }
    }

    /// Whether any CPU is promised to a process.
    pub fn is_courted(&self, process: Pid, now: Nanos) -> bool {
        self.offers.iter().any(|[to, until, _]| {
            to.load(Relaxed) == u64::from(process.0) && now.0 < until.load(Relaxed)
        })
    }

    /// Whether `cpu` is on offer to a process. The time is asked for only if it may be.
    pub fn is_offered(&self, cpu: Cpu, to: Pid, now: impl FnOnce() -> Nanos) -> bool {
        self.offers.get(cpu.0 as usize).is_some_and(|[process, until, open]| {
            open.load(Relaxed) != 0
                && process.load(Relaxed) == u64::from(to.0)
                && now().0 < until.load(Relaxed)
        })
    }
}
