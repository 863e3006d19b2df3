//! Whether the peer of a Unix socket has read what was written to it.

use std::os::fd::{AsRawFd, BorrowedFd};

/// `unix_outq_len` in `net/unix/af_unix.c` counts what is sent until the peer has read it.
pub fn is_any(socket: BorrowedFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the call writes one integer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) == 0 && bytes > 0 }
}
