//! Carries out what users ask of the table. The agent does that for them, and without one they do it
//! themselves, by the same code.

use super::{
    cgroup,
    journal::Journal,
    placement::Policy,
    seating::{free, plan},
    steward::Steward,
    table::Conflict,
    target::Target,
};
use crate::{cpus::CpuSet, discover::identity::Identity, record::user_and_job};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{
    order::{Enforcer, Line, Order, Outcome},
    units::Pid,
};
use itertools::Itertools;
use std::{collections::HashMap, sync::Arc};

/// A running rank.
#[derive(Clone)]
pub struct Rank {
    /// Who it is.
    pub identity: Arc<Identity>,
    /// The process.
    pub target: Arc<Target>,
}

/// Who gives an order, and what there is to steer.
pub struct Setting<'a> {
    /// The journal.
    pub journal: &'a Journal,
    /// The user. Root may steer anybody's processes.
    pub uid: u32,
    /// The node's ranks.
    pub ranks: &'a [Rank],
}

impl Setting<'_> {
    fn may_steer(&self, owner: u32) -> bool {
        [0, owner].contains(&self.uid)
    }

    fn targets(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.ranks.iter().map(|rank| &rank.target)
    }

    /// Carries `order` out. After an error, nothing has changed.
    pub fn carry_out(&self, order: &Order) -> Result<Outcome> {
        let target = order.clone().pid().map(|pid| self.open(*pid)).transpose()?;
        let lock = order.steers().then(|| self.journal.lock()).transpose()?;
        let mut steward = Steward::with_lock(self.journal, lock)?;
        target.iter().try_for_each(|target| steward.enter(target))?;
        let mut pids = target.iter().map(|target| target.id.pid).collect_vec();
        match order {
            Order::List => {
                steward.survey(&CpuSet::ALL, self.targets());
                let dossiers = steward.state.dossiers.values();
                pids.extend(dossiers.filter(|it| self.may_steer(it.uid)).map(|it| it.id.pid));
            }
            Order::Get(_) => {}
            Order::Set { pid, cpus, steal, enforcer } => self
                .set(&mut steward, *pid, cpus, *steal, *enforcer)
                .with_context(|| format!("cannot give process {pid} {}", cpus.named()))?,
            Order::Reset(pid) => {
                steward.state.table.reset(*pid);
                steward.entry(*pid).into_iter().for_each(|(dossier, _)| dossier.reservation = None);
                steward.commit(None)?;
                if let Some((_, tenant)) = steward.entry(*pid).filter(|(_, it)| it.is_steered()) {
                    let lost = tenant.lost.named();
                    steward
                        .notes
                        .push(format!("{lost} will come back when the taker ends or is reset"));
                }
            }
            Order::Place { job, policy } => {
                pids = self.enter_job(&mut steward, job)?;
                let policy = policy.parse().map_err(anyhow::Error::msg)?;
                self.place_job(&mut steward, &pids, &policy)?;
            }
            Order::Lend { job, on, scheduler } => {
                pids = self.enter_job(&mut steward, job)?;
                for pid in &pids {
                    steward.entry(*pid).into_iter().for_each(|(it, _)| {
                        (it.lends, it.scheduler) = (Some(*on), Some(*scheduler));
                    });
                }
                steward.commit(None)?;
            }
            Order::Borrow(pid) | Order::Cooperate(pid) => {
                if let Some((dossier, _)) = steward.entry(*pid) {
                    (dossier.borrows, dossier.cooperates) =
                        (true, matches!(order, Order::Cooperate(_)));
                }
                steward.commit(None)?;
            }
        }
        let lines = self.lines(&mut steward, &pids, matches!(order, Order::Set { .. }));
        Ok(Outcome { lines, notes: std::mem::take(&mut steward.notes) })
    }

    fn open(&self, pid: Pid) -> Result<Arc<Target>> {
        let target = Target::open(pid)?;
        let owner = target.user()?;
        ensure!(self.may_steer(owner), "process {pid} is not yours: it belongs to user {owner}");
        let known = self.journal.read()?.dossiers.remove(&pid).filter(|it| it.id == target.id);
        let origin = known.map_or_else(|| target.origin().clone(), |it| it.origin);
        Ok(Arc::new(target.coming_from(&origin)))
    }

    fn set(
        &self,
        steward: &mut Steward,
        pid: Pid,
        cpus: &CpuSet,
        steal: bool,
        enforcer: Enforcer,
    ) -> Result<()> {
        let online = cgroup::online()?;
        let absent = cpus - &online;
        ensure!(
            absent.is_empty(),
            "this node has no {} online, only {}",
            absent.named(),
            online.named()
        );
        steward.survey(cpus, self.targets());
        let (before, state) = (steward.state.table.clone(), &mut steward.state);
        let may = |owner| self.may_steer(state.dossiers[&owner].uid);
        state.table.wish(
            pid,
            cpus,
            if steal { Conflict::Steal(&may) } else { Conflict::Refuse },
        )?;
        let changed = state.table.tenants.iter().filter(|(other, it)| {
            **other == pid
                || it.lost != before.tenants[other].lost && it.wish.is_none() && it.is_steered()
        });
        for other in changed.map(|(other, _)| *other).collect_vec() {
            if let Some((target, (dossier, _))) = steward.target(other).zip(steward.entry(other)) {
                let note = dossier.choose(&target, enforcer)?;
                steward.notes.extend(note);
            }
        }
        steward.commit(Some(pid))?;
        ensure!(steward.target(pid).is_some_and(|it| !it.threads().is_empty()), "it has ended");
        Ok(())
    }

    /// Puts a job's ranks in the table, and gives them in order.
    fn enter_job(&self, steward: &mut Steward, given: &str) -> Result<Vec<Pid>> {
        let (user, job) = user_and_job(given);
        let ranks = self.ranks.iter().filter(|Rank { identity, target }| {
            identity.job() == job
                && user.is_none_or(|it| it == identity.user || it == identity.uid.to_string())
                && target.user().is_ok_and(|owner| self.may_steer(owner))
        });
        let ranks = ranks
            .sorted_by_key(|it| (&it.identity.seat.world, it.identity.seat.rank))
            .collect_vec();
        match ranks.iter().map(|it| it.identity.uid).unique().collect_vec().as_slice() {
            [] => bail!("no job {given} of yours runs on this node: see `ballast mask list`"),
            [_] => ranks
                .iter()
                .map(|it| steward.enter(&it.target).map(|()| it.target.id.pid))
                .collect(),
            users => bail!(
                "users {} each have a job {job}: ask for USER:{job}",
                users.iter().join(" and ")
            ),
        }
    }

    /// Steps of one job that have their own CPUs are placed apart.
    fn place_job(&self, steward: &mut Steward, pids: &[Pid], policy: &Policy) -> Result<()> {
        steward.survey(&CpuSet::ALL, self.targets());
        let live = pids
            .iter()
            .filter_map(|pid| Some((steward.state.table.tenants.get(pid)?.bound.clone(), *pid)));
        for (bound, pids) in live.into_group_map() {
            let pool = free(steward, &bound, |pid| pids.contains(&pid));
            let masks = plan(policy, &bound, &pool, u32::try_from(pids.len())?)?;
            for (pid, mask) in pids.into_iter().zip(masks) {
                steward.state.table.wish(pid, &mask, Conflict::Share)?;
                steward.entry(pid).into_iter().for_each(|(dossier, _)| dossier.reservation = None);
            }
        }
        steward.commit(None)
    }

    /// `was_read` says that the masks have just been read back.
    fn lines(&self, steward: &mut Steward, pids: &[Pid], was_read: bool) -> Vec<Line> {
        let grants = steward.state.table.grants();
        let owned =
            grants.iter().filter_map(|(cpu, word)| Some((word.owner()?, *cpu))).into_group_map();
        let identities: HashMap<_, _> =
            self.ranks.iter().map(|it| (it.target.id, &it.identity)).collect();
        let line = |&pid: &Pid| {
            let (target, (dossier, tenant)) = steward.target(pid).zip(steward.entry(pid))?;
            let identity = identities.get(&target.id);
            let enforcer =
                if dossier.fence.is_some() { Enforcer::Cpuset } else { Enforcer::Affinity };
            Some(Line {
                pid,
                uid: dossier.uid,
                program: target.name.clone(),
                job: identity.map(|it| it.job()),
                rank: identity.map(|it| it.seat.rank),
                mask: if dossier.loan.is_some() {
                    tenant.lent.clone().unwrap_or(tenant.mask())
                } else {
                    // Pinned threads may be too few for all of a mask.
                    let now = (!was_read).then(|| target.masks().values().collect::<CpuSet>());
                    now.filter(|now| !(tenant.is_steered() && now.is_subset(&tenant.mask())))
                        .unwrap_or(tenant.mask())
                },
                owns: owned.get(&pid).into_iter().flatten().copied().collect(),
                start: tenant.start.clone(),
                lost: tenant.lost.clone(),
                enforcer: tenant.is_steered().then_some(enforcer),
                lends: tenant.lent.is_some(),
                in_kernel: dossier.loan.as_ref().is_some_and(|it| it.in_kernel),
                borrows: dossier.borrows && !dossier.cooperates,
                cooperates: dossier.cooperates,
            })
        };
        pids.iter().filter_map(line).collect()
    }
}
