//! The only way to change the table: lock the journal, change what it says, write it, and only then
//! change the processes.

use super::{
    dossier::Dossier,
    groups::Room,
    guard,
    journal::{Journal, State},
    table::Tenant,
    target::{ProcessId, Target},
};
use crate::{cpus::CpuSet, kernel::sched};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Pid;
use itertools::Itertools;
use std::{collections::HashMap, fs::File, sync::Arc};

/// Each takes the guard two descriptors.
const MAX_EACH: usize = 4096;

/// The journal, locked. What is not committed is forgotten.
pub struct Steward<'a> {
    journal: &'a Journal,
    /// Without it, the table can be looked at and not changed.
    lock: Option<File>,
    /// The journal's processes, and others that have been entered for their CPUs' sake.
    pub state: State,
    written: State,
    open: HashMap<Pid, Arc<Target>>,
    /// What the one who asked should know.
    pub notes: Vec<String>,
}

impl<'a> Steward<'a> {
    /// Waits for the lock, and reads the journal.
    pub fn open(journal: &'a Journal) -> Result<Self> {
        Self::with_lock(journal, Some(journal.lock()?))
    }

    /// The same, for a caller that has the lock, or only wants to look.
    pub fn with_lock(journal: &'a Journal, lock: Option<File>) -> Result<Self> {
        let (state, (open, notes)) = (journal.read()?, Default::default());
        let mut steward = Self { journal, lock, written: state.clone(), state, open, notes };
        for pid in steward.pids().into_iter().filter(|pid| !sched::has_thread(*pid, *pid)) {
            steward.forget(pid);
        }
        Ok(steward)
    }

    /// The processes in the table.
    pub fn pids(&self) -> Vec<Pid> {
        self.state.dossiers.keys().copied().collect()
    }

    /// A process's two entries.
    pub fn entry(&mut self, pid: Pid) -> Option<(&mut Dossier, &mut Tenant)> {
        self.state.dossiers.get_mut(&pid).zip(self.state.table.tenants.get_mut(&pid))
    }

    /// A process of the table. One that has ended is forgotten, and its CPUs are given back.
    pub fn target(&mut self, pid: Pid) -> Option<Arc<Target>> {
        if !self.open.contains_key(&pid) {
            let dossier = self.state.dossiers.get(&pid)?;
            match Target::find(dossier.id) {
                Some(target) => {
                    self.open.insert(pid, target.coming_from(&dossier.origin).into());
                }
                None if Target::is_gone(dossier.id) => self.forget(pid),
                None => {}
            }
        }
        self.open.get(&pid).cloned()
    }

    fn forget(&mut self, pid: Pid) {
        let Some(mut dossier) = self.state.dossiers.remove(&pid) else { return };
        self.state.table.remove(pid);
        if self.lock.is_none() {
            return;
        }
        if let Some(loan) = &dossier.loan {
            loan.restore_groups();
        }
        if let Err(error) = dossier.remove_fence() {
            tracing::warn!("{error:#}");
        }
        self.vacate(dossier.room);
    }

    /// Removes a room that nobody in the table is in any more.
    fn vacate(&self, room: Option<Room>) {
        let room = room
            .filter(|room| self.state.dossiers.values().all(|it| it.room.as_ref() != Some(room)));
        if let Some(Err(error)) = room.map(|room| room.remove()) {
            tracing::warn!("{error:#}");
        }
    }

    /// Puts processes of the table into one scheduling group, in place of their sessions'.
    pub fn gather(&mut self, targets: &[&Target], room: &Room) -> Result<()> {
        for target in targets {
            self.entry(target.id.pid).context("it has ended")?.0.room = Some(room.clone());
        }
        self.commit(None)?;
        targets.iter().try_for_each(|target| room.enter(target))
    }

    /// Puts a process in the table, or brings its job's CPUs up to date if it is there.
    pub fn enter(&mut self, target: &Arc<Target>) -> Result<()> {
        let pid = target.id.pid;
        match self.entry(pid) {
            Some((dossier, tenant)) if dossier.id == target.id && dossier.is_held(tenant) => {
                tenant.bound = dossier.bound(target, &tenant.start)?;
            }
            // Until something is done to it, its mask is its own to change.
            Some((dossier, tenant)) if dossier.id == target.id => {
                let (fresh, start) = Dossier::open(target)?;
                (*dossier, *tenant) = (fresh.with_wishes_of(dossier), start);
            }
            _ => {
                self.forget(pid);
                let (dossier, tenant) = Dossier::open(target)?;
                self.state.dossiers.insert(pid, dossier);
                self.state.table.tenants.insert(pid, tenant);
            }
        }
        self.open.insert(pid, Arc::clone(target));
        Ok(())
    }

