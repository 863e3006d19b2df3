//! What follows from a record: the [`Times`] and POP efficiencies of each rank, each world and the job.

pub use super::times::{OffCpu, Times};

use super::{
    Edge, Estimate, FunctionTime, Modules, Rank, Record, World,
    hybrid::Hybrid,
    lent,
    modules::{Section, catalogue},
    regions::{self, RegionSummary},
};
use crate::cpus::{CpuSet, ranges};
use ballast_common::{
    activity::Activity,
    pop::Pop,
    units::{Nanos, RankId},
};
use itertools::Itertools;
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};

/// MPI time by function.
pub type FunctionTimes<'a> = BTreeMap<&'a str, FunctionTime>;

fn add_up<'a>(functions: impl Iterator<Item = (&'a str, FunctionTime)>) -> FunctionTimes<'a> {
    let mut sums = FunctionTimes::new();
    functions.for_each(|(name, time)| sums.entry(name).or_default().add(time));
    sums
}

/// The sum of all modules but MPI's, whose times the summary has as `functions`.
fn merged<'a>(sections: impl Iterator<Item = (&'a str, &'a Section)>) -> Modules {
    let mut sum = Modules::default();
    sections.filter(|it| it.0 != catalogue::MPI.name).for_each(|(name, it)| sum.add(name, it));
    sum
}

/// One rank.
#[derive(Clone, Debug, Serialize)]
pub struct RankSummary<'a> {
    /// Its record.
    #[serde(skip)]
    pub record: &'a Rank,
    /// Its number.
    pub rank: RankId,
    /// Its window, up to the last rank's call of Finalize.
    pub elapsed_ns: Nanos,
    /// How many of its threads count, on average over the window.
    #[serde(skip)]
    pub callers: f64,
    /// Those threads' time.
    #[serde(flatten)]
    pub times: Times,
    /// Their MPI time by function.
    #[serde(skip)]
    pub functions: FunctionTimes<'a>,
}

impl<'a> RankSummary<'a> {
    /// TALP ends with a barrier, and books the wait as MPI time. `lead` is how long before the last
    /// rank this one ended. For `inside`, see [`lent::times`].
    fn of(record: &'a Rank, lead: Nanos, inside: f64) -> Self {
        let window = record.window;
        let mut times = lent::times(record, inside).unwrap_or_else(|| Times::of_threads(record));
        times.off_cpu.take_if(|_| record.is_wall_only);
        let count = times.split.total().share_of(window.elapsed_ns);
        let wait = if window.is_finalized() { lead } else { Nanos::ZERO };
        let barrier = FunctionTime { time_ns: wait.scaled(count), calls: None };
        times.split.mpi_ns += barrier.time_ns;
        times.error_ns += window.error_ns;
        let functions = record.modules.mpi_functions();
        let functions = add_up(
            functions.chain((wait != Nanos::ZERO).then_some((Activity::FINALIZE_NAME, barrier))),
        );
        Self {
            record,
            rank: record.rank,
            elapsed_ns: window.elapsed_ns + wait,
            callers: count,
            times,
            functions,
        }
    }

    /// How many ranks it stands for.
    pub fn count(&self) -> usize {
        self.record.group.map_or(1, |group| group.ranks as usize)
    }

    /// Its useful share, or that of the busiest rank that it stands for.
    fn busiest(&self) -> Option<Estimate> {
        let whole = self.times.efficiency()?;
        Some(self.record.group.filter(|group| group.ranks > 1).map_or(whole, |group| {
            Estimate {
                value: (group.busiest * self.record.window.elapsed_ns.share_of(self.elapsed_ns))
                    .clamp(whole.value, 1.0),
                error: (whole.error * f64::from(group.ranks).sqrt()).min(1.0),
            }
        }))
    }

    /// The CPUs that its own threads ran on.
    pub fn cpus(&self) -> CpuSet {
        super::own_cpus(&self.record.threads)
    }

    /// Its MPI calls within the window, where they were counted.
    pub fn calls(&self) -> Option<u64> {
        self.record
            .probes
            .map(|_| self.functions.values().filter_map(|it| it.calls).fold(0, u64::saturating_add))
    }
}

/// The figures of a world, or of several together.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures<'a> {
    /// The longest window of any rank; for several worlds, the time in which any ran.
    pub elapsed_ns: Nanos,
    /// The time of all threads that count.
    #[serde(flatten)]
    pub times: Times,
    /// The hierarchy; absent if more than half of the time is unknown.
    pub efficiency: Option<Pop<Estimate>>,
    /// Present with it, if OpenMP or a GPU runtime took time. Parallel efficiency is then lower
    /// than the product of MPI's two factors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hybrid: Option<Hybrid>,
    /// MPI time by function.
    pub functions: FunctionTimes<'a>,
    /// The other modules, merged across ranks.
    #[serde(skip_serializing_if = "Modules::is_empty")]
    pub modules: Modules,
    /// The shares outside MPI of the busiest node and of the busiest rank.
    #[serde(skip)]
    pub busiest: [Estimate; 2],
}

