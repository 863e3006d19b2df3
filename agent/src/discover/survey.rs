//! The code that one process has mapped.
//!
//! Files are reached through `/proc/PID/map_files`, which leads to the very inode that is mapped:
//! in any mount namespace, and after the file was deleted or replaced.

use super::{
    image::{Image, Kind},
    memo::Memo,
    names::Functions,
    owners::{distances, owners},
    source::Source,
};
use anyhow::{Context, Result, ensure};
use ballast_common::{units::Pid, unwind::Owner};
use nix::fcntl::OFlag;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use std::{
    collections::HashMap,
    fs::{self, File},
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    sync::Arc,
};

/// Code beyond this many mappings of one process is not classified.
const MAX_MAPPINGS: usize = 4096;

/// Names one version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ImageKey {
    /// The kernel's own library, the same in every process.
    Vdso,
    /// Device, inode, length, and the time of the last change.
    File(u64, u64, u64, (i64, i64)),
}

/// All the files that have been read, and the MPI functions in them.
#[derive(Default)]
pub struct Library {
    /// The files.
    pub images: Memo<ImageKey, Image>,
    /// The functions.
    pub functions: Functions,
}

/// What is behind a mapping.
#[derive(Clone)]
pub enum Backing {
    /// A file.
    Image {
        /// Which.
        key: ImageKey,
        /// What it holds.
        image: Arc<Image>,
        /// What the loader added to its addresses.
        bias: u64,
    },
    /// Code that the process made as it ran.
    Generated,
    /// Something that cannot be read, or that the kernel put there.
    Opaque,
}

/// One executable mapping.
#[derive(Clone)]
pub struct Mapping {
    /// Where it is.
    pub addresses: Range<u64>,
    /// The inode number that the kernel lists for it.
    pub inode: u64,
    /// What is behind it.
    pub backing: Backing,
    /// Whose code it is.
    pub owner: Owner,
    /// Zero for the program, one for the libraries that it needs, and so on. `None` for the rest.
    pub distance: Option<u32>,
}

impl Mapping {
    /// The file, if it is one.
    pub fn image(&self) -> Option<&Image> {
        match &self.backing {
            Backing::Image { image, .. } => Some(image),
            _ => None,
        }
    }

    /// Whether this is an MPI.
    pub fn is_mpi(&self) -> bool {
        self.image().is_some_and(|image| image.kind == Kind::Mpi)
    }
}

/// Looks at one process, as often as its mappings change.
pub struct Surveyor {
    /// The process. The handle stays with it, even if its id is reused.
    pub process: Process,
    /// What was found last time, by start, end, offset and inode.
    known: HashMap<[u64; 4], Backing>,
}

impl Surveyor {
    /// Fails if the process is gone.
    pub fn new(pid: Pid) -> Result<Self> {
        Ok(Self { process: Process::new(pid.raw())?, known: HashMap::new() })
    }

    /// The executable mappings that are `wanted`, in order of address.
    pub fn survey(
        &mut self,
        library: &Library,
        wanted: impl Fn(&Range<u64>) -> bool,
    ) -> Result<Vec<Mapping>> {
        let maps = self.process.maps()?;
        let code = maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        let (mut mappings, mut known) = (Vec::new(), HashMap::new());
        for map in code.filter(|map| wanted(&(map.address.0..map.address.1))).take(MAX_MAPPINGS) {
            let place = [map.address.0, map.address.1, map.offset, map.inode];
            let found = self.known.remove(&place).map_or_else(|| self.backing(map, library), Ok);
            let backing = match found {
                Ok(backing) => known.entry(place).insert_entry(backing).get().clone(),
                Err(error) => {
                    tracing::debug!("process {}: {:?}: {error:#}", self.process.pid, map.pathname);
                    Backing::Opaque
                }
            };
            let owner = if matches!(backing, Backing::Generated) {
                Owner::APPLICATION
            } else {
                Owner::SHARED
            };
            let addresses = map.address.0..map.address.1;
            mappings.push(Mapping { addresses, inode: map.inode, backing, owner, distance: None });
        }
        self.known = known;
        self.relate(&mut mappings);
        Ok(mappings)
    }

    /// Works out whose code each file is.
    fn relate(&self, mappings: &mut [Mapping]) {
        let program_code = self.process.stat().map_or(0, |stat| stat.startcode);
        let is_file = |it: &&mut Mapping| {
            matches!(it.backing, Backing::Image { key: ImageKey::File(..), .. })
        };
        let files: Vec<_> = mappings.iter_mut().filter(is_file).collect();
        let program = files.iter().position(|it| it.addresses.contains(&program_code));
        let images: Vec<_> = files.iter().filter_map(|it| it.image()).collect();
        let owners = owners(&images, program.map(|index| images[index]));
        let distances = distances(&images, program.into_iter());
        for (file, found) in files.into_iter().zip(owners.into_iter().zip(distances)) {
            (file.owner, file.distance) = found;
        }
    }

    fn backing(&self, map: &MemoryMap, library: &Library) -> Result<Backing> {
        let addresses = map.address.0..map.address.1;
        let key = match map.pathname {
            MMapPath::Vdso => ImageKey::Vdso,
            MMapPath::Anonymous | MMapPath::Heap => return Ok(Backing::Generated),
            MMapPath::Path(_) => key_of(&self.handle(&addresses)?)?,
            _ => return Ok(Backing::Opaque),
        };
        let read = || Image::read(&self.open(key, &addresses)?, &library.functions);
        let image = library.images.get_or_make(key, read)?;
        Ok(match image.geometry.code_address(map.offset) {
            Some(address) => {
                Backing::Image { key, bias: addresses.start.wrapping_sub(address), image }
            }
            None => Backing::Generated,
        })
    }

    /// A handle on the file that is mapped at `addresses`. It allows no reading, and making it has
    /// no effect on a device.
    pub fn handle(&self, addresses: &Range<u64>) -> Result<File> {
        let path = format!(
            "/proc/{}/map_files/{:x}-{:x}",
            self.process.pid, addresses.start, addresses.end
        );
        let handle = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(&path);
        handle.with_context(|| format!("cannot open {path}"))
    }

    /// Whether the file that `key` names is still mapped at `addresses`.
    pub fn still_maps(&self, key: ImageKey, addresses: &Range<u64>) -> bool {
        self.handle(addresses).and_then(|handle| key_of(&handle)).is_ok_and(|found| found == key)
    }

    /// Opens the file that is mapped at `addresses`, if it still is the one that `key` names.
    pub fn open(&self, key: ImageKey, addresses: &Range<u64>) -> Result<Source> {
        if key == ImageKey::Vdso {
            // The process could have rewritten its own copy.
            let maps = Process::myself()?.maps()?;
            let own = maps.iter().find(|map| map.pathname == MMapPath::Vdso).context("no vDSO")?;
            return Ok(Source::new(File::open("/proc/self/mem")?, own.address.0));
        }
        let handle = self.handle(addresses)?;
        ensure!(key_of(&handle)? == key, "the file has changed");
        Ok(Source::new(File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?, 0))
    }
}

fn key_of(handle: &File) -> Result<ImageKey> {
    let file: fs::Metadata = handle.metadata()?;
    ensure!(file.is_file(), "it is not a regular file");
    Ok(ImageKey::File(file.dev(), file.ino(), file.len(), (file.ctime(), file.ctime_nsec())))
}
