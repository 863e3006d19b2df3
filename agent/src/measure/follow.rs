//! Follows one process's code: adopts the process once it maps an MPI, probes it, and keeps its
//! unwind tables current.
//!
//! This reads the user's files, so it may block for ever, and runs on a thread of its own. It races
//! `MPI_Init`, so the order of work is: adopt, probe the window's edges, then load tables.

use super::{
    layers::{Watch, outfit::Outfit},
    layout::Published,
    ledger::Admission,
    probes::Probes,
    workshop::{Treatment, Workshop},
};
use crate::{
    discover::{
        identity::Identity,
        image::Image,
        launcher::{Environment, Seat},
        library::Backing,
        proc,
        selection::Selection,
        shared,
        survey::{Mapping, Surveyor},
    },
    kernel::{self, hold::Hold, uprobes::Attachment},
};
use anyhow::{Context, Result};
use ballast_common::{
    event::{Event, Kind},
    layer::Plan,
    sheet,
    units::{KernelPid, Pid},
    unwind::Owner,
    window::{Process, Window},
};
use itertools::Itertools;
use std::{fs::File, sync::Arc};

/// So much `.eh_frame`, some 20 ms of work, is compiled on the chance that its code runs.
const EAGER_BYTES: u64 = 2 << 20;

/// DLB's own library has no sheet to be found.
const SHEET_TRIES: u8 = 100;

/// The problem of a process whose files hang.
pub const HUNG: &str = "some code could not be read, since its file system does not answer";

/// What a follower tells the engine as it works.
pub enum News {
    /// The process is about to be measured.
    Adopted(Box<Admission>),
    /// The kernel had no room for it after all.
    Refused,
    /// Its MPI, which could not be read when it was adopted, now can be.
    Legible,
    /// It has loaded an OpenMP runtime.
    OpenMp,
    /// It uses the DLB library, which keeps its times in this file.
    Sheet(File),
    /// It has modules.
    Watched(Arc<Watch>),
    /// Its figures are worse than they could be, for this reason.
    Problem(String),
}

/// One process's follower.
pub struct Follower {
    workshop: Arc<Workshop>,
    tgid: KernelPid,
    pid: Pid,
    surveyor: Surveyor,
    /// Present once the process is adopted.
    published: Option<Published>,
    probes: Probes,
    /// Present if it has modules.
    outfit: Option<Outfit>,
    place: Option<Arc<()>>,
    /// How many more times to look for a sheet, once the DLB library has been seen.
    sheet_tries: Option<u8>,
    /// Whether it is worth looking again later: a file system hung, or there was no room.
    pub wants_retry: bool,
}

/// The mappings whose tables are loaded while Init runs. A large application maps hundreds of
/// libraries and runs in few, so the rest wait until the kernel meets them.
fn likely_to_run(mappings: &[Mapping]) -> impl Iterator<Item = &Mapping> {
    let mut spent = 0_u64;
    let nearest_first =
        mappings.iter().sorted_by_key(|mapping| mapping.distance.unwrap_or(u32::MAX));
    nearest_first.filter(move |mapping| {
        let eh_frame = mapping.image().and_then(|image| image.geometry.eh_frame.clone());
        let is_open_mp = mapping.image().is_some_and(Image::is_open_mp);
        let is_certain = is_open_mp
            || mapping.owner == Owner::SHARED
            || mapping.distance.is_some_and(|steps| steps <= 1);
        if !is_certain {
            spent =
                spent.saturating_add(eh_frame.map_or(EAGER_BYTES, |range| range.end - range.start));
        }
        is_certain || spent < EAGER_BYTES
    })
}

impl Follower {
    /// Fails if the process is gone.
    pub fn new(workshop: Arc<Workshop>, tgid: KernelPid, pid: Pid) -> Result<Self> {
        let surveyor = Surveyor::new(pid)?;
        let probes = Probes::new(Arc::clone(&workshop.prober), Arc::clone(&surveyor.process));
        Ok(Self {
            workshop,
            tgid,
            pid,
            surveyor,
            published: None,
            probes,
            outfit: None,
            place: None,
            sheet_tries: None,
            wants_retry: false,
        })
    }

    /// The probes that are in the process.
    pub fn into_attachments(self) -> Vec<Attachment> {
        let modules =
            self.outfit.into_iter().flat_map(|mut it| it.take_attachments().collect_vec());
        self.probes.attachments.into_iter().chain(modules).collect()
    }

    /// Whether a module's probes are out, and may come back.
    pub fn is_shedding(&self) -> bool {
        self.outfit.as_ref().is_some_and(Outfit::is_shedding)
    }

