//! Removes probes without making anyone wait.
//!
//! The kernel waits for an RCU grace period when the last descriptor of a set of probes is closed.

use super::uprobes::Attachment;
use nix::unistd::{self, ForkResult};
use std::{os::fd::AsRawFd, thread};

/// Removes the probes on another thread.
pub fn in_background(attachments: Vec<Attachment>) {
    if !attachments.is_empty() {
        // If there is no thread to be had, they are dropped here.
        drop(thread::Builder::new().spawn(move || drop(attachments)));
    }
}

/// Leaves the probes, and every other kernel object that is open now, to a child that closes them
/// once this process has exited. For use just before it does.
pub fn after_exit(attachments: Vec<Attachment>) {
    let definitions = attachments.iter().filter_map(|attachment| attachment.definition.as_ref());
    let removals: Vec<_> = definitions.map(|it| (&it.tracefs.commands, it.removal())).collect();
    let Ok((exited, alive)) = unistd::pipe() else { return };
    // SAFETY: the child makes only async-signal-safe calls, and ends in `_exit`.
    match unsafe { unistd::fork() } {
        Ok(ForkResult::Child) => {
            for fd in [0, 1, 2, alive.as_raw_fd()] {
                let _ = unistd::close(fd);
            }
            let _ = unistd::chdir(c"/");
            let _ = unistd::read(&exited, &mut [0]);
            for attachment in &attachments {
                let _ = unistd::close(attachment.fd.as_raw_fd());
            }
            for (commands, removal) in &removals {
                let _ = unistd::write(commands, removal.as_bytes());
            }
            // SAFETY: it ends the process without running anything of the parent's.
            unsafe { libc::_exit(0) }
        }
        Ok(ForkResult::Parent { .. }) => {
            drop(removals);
            std::mem::forget((attachments, alive));
        }
        Err(_) => {}
    }
}
