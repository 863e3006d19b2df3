//! A process that may be steered, held in a way that a reused id cannot be taken for.
//!
//! Its /proc directory stays open, and goes stale when it ends. The scheduler's calls take only a
//! thread id, so each comes just after a check that the thread is still this process's.

use super::pins::Masks;
use crate::{
    cpus::CpuSet,
    discover::{
        launcher::{Environment, launcher_of},
        proc, scout,
    },
    kernel::sched,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::units::Pid;
use nix::{
    dir::Dir,
    poll::{PollFd, PollFlags, poll},
    sys::stat::fstat,
};
use procfs::process::{Process, StatFlags};
use serde::{Deserialize, Serialize};
use std::{
    collections::VecDeque,
    fs::File,
    io::Read,
    os::fd::{AsFd, OwnedFd},
    sync::OnceLock,
};

/// Threads that keep being born on the old mask are chased this many times.
const MAX_ROUNDS: usize = 64;
/// Each descendant takes two descriptors.
const MAX_FAMILY: usize = 2048;
/// The children that `ballast run` has beside its command: its guard, and its witness to signals.
pub const HELPERS: [&str; 3] = ["ballast", "ballast-guard", "cat"];

/// Names one process until the node is booted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    /// Its id.
    pub pid: Pid,
    /// When it started, in clock ticks.
    born: u64,
    /// From Linux 6.9 no two processes' descriptors have the same inode.
    inode: u64,
}

/// What a process's launcher and environment say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Its launcher's CPUs.
    pub launcher: Option<CpuSet>,
    /// Whether OpenMP is told to pin its threads.
    pub binds: bool,
    /// Whether Open MPI is told to yield.
    pub yields: bool,
}

/// Open MPI's waits call `sched_yield` when this is set.
pub const YIELD: &str = "OMPI_MCA_mpi_yield_when_idle";

/// Whether these variables tell OpenMP to pin its threads.
pub fn asks_for_pins(variable: impl Fn(&str) -> Option<String>) -> bool {
    let binding = variable("OMP_PROC_BIND").map(|it| !it.trim().eq_ignore_ascii_case("false"));
    binding.unwrap_or_else(|| {
        ["OMP_PLACES", "GOMP_CPU_AFFINITY"].iter().any(|it| variable(it).is_some())
    })
}

/// An open process.
pub struct Target {
    /// Its name for the journal.
    pub id: ProcessId,
    /// The name of its first thread.
    pub name: String,
    /// Its directory in /proc.
    pub process: Process,
    /// Readable once it has ended.
    pub pidfd: OwnedFd,
    origin: OnceLock<Origin>,
}

impl Target {
    /// The process that has this id now.
    pub fn open(pid: Pid) -> Result<Self> {
        let missing = || format!("there is no process {pid}");
        let process = Process::new(pid.raw()).ok().with_context(missing)?;
        let Ok(pidfd) = sched::pidfd(pid) else {
            let owner = proc::status(&process).ok().with_context(missing)?.tgid;
            ensure!(owner == pid.raw(), "{pid} is a thread of process {owner}");
            bail!(missing());
        };
        // If the directory still answers, the descriptor is of the same process.
        let stat = stat_of(&process, pid).with_context(missing)?;
        ensure!(stat.state != 'Z' || threads_of(&process).len() > 1, "process {pid} has ended");
        ensure!(stat.flags & StatFlags::PF_KTHREAD.bits() == 0, "{pid} is a kernel thread");
        let id = ProcessId { pid, born: stat.starttime, inode: fstat(&pidfd)?.st_ino };
        Ok(Self { id, name: stat.comm, process, pidfd, origin: OnceLock::new() })
    }

    /// That very process, if it still runs.
    pub fn find(id: ProcessId) -> Option<Self> {
        Self::open(id.pid).ok().filter(|target| target.id == id)
    }

    /// Whether that very process is known to have ended. Without descriptors, nothing is known.
    pub fn is_gone(id: ProcessId) -> bool {
        let has_descriptors = || [(); 4].map(|()| File::open("/")).iter().all(Result::is_ok);
        !sched::has_thread(id.pid, id.pid) || Self::find(id).is_none() && has_descriptors()
    }

