//! Notices other work on a world's CPUs.
//!
//! A waiter that spins is lent in the idle class. Beside any other task that stays runnable, even one
//! of that class, the fair scheduler then keeps the job off the CPU for far longer than its share.

use super::member::Member;
use crate::{cpus::CpuSet, kernel};
use ballast_common::units::{Cpu, Nanos};
use procfs::{CurrentSI, KernelStats, process::Process};
use std::fmt;

/// The kernel counts in ticks, so a share of a shorter time would tell little.
const PERIOD: Nanos = Nanos::millis(400);
const LOOK: Nanos = Nanos::millis(60);
/// Other work that takes more than this of the CPUs' time in a period ends the lending, as soon as it has.
const TOLERANCE: f64 = 0.25;

/// The error of a world whose CPUs other work takes.
#[derive(Debug)]
pub struct Crowded;

impl Crowded {
    /// Lending is tried again after this long.
    pub const PAUSE: Nanos = Nanos::millis(600_000);
}

impl fmt::Display for Crowded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("other work is on the ranks' CPUs, and their MPI only spins")
    }
}

impl std::error::Error for Crowded {}

#[derive(Default)]
pub(super) struct Rivals {
    /// When the period began, and how much more the CPUs had run by then than the ranks and this process.
    start: Option<(Nanos, i64)>,
    looked: Nanos,
}

fn surplus_ticks(members: &[Member], cpus: &CpuSet) -> Option<i64> {
    let online =
        aya::util::online_cpus().ok()?.into_iter().zip(KernelStats::current().ok()?.cpu_time);
    let busy = online
        .filter(|(cpu, _)| cpus.contains(Cpu(*cpu)))
        .map(|(_, it)| it.user + it.nice + it.system);
    let own = Process::myself().ok()?;
    let processes = members.iter().map(|it| &it.holding.owner.target.process).chain([&own]);
    let ran =
        processes.map(|it| it.stat().ok().map(|it| it.utime + it.stime)).sum::<Option<u64>>()?;
    Some(busy.sum::<u64>().cast_signed() - ran.cast_signed())
}

impl Rivals {
    /// Fails if other work has taken too much in this period.
    pub(super) fn check(&mut self, members: &[Member]) -> Result<(), Crowded> {
        let now = kernel::now();
        if now - self.looked < LOOK {
            return Ok(());
        }
        self.looked = now;
        let cpus: CpuSet = members.iter().map(|it| &it.holding.own).collect();
        let Some(surplus) = surplus_ticks(members, &cpus) else { return Ok(()) };
        let (then, before) = *self.start.get_or_insert((now, surplus));
        if now - then >= PERIOD {
            self.start = Some((now, surplus));
        }
        let taken = (surplus - before) as f64 / procfs::ticks_per_second() as f64;
        let allowed = TOLERANCE * (now - then).max(PERIOD).seconds() * cpus.len() as f64;
        if taken > allowed { Err(Crowded) } else { Ok(()) }
    }
}
