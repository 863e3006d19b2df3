//! Follows one process's code: adopts the process once it maps an MPI, probes it, and keeps its
//! unwind tables current.
//!
//! This reads the user's files, so it may block for ever, and runs on a thread of its own. It races
//! `MPI_Init`, so the order of work is: adopt, probe the window's edges, then load tables.

use super::{
    layout::{Published, Tables},
    ledger::Identity,
};
use crate::{
    discover::{
        code::Code,
        launcher::Seat,
        survey::{Backing, ImageKey, Library, Mapping, Surveyor},
    },
    kernel::{
        self,
        hold::Hold,
        maps::Maps,
        uprobes::{Attachment, Probe, Prober},
    },
};
use anyhow::{Context, Result};
use ballast_common::{
    activity::Activity,
    event::{Event, Kind},
    units::{KernelPid, Pid},
    unwind::Owner,
    window::{Process, Window},
};
use itertools::Itertools;
use std::{
    collections::{BTreeSet, HashSet},
    os::fd::AsFd,
    sync::Arc,
};

/// A process gets probes on at most this many places that calls returned to.
const MAX_RETURN_SITES: usize = 256;
/// So much `.eh_frame`, some 20 ms of work, is compiled on the chance that its code runs.
const EAGER_BYTES: u64 = 2 << 20;

/// How much of a process is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probing {
    /// Init and Finalize.
    Window,
    /// Every call.
    Exact,
}

/// What all followers share.
pub struct Workshop {
    /// The files that have been read.
    pub library: Library,
    tables: Arc<Tables>,
    maps: Arc<Maps>,
    prober: Arc<Prober>,
}

impl Workshop {
    /// A workshop that has read nothing yet.
    pub fn new(maps: Arc<Maps>, prober: Arc<Prober>) -> Self {
        Self {
            library: Library::default(),
            tables: Arc::new(Tables::new(Arc::clone(&maps))),
            maps,
            prober,
        }
    }
}

/// What a follower tells the engine as it works.
pub enum News {
    /// The process is about to be measured.
    Adopted(Box<Identity>),
    /// Its figures are worse than they could be, for this reason.
    Problem(String),
}

/// One process's follower.
pub struct Follower {
    workshop: Arc<Workshop>,
    tgid: KernelPid,
    pid: Pid,
    probing: Probing,
    surveyor: Surveyor,
    /// Present once the process is adopted.
    published: Option<Published>,
    probed: HashSet<ImageKey>,
    return_sites: HashSet<u64>,
    /// The probes that are in the process.
    pub attachments: Vec<Attachment>,
}

fn has_entries(mapping: &Mapping) -> bool {
    mapping.image().is_some_and(|image| !image.functions.is_empty())
}

/// The mappings whose tables are loaded while Init runs. A large application maps hundreds of
/// libraries and runs in few, so the rest wait until the kernel meets them.
fn likely_to_run(mappings: &[Mapping]) -> impl Iterator<Item = &Mapping> {
    let mut spent = 0_u64;
    let nearest_first =
        mappings.iter().sorted_by_key(|mapping| mapping.distance.unwrap_or(u32::MAX));
    nearest_first.filter(move |mapping| {
        let eh_frame = mapping.image().and_then(|image| image.geometry.eh_frame.clone());
        let is_certain =
            mapping.owner == Owner::SHARED || mapping.distance.is_some_and(|steps| steps <= 1);
        if !is_certain {
            spent =
                spent.saturating_add(eh_frame.map_or(EAGER_BYTES, |range| range.end - range.start));
        }
        is_certain || spent < EAGER_BYTES
    })
}

impl Follower {
    /// Fails if the process is gone.
    pub fn new(
        workshop: Arc<Workshop>,
        tgid: KernelPid,
        pid: Pid,
        probing: Probing,
    ) -> Result<Self> {
        Ok(Self {
            workshop,
            tgid,
            pid,
            probing,
            surveyor: Surveyor::new(pid)?,
            published: None,
            probed: HashSet::new(),
            return_sites: HashSet::new(),
            attachments: Vec::new(),
        })
    }

