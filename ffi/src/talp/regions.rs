//! A process's regions. Their times are on its sheet, and the program reads copies in `dlb_monitor_t`.

use super::lane;
use crate::{
    abi::types::Monitor,
    code::{Answer, Code},
};
use ballast_common::{
    segment::Text,
    sheet::{self, GLOBAL, NAME_BYTES, Region, Sheet},
    talp::Times,
    units::Nanos,
};
use std::{
    collections::HashMap,
    ffi::CString,
    sync::atomic::Ordering::{Relaxed, Release},
};
use zerocopy::FromZeros;

/// A region, as the program names it.
#[derive(Clone, Copy)]
pub(crate) enum Handle {
    Global,
    LastOpen,
    Number(usize),
}

struct Entry {
    monitor: &'static Monitor,
    meters: &'static Region,
    name: String,
    is_selected: bool,
    /// The time that it had been open for when it was last stopped.
    closed: Nanos,
}

pub(crate) struct Regions {
    sheet: &'static Sheet,
    entries: Vec<Entry>,
    by_name: HashMap<Vec<u8>, usize>,
    /// In the order in which they were started.
    open: Vec<usize>,
    unnamed: u32,
    /// `--talp-region-select`.
    selection: String,
    cpus: usize,
}

fn is_selected(selection: &str, name: &str) -> bool {
    let (list, includes) = selection
        .strip_prefix("exclude:")
        .map_or((selection.trim_start_matches("include:"), true), |list| (list, false));
    let names = |word: &str| {
        word == "all" || word == name || name == GLOBAL && word.eq_ignore_ascii_case(GLOBAL)
    };
    selection.is_empty() || list.split(',').any(names) == includes
}

impl Regions {
    /// With the global region open. The process has so many `cpus`.
    pub(super) fn new(sheet: &'static Sheet, selection: &str, cpus: usize) -> Self {
        let (entries, by_name, open, unnamed) = Default::default();
        let mut regions =
            Self { sheet, entries, by_name, open, unnamed, selection: selection.into(), cpus };
        regions.register(Some(GLOBAL.as_bytes()));
        let _ = regions.start(Handle::Global);
        regions
    }

