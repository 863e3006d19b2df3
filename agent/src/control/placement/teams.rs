//! The policies that first cut the machine into teams, as many neighbouring CPUs as a rank has
//! threads, and then choose the order in which ranks get them.
//!
//! Teams come in tiers, and a tier is used up before the next: each core's first CPU, then each
//! core's second, and within each of those the teams that lie in one NUMA node and one package
//! before those that do not. CPUs are positions in topology order.

use crate::control::topology::{Kind, Leaf, Object, Topology};
use itertools::Itertools;
use std::collections::BTreeMap;

pub(super) type Team = Vec<usize>;
/// The number of a CPU's NUMA node or package.
pub(super) type Domain = fn(&Leaf) -> u32;

/// The CPUs of each core.
pub(super) fn cores(machine: &Topology) -> Vec<Team> {
    let by_core = (0..machine.leaves().len()).chunk_by(|at| machine.leaves()[*at].core);
    by_core.into_iter().map(|(_, core)| core.collect()).collect()
}

/// Each core's first CPU, then each core's second, and so on.
pub(super) fn rounds(machine: &Topology) -> Vec<Vec<usize>> {
    let cores = cores(machine);
    let round = |nth| cores.iter().filter_map(|core| core.get(nth).copied()).collect_vec();
    (0..cores.iter().map(Vec::len).max().unwrap_or(0)).map(round).collect()
}

struct Cutter {
    threads: usize,
    is_free: Vec<bool>,
    next: usize,
    /// What the objects visited so far had left over.
    rest: Vec<usize>,
    teams: Vec<Team>,
}

impl Cutter {
    /// Makes each team under the lowest object that has enough CPUs left.
    fn cut(&mut self, object: &Object) {
        let start = self.rest.len();
        if let Kind::Cpu(_) = object.kind {
            self.rest.extend(self.is_free[self.next].then_some(self.next));
            self.next += 1;
        }
        object.children.iter().for_each(|child| self.cut(child));
        while self.rest.len() - start >= self.threads {
            self.teams.push(self.rest.drain(start..start + self.threads).collect());
        }
    }
}

fn tiers(machine: &Topology, threads: usize) -> Vec<Vec<Team>> {
    let (leaves, mut tiers, mut rest) = (machine.leaves(), Vec::new(), Vec::new());
    for round in rounds(machine) {
        let mut is_free = vec![false; leaves.len()];
        round.into_iter().chain(rest).for_each(|at| is_free[at] = true);
        let mut cutter = Cutter { threads, is_free, next: 0, rest: Vec::new(), teams: Vec::new() };
        cutter.cut(machine.root());
        let is_local =
            |team: &Team| team.iter().map(|at| (leaves[*at].numa, leaves[*at].package)).all_equal();
        let (local, straddling) = cutter.teams.into_iter().sorted().partition(is_local);
        tiers.extend([local, straddling]);
        rest = cutter.rest;
    }
    tiers
}

/// Whether ranks keep apart or together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aim {
    Apart,
    Together,
}

/// Takes, each time, the team whose sum of squared distances to those taken from its tier is the
/// largest or the smallest. Ties go to the lowest CPU number.
pub(super) fn by_distance(machine: &Topology, aim: Aim, ranks: usize, threads: usize) -> Vec<Team> {
    let cpu = |team: &Team| machine.leaves()[team[0]].cpu;
    let has_smt = cores(machine).len() < machine.leaves().len();
    let sign = if aim == Aim::Apart { -1 } else { 1 };
    let mut taken = Vec::new();
    for mut tier in tiers(machine, threads) {
        let closest_pair = || {
            let pairs = tier.iter().map(cpu).tuple_windows();
            pairs.map(|(a, b)| (machine.distance(a, b), a.min(b))).min().map(|(_, first)| first)
        };
        let start = (aim == Aim::Together && !has_smt).then(closest_pair).flatten();
        tier.sort_by_key(|team| (Some(cpu(team)) != start, cpu(team)));
        let mut costs = tier.iter().map(|team| (0_i64, team[0])).collect_vec();
        while taken.len() < ranks
            && let Some(best) = costs.iter().position_min_by_key(|(cost, _)| *cost)
        {
            let distances = machine.distances(costs.remove(best).1);
            for (cost, at) in &mut costs {
                *cost += sign * i64::from(distances[*at]).pow(2);
            }
            taken.push(tier.remove(best));
        }
    }
    taken
}

/// Goes round the domains, passing over those that are full, or fills one after another.
pub(super) fn by_domain(machine: &Topology, aim: Aim, domain: Domain, threads: usize) -> Vec<Team> {
    let order = |mut tier: Vec<Team>| {
        let mut seen = BTreeMap::new();
        let keyed = tier.drain(..).map(|team| {
            let domain = domain(&machine.leaves()[team[0]]);
            let turn = seen.entry(domain).and_modify(|it| *it += 1).or_insert(0);
            ((aim == Aim::Apart).then_some(*turn), domain, team)
        });
        keyed.sorted().map(|(_, _, team)| team)
    };
    tiers(machine, threads).into_iter().flat_map(order).collect()
}
