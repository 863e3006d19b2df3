//! The table on file, with all that is needed to undo what was done. A change is written here
//! before it is made.
//!
//! Root's journal lies beside the agent's socket, and a user's in /dev/shm. Any of that user's
//! Ballast processes may lock and rewrite it. It is replaced whole, so reading needs no lock.

use super::{
    dossier::Dossier,
    table::Table,
    target::{ProcessId, Target},
};
use crate::{discover::launcher::digest, make_directory, private_directory};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Pid;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

const VERSION: u32 = 1;
const TABLE: &str = "table.json";
/// Whoever holds the lock for this long is frozen.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the journal holds. Each tenant has a dossier.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Who has which CPUs.
    pub table: Table,
    /// What was done to each process.
    pub dossiers: BTreeMap<Pid, Dossier>,
}

impl State {
    /// Undoes a process's loan, if it has one, and leaves it on file.
    pub fn undo_loan(&self, target: &Target) {
        let pid = target.id.pid;
        if let Some(loan) = self.dossiers.get(&pid).and_then(|it| it.loan.as_ref()) {
            loan.undo(target, &self.table.tenants[&pid].mask(), |child| {
                self.dossiers.contains_key(&child)
            });
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    state: T,
}

/// Where one journal is. Nothing is made until something is written.
#[derive(Clone, Debug)]
pub struct Journal {
    /// The directory that holds a journal for each boot and pid namespace.
    pub root: PathBuf,
    directory: PathBuf,
}

/// The journal as it was last read, without the lock.
#[derive(Default)]
pub struct View {
    /// What it held.
    pub state: State,
    edition: Option<(u64, i64, i64)>,
}

impl View {
    /// Reads it again if it has changed, and says whether it has.
    pub fn follow(&mut self, journal: &Journal) -> bool {
        let edition = journal.edition();
        let state = (edition != self.edition).then(|| journal.read().ok()).flatten();
        state.map(|state| *self = Self { state, edition }).is_some()
    }
}

/// Whether `error` is that a journal was full or locked, which may pass.
pub fn is_passing(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::TimedOut))
}

impl Journal {
    /// This user's journal, on a node whose agent listens at `socket` or would.
    pub fn beside(socket: &Path) -> Result<Self> {
        Self::at(&match Uid::effective() {
            user if user.is_root() => socket.with_extension("journal"),
            user => format!("/dev/shm/ballast-{user}").into(),
        })
    }

    /// The journal in `root`.
    pub fn at(root: &Path) -> Result<Self> {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let pids =
            fs::metadata("/proc/self/ns/pid").context("cannot read /proc: is it mounted?")?;
        let root = std::path::absolute(root)?;
        Ok(Self { directory: root.join(digest((boot, pids.ino()))), root })
    }

    /// Whether anything was ever written.
    pub fn exists(&self) -> bool {
        self.directory.exists()
    }

    fn file(&self, name: &str) -> Result<File> {
        let path = self.directory.join(name);
        let file = File::options().append(true).create(true).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    }

    /// The right to rewrite it, if nobody else has that. It ends when the file is dropped.
    pub fn try_lock(&self) -> Result<Option<File>> {
        // The socket's directory is for everybody to enter.
        drop(fs::create_dir_all(self.root.with_file_name("")));
        private_directory(&self.root)?;
        make_directory(&self.directory)?;
        self.file("lock").map(|file| file.try_lock().is_ok().then_some(file))
    }

    /// Waits for the right to rewrite it.
    pub fn lock(&self) -> Result<File> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            match self.try_lock()? {
                Some(lock) => return Ok(lock),
                None => thread::sleep(Duration::from_micros(100) + start.elapsed() / 16),
            }
        }
        let text = format!(
            "another Ballast process has kept {} locked: is it stopped?",
            self.root.display()
        );
        Err(io::Error::new(ErrorKind::TimedOut, text).into())
    }

    /// The guard's post, if it is vacant.
    pub fn take_post(&self) -> Result<Option<File>> {
        self.file("guard").map(|file| file.try_lock().is_ok().then_some(file))
    }

    /// What it holds, if no guard looks after it.
    pub fn read_if_unguarded(&self) -> Option<State> {
        // Whoever changes it starts a guard before letting go of the lock.
        let _lock = self.take_post().ok()?.map(drop).and_then(|()| self.try_lock().ok()?)?;
        self.take_post().ok()?.and_then(|_| self.read().ok())
    }

    /// What it holds.
    pub fn read(&self) -> Result<State> {
        let path = self.directory.join(TABLE);
        let read = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(State::default()),
                bytes => bytes?,
            };
            private_directory(&self.root)?;
            let read = serde_json::from_slice::<Versioned<State>>(&bytes);
            let version = match &read {
                Ok(whole) => whole.version,
                Err(_) => serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes)?.version,
            };
            ensure!(version == VERSION, "it is of version {version}, and not {VERSION}");
            let state = read?.state;
            ensure!(state.table.tenants.keys().eq(state.dossiers.keys()), "it is damaged");
            Ok(state)
        };
        read().with_context(|| format!("cannot read the journal {}", path.display()))
    }

    /// Changes whenever the journal does.
    fn edition(&self) -> Option<(u64, i64, i64)> {
        let file = fs::metadata(self.directory.join(TABLE)).ok()?;
        Some((file.ino(), file.mtime(), file.mtime_nsec()))
    }

    /// Replaces what it holds. The caller has the lock.
    pub fn write(&self, state: &State) -> Result<()> {
        let (partial, path) = (self.directory.join("partial"), self.directory.join(TABLE));
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, state })?;
        let written = File::create(&partial).and_then(|mut file| file.write_all(&bytes));
        written
            .and_then(|()| fs::rename(partial, &path))
            .with_context(|| format!("cannot write the journal {}", path.display()))
    }

    /// The file that an engine with loans keeps rewriting, to show that it works.
    pub fn pulse(&self, engine: ProcessId) -> PathBuf {
        self.directory.join(format!("pulse-{}", engine.pid))
    }
}
