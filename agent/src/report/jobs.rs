//! The table of `ballast jobs`.

use super::words::{percent, plain, time};
use crate::record::{Estimate, Record, summary::JobSummary};
use ballast_common::units::Nanos;
use itertools::Itertools;
use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};

/// One job, in brief.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobLine {
    /// Its id.
    pub job: String,
    /// Whose it is.
    pub user: String,
    /// Whether any of its MPI processes is left.
    pub running: bool,
    /// When it started.
    pub start_unix_ns: Nanos,
    /// For how long it has run.
    pub elapsed_ns: Nanos,
    /// Its ranks on this node.
    pub ranks: usize,
    /// Their parallel efficiency.
    pub parallel_efficiency: Option<Estimate>,
    /// Their programs.
    pub programs: Vec<String>,
    /// Why its figures are worse than they could be.
    pub problems: Vec<String>,
}

impl JobLine {
    /// The line for `record`.
    pub fn of(job: &str, record: &Record, running: bool) -> Self {
        let summary = JobSummary::of(record);
        Self {
            job: job.into(),
            user: record.user.clone().unwrap_or_default(),
            running,
            start_unix_ns: record.start_unix_ns,
            elapsed_ns: record.elapsed_ns,
            ranks: summary.rank_count(),
            parallel_efficiency: summary.figures.efficiency.map(|pop| pop.parallel_efficiency),
            programs: record.ranks().map(|rank| &rank.program).unique().take(8).cloned().collect(),
            problems: record
                .ranks()
                .flat_map(|rank| &rank.problems)
                .chain(&record.problems)
                .unique()
                .take(2)
                .cloned()
                .collect(),
        }
    }
}

/// "62.5% ±1.2", or a question mark.
pub(super) fn efficiency(estimate: Option<Estimate>) -> String {
    estimate.map_or("?".into(), |it| format!("{:>6} ±{:.1}", percent(it.value), it.error * 100.0))
}

/// The table, with a heading.
pub fn table(lines: &[JobLine]) -> String {
    let row = |[job, user, state, started, elapsed, ranks, efficiency, program]: [&str; 8]| {
        format!(
            "{job:<14} {user:<10} {state:<8} {started:<11} {elapsed:>8} {ranks:>5}  {efficiency:<12} {program}\n"
        )
    };
    let zone = TimeZone::system();
    let rows = lines.iter().map(|line| {
        let started = Timestamp::from_nanosecond(line.start_unix_ns.0.into())
            .unwrap_or_default()
            .to_zoned(zone.clone());
        let notes =
            line.problems.iter().map(|problem| format!("{:15}Note: {}\n", "", plain(problem, 200)));
        let own = row([
            &plain(&line.job, 40),
            &plain(&line.user, 32),
            if line.running { "running" } else { "finished" },
            &started.strftime("%m-%d %H:%M").to_string(),
            &time(line.elapsed_ns),
            &line.ranks.to_string(),
            &efficiency(line.parallel_efficiency),
            &plain(&line.programs.join("+"), 40),
        ]);
        own + &notes.collect::<String>()
    });
    row(["JOB", "USER", "STATE", "STARTED", "ELAPSED", "RANKS", "EFFICIENCY", "PROGRAM"])
        + &rows.collect::<String>()
}
