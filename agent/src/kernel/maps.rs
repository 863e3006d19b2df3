//! Typed handles on the kernel programs' maps, for use from any thread.

use super::sys;
use crate::lock;
use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf,
    maps::{Map, MapData},
};
use ballast_common::{
    event::{Drops, FileKey},
    settings::Sampling,
    thread::{Function, FunctionKey, Thread, ThreadKey},
    units::{Cpu, KernelPid},
    unwind::{Layout, Span},
    window::Process,
};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};
use range_alloc::RangeAllocator;
use std::{
    io,
    marker::PhantomData,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
};

/// The maps that the agent reads and writes. `ebpf/src/maps.rs` declares them.
pub struct Maps {
    /// Files whose mapping is no news.
    pub harmless: Table<FileKey, u8>,
    /// The processes that are measured.
    pub processes: Table<KernelPid, Process>,
    /// Their threads.
    pub threads: Table<ThreadKey, Thread>,
    /// The threads' time by MPI function.
    pub functions: Table<FunctionKey, Function>,
    /// Where each process's spans are.
    pub layouts: Table<KernelPid, Layout>,
    /// The spans.
    pub spans: Arena<Span>,
    /// Unwind rules and rows.
    pub tables: Arena<u64>,
    pub(super) sampling: Table<Cpu, Sampling>,
    pub(super) filter: Table<u32, u8>,
    drops: Table<u32, Drops>,
}

impl Maps {
    pub(super) fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self {
            harmless: Table::new(ebpf, "HARMLESS")?,
            processes: Table::new(ebpf, "PROCESSES")?,
            threads: Table::new(ebpf, "THREADS")?,
            functions: Table::new(ebpf, "FUNCTIONS")?,
            layouts: Table::new(ebpf, "LAYOUTS")?,
            spans: Arena::new(ebpf, "SPANS")?,
            tables: Arena::new(ebpf, "TABLES")?,
            sampling: Table::new(ebpf, "SAMPLING")?,
            filter: Table::new(ebpf, "FILTER")?,
            drops: Table::new(ebpf, "DROPS")?,
        })
    }

    /// What the kernel programs have dropped since they were loaded.
    pub fn drops(&self) -> Result<Drops> {
        let mut drops = Drops::default();
        self.drops.visit(|_, counts| drops = *counts)?;
        Ok(drops)
    }
}

pub(super) fn map_data<'a>(ebpf: &'a Ebpf, name: &str) -> Result<&'a MapData> {
    match ebpf.map(name) {
        Some(
            Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LruHashMap(data)
            | Map::PerfEventArray(data)
            | Map::RingBuf(data),
        ) => Ok(data),
        _ => bail!("the kernel programs have no map {name}"),
    }
}

/// The maps of an object that aya did not load, by name.
pub(super) type MapSet = std::collections::HashMap<String, OwnedFd>;

/// A hash map or an array.
pub struct Table<K, V> {
    fd: OwnedFd,
    name: &'static str,
    capacity: u32,
    entry: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    fn new(ebpf: &Ebpf, name: &'static str) -> Result<Self> {
        Self::open(map_data(ebpf, name)?.fd().as_fd(), name)
    }

    pub(super) fn among(maps: &MapSet, name: &'static str) -> Result<Self> {
        Self::open(maps.get(name).with_context(|| format!("no map {name}"))?.as_fd(), name)
    }

    fn open(map: BorrowedFd, name: &'static str) -> Result<Self> {
        let info = MapData::from_fd(map.try_clone_to_owned()?)?.info()?;
        let sizes = (info.key_size() as usize, info.value_size() as usize);
        ensure!(sizes == (size_of::<K>(), size_of::<V>()), "map {name} has another layout");
        let fd = map.try_clone_to_owned()?;
        Ok(Self { fd, name, capacity: info.max_entries(), entry: PhantomData })
    }

    /// Adds or replaces an entry.
    pub fn insert(&self, key: &K, value: &V) -> Result<()> {
        // SAFETY: `open` checked the sizes.
        match unsafe { sys::map_store(self.fd.as_fd(), key, Some(value)) } {
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                bail!("map {} is full at {} entries", self.name, self.capacity)
            }
            result => result.with_context(|| format!("cannot write to map {}", self.name)),
        }
    }

    /// An entry that is there.
    pub fn get(&self, key: &K) -> Result<V> {
        // SAFETY: `open` checked the sizes.
        unsafe { sys::map_get(self.fd.as_fd(), key) }
            .with_context(|| format!("cannot read map {}", self.name))
    }

    /// Deletes an entry, if it is there.
    pub fn remove(&self, key: &K) {
        // SAFETY: `open` checked the sizes.
        drop(unsafe { sys::map_store::<K, V>(self.fd.as_fd(), key, None) });
    }

    /// Calls `visit` with each entry. An entry that is being written may be torn.
    pub fn visit(&self, visit: impl FnMut(&K, &V)) -> Result<()> {
        // SAFETY: `open` checked the sizes.
        unsafe { sys::map_visit(self.fd.as_fd(), visit) }
            .with_context(|| format!("cannot read map {}", self.name))
    }
}

struct Memory {
    bytes: MmapMut,
    free: RangeAllocator<u32>,
}

/// An array that only the agent writes, handed out in runs.
pub struct Arena<T> {
    memory: Arc<Mutex<Memory>>,
    item: PhantomData<T>,
}

/// A run of items in an [`Arena`], given back when dropped.
pub struct Run {
    memory: Arc<Mutex<Memory>>,
    /// The items' indices.
    pub range: Range<u32>,
}

impl<T: Pod> Arena<T> {
    fn new(ebpf: &Ebpf, name: &'static str) -> Result<Self> {
        Self::over(Table::new(ebpf, name)?)
    }

    pub(super) fn among(maps: &MapSet, name: &'static str) -> Result<Self> {
        Self::over(Table::among(maps, name)?)
    }

    fn over(Table { fd, capacity, name, .. }: Table<u32, T>) -> Result<Self> {
        // SAFETY: the kernel programs only read this map, and the descriptor is never shared.
        let bytes =
            unsafe { MmapOptions::new().len(capacity as usize * size_of::<T>()).map_mut(&fd) };
        let bytes = bytes.with_context(|| format!("cannot map {name} into memory"))?;
        let memory = Memory { bytes, free: RangeAllocator::new(0..capacity) };
        Ok(Self { memory: Arc::new(Mutex::new(memory)), item: PhantomData })
    }

    /// Copies `items` in. `None` if there are none, or no room.
    pub fn store(&self, items: &[T]) -> Option<Run> {
        let length = u32::try_from(items.len()).ok().filter(|length| *length > 0)?;
        let mut memory = lock(&self.memory);
        let range = memory.free.allocate_range(length).ok()?;
        let all: &mut [T] = bytemuck::cast_slice_mut(&mut memory.bytes);
        all[range.start as usize..range.end as usize].copy_from_slice(items);
        Some(Run { memory: Arc::clone(&self.memory), range })
    }
}

impl Run {
    /// Puts `new` in the place of a run that the kernel programs have just been pointed away from.
    pub fn replace(place: &mut Option<Self>, new: Option<Self>) {
        if let Some(_old) = std::mem::replace(place, new) {
            // A program that began with the old one is over in microseconds.
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let mut memory = lock(&self.memory);
        memory.free.free_range(self.range.clone());
    }
}
