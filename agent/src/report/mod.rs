//! Views of a job record.

mod advice;
mod caveats;
mod csv;
mod steering;
mod talp;
mod text;
pub mod words;

pub mod jobs;
pub mod metrics;
pub mod prometheus;
pub mod series;
pub mod top;

use crate::record::{self, Record, summary::JobSummary};
use anyhow::Result;
use ballast_common::pop::Pop;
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
}

impl Format {
    /// The format that a file's extension stands for.
    pub fn of_file(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        match name.rsplit('.').collect::<Vec<_>>()[..] {
            ["talp", _, ..] | ["json", "talp", _, ..] => Self::Talp,
            ["json", _, ..] => Self::Json,
            ["csv", _, ..] => Self::Csv,
            _ => Self::Text,
        }
    }

    /// Writes `record`. Text comes with colours, for `anstream` to strip where they do not belong.
    pub fn write(self, record: &Record, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Text => out.write_all(text::render(&JobSummary::of(record)).as_bytes())?,
            Self::Json => record::file::write(record, out)?,
            Self::Csv => csv::write(&JobSummary::of(record), out)?,
            Self::Talp => talp::write(&JobSummary::of(record), out)?,
        }
        Ok(())
    }
}

/// One node of the POP hierarchy, as each format names it.
struct Efficiency<T> {
    value: T,
    /// Its line in the text's tree.
    label: &'static str,
    column: &'static str,
}

fn efficiencies<T: Copy>(pop: &Pop<T>) -> [Efficiency<T>; 5] {
    [
        (pop.parallel_efficiency, "Parallel efficiency", "parallel_efficiency"),
        (pop.communication_efficiency, "├─ Communication efficiency", "communication_efficiency"),
        (pop.load_balance, "└─ Load balance", "load_balance"),
        (pop.load_balance_in, "   ├─ within nodes", "load_balance_in"),
        (pop.load_balance_out, "   └─ across nodes", "load_balance_out"),
    ]
    .map(|(value, label, column)| Efficiency { value, label, column })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extension_decides() {
        let formats = ["a.JSON", "a.b.csv", "a.talp.json", "a.talp", "talp.json", "json", "a.txt"];
        let expected = [
            Format::Json,
            Format::Csv,
            Format::Talp,
            Format::Talp,
            Format::Json,
            Format::Text,
            Format::Text,
        ];
        assert_eq!(formats.map(|name| Format::of_file(Path::new(name))), expected);
    }
}
