//! Notices other work on a world's CPUs.
//!
//! A waiter that spins is lent in the idle class. Beside any other task that stays runnable, even one
//! of that class, the fair scheduler then keeps the job off the CPU for far longer than its share.

use super::member::Member;
use crate::{cpus::CpuSet, kernel};
use ballast_common::units::{Cpu, Nanos};
use procfs::{CurrentSI, KernelStats, process::Process};
use std::fmt;

/// The kernel counts in ticks, so a shorter time would tell little.
const PERIOD: Nanos = Nanos::millis(400);
/// Other work that takes more of the CPUs than this ends the lending.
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

/// When it last looked, and how much more the CPUs had run by then than the ranks and this process.
#[derive(Default)]
pub(super) struct Rivals(Option<(Nanos, i64)>);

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
    /// Fails if other work has taken too much since the last look.
    pub(super) fn check(&mut self, members: &[Member]) -> Result<(), Crowded> {
        let now = kernel::now();
        if self.0.is_some_and(|(then, _)| now - then < PERIOD) {
            return Ok(());
        }
        let cpus: CpuSet = members.iter().map(|it| &it.holding.own).collect();
        let before =
            std::mem::replace(&mut self.0, surplus_ticks(members, &cpus).map(|it| (now, it)));
        let is_crowded = before.zip(self.0).is_some_and(|((then, before), (_, after))| {
            let taken = (after - before) as f64 / procfs::ticks_per_second() as f64;
            taken > TOLERANCE * (now - then).seconds() * cpus.len() as f64
        });
        if is_crowded { Err(Crowded) } else { Ok(()) }
    }
}
