//! What all followers share: the files that have been read, the kernel's tables, and the policy.

use super::{layers::Bench, layout::Tables};
use crate::{
    discover::{identity::Identity, library::Library, memo::Memo, selection::Selection},
    kernel::{
        layers::Recipe,
        maps::Maps,
        probe_cost::{self, ProbeCost},
        uprobes::{Attachment, Prober},
    },
    lock,
};
use anyhow::{Result, ensure};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

/// How one process is to be measured.
#[derive(Clone, Debug)]
pub struct Treatment {
    /// Whether every call is probed.
    pub exact: bool,
    /// The modules whose calls are.
    pub modules: Selection,
    /// Whether it is kept still until it is set up.
    pub holds: bool,
    /// Why calls are not probed, if that was asked for.
    pub refusal: Option<String>,
    /// The share of its time that samples may take.
    pub budget: f64,
    /// How many of its user's processes may be measured at once.
    pub most_processes: usize,
}

/// Decides each process's treatment. It may block.
pub type Policy = Box<dyn Fn(&Identity) -> Treatment + Send + Sync>;

/// Hears of each process just before it is adopted, and whether it is starting. It may block.
pub type Herald = Box<dyn Fn(&Identity, bool) + Send + Sync>;

/// What all followers share.
pub struct Workshop {
    /// The files that have been read.
    pub library: Arc<Library>,
    pub(super) tables: Arc<Tables>,
    pub(super) maps: Arc<Maps>,
    pub(super) prober: Arc<Prober>,
    policy: Policy,
    pub(super) herald: Herald,
    /// Each adopted process holds a reference to its user's.
    shares: Mutex<HashMap<u32, Arc<()>>>,
    probe_cost: Memo<(), ProbeCost>,
    recipe: Arc<Recipe>,
    bench: Memo<(), Bench>,
    /// Probes that are no longer wanted.
    pub retired: Mutex<Vec<Attachment>>,
}

impl Workshop {
    /// A workshop that has read nothing yet.
    pub fn new(
        maps: Arc<Maps>,
        prober: Arc<Prober>,
        recipe: Arc<Recipe>,
        policy: Policy,
        herald: Herald,
    ) -> Self {
        let (library, shares, probe_cost, bench, retired) = Default::default();
        Self {
            library,
            tables: Arc::new(Tables::new(Arc::clone(&maps))),
            maps,
            prober,
            policy,
            herald,
            shares,
            probe_cost,
            recipe,
            bench,
            retired,
        }
    }

    pub(super) fn treatment(&self, identity: &Identity) -> Treatment {
        (self.policy)(identity)
    }

    /// One of the `most` places that a user has, held until it is dropped.
    pub(super) fn take_place(&self, uid: u32, most: usize) -> Result<Arc<()>> {
        let mut shares = lock(&self.shares);
        shares.retain(|_, share| Arc::strong_count(share) > 1);
        let share = shares.entry(uid).or_default();
        ensure!(Arc::strong_count(share) <= most, "user {uid} has more than {most} MPI processes");
        Ok(Arc::clone(share))
    }

    /// What call probes cost here. The first caller measures it.
    pub fn probe_cost(&self) -> Result<ProbeCost> {
        let measure = || {
            let (cost, attachments) = probe_cost::measure(&self.prober)?;
            lock(&self.retired).extend(attachments);
            Ok(cost)
        };
        self.probe_cost.get_or_make((), measure).map(|cost| *cost)
    }

    /// What modules need. The first caller loads it.
    pub fn bench(&self) -> Result<Arc<Bench>> {
        self.bench.get_or_make((), || self.recipe.load().map(Bench::new))
    }

    /// Drops the files and tables that no process uses.
    pub fn forget_unused(&self) {
        self.bench.forget_unused();
        self.tables.forget_unused();
        self.library.images.forget_unused();
    }
}
