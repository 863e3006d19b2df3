//! Placement: a pure function from a topology, the allowed CPUs and a policy to a mask for each rank.
//!
//! Every policy works on the machine as if it had only the allowed CPUs. Masks are never empty, and
//! overlap only at the numanode and socket levels, or where a map says so.

mod policy;
mod shares;
mod teams;
#[cfg(test)]
mod tests;
mod variables;

pub use policy::Policy;
pub use variables::resolve;

use super::topology::Topology;
use crate::cpus::CpuSet;
use anyhow::{Context, Result, ensure};
use ballast_common::words::count;
use itertools::Itertools;
use policy::{Level, Rule};
use std::collections::BTreeMap;
use teams::{Aim, Domain, by_distance, by_domain};

const NUMA_NODE: Domain = |leaf| leaf.numa;
const PACKAGE: Domain = |leaf| leaf.package;

/// The masks of a node's `ranks`, in their order. A rank has `threads` threads, or as many as the
/// policy states if that is more. Allowed CPUs that the topology lacks are passed over.
pub fn place(
    topology: &Topology,
    allowed: &CpuSet,
    policy: &Policy,
    ranks: u32,
    threads: u32,
) -> Result<Vec<CpuSet>> {
    policy.check(topology)?;
    let (ranks, threads) = (ranks as usize, threads.max(policy.threads.unwrap_or(1)) as usize);
    let (online, restricted) = (topology.cpus(), &mut None);
    let usable = &online & allowed;
    let machine = if usable == online {
        topology
    } else {
        let within = topology.within(allowed);
        restricted.insert(
            within
                .with_context(|| format!("none of the machine's {} is allowed", online.named()))?,
        )
    };
    let has = format!("{} ({usable})", count(usable.len(), "CPU"));
    ensure!(ranks <= usable.len(), "{ranks} ranks are too many for {has}");
    // A map is how to oversubscribe on purpose.
    ensure!(
        ranks * threads <= usable.len() || matches!(policy.rule, Rule::Map(_)),
        "{} of {threads} threads would need {} CPUs, and can have {has}",
        count(ranks, "rank"),
        ranks * threads
    );
    let teams = match policy.rule {
        _ if ranks == 0 => Vec::new(),
        Rule::Map(ref masks) => return mapped(masks, &usable, ranks),
        Rule::Distrib => {
            let mut masks = Vec::new();
            shares::distrib(machine.root(), ranks, &mut masks);
            return Ok(masks);
        }
        Rule::Scatter(level) => return Ok(at_level(machine, Aim::Apart, level, ranks, threads)),
        Rule::Bunch(level) => return Ok(at_level(machine, Aim::Together, level, ranks, threads)),
        Rule::Numa if ranks > 2 => by_domain(machine, Aim::Apart, NUMA_NODE, threads),
        Rule::Linear | Rule::Numa => shares::linear(machine, threads),
        Rule::Alternate => by_domain(machine, Aim::Apart, PACKAGE, threads),
        Rule::Spread => shares::spread(machine, ranks, threads),
        Rule::Compact(pivot) => {
            ensure!(pivot < usable.len(), "compact cannot start at position {pivot} of {has}");
            shares::compact(machine, pivot, threads)
        }
    };
    Ok(masks(machine, &teams[..ranks]))
}

fn masks(machine: &Topology, teams: &[teams::Team]) -> Vec<CpuSet> {
    teams.iter().map(|team| team.iter().map(|at| machine.leaves()[*at].cpu).collect()).collect()
}

fn at_level(
    machine: &Topology,
    aim: Aim,
    level: Level,
    ranks: usize,
    threads: usize,
) -> Vec<CpuSet> {
    let domain = match level {
        Level::Core => return masks(machine, &by_distance(machine, aim, ranks, threads)),
        Level::NumaNode => NUMA_NODE,
        Level::Socket => PACKAGE,
    };
    // Many ranks get the same mask, and to copy one is much cheaper than to build it.
    let (leaves, mut built) = (machine.leaves(), BTreeMap::new());
    let widen = |team: &teams::Team| {
        let touched = team.iter().map(|at| domain(&leaves[*at])).dedup().collect_vec();
        let whole = |touched: &Vec<_>| {
            leaves.iter().filter(|it| touched.contains(&domain(it))).map(|it| it.cpu).collect()
        };
        CpuSet::clone(built.entry(touched).or_insert_with_key(whole))
    };
    by_domain(machine, aim, domain, threads)[..ranks].iter().map(widen).collect()
}

fn mapped(masks: &[CpuSet], usable: &CpuSet, ranks: usize) -> Result<Vec<CpuSet>> {
    let few = || {
        format!(
            "the map has {} for {ranks} ranks: give each rank one, with `:` between them",
            count(masks.len(), "field")
        )
    };
    let masks = masks.get(..ranks).with_context(few)?;
    for (rank, mask) in masks.iter().enumerate() {
        ensure!(
            mask.is_subset(usable),
            "the map gives rank {rank} {}, outside the allowed {}",
            (mask - usable).named(),
            usable.named()
        );
    }
    Ok(masks.to_vec())
}
