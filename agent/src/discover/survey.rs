//! The code that one process has mapped.

use super::{
    files::ImageKey,
    image::{Image, Kind},
    library::{Backing, Library},
    owners::{distances, owners},
    proc,
};
use anyhow::Result;
use ballast_common::{units::Pid, unwind::Owner};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use std::{collections::HashMap, ops::Range, sync::Arc};

/// Code beyond this many mappings of one process is not classified.
const MAX_MAPPINGS: usize = 4096;

/// One executable mapping.
#[derive(Clone)]
pub struct Mapping {
    /// Where it is.
    pub addresses: Range<u64>,
    /// The inode number that the kernel lists for it.
    pub inode: u64,
    /// The last part of its path.
    pub file_name: Option<String>,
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

    /// Whether its file system does not answer.
    pub fn is_hung(&self) -> bool {
        matches!(self.backing, Backing::Hung)
    }

    /// Whether it holds entry points of MPI.
    pub fn has_entries(&self) -> bool {
        self.image().is_some_and(|image| !image.functions.is_empty())
    }

    /// Whether this is an MPI.
    pub fn is_mpi(&self) -> bool {
        self.image().is_some_and(|image| image.kind == Kind::Mpi)
    }
}

/// Looks at one process, as often as its mappings change.
pub struct Surveyor {
    /// The process. The handle stays with it, even if its id is reused.
    pub process: Arc<Process>,
    /// What was found last time, by start, end, offset and inode.
    known: HashMap<[u64; 4], Backing>,
}

impl Surveyor {
    /// Fails if the process is gone.
    pub fn new(pid: Pid) -> Result<Self> {
        Ok(Self { process: Arc::new(Process::new(pid.raw())?), known: HashMap::new() })
    }

    /// The executable mappings that are `wanted`, in order of address.
    pub fn survey(
        &mut self,
        library: &Arc<Library>,
        wanted: impl Fn(&Range<u64>) -> bool,
    ) -> Result<Vec<Mapping>> {
        let place = |map: &MemoryMap| [map.address.0, map.address.1, map.offset, map.inode];
        let is_wanted = |map: &MemoryMap| {
            map.perms.contains(MMPermissions::EXECUTE) && wanted(&(map.address.0..map.address.1))
        };
        let code: Vec<_> =
            proc::maps(&self.process)?.into_iter().filter(is_wanted).take(MAX_MAPPINGS).collect();
        let mut before = std::mem::take(&mut self.known);
        before.retain(|_, backing| !matches!(backing, Backing::Hung));
        let new: Vec<_> =
            code.iter().filter(|map| !before.contains_key(&place(map))).cloned().collect();
        let found = library.backings(&self.process, &new)?;
        before.extend(
            new.iter().zip(found).filter_map(|(map, backing)| Some((place(map), backing?))),
        );
        self.known = code.iter().filter_map(|map| before.remove_entry(&place(map))).collect();

        let mapping = |map: &MemoryMap| {
            let backing = self.known.get(&place(map)).cloned().unwrap_or(Backing::Opaque);
            let owner = if matches!(backing, Backing::Generated) {
                Owner::APPLICATION
            } else {
                Owner::SHARED
            };
            Mapping {
                addresses: map.address.0..map.address.1,
                inode: map.inode,
                file_name: match &map.pathname {
                    MMapPath::Path(path) => path.file_name().map(|it| it.to_string_lossy().into()),
                    _ => None,
                },
                backing,
                owner,
                distance: None,
            }
        };
        let mut mappings: Vec<_> = code.iter().map(mapping).collect();
        self.relate(&mut mappings);
        Ok(mappings)
    }

    /// Works out whose code each file is.
    fn relate(&self, mappings: &mut [Mapping]) {
        let program_code = self.process.stat().map_or(0, |stat| stat.startcode);
        let is_file = |it: &&mut Mapping| matches!(it.backing, Backing::Image { key, .. } if key != ImageKey::Vdso);
        let files: Vec<_> = mappings.iter_mut().filter(is_file).collect();
        let program = files.iter().position(|it| it.addresses.contains(&program_code));
        let images: Vec<_> = files.iter().filter_map(|it| it.image()).collect();
        let owners = owners(&images, program.map(|index| images[index]));
        let distances = distances(&images, program.into_iter());
        for (file, found) in files.into_iter().zip(owners.into_iter().zip(distances)) {
            (file.owner, file.distance) = found;
        }
    }
}
