//! The terms of one world's lending: which CPUs each rank holds, what is journalled, and whether
//! lending can work at all.

use super::{Means, borrower::Borrower, usher::Owner, visitors::Visitors};
use crate::{
    control::{
        groups::{self, Groups, Room},
        lever::Lever,
        loan::Loan,
        order::Rank,
        placement,
        steward::Steward,
        target::{ProcessId, Target},
        topology::Topology,
    },
    cpus::CpuSet,
    discover::scout,
    kernel::features::fair_scheduler,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::units::Pid;
use itertools::Itertools;
use std::{collections::BTreeMap, sync::Arc};

/// What makes waiters give way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Help {
    /// Nothing but their own yielding.
    None,
    /// Ushers, which can do so only within a scheduling group.
    Ushers,
    /// The scheduler, which knows no groups.
    SchedExt,
}

/// One rank's part.
pub struct Holding {
    /// The rank, for its ushers.
    pub owner: Arc<Owner>,
    /// The CPUs that it owns and lends.
    pub own: CpuSet,
    /// Those that its threads may be guests on, and its own.
    pub reach: CpuSet,
    /// How it was before.
    pub loan: Loan,
}

/// Divides the CPUs that ranks were started on together.
pub fn shares(steward: &Steward, pids: &[Pid]) -> Result<BTreeMap<Pid, CpuSet>> {
    let table = &steward.state.table;
    let mut groups = pids.iter().map(|pid| (table.tenants[pid].mask(), *pid)).into_group_map();
    let all: CpuSet = groups.keys().collect();
    // Runtimes that pin their threads pile unbound ranks onto the same first CPUs.
    let is_piled = groups.iter().any(|(cpus, sharers)| sharers.len() > cpus.len());
    if is_piled || groups.keys().map(CpuSet::len).sum::<usize>() != all.len() {
        let bound = pids.iter().fold(CpuSet::ALL, |bound, pid| &bound & &table.tenants[pid].bound);
        groups = [(if is_piled { bound } else { all }, pids.to_vec())].into();
    }
    let mut shares = BTreeMap::new();
    for (cpus, sharers) in groups {
        ensure!(sharers.len() <= cpus.len(), "{} ranks share {}", sharers.len(), cpus.named());
        if let [only] = sharers[..] {
            shares.insert(only, cpus);
            continue;
        }
        let (pool, policy) = (
            table.free(&cpus, |pid| pids.contains(&pid)),
            "distrib".parse().map_err(anyhow::Error::msg)?,
        );
        let masks = placement::place(
            &*Topology::of_this_node()?,
            &pool,
            &policy,
            u32::try_from(sharers.len())?,
            1,
        );
        shares.extend(sharers.into_iter().zip(masks.context("other jobs hold its CPUs")?));
    }
    Ok(shares)
}

/// Whether a rank's waits give way by themselves.
fn yields(Rank { target, .. }: &Rank) -> bool {
    target.origin().yields
        && fair_scheduler().yielding_gives_way
        && scout::has_mapped(&target.process, "libopen-pal")
}

/// Puts those of `parties` that are grouped by session into the room of `rank`, and gives the room.
///
/// Parties that share a session can stay in it, and do unless some of them will be `lowered`. While
/// only a lowered thread of a group runs on a CPU, the group can run up a debt there, for which all
/// its processes are later kept waiting. That must not be the user's whole session.
fn leave_sessions(
    steward: &mut Steward,
    rank: &Rank,
    parties: &[&Target],
    lowered: bool,
) -> Result<Option<Room>> {
    let groups = parties.iter().map(|it| Groups::of(&it.process)).collect_vec();
    let in_sessions =
        parties.iter().zip(&groups).filter(|(_, it)| matches!(it, Groups::Session(_)));
    let (movers, can_stay) =
        (in_sessions.map(|(party, _)| *party).collect_vec(), groups.iter().all_equal());
    let Some(first) = movers.first().filter(|_| lowered || !can_stay) else { return Ok(None) };
    match Room::plan(first, &format!("{}-{}", rank.identity.uid, rank.identity.seat.world)) {
        Ok(room) => steward.gather(&movers, &room).map(|()| Some(room)),
        Err(_) if can_stay => Ok(None),
        Err(error) => Err(error),
    }
}

