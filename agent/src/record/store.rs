//! The agent's records on disk: one file for each world that it saw.
//!
//! `running/NAME` is the last checkpoint of a world, and `jobs/UID/NAME` the record of one that has
//! ended. A name holds all that records are looked up by, so there is no index to keep or to lose.

use super::{Record, file};
use crate::{make_directory, private_directory};
use anyhow::{Context, Result, bail};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    fmt,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

/// A file takes at least a block.
const BLOCK_BYTES: u64 = 4096;

/// Names one world's record. The texts are letters, digits and hyphens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    /// When the agent first saw it.
    pub start_unix_ns: Nanos,
    /// Whose it is.
    pub uid: u32,
    /// The job that it is a part of.
    pub job: String,
    /// The world.
    pub world: String,
    /// The `ballast run` that it was under, or nothing.
    pub run: String,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start_unix_ns, uid, job, world, run } = self;
        write!(f, "{start_unix_ns}_{uid}_{job}_{world}_{run}.json")
    }
}

impl Name {
    fn parse(file: &str) -> Option<Self> {
        let (start, uid, job, world, run) =
            file.strip_suffix(".json")?.split('_').collect_tuple()?;
        let (start_unix_ns, uid) = (Nanos(start.parse().ok()?), uid.parse().ok()?);
        Some(Self { start_unix_ns, uid, job: job.into(), world: world.into(), run: run.into() })
    }
}

/// How much is kept.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// All finished records together.
    pub bytes: u64,
    /// Any one of them.
    pub age: Duration,
}

/// A state directory, which one agent has to itself.
pub struct Store {
    root: PathBuf,
    _lock: File,
}

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn names_in(directory: &Path) -> impl Iterator<Item = Name> + use<> {
    entries(directory).filter_map(|entry| Name::parse(entry.file_name().to_str()?))
}

impl Store {
    /// Opens the directory, and makes it if need be.
    pub fn open(root: &Path) -> Result<Self> {
        let (lock, place) = (private_directory(root)?, root.display());
        if lock.try_lock().is_err() {
            bail!("another agent is using the state directory {place}");
        }
        // What an agent was writing when it died. On a full disk the directory could not be made again.
        entries(&root.join("partial")).for_each(|file| drop(fs::remove_file(file.path())));
        ["running", "jobs", "partial"]
            .iter()
            .try_for_each(|name| make_directory(&root.join(name)))?;
        Ok(Self { root: root.into(), _lock: lock })
    }

    fn path(&self, name: &Name, running: bool) -> PathBuf {
        self.root.join(if running {
            format!("running/{name}")
        } else {
            format!("jobs/{}/{name}", name.uid)
        })
    }

