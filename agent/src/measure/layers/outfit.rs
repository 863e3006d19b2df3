//! The modules' probes in one process. A layer whose probes cost too much is taken out, and comes
//! back once the time since has paid for them.

use super::{Bench, Gaps, Watch};
use crate::{
    discover::{
        calls::{self, Call, Calls},
        files::{self, ImageKey},
        library::Backing,
        selection::{Definition, Selected, Selection},
        survey::Mapping,
    },
    kernel::{self, closer, layers::Hooks, maps::Run, uprobes::Attachment},
    lock,
    measure::probes::Fitter,
};
use anyhow::{Context, Result};
use ballast_common::{
    event::{Event, Kind},
    layer::{
        Entry, Key, Layer, Plan, Purse,
        tally::{File, OBJECT_OVERFLOW, OVERFLOW, UNNAMED},
    },
    units::{KernelPid, Nanos},
    window::{Evidence, Process, Window},
};
use bytemuck::Zeroable;
use itertools::Itertools;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering},
};
use wildmatch::WildMatch;

/// One layer gets probes on at most this many places that calls return to.
const MAX_RETURN_SITES: usize = 1024;
/// A module's functions are looked for in this many files of one process.
const MAX_FILES: usize = 32;

/// One module's functions in one file.
struct Found {
    calls: Arc<Calls>,
    /// The number of the first of them.
    first: u16,
}

/// The probes that one layer has in.
#[derive(Default)]
struct Fitted {
    files: HashSet<ImageKey>,
    return_sites: usize,
    attachments: Vec<Attachment>,
    _hooks: Option<Arc<Hooks>>,
}

pub(in crate::measure) struct Outfit {
    pub(in crate::measure) watch: Arc<Watch>,
    fitter: Fitter,
    tgid: KernelPid,
    plan: Plan,
    entries: (Vec<Entry>, Option<Run>),
    /// `None` where the file could not be used.
    found: HashMap<(Layer, ImageKey), Option<Found>>,
    fitted: BTreeMap<Layer, Fitted>,
}

/// For how long a layer stays out at least, after its `epoch`. Putting probes in and taking them out
/// costs the job too, and is in no purse.
fn rest(epoch: u16) -> Nanos {
    Nanos::millis(2000 << epoch.min(4))
}

/// Whether `module` has functions in this mapping's file.
fn holds(mapping: &Mapping, module: Selected) -> bool {
    let Some(image) = mapping.image() else { return false };
    module.definition.map_or(image.layers & module.layer.bit() != 0, |definition| {
        let names = || image.soname.iter().chain(&mapping.file_name);
        definition
            .libraries
            .iter()
            .any(|pattern| names().any(|it| WildMatch::new(pattern).matches(it)))
    })
}

impl Outfit {
    /// `plan` holds the terms, and no entries yet.
    pub(in crate::measure) fn new(
        bench: Arc<Bench>,
        selection: Selection,
        (fitter, tgid): (Fitter, KernelPid),
        plan: Plan,
    ) -> Result<Self> {
        if bench.has_litter.swap(false, Ordering::Relaxed) {
            bench.read()?;
        }
        let id = bench.last_watch.fetch_add(1, Ordering::Relaxed);
        lock(&bench.live).insert(id);
        let watch = Arc::new(Watch { bench, id, selection, legend: std::sync::Mutex::default() });
        let programs = &watch.bench.programs;
        programs.purses.insert(&id, &Purse::default())?;
        for module in watch.selection.modules().filter(|it| it.definition.is_none()) {
            for row in [OVERFLOW, OBJECT_OVERFLOW, UNNAMED] {
                let key = Key { watch: id, layer: module.layer.0.into(), id: row };
                programs.reserved.insert(&key, &File::zeroed())?;
            }
        }
        let (entries, found, fitted) = Default::default();
        Ok(Self { watch, fitter, tgid, plan: Plan { watch: id, ..plan }, entries, found, fitted })
    }

    /// Whether a layer is waiting to come back.
    pub(in crate::measure) fn is_shedding(&self) -> bool {
        self.fitted.len() < self.watch.selection.modules().count()
    }

    /// Gives up the probes.
    pub(in crate::measure) fn take_attachments(&mut self) -> impl Iterator<Item = Attachment> {
        std::mem::take(&mut self.fitted).into_values().flat_map(|it| it.attachments)
    }

