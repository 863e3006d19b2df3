//! Which CPU each working thread runs on. It has no effects.
//!
//! A rank's first threads stay on its own CPUs, one on each. The rest are its guests. They start
//! evenly spread, which suits any imbalance however fast it moves, and then follow steady loads.

use crate::cpus::CpuSet;
use ballast_common::units::{Cpu, Pid};
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap};

/// A guest moves only if that takes this share off the load of the CPU that it leaves.
const MARGIN: f64 = 0.15;

/// One rank.
pub struct Team {
    /// Its own CPUs. There is at least one.
    pub own: CpuSet,
    /// All that its threads may use, its own too.
    pub reach: CpuSet,
    /// Its working threads, with the share of a CPU that each uses.
    pub workers: Vec<(Pid, f64)>,
}

impl Team {
    /// The threads that it has no CPU for.
    pub fn spares(&self) -> &[(Pid, f64)] {
        self.workers.get(self.own.len()..).unwrap_or_default()
    }

    /// The CPU that a spare is the double of. Its data is likeliest to be near that.
    fn anchor(&self, spare: usize) -> Cpu {
        self.own.iter().nth(spare % self.own.len()).unwrap_or_default()
    }
}

/// Each working thread's CPU.
pub type Layout = BTreeMap<Pid, Cpu>;
/// How far apart two CPUs are.
pub type Distance<'a> = &'a dyn Fn(Cpu, Cpu) -> u32;

/// The layout with no guests: each rank's workers take its own CPUs in turn.
pub fn at_home(teams: &[Team]) -> Layout {
    teams
        .iter()
        .flat_map(|team| team.workers.iter().map(|it| it.0).zip(team.own.iter().cycle()))
        .collect()
}

/// The layout to start from: each guest on the nearest of the CPUs that have the fewest.
pub fn spread(teams: &[Team], distance: Distance) -> Layout {
    let at_home =
        teams.iter().flat_map(|team| team.workers.iter().map(|it| it.0).zip(team.own.iter()));
    let mut layout: Layout = at_home.collect();
    let mut threads = layout.values().copied().counts();
    let mut visited = teams.iter().map(|team| team.own.clone()).collect_vec();
    for round in 0..teams.iter().map(|team| team.spares().len()).max().unwrap_or(0) {
        for (team, visited) in teams.iter().zip(&mut visited) {
            let Some((tid, _)) = team.spares().get(round) else { continue };
            if team.reach.is_subset(visited) {
                *visited = CpuSet::default();
            }
            // Counting on from its own CPU makes a ring, so that the last rank is not left only its own.
            let anchor = team.anchor(round);
            let cost = |cpu: &Cpu| {
                (threads.get(cpu).copied(), distance(anchor, *cpu), cpu.0.wrapping_sub(anchor.0))
            };
            let cpu = (&team.reach - visited).iter().min_by_key(cost).unwrap_or(anchor);
            visited.extend([cpu]);
            *threads.entry(cpu).or_default() += 1;
            layout.insert(*tid, cpu);
        }
    }
    layout
}

