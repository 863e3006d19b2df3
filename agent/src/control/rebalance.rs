//! Gives a CPU another owner when one rank is steadily busier.
//!
//! A rank's time outside MPI is taken to fall in proportion to the CPUs that its threads can fill.

use super::{
    journal::Journal, lending::terms::shares, order::Rank, reading::Reading, steward::Steward,
    table::Conflict, topology::Topology,
};
use crate::cpus::CpuSet;
use anyhow::{Context, Result};
use ballast_common::units::{Cpu, Nanos, Pid};
use itertools::Itertools;
use std::collections::HashMap;

const PERIOD: Nanos = Nanos::millis(300);
/// A move must promise to shorten the two ranks' longer time by this share.
const GAIN: f64 = 0.1;
/// And do so in this many periods in a row. Each move the other way doubles that.
const STEADY: u32 = 3;

/// One rank in one period.
#[derive(Clone, Copy, Debug)]
struct Load {
    /// The share of the period that it spent outside MPI.
    busy: f64,
    /// The CPUs that it owns.
    cpus: usize,
    /// Its threads that work.
    threads: usize,
}

impl Load {
    fn with(self, cpus: usize) -> f64 {
        self.busy * self.cpus.min(self.threads) as f64 / cpus.min(self.threads).max(1) as f64
    }
}

/// Decides, and has no effects.
#[derive(Default)]
struct Rebalancer {
    /// For how many periods each rank has been one that would gain.
    streaks: HashMap<usize, u32>,
    /// How often each rank has given a CPU away.
    gifts: HashMap<usize, u32>,
}

impl Rebalancer {
    /// The moves of one CPU each that a period calls for, as indices of the giver and the taker.
    fn moves(&mut self, loads: &[Load]) -> Vec<(usize, usize)> {
        let ranked = |key: fn(&Load) -> f64| {
            (0..loads.len()).sorted_by(move |a, b| key(&loads[*a]).total_cmp(&key(&loads[*b])))
        };
        let givers = ranked(|it| it.with(it.cpus.max(2) - 1)).filter(|it| loads[*it].cpus > 1);
        let takers = ranked(|it| -it.busy).filter(|it| loads[*it].threads > loads[*it].cpus);
        let longest = loads.iter().map(|it| it.busy).fold(0.0, f64::max);
        let gains = |&(giver, taker): &(usize, usize)| {
            let (giver, taker) = (loads[giver], loads[taker]);
            let after = giver.with(giver.cpus - 1).max(taker.with(taker.cpus + 1));
            // One CPU more among many gains little, so only the giver's margin is fixed.
            taker.busy > longest * (1.0 - GAIN)
                && after < taker.busy
                && giver.with(giver.cpus - 1) < taker.busy * (1.0 - GAIN)
        };
        let pairs = givers.zip(takers).take_while(gains).collect_vec();
        self.streaks.retain(|rank, _| pairs.iter().any(|(_, taker)| taker == rank));
        let mut is_steady = |&(giver, taker): &(usize, usize)| {
            let streak = self.streaks.entry(taker).and_modify(|it| *it += 1).or_insert(1);
            let steady = *streak >= STEADY << self.gifts.get(&taker).map_or(0, |it| *it).min(6);
            *self.gifts.entry(giver).or_default() += u32::from(steady);
            steady
        };
        pairs.into_iter().filter(|pair| is_steady(pair)).collect()
    }
}

/// One world's rebalancing.
#[derive(Default)]
pub struct Rebalancing {
    rebalancer: Rebalancer,
    last: Vec<Reading>,
}