    /// The region `name`, which is made if need be. One without a name is always new.
    pub(crate) fn register(&mut self, name: Option<&[u8]>) -> Option<&'static Monitor> {
        let name = match name.map(Text::<NAME_BYTES>::cut).filter(|it| !it.is_empty()) {
            Some(name) if name.eq_ignore_ascii_case(b"all") => return None,
            Some(name) if name.eq_ignore_ascii_case(GLOBAL.as_bytes()) => GLOBAL.into(),
            Some(name) => name.to_vec(),
            None => {
                self.unnamed += 1;
                format!("Anonymous Region {}", self.unnamed).into_bytes()
            }
        };
        let number = *self.by_name.entry(name.clone()).or_insert(self.entries.len());
        if number == self.entries.len() {
            if number == sheet::REGIONS {
                crate::warn(format_args!(
                    "only the first {number} regions can be seen from outside the process"
                ));
            }
            let meters = self
                .sheet
                .regions
                .get(number)
                .unwrap_or_else(|| Box::leak(Box::new(Region::new_zeroed())));
            meters.meters.iter().for_each(sheet::Meter::clear);
            meters.count.store(0, Relaxed);
            meters.name.set(&name);
            self.sheet.head.regions.store(number as u64 + 1, Release);
            let text = meters.name.text();
            let monitor = Monitor::new(CString::new(name).ok()?, number, self.cpus);
            self.entries.push(Entry {
                monitor,
                meters,
                is_selected: is_selected(&self.selection, &text),
                name: text,
                closed: Nanos::ZERO,
            });
        }
        Some(self.entries[number].monitor)
    }

    #[inline]
    fn number(&self, handle: Handle) -> Result<usize, Code> {
        let number = match handle {
            Handle::Global => Some(0),
            Handle::LastOpen => self.open.last().copied(),
            Handle::Number(number) => Some(number).filter(|it| *it < self.entries.len()),
        };
        number.ok_or(Code::NO_ENTRY)
    }

    /// A handle that goes on meaning the same region.
    pub(super) fn settled(&self, handle: Handle) -> Result<Handle, Code> {
        self.number(handle).map(Handle::Number)
    }

    /// The totals now, for a thread that takes part.
    #[inline]
    fn totals(&self) -> Result<[u64; 4], Code> {
        lane::with(|thread| {
            if thread.is_observer.get() {
                return Err(Code::DENIED);
            }
            thread.lane();
            Ok(sheet::totals(lane::all(self.sheet), thread.now()))
        })
    }

    #[inline]
    fn show(&self, number: usize, totals: [u64; 4]) {
        let Entry { monitor, meters, closed, .. } = &self.entries[number];
        monitor.show(
            Times { elapsed_ns: *closed, ..meters.times(totals) },
            lane::all(self.sheet).len(),
        );
    }

    #[inline]
    pub(crate) fn start(&mut self, handle: Handle) -> Answer {
        let (totals, number) = (self.totals()?, self.number(handle)?);
        let entry = &self.entries[number];
        if entry.meters.meters[0].runs() || !entry.is_selected {
            return Ok(Code::NO_UPDATE);
        }
        entry
            .meters
            .meters
            .iter()
            .zip(totals)
            .for_each(|(meter, total)| _ = meter.set(true, total));
        entry.monitor.show_span(Some(Nanos(totals[0])), Nanos::ZERO);
        self.open.push(number);
        Ok(Code::SUCCESS)
    }

    #[inline]
    pub(crate) fn stop(&mut self, handle: Handle) -> Answer {
        let (totals, number) = (self.totals()?, self.number(handle)?);
        let Some(place) = self.open.iter().rposition(|it| *it == number) else {
            return Ok(Code::NO_UPDATE);
        };
        let entry = &mut self.entries[number];
        entry
            .meters
            .meters
            .iter()
            .zip(totals)
            .for_each(|(meter, total)| _ = meter.set(false, total));
        sheet::add(&entry.meters.count, 1);
        entry.closed = Nanos(entry.meters.meters[0].read(totals[0]));
        entry.monitor.show_span(None, Nanos(totals[0]));
        self.open.iter().for_each(|open| self.show(*open, totals));
        self.open.remove(place);
        Ok(Code::SUCCESS)
    }

    pub(crate) fn reset(&mut self, handle: Handle) -> Answer {
        let number = self.number(handle)?;
        self.open.retain(|it| *it != number);
        let entry = &mut self.entries[number];
        entry.meters.meters.iter().for_each(sheet::Meter::clear);
        entry.meters.count.store(0, Relaxed);
        entry.closed = Nanos::ZERO;
        entry.monitor.reset();
        Ok(Code::SUCCESS)
    }

    /// Brings the program's copies of the open regions up to date.
    pub(crate) fn update(&self) -> Answer {
        let totals = self.totals()?;
        self.open.iter().for_each(|open| self.show(*open, totals));
        Ok(Code::SUCCESS)
    }

    pub(super) fn stop_all(&mut self) {
        while self.stop(Handle::LastOpen) == Ok(Code::SUCCESS) {}
    }

    /// A region's name, its times so far, and how often it was reset.
    pub(super) fn read(&self, handle: Handle) -> Result<(String, Times, u64), Code> {
        let Entry { name, meters, monitor, .. } = &self.entries[self.number(handle)?];
        let totals = sheet::totals(lane::all(self.sheet), lane::with(lane::Thread::now));
        Ok((name.clone(), meters.times(totals), monitor.resets()))
    }

    /// Those that are to be reported.
    pub(super) fn selected(&self) -> impl Iterator<Item = Handle> {
        self.entries
            .iter()
            .enumerate()
            .filter(|(_, it)| it.is_selected)
            .map(|(number, _)| Handle::Number(number))
    }

    /// How many threads are measured.
    pub(super) fn threads(&self) -> u64 {
        lane::all(self.sheet).len().max(1) as u64
    }
}