    /// Takes out the layers that cost too much. That needs no file, and cannot wait.
    pub(in crate::measure) fn shed(&mut self, process: &Process) -> Result<()> {
        let (programs, now) = (&self.watch.bench.programs, kernel::now());
        let purse = programs.purses.get(&self.watch.id)?;
        let is_costly =
            |layer: &Layer, _: &mut _| purse.is_overdrawn(*layer, now - process.adopted);
        let costly = self.fitted.extract_if(.., is_costly).collect_vec();
        self.plan.active &= !costly.iter().fold(0, |bits, (layer, _)| bits | layer.bit());
        programs.plans.insert(&self.tgid, &self.plan)?;
        for (layer, fitted) in costly {
            let gaps = &mut lock(&self.watch.legend).gaps[layer.index()];
            (gaps.since, gaps.epoch) = (Some(now), 0);
            closer::in_background(fitted.attachments);
        }
        Ok(())
    }

    /// Puts in the probes that are missing, and gives the problems that it met.
    pub(in crate::measure) fn update(
        &mut self,
        mappings: &[Mapping],
        events: &[Event],
        read_process: impl Fn() -> Option<Process>,
    ) -> Result<Vec<String>> {
        let Some(Process { window, adopted, .. }) = read_process() else { return Ok(Vec::new()) };
        let (watch, mut problems) = (Arc::clone(&self.watch), Vec::new());
        let purse = watch.bench.programs.purses.get(&watch.id)?;
        let has_recovered = purse.has_recovered(kernel::now() - adopted);
        for module in watch.selection.modules() {
            let epoch = self.plan.epochs[module.layer.index()];
            let since = lock(&watch.legend).gaps[module.layer.index()].since.unwrap_or_default();
            let is_wanted = epoch == 0 || has_recovered && kernel::now() - since >= rest(epoch);
            let files =
                mappings.iter().filter(|it| holds(it, module)).take(MAX_FILES).collect_vec();
            let title = format!("module {}", module.name);
            let mut has_news = false;
            for mapping in &files {
                match self.find(mapping, module) {
                    Ok(is_news) => has_news |= is_news,
                    Err(error) => {
                        problems.push(format!("{title} is not measured in a library: {error:#}"));
                    }
                }
            }
            self.publish(mappings)?;
            if !window.is_open() || !(is_wanted || self.fitted.contains_key(&module.layer)) {
                continue;
            }
            if let Err(error) = self.fit(module.layer, &files, &window) {
                problems.push(format!("{title} could not be probed: {error:#}"));
            }
            if has_news && read_process().is_some_and(|it| it.window.init == Evidence::PROBE) {
                problems.push(format!(
                    "{title} was loaded after MPI_Init, and its first calls may be missing"
                ));
            }
        }
        for event in events.iter().filter(|it| it.kind == Kind::RETURNS_TO) {
            let (layer, address) = (Layer((event.address >> 56) as u8), event.address << 8 >> 8);
            if let Some(fitted) =
                self.fitted.get_mut(&layer).filter(|it| it.return_sites < MAX_RETURN_SITES)
            {
                fitted.return_sites += 1;
                let probe =
                    self.fitter.at_address(watch.bench.programs.ends.as_fd(), address, mappings);
                fitted.attachments.extend(probe.ok().flatten());
            }
        }
        lock(&watch.legend).lacks =
            watch.selection.modules().flat_map(|it| self.lacks(it)).collect();
        Ok(problems)
    }

    /// Reads `module`'s functions from a file, and says whether they are news.
    fn find(&mut self, mapping: &Mapping, module: Selected) -> Result<bool> {
        let Backing::Image { key, image, .. } = &mapping.backing else { return Ok(false) };
        if self.found.contains_key(&(module.layer, *key)) {
            return Ok(false);
        }
        let slot = self.found.entry((module.layer, *key)).or_default();
        let calls = self.watch.bench.found.get_or_make(
            (*key, module.layer, module.definition.cloned()),
            || {
                let source = files::reopen(&self.fitter.process, *key, &mapping.addresses)?;
                calls::find(image, &source, module.layer, module.definition)
            },
        )?;
        let names = &mut lock(&self.watch.legend).functions;
        u16::try_from(names.len() + calls.functions.len())
            .context("there are too many functions")?;
        let first = u16::try_from(names.len())?;
        names.extend(calls.functions.iter().map(|it| (it.name.clone(), it.category.clone())));
        Ok(!slot.insert(Found { calls, first }).calls.functions.is_empty())
    }

