//! How often to sample each CPU.
//!
//! A sample delays its thread by some microseconds, and in a tight exchange every other thread of
//! the world then waits as long. So a world gets as many samples as fit a fixed share of its time,
//! and its busy threads share them.

use super::member::Member;
use crate::cpus::CpuSet;
use ballast_common::units::{Cpu, Nanos};
use itertools::Itertools;
use std::collections::BTreeMap;

/// The share of a job's time that samples may take under `ballast run`. The rest of the promised 1%
/// is for the scheduler's hooks and the engine's own work.
pub const FULL_BUDGET: f64 = 0.0068;
/// However dear or cheap samples seem, each is taken to cost something in this range.
const COSTS: [Nanos; 2] = [Nanos(3_000), Nanos(30_000)];
/// Beyond this many threads the rate stops falling: fewer samples would tell nothing of a rank, and
/// the kernel's own tick costs far more.
const MOST_SHARERS: u64 = 64;
/// A thread is busy if it is on a CPU for this share of the window.
const BUSY: f64 = 0.05;

/// The time between samples for each of `threads` that share a `budget`.
fn period(cost: Nanos, budget: f64, threads: u64) -> Nanos {
    cost.clamp(COSTS[0], COSTS[1]).scaled(threads.clamp(1, MOST_SHARERS) as f64 / budget)
}

/// The period for each CPU that `members` use. Where worlds share a CPU, the slower rate holds.
pub fn plan<'a>(
    members: impl Iterator<Item = &'a mut Member>,
    cost: Nanos,
) -> BTreeMap<Cpu, Nanos> {
    let mut plan = BTreeMap::new();
    let worlds =
        members.into_group_map_by(|it| (it.identity().uid, it.identity().seat.world.clone()));
    for members in worlds.into_values() {
        let (mut cpus, mut busy, mut size) = (CpuSet::default(), 0, members.len() as u64);
        for member in &members {
            let used: CpuSet = member.live().flat_map(|thread| thread.cpus.iter()).collect();
            let threads =
                member.live().filter(|it| it.on_cpu.total().share_of(member.elapsed()) > BUSY);
            busy += threads.count().min(used.len()).max(1) as u64;
            size = size.max(member.identity().seat.size.unwrap_or(0).into());
            cpus.extend(used.iter().chain(member.identity().first_cpus.iter()));
        }
        let budget = members.iter().map(|it| it.admission.budget).fold(1.0, f64::min);
        let period = period(cost, budget, size * busy / members.len() as u64);
        for cpu in cpus.iter() {
            let planned = plan.entry(cpu).or_default();
            *planned = period.max(*planned);
        }
        for member in members {
            member.sampling_period = member.sampling_period.max(period);
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_falls_as_threads_grow_down_to_a_floor() {
        let periods = [0, 1, 2, 64, 4096].map(|threads| period(Nanos(10_000), 0.01, threads));
        assert_eq!(periods, [1, 1, 2, 64, 64].map(Nanos::millis));
    }
}
