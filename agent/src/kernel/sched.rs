//! A thread's CPU mask and scheduling class, and descriptors that stand for processes.
//!
//! Thread 0 is the calling one. nix's masks end at 1,024 CPUs, and it has no scheduling classes.

use super::sys::{check, new_fd};
use crate::cpus::CpuSet;
use ballast_common::units::Pid;
use std::{io, os::fd::OwnedFd};

/// The calling thread.
pub const SELF: Pid = Pid(0);

/// The online CPUs that a thread may run on.
pub fn affinity(tid: Pid) -> io::Result<CpuSet> {
    let mut cpus = CpuSet::default();
    // SAFETY: the call writes at most the length that it is given.
    check(unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, tid.raw(), size_of_val(&cpus.0), &raw mut cpus.0)
    })?;
    Ok(cpus)
}

/// Moves a thread. The kernel silently leaves out what its cpuset lacks.
pub fn set_affinity(tid: Pid, cpus: &CpuSet) -> io::Result<()> {
    // SAFETY: the call reads at most the length that it is given.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            tid.raw(),
            size_of_val(&cpus.0),
            &raw const cpus.0,
        )
    })
    .map(drop)
}

/// A scheduling class, with its flags. sched(7)
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(i32);

impl Class {
    /// That of ordinary threads.
    pub const NORMAL: Self = Self(libc::SCHED_OTHER);
    /// Runs when no ordinary thread of its scheduling group wants to, and seldom otherwise.
    pub const IDLE: Self = Self(libc::SCHED_IDLE);
    /// Runs ahead of every ordinary thread. Children do not inherit it.
    pub const URGENT: Self = Self(libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK);

    /// A thread's class.
    pub fn of(tid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes only an integer.
        let class = unsafe { libc::sched_getscheduler(tid.raw()) };
        check(class.into()).map(|_| Self(class))
    }

    /// Puts a thread in this class, and keeps its nice value. Of two urgent threads, the one with
    /// the higher `rung` runs.
    pub fn give(self, tid: Pid, rung: u8) -> io::Result<()> {
        let priority = if self == Self::URGENT { 1 + libc::c_int::from(rung) } else { 0 };
        // SAFETY: the kernel's sched_param is one integer, which the call reads.
        check(unsafe {
            libc::syscall(libc::SYS_sched_setscheduler, tid.raw(), self.0, &raw const priority)
        })
        .map(drop)
    }
}

/// Where an ordinary thread stands among those that share its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Nothing special.
    Usual,
    /// It asks for short slices. From Linux 6.12 that puts it ahead whenever it is owed any time.
    Ahead,
    /// It does not take the CPU from a working thread as it wakes.
    Behind,
}

impl Standing {
    const SHORT_SLICE: u64 = 100_000;

    fn attributes(tid: Pid) -> io::Result<libc::sched_attr> {
        // SAFETY: the structure holds only integers.
        let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
        let size = size_of_val(&attributes);
        // SAFETY: the call writes at most the length that it is given.
        check(unsafe {
            libc::syscall(libc::SYS_sched_getattr, tid.raw(), &raw mut attributes, size, 0)
        })?;
        Ok(attributes)
    }

    /// Gives it to a thread, which keeps its nice value.
    pub fn give(self, tid: Pid) -> io::Result<()> {
        let mut attributes = Self::attributes(tid)?;
        if attributes.sched_priority > 0 {
            // An urgent thread does not show its nice value.
            Class::NORMAL.give(tid, 0)?;
            attributes = Self::attributes(tid)?;
        }
        let class = if self == Self::Behind { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
        attributes.sched_policy = class.cast_unsigned();
        attributes.sched_runtime = if self == Self::Ahead { Self::SHORT_SLICE } else { 0 };
        // SAFETY: the structure states its own size.
        check(unsafe {
            libc::syscall(libc::SYS_sched_setattr, tid.raw(), &raw const attributes, 0)
        })
        .map(drop)
    }

    /// Makes a thread usual again, if it has any of the classes or slices that lending gives.
    pub fn restore(tid: Pid) -> io::Result<()> {
        let given =
            [Class::IDLE, Class::URGENT, Class(libc::SCHED_BATCH)].contains(&Class::of(tid)?);
        if given || Self::attributes(tid)?.sched_runtime == Self::SHORT_SLICE {
            Self::Usual.give(tid)
        } else {
            Ok(())
        }
    }
}

/// A descriptor that is readable once the process has ended.
pub fn pidfd(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: the call takes only integers, and returns a new descriptor.
    unsafe { new_fd(libc::syscall(libc::SYS_pidfd_open, pid.raw(), 0)) }
}

/// Whether `tid` is a thread of process `pid` now. Signal 0 sends nothing. tgkill(2)
pub fn has_thread(pid: Pid, tid: Pid) -> bool {
    // SAFETY: the call takes only integers.
    let probe = check(unsafe { libc::syscall(libc::SYS_tgkill, pid.raw(), tid.raw(), 0) });
    probe.err().is_none_or(|error| error.raw_os_error() == Some(libc::EPERM))
}
