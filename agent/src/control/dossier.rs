//! What was done to one process, and the enforcing of its mask.

use super::{
    cgroup,
    fence::{self, Fence},
    groups::Room,
    loan::Loan,
    pins::{self, Masks},
    table::Tenant,
    target::{Origin, ProcessId, Target},
};
use crate::cpus::CpuSet;
use anyhow::{Result, ensure};
use ballast_common::order::{Enforcer, Scheduler};
use serde::{Deserialize, Serialize};

/// The CPUs that a launch was placed on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    /// Its world.
    pub world: String,
    /// What there was to choose from, so that each rank gets its part of the same plan.
    pub pool: CpuSet,
    /// What was chosen, for the ranks to come too.
    pub cpus: CpuSet,
}

/// The journal's entry for one process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dossier {
    /// The process.
    pub id: ProcessId,
    /// Its user.
    pub uid: u32,
    /// What its launcher and its environment said.
    pub origin: Origin,
    /// The threads that started with less than the whole mask.
    pins: Masks,
    /// The mask that was last enforced.
    pub applied: Option<CpuSet>,
    /// Its cpuset.
    pub fence: Option<Fence>,
    /// The scheduling group that it was given for lending.
    pub room: Option<Room>,
    /// Its launch's placement.
    pub reservation: Option<Reservation>,
    /// Changes that last only while an engine does.
    pub loan: Option<Loan>,
    /// What its owner last said about lending.
    pub lends: Option<bool>,
    /// And about the scheduler to lend with.
    pub scheduler: Option<Scheduler>,
    /// Whether it and its descendants ask for other jobs' waiting time.
    pub borrows: bool,
    /// Whether it does so through the DLB library, which moves its threads itself, and lends too.
    pub cooperates: bool,
}

fn cpuset_of(target: &Target) -> Result<CpuSet> {
    let online = cgroup::online()?;
    let own = fence::home_of(&target.process).and_then(|home| home.cpus()).map(|it| &it & &online);
    Ok(own.filter(|it| !it.is_empty()).unwrap_or(online))
}

impl Dossier {
    /// Notes how a process is before anything is done to it.
    pub fn open(target: &Target) -> Result<(Self, Tenant)> {
        let (mut pins, cpuset) = (target.masks(), cpuset_of(target)?);
        let start: CpuSet = pins.values().collect();
        ensure!(!start.is_empty(), "process {} has ended", target.id.pid);
        pins.retain(|_, pin| *pin != start);
        let (applied, fence, room, reservation, loan, lends, scheduler, borrows, cooperates) =
            Default::default();
        let (id, uid, mut origin) = (target.id, target.user()?, target.origin().clone());
        // A launcher that has the whole cpuset follows it, if it grows.
        origin.launcher.take_if(|it| cpuset.is_subset(&(&*it | &start)));
        let dossier = Self {
            id,
            uid,
            origin,
            pins,
            applied,
            fence,
            room,
            reservation,
            loan,
            lends,
            scheduler,
            borrows,
            cooperates,
        };
        let bound = dossier.within(cpuset, &start);
        Ok((dossier, Tenant::new(start, bound)))
    }

    fn within(&self, cpuset: CpuSet, start: &CpuSet) -> CpuSet {
        let given = self.origin.launcher.as_ref();
        given.map(|it| &(it | start) & &cpuset).filter(|it| !it.is_empty()).unwrap_or(cpuset)
    }

    /// The CPUs that its job has now: its cpuset, within its launcher's affinity and its own at the `start`.
    pub fn bound(&self, target: &Target, start: &CpuSet) -> Result<CpuSet> {
        cpuset_of(target).map(|cpuset| self.within(cpuset, start))
    }

    /// Whether its threads are, or may be, somewhere that Ballast put them.
    pub fn is_held(&self, tenant: &Tenant) -> bool {
        tenant.is_steered() || self.applied.is_some() || self.loan.is_some() || self.fence.is_some()
    }

    /// Whether the journal has to keep it.
    pub fn matters(&self, tenant: &Tenant) -> bool {
        self.is_held(tenant) || self.lends.is_some() || self.borrows || self.room.is_some()
    }

    /// With what the owner has asked for in an `earlier` entry.
    #[must_use]
    pub fn with_wishes_of(self, earlier: &Self) -> Self {
        Self {
            lends: earlier.lends,
            scheduler: earlier.scheduler,
            origin: earlier.origin.clone(),
            borrows: earlier.borrows,
            cooperates: earlier.cooperates,
            room: earlier.room.clone(),
            ..self
        }
    }

