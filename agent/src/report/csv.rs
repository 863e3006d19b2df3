//! One table of a job: a row for the job, each world, rank and thread, each rank's MPI functions, and
//! each counter of its other modules. Times are in seconds. A cell that does not apply, or is not known, is empty.

use super::{NODES, efficiencies};
use crate::record::{
    Thread,
    modules::catalogue,
    summary::{Figures, JobSummary, RankSummary, Times},
};
use anyhow::Result;
use ballast_common::{activity::Split, units::Nanos};
use std::{collections::HashMap, io::Write};

const COLUMNS: &str = "level world rank host pid tid name role cpus elapsed_s useful_s mpi_s unknown_s error_s \
                       on_cpu_s preempted_s sleeping_s asleep_outside_mpi_s calls window_start window_end ranks_not_covered \
                       lent_s borrowed_s open_mp_s offload_s module counter value";

#[derive(Clone, Default)]
struct Row(HashMap<String, String>);

impl Row {
    fn with(mut self, column: &str, value: impl std::fmt::Display) -> Self {
        self.0.insert(column.to_owned(), format!("{value}"));
        self
    }

    fn text(self, column: &str, text: &str) -> Self {
        self.with(column, ballast_common::talp::cell(text))
    }

    /// A value that serde writes as one word.
    fn word(self, column: &str, value: impl serde::Serialize) -> Self {
        self.with(column, serde_json::json!(value).as_str().unwrap_or_default())
    }

    fn seconds(self, column: &str, time: Nanos) -> Self {
        self.with(column, format_args!("{:.9}", time.seconds()))
    }

    fn calls(self, calls: Option<u64>) -> Self {
        calls.into_iter().fold(self, |row, calls| row.with("calls", calls))
    }

    fn times(self, times: Times) -> Self {
        let Split { useful_ns, mpi_ns, unknown_ns, open_mp_ns, offload_ns } = times.split;
        let row = match (times.shared, times.off_cpu) {
            (Some(it), _) => {
                self.seconds("lent_s", it.lent_ns).seconds("borrowed_s", it.borrowed_ns)
            }
            (None, Some(it)) => self
                .seconds("preempted_s", it.preempted_ns)
                .seconds("asleep_outside_mpi_s", it.asleep_ns),
            (None, None) => self,
        };
        row.seconds("useful_s", useful_ns)
            .seconds("mpi_s", mpi_ns)
            .seconds("unknown_s", unknown_ns)
            .seconds("open_mp_s", open_mp_ns)
            .seconds("offload_s", offload_ns)
            .seconds("error_s", times.error_ns)
    }

    fn figures(self, figures: &Figures) -> Self {
        let row = self.seconds("elapsed_s", figures.elapsed_ns).times(figures.times);
        efficiencies(figures).iter().fold(row, |row, it| {
            row.with(it.column, format_args!("{:.4}", it.value.value))
                .with(&format!("{}_error", it.column), format_args!("{:.4}", it.value.error))
        })
    }

    fn thread(self, thread: &Thread) -> Self {
        let row = thread.tid.into_iter().fold(self, |row, tid| row.with("tid", tid));
        row.with("level", "thread")
            .text("name", &thread.name)
            .word("role", thread.role)
            .with("cpus", &thread.cpus)
            .times(Times::from(thread))
            .seconds("on_cpu_s", thread.on_cpu.total())
            .seconds("sleeping_s", thread.sleeping.total())
    }
}