/// Does what can be done while `ranks` are still in `MPI_Init`: starting the guard and entering a
/// cgroup take milliseconds.
pub fn enrol(means: &Means, ranks: &[&Rank], help: Help) -> Result<()> {
    let Some(first) = ranks.first() else { return Ok(()) };
    let mut steward = Steward::open(&means.journal)?;
    for rank in ranks {
        steward.enter(&rank.target)?;
        steward.entry(rank.identity.pid).map(|(dossier, _)| dossier.lends.get_or_insert(true));
    }
    steward.commit(None)?;
    let targets = ranks.iter().map(|it| &*it.target).collect_vec();
    if help == Help::Ushers {
        leave_sessions(&mut steward, first, &targets, !yields(first))?;
    }
    Ok(())
}

/// Takes `ranks` out of their room. Against other work a room weighs as much as one session, where
/// each rank may have had its own, and it carries the debt that its lowered threads ran up.
pub fn disband(means: &Means, ranks: &[Rank]) -> Result<()> {
    let mut steward = Steward::open(&means.journal)?;
    for rank in ranks {
        steward.leave_room(rank.identity.pid);
    }
    steward.commit(None)
}

/// Sees that `ranks` can give way to one another on the stock scheduler, once the lever is pulled.
fn unite(steward: &mut Steward, ranks: &[Rank], yields: bool) -> Result<Option<Lever>> {
    const APART: &str = "its ranks cannot give way to one another";
    leave_sessions(steward, &ranks[0], &ranks.iter().map(|it| &*it.target).collect_vec(), !yields)
        .context(APART)?;
    let groups = ranks.iter().map(|it| Groups::of(&it.target.process)).collect_vec();
    let merging = (!groups.iter().all_equal())
        .then(|| groups::merging(&groups))
        .transpose()
        .context(APART)?;
    let has_no_turns = groups[0].cgroups().last().filter(|it| it.lists("cpu.rt_runtime_us", "0"));
    if let Some(cgroup) = has_no_turns.filter(|_| !yields) {
        bail!(
            "a waiter could not be given its turns, since {} has no cpu.rt_runtime_us",
            cgroup.path.display()
        );
    }
    Ok(merging)
}

/// Enters a world's loans, and gives the lever to pull once they are committed.
pub fn hold(
    steward: &mut Steward,
    engine: ProcessId,
    ranks: &[Rank],
    help: Help,
) -> Result<(Vec<Holding>, Option<Lever>)> {
    ranks.iter().try_for_each(|rank| steward.enter(&rank.target))?;
    let yields = yields(&ranks[0]);
    ensure!(
        yields || help != Help::None,
        "without the agent or root, only Open MPI on Linux 6.6 or later gives way"
    );
    let merging = if help == Help::SchedExt { None } else { unite(steward, ranks, yields)? };
    let pids = ranks.iter().map(|rank| rank.identity.pid).collect_vec();
    for (pid, share) in shares(steward, &pids)? {
        let (dossier, tenant) = steward.entry(pid).context("a rank has ended")?;
        ensure!(dossier.loan.is_none(), "process {pid} is lending or borrowing already");
        tenant.lent = Some(share);
    }
    let grants = steward.state.table.grants();
    let lent = grants
        .iter()
        .filter(|(_, word)| word.is_lent())
        .filter_map(|(cpu, word)| Some((word.owner()?, *cpu)));
    let owned = lent.filter(|(pid, _)| pids.contains(pid)).into_grouping_map().collect::<CpuSet>();
    let all: CpuSet = owned.values().collect();
    let holding = |Rank { identity, target }: &Rank| {
        let own = owned.get(&identity.pid).context("another job holds its CPUs")?.clone();
        let (dossier, tenant) = steward.entry(identity.pid).context("a rank has ended")?;
        let loan = Loan::new(engine, target, merging.iter().cloned().collect());
        let loan = dossier.loan.insert(Loan { in_kernel: help == Help::SchedExt, ..loan }).clone();
        let (target, special) = (Arc::clone(target), loan.special.clone());
        let owner =
            Arc::new(Owner { target, tgid: identity.tgid, special, yields, visited: 0.into() });
        let reach = if dossier.fence.is_some() { own.clone() } else { &all & &tenant.bound };
        Ok(Holding { owner, own, reach, loan })
    };
    Ok((ranks.iter().map(holding).collect::<Result<_>>()?, merging))
}

