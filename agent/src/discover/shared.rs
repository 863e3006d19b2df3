//! Opens the memory that a process shares through the DLB library.
//!
//! Its user can write anything there, and can cut it short, so it is only ever read, and never mapped.

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use procfs::process::Process;
use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

/// The library opens its files as the program starts.
const MAX_DESCRIPTORS: usize = 4096;

/// The file in memory, if any, that `process` has open, that its `user` owns, and whose name starts
/// with `prefix`. That may block, since the process can put any file in its place.
pub fn open(process: &Process, user: u32, prefix: &str) -> Option<File> {
    let entries =
        fs::read_dir(format!("/proc/{}/fd", process.pid)).ok()?.flatten().take(MAX_DESCRIPTORS);
    let is_named = |link: &_| {
        fs::read_link(link)
            .is_ok_and(|it| it.as_os_str().as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    let checked = |link| -> Result<Option<File>> {
        // Opening a device could do anything, so it is looked at first.
        let path = File::options().read(true).custom_flags(libc::O_PATH).open(link)?;
        let is_own = path.metadata().map(|it| it.is_file() && it.uid() == user)?;
        let file = is_own
            .then(|| File::open(format!("/proc/self/fd/{}", path.as_raw_fd())))
            .transpose()?;
        // Only files in memory have seals, and reading one cannot hang. The id may have been reused meanwhile.
        Ok(file.filter(|it| fcntl(it, FcntlArg::F_GET_SEALS).is_ok() && process.is_alive()))
    };
    entries.map(|it| it.path()).filter(is_named).find_map(|link| checked(link).ok()?)
}
