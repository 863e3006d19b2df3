//! Opens the files that a process has mapped.
//!
//! `/proc/PID/map_files` leads to the very inode: in any mount namespace, and after the file was
//! deleted or replaced. Where root is refused, as by a user's FUSE mount or by root-squashed NFS,
//! the process's own mappings of the file are read in its place.

use super::{
    proc,
    source::{Piece, Source},
};
use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use procfs::process::{MMapPath, Process};
use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

const PAGE_BYTES: u64 = 4096;

/// Names one version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ImageKey {
    /// The kernel's own library, the same in every process.
    Vdso,
    /// Device, inode, length, and the time of the last change.
    File(u64, u64, u64, (i64, i64)),
    /// The user, who could have written to the memory, and a hash of the inode's number and of
    /// the first page, which holds the build id.
    Memory(u32, u64),
}

/// A handle on the file that is mapped at `addresses`. It allows no reading, and making it has no
/// effect on a device.
pub fn handle(process: &Process, addresses: &Range<u64>) -> Result<File> {
    let path = format!("/proc/{}/map_files/{:x}-{:x}", process.pid, addresses.start, addresses.end);
    let handle = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(&path);
    handle.with_context(|| format!("cannot open {path}"))
}

/// Opens the file that is mapped at `addresses`.
pub fn open(process: &Process, addresses: &Range<u64>) -> Result<(ImageKey, Source)> {
    let handle = handle(process, addresses)?;
    let direct = handle.metadata().and_then(|file| {
        if !file.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let key =
            ImageKey::File(file.dev(), file.ino(), file.len(), (file.ctime(), file.ctime_nsec()));
        Ok((key, Source::whole(File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?)))
    });
    match direct {
        // A file that was replaced on an NFS server is stale.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::PermissionDenied | io::ErrorKind::StaleNetworkFileHandle
            ) =>
        {
            in_memory(process, addresses)
        }
        result => Ok(result?),
    }
}

/// Opens the file that is mapped at `addresses`, if it still is the one that `key` names.
pub fn reopen(process: &Process, key: ImageKey, addresses: &Range<u64>) -> Result<Source> {
    if key == ImageKey::Vdso {
        return vdso();
    }
    let (found, source) = open(process, addresses)?;
    ensure!(found == key, "the file has changed");
    Ok(source)
}

/// The agent's own vDSO: a process could have rewritten its copy.
pub fn vdso() -> Result<Source> {
    let own = Process::myself()?;
    let map = proc::maps(&own)?
        .into_iter()
        .find(|map| map.pathname == MMapPath::Vdso)
        .context("no vDSO")?;
    let piece = Piece { offsets: 0..map.address.1 - map.address.0, position: map.address.0 };
    Ok(Source::in_pieces(own.mem()?, vec![piece]))
}

fn in_memory(process: &Process, addresses: &Range<u64>) -> Result<(ImageKey, Source)> {
    let maps = proc::maps(process)?.0;
    let mut runs = maps.chunk_by(|a, b| (a.dev, a.inode) == (b.dev, b.inode));
    let run = runs.find(|run| run.iter().any(|map| map.address.0 == addresses.start));
    let run = run.context("the file is no longer mapped")?;
    let pieces = run.iter().map(|map| Piece {
        offsets: map.offset..map.offset.saturating_add(map.address.1 - map.address.0),
        position: map.address.0,
    });
    let source = Source::in_pieces(process.mem()?, pieces.collect());
    let mut hasher = DefaultHasher::new();
    (run[0].dev, run[0].inode, source.read(0, PAGE_BYTES)?).hash(&mut hasher);
    Ok((ImageKey::Memory(proc::status(process)?.ruid, hasher.finish()), source))
}
