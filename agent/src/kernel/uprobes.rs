//! Attaches a uprobe program to many addresses of one file, in one process.
//!
//! Removing a perf uprobe waits for RCU, about 0.1 s each, so probes always come in sets: a
//! `uprobe_multi` link where the kernel has it, and otherwise one trace event with many probes.
//! aya 0.14 can make neither, so these programs go through the [`loader`].

use super::{
    loader::{self, Code, Kind, links},
    maps::map_data,
    programs::{OBJECT, refused},
    sys::{self, Trigger},
    tracefs::{Definition, Tracefs},
};
use anyhow::{Context, Result, anyhow};
use aya::Ebpf;
use aya_obj::Object;
use ballast_common::units::Pid;
use std::{
    ffi::CString,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{Arc, OnceLock},
};

/// The programs of `ebpf/src/probes.rs`.
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    /// Opens the window.
    InitReturns,
    /// Closes the window.
    FinalizeCalled,
    /// Starts timing a call.
    CallBegins,
    /// Stops timing a call.
    CallEnds,
}

const NAMES: [&str; 4] = ["init_returns", "finalize_called", "call_begins", "call_ends"];

struct Program {
    code: Code,
    loaded: OnceLock<Result<OwnedFd, String>>,
}

impl Program {
    fn load(&self, multi: bool) -> Result<BorrowedFd<'_>> {
        let load = || self.code.load(Kind::uprobe(multi));
        let loaded = self.loaded.get_or_init(|| load().map_err(|error| error.to_string()));
        loaded.as_ref().map(AsFd::as_fd).map_err(|error| anyhow!("{error}"))
    }
}

/// Attaches probes, in whichever way this kernel allows.
pub struct Prober {
    programs: Vec<Program>,
    /// Present on kernels without a sound `uprobe_multi`.
    tracefs: Option<Result<Arc<Tracefs>, String>>,
}

/// A set of probes, removed when dropped. That can take a while: see [`super::closer`].
pub struct Attachment {
    _fd: OwnedFd,
    /// Dropped second, since an event that is in use cannot be deleted.
    _definition: Option<Definition>,
}

impl Prober {
    pub(super) fn new(ebpf: &Ebpf) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        loader::relocate(&mut object, |name| Ok(map_data(ebpf, name)?.fd().as_fd()))?;
        let programs = NAMES
            .iter()
            .map(|name| Ok(Program { code: Code::of(&object, name)?, loaded: OnceLock::new() }));
        let programs: Vec<_> = programs.collect::<Result<_>>()?;
        let mount = || Tracefs::mount().map(Arc::new).map_err(|error| format!("{error:#}"));
        let tracefs = (!has_multi()).then(mount);
        Ok(Self { programs, tracefs })
    }

    /// How probes are attached, for people.
    pub fn method(&self) -> &'static str {
        if self.tracefs.is_some() { "trace events" } else { "uprobe_multi" }
    }

    pub(super) fn tracefs(&self) -> Option<&Tracefs> {
        self.tracefs.as_ref()?.as_deref().ok()
    }

    /// Has the verifier check a program now, so that attaching it later is quick.
    pub fn prepare(&self, probe: Probe) -> Result<BorrowedFd<'_>> {
        let program = &self.programs[probe as usize];
        program.load(self.tracefs.is_none()).with_context(|| refused(NAMES[probe as usize]))
    }

    /// Runs a uprobe `program` whenever process `pid` reaches one of the `offsets` in `file`.
    pub fn attach(
        &self,
        program: BorrowedFd,
        file: BorrowedFd,
        offsets: &[u64],
        pid: Pid,
    ) -> Result<Attachment> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let (fd, definition) = match &self.tracefs {
            None => (links::uprobes(program, &CString::new(path)?, offsets, pid), None),
            Some(Err(problem)) => return Err(anyhow!("{problem}")),
            Some(Ok(tracefs)) => {
                let definition = tracefs.define(&path, offsets)?;
                (
                    sys::perf_event(Trigger::TraceEvent(definition.id()?, pid), program),
                    Some(definition),
                )
            }
        };
        Ok(Attachment { _fd: fd.context("cannot attach uprobes")?, _definition: definition })
    }
}

/// Whether the kernel has `uprobe_multi`, with a pid filter that covers every thread.
///
/// The fix for the filter (46ba0e49b642) came with a check that refuses a negative pid before it
/// looks at the path, so the two errors tell a sound kernel from the others.
fn has_multi() -> bool {
    // `r0 = 0; exit`
    Code::of_opcodes(&[0xb7, 0x95]).load(Kind::uprobe(true)).is_ok_and(|program| {
        let error = |pid| links::uprobes(program.as_fd(), c"/", &[0], pid).err()?.raw_os_error();
        error(Pid(0)) == Some(libc::EBADF) && error(Pid(u32::MAX)) == Some(libc::EINVAL)
    })
}