fn rank_rows(world: &Row, rank: &RankSummary) -> Vec<Row> {
    let record = rank.record;
    let place = world.clone().text("host", &record.host);
    let place = if record.group.is_some() {
        place
    } else {
        place.with("rank", rank.rank).with("pid", record.pid)
    };
    let callers = || record.threads.iter().filter(|thread| thread.counts());
    let own = (place
        .clone()
        .with("level", record.group.map_or("rank", |_| "node"))
        .text("name", &record.program)
        .with("cpus", rank.cpus()))
    .seconds("elapsed_s", rank.elapsed_ns)
    .times(rank.times)
    .seconds("on_cpu_s", callers().map(|thread| thread.on_cpu.total()).sum())
    .seconds("sleeping_s", callers().map(|thread| thread.sleeping.total()).sum())
    .calls(rank.calls())
    .word("window_start", record.window.start)
    .word("window_end", record.window.end);
    let threads = record.threads.iter().map(|thread| place.clone().thread(thread));
    let functions = rank.functions.iter().map(|(name, it)| {
        place
            .clone()
            .with("level", "function")
            .text("name", name)
            .seconds("mpi_s", it.time_ns)
            .calls(it.calls)
    });
    let modules = record.modules.known().filter(|(name, _)| *name != catalogue::MPI.name);
    let counters = modules.flat_map(|(module, section)| {
        let rows = section.tables().into_iter().flat_map(|(level, table)| {
            table.iter().map(move |(name, counters)| (level, name.as_str(), counters))
        });
        [("totals", "", &section.totals)].into_iter().chain(rows).flat_map(
            |(table, name, counters)| {
                let row = place
                    .clone()
                    .with("level", format_args!("module_{table}"))
                    .text("module", module)
                    .text("name", name);
                counters.0.iter().map(move |(name, value)| {
                    row.clone().text("counter", name).with("value", value)
                })
            },
        )
    });
    [own].into_iter().chain(threads).chain(functions).chain(counters).collect()
}

pub(super) fn write(job: &JobSummary, out: impl Write) -> Result<()> {
    let shares = NODES.map(|(.., column)| [column.to_owned(), format!("{column}_error")]);
    let columns: Vec<_> =
        COLUMNS.split_whitespace().map(str::to_owned).chain(shares.concat()).collect();
    let mut table = csv::Writer::from_writer(out);
    table.write_record(&columns)?;
    let mut put = |row: Row| {
        table.write_record(columns.iter().map(|it| row.0.get(it).map_or("", String::as_str)))
    };

    let whole = Row::default().with("level", "job").text("name", &job.record.command.join(" "));
    put(match job.record.cpu.filter(|_| job.worlds.is_empty()) {
        Some(cpu) => whole
            .seconds("elapsed_s", job.record.elapsed_ns)
            .seconds("on_cpu_s", cpu.user_ns + cpu.system_ns),
        None => whole.figures(&job.figures),
    })?;
    for (world, number) in job.worlds.iter().zip(1..) {
        let place = Row::default().with("world", number);
        let own = place.clone().with("level", "world").text("name", &world.record.id);
        put(own.with("ranks_not_covered", &world.ranks_not_covered).figures(&world.figures))?;
        world.ranks.iter().flat_map(|rank| rank_rows(&place, rank)).try_for_each(&mut put)?;
    }
    Ok(table.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;

    #[test]
    fn rows_carry_the_figures_and_text_stays_text() {
        let mut record = job(&[&[90, 10]]);
        record.worlds[0].ranks[0].program = "=cmd|' /C calc',\"x\"".into();
        let mut bytes = Vec::new();
        write(&JobSummary::of(&record), &mut bytes).unwrap();
        let rows: Vec<HashMap<String, String>> =
            csv::Reader::from_reader(&*bytes).deserialize().map(Result::unwrap).collect();
        let levels: Vec<_> = rows.iter().map(|row| &row["level"]).collect();
        assert_eq!(
            levels,
            ["job", "world", "rank", "thread", "function", "rank", "thread", "function"]
        );
        assert_eq!((&*rows[0]["load_balance"], &*rows[2]["useful_s"]), ("0.5556", "90.000000000"));
        assert_eq!((&*rows[2]["name"], &*rows[2]["calls"]), ("'=cmd|' /C calc',\"x\"", ""));
    }
}