    /// Makes the table true for `cpus`: it gets those of `ranks` that run there, and loses the dead.
    pub fn survey<'b>(&mut self, cpus: &CpuSet, ranks: impl IntoIterator<Item = &'b Arc<Target>>) {
        let is_there = |mask: &CpuSet| !(mask & cpus).is_empty();
        for pid in self.pids() {
            if is_there(&self.state.table.tenants[&pid].mask()) {
                self.target(pid);
            }
        }
        for rank in ranks {
            if !self.state.dossiers.contains_key(&rank.id.pid)
                && rank.masks().values().any(is_there)
            {
                // It may have ended.
                drop(self.enter(rank));
            }
        }
    }

    fn write(&mut self) -> Result<()> {
        let mut kept = self.state.clone();
        kept.dossiers.retain(|pid, dossier| dossier.matters(&kept.table.tenants[pid]));
        kept.table.tenants.retain(|pid, _| kept.dossiers.contains_key(pid));
        if kept != self.written {
            let counts = |state: &State| state.dossiers.values().counts_by(|it| it.uid);
            let (before, after) = (counts(&self.written), counts(&kept));
            let is_greedy = |(uid, count): (&u32, &usize)| {
                *count > MAX_EACH.max(before.get(uid).copied().unwrap_or(0))
            };
            ensure!(
                !after.iter().any(is_greedy),
                "a user may have at most {MAX_EACH} processes steered"
            );
            self.journal.write(&kept)?;
            self.written = kept;
        }
        Ok(())
    }

    fn behind(&self) -> Vec<Pid> {
        let tenants = self.state.table.tenants.iter();
        let behind = tenants.filter(|(pid, tenant)| self.state.dossiers[pid].is_behind(tenant));
        // Those that were stolen from make room first.
        behind.sorted_by_key(|(_, tenant)| tenant.lost.is_empty()).map(|(pid, _)| *pid).collect()
    }

    fn enforce(&mut self, pid: Pid) -> Result<()> {
        let Some((target, (dossier, tenant))) = self.target(pid).zip(self.entry(pid)) else {
            return Ok(());
        };
        let enforced = dossier.enforce(&target, tenant);
        // Some threads may have moved, so it stays in the journal.
        dossier.applied =
            enforced.as_ref().map_or(Some(CpuSet::default()), |_| dossier.applied.clone());
        self.notes.extend(enforced?);
        Ok(())
    }

    /// Writes the journal and makes it true. If a process that was to move cannot, all go back.
    /// Those in `again` are moved even if the table has not changed.
    pub fn commit(&mut self, again: impl IntoIterator<Item = Pid>) -> Result<()> {
        let before = self.written.table.clone();
        self.write()?;
        if self.written.dossiers.values().any(|it| it.loan.is_some()) {
            guard::summon(self.journal)?;
        }
        // One that has been behind for longer is the guard's to try again.
        let is_changed = |pid: &Pid| before.tenants.get(pid) != self.state.table.tenants.get(pid);
        let pids = self.behind().into_iter().filter(is_changed).chain(again).unique().collect_vec();
        let result = pids.iter().try_for_each(|pid| self.enforce(*pid));
        if result.is_err() {
            for pid in pids {
                let Some((_, tenant)) = self.entry(pid) else { continue };
                let untouched = Tenant::new(tenant.start.clone(), tenant.bound.clone());
                let lent = tenant.lent.take();
                *tenant = before.tenants.get(&pid).cloned().unwrap_or(untouched);
                tenant.lent = lent;
                if self.enforce(pid).is_err() {
                    self.entry(pid).into_iter().for_each(|(dossier, _)| dossier.applied = None);
                }
            }
        }
        self.write()?;
        if !self.written.dossiers.is_empty() {
            guard::summon(self.journal)?;
        }
        result
    }

    /// Undoes and commits the loans that `pids` have from `engine`.
    pub fn end_loans(
        &mut self,
        pids: impl IntoIterator<Item = Pid>,
        engine: ProcessId,
    ) -> Result<()> {
        for pid in pids {
            self.end_loan(pid, engine);
        }
        self.commit(None)
    }

    /// Undoes the loans of engines that have died. A frozen engine's stay on file, since it may wake
    /// in the midst of a change.
    pub fn end_orphaned_loans(&mut self) {
        let loans = self.state.dossiers.values().filter_map(|it| it.loan.as_ref());
        let engines = loans.map(|loan| loan.engine).unique().collect_vec();
        for engine in engines.into_iter().filter(|it| Target::is_gone(*it)) {
            self.pids().into_iter().for_each(|pid| self.end_loan(pid, engine));
            drop(std::fs::remove_file(self.journal.pulse(engine)));
        }
    }

    /// Follows what has happened to every process: its end, a change of its cpuset, a CPU that
    /// has gone or come, and threads that have strayed. Says whether any process is left.
    /// `afresh` sets every mask again.
    pub fn tend(&mut self, afresh: bool) -> Result<bool> {
        let log = |result: Result<()>| result.unwrap_or_else(|error| tracing::warn!("{error:#}"));
        for pid in self.pids() {
            if let Some(target) = self.target(pid) {
                log(self.enter(&target));
            }
        }
        self.write()?;
        for pid in self.pids() {
            if self.entry(pid).is_some_and(|(dossier, tenant)| {
                dossier.is_behind(tenant) || afresh && tenant.is_steered()
            }) {
                log(self.enforce(pid));
            } else if let Some((target, (dossier, tenant))) = self.target(pid).zip(self.entry(pid))
            {
                log(dossier.repair(&target, tenant));
            }
        }
        self.write()?;
        Ok(!self.written.dossiers.is_empty())
    }

    /// Undoes a process's loan, if it has one from `engine`.
    pub fn end_loan(&mut self, pid: Pid, engine: ProcessId) {
        if self
            .state
            .dossiers
            .get(&pid)
            .and_then(|it| it.loan.as_ref())
            .is_none_or(|it| it.engine != engine)
        {
            return;
        }
        if let Some(target) = self.target(pid) {
            self.state.undo_loan(&target);
        }
        if let Some((dossier, tenant)) = self.entry(pid) {
            (dossier.loan, tenant.lent) = (None, None);
            // One that will lend again keeps its room, since entering one takes milliseconds.
            if dossier.lends != Some(true) {
                self.leave_room(pid);
            }
        }
    }

    /// Puts a process back in its session's scheduling group, if it was given another.
    pub fn leave_room(&mut self, pid: Pid) {
        let room = self.entry(pid).and_then(|(dossier, _)| dossier.room.take());
        room.iter().zip(self.target(pid)).for_each(|(room, target)| room.leave(&target));
        self.vacate(room);
    }
}
