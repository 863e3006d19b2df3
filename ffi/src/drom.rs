//! Who owns which CPUs for good: entering a process, changing its mask, and reserving one.
//!
//! A new mask is left in the slot, and takes effect when its process polls. A process that does not
//! use this library is moved at once, by the agent.

use crate::{
    agent,
    code::{Answer, Code},
    instance::{self, Instance},
    lock,
    options::Options,
    segment::{Locked, Segment},
    system::{self, MASK_CPUS, PerProcess},
    warn,
};
use ballast_common::{
    cpus::CpuSet,
    ownership::Step,
    segment::name_of,
    thread::MAX_CPUS,
    units::{Cpu, Nanos, Pid},
};
use itertools::Itertools;
use std::{
    sync::{
        Mutex,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    time::Duration,
};

/// `DLB_STEAL_CPUS`.
pub const STEAL: u32 = 1;
/// `DLB_RETURN_STOLEN`.
pub const RETURN_STOLEN: u32 = 2;
const SYNC_QUERY: u32 = 4;
const NO_SYNC: u32 = 16;
const FREE_TO_SLURM: u32 = 32;
/// How long a call that is told to waits for another process to poll.
const PATIENCE: Nanos = Nanos::millis(1000);

/// The segments that this process has attached to as a third party.
static VISITS: PerProcess<Mutex<Vec<Segment>>> = PerProcess::new();
static HAS_RESERVED: PerProcess<()> = PerProcess::new();

/// Attaches to the segment as a third party.
pub fn attach() -> Answer {
    let segment = Segment::attach(&instance::options())?;
    lock(VISITS.get_or_default()).push(segment);
    Ok(Code::SUCCESS)
}

/// Undoes one [`attach`].
pub fn detach() -> Answer {
    let segment = lock(VISITS.get_or_default()).pop().ok_or(Code::NO_SEGMENT)?;
    segment.detach();
    Ok(Code::SUCCESS)
}

pub(crate) fn attached() -> Result<Segment, Code> {
    let own = instance::main().ok().map(|it| it.segment);
    own.or_else(|| lock(VISITS.get_or_default()).last().copied())
        .or_else(Segment::any)
        .ok_or(Code::NO_SEGMENT)
}

/// Does `work` on the segment, attached to it meanwhile if need be.
pub(crate) fn visiting<T>(work: impl FnOnce(Segment) -> Result<T, Code>) -> Result<T, Code> {
    if let Ok(segment) = attached() {
        return work(segment);
    }
    let segment = Segment::attach(&instance::options())?;
    let result = work(segment);
    segment.detach();
    result
}

fn is_dirty(segment: Segment, slot: usize) -> bool {
    segment.slot(slot).is_dirty.load(Acquire) != 0
}

/// The slots whose CPUs are theirs alone.
fn owners(segment: Segment) -> impl Iterator<Item = usize> + Clone {
    segment.taken().filter(move |slot| segment.slot(*slot).is_exclusive.load(Relaxed) != 0)
}

fn unowned(segment: Segment) -> CpuSet {
    owners(segment).fold(system::cpus(), |free, slot| &free - &segment.slot(slot).future.get())
}

fn plan(locked: &Locked, slot: usize, change: impl FnOnce(&CpuSet) -> CpuSet) {
    let it = locked.slot(slot);
    it.is_dirty.store(1, Release);
    it.future.set(&change(&it.future.get()));
    it.stolen.set(&(&it.stolen.get() - &it.future.get()));
}

/// Makes a slot's future mask its own, in the ownership words too.
fn adopt(locked: &Locked, slot: usize) {
    let (it, words, name) = (locked.slot(slot), locked.pool(slot).words(), name_of(slot));
    let (old, new) = (it.mask.get(), it.future.get());
    for cpu in (&old | &new).iter() {
        let owner = words.word(cpu).owner();
        if new.contains(cpu) != (owner == Some(name)) {
            if let Some(owner) = owner.filter(|it| new.contains(cpu) || *it == name) {
                let _ = words.take(cpu, owner, Step::Leave);
            }
            if new.contains(cpu) {
                let _ = words.take(cpu, name, Step::Claim);
            }
            locked.pool(slot).public.put(cpu, false);
            words
                .word(cpu)
                .guest()
                .and_then(|it| locked.named(it))
                .into_iter()
                .for_each(|it| locked.ring(it));
        }
    }
    it.mask.set(&new);
    it.is_dirty.store(0, Release);
}

/// Takes `cpus` from a slot's future. Those that it stole can go back to their former owners.
pub(crate) fn release(locked: &Locked, slot: usize, cpus: &CpuSet, returns_stolen: bool) {
    let mut rest = cpus.clone();
    let is_owner = locked.slot(slot).is_exclusive.load(Relaxed) != 0;
    for victim in owners(**locked).filter(|it| returns_stolen && is_owner && *it != slot) {
        let theirs = &rest & &locked.slot(victim).stolen.get();
        if !theirs.is_empty() {
            plan(locked, victim, |future| future | &theirs);
            rest = &rest - &theirs;
        }
    }
    plan(locked, slot, |future| future - cpus);
}

/// Plans `cpus` for a slot, at the cost of those who have them. Gives those.
fn reassign(locked: &Locked, slot: usize, cpus: &CpuSet, flags: u32) -> Result<Vec<usize>, Code> {
    let overlap = |other: usize| &locked.slot(other).future.get() & cpus;
    let victims =
        owners(**locked).filter(|it| *it != slot && !overlap(*it).is_empty()).collect_vec();
    let may_steal = |victim: &usize| flags & STEAL != 0 && !is_dirty(**locked, *victim);
    if !cpus.is_subset(&system::cpus()) || !victims.iter().all(may_steal) {
        return Err(Code::DENIED);
    }
    for &victim in &victims {
        let (taken, stolen) = (overlap(victim), &locked.slot(victim).stolen);
        plan(locked, victim, |future| future - &taken);
        stolen.set(&(&stolen.get() | &taken));
    }
    release(locked, slot, &(&locked.slot(slot).future.get() - cpus), flags & RETURN_STOLEN != 0);
    plan(locked, slot, |_| cpus.clone());
    Ok(victims)
}

/// Waits until these slots have polled.
fn await_polls(segment: Segment, slots: &[usize]) -> Result<(), Code> {
    let end = system::now() + PATIENCE;
    while slots.iter().any(|slot| is_dirty(segment, *slot)) {
        if system::now() > end {
            return Err(Code::TIMEOUT);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A process that is starting.
pub(crate) struct Entry<'a> {
    pub(crate) id: Pid,
    pub(crate) cpus: &'a CpuSet,
    /// Whether those are only the calling thread's, which an OpenMP runtime may have pinned.
    pub(crate) is_guessed: bool,
    pub(crate) options: &'a Options,
    /// Whether it lends numbers of threads.
    pub(crate) counts: bool,
}

fn pool_key(options: &Options, counts: bool) -> u64 {
    u64::from(options.number("lewi-color")) << 1 | u64::from(counts)
}

impl Entry<'_> {
    /// Gives it a slot. If it `owns` its CPUs, nobody of its colour may have them. One that counts gets
    /// `threads` tokens, which are its CPUs' numbers if nobody has those.
    pub(crate) fn register(
        &self,
        segment: Segment,
        owns: bool,
        threads: u32,
    ) -> Result<usize, Code> {
        let locked = segment.lock();
        let reserved = locked.reap().find(Pid(self.options.number("preinit-pid")));
        let reserved = reserved.filter(|it| segment.slot(*it).sponsor.load(Relaxed) != 0);
        if segment.find(self.id).is_some_and(|it| Some(it) != reserved) {
            return Err(Code::INIT);
        }
        let mut cpus = self.cpus & &system::cpus();
        if let Some(reserved) = reserved {
            let (theirs, has_changed) =
                (segment.slot(reserved).future.get(), is_dirty(segment, reserved));
            let is_all_its_own = self.is_guessed && segment.id(reserved) == self.id;
            if cpus.is_empty()
                || is_all_its_own
                || has_changed && cpus == segment.slot(reserved).mask.get()
            {
                cpus = theirs.clone();
            } else if has_changed && cpus != theirs {
                return Err(Code::DIRTY);
            }
            if !(&cpus - &theirs).is_subset(&unowned(segment)) {
                return Err(Code::DENIED);
            }
            // The rest stays reserved for the process's siblings.
            plan(&locked, reserved, |future| future - &cpus);
            adopt(&locked, reserved);
            if theirs.is_subset(&cpus) || segment.id(reserved) == self.id {
                locked.vacate(reserved);
            }
        }
        let index = locked.occupy(system::pid(), self.id, pool_key(self.options, self.counts))?;
        let (slot, words) = (segment.slot(index), segment.pool(index).words());
        let is_free = |cpu: &Cpu| words.word(*cpu).owner().is_none();
        let is_exclusive = owns && self.options.number("lewi-color") == 0;
        let entered = if is_exclusive {
            reassign(&locked, index, &cpus, 0).map(drop)
        } else if owns && !cpus.iter().all(|cpu| is_free(&cpu)) {
            Err(Code::DENIED)
        } else if self.counts {
            let are_real = cpus.len() == threads as usize && cpus.iter().all(|cpu| is_free(&cpu));
            let tokens = (MASK_CPUS..MAX_CPUS).map(Cpu).filter(is_free).take(threads as usize);
            let tokens = if are_real { cpus.clone() } else { tokens.collect() };
            let last = tokens.iter().last().map_or(0, |it| (it.0 + 1).saturating_sub(MASK_CPUS));
            segment.pool(index).tokens.fetch_max(last, Release);
            let claimed =
                tokens.iter().filter(|it| words.take(*it, name_of(index), Step::Claim).is_ok());
            if claimed.count() == threads as usize { Ok(()) } else { Err(Code::NO_ROOM) }
        } else {
            Ok(())
        };
        entered.inspect_err(|_| locked.vacate(index))?;
        slot.is_exclusive.store(is_exclusive.into(), Release);
        slot.future.set(&cpus);
        if owns {
            adopt(&locked, index);
        } else {
            slot.mask.set(&cpus);
        }
        Ok(index)
    }
}

/// Keeps `cpus` for a process that is still to come, or for its descendants.
pub fn reserve(pid: Pid, cpus: &CpuSet, flags: u32) -> Answer {
    let segment = attached()?;
    let locked = segment.lock();
    if locked.reap().find(pid).is_some() || pid.raw() <= 0 {
        return Err(Code::INIT);
    }
    let slot = locked.occupy(pid, pid, pool_key(&instance::options(), false))?;
    segment.slot(slot).sponsor.store(system::pid().0, Relaxed);
    let victims = reassign(&locked, slot, cpus, flags).inspect_err(|_| locked.vacate(slot))?;
    segment.slot(slot).is_exclusive.store(1, Release);
    adopt(&locked, slot);
    drop(locked);
    await_polls(segment, if flags & SYNC_QUERY == 0 { &[] } else { &victims })
        .map(|()| Code::SUCCESS)
}

/// The words that tell a process of its reservation, for `DLB_ARGS`.
pub fn reservation_arguments(pid: Pid, flags: Option<u32>) -> String {
    let drom = flags.map(|flags| {
        if flags & RETURN_STOLEN == 0 {
            " --drom=1"
        } else {
            " --drom=1 --debug-opts=return-stolen"
        }
    });
    format!("--preinit-pid={pid}{}", drom.unwrap_or_default())
}

/// Ends a reservation, or the entry of a process that did not end its own.
pub fn cancel(pid: Pid, flags: u32) -> Answer {
    let locked = attached()?.lock();
    let slot = locked.find(pid).ok_or(Code::NO_PROCESS)?;
    if locked.slot(slot).sponsor.load(Relaxed) == 0 && !locked.is_dead(slot) {
        return Err(Code::DENIED);
    }
    release(&locked, slot, &locked.slot(slot).future.get(), flags & RETURN_STOLEN != 0);
    locked.vacate(slot);
    Ok(Code::SUCCESS)
}

/// Keeps `cpus` for this process or its descendants.
pub(crate) fn reserve_own(cpus: &CpuSet) -> Answer {
    visiting(|_| reserve(system::pid(), cpus, 0)).inspect(|_| HAS_RESERVED.set(Some(())))
}

/// Gives up what is left of those, and says whether it had kept any.
pub(crate) fn cancel_own_reservation() -> bool {
    let had_reserved = HAS_RESERVED.get().is_some();
    if had_reserved {
        HAS_RESERVED.set(None);
        let _ = visiting(|_| cancel(system::pid(), 0));
    }
    had_reserved
}

/// Gives a process back those of its stolen CPUs that nobody has.
pub(crate) fn recover(pid: Pid) -> Answer {
    let locked = attached()?.lock();
    let slot = locked.reap().find(pid).ok_or(Code::NO_PROCESS)?;
    let stolen = locked.slot(slot).stolen.get();
    let free = &stolen & &unowned(*locked);
    if !free.is_empty() {
        plan(&locked, slot, |future| future | &free);
    }
    Ok(Code::done(!stolen.is_empty()))
}

/// Every process that uses this library, and the user's other ranks that the agent knows.
pub fn processes() -> Result<Vec<Pid>, Code> {
    let locked = attached()?.lock();
    let own = locked.reap().taken().map(|slot| locked.id(slot)).collect_vec();
    drop(locked);
    Ok(own.into_iter().chain(agent::ranks()).unique().collect())
}

/// The caller's own instance, if `pid` means that. Zero always does.
fn own(pid: Pid) -> Result<Option<&'static Instance>, Code> {
    match instance::main() {
        Ok(instance) => Ok([Pid(0), system::pid()].contains(&pid).then_some(instance)),
        Err(_) if pid == Pid(0) => Err(Code::NO_PROCESS),
        Err(_) => Ok(None),
    }
}

/// The slot of `pid`, or the reservation of one of its ancestors.
fn locate(locked: &Locked, pid: Pid) -> Option<usize> {
    let parent = |pid: &Pid| {
        Some(Pid(procfs::process::Process::new(pid.raw())
            .and_then(|it| it.stat())
            .ok()?
            .ppid
            .cast_unsigned()))
    };
    let reserved = |pid| locked.find(pid).filter(|it| locked.slot(*it).sponsor.load(Relaxed) != 0);
    locked
        .reap()
        .find(pid)
        .or_else(|| std::iter::successors(parent(&pid), parent).find_map(reserved))
}

/// A process's mask. The caller's own is polled for, and the code then says whether it was new.
pub fn mask_of(pid: Pid, flags: u32) -> Result<(CpuSet, Code), Code> {
    if let Some(instance) = own(pid)? {
        let code = if instance.take_new_mask().is_some() { Code::NOTED } else { Code::SUCCESS };
        return Ok((instance.slot.mask.get(), code));
    }
    visiting(|segment| {
        let Some(slot) = locate(&segment.lock(), pid) else { return agent::mask_of(pid) };
        if flags & SYNC_QUERY != 0 {
            await_polls(segment, &[slot])?;
        }
        Ok(segment.lock().slot(slot).future.get())
    })
    .map(|cpus| (cpus, Code::SUCCESS))
}

/// Gives a process `cpus`, which are taken from any others that have them.
pub fn set_mask(pid: Pid, cpus: &CpuSet, flags: u32) -> Answer {
    if flags & FREE_TO_SLURM != 0 {
        warn("DLB_FREE_CPUS_SLURM has no effect in Ballast's library, so no mask was set");
        return Err(Code::INCOMPATIBLE);
    }
    let own = own(pid)?;
    visiting(|segment| {
        let locked = segment.lock();
        let Some(slot) = own.map(|it| it.index).or_else(|| locate(&locked, pid)) else {
            drop(locked);
            return agent::set_mask(pid, cpus);
        };
        if is_dirty(segment, slot) && !(own.is_some() && segment.slot(slot).future.get() == *cpus) {
            return Err(Code::DIRTY);
        } else if segment.slot(slot).is_exclusive.load(Relaxed) == 0 {
            return Err(Code::INCOMPATIBLE);
        }
        let mut changed = reassign(locked.reap(), slot, cpus, flags | STEAL)?;
        drop(locked);
        match own {
            Some(instance) if flags & NO_SYNC == 0 => drop(instance.follow_mask()),
            None if flags & SYNC_QUERY != 0 => {
                changed.push(slot);
                await_polls(segment, &changed)?;
            }
            _ => {}
        }
        Ok(Code::SUCCESS)
    })
}

impl Instance {
    /// Its new mask, if it has been given one, which now takes effect.
    #[inline]
    pub(crate) fn poll(&'static self) -> Result<Option<CpuSet>, Code> {
        if !self.has_drom {
            return Err(Code::INCOMPATIBLE);
        }
        if let Some(cpus) = self.link.news() {
            // The agent has moved its threads already.
            let locked = self.segment.lock();
            drop(reassign(&locked, self.index, &cpus, STEAL));
        }
        Ok(self.take_new_mask())
    }

    #[inline]
    fn take_new_mask(&'static self) -> Option<CpuSet> {
        is_dirty(self.segment, self.index).then(|| {
            let before = self.held();
            adopt(&self.segment.lock(), self.index);
            self.follow_ownership(&before);
            self.slot.mask.get()
        })
    }

    /// Polls, and tells the program through its callback.
    pub(crate) fn follow_mask(&'static self) -> Answer {
        let cpus = if self.has_drom { self.poll()? } else { self.take_new_mask() };
        Ok(Code::done(cpus.inspect(|cpus| self.callbacks.set_process_mask(cpus)).is_some()))
    }
}
