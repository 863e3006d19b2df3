//! The values of one world's series, or of several worlds' together.

use crate::{
    record::{
        combined_error,
        summary::{Times, WorldSummary},
    },
    report::series::{self as s, Series},
};
use ballast_common::units::Nanos;
use std::collections::BTreeMap;

/// So many of a job's regions get two series each, beyond the 50.
const NAMED_REGIONS: usize = 8;
/// Or so many, if they are malleable tasks.
const NAMED_TASKS: usize = 128;

/// The counters and gauges of one world, or the sum of several.
#[derive(Clone, Default)]
pub(super) struct Totals {
    /// By series, and by the value of its own label if it has one.
    pub(super) counters: BTreeMap<(Series, String), Nanos>,
    pub(super) error: Nanos,
    /// The busiest rank's useful share, times the classified time.
    pub(super) busiest: Nanos,
    pub(super) classified: Nanos,
    pub(super) ranks: usize,
}

/// The series that only a hybrid world has.
pub(super) fn hybrid_series(world: &WorldSummary) -> impl Iterator<Item = (Series, Nanos)> {
    let Times { split, idle, .. } = world.figures.times;
    let idle = idle.into_iter().flat_map(|it| {
        [
            (s::SERIAL, it.serial_ns),
            (s::IMBALANCE, it.imbalance_ns),
            (s::SCHEDULING, it.scheduling_ns),
        ]
    });
    idle.chain((!split.offload_ns.is_zero()).then_some((s::OFFLOAD, split.offload_ns)))
}

impl Totals {
    pub(super) fn of(world: &WorldSummary, with_ranks: bool) -> Self {
        let times = world.figures.times;
        let mut counters = BTreeMap::<_, Nanos>::new();
        let mut count = |series, label: &str, time| {
            *counters.entry((series, label.to_owned())).or_default() += time;
        };
        let off_cpu = times.off_cpu.unwrap_or_default();
        let details = match times.shared {
            Some(shared) => [(s::LENT, shared.lent_ns), (s::BORROWED, shared.borrowed_ns)],
            None => [(s::PREEMPTED, off_cpu.preempted_ns), (s::ASLEEP, off_cpu.asleep_ns)],
        };
        let split = [
            (s::USEFUL, times.split.useful_ns),
            (s::MPI, times.split.mpi_ns),
            (s::UNKNOWN, times.split.unknown_ns),
        ];
        split
            .into_iter()
            .chain(details)
            .chain(hybrid_series(world))
            .for_each(|(series, time)| count(series, "", time));
        count(
            s::CPU,
            "",
            world.record.ranks.iter().flat_map(|it| &it.threads).map(|it| it.on_cpu.total()).sum(),
        );
        for (function, time) in &world.figures.functions {
            count(s::BY_KIND, s::kind_of(function), time.time_ns);
        }
        for region in named(world.regions.iter().filter(|it| !it.name.is_empty()), |it| it.name).0 {
            count(s::REGION_USEFUL, region.name, region.whole.times.useful_ns);
            count(s::REGION_MPI, region.name, region.whole.times.mpi_ns);
        }
        for rank in world.ranks.iter().filter(|_| with_ranks) {
            count(
                s::RANK_USEFUL,
                &rank.rank.to_string(),
                rank.times.split.classified() - rank.times.split.mpi_ns,
            );
            count(s::RANK_MPI, &rank.rank.to_string(), rank.times.split.mpi_ns);
        }
        let classified = times.split.classified();
        let busiest = classified.scaled(world.figures.busiest[1].value);
        let error = combined_error([times.error_ns, times.runtime_error_ns]);
        Self { counters, error, busiest, classified, ranks: world.ranks.len() }
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (key, time) in other
            .counters
            .iter()
            .filter(|((series, _), _)| ![s::RANK_USEFUL, s::RANK_MPI].contains(series))
        {
            *self.counters.entry(key.clone()).or_default() += *time;
        }
        self.error = combined_error([self.error, other.error]);
        self.busiest += other.busiest;
        self.classified += other.classified;
        self.ranks += other.ranks;
    }
}

/// The regions that get series, and the others.
pub(super) fn named<T>(
    regions: impl Iterator<Item = T>,
    name: impl Fn(&T) -> &str,
) -> (Vec<T>, Vec<T>) {
    let mut room = [NAMED_REGIONS, NAMED_TASKS];
    regions.partition(|it| {
        let room = &mut room[usize::from(name(it).starts_with(ballast_common::pool::TASK))];
        std::mem::replace(room, room.saturating_sub(1)) > 0
    })
}
