//! The rare things that the kernel wakes the agent for, and what it counts when it cannot cope.

use crate::units::{KernelPid, Pid};
use bytemuck::{Pod, Zeroable};

/// Names one version of one file, as one user's processes see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct FileKey {
    /// Its inode number.
    pub inode: u64,
    /// Its length.
    pub bytes: u64,
    /// When its inode last changed.
    pub changed_seconds: u64,
    /// Its file system.
    pub device: u32,
    /// The user: what one user's process shows of a file is no evidence about another's.
    pub uid: u32,
}

/// What an [`Event`] reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Kind(u32);

impl Kind {
    /// The process mapped `file` as code at `address`, and the file may hold MPI.
    pub const MAPPED: Self = Self(0);
    /// The process may hold MPI already: it ran before the agent did, or it is a copy of one that
    /// holds MPI and may not have started it.
    pub const UNSEEN: Self = Self(1);
    /// A measured process exited or called exec.
    pub const ENDED: Self = Self(2);
    /// The code at `address` has no table yet.
    pub const NO_TABLE: Self = Self(3);
    /// A call returned to `address` without passing an exit probe.
    pub const MISSED_EXIT: Self = Self(4);
    /// A measured thread runs on CPU number `address`, which has no sampler.
    pub const NEW_CPU: Self = Self(5);
    /// Many ended threads wait to be collected.
    pub const CROWDED: Self = Self(6);
    /// `MPI_Init` has returned.
    pub const READY: Self = Self(7);
    /// A thread was born on a CPU that is lent.
    pub const BORN: Self = Self(8);
    /// The probes of a module cost more than they may.
    pub const COSTLY: Self = Self(9);
    /// A module's function will return to `address` and may pass no probe. The top byte is its layer.
    pub const RETURNS_TO: Self = Self(10);
}

/// A message from the kernel programs.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// What happened.
    pub kind: Kind,
    /// To which process, as the maps name it.
    pub tgid: KernelPid,
    /// The same process, as the agent names it.
    pub pid: Pid,
    /// The thread.
    pub tid: Pid,
    /// See [`Kind`].
    pub address: u64,
    /// See [`Kind`].
    pub file: FileKey,
}

/// How often the kernel programs found a map full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Drops {
    /// Events that were not delivered.
    pub events: u64,
    /// Scheduling events of threads that found no room.
    pub threads: u64,
    /// Bookings that are in a thread's MPI time and under no function.
    pub functions: u64,
}

impl Drops {
    /// The greater of each count.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        self.zip(other, u64::max)
    }

    fn zip(self, other: Self, both: fn(u64, u64) -> u64) -> Self {
        let (events, threads) =
            (both(self.events, other.events), both(self.threads, other.threads));
        Self { events, threads, functions: both(self.functions, other.functions) }
    }
}

impl core::ops::Sub for Drops {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}