    /// Whether the process has the DLB library, and may yet make its sheet.
    pub fn wants_sheet(&self) -> bool {
        self.sheet_tries.is_some_and(|tries| tries > 0)
    }

    fn look_for_sheet(&mut self, mappings: &[Mapping], tell: &dyn Fn(News)) {
        let mut names = mappings.iter().filter_map(|it| it.image()?.soname.as_deref());
        if names.any(|name| name.starts_with("libdlb"))
            && let tries @ 1.. = self.sheet_tries.get_or_insert(SHEET_TRIES)
        {
            let (process, name) = (&self.surveyor.process, format!("/memfd:{} ", sheet::NAME));
            let sheet =
                proc::status(process).ok().and_then(|it| shared::open(process, it.euid, &name));
            *tries = sheet.map(|it| tell(News::Sheet(it))).map_or(*tries - 1, |()| 0);
        }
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
        tracing::trace!("a pass over process {} begins", self.pid);
        let mut hold = None;
        let (maps, tgid) = (Arc::clone(&self.workshop.maps), self.tgid);
        let read_process = || maps.processes.get(&tgid).ok();
        if let Some(outfit) = &mut self.outfit
            && events.iter().any(|event| event.kind == Kind::COSTLY)
            && let Some(process) = read_process()
        {
            outfit.shed(&process)?;
        }
        if !self.has_adopted() {
            (self.wants_retry, self.place) = (false, None);
            if !self.maps_mpi(events)? {
                return Ok(false);
            }
            let identity = Identity::read(&self.surveyor.process, self.tgid)?;
            let treatment = self.workshop.treatment(&identity);
            self.wants_retry = true;
            self.place = Some(self.workshop.take_place(identity.uid, treatment.most_processes)?);
            if treatment.exact || treatment.holds || !treatment.modules.is_empty() {
                let tid = events.last().map_or(self.pid, |event| event.tid);
                hold = Hold::new(tid).inspect_err(|error| tracing::debug!("{error:#}")).ok();
            }
            let is_starting = events.iter().any(|event| event.kind == Kind::MAPPED);
            (self.workshop.herald)(&identity, is_starting);
            self.adopt(identity, treatment, is_starting, tell)?;
        }
        // Libraries that were mapped while the process was being adopted raised no event.
        let mappings = self.surveyor.survey(&self.workshop.library, |_| true)?;
        self.remember_harmless(events, &mappings);
        if !self.may_hold_mpi(&mappings) {
            return Ok(mappings.is_empty() && self.is_alive());
        }
        if self.wants_retry && mappings.iter().any(Mapping::is_mpi) {
            tell(News::Legible);
        }
        self.wants_retry = mappings.iter().any(Mapping::is_hung);
        if mappings.iter().filter_map(Mapping::image).any(Image::is_open_mp) {
            tell(News::OpenMp);
        }
        self.look_for_sheet(&mappings, tell);
        if self.wants_retry {
            tell(News::Problem(HUNG.into()));
        }
        if let Err(error) = self.probes.update(&mappings)
            && self.is_alive()
        {
            tell(News::Problem(format!("some of MPI could not be probed: {error:#}")));
        }
        self.load_tables(&mappings, mappings.iter().filter(|it| it.has_entries()), tell)?;
        if let Some(outfit) = &mut self.outfit {
            let problems = outfit.update(&mappings, events, read_process)?;
            problems.into_iter().filter(|_| self.is_alive()).for_each(|it| tell(News::Problem(it)));
        }
        drop(hold);

        let asked = |kind| events.iter().filter(move |it| it.kind == kind).map(|it| it.address);
        for address in asked(Kind::MISSED_EXIT) {
            if let Err(error) = self.probes.return_site(address, &mappings) {
                tracing::debug!("process {}: no probe at {address:#x}: {error:#}", self.pid);
            }
        }
        let is_urgent =
            |it: &&Mapping| asked(Kind::NO_TABLE).any(|address| it.addresses.contains(&address));
        self.load_tables(&mappings, mappings.iter().filter(is_urgent), tell)?;
        self.load_tables(&mappings, likely_to_run(&mappings), tell)?;
        tracing::trace!("the pass over process {} is done", self.pid);
        Ok(true)
    }

    /// Whether an MPI is among the files that the events are about.
    fn maps_mpi(&mut self, events: &[Event]) -> Result<bool> {
        let wanted = |range: &std::ops::Range<u64>| {
            events.iter().any(|event| event.kind != Kind::MAPPED || range.contains(&event.address))
        };
        let mappings = self.surveyor.survey(&self.workshop.library, wanted)?;
        self.remember_harmless(events, &mappings);
        Ok(self.may_hold_mpi(&mappings))
    }

