//! Loads the programs behind `--module`. They take some tens of MiB, and so exist only while a job
//! uses them.

use super::{
    btf::Types,
    features,
    loader::{self, Code, Kind, links},
    maps::{Arena, MapSet, Table},
    programs::refused,
};
use crate::lock;
use anyhow::{Context, Result};
use aya_obj::Object;
use ballast_common::{
    layer::{Cost, Entry, Key, Plan, Purse, tally::File},
    settings::{FileOffsets, Settings},
    units::KernelPid,
};
use std::{
    ffi::CStr,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("BALLAST_LAYERS"));

/// The other programs' maps that these use.
pub(super) const SHARED: [&str; 4] = ["PROCESSES", "FILTER", "EVENTS", "DROPS"];
const HOOKS: [(&str, &CStr); 2] =
    [("system_call_ends", c"sys_exit"), ("system_call_begins", c"sys_enter")];

/// What it takes to load them.
pub struct Recipe {
    pub(super) settings: Settings,
    pub(super) shared: MapSet,
    pub(super) processes: u32,
    pub(super) has_multi: bool,
}

/// The loaded programs, and their maps. `ebpf/src/layers/maps.rs` declares those.
pub struct LayerPrograms {
    /// What to watch in each process.
    pub plans: Table<KernelPid, Plan>,
    /// What that has cost each.
    pub purses: Table<u32, Purse>,
    /// Their probed functions.
    pub entries: Arena<Entry>,
    /// The calls of those.
    pub costs: Table<Key, Cost>,
    /// Their files.
    pub files: Table<Key, File>,
    /// Their rows for the files that have none of their own.
    pub reserved: Table<Key, File>,
    /// The uprobe program for entries.
    pub begins: OwnedFd,
    /// The one for exits.
    pub ends: OwnedFd,
    system: Vec<OwnedFd>,
    hooks: Mutex<Weak<Hooks>>,
}

/// The hooks on the node's system calls, which stay for as long as anybody holds them.
pub struct Hooks {
    _links: Vec<OwnedFd>,
}

impl Recipe {
    /// Makes the maps, and has the verifier check the programs.
    pub fn load(&self) -> Result<LayerPrograms> {
        let data = features::read_btf()?;
        let kernel = Types::parse(&data)?;
        let offsets = FileOffsets::resolve(|structure, members| kernel.offset(structure, members))?;
        let cpus = u32::try_from(aya::util::nr_cpus().map_err(|(_, error)| error)?)?;
        let ranks = cpus.clamp(8, 512);
        let size = |name: &str| match name {
            "PLANS" | "PURSES" => Some(self.processes),
            "ENTRIES" => Some(8192 * ranks),
            "COSTS" | "HANDLES" | "RETURNS" => Some(1024 * ranks),
            "FILES" => Some(1024 * ranks.min(32)),
            "RESERVED" => Some(12 * 8 * ranks),
            // Each CPU keeps up to 128 free entries to itself: kernel/bpf/bpf_lru_list.c.
            "NESTS" => Some(160 * ranks),
            _ => None,
        };
        let globals = [
            ("SETTINGS", bytemuck::bytes_of(&self.settings)),
            ("FILE_OFFSETS", bytemuck::bytes_of(&offsets)),
        ];
        let mut object = Object::parse(OBJECT)?;
        let (types, maps) = loader::instantiate(&mut object, globals, &self.shared, size)?;
        let load = |name, kind: Kind| {
            Code::of(&object, name)?
                .load(kind.with_types(types.as_fd()))
                .with_context(|| refused(name))
        };
        Ok(LayerPrograms {
            plans: Table::among(&maps, "PLANS")?,
            purses: Table::among(&maps, "PURSES")?,
            entries: Arena::among(&maps, "ENTRIES")?,
            costs: Table::among(&maps, "COSTS")?,
            files: Table::among(&maps, "FILES")?,
            reserved: Table::among(&maps, "RESERVED")?,
            begins: load("layer_begins", Kind::uprobe(self.has_multi))?,
            ends: load("layer_ends", Kind::uprobe(self.has_multi))?,
            system: HOOKS
                .iter()
                .map(|(name, _)| load(name, Kind::tracepoint()))
                .collect::<Result<_>>()?,
            hooks: Mutex::default(),
        })
    }
}

impl LayerPrograms {
    /// Puts the hooks on system calls in, unless they are.
    pub fn hook_system_calls(&self) -> Result<Arc<Hooks>> {
        let mut known = lock(&self.hooks);
        if let Some(hooks) = known.upgrade() {
            return Ok(hooks);
        }
        let links = self.system.iter().zip(HOOKS).map(|(program, (name, tracepoint))| {
            links::tracepoint(program.as_fd(), tracepoint).with_context(|| refused(name))
        });
        let hooks = Arc::new(Hooks { _links: links.collect::<Result<_>>()? });
        *known = Arc::downgrade(&hooks);
        Ok(hooks)
    }
}
