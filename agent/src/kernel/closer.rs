//! Removes probes without making anyone wait.
//!
//! The kernel waits for an RCU grace period when the last descriptor of a set of probes is closed.

use super::uprobes::{Attachment, Prober};
use nix::{
    errno::Errno,
    unistd::{self, ForkResult},
};
use procfs::process::{FDTarget, Process};
use std::{
    os::fd::{AsRawFd, BorrowedFd},
    thread,
    time::Duration,
};

const PAUSE: Duration = Duration::from_millis(20);
const RETRIES: u32 = 100;

/// Removes the probes on another thread.
pub fn in_background(attachments: Vec<Attachment>) {
    if !attachments.is_empty() {
        // If there is no thread to be had, they are dropped here.
        drop(thread::Builder::new().spawn(move || drop(attachments)));
    }
}

/// Leaves every kernel object that is open now to a child, which closes them once this process has
/// exited. For use just before it does.
pub fn after_exit(prober: &Prober) {
    let removals = prober.tracefs().map(|tracefs| (&tracefs.commands, tracefs.removals()));
    let Ok((exited, alive)) = unistd::pipe() else { return };
    // A lock or a port that the child kept would be in the way of the next agent.
    let is_needed =
        |fd| fd == exited.as_raw_fd() || removals.iter().any(|it| it.0.as_raw_fd() == fd);
    let open = Process::myself().and_then(|it| it.fd()).into_iter().flatten().flatten();
    let others =
        open.filter(|it| !matches!(it.target, FDTarget::AnonInode(_)) && !is_needed(it.fd));
    let others: Vec<_> = others.map(|it| it.fd).chain([0, 1, 2, alive.as_raw_fd()]).collect();
    // SAFETY: the child makes only async-signal-safe calls, and ends in `_exit`.
    let Ok(ForkResult::Child) = (unsafe { unistd::fork() }) else {
        return std::mem::forget(alive);
    };
    for fd in others {
        let _ = unistd::close(fd);
    }
    let _ = unistd::chdir(c"/");
    let _ = unistd::read(&exited, &mut [0]);
    // The pipe need not be the last thing that the parent closes.
    thread::sleep(PAUSE);
    if let Some((commands, removals)) = &removals {
        let _ = unistd::dup2_stdout(commands);
        // SAFETY: nothing uses these descriptors again.
        unsafe { libc::syscall(libc::SYS_close_range, 2, u32::MAX, 0) };
        for removal in removals {
            // SAFETY: descriptor 1 was just opened, and stays open.
            let commands = unsafe { BorrowedFd::borrow_raw(1) };
            let busy = |_: &_| unistd::write(commands, removal.as_bytes()) == Err(Errno::EBUSY);
            (0..RETRIES).take_while(busy).for_each(|_| thread::sleep(PAUSE));
        }
    }
    // SAFETY: it ends the process without running anything of the parent's.
    unsafe { libc::_exit(0) }
}