    fn remember_harmless(&self, events: &[Event], mappings: &[Mapping]) {
        for event in events.iter().filter(|event| event.kind == Kind::MAPPED) {
            let mapping = mappings.iter().find(|it| it.addresses.contains(&event.address));
            let read = mapping.filter(|it| {
                it.inode == event.file.inode
                    && !matches!(it.backing, Backing::Opaque | Backing::Hung)
            });
            if read.is_some_and(|mapping| !mapping.is_mpi()) {
                drop(self.workshop.maps.harmless.insert(&event.file, &0));
            }
        }
    }

    /// Whether the process may hold an MPI. If its files cannot be read, its launcher's word is taken.
    fn may_hold_mpi(&self, mappings: &[Mapping]) -> bool {
        let process = &self.surveyor.process;
        let is_launched = || Seat::of(process, &Environment::of(process)).launcher != Seat::ALONE;
        mappings.iter().any(Mapping::is_mpi)
            || mappings.iter().any(Mapping::is_hung) && is_launched()
    }

    fn adopt(
        &mut self,
        identity: Identity,
        treatment: Treatment,
        is_starting: bool,
        tell: &dyn Fn(News),
    ) -> Result<()> {
        let mappings = self.surveyor.survey(&self.workshop.library, |_| true)?;
        let mut published = Published::new(Arc::clone(&self.workshop.tables), self.tgid);
        published.publish(&mappings)?;
        self.published = Some(published);
        if !is_starting {
            // There is no Init to race, and time without tables would be unknown.
            self.load_tables(&mappings, likely_to_run(&mappings), tell)?;
        }

        // Where probes do the timing, time without them would pass for useful.
        let mut refusal = treatment.refusal;
        let mut probe_cost = None;
        if treatment.exact {
            self.load_tables(&mappings, mappings.iter().filter(|it| it.has_entries()), tell)?;
            match self
                .workshop
                .probe_cost()
                .and_then(|cost| self.probes.every_call(&mappings).map(|()| cost))
            {
                Ok(cost) => probe_cost = Some(cost),
                Err(error) => refusal = Some(format!("its calls could not be probed: {error:#}")),
            }
        }
        let adopted = kernel::now();
        tracing::debug!("process {} is {:?}", self.pid, identity.seat);
        tell(News::Adopted(Box::new(Admission {
            identity,
            adopted,
            is_starting,
            open_mp: false,
            budget: treatment.budget,
            probe_cost,
            unseen: !mappings.iter().any(Mapping::is_mpi) && mappings.iter().any(Mapping::is_hung),
        })));
        if let Some(refusal) = refusal {
            tell(News::Problem(format!("only samples were used, since {refusal}")));
        }
        if !treatment.modules.is_empty() {
            let plan = Plan {
                is_late: (!is_starting).into(),
                is_unbounded: treatment.exact.into(),
                ..Plan::default()
            };
            match self.equip(treatment.modules, plan) {
                Ok(watch) => tell(News::Watched(watch)),
                Err(error) => tell(News::Problem(format!("no module was used: {error:#}"))),
            }
        }
        let window = Window { start: adopted, ..Window::default() };
        let process =
            Process { adopted, window, exact: probe_cost.is_some().into(), ..Process::default() };
        self.workshop
            .maps
            .processes
            .insert(&self.tgid, &process)
            .inspect_err(|_| tell(News::Refused))
    }

    fn equip(&mut self, modules: Selection, plan: Plan) -> Result<Arc<Watch>> {
        let plan = Plan { probe_cost: self.workshop.probe_cost()?.exit, ..plan };
        let place = (self.probes.fitter.clone(), self.tgid);
        let outfit = Outfit::new(self.workshop.bench()?, modules, place, plan)?;
        Ok(Arc::clone(&self.outfit.insert(outfit).watch))
    }

    fn load_tables<'a>(
        &mut self,
        mappings: &[Mapping],
        wanted: impl Iterator<Item = &'a Mapping>,
        tell: &dyn Fn(News),
    ) -> Result<()> {
        let published = self.published.as_mut().context("the process is not adopted")?;
        for mapping in wanted {
            if let Err(error) = published.load(mapping, &self.surveyor.process) {
                tell(News::Problem(format!("a library has no unwind table: {error:#}")));
            }
        }
        published.publish(mappings)
    }
}
