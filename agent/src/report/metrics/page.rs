//! Collects samples under their labels, and writes them in Prometheus's text format.

use super::totals::Totals;
use crate::report::series::{self as s, Series};
use anyhow::Result;
use ballast_common::event::Drops;
use itertools::Itertools;
use procfs::WithCurrentSystemInfo;
use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use std::collections::BTreeMap;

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

#[derive(Default)]
pub(super) struct Page(BTreeMap<Series, Vec<Metric>>);

impl Page {
    pub(super) fn put(&mut self, series: Series, labels: &[(&str, &str)], value: f64) {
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

    pub(super) fn counters(&mut self, totals: &Totals, wanted: &[Series], labels: &[(&str, &str)]) {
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

    pub(super) fn world(&mut self, labels: &[(&str, &str)], totals: &Totals) {
        self.counters(
            totals,
            &[&WORLD_COUNTERS[..], &[s::RANK_USEFUL, s::RANK_MPI]].concat(),
            labels,
        );
        self.put(s::ERROR, labels, totals.error.seconds());
        self.put(s::BUSIEST, labels, totals.busiest.share_of(totals.classified));
        self.put(s::RANKS, labels, totals.ranks as f64);
    }

    pub(super) fn agent(&mut self, health: &Health) -> Result<()> {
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

    pub(super) fn text(self) -> Result<String> {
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