impl<'a> Figures<'a> {
    fn new(
        elapsed_ns: Nanos,
        times: Times,
        busiest: [Estimate; 2],
        functions: FunctionTimes<'a>,
        modules: Modules,
    ) -> Self {
        let whole = times
            .efficiency()
            .filter(|_| times.fit() && times.split.unknown_ns.share_of(times.split.total()) <= 0.5);
        let node = busiest[0].at_least(whole.unwrap_or_default());
        let busiest = [node, busiest[1].at_least(node)];
        let efficiency = whole.zip(times.useful_share()).map(|(whole, useful)| Pop {
            parallel_efficiency: useful,
            ..Pop::new(whole, busiest[0], busiest[1], Estimate::divided_by)
        });
        let hybrid = whole.and_then(|whole| Hybrid::of(&times, whole));
        Self { elapsed_ns, times, efficiency, hybrid, functions, modules, busiest }
    }
}

/// One world.
#[derive(Clone, Debug, Serialize)]
pub struct WorldSummary<'a> {
    /// Its record.
    #[serde(skip)]
    pub record: &'a World,
    /// The ranks that were not measured, as a list of ranges.
    pub ranks_not_covered: String,
    /// Its figures.
    #[serde(flatten)]
    pub figures: Figures<'a>,
    /// The regions that its ranks have named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub regions: Vec<RegionSummary<'a>>,
    /// Its ranks.
    pub ranks: Vec<RankSummary<'a>>,
}

impl<'a> WorldSummary<'a> {
    fn of(record: &'a World) -> Self {
        // Nodes' clocks differ, but Init returns everywhere at once. So each node's time counts from there.
        let starts = record.ranks.iter().map(|rank| (&rank.host, rank.window.start_unix_ns));
        let saw_init = record.ranks.iter().all(|rank| rank.window.start != Edge::Missed);
        let origins: HashMap<_, _> = starts.filter(|_| saw_init).into_grouping_map().min();
        let end = |rank: &Rank| {
            rank.window.end_unix_ns() - origins.get(&rank.host).copied().unwrap_or_default()
        };
        let inside = lent::share_inside(&record.ranks);
        let last_end = record.ranks.iter().map(end).max().unwrap_or_default();
        let ranks: Vec<_> = record
            .ranks
            .iter()
            .map(|rank| RankSummary::of(rank, last_end - end(rank), inside))
            .collect();
        let nodes = ranks.iter().into_group_map_by(|rank| &rank.record.host);
        let nodes = nodes
            .values()
            .map(|ranks| ranks.iter().map(|rank| rank.times).sum::<Times>().efficiency());
        let busiest =
            [Estimate::greatest(nodes), Estimate::greatest(ranks.iter().map(RankSummary::busiest))];
        let figures = Figures::new(
            ranks.iter().map(|rank| rank.elapsed_ns).max().unwrap_or_default(),
            ranks.iter().map(|rank| rank.times).sum(),
            busiest,
            add_up(ranks.iter().flat_map(|rank| rank.functions.clone())),
            merged(record.ranks.iter().flat_map(|rank| rank.modules.known())),
        );
        Self {
            record,
            ranks_not_covered: not_covered(record),
            figures,
            regions: regions::of(record),
            ranks,
        }
    }
}

fn any_running(worlds: &[WorldSummary]) -> Nanos {
    let spans = worlds
        .iter()
        .map(|it| (super::span(it.record.ranks.iter()).0, it.figures.elapsed_ns))
        .sorted();
    let add = |(total, until): (Nanos, Nanos), (start, length): (Nanos, Nanos)| {
        (total + (start + length - start.max(until)), until.max(start + length))
    };
    spans.fold(Default::default(), add).0
}

fn not_covered(world: &World) -> String {
    if world.ranks.iter().any(|rank| rank.group.is_some()) {
        return String::new();
    }
    let covered = world.ranks.iter().map(|rank| rank.rank.0).sorted_unstable();
    let mut next = 0;
    ranges(covered.chain(world.size).filter_map(|rank| {
        let gap = (next < rank).then(|| next..=rank - 1);
        next = rank.saturating_add(1);
        gap
    }))
}

/// A whole job.
#[derive(Clone, Debug, Serialize)]
pub struct JobSummary<'a> {
    /// Its record.
    #[serde(skip)]
    pub record: &'a Record,
    /// Its worlds' figures, each weighted by its time. Ranks of different worlds are never compared.
    #[serde(flatten)]
    pub figures: Figures<'a>,
    /// Its worlds.
    pub worlds: Vec<WorldSummary<'a>>,
}

