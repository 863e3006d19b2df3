//! The page that Prometheus scrapes, built afresh each time from the records in memory.
//!
//! A job has at most 50 series on a node: ten of its own, and ten for each of four worlds. Running
//! worlds come first for three of those places. The rest are added up as one, each weighted by its time.
//! A world with OpenMP teams or a GPU has more series, so such a job has fewer places.

use super::series::{self as s, Series};
use crate::record::{
    Edge, Record, combined_error,
    summary::{JobSummary, Times, WorldSummary},
};
use anyhow::Result;
use ballast_common::{event::Drops, units::Nanos};
use itertools::Itertools;
use procfs::WithCurrentSystemInfo;
use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use std::collections::{BTreeMap, HashMap};

/// The series that a job has for its worlds, and those that a world of plain MPI takes.
const WORLD_SERIES: [usize; 2] = [40, 10];
/// So many of a job's regions get two series each, beyond the 50.
const NAMED_REGIONS: usize = 8;
/// Or so many, if they are malleable tasks.
const NAMED_TASKS: usize = 128;
const WORLD_COUNTERS: [Series; 11] = [
    s::USEFUL,
    s::MPI,
    s::UNKNOWN,
    s::PREEMPTED,
    s::ASLEEP,
    s::LENT,
    s::BORROWED,
    s::SERIAL,
    s::IMBALANCE,
    s::SCHEDULING,
    s::OFFLOAD,
];

/// The agent's own state.
#[derive(Default)]
pub struct Health {
    /// Processes that are being measured.
    pub processes: usize,
    /// Their threads.
    pub threads: usize,
    /// Their entries in the kernel's maps.
    pub map_entries: usize,
    /// What the kernel programs dropped.
    pub drops: Drops,
    /// Processes that were not measured, or not kept.
    pub processes_dropped: u64,
    /// Records that were not written.
    pub records_dropped: u64,
}

/// The counters and gauges of one world, or the sum of several.
#[derive(Clone, Default)]
struct Totals {
    /// By series, and by the value of its own label if it has one.
    counters: BTreeMap<(Series, String), Nanos>,
    error: Nanos,
    /// The busiest rank's useful share, times the classified time.
    busiest: Nanos,
    classified: Nanos,
    ranks: usize,
}