    /// Whether its threads have yet to follow the table.
    pub fn is_behind(&self, tenant: &Tenant) -> bool {
        self.applied != tenant.is_steered().then(|| tenant.mask())
    }

    /// Chooses the enforcer for its next mask, and says why if that is not a cpuset.
    pub fn choose(&mut self, target: &Target, enforcer: Enforcer) -> Result<Option<String>> {
        let is_lending = self.loan.is_some() || self.room.is_some();
        let plan = || {
            ensure!(!is_lending, "it lends or borrows");
            ensure!(
                enforcer == Enforcer::Cpuset
                    || !(target.origin().binds && target.has_gnu_open_mp()),
                "GCC's OpenMP exits when it cannot pin a new thread"
            );
            Fence::plan(target)
        };
        match (enforcer, &self.fence) {
            (Enforcer::Affinity, _) => self.remove_fence()?,
            (_, Some(fence)) if fence.suits(target) => {}
            _ => match self.remove_fence().and_then(|()| plan()) {
                Ok(fence) => self.fence = Some(fence),
                Err(error) if enforcer == Enforcer::Auto => return Ok(Some(self.unfenced(&error))),
                Err(error) => return Err(error.context("it cannot have a cpuset")),
            },
        }
        Ok(None)
    }

    fn unfenced(&self, reason: &anyhow::Error) -> String {
        format!("process {} is held by affinity, and not by a cpuset: {reason:#}", self.id.pid)
    }

    /// Takes its cpuset away, if it has one.
    pub fn remove_fence(&mut self) -> Result<()> {
        self.fence.as_ref().map_or(Ok(()), Fence::remove)?;
        self.fence = None;
        Ok(())
    }

    /// Moves every thread to the tenant's mask, and reads that back. Gives a note if the cpuset
    /// that was chosen could not be had.
    pub fn enforce(&mut self, target: &Target, tenant: &Tenant) -> Result<Option<String>> {
        if self.fence.is_none() && self.applied.is_none() {
            fence::leave_inherited(target)?;
        }
        let (mask, mut now) = (tenant.mask(), target.masks());
        let before = self.loan.as_ref().map_or_else(|| now.clone(), |loan| loan.at_home(&now));
        let mut plan = pins::carry_over(&before, &self.pins, &tenant.start, &mask);
        // Those that are born meanwhile inherit an old mask.
        let known = now.clone();
        let rest = |now: &Masks| {
            let mut plan = pins::strays(now, &tenant.start, &mask);
            let old: CpuSet = known.values().collect();
            let late = now.iter().filter(|(tid, it)| !known.contains_key(tid) && **it == old);
            plan.extend(late.map(|(tid, _)| (*tid, mask.clone())));
            plan
        };
        let mut note = None;
        if !tenant.is_steered() {
            self.remove_fence()?;
            // A thread that was free follows its cpuset again, if that grows.
            let cpuset = cpuset_of(target)?;
            plan.values_mut().filter(|it| **it == cpuset).for_each(|it| *it = CpuSet::ALL);
            now = target.masks();
        } else if let Some(fence) = self.fence.clone() {
            let fenced = if fence.holds(target) {
                fence.resize(&mask)
            } else {
                // Moving a process between cgroups takes milliseconds, so its threads go first.
                target.pin(now, plan.clone(), rest)?;
                fence.raise(target, &mask)
            };
            if let Err(error) = fenced {
                self.remove_fence()?;
                note = Some(self.unfenced(&error));
            }
            // Before Linux 6.2, a change of the cpuset erases the pins.
            now = target.masks();
        }
        target.pin(now, plan, rest)?;
        self.applied = tenant.is_steered().then_some(mask);
        Ok(note)
    }

    /// Brings back the threads that have left the mask, unless they are guests somewhere.
    pub fn repair(&mut self, target: &Target, tenant: &Tenant) -> Result<()> {
        if self.fence.as_ref().is_some_and(|fence| !fence.suits(target)) {
            self.remove_fence()?;
        }
        let Some(mask) = self.applied.as_ref().filter(|_| self.loan.is_none()) else {
            return Ok(());
        };
        let (now, strays) = (target.masks(), |now: &Masks| pins::strays(now, &tenant.start, mask));
        if now.values().collect::<CpuSet>() == *mask {
            return Ok(());
        }
        let plan = strays(&now);
        target.pin(now, plan, strays)
    }
}
