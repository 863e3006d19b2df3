//! Keeps a starting rank still while it is placed or `--exact` probes are attached.
//!
//! This uses ptrace and not SIGSTOP: the parent is not told, and if the agent dies the kernel
//! lets the thread go (ptrace(2), "Attaching and detaching").

use anyhow::{Context, Result};
use ballast_common::units::Pid;
use nix::{
    errno::Errno,
    sys::{
        ptrace,
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd,
};
use std::{marker::PhantomData, thread, time::Duration};

/// A stopped thread, released when dropped.
pub struct Hold {
    tid: unistd::Pid,
    /// Only the thread that attached may detach.
    not_send: PhantomData<*const ()>,
}

impl Hold {
    /// Stops a thread. That fails if a debugger has it.
    pub fn new(tid: Pid) -> Result<Self> {
        let tid = unistd::Pid::from_raw(tid.raw());
        ptrace::seize(tid, ptrace::Options::empty()).context("cannot hold the rank")?;
        let hold = Self { tid, not_send: PhantomData };
        ptrace::interrupt(tid)?;
        Ok(hold)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Only a thread that has stopped can be let go. An exit status stays for the parent.
        let exited = WaitPidFlag::WEXITED
            | WaitPidFlag::WNOWAIT
            | WaitPidFlag::WNOHANG
            | WaitPidFlag::__WALL;
        let stop = loop {
            match ptrace::getsiginfo(self.tid) {
                Ok(stop) => break stop,
                Err(Errno::ESRCH) if waitid(Id::Pid(self.tid), exited).is_ok_and(is_alive) => {
                    thread::sleep(Duration::from_micros(200));
                }
                Err(_) => return,
            }
        };
        // If a signal stopped the thread first, it has to be passed on. Ptrace's own stops put an
        // event number above the low byte of the code.
        let signal = if stop.si_code >> 8 > 0 { 0 } else { stop.si_signo };
        // SAFETY: the request takes a signal number by value. nix's wrapper has no real-time signals.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.tid.as_raw(), 0_usize, i64::from(signal)) };
    }
}

fn is_alive(status: WaitStatus) -> bool {
    !matches!(status, WaitStatus::Exited(..) | WaitStatus::Signaled(..))
}
