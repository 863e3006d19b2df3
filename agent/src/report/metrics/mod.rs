//! The page that Prometheus scrapes, built afresh each time from the records in memory.
//!
//! A job has at most 50 series on a node: ten of its own, and ten for each of four worlds. Running
//! worlds come first for three of those places. The rest are added up as one, each weighted by its time.
//! A world with OpenMP teams or a GPU has more series, so such a job has fewer places.

mod page;
mod totals;

pub use page::Health;

use super::series as s;
use crate::record::{
    Edge, Record,
    summary::{JobSummary, WorldSummary},
};
use anyhow::Result;
use ballast_common::units::Nanos;
use itertools::Itertools;
use page::Page;
use std::collections::HashMap;
use totals::{Totals, hybrid_series, named};

/// The series that a job has for its worlds, and those that a world of plain MPI takes.
const WORLD_SERIES: [usize; 2] = [40, 10];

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
