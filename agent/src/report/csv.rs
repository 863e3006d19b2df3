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
use foldhash::HashMap;
use std::{fmt::Write as _, io::Write, ops::Range, sync::LazyLock};

const COLUMNS: &str = "level world rank host pid tid name role cpus elapsed_s useful_s mpi_s unknown_s error_s \
                       on_cpu_s preempted_s sleeping_s asleep_outside_mpi_s calls window_start window_end ranks_not_covered \
                       lent_s borrowed_s open_mp_s offload_s module counter value";

/// Those, and then each efficiency and its error.
static HEADER: LazyLock<Vec<String>> = LazyLock::new(|| {
    let shares = NODES.map(|(.., column)| [column.to_owned(), format!("{column}_error")]);
    COLUMNS.split_whitespace().map(str::to_owned).chain(shares.concat()).collect()
});
static PLACES: LazyLock<HashMap<&str, usize>> =
    LazyLock::new(|| HEADER.iter().map(String::as_str).zip(0..).collect());

/// The cells that are filled, each with its column's number, as parts of one text.
struct Row {
    text: String,
    cells: Vec<(usize, Range<usize>)>,
}

/// Writes rows. It keeps its buffer from one to the next.
struct Table<W: Write> {
    writer: csv::Writer<W>,
    fields: csv::ByteRecord,
}

impl<W: Write> Table<W> {
    /// Writes one row with the cells of all `parts`.
    fn put(&mut self, parts: &[&Row]) -> Result<()> {
        let mut cells = vec![""; HEADER.len()];
        for part in parts {
            part.cells.iter().for_each(|(at, range)| cells[*at] = &part.text[range.clone()]);
        }
        self.fields.clear();
        self.fields.extend(cells);
        Ok(self.writer.write_byte_record(&self.fields)?)
    }
}

impl Row {
    fn new() -> Self {
        Self { text: String::with_capacity(128), cells: Vec::with_capacity(8) }
    }

    fn with(mut self, column: &str, value: impl std::fmt::Display) -> Self {
        let start = self.text.len();
        let _ = write!(self.text, "{value}");
        self.cells.push((PLACES[column], start..self.text.len()));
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
        self.with(column, format_args!("{}.{:09}", time.0 / 1_000_000_000, time.0 % 1_000_000_000))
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

fn put_rank(table: &mut Table<impl Write>, world: usize, rank: &RankSummary) -> Result<()> {
    let record = rank.record;
    let mut place = Row::new().with("world", world).text("host", &record.host);
    if record.group.is_none() {
        place = place.with("rank", rank.rank).with("pid", record.pid);
    }
    let callers = || record.threads.iter().filter(|thread| thread.counts());
    let own = Row::new()
        .with("level", record.group.map_or("rank", |_| "node"))
        .text("name", &record.program)
        .with("cpus", rank.cpus())
        .seconds("elapsed_s", rank.elapsed_ns)
        .times(rank.times)
        .seconds("on_cpu_s", callers().map(|thread| thread.on_cpu.total()).sum())
        .seconds("sleeping_s", callers().map(|thread| thread.sleeping.total()).sum())
        .calls(rank.calls())
        .word("window_start", record.window.start)
        .word("window_end", record.window.end);
    let threads = record.threads.iter().map(|thread| Row::new().thread(thread));
    let functions = rank.functions.iter().map(|(name, it)| {
        let row = Row::new().with("level", "function").text("name", name);
        row.seconds("mpi_s", it.time_ns).calls(it.calls)
    });
    for row in [own].into_iter().chain(threads).chain(functions) {
        table.put(&[&place, &row])?;
    }
    for (module, section) in record.modules.known().filter(|it| it.0 != catalogue::MPI.name) {
        let rows = section.tables().into_iter().flat_map(|(level, table)| {
            table.iter().map(move |(name, counters)| (level, name.as_str(), counters))
        });
        for (level, name, counters) in [("totals", "", &section.totals)].into_iter().chain(rows) {
            let row = Row::new().with("level", format_args!("module_{level}"));
            let row = row.text("module", module).text("name", name);
            for (name, value) in counters.iter() {
                table.put(&[
                    &place,
                    &row,
                    &Row::new().text("counter", name).with("value", value),
                ])?;
            }
        }
    }
    Ok(())
}

pub(super) fn write(job: &JobSummary, out: impl Write) -> Result<()> {
    let mut table = Table { writer: csv::Writer::from_writer(out), fields: csv::ByteRecord::new() };
    table.writer.write_record(&*HEADER)?;
    let whole = Row::new().with("level", "job").text("name", &job.record.command.join(" "));
    let whole = match job.record.cpu.filter(|_| job.worlds.is_empty()) {
        Some(cpu) => whole
            .seconds("elapsed_s", job.record.elapsed_ns)
            .seconds("on_cpu_s", cpu.user_ns + cpu.system_ns),
        None => whole.figures(&job.figures),
    };
    table.put(&[&whole])?;
    for (world, number) in job.worlds.iter().zip(1..) {
        let own =
            Row::new().with("world", number).with("level", "world").text("name", &world.record.id);
        table.put(&[&own
            .with("ranks_not_covered", &world.ranks_not_covered)
            .figures(&world.figures)])?;
        world.ranks.iter().try_for_each(|rank| put_rank(&mut table, number, rank))?;
    }
    Ok(table.writer.flush()?)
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