/// Sees that `ranks` can give way to `root` on the stock scheduler. Gives the room that they share,
/// or the levers that lower the lender's group and a meek borrower's.
fn weigh(
    steward: &mut Steward,
    ranks: &[Rank],
    root: &Target,
    is_meek: bool,
) -> Result<(Option<Room>, [Option<Lever>; 2])> {
    let lenders = ranks.iter().map(|it| &*it.target).collect_vec();
    let room = leave_sessions(steward, &ranks[0], &[&lenders[..], &[root]].concat(), true)?;
    let [theirs, its] = [lenders[0], root].map(|it| Groups::of(&it.process));
    let lower = |own: &Groups, other, parties: &[&Target]| {
        own.apart_from(other).map(|it| Lever::lowering(it, parties)).transpose()
    };
    let weights = [
        lower(&theirs, &its, &lenders).context("the lender cannot give way")?,
        if is_meek {
            lower(&its, &theirs, &[root]).context("it cannot be held back")?
        } else {
            None
        },
    ];
    Ok((room, weights))
}

/// Lets `root` and its descendants borrow from `ranks`, which lend `lent`.
pub fn admit(
    steward: &mut Steward,
    means: &Means,
    ranks: &[Rank],
    lent: &CpuSet,
    root: Arc<Target>,
    help: Help,
) -> Result<Borrower> {
    steward.enter(&root)?;
    let (lender, (dossier, tenant)) =
        (ranks[0].identity.uid, steward.entry(root.id.pid).context("it has ended")?);
    ensure!(dossier.loan.is_none(), "it borrows from another job");
    ensure!(dossier.fence.is_none(), "it is held by a cpuset of its own");
    let bulletin = means.bulletin.filter(|_| dossier.cooperates);
    let crosses = dossier.uid != lender || !lent.is_subset(&tenant.bound);
    let is_meek = tenant.mask().is_subset(lent) && bulletin.is_none();
    if crosses && !means.lets_share([lender, dossier.uid]) {
        bail!(
            "it is another user's or has other CPUs, and `allow.sharing` does not list both users"
        );
    }
    let (room, weights) = if help == Help::SchedExt {
        Default::default()
    } else {
        weigh(steward, ranks, &root, is_meek)?
    };
    let widening = Lever::widening(&root, lent).context("its cpuset cannot be widened")?;
    // The cpusets narrow as soon as a lender ends, whether or not the engine lives to see that.
    let levers = widening.iter().chain(weights.iter().flatten()).cloned().collect_vec();
    let mut pulled =
        steward.state.dossiers.values().flat_map(|it| &it.loan).flat_map(|it| &it.levers);
    ensure!(
        !pulled.any(|other| levers.iter().any(|it| it.path() == other.path())),
        "another loan has changed its cgroups"
    );
    for rank in ranks {
        let loan = steward.entry(rank.identity.pid).and_then(|(it, _)| it.loan.as_mut());
        loan.context("a lender has ended")?.levers.extend(levers.iter().cloned());
    }
    let loan = Loan { moves_itself: bulletin.is_some(), ..Loan::new(means.engine, &root, levers) };
    steward.entry(root.id.pid).context("it has ended")?.0.loan = Some(loan.clone());
    let mut borrower =
        Borrower::new(root, loan, lent, Visitors::new(is_meek, weights, bulletin), room);
    borrower.enter_family(steward)?;
    steward.commit(None)?;
    widening.iter().try_for_each(|lever| lever.set(true)).map(|()| borrower)
}
