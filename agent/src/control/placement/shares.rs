//! The policies that walk the machine in topology order: linear, compact, spread and distrib.
//! CPUs are positions in that order, and there are enough of them for every thread.

use super::teams::{Team, cores, rounds};
use crate::{
    control::topology::{Object, Topology},
    cpus::CpuSet,
};
use itertools::Itertools;
use std::collections::VecDeque;

/// Divides `total` in proportion to `weights`, rounding in favour of the earlier ones.
fn shares(weights: impl Iterator<Item = usize>, total: usize) -> impl Iterator<Item = usize> {
    let ends = weights.fold(vec![0], |mut ends, weight| {
        ends.push(ends[ends.len() - 1] + weight);
        ends
    });
    let whole = ends[ends.len() - 1].max(1);
    ends.into_iter()
        .map(move |end| (end * total).div_ceil(whole))
        .tuple_windows()
        .map(|(a, b)| b - a)
}

pub(super) fn linear(machine: &Topology, threads: usize) -> Vec<Team> {
    rounds(machine).concat().chunks_exact(threads).map(Vec::from).collect()
}

/// Each rank starts on a new core. What it leaves of a core waits until all have been used.
pub(super) fn compact(machine: &Topology, pivot: usize, threads: usize) -> Vec<Team> {
    let mut queue = VecDeque::from(cores(machine));
    queue.rotate_left(queue.iter().position(|core| core.contains(&pivot)).unwrap_or(0));
    let team = || {
        let mut team = Team::new();
        while team.len() < threads {
            team.extend(queue.pop_front()?);
        }
        queue.extend(Some(team.split_off(threads)).filter(|rest| !rest.is_empty()));
        Some(team)
    };
    std::iter::from_fn(team).collect()
}

pub(super) fn spread(machine: &Topology, ranks: usize, threads: usize) -> Vec<Team> {
    let (leaves, cores) = (machine.leaves(), cores(machine));
    let teams: Vec<Team> = match cores.len() / ranks {
        0 => Vec::new(),
        1 => {
            let packages = cores.chunk_by(|a, b| leaves[a[0]].package == leaves[b[0]].package);
            let shares = shares(packages.clone().map(<[_]>::len), ranks);
            packages.zip(shares).flat_map(|(cores, share)| &cores[..share]).cloned().collect()
        }
        each => cores.chunks_exact(each).take(ranks).map(<[_]>::concat).collect(),
    };
    if teams.len() == ranks && teams.iter().all(|team| team.len() >= threads) {
        return teams;
    }
    // Whole cores will not do, so the CPUs are divided.
    let start = |rank| rank * leaves.len() / ranks;
    (0..ranks).map(|rank| (start(rank)..start(rank + 1)).collect()).collect()
}

/// Adds the masks of so many `ranks` under `object`, as hwloc-distrib(1) makes them.
pub(super) fn distrib(object: &Object, ranks: usize, masks: &mut Vec<CpuSet>) {
    match (ranks, masks.last_mut(), &object.children[..]) {
        // No CPU is left out: those without a rank go to the rank before them.
        (0, Some(previous), _) => previous.extend(object.cpus()),
        (1, ..) => masks.push(object.cpus().into_iter().collect()),
        (.., children) => {
            let shares = shares(children.iter().map(Object::weight), ranks);
            children.iter().zip(shares).for_each(|(child, share)| distrib(child, share, masks));
        }
    }
}