/// The series that only a hybrid world has.
fn hybrid_series(world: &WorldSummary) -> impl Iterator<Item = (Series, Nanos)> {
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
    fn of(world: &WorldSummary, with_ranks: bool) -> Self {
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

    fn add(&mut self, other: &Self) {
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
fn named<T>(regions: impl Iterator<Item = T>, name: impl Fn(&T) -> &str) -> (Vec<T>, Vec<T>) {
    let mut room = [NAMED_REGIONS, NAMED_TASKS];
    regions.partition(|it| {
        let room = &mut room[usize::from(name(it).starts_with(ballast_common::pool::TASK))];
        std::mem::replace(room, room.saturating_sub(1)) > 0
    })
}

/// Where a world's figures go. It never moves between its own series and the rest's, since
/// Prometheus would then count it twice.
#[derive(Clone, Copy, PartialEq)]
enum Shown {
    /// It has series of its own.
    Named,
    /// It has ended, and a page has had its last figures.
    Final,
    /// It has given its series' place to another world.
    Retired,
    /// It is in the sum of the rest.
    Rest,
}

/// What is remembered of a job, so that its counters never fall.
#[derive(Default)]
struct Job {
    /// Each world that was in memory at the last page.
    worlds: HashMap<String, (Shown, Totals)>,
    /// The sums of the worlds that have left: of all, and of those without their own series.
    left: [Totals; 2],
    start: Option<Nanos>,
}

#[derive(Default)]
struct Page(BTreeMap<Series, Vec<Metric>>);

impl Page {
    fn put(&mut self, series: Series, labels: &[(&str, &str)], value: f64) {
        let labels = labels.iter().map(|(name, value)| {
            let mut label = LabelPair::default();
            label.set_name((*name).into());
            label.set_value((*value).into());
            label
        });
        let mut metric = Metric::from_label(labels.collect());
        let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        self.0.entry(series).or_default().push(metric);
    }

    fn counters(&mut self, totals: &Totals, wanted: &[Series], labels: &[(&str, &str)]) {
        for ((series, own), time) in
            totals.counters.iter().filter(|((series, _), _)| wanted.contains(series))
        {
            let label = match *series {
                s::BY_KIND => "kind",
                s::REGION_USEFUL | s::REGION_MPI => "region",
                _ => "rank",
            };
            let own = (!own.is_empty()).then_some((label, own.as_str()));
            self.put(*series, &labels.iter().copied().chain(own).collect_vec(), time.seconds());
        }
    }

    fn world(&mut self, labels: &[(&str, &str)], totals: &Totals) {
        self.counters(
            totals,
            &[&WORLD_COUNTERS[..], &[s::RANK_USEFUL, s::RANK_MPI]].concat(),
            labels,
        );
        self.put(s::ERROR, labels, totals.error.seconds());
        self.put(s::BUSIEST, labels, totals.busiest.share_of(totals.classified));
        self.put(s::RANKS, labels, totals.ranks as f64);
    }

    fn agent(&mut self, health: &Health) -> Result<()> {
        let own = procfs::process::Process::myself()?;
        self.put(s::AGENT, &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        let cpu = nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID)?;
        self.put(s::AGENT_CPU, &[], std::time::Duration::from(cpu).as_secs_f64());
        self.put(s::AGENT_MEMORY, &[], own.stat()?.rss_bytes().get() as f64);
        let sizes = [own.fd_count()?, health.processes, health.threads, health.map_entries];
        for (series, size) in [s::AGENT_FDS, s::AGENT_PROCESSES, s::AGENT_THREADS, s::AGENT_ENTRIES]
            .into_iter()
            .zip(sizes)
        {
            self.put(series, &[], size as f64);
        }
        let Drops { events, threads, functions } = health.drops;
        let dropped =
            [events, threads, functions, health.processes_dropped, health.records_dropped];
        for (what, count) in
            ["events", "thread_events", "function_bookings", "processes", "records"]
                .into_iter()
                .zip(dropped)
        {
            self.put(s::AGENT_DROPPED, &[("what", what)], count as f64);
        }
        Ok(())
    }

    fn text(self) -> Result<String> {
        let families = self.0.into_iter().map(|(series, metrics)| {
            let mut family = MetricFamily::default();
            family.set_name(series.name.into());
            family.set_help(series.help.into());
            family.set_field_type(if series.name.ends_with("_total") {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family.set_metric(metrics);
            family
        });
        Ok(TextEncoder::new().encode_to_string(&families.collect_vec())?)
    }
}

impl Job {
    fn update(&mut self, worlds: &[&WorldSummary], with_ranks: bool) {
        let mut before = std::mem::take(&mut self.worlds);
        let is_running =
            |world: &WorldSummary| world.record.ranks.iter().any(|it| it.window.end == Edge::Open);
        let mut places: Vec<_> = worlds
            .iter()
            .filter_map(|it| Some((&it.record.id, before.get(&it.record.id)?.0)))
            .collect();
        places.retain(|(_, shown)| matches!(shown, Shown::Named | Shown::Final));
        let is_ending = worlds
            .iter()
            .any(|it| !is_running(it) && places.contains(&(&it.record.id, Shown::Named)));
        let more = worlds.iter().map(|it| hybrid_series(it).count()).max().unwrap_or(0);
        let (mut retired, room) = (Vec::new(), WORLD_SERIES[0] / (WORLD_SERIES[1] + more) - 1);
        for world in
            worlds.iter().sorted_by_key(|it| (before.contains_key(&it.record.id), !is_running(it)))
        {
            let id = &world.record.id;
            if !before.contains_key(id) && places.len() >= room {
                let done = places.iter().position(|(_, shown)| *shown == Shown::Final);
                retired.extend(done.map(|index| places.remove(index).0));
            }
            let (shown, earlier) = match before.remove(id) {
                Some((_, earlier)) if retired.contains(&id) => (Shown::Retired, earlier),
                Some(known) => known,
                None if places.len() < room => {
                    places.push((id, Shown::Named));
                    (Shown::Named, Totals::default())
                }
                // A place will be free on the next page.
                None if is_ending && is_running(world) => continue,
                None => (Shown::Rest, Totals::default()),
            };
            let shown = match shown {
                Shown::Named | Shown::Final if is_running(world) => Shown::Named,
                Shown::Named => Shown::Final,
                other => other,
            };
            let mut totals = Totals::of(world, with_ranks);
            // New samples can move an estimate back a little.
            for (key, time) in &mut totals.counters {
                *time = earlier.counters.get(key).map_or(*time, |earlier| *earlier.max(time));
            }
            self.worlds.insert(world.record.id.clone(), (shown, totals));
        }
        for (shown, totals) in before.values() {
            self.left
                .iter_mut()
                .take(if *shown == Shown::Rest { 2 } else { 1 })
                .for_each(|sum| sum.add(totals));
        }
    }

    fn write(&mut self, page: &mut Page, labels: [(&str, &str); 2], parts: &[JobSummary]) {
        let [mut all, mut rest] = self.left.clone();
        for world in parts.iter().flat_map(|part| &part.worlds).unique_by(|it| &it.record.id) {
            let Some((shown, totals)) = self.worlds.get(&world.record.id) else { continue };
            all.add(totals);
            match shown {
                Shown::Named | Shown::Final => {}
                Shown::Retired => continue,
                Shown::Rest => {
                    rest.add(totals);
                    continue;
                }
            }
            let labels = [labels[0], labels[1], ("world", &world.record.id)];
            page.world(&labels, totals);
            if let Some(size) = world.record.size {
                page.put(s::SIZE, &labels, size.into());
            }
            if let Some(cpus) = world
                .record
                .ranks
                .iter()
                .filter_map(|it| Some(it.lending()?.cpus))
                .reduce(|a, b| a + b)
            {
                page.put(s::OWNED, &labels, cpus);
            }
            let ends = world
                .record
                .ranks
                .iter()
                .map(|it| it.window.is_finalized().then(|| it.window.end_unix_ns()));
            if let Some(last) =
                ends.collect::<Option<Vec<_>>>().and_then(|ends| ends.into_iter().max())
            {
                page.put(s::FINALIZED, &labels, last.seconds());
            }
        }
        let ranks = || parts.iter().flat_map(|part| part.record.ranks());
        self.start =
            self.start.into_iter().chain(parts.iter().map(|part| part.record.start_unix_ns)).min();
        if rest.ranks > 0 {
            // Each node adds up other worlds, and starts again after a pause between steps. No two
            // of those sums may pass for parts of one.
            let since = self.start.unwrap_or_default().0 / 1_000_000_000;
            let name =
                format!("{}-{}-{since}", s::REST, ranks().next().map_or("", |rank| &rank.host));
            page.world(&[labels[0], labels[1], ("world", &name)], &rest);
        }
        let regions = all.counters.keys().filter(|it| it.0 == s::REGION_MPI).map(|it| it.1.clone());
        for name in named(regions, |it| it).1 {
            all.counters.remove(&(s::REGION_USEFUL, name.clone()));
            all.counters.remove(&(s::REGION_MPI, name));
        }
        page.counters(&all, &[s::CPU, s::BY_KIND, s::REGION_USEFUL, s::REGION_MPI], &labels);
        page.put(s::START, &labels, self.start.unwrap_or_default().seconds());
        page.put(s::RUNNING, &labels, parts.iter().any(|part| part.record.is_running()).into());
        page.put(
            s::PARTIAL,
            &labels,
            ranks()
                .any(|it| it.window.start == Edge::Missed || it.window.gap_ns != Nanos::ZERO)
                .into(),
        );
        if let Some(cpus) = parts.iter().flat_map(|part| part.record.allocated_cpus.values()).max()
        {
            page.put(s::ALLOCATED, &labels, (*cpus).into());
        }
    }
}

/// Makes pages, and remembers enough between them to keep counters from falling.
#[derive(Default)]
pub struct Exporter(HashMap<(String, String), Job>);

impl Exporter {
    /// The page for `records`, each of which is one launch on this node.
    pub fn page(
        &mut self,
        records: &[Record],
        with_ranks: bool,
        health: &Health,
    ) -> Result<String> {
        let (mut page, mut before) = (Page::default(), std::mem::take(&mut self.0));
        let parts = records.iter().sorted_by_key(|record| record.start_unix_ns).map(JobSummary::of);
        let key = |it: &JobSummary| {
            (it.record.job.clone().unwrap_or_default(), it.record.user.clone().unwrap_or_default())
        };
        for (key, parts) in parts.into_group_map_by(key) {
            let mut job = before.remove(&key).unwrap_or_default();
            job.update(&parts.iter().flat_map(|part| &part.worlds).collect_vec(), with_ranks);
            job.write(&mut page, [("job_id", &key.0), ("user", &key.1)], &parts);
            self.0.insert(key, job);
        }
        page.agent(health)?;
        page.text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{FunctionTime, examples::job};

    fn step(number: u64, useful: &[u64]) -> Record {
        let mut record = job(&[useful]);
        (record.job, record.user, record.start_unix_ns) =
            (Some("7".into()), Some("a\"b\n".into()), Nanos(number));
        record.allocated_cpus.insert("node0".into(), 8);
        record.worlds[0].id = format!("w{number}");
        let functions = ["MPI_Bcast", "MPI_Put", "MPI_File_open", "MPI_Comm_dup"]
            .map(|it| (it.into(), FunctionTime::default()));
        record.worlds[0].ranks[0].modules.add_mpi_functions(functions);
        record
    }

    fn page(exporter: &mut Exporter, records: &[Record]) -> String {
        exporter.page(records, false, &Health::default()).unwrap()
    }

    fn value(page: &str, start: &str, label: &str) -> f64 {
        let line = page.lines().find(|line| line.starts_with(start) && line.contains(label));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    #[test]
    fn a_job_of_many_steps_and_ranks_stays_within_fifty_series() {
        let steps: Vec<_> = (0..40).map(|number| step(number, &[50; 64])).collect();
        let page = page(&mut Exporter::default(), &steps);
        assert!(
            (45..=50).contains(
                &page.lines().filter(|line| line.contains(r#"job_id="7",user="a\"b\n""#)).count()
            ),
            "{page}"
        );
        assert!((value(&page, s::USEFUL.name, "rest-node0") - 37.0 * 64.0 * 50.0).abs() < 1e-6);
    }

    #[test]
    fn a_long_step_after_short_ones_gets_series_of_its_own() {
        let mut steps: Vec<_> = (0..4).map(|number| step(number, &[50])).collect();
        for step in &mut steps {
            step.worlds[0].ranks[0].window.end = Edge::Open;
        }
        let mut exporter = Exporter::default();
        page(&mut exporter, &steps[..3]);
        for step in &mut steps[..3] {
            step.worlds[0].ranks[0].window.end = Edge::Exact;
        }
        let [ending, next] = [(); 2].map(|()| page(&mut exporter, &steps));
        assert!(
            ending.contains("w0") && !ending.contains("w3") && !ending.contains("rest"),
            "{ending}"
        );
        assert!(next.contains("w3") && !next.contains("w0") && !next.contains("rest"), "{next}");
        assert!(page(&mut Exporter::default(), &steps).contains("w3"));
    }

    #[test]
    fn counters_never_fall_as_estimates_move_and_steps_leave() {
        let mut exporter = Exporter::default();
        page(&mut exporter, &(0..5).map(|number| step(number, &[50])).collect_vec());
        let later = page(&mut exporter, &[step(2, &[40]), step(4, &[50]), step(5, &[10])]);
        for (series, label, expected) in [
            (s::USEFUL, "w2", 50.0),
            (s::USEFUL, "rest", 100.0),
            (s::USEFUL, "w5", 10.0),
            (s::CPU, "", 600.0),
        ] {
            assert!(
                (value(&later, series.name, label) - expected).abs() < 1e-6,
                "{label} in\n{later}"
            );
        }
        assert!(!later.contains("w0") && !page(&mut exporter, &[]).contains("job_id"));
    }
}
