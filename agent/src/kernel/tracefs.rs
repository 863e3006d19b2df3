//! Uprobe trace events, for kernels without `uprobe_multi`: Documentation/trace/uprobetracer.rst.
//!
//! A definition outlives a killed agent. It is inert then, and the next agent deletes it.

use super::sys;
use crate::lock;
use anyhow::{Context, Result};
use ballast_common::units::Nanos;
use itertools::Itertools;
use nix::{
    fcntl::{OFlag, openat},
    sys::stat::Mode,
};
use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard},
};

const GROUP: &str = "ballast";
/// Another agent may be about to use a definition that is younger than this.
const GRACE: Nanos = Nanos::millis(60_000);

pub(super) struct Tracefs {
    root: OwnedFd,
    pub(super) commands: File,
    defined: Mutex<Vec<String>>,
}

/// A defined event, deleted when dropped.
pub(super) struct Definition {
    tracefs: Arc<Tracefs>,
    name: String,
}

fn open(root: &OwnedFd, path: &str, flags: OFlag) -> Result<File> {
    let fd = openat(root, path, flags | OFlag::O_CLOEXEC, Mode::empty());
    Ok(fd.with_context(|| format!("cannot open {path} in tracefs"))?.into())
}

/// A mount that is attached nowhere, so it works whether or not the node has one. fsopen(2)
fn private_mount() -> io::Result<OwnedFd> {
    const CLOEXEC: libc::c_uint = 1;
    const CMD_CREATE: libc::c_uint = 6;
    // SAFETY: the name is terminated, the other arguments are integers, and both `fsopen` and
    // `fsmount` return a descriptor.
    unsafe {
        let context = sys::new_fd(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        let context = context.as_raw_fd();
        sys::check(libc::syscall(libc::SYS_fsconfig, context, CMD_CREATE, 0_usize, 0_usize, 0))?;
        sys::new_fd(libc::syscall(libc::SYS_fsmount, context, CLOEXEC, 0))
    }
}

impl Tracefs {
    pub(super) fn mount() -> Result<Self> {
        let root = private_mount().context("cannot mount tracefs, which needs CAP_SYS_ADMIN")?;
        let commands = open(&root, "uprobe_events", OFlag::O_WRONLY | OFlag::O_APPEND)?;
        let defined = io::read_to_string(open(&root, "uprobe_events", OFlag::O_RDONLY)?)?;
        let names = defined.lines().filter_map(|line| line.split([':', ' ']).nth(1));
        for name in names.dedup() {
            let made =
                name.strip_prefix(GROUP).and_then(|rest| rest.split('_').nth(1)?.parse().ok());
            if made.is_some_and(|made| super::now() - Nanos(made) > GRACE) {
                // The kernel refuses while the event is in use.
                drop((&commands).write_all(removal(name).as_bytes()));
            }
        }
        Ok(Self { root, commands, defined: Mutex::default() })
    }

    fn defined(&self) -> MutexGuard<'_, Vec<String>> {
        lock(&self.defined)
    }

    /// The commands that delete all of this agent's events.
    pub(super) fn removals(&self) -> Vec<String> {
        self.defined().iter().map(|name| removal(name)).collect()
    }

    /// Defines one event that fires at each of the `offsets` in the file at `path`.
    pub(super) fn define(self: &Arc<Self>, path: &str, offsets: &[u64]) -> Result<Definition> {
        let name = format!("{GROUP}/at_{}_{:x}", super::now(), fastrand::u32(..));
        let lines = offsets.iter().map(|offset| format!("p:{name} {path}:{offset:#x}\n")).join("");
        self.defined().push(name.clone());
        let definition = Definition { tracefs: Arc::clone(self), name };
        (&self.commands).write_all(lines.as_bytes()).context("cannot define uprobes")?;
        Ok(definition)
    }
}

fn removal(name: &str) -> String {
    format!("-:{name}\n")
}

impl Definition {
    /// The number that perf knows the event by.
    pub(super) fn id(&self) -> Result<u64> {
        let file = open(&self.tracefs.root, &format!("events/{}/id", self.name), OFlag::O_RDONLY)?;
        Ok(io::read_to_string(file)?.trim().parse()?)
    }
}

impl Drop for Definition {
    fn drop(&mut self) {
        match (&self.tracefs.commands).write_all(removal(&self.name).as_bytes()) {
            Ok(()) => self.tracefs.defined().retain(|name| *name != self.name),
            Err(error) => tracing::debug!("cannot delete the trace event {}: {error}", self.name),
        }
    }
}
