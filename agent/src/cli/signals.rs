//! Passes signals on to the job's command, and notices when it ends.
//!
//! A terminal, `kill %1` and Slurm signal the command too, and it must not get the signal twice:
//! mpirun takes a second one as an order to abort at once. Nothing in a signal says who else got it,
//! so an idle child with signals blocked stands witness. If it has the signal, so has the command.

use crate::kernel::child;
use anyhow::Result;
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        signal::{self, SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{self, Pid},
};
use procfs::process::Process;
use std::{
    os::fd::{AsFd, BorrowedFd},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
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
/// Slurm signals a step's processes one by one.
const STRAGGLING: Duration = Duration::from_millis(20);

pub(super) struct Signals {
    fd: SignalFd,
    /// It ends when its input is closed.
    witness: Option<Child>,
}

impl Signals {
    /// Takes the signals over. No other thread may have been started yet.
    pub(super) fn take() -> Result<Self> {
        let set: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        set.thread_block()?;
        Ok(Self { fd: SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)?, witness: None })
    }

    /// Starts a new witness. Signals that came before the first are all passed on.
    pub(super) fn call_witness(&mut self) {
        let mut cat = Command::new("/bin/cat");
        child::block_signals(&mut cat);
        self.witness =
            cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
    }

    fn was_witnessed(&mut self, signal: Signal) -> bool {
        thread::sleep(STRAGGLING);
        let status = self
            .witness
            .as_ref()
            .and_then(|it| Process::new(it.id().cast_signed()).ok()?.status().ok());
        let pending = status.is_some_and(|status| status.shdpnd >> (signal as u32 - 1) & 1 == 1);
        if pending {
            self.call_witness();
        }
        pending
    }

    /// Readable when a signal has come.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Waits up to `longest` for a signal, and says whether one is there.
    pub(super) fn come_within(&self, longest: Duration) -> bool {
        ppoll(&mut [PollFd::new(self.fd(), PollFlags::POLLIN)], Some(longest.into()), None) == Ok(1)
    }

    /// Lets `time` pass once the command has ended, and says whether nobody wants this process to end too.
    pub(super) fn let_pass(&mut self, time: Duration) -> bool {
        let signal = self.come_within(time).then(|| self.fd.read_signal().ok()?).flatten();
        signal.is_none_or(|it| it.ssi_signo == Signal::SIGCHLD as u32)
    }

    /// Waits for a signal and deals with it. Gives the status of `command` if that has ended.
    pub(super) fn handle(&mut self, command: u32) -> Result<Option<ExitStatus>> {
        let Some(info) = self.fd.read_signal()? else { return Ok(None) };
        let (signal, pid) =
            (Signal::try_from(info.ssi_signo.cast_signed())?, Pid::from_raw(command.cast_signed()));
        if signal != Signal::SIGCHLD {
            let has_it =
                self.was_witnessed(signal) && unistd::getpgid(Some(pid)) == Ok(unistd::getpgrp());
            if !has_it && info.ssi_pid != command {
                let _ = signal::kill(pid, signal);
            }
        }
        let ended: Vec<_> = std::iter::from_fn(child::reap).collect();
        Ok(ended.into_iter().find(|(pid, _)| *pid == command).map(|(_, status)| status))
    }
}