impl Rebalancing {
    /// Takes in the ranks' latest `readings`, and gives the masks that it has changed.
    pub fn step(
        &mut self,
        journal: &Journal,
        ranks: &[Rank],
        readings: &[&Reading],
    ) -> Result<Vec<(Pid, CpuSet)>> {
        let periods =
            readings.iter().zip(&self.last).map(|(now, last)| now.since(last)).collect_vec();
        if periods.iter().any(|period| period.elapsed < PERIOD) && self.last.len() == ranks.len() {
            return Ok(Vec::new());
        }
        if std::mem::replace(&mut self.last, readings.iter().copied().cloned().collect()).len()
            != ranks.len()
        {
            self.rebalancer = Rebalancer::default();
            return Ok(Vec::new());
        }
        let mut steward = Steward::open(journal)?;
        if ranks.iter().any(|rank| steward.enter(&rank.target).is_err()) {
            return Ok(Vec::new());
        }
        let pids = ranks.iter().map(|rank| rank.identity.pid).collect_vec();
        let mut masks = shares(&steward, &pids)?;
        let loads = periods.iter().zip(&pids).map(|(period, pid)| Load {
            busy: 1.0 - period.waited.share_of(period.elapsed),
            cpus: masks[pid].len(),
            threads: period.loads().count(),
        });
        let moves = self.rebalancer.moves(&loads.collect_vec());
        if moves.is_empty() {
            return Ok(Vec::new());
        }
        let topology = Topology::of_this_node()?;
        for (giver, taker) in moves.into_iter().map(|(giver, taker)| (pids[giver], pids[taker])) {
            let far = |from: Cpu, pid| {
                masks[&pid].iter().map(|to| i64::from(topology.distance(from, to))).sum::<i64>()
            };
            let offered = &masks[&giver] & &steward.state.table.tenants[&taker].bound;
            let cpu = offered.iter().min_by_key(|cpu| far(*cpu, taker) - far(*cpu, giver));
            let cpu = CpuSet::from(cpu.context("its ranks have cpusets of their own")?);
            masks.extend([(giver, &masks[&giver] - &cpu), (taker, &masks[&taker] | &cpu)]);
        }
        for (pid, mask) in &masks {
            steward.state.table.wish(*pid, mask, Conflict::Share)?;
        }
        steward.commit(None)?;
        Ok(masks.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPUs that ranks of 16 threads and 8 CPUs end with, and how many moves that took.
    fn simulate(ranks: usize, work: impl Fn(usize, usize) -> f64) -> (Vec<usize>, usize) {
        let (mut cpus, mut count, mut rebalancer) = (vec![8; ranks], 0, Rebalancer::default());
        let mut noise = fastrand::Rng::with_seed(7);
        for period in 0..500 {
            let time = |(rank, cpus): (usize, &usize)| work(period, rank) / (*cpus).min(16) as f64;
            let times = cpus.iter().enumerate().map(time).collect_vec();
            let longest = times.iter().copied().fold(0.0, f64::max);
            let loads = times.iter().zip(&cpus).map(|(time, &cpus)| Load {
                busy: time / longest * (0.95 + 0.1 * noise.f64()),
                cpus,
                threads: 16,
            });
            for (giver, taker) in rebalancer.moves(&loads.collect_vec()) {
                (cpus[giver], cpus[taker], count) = (cpus[giver] - 1, cpus[taker] + 1, count + 1);
            }
        }
        (cpus, count)
    }

    #[test]
    fn cpus_go_to_the_busy_ranks_and_stay() {
        assert_eq!(simulate(2, |_, rank| [3.0, 1.0][rank]), (vec![12, 4], 4));
        let (cpus, moves) = simulate(32, |_, rank| if rank % 8 == 0 { 9.0 } else { 1.0 });
        assert_eq!((cpus.iter().step_by(8).sum::<usize>(), moves), (64, 32));
    }

    #[test]
    fn noise_and_an_imbalance_that_keeps_moving_move_nothing() {
        assert_eq!(simulate(32, |_, _| 1.0).1, 0);
        assert_eq!(simulate(4, |period, rank| if period / 2 % 4 == rank { 5.0 } else { 1.0 }).1, 0);
        assert!(simulate(2, |period, rank| if period / 4 % 2 == rank { 5.0 } else { 1.0 }).1 < 8);
    }
}