/// Moves guests from CPUs with much work to the nearest ones with little.
pub fn follow(teams: &[Team], layout: &mut Layout, distance: Distance) {
    let mut loads: HashMap<Cpu, f64> =
        teams.iter().flat_map(|it| it.own.iter()).map(|cpu| (cpu, 0.0)).collect();
    for (tid, load) in teams.iter().flat_map(|team| &team.workers) {
        layout.get(tid).into_iter().for_each(|cpu| *loads.entry(*cpu).or_default() += load);
    }
    let guests =
        teams.iter().flat_map(|team| team.spares().iter().enumerate().map(move |it| (team, it)));
    let mut least = loads.values().copied().fold(f64::MAX, f64::min);
    for (team, (index, &(tid, load))) in guests.sorted_by(|a, b| b.1.1.1.total_cmp(&a.1.1.1)) {
        let Some(from) = layout.get_mut(&tid) else { continue };
        let limit = loads[from] * (1.0 - MARGIN);
        if loads[from] - load > limit || least + load > limit {
            continue;
        }
        let candidates = team.reach.iter().filter_map(|cpu| Some((cpu, loads.get(&cpu)? + load)));
        let candidates = candidates.filter(|(_, after)| *after <= limit).collect_vec();
        let best = candidates.iter().map(|(_, after)| *after).fold(f64::MAX, f64::min);
        let good = candidates.into_iter().filter(|(_, after)| after * (1.0 - MARGIN) <= best);
        if let Some((to, after)) = good.min_by_key(|(cpu, _)| distance(team.anchor(index), *cpu)) {
            loads.entry(*from).and_modify(|it| *it -= load);
            loads.insert(to, after);
            (*from, least) = (to, loads.values().copied().fold(f64::MAX, f64::min));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cores of two CPUs, in packages of 64.
    fn distance(a: Cpu, b: Cpu) -> u32 {
        [1, 2, 64].into_iter().map(|size| u32::from(a.0 / size != b.0 / size)).sum()
    }

    fn teams(ranks: u32, own: u32, threads: u32, load: impl Fn(u32) -> f64) -> Vec<Team> {
        let team = |rank| Team {
            own: (rank * own..(rank + 1) * own).map(Cpu).collect(),
            reach: (0..ranks * own).map(Cpu).collect(),
            workers: (0..threads).map(|thread| (Pid(rank * 1000 + thread), load(rank))).collect(),
        };
        (0..ranks).map(team).collect()
    }

    fn greatest_load(teams: &[Team], layout: &Layout) -> f64 {
        let loads = teams.iter().flat_map(|it| &it.workers).map(|(tid, load)| (layout[tid], *load));
        loads.into_grouping_map().sum().into_values().fold(0.0, f64::max)
    }

    #[test]
    fn guests_start_evenly_spread_and_apart_from_their_own_rank() {
        for (ranks, own, threads) in [(2, 1, 2), (3, 1, 2), (4, 2, 8), (64, 4, 16), (256, 1, 2)] {
            let teams = teams(ranks, own, threads, |_| 0.1);
            let layout = spread(&teams, &distance);
            let counts = layout.values().counts();
            let (fewest, most) = counts.values().minmax().into_option().unwrap();
            assert!(counts.len() == (ranks * own) as usize && most - fewest <= 2, "{ranks} ranks");
            for team in &teams {
                assert!(team.workers.iter().map(|(tid, _)| layout[tid]).all_unique());
            }
        }
        let layout = spread(&teams(256, 1, 2, |_| 0.1), &distance);
        assert!((0..256).all(|rank| layout[&Pid(rank * 1000 + 1)] == Cpu(rank ^ 1)));
    }

    #[test]
    fn guests_follow_the_load_within_their_package_and_then_rest() {
        let uneven = teams(64, 4, 16, |rank| if rank % 16 < 4 { 0.25 } else { 0.01 });
        let mut layout = spread(&uneven, &distance);
        assert!(greatest_load(&uneven, &layout) > 0.9);
        (0..3).for_each(|_| follow(&uneven, &mut layout, &distance));
        assert!(greatest_load(&uneven, &layout) < 0.35);
        assert!(layout.iter().all(|(tid, cpu)| tid.0 / 16_000 == cpu.0 / 64));
        let settled = layout.clone();
        follow(&uneven, &mut layout, &distance);
        assert_eq!(layout, settled);
    }

    #[test]
    fn an_even_layout_stays_under_noise() {
        for heavy in [0.45, 0.26] {
            let teams = teams(2, 1, 2, |rank| if rank == 0 { heavy } else { 0.5 - heavy });
            let mut layout = spread(&teams, &distance);
            follow(&teams, &mut layout, &distance);
            assert_eq!(layout.values().map(|cpu| cpu.0).collect_vec(), [0, 1, 1, 0]);
        }
    }
}
