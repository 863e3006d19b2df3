//! TALP: each thread's time in MPI, and regions.
//!
//! A thread keeps its times on its [`lane`] of the process's sheet, which is on [`paper`] that other
//! processes can read from [`outside`]. [`regions`] take their parts of those times.

mod clock;
pub(crate) mod lane;
mod output;
pub(crate) mod outside;
pub(crate) mod paper;
pub(crate) mod regions;

use crate::{
    code::{Answer, Code},
    instance::{self, Instance},
    lock, mpi,
    system::{self, PerProcess},
};
use ballast_common::{
    talp::{Process, Region, Whole},
    units::RankId,
};
use itertools::Itertools;
use regions::{Handle, Regions};
use std::sync::{Mutex, MutexGuard, atomic::Ordering::Release};

static REGIONS: PerProcess<Mutex<Regions>> = PerProcess::new();

/// The process's regions, if TALP is on.
#[inline]
pub(crate) fn regions() -> Result<MutexGuard<'static, Regions>, Code> {
    REGIONS.get().map(lock).ok_or(Code::NO_TALP)
}

pub(crate) fn start(instance: &Instance) {
    let options = lock(&instance.options).clone();
    if let Some(paper) = (options.text("talp") != "none").then(paper::get).flatten() {
        lane::with(|thread| thread.is_observer.set(false));
        let regions = Regions::new(
            paper.sheet,
            options.text("talp-region-select"),
            instance.slot.mask.get().len(),
        );
        REGIONS.set(Some(Mutex::new(regions)));
        instance.segment.holder(instance.index).sheet.store(paper.descriptor() + 1, Release);
    }
}

/// Reports, unless that was done as MPI ended.
pub(crate) fn end(instance: &Instance) {
    report(instance);
    REGIONS.set(None);
    HAS_REPORTED.set(None);
}

static HAS_REPORTED: PerProcess<()> = PerProcess::new();

/// This process in a region.
fn own(regions: &Regions, handle: Handle) -> Result<(String, Process), Code> {
    let (name, times, resets) = regions.read(handle)?;
    let (rank, cpuset) =
        (mpi::world().map_or(0, |it| it.rank), instance::main()?.slot.mask.get().to_string());
    Ok((
        name,
        Process {
            hybrid: Vec::new(),
            rank: RankId(rank),
            pid: system::pid(),
            host: system::host(),
            cpuset,
            cpus: regions.threads(),
            resets,
            times,
        },
    ))
}

/// Stops every region, and prints or writes them. With MPI, every rank must call this.
pub(crate) fn report(instance: &Instance) {
    let Some(mut regions) = regions().ok().filter(|_| HAS_REPORTED.get().is_none()) else { return };
    HAS_REPORTED.set(Some(()));
    regions.stop_all();
    let parts = regions.selected().filter_map(|it| own(&regions, it).ok()).collect_vec();
    drop(regions);
    let options = lock(&instance.options).clone();
    let world = mpi::world().filter(|_| !options.is_on("talp-partial-output"));
    let parts = world.map_or_else(|| Some(parts.clone()), |it| Some(it.gather(&parts)?.concat()));
    if let Some(parts) = parts {
        let names = parts.iter().map(|it| it.0.clone()).unique().collect_vec();
        let mut by_name = parts.into_iter().into_group_map();
        let regions = names
            .into_iter()
            .filter_map(|name| by_name.remove_entry(&name))
            .map(|(name, all)| Region::of(name, all));
        output::deliver(&regions.collect_vec(), &options);
    }
}

/// `DLB_MonitoringRegionReport`.
pub(crate) fn print(handle: Handle) -> Answer {
    let (name, process) = own(&*regions()?, handle)?;
    crate::say(output::process(&name, &process));
    Ok(Code::SUCCESS)
}

/// Does `work` while a region is stopped.
fn paused<T>(handle: Handle, work: impl FnOnce(String, Process) -> T) -> Result<T, Code> {
    let (was_open, (name, process)) = {
        let regions = &mut *regions()?;
        let handle = regions.settled(handle)?;
        ((regions.stop(handle) == Ok(Code::SUCCESS)).then_some(handle), own(regions, handle)?)
    };
    let result = work(name, process);
    was_open.map(|handle| regions()?.start(handle)).transpose()?;
    Ok(result)
}

/// A region's name and figures over all ranks, and how many threads those are of.
pub(crate) fn collect(handle: Handle) -> Result<(String, Whole, u64), Code> {
    paused(handle, |name, process| {
        let sum = |all: Vec<Process>| {
            let region = Region::of(String::new(), all);
            (region.whole, region.cpus)
        };
        let (whole, cpus) = match mpi::world() {
            Some(world) => {
                world.share(world.gather(&process).map(sum).as_ref()).unwrap_or_default()
            }
            None => sum(vec![process]),
        };
        (name, whole, cpus)
    })
}

/// The same over this node's processes, each of which must call this.
pub(crate) fn collect_node(handle: Handle) -> Result<(String, Vec<outside::Part>), Code> {
    drop(regions()?);
    let instance = instance::main()?;
    paused(handle, |name, _| {
        instance.wait(None)?;
        let parts = outside::region(&name, false);
        // Nobody starts the region again before all have read it.
        instance.wait(None)?;
        Ok((name, parts?))
    })?
}