impl<'a> JobSummary<'a> {
    /// Works out everything that follows from `record`.
    pub fn of(record: &'a Record) -> Self {
        let worlds: Vec<_> = record.worlds.iter().map(WorldSummary::of).collect();
        let all = || worlds.iter().map(|world| &world.figures);
        let figures = if let [only] = &worlds[..] {
            only.figures.clone()
        } else {
            let times: Times = all().map(|it| it.times).sum();
            let mean = |which: usize| {
                all().fold(Estimate::default(), |sum, it| {
                    let (weight, part) = (
                        it.times.split.classified().share_of(times.split.classified()),
                        it.busiest[which],
                    );
                    Estimate {
                        value: sum.value + weight * part.value,
                        error: sum.error + weight * part.error,
                    }
                })
            };
            let one_node_each =
                all().all(|it| it.times.efficiency().is_none_or(|whole| whole == it.busiest[0]));
            let node = times.efficiency().filter(|_| one_node_each).unwrap_or_else(|| mean(0));
            let functions = add_up(all().flat_map(|it| it.functions.clone()));
            let modules = merged(all().flat_map(|it| it.modules.known()));
            Figures::new(any_running(&worlds), times, [node, mean(1)], functions, modules)
        };
        Self { record, figures, worlds }
    }

    /// The ranks of all worlds.
    pub fn ranks(&self) -> impl Iterator<Item = &RankSummary<'a>> + Clone {
        self.worlds.iter().flat_map(|world| &world.ranks)
    }

    /// How many ranks there are.
    pub fn rank_count(&self) -> usize {
        self.ranks().map(RankSummary::count).sum()
    }

    /// The nodes that they are on, in order of appearance.
    pub fn hosts(&self) -> Vec<&'a str> {
        self.ranks().map(|rank| rank.record.host.as_str()).unique().collect()
    }
}

#[cfg(test)]
#[expect(clippy::float_cmp, reason = "the figures are rounded first")]
mod tests {
    use super::*;
    use crate::record::examples::job;

    fn percent(record: &Record) -> [f64; 5] {
        let pop = JobSummary::of(record).figures.efficiency.unwrap();
        [
            pop.parallel_efficiency,
            pop.communication_efficiency,
            pop.load_balance,
            pop.load_balance_in,
            pop.load_balance_out,
        ]
        .map(|it| (it.value * 1000.0).round() / 10.0)
    }

    #[test]
    fn the_hierarchy_spans_nodes() {
        assert_eq!(percent(&job(&[&[90, 50], &[40, 20]])), [50.0, 90.0, 55.6, 77.8, 71.4]);
    }

    #[test]
    fn worlds_of_different_efficiency_are_no_imbalance() {
        let mut record = job(&[&[90, 90]]);
        record.worlds.extend(job(&[&[30, 30]]).worlds);
        assert_eq!(percent(&record), [60.0, 60.0, 100.0, 100.0, 100.0]);
    }

    #[test]
    fn a_rank_that_finalizes_early_waits_for_the_last() {
        let mut record = job(&[&[100, 100]]);
        let early = &mut record.worlds[0].ranks[1];
        early.window.elapsed_ns = Nanos::millis(40_000);
        early.threads[0].on_cpu.useful_ns = early.window.elapsed_ns;
        assert_eq!(percent(&record)[..3], [70.0, 100.0, 70.0]);
        assert_eq!(
            JobSummary::of(&record).figures.functions["MPI_Finalize"].time_ns,
            Nanos::millis(60_000)
        );
        record.worlds[0].ranks[1].window.end = Edge::Missed;
        assert_eq!(percent(&record)[0], 100.0, "a rank that died did not wait");
    }

    #[test]
    fn a_clock_that_is_off_is_no_wait_and_worlds_at_once_take_no_longer() {
        let mut record = job(&[&[90], &[90]]);
        record.worlds[0].ranks[1].window.start_unix_ns += Nanos::millis(5000);
        record.worlds.extend_from_within(..);
        assert_eq!(percent(&record)[..3], [90.0, 90.0, 100.0]);
        assert_eq!(JobSummary::of(&record).figures.elapsed_ns, Nanos::millis(100_000));
    }

    #[test]
    fn unknown_time_widens_the_error_until_there_is_no_figure() {
        let mut record = job(&[&[50]]);
        record.worlds[0].ranks[0].threads[0].on_cpu.unknown_ns = Nanos::millis(25_000);
        let whole = JobSummary::of(&record).figures.efficiency.unwrap().parallel_efficiency;
        assert_eq!(whole, Estimate { value: 0.5, error: 0.1 });
        record.worlds[0].ranks[0].threads[0].on_cpu.unknown_ns = Nanos::millis(101_000);
        assert_eq!(JobSummary::of(&record).figures.efficiency, None);
    }

    #[test]
    fn ranks_elsewhere_are_named() {
        let mut record = job(&[&[50; 6]]);
        record.worlds[0].ranks.retain(|rank| [1, 2, 4].contains(&rank.rank.0));
        record.worlds[0].size = Some(u32::MAX);
        assert_eq!(JobSummary::of(&record).worlds[0].ranks_not_covered, "0,3,5-4294967294");
    }
}
