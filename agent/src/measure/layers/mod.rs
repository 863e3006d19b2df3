//! The modules that time calls one by one. [`outfit`] keeps their probes in a process, and within
//! their budget; [`rows`] turns what the kernel has counted into a record's sections.

pub(super) mod outfit;
pub(super) mod rows;

use crate::{
    discover::{
        calls::Calls,
        files::ImageKey,
        memo::Memo,
        selection::{Definition, Selection},
    },
    kernel::layers::LayerPrograms,
    lock,
};
use ballast_common::{
    layer::{LAYERS, Layer},
    units::Nanos,
};
use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

/// What all processes with modules share.
pub struct Bench {
    programs: LayerPrograms,
    found: Memo<(ImageKey, Layer, Option<Definition>), Calls>,
    last_watch: AtomicU32,
    /// Whether a watch has ended since one last began, and may have left rows.
    has_litter: AtomicBool,
    /// The watches whose rows are still wanted.
    live: Mutex<HashSet<u32>>,
}

impl Bench {
    pub(super) fn new(programs: LayerPrograms) -> Self {
        let (found, last_watch, has_litter, live) = Default::default();
        Self { programs, found, last_watch, has_litter, live }
    }
}

/// When one layer of one process was switched off.
#[derive(Clone, Copy, Debug, Default)]
struct Gaps {
    /// The length of those that are over.
    past: Nanos,
    /// The start of the one that it is in.
    since: Option<Nanos>,
    /// The epoch of its probes, which is one that never was while they are out.
    epoch: u16,
}

/// What the follower knows, and the reader of the rows needs.
#[derive(Debug, Default)]
struct Legend {
    /// The name and the category of each function.
    functions: Vec<(String, String)>,
    gaps: [Gaps; LAYERS],
    /// What a user's module names and the process lacks, so far.
    lacks: Vec<String>,
}

/// One process's modules. Its rows are deleted once nobody holds this.
pub struct Watch {
    bench: Arc<Bench>,
    id: u32,
    selection: Selection,
    legend: Mutex<Legend>,
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "watch {}", self.id)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&self.bench.live).remove(&self.id);
        self.bench.has_litter.store(true, Ordering::Relaxed);
        self.bench.programs.purses.remove(&self.id);
    }
}
