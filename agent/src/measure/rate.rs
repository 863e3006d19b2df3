//! How often to sample each CPU.
//!
//! A sample delays its thread by some microseconds, and in a tight exchange every other thread of
//! the world then waits as long. So a world gets a fixed number of samples a second, which its
//! busy threads share.

use super::ledger::Member;
use crate::record::CpuSet;
use ballast_common::units::{Cpu, Nanos};
use itertools::Itertools;
use std::collections::BTreeMap;

/// Fewer samples than this would tell nothing of a rank, and the kernel's own tick costs far more.
const LONGEST_PERIOD: Nanos = Nanos::millis(100);
/// A thread is busy if it is on a CPU for this share of the window.
const BUSY: f64 = 0.05;

/// The time between samples for each of `threads` that share `per_second` samples.
fn period(per_second: u32, threads: u64) -> Nanos {
    Nanos(threads.max(1).saturating_mul(1_000_000_000) / u64::from(per_second.max(1)))
        .min(LONGEST_PERIOD)
}

/// The period for each CPU that `members` use. Where worlds share a CPU, the slower rate holds.
pub fn plan<'a>(
    members: impl Iterator<Item = &'a mut Member>,
    per_second: u32,
) -> BTreeMap<Cpu, Nanos> {
    let mut plan = BTreeMap::new();
    let worlds =
        members.into_group_map_by(|it| (it.identity.seat.launcher, it.identity.seat.world.clone()));
    for members in worlds.into_values() {
        let (mut cpus, mut busy, mut size) = (CpuSet::default(), 0, members.len() as u64);
        for member in &members {
            let used: CpuSet = member.live.iter().flat_map(|thread| thread.cpus.iter()).collect();
            let threads =
                member.live.iter().filter(|it| it.on_cpu.total().share_of(member.elapsed()) > BUSY);
            busy += threads.count().min(used.len()).max(1) as u64;
            size = size.max(member.identity.seat.size.unwrap_or(0).into());
            cpus.extend(used.iter().chain(member.identity.first_cpus.iter()));
        }
        let period = period(per_second, size * busy / members.len() as u64);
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
        let periods = [0, 1, 2, 64, 4096].map(|threads| period(1000, threads));
        assert_eq!(periods, [1, 1, 2, 64, 100].map(Nanos::millis));
    }
}
