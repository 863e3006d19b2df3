//! All the files that have been read, and reading more without being caught by a hung file system.

use super::{
    files::{self, ImageKey},
    image::Image,
    memo::Memo,
    names::Functions,
};
use crate::lock;
use anyhow::Result;
use procfs::process::{MMapPath, MemoryMap, Process};
use std::{
    collections::HashSet,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

/// A file that takes longer than this to read is on a file system that hangs.
const PATIENCE: Duration = Duration::from_secs(5);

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
    /// Something that the kernel put there, or a file that could not be read.
    Opaque,
    /// A file whose file system does not answer.
    Hung,
}

/// All the files that have been read, and the MPI functions in them.
#[derive(Default)]
pub struct Library {
    /// The files.
    pub images: Memo<ImageKey, Image>,
    /// The functions.
    pub functions: Functions,
    /// Users and devices for which a read is overdue. They are left alone until it returns.
    hung: Mutex<HashSet<(u32, (i32, i32))>>,
}

impl Library {
    /// What is behind each of `maps`, or `None` where that could not be found out.
    pub fn backings(
        self: &Arc<Self>,
        process: &Arc<Process>,
        maps: &[MemoryMap],
    ) -> Result<Vec<Option<Backing>>> {
        let (mut found, uid) = (Vec::new(), process.uid()?);
        while found.len() < maps.len() {
            let (sender, receiver) = mpsc::channel();
            let (library, process, rest) =
                (Arc::clone(self), Arc::clone(process), maps[found.len()..].to_vec());
            thread::Builder::new().spawn(move || {
                for map in rest {
                    let backing = library.backing(&process, uid, &map);
                    let backing = backing
                        .inspect_err(|error| tracing::debug!("{:?}: {error:#}", map.pathname));
                    let mut hung = lock(&library.hung);
                    if sender.send(backing.ok()).is_err() {
                        hung.remove(&(uid, map.dev));
                        return;
                    }
                }
            })?;
            found.extend(std::iter::from_fn(|| receiver.recv_timeout(PATIENCE).ok()));
            // The lock makes the reader find that it was given up on only once that is on record.
            let mut hung = lock(&self.hung);
            match (receiver.try_recv(), maps.get(found.len())) {
                (_, None) => {}
                (Ok(late), _) => found.push(late),
                (Err(mpsc::TryRecvError::Disconnected), _) => found.push(None),
                (Err(mpsc::TryRecvError::Empty), Some(map)) => {
                    hung.insert((uid, map.dev));
                    found.push(Some(Backing::Hung));
                }
            }
            drop(receiver);
        }
        Ok(found)
    }

    fn backing(&self, process: &Process, uid: u32, map: &MemoryMap) -> Result<Backing> {
        let (key, source) = match map.pathname {
            MMapPath::Vdso => (ImageKey::Vdso, files::vdso()?),
            MMapPath::Anonymous | MMapPath::Heap => return Ok(Backing::Generated),
            MMapPath::Path(_) if lock(&self.hung).contains(&(uid, map.dev)) => {
                return Ok(Backing::Hung);
            }
            MMapPath::Path(_) => files::open(process, &(map.address.0..map.address.1))?,
            _ => return Ok(Backing::Opaque),
        };
        let image = self.images.get_or_make(key, || Image::read(&source, &self.functions))?;
        Ok(match image.geometry.code_address(map.offset) {
            Some(address) => {
                Backing::Image { key, bias: map.address.0.wrapping_sub(address), image }
            }
            None => Backing::Generated,
        })
    }
}