    /// Writes a record whole or not at all, and gives the space that it takes. A checkpoint is
    /// not flushed: after a crash of the machine its job is gone too.
    ///
    /// The newest version is replaced and then moved, so at no moment is there a stale one beside it.
    pub fn save(&self, name: &Name, record: &Record, running: bool) -> Result<u64> {
        let path = self.path(name, running);
        let write = || {
            let (text, mut partial) = (
                file::compact(record)?,
                tempfile::NamedTempFile::new_in(self.root.join("partial"))?,
            );
            partial.write_all(text.as_bytes())?;
            if !running {
                partial.as_file().sync_data()?;
                make_directory(&path.with_file_name(""))?;
            }
            let other = self.path(name, !running);
            if other.exists() {
                partial.persist(&other)?;
                fs::rename(other, &path)?;
            } else {
                partial.persist(&path)?;
            }
            anyhow::Ok((text.len() as u64).next_multiple_of(BLOCK_BYTES))
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// The checkpoints that the last agent left. One that cannot be read is deleted.
    pub fn checkpoints(&self) -> Vec<(Name, Record)> {
        let read = |name: Name| {
            let path = self.path(&name, true);
            let record = file::read(&path).inspect_err(|error| {
                tracing::warn!("{error:#}");
                drop(fs::remove_file(&path));
            });
            Some((name, record.ok()?))
        };
        names_in(&self.root.join("running")).filter_map(read).collect()
    }

    /// The finished records of one user, or of all.
    pub fn finished(&self, uid: Option<u32>) -> Vec<Name> {
        let is_wanted =
            |user: &fs::DirEntry| uid.is_none_or(|uid| user.file_name() == *uid.to_string());
        entries(&self.root.join("jobs"))
            .filter(is_wanted)
            .flat_map(|user| names_in(&user.path()))
            .collect()
    }

    /// The size of a finished record.
    pub fn bytes(&self, name: &Name) -> Result<u64> {
        Ok(fs::metadata(self.path(name, false))?.len())
    }

    /// Reads a finished record.
    pub fn read(&self, name: &Name) -> Result<Record> {
        file::read(&self.path(name, false))
    }

    /// Deletes finished records until they are within `bounds`, and gives the space that the rest take.
    /// Space is taken from whoever uses most, oldest first, so one user cannot flush out another's.
    pub fn prune(&self, bounds: Bounds) -> u64 {
        let mut users = HashMap::<u32, Vec<(Name, u64)>>::new();
        for name in
            self.finished(None).into_iter().sorted_by_key(|name| Reverse(name.start_unix_ns))
        {
            let path = self.path(&name, false);
            let Ok(file) = fs::metadata(&path) else { continue };
            if file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > bounds.age)) {
                drop(fs::remove_file(path));
            } else {
                users
                    .entry(name.uid)
                    .or_default()
                    .push((name, file.len().next_multiple_of(BLOCK_BYTES)));
            }
        }
        let mut largest: BinaryHeap<(u64, _)> =
            users.into_values().map(|files| (files.iter().map(|it| it.1).sum(), files)).collect();
        let mut total = largest.iter().map(|(bytes, _)| bytes).sum();
        while total > bounds.bytes
            && let Some((bytes, mut files)) = largest.pop()
            && let Some((oldest, freed)) = files.pop()
        {
            drop(fs::remove_file(self.path(&oldest, false)));
            total -= freed;
            largest.push((bytes - freed, files));
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;
    use std::{os::unix::fs::PermissionsExt, time::SystemTime};

    fn name(uid: u32, start: u64) -> Name {
        Name {
            start_unix_ns: Nanos(start),
            uid,
            job: "mpi-ab".into(),
            world: "ab".into(),
            run: String::new(),
        }
    }

    #[test]
    fn a_checkpoint_outlives_the_agent_until_the_job_ends() {
        let (directory, record) = (tempfile::tempdir().unwrap(), job(&[&[90]]));
        Store::open(directory.path()).unwrap().save(&name(5, 1), &record, true).unwrap();
        fs::write(directory.path().join(format!("running/{}", name(5, 2))), "torn").unwrap();
        let store = Store::open(directory.path()).unwrap();
        assert_eq!(store.checkpoints(), [(name(5, 1), record.clone())]);
        store.save(&name(5, 1), &record, false).unwrap();
        assert!(store.checkpoints().is_empty() && store.finished(Some(6)).is_empty());
        assert_eq!(store.read(&store.finished(Some(5))[0]).unwrap(), record);
    }

    #[test]
    fn the_old_go_and_then_the_largest_users_oldest() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        for (uid, start) in [(1, 1), (1, 2), (2, 3), (2, 4), (2, 5), (2, 6)] {
            store.save(&name(uid, start), &job(&[&[90]]), false).unwrap();
        }
        File::open(store.path(&name(1, 1), false))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        assert_eq!(
            store.prune(Bounds { bytes: 3 * BLOCK_BYTES, age: Duration::from_hours(1) }),
            3 * BLOCK_BYTES
        );
        assert_eq!(
            store.finished(None).into_iter().sorted().collect_vec(),
            [name(1, 2), name(2, 5), name(2, 6)]
        );
    }

    #[test]
    fn a_directory_in_use_or_open_to_others_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let refusal = || Store::open(directory.path()).err().unwrap().to_string();
        let _first = Store::open(directory.path()).unwrap();
        assert!(refusal().starts_with("another agent"));
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(refusal().starts_with("others can write"));
    }
}
