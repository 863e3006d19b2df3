//! The probes in one process: on Init's exits and Finalize's entry, and for `--exact` on every call.

use crate::{
    discover::{
        code::Code,
        files::{self, ImageKey},
        library::Backing,
        survey::Mapping,
    },
    kernel::{
        closer,
        uprobes::{Attachment, Probe, Prober},
    },
};
use anyhow::{Context, Result};
use ballast_common::{activity::Activity, units::Pid};
use procfs::process::Process;
use std::{
    collections::{BTreeSet, HashSet},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

/// A process gets probes on at most this many places that calls returned to.
const MAX_RETURN_SITES: usize = 256;
/// MPI, its bindings and some tools. More files with entry points than this are not probed.
const MAX_FILES: usize = 16;

pub(super) struct Probes {
    pub(super) fitter: Fitter,
    every_call: bool,
    probed: HashSet<ImageKey>,
    return_sites: HashSet<u64>,
    pub(super) attachments: Vec<Attachment>,
}

impl Probes {
    pub(super) fn new(prober: Arc<Prober>, process: Arc<Process>) -> Self {
        let (probed, return_sites, attachments) = Default::default();
        Self {
            fitter: Fitter { prober, process },
            every_call: false,
            probed,
            return_sites,
            attachments,
        }
    }

    /// Probes every call from now on. If that fails, none is probed.
    pub(super) fn every_call(&mut self, mappings: &[Mapping]) -> Result<()> {
        self.every_call = true;
        self.update(mappings).inspect_err(|_| {
            self.every_call = false;
            self.probed.clear();
            closer::in_background(std::mem::take(&mut self.attachments));
        })
    }

    /// Probes the files with entry points that are new.
    pub(super) fn update(&mut self, mappings: &[Mapping]) -> Result<()> {
        for mapping in mappings.iter().filter(|mapping| mapping.has_entries()) {
            let Backing::Image { key, image, .. } = &mapping.backing else { continue };
            if self.probed.len() >= MAX_FILES || !self.probed.insert(*key) {
                continue;
            }
            // All code is read before any of it gets a breakpoint.
            let source = files::reopen(&self.fitter.process, *key, &mapping.addresses)?;
            let code = Code::new(image, &source)?;
            let mut sites = vec![
                (Probe::InitReturns, code.init_exits()?),
                (Probe::FinalizeCalled, code.entry_sites(|it| it == Activity::FINALIZE)?),
            ];
            if self.every_call {
                let calls = code.call_sites()?;
                sites.extend([(Probe::CallEnds, calls.exits), (Probe::CallBegins, calls.entries)]);
            }
            for (probe, addresses) in sites {
                let program = self.fitter.prober.prepare(probe)?;
                self.attachments.extend(self.fitter.in_file(program, mapping, &addresses)?);
            }
        }
        Ok(())
    }

    /// Some entry points leave by a jump through a pointer. Their callers get the exit probe.
    pub(super) fn return_site(&mut self, address: u64, mappings: &[Mapping]) -> Result<()> {
        if self.return_sites.len() >= MAX_RETURN_SITES || !self.return_sites.insert(address) {
            return Ok(());
        }
        let program = self.fitter.prober.prepare(Probe::CallEnds)?;
        self.attachments.extend(self.fitter.at_address(program, address, mappings)?);
        Ok(())
    }
}

/// Attaches uprobe programs in one process.
#[derive(Clone)]
pub(super) struct Fitter {
    pub(super) prober: Arc<Prober>,
    pub(super) process: Arc<Process>,
}

impl Fitter {
    /// At `addresses`, as the mapping's file numbers them.
    pub(super) fn in_file(
        &self,
        program: BorrowedFd,
        mapping: &Mapping,
        addresses: &BTreeSet<u64>,
    ) -> Result<Option<Attachment>> {
        let geometry = &mapping.image().context("not a file")?.geometry;
        let offsets: Vec<_> = addresses.iter().filter_map(|&it| geometry.offset(it)).collect();
        if offsets.is_empty() {
            return Ok(None);
        }
        let file = files::handle(&self.process, &mapping.addresses)?;
        self.prober
            .attach(program, file.as_fd(), &offsets, Pid(self.process.pid.cast_unsigned()))
            .map(Some)
    }

    /// At an `address` in the process, if the instruction there can take a probe.
    pub(super) fn at_address(
        &self,
        program: BorrowedFd,
        address: u64,
        mappings: &[Mapping],
    ) -> Result<Option<Attachment>> {
        let mapping =
            mappings.iter().find(|it| it.addresses.contains(&address)).context("not code")?;
        let Backing::Image { key, image, bias } = &mapping.backing else { return Ok(None) };
        let (source, site) =
            (files::reopen(&self.process, *key, &mapping.addresses)?, address.wrapping_sub(*bias));
        let can_probe = Code::new(image, &source)?.can_probe(site);
        self.in_file(program, mapping, &can_probe.then_some(site).into_iter().collect())
    }
}
