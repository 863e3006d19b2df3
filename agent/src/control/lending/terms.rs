//! The terms of one world's lending: which CPUs each rank holds, what is journalled, and whether
//! lending can work at all.

use super::{usher::Owner, visitors::Borrower};
use crate::{
    control::{
        lever::{self, Group, Lever},
        loan::Loan,
        order::Rank,
        placement,
        steward::Steward,
        target::{ProcessId, Target},
        topology::Topology,
    },
    cpus::CpuSet,
    discover::{launcher::Environment, scout},
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::units::Pid;
use itertools::Itertools;
use nix::sys::utsname::uname;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

/// Open MPI's waits call `sched_yield` when this is set.
pub const YIELD: &str = "OMPI_MCA_mpi_yield_when_idle";

/// Whether `sched_yield` lets another thread of the same group run for long. It takes EEVDF, which
/// came with Linux 6.6, and which nothing but the version tells of.
pub fn yielding_gives_way() -> bool {
    let release = uname().map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default();
    release.split(['.', '-']).map_while(|it| it.parse().ok()).next_tuple() >= Some((6_u32, 6))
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
    if groups.keys().map(CpuSet::len).sum::<usize>() != all.len() {
        groups = [(all, pids.to_vec())].into();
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

/// The outermost group that only the party at `index` is in.
fn own_group(paths: &[Vec<Group>], index: usize) -> Option<&Group> {
    paths[index].iter().find(|group| paths.iter().filter(|path| path.contains(group)).count() == 1)
}

/// Enters a world's loans. `has_ushers` says that its waiters can be made to give way.
pub fn hold(
    steward: &mut Steward,
    engine: ProcessId,
    ranks: &[Rank],
    borrower: Option<&Target>,
    has_ushers: bool,
) -> Result<Vec<Holding>> {
    ranks.iter().try_for_each(|rank| steward.enter(&rank.target))?;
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

    let parties = ranks.iter().map(|rank| &*rank.target).chain(borrower);
    let paths = parties.map(|it| lever::groups_of(&it.process)).collect_vec();
    let is_together = paths[..ranks.len()].iter().all_equal() && yielding_gives_way();
    let holding = |(index, Rank { identity, target }): (usize, &Rank)| {
        let name = format!("rank {}", identity.seat.rank);
        let own = owned
            .get(&identity.pid)
            .with_context(|| format!("another job holds the CPUs of {name}"))?;
        let environment = Environment::of(&target.process);
        let is_open_mpi = scout::has_mapped(&target.process, "libopen-pal");
        let yields = is_together
            && is_open_mpi
            && environment.get(YIELD).is_some_and(|it| ["1", "true"].contains(&it));
        ensure!(
            yields || has_ushers,
            "without the agent or root, only Open MPI's mpirun on Linux 6.6 or later gives way"
        );
        let mut loan = Loan::new(engine, target);
        let lever =
            own_group(&paths, index).map(|group| Lever::lowering(group, target)).transpose();
        loan.levers.extend(lever.with_context(|| format!("{name} cannot give way"))?);
        let group =
            loan.levers.first().map(Lever::grip).transpose()?.map(|grip| Mutex::new((grip, 0)));
        let (dossier, tenant) = steward.entry(identity.pid).context("a rank has ended")?;
        dossier.loan = Some(loan.clone());
        let (target, special) = (Arc::clone(target), loan.special.clone());
        let owner = Arc::new(Owner {
            target,
            tgid: identity.tgid,
            special,
            yields,
            group,
            visited: 0.into(),
        });
        let reach = if dossier.fence.is_some() { own.clone() } else { &all & &tenant.bound };
        Ok(Holding { owner, own: own.clone(), reach, loan })
    };
    ranks.iter().enumerate().map(holding).collect()
}

/// Enters a borrower's loan, and gives the levers that widen its cpusets. `may_share` says whether
/// the operator lets a user lend and borrow across users and cpusets.
pub fn admit(
    steward: &mut Steward,
    engine: ProcessId,
    holdings: &[Holding],
    root: Arc<Target>,
    may_share: &dyn Fn(u32) -> bool,
) -> Result<(Borrower, Vec<Lever>)> {
    let (lent, lender): (CpuSet, _) =
        (holdings.iter().map(|it| &it.own).collect(), holdings[0].owner.target.user()?);
    steward.enter(&root)?;
    let (dossier, tenant) = steward.entry(root.id.pid).context("it has ended")?;
    let crosses = dossier.uid != lender || !lent.is_subset(&tenant.bound);
    if crosses && !(may_share(lender) && may_share(dossier.uid)) {
        bail!(
            "it is another user's or has other CPUs, and `allow.sharing` does not list both users"
        );
    }
    let parties = holdings.iter().map(|it| &it.owner.target).chain([&root]);
    let paths = parties.map(|it| lever::groups_of(&it.process)).collect_vec();
    let own = own_group(&paths, holdings.len()).filter(|_| tenant.mask().is_subset(&lent));
    let lowering = own
        .map(|group| Lever::lowering(group, &root))
        .transpose()
        .context("it cannot be held back")?;
    let widening = Lever::widening(&root, &lent);
    // The cpusets narrow as soon as a lender ends, whether or not the engine lives to see that.
    for holding in holdings {
        let loan = steward.entry(holding.owner.target.id.pid).and_then(|(it, _)| it.loan.as_mut());
        loan.context("a lender has ended")?.levers.extend(widening.iter().cloned());
    }
    Ok((
        Borrower::new(
            steward,
            engine,
            root,
            &lent,
            [widening.clone(), lowering.into_iter().collect()],
        )?,
        widening,
    ))
}