    /// Whether the process has been adopted.
    pub fn has_adopted(&self) -> bool {
        self.published.is_some()
    }

    /// Whether the process still runs. One whose first thread has exited shows no memory.
    pub fn is_alive(&self) -> bool {
        self.surveyor.process.stat().is_ok_and(|stat| stat.vsize > 0 || stat.num_threads > 1)
    }

    /// Acts on the kernel's `events`, and says whether the process holds an MPI.
    pub fn pass(&mut self, events: &[Event], tell: &dyn Fn(News)) -> Result<bool> {
        let mut hold = None;
        if !self.has_adopted() {
            if !self.maps_mpi(events)? {
                return Ok(false);
            }
            if self.probing == Probing::Exact {
                let tid = events.last().map_or(self.pid, |event| event.tid);
                hold = Hold::new(tid).inspect_err(|error| tracing::debug!("{error:#}")).ok();
            }
            self.adopt(tell)?;
        }
        // Libraries that were mapped while the process was being adopted raised no event.
        let mappings = self.surveyor.survey(&self.workshop.library, |_| true)?;
        self.remember_harmless(events, &mappings);
        if !mappings.iter().any(Mapping::is_mpi) {
            return Ok(mappings.is_empty() && self.is_alive());
        }
        if let Err(error) = self.probe(&mappings)
            && self.is_alive()
        {
            tell(News::Problem(format!("some of MPI could not be probed: {error:#}")));
        }
        self.load_tables(&mappings, mappings.iter().filter(|it| has_entries(it)), tell)?;
        drop(hold);

        let asked = |kind| events.iter().filter(move |it| it.kind == kind).map(|it| it.address);
        for address in asked(Kind::MISSED_EXIT) {
            if let Err(error) = self.probe_return_site(address, &mappings) {
                tracing::debug!("process {}: no probe at {address:#x}: {error:#}", self.pid);
            }
        }
        let is_urgent =
            |it: &&Mapping| asked(Kind::NO_TABLE).any(|address| it.addresses.contains(&address));
        self.load_tables(&mappings, mappings.iter().filter(is_urgent), tell)?;
        self.load_tables(&mappings, likely_to_run(&mappings), tell)?;
        Ok(true)
    }

    /// Whether an MPI is among the files that the events are about.
    fn maps_mpi(&mut self, events: &[Event]) -> Result<bool> {
        let wanted = |range: &std::ops::Range<u64>| {
            events.iter().any(|event| event.kind != Kind::MAPPED || range.contains(&event.address))
        };
        let mappings = self.surveyor.survey(&self.workshop.library, wanted)?;
        self.remember_harmless(events, &mappings);
        Ok(mappings.iter().any(Mapping::is_mpi))
    }

    fn remember_harmless(&self, events: &[Event], mappings: &[Mapping]) {
        for event in events.iter().filter(|event| event.kind == Kind::MAPPED) {
            let mapping = mappings.iter().find(|it| it.addresses.contains(&event.address));
            let read = mapping.filter(|it| {
                it.inode == event.file.inode && !matches!(it.backing, Backing::Opaque)
            });
            if read.is_some_and(|mapping| !mapping.is_mpi()) {
                drop(self.workshop.maps.harmless.insert(&event.file, &0));
            }
        }
    }

