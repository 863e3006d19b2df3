//! Passes signals on to the job's command, and notices when it ends.

use crate::kernel::child;
use anyhow::Result;
use nix::{
    sys::{
        signal::{self, SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, Pid},
};
use std::{
    os::fd::{AsFd, BorrowedFd},
    process::ExitStatus,
};

/// Signals that are meant for the job. Stopping and continuing act on the whole process group.
const PASSED_ON: [Signal; 8] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGXCPU,
];

pub(super) struct Signals(SignalFd);

impl Signals {
    /// Takes the signals over. No other thread may have been started yet.
    pub(super) fn take() -> Result<Self> {
        let set: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        set.thread_block()?;
        Ok(Self(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)?))
    }

    /// Readable when a signal has come.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Waits for a signal and deals with it. Gives the status of `command` if that has ended.
    pub(super) fn handle(&self, command: u32) -> Result<Option<ExitStatus>> {
        let Some(info) = self.0.read_signal()? else { return Ok(None) };
        let (signal, pid) =
            (Signal::try_from(info.ssi_signo.cast_signed())?, Pid::from_raw(command.cast_signed()));
        // A terminal signals its whole foreground group, so the job has that signal already, and
        // mpirun takes a second one as an order to abort at once. A hang-up goes to the leader alone.
        let from_terminal =
            info.ssi_code == libc::SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
        let has_it = from_terminal && unistd::getpgid(Some(pid)) == Ok(unistd::getpgrp())
            || info.ssi_pid == command;
        if signal != Signal::SIGCHLD && !has_it {
            let _ = signal::kill(pid, signal);
        }
        let ended: Vec<_> = std::iter::from_fn(child::reap).collect();
        Ok(ended.into_iter().find(|(pid, _)| *pid == command).map(|(_, status)| status))
    }
}
