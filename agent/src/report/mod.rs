//! Views of a job record.

mod advice;
mod caveats;
mod csv;
mod darshan;
pub(crate) mod html;
mod layers;
mod steering;
mod talp;
mod text;
pub mod words;

pub mod jobs;
pub mod metrics;
pub mod prometheus;
pub mod series;
pub mod top;

use crate::record::{
    self, Estimate, Record,
    summary::{Figures, JobSummary},
};
use anyhow::{Result, ensure};
use std::{io::Write, path::Path};

/// A kind of report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One screen, for people
    Text,
    /// The job record, which `ballast report` reads
    Json,
    /// One table of the job, its worlds, ranks, threads and MPI functions
    Csv,
    /// The JSON of DLB 3.7's TALP
    Talp,
    /// One page that stands alone, with charts
    Html,
    /// A Darshan log of the I/O modules
    Darshan,
}

impl Format {
    /// The format that a file's extension stands for.
    pub fn of_file(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        match name.rsplit('.').collect::<Vec<_>>()[..] {
            ["talp", _, ..] | ["json", "talp", _, ..] => Self::Talp,
            ["json", _, ..] => Self::Json,
            ["csv", _, ..] => Self::Csv,
            ["html" | "htm", _, ..] => Self::Html,
            ["darshan", _, ..] => Self::Darshan,
            _ => Self::Text,
        }
    }

    /// Whether it is no text of any kind.
    pub fn is_binary(self) -> bool {
        self == Self::Darshan
    }

    /// Writes `record`. Text comes with colours, for `anstream` to strip where they do not belong.
    pub fn write(self, record: &Record, mut out: impl Write) -> Result<()> {
        let job = || {
            let job = JobSummary::of(record);
            ensure!(
                job.figures.times.fit(),
                "its threads' time adds up to more than the limit of 584 years: report on fewer nodes' records"
            );
            Ok(job)
        };
        match self {
            Self::Text => out.write_all(text::render(&job()?).as_bytes())?,
            Self::Json => record::file::write(record, out)?,
            Self::Csv => csv::write(&job()?, out)?,
            Self::Talp => talp::write(&job()?, out)?,
            Self::Html => out.write_all(html::render(&job()?).as_bytes())?,
            Self::Darshan => darshan::write(&job()?, out)?,
        }
        Ok(())
    }
}

/// One node of the POP hierarchy, as each format names it.
struct Efficiency {
    value: Estimate,
    depth: usize,
    label: &'static str,
    column: &'static str,
}

/// Every node that a job can have, depth first. MPI's factors lie one deeper in a hybrid job.
const NODES: [(usize, &str, &str); 11] = [
    (0, "Parallel efficiency", "parallel_efficiency"),
    (1, "MPI", "mpi_parallel_efficiency"),
    (1, "Communication efficiency", "communication_efficiency"),
    (1, "Load balance", "load_balance"),
    (2, "within nodes", "load_balance_in"),
    (2, "across nodes", "load_balance_out"),
    (1, "OpenMP", "omp_parallel_efficiency"),
    (2, "Serialisation", "omp_serialisation_efficiency"),
    (2, "Load balance", "omp_load_balance"),
    (2, "Scheduling", "omp_scheduling_efficiency"),
    (1, "Offload efficiency", "offload_efficiency"),
];

/// The nodes that `figures` have.
fn efficiencies(figures: &Figures) -> Vec<Efficiency> {
    let Some(pop) = figures.efficiency else { return Vec::new() };
    let (hybrid, open_mp) = (figures.hybrid, figures.hybrid.and_then(|it| it.open_mp));
    let values = [
        Some(pop.parallel_efficiency),
        hybrid.map(|it| it.mpi_parallel_efficiency),
        Some(pop.communication_efficiency),
        Some(pop.load_balance),
        Some(pop.load_balance_in),
        Some(pop.load_balance_out),
        open_mp.map(|it| it.parallel_efficiency),
        open_mp.map(|it| it.serialisation_efficiency),
        open_mp.map(|it| it.load_balance),
        open_mp.map(|it| it.scheduling_efficiency),
        hybrid.and_then(|it| it.offload_efficiency),
    ];
    let node =
        |(index, (value, (depth, label, column))): (usize, (Option<Estimate>, (usize, _, _)))| {
            let depth = depth + usize::from(hybrid.is_some() && (2..=5).contains(&index));
            Some(Efficiency { value: value?, depth, label, column })
        };
    values.into_iter().zip(NODES).enumerate().filter_map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_that_no_longer_fit_give_no_figures() {
        let mut record = record::examples::job(&[&[50; 3]]);
        for rank in &mut record.worlds[0].ranks {
            rank.threads[0].on_cpu.useful_ns.0 = u64::MAX / 2;
        }
        let error = Format::Text.write(&record, &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("584 years"), "{error}");
        let mut json = Vec::new();
        Format::Json.write(&record, &mut json).unwrap();
        let json = String::from_utf8(json).unwrap();
        assert!(!json.contains("summary") && record::file::parse(&json).unwrap() == record);
    }

    #[test]
    fn the_extension_decides() {
        for (format, names) in [
            (Format::Text, ["json", "a.txt"]),
            (Format::Json, ["a.JSON", "talp.json"]),
            (Format::Csv, ["a.csv", "a.b.csv"]),
            (Format::Talp, ["a.talp.json", "a.talp"]),
            (Format::Html, ["a.html", "a.HTM"]),
            (Format::Darshan, ["a.darshan", "a.html.darshan"]),
        ] {
            assert_eq!(names.map(|name| Format::of_file(Path::new(name))), [format; 2]);
        }
    }
}
