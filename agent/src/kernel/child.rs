//! Starts the job's command as it would have started without Ballast, and ends as it ended.

use anyhow::{Context, Result};
use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{self, SigHandler, SigSet, SigmaskHow, Signal},
    },
    unistd::{self, Gid, Uid},
};
use std::{
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    sync::atomic::{AtomicBool, Ordering},
};

/// Whom to run as.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The user.
    pub uid: Uid,
    /// The primary group.
    pub gid: Gid,
    /// All groups.
    pub groups: Vec<Gid>,
}

impl Credentials {
    /// From now on this thread, and no other, opens files with these rights. setfsuid(2)
    pub fn take_on_for_files(&self) -> Result<()> {
        let groups: Vec<_> = self.groups.iter().map(|group| group.as_raw()).collect();
        // SAFETY: the list comes with its length. libc's wrapper would change every thread.
        super::sys::check(unsafe {
            libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr())
        })?;
        unistd::setfsgid(self.gid);
        unistd::setfsuid(self.uid);
        // The call reports no failure, only the value before it.
        anyhow::ensure!(unistd::setfsuid(self.uid) == self.uid, "cannot act as user {}", self.uid);
        Ok(())
    }
}

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, and gives children the default. This runs earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and the runtime is about to do the same.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        PIPE_WAS_IGNORED.store(before == libc::SIG_IGN, Ordering::Relaxed);
    }
    note
};

/// Makes `command` start with every signal blocked.
pub fn block_signals(command: &mut Command) {
    // SAFETY: the call is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::all().thread_block()?)) };
}

/// Makes `command` start with the signal mask and the limits that this process has now, whatever
/// it does to its own later, and with `credentials` if there are any.
pub fn inherit_present_state(
    command: &mut Command,
    credentials: Option<Credentials>,
) -> Result<()> {
    let mask = SigSet::thread_get_mask()?;
    let limits = [Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE];
    let limits = limits.map(|resource| getrlimit(resource).map(|limit| (resource, limit)));
    let limits: Vec<_> =
        limits.into_iter().collect::<Result<_, _>>().context("cannot read limits")?;
    // SAFETY: no handler is installed. Where SIGCHLD is ignored, exit statuses would be lost.
    let on_child = unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let restore = move || {
        for &(resource, (soft, hard)) in &limits {
            setrlimit(resource, soft, hard)?;
        }
        if let Some(Credentials { uid, gid, groups }) = &credentials {
            unistd::setgroups(groups)?;
            unistd::setgid(*gid)?;
            unistd::setuid(*uid)?;
        }
        let on_pipe = if PIPE_WAS_IGNORED.load(Ordering::Relaxed) {
            SigHandler::SigIgn
        } else {
            SigHandler::SigDfl
        };
        for (signal, disposition) in [(Signal::SIGCHLD, on_child), (Signal::SIGPIPE, on_pipe)] {
            // SAFETY: it is the disposition that this process was started with.
            unsafe { signal::signal(signal, disposition) }?;
        }
        Ok(signal::sigprocmask(SigmaskHow::SIG_SETMASK, Some(&mask), None)?)
    };
    // SAFETY: the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(restore) };
    Ok(())
}

/// Collects one child that has ended, if there is one. Unlike nix's `waitpid`, this knows
/// real-time signals. A thread that another of the agent's threads holds is left alone.
pub fn reap() -> Option<(u32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the call writes one integer.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    let pid = u32::try_from(pid).ok().filter(|pid| *pid != 0)?;
    // A stop is only ever that of a held thread, which stays stopped whoever hears of it.
    if libc::WIFSTOPPED(status) { reap() } else { Some((pid, ExitStatus::from_raw(status))) }
}

/// Ends this process with `status`: the same code, or death by the same signal.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        let _ = prctl::set_dumpable(false);
        // SAFETY: no handler is installed.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        let _ = Signal::try_from(signal).map(|signal| SigSet::from(signal).thread_unblock());
    }
    std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}