    /// Whether it has ended.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)], 0_u8) == Ok(1)
    }

    /// Its origin. The first call reads the process's memory, which its user can make hang, so that
    /// must not be made under the journal's lock.
    pub fn origin(&self) -> &Origin {
        self.origin.get_or_init(|| {
            let (environment, launcher) =
                (Environment::of(&self.process), launcher_of(&self.process));
            Origin {
                launcher: launcher.and_then(|it| sched::affinity(Pid(it.pid.cast_unsigned())).ok()),
                binds: asks_for_pins(|name| environment.get(name).map(Into::into)),
                yields: environment.get(YIELD).is_some_and(|it| ["1", "true"].contains(&it)),
            }
        })
    }

    /// With an origin that is known already.
    #[must_use]
    pub fn coming_from(self, origin: &Origin) -> Self {
        Self { origin: origin.clone().into(), ..self }
    }

    /// Whether it has loaded GCC's OpenMP, which pins the first thread as it loads, and exits if
    /// it cannot pin a later one.
    pub fn has_gnu_open_mp(&self) -> bool {
        scout::has_mapped(&self.process, "libgomp")
    }

    /// Its user. One that has changed its user, as sudo does, is root's.
    pub fn user(&self) -> Result<u32> {
        let status = proc::status(&self.process)?;
        Ok(if [status.euid, status.suid] == [status.ruid; 2] { status.ruid } else { 0 })
    }

    /// Its threads. There are none once it has ended.
    pub fn threads(&self) -> Vec<Pid> {
        threads_of(&self.process)
    }

    /// Its children, where the kernel lists them.
    pub fn children(&self) -> Vec<Pid> {
        let mut text = String::new();
        for tid in self.threads() {
            let file = self.process.open_relative(format!("task/{tid}/children"));
            drop(file.map(|mut file| file.read_to_string(&mut text)));
        }
        text.split_whitespace().filter_map(|pid| pid.parse().ok().map(Pid)).collect()
    }

    /// Its descendants of its own user, parents first, as far down as they are `wanted`.
    pub fn family(&self, wanted: impl Fn(Pid) -> bool) -> Vec<Self> {
        let (user, mut family) = (self.user().ok(), Vec::new());
        let mut next = VecDeque::from(self.children());
        // Orphans go to the `ballast run` above it, whose own helpers are no part of the job.
        let parent = stat_of(&self.process, self.id.pid)
            .and_then(|it| Self::open(Pid(it.ppid.cast_unsigned())).ok());
        let orphans =
            parent.filter(|it| it.name == "ballast").into_iter().flat_map(|it| it.children());
        next.extend(orphans.filter(|pid| {
            *pid != self.id.pid && Self::open(*pid).is_ok_and(|it| !HELPERS.contains(&&*it.name))
        }));
        while let Some(pid) = next.pop_front().filter(|_| family.len() < MAX_FAMILY) {
            if wanted(pid)
                && let Ok(child) = Self::open(pid)
                && child.user().ok() == user
            {
                next.extend(child.children());
                family.push(child);
            }
        }
        family
    }

    /// Whether it has ended, or is doing so.
    pub fn is_ending(&self) -> bool {
        let is_exiting = |tid| {
            stat_of(&self.process, tid)
                .is_none_or(|it| it.flags & StatFlags::PF_EXITING.bits() != 0)
        };
        self.threads().into_iter().all(is_exiting)
    }

    /// Whether a thread runs, or waits for a CPU.
    pub fn is_runnable(&self, tid: Pid) -> bool {
        stat_of(&self.process, tid).is_some_and(|stat| stat.state == 'R')
    }

    /// Each thread's mask.
    pub fn masks(&self) -> Masks {
        self.threads()
            .into_iter()
            .filter_map(|tid| Some((tid, sched::affinity(tid).ok()?)))
            .collect()
    }

    /// Does `change` to a thread, unless that has ended.
    pub fn touch(&self, tid: Pid, change: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
        match (sched::has_thread(self.id.pid, tid) && !self.has_ended()).then(change) {
            Some(Err(error)) if error.raw_os_error() != Some(libc::ESRCH) => Err(error)
                .with_context(|| format!("cannot steer thread {tid} of process {}", self.id.pid)),
            _ => Ok(()),
        }
    }

    /// Gives threads the masks in `plan`, and then those that `more` asks for, until a reading of
    /// all masks leaves nothing to do. `now` is the last reading.
    pub fn pin(
        &self,
        mut now: Masks,
        mut plan: Masks,
        more: impl Fn(&Masks) -> Masks,
    ) -> Result<()> {
        for round in 0..MAX_ROUNDS {
            plan.retain(|tid, cpus| now.get(tid).is_some_and(|it| it != cpus));
            if plan.is_empty() && round > 0 {
                return Ok(());
            }
            for (&tid, cpus) in &plan {
                self.touch(tid, || sched::set_affinity(tid, cpus))?;
            }
            now = self.masks();
            let trimmed = plan.iter().filter(|(tid, cpus)| {
                now.get(tid)
                    .is_some_and(|it| it != *cpus && it.is_subset(cpus) && **cpus != CpuSet::ALL)
            });
            let trimmed: Masks = trimmed.map(|(tid, cpus)| (*tid, cpus.clone())).collect();
            // A thread may pin itself just then, but not every time.
            if let Some((tid, cpus)) = trimmed.first_key_value().filter(|_| round >= 3) {
                bail!("the kernel gives thread {tid} only {} of {}", now[tid], cpus.named());
            }
            plan = more(&now);
            plan.extend(trimmed);
        }
        let cpus: CpuSet = now.values().collect();
        bail!("the threads of process {} keep moving themselves, to {}", self.id.pid, cpus.named())
    }
}

/// One thread's own file. The process's adds up all threads, which takes long.
fn stat_of(process: &Process, tid: Pid) -> Option<procfs::process::Stat> {
    process.read(format!("task/{tid}/stat")).ok()
}

/// procfs would open each thread's directory.
fn threads_of(process: &Process) -> Vec<Pid> {
    let directory = process.open_relative("task").ok().and_then(|it| Dir::from_fd(it.into()).ok());
    let entries = directory.into_iter().flatten().map_while(Result::ok);
    entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok().map(Pid)).collect()
}