    fn adopt(&mut self, tell: &dyn Fn(News)) -> Result<()> {
        let mut identity =
            Identity::read(&self.surveyor.process, self.tgid, Seat::of(&self.surveyor.process))?;
        let mappings = self.surveyor.survey(&self.workshop.library, |_| true)?;
        let mut published = Published::new(Arc::clone(&self.workshop.tables), self.tgid);
        published.publish(&mappings)?;
        self.published = Some(published);

        // Where probes do the timing, time without them would pass for useful.
        let mut problem = None;
        if self.probing == Probing::Exact {
            let ready = self
                .load_tables(&mappings, mappings.iter().filter(|it| has_entries(it)), tell)
                .and_then(|()| self.probe(&mappings));
            if let Err(error) = ready {
                self.probing = Probing::Window;
                kernel::closer::in_background(std::mem::take(&mut self.attachments));
                self.probed.clear();
                problem =
                    Some(format!("it was sampled, since its calls could not be probed: {error:#}"));
            }
        }
        identity.adopted = kernel::now();
        let process = Process {
            adopted: identity.adopted,
            window: Window { start: identity.adopted, ..Window::default() },
            exact: (self.probing == Probing::Exact).into(),
            ..Process::default()
        };
        tracing::debug!("process {} is {:?}", self.pid, identity.seat);
        tell(News::Adopted(Box::new(identity)));
        problem.map(News::Problem).into_iter().for_each(tell);
        self.workshop.maps.processes.insert(&self.tgid, &process)
    }

    fn load_tables<'a>(
        &mut self,
        mappings: &[Mapping],
        wanted: impl Iterator<Item = &'a Mapping>,
        tell: &dyn Fn(News),
    ) -> Result<()> {
        let published = self.published.as_mut().context("the process is not adopted")?;
        for mapping in wanted {
            if let Err(error) = published.load(mapping, &self.surveyor) {
                tell(News::Problem(format!("a library has no unwind table: {error:#}")));
            }
        }
        published.publish(mappings)
    }

    /// Probes the files with entry points that are new.
    fn probe(&mut self, mappings: &[Mapping]) -> Result<()> {
        for mapping in mappings.iter().filter(|mapping| has_entries(mapping)) {
            let Backing::Image { key, image, .. } = &mapping.backing else { continue };
            if !self.probed.insert(*key) {
                continue;
            }
            let source = self.surveyor.open(*key, &mapping.addresses)?;
            let code = Code::new(image, &source)?;
            self.attach(Probe::InitReturns, mapping, &code.init_exits()?)?;
            self.attach(
                Probe::FinalizeCalled,
                mapping,
                &code.entry_sites(|it| it == Activity::FINALIZE)?,
            )?;
            if self.probing == Probing::Exact {
                let sites = code.call_sites()?;
                self.attach(Probe::CallEnds, mapping, &sites.exits)?;
                self.attach(Probe::CallBegins, mapping, &sites.entries)?;
            }
        }
        Ok(())
    }

    /// Some entry points leave by a jump through a pointer. Their callers get the exit probe.
    fn probe_return_site(&mut self, address: u64, mappings: &[Mapping]) -> Result<()> {
        if self.return_sites.len() >= MAX_RETURN_SITES || !self.return_sites.insert(address) {
            return Ok(());
        }
        let mapping =
            mappings.iter().find(|it| it.addresses.contains(&address)).context("not code")?;
        let Backing::Image { key: key @ ImageKey::File(..), image, bias } = &mapping.backing else {
            return Ok(());
        };
        let (source, site) =
            (self.surveyor.open(*key, &mapping.addresses)?, address.wrapping_sub(*bias));
        if Code::new(image, &source)?.can_probe(site) {
            self.attach(Probe::CallEnds, mapping, &[site].into())?;
        }
        Ok(())
    }

    fn attach(&mut self, probe: Probe, mapping: &Mapping, addresses: &BTreeSet<u64>) -> Result<()> {
        let geometry = &mapping.image().context("not a file")?.geometry;
        let offsets: Vec<_> =
            addresses.iter().filter_map(|&address| geometry.offset(address)).collect();
        if !offsets.is_empty() {
            let file = self.surveyor.handle(&mapping.addresses)?;
            self.attachments.push(self.workshop.prober.attach(
                probe,
                file.as_fd(),
                &offsets,
                self.pid,
            )?);
        }
        Ok(())
    }
}
