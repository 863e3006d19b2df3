//! Finds a process's cgroup for one controller, under v1 or v2, and reads and writes its files.

use super::target::Target;
use crate::cpus::CpuSet;
use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use std::{
    fmt::Display,
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
    thread,
    time::Duration,
};

const ROOT: &str = "/sys/fs/cgroup";
/// Processes that keep being born in a cgroup are moved out this many times.
const MAX_ROUNDS: usize = 64;

/// One directory of a hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cgroup {
    /// Where it is.
    pub path: PathBuf,
    /// Whether it is of version 2.
    pub unified: bool,
}

/// Writes a value to a file of the kernel's, in one call.
pub fn write(path: &Path, value: impl Display) -> Result<()> {
    let file = File::options().write(true).open(path);
    let written = file.and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()));
    written.with_context(|| format!("cannot write {value} to {}", path.display()))
}

/// The CPUs that are online.
pub fn online() -> Result<CpuSet> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online");
    list.context("cannot list the CPUs: is /sys mounted?")?.parse().map_err(anyhow::Error::msg)
}

/// Changes whenever a CPU has gone offline, even if it is back: its `topology` is then made anew.
pub fn hotplug_mark() -> Vec<u64> {
    let inode =
        |cpu| fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology")).map(|it| it.ino());
    online().unwrap_or_default().iter().flat_map(inode).collect()
}

impl Cgroup {
    /// The cgroup of `process` in the hierarchy that has `controller`, if that is mounted in the
    /// usual place and the cgroup is within this namespace.
    pub fn of(process: &Process, controller: &str) -> Option<Self> {
        let lines = crate::discover::proc::cgroups(process).ok()?.0;
        let own = lines.iter().find(|line| line.controllers.iter().any(|it| it == controller));
        let line = own.or(lines.iter().find(|line| line.hierarchy == 0))?;
        let below = Path::new(line.pathname.trim_start_matches('/'));
        let path = Path::new(ROOT).join(if own.is_some() { controller } else { "" });
        let cgroup = Self { path: path.join(below).components().collect(), unified: own.is_none() };
        let is_inside = below.components().all(|it| matches!(it, Component::Normal(_)));
        (is_inside && cgroup.has("cgroup.procs")).then_some(cgroup)
    }

    /// Some cgroup that has processes and a CPU quota.
    pub fn with_quota() -> Option<Self> {
        let roots = [("", true), ("cpu", false)]
            .map(|(below, unified)| Self { path: Path::new(ROOT).join(below), unified });
        let mut next = roots.into_iter().filter(|it| it.has("cgroup.procs")).collect::<Vec<_>>();
        while let Some(cgroup) = next.pop() {
            let (file, none) =
                if cgroup.unified { ("cpu.max", "max") } else { ("cpu.cfs_quota_us", "-1") };
            if !cgroup.has(file) || cgroup.lists(file, none) {
                next.extend(cgroup.children());
            } else if cgroup.is_populated() {
                return Some(cgroup);
            }
        }
        None
    }

    fn is_populated(&self) -> bool {
        self.read("cgroup.procs").is_some_and(|it| !it.is_empty())
            || self.children().any(|it| it.is_populated())
    }

    /// Whether it has this file.
    pub fn has(&self, file: &str) -> bool {
        self.path.join(file).exists()
    }

    /// The text of one of its files.
    pub fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path.join(file)).ok().map(|text| text.trim().to_owned())
    }

    /// Whether a file lists `word`.
    pub fn lists(&self, file: &str, word: &str) -> bool {
        self.read(file).is_some_and(|text| text.split_whitespace().any(|it| it == word))
    }

    /// Writes one of its files.
    pub fn write(&self, file: &str, value: impl Display) -> Result<()> {
        write(&self.path.join(file), value)
    }

    /// Itself, its parent and so on, up to the hierarchy's root.
    pub fn lineage(&self) -> impl Iterator<Item = Self> {
        let all = self.path.ancestors().map(|path| Self { path: path.into(), ..*self });
        all.take_while(|it| it.has("cgroup.procs"))
    }

    /// Its children.
    pub fn children(&self) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let directories = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.map(|entry| Self { path: entry.path(), ..*self })
    }

    /// Its child of this name, which need not exist.
    #[must_use]
    pub fn child(&self, name: &str) -> Self {
        Self { path: self.path.join(name), ..*self }
    }

    /// Makes it, unless it exists.
    pub fn make(&self) -> Result<()> {
        fs::create_dir_all(&self.path)
            .with_context(|| format!("cannot make {}", self.path.display()))
    }

    /// Moves a process in, with all its threads.
    pub fn take(&self, target: &Target) -> Result<()> {
        ensure!(!target.threads().is_empty(), "process {} has ended", target.id.pid);
        self.write("cgroup.procs", target.id.pid)
    }

    /// Moves everybody to its parent, and removes it.
    pub fn dissolve(&self) -> Result<()> {
        let is_domain = self.lists("cgroup.type", "domain");
        let members = if is_domain {
            "cgroup.procs"
        } else if self.unified {
            "cgroup.threads"
        } else {
            "tasks"
        };
        for _ in 0..MAX_ROUNDS {
            match fs::remove_dir(&self.path) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                _ => break,
            }
            for id in self.read(members).unwrap_or_default().lines() {
                drop(write(&self.path.with_file_name(members), id));
            }
            // A thread that is exiting cannot be moved.
            thread::sleep(Duration::from_millis(1));
        }
        ensure!(!self.path.exists(), "cannot remove {}", self.path.display());
        Ok(())
    }

    /// The CPUs that its processes may use. Under v2 the nearest cgroup with the controller decides.
    pub fn cpus(&self) -> Option<CpuSet> {
        let file = if self.unified { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
        self.lineage().find_map(|it| it.read(file))?.parse().ok()
    }
}