    /// Tells the kernel where the functions are now.
    fn publish(&mut self, mappings: &[Mapping]) -> Result<()> {
        let mut entries = Vec::new();
        for mapping in mappings {
            let Backing::Image { key, bias, .. } = &mapping.backing else { continue };
            let found =
                self.found.iter().filter(|it| it.0.1 == *key).filter_map(|it| it.1.as_ref());
            let functions = found.flat_map(|it| it.calls.functions.iter().zip(it.first..));
            entries.extend(
                functions
                    .map(|(it, function)| Entry {
                        address: bias.wrapping_add(it.entry),
                        function,
                        meaning: it.meaning,
                    })
                    .filter(|it| mapping.addresses.contains(&it.address)),
            );
        }
        // A function that two modules name belongs to the first.
        entries.sort_by_key(|it| (it.address, it.meaning.layer));
        entries.dedup_by_key(|it| it.address);
        if entries != self.entries.0 {
            let programs = &self.watch.bench.programs;
            let run = programs.entries.store(&entries);
            anyhow::ensure!(
                run.is_some() || entries.is_empty(),
                "the kernel's list of functions is full"
            );
            let range = run.as_ref().map(|it| it.range.clone()).unwrap_or_default();
            (self.plan.first_entry, self.plan.entries) = (range.start, range.end - range.start);
            programs.plans.insert(&self.tgid, &self.plan)?;
            Run::replace(&mut self.entries.1, run);
            self.entries.0 = entries;
        }
        Ok(())
    }

    /// Puts `layer`'s probes into those of its `files` that lack them, and has it count.
    fn fit(&mut self, layer: Layer, files: &[&Mapping], window: &Window) -> Result<()> {
        let (programs, is_returning) =
            (&self.watch.bench.programs, !self.fitted.contains_key(&layer));
        let fitted = self.fitted.entry(layer).or_default();
        let mut attach = || {
            if is_returning && layer == Layer::POSIX {
                *fitted =
                    Fitted { _hooks: Some(programs.hook_system_calls()?), ..Fitted::default() };
            }
            for mapping in files {
                let Backing::Image { key, bias, .. } = mapping.backing else { continue };
                let Some(Found { calls, .. }) =
                    self.found.get(&(layer, key)).and_then(Option::as_ref)
                else {
                    continue;
                };
                if fitted.files.insert(key) {
                    let is_own = |it: &&Call| {
                        let found = self
                            .entries
                            .0
                            .binary_search_by_key(&bias.wrapping_add(it.entry), |it| it.address);
                        found.is_ok_and(|index| self.entries.0[index].meaning.layer == layer)
                    };
                    let entries =
                        calls.functions.iter().filter(is_own).map(|it| it.entry).collect();
                    for (program, addresses) in
                        [(&programs.ends, &calls.exits), (&programs.begins, &entries)]
                    {
                        fitted.attachments.extend(self.fitter.in_file(
                            program.as_fd(),
                            mapping,
                            addresses,
                        )?);
                    }
                }
            }
            Ok(())
        };
        let attached = attach();
        if is_returning {
            let epoch = &mut self.plan.epochs[layer.index()];
            *epoch = epoch.wrapping_add(1).max(1);
            let gaps = &mut lock(&self.watch.legend).gaps[layer.index()];
            let past = gaps.past
                + gaps.since.map_or(Nanos::ZERO, |since| window.overlap(since, kernel::now()));
            *gaps = Gaps { past, since: None, epoch: *epoch };
            self.plan.active |= layer.bit();
            programs.plans.insert(&self.tgid, &self.plan)?;
        }
        attached
    }

    /// What a module names, and is not probed.
    fn lacks(&self, module: Selected) -> Vec<String> {
        let files =
            self.found.iter().filter(|it| it.0.0 == module.layer).map(|it| it.1).collect_vec();
        let (name, found) = (module.name, || files.iter().copied().flatten().map(|it| &it.calls));
        if let Some(definition) = module.definition.filter(|_| files.is_empty()) {
            return vec![format!(
                "module {name} found no library {}",
                definition.libraries.join(" or ")
            )];
        }
        let patterns = module.definition.into_iter().flat_map(Definition::patterns).map(|it| it.0);
        let unmatched =
            patterns.filter(|it| found().all(|calls| !calls.matched.contains(*it))).join(", ");
        let refused = found().flat_map(|it| &it.refused).sorted().dedup().join(", ");
        let lacks = [("found no function", unmatched), ("cannot put a probe in", refused)];
        let lacks =
            lacks.into_iter().filter(|(_, names)| !names.is_empty() && found().next().is_some());
        lacks.map(|(what, names)| format!("module {name} {what} {names}")).collect()
    }
}

impl Drop for Outfit {
    fn drop(&mut self) {
        let plans = &self.watch.bench.programs.plans;
        // After exec, the process may have a new plan.
        if plans.get(&self.tgid).is_ok_and(|it| it.watch == self.watch.id) {
            plans.remove(&self.tgid);
        }
    }
}
