//! Ranks over time: their timelines on one grid, whose size does not grow with the job.
//!
//! Nodes' clocks differ, but Init returns everywhere at once. So all ranks of a world start together.

use super::{
    parts::{key, plot, rectangle, section},
    ranks::{Seat, seats},
};
use crate::record::{Rank, Spell, summary::JobSummary};
use crate::report::words::{count, steps};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{Markup, html};
use std::collections::BTreeMap;

const COLUMNS: usize = 160;
const MAX_ROWS: usize = 128;
const MAX_ROW_LABELS: usize = 8;
/// The shades are this many steps apart from the first to the last.
const STEPS: usize = 20;
/// The colours of no, half and all useful time. They darken evenly, so they read without colour too.
const RAMP: [[usize; 3]; 3] = [[250, 190, 80], [74, 160, 150], [24, 72, 140]];

/// The time of some ranks in one column, in columns' widths.
#[derive(Clone, Copy, Default)]
struct Cell {
    useful: f64,
    known: f64,
    unknown: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Shade {
    /// No rank was between Init and Finalize.
    Absent,
    Unknown,
    /// So many [`STEPS`] are useful.
    Useful(usize),
}

impl Cell {
    fn shade(self) -> Shade {
        if self.known + self.unknown == 0.0 {
            Shade::Absent
        } else if self.unknown > self.known {
            Shade::Unknown
        } else {
            Shade::Useful(steps(self.useful / self.known, STEPS))
        }
    }
}

fn colour(step: usize) -> String {
    let half = STEPS / 2;
    let (from, along) = if step < half { (0, step) } else { (1, step - half) };
    let [red, green, blue] =
        [0, 1, 2].map(|it| (RAMP[from][it] * (half - along) + RAMP[from + 1][it] * along) / half);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// A rank's timeline, and as unknown whatever of its window that leaves out.
fn spells(rank: &Rank) -> impl Iterator<Item = Spell> {
    let told = rank.timeline.iter().map(|it| it.length_ns).sum();
    let rest = Spell {
        length_ns: rank.window.elapsed_ns + rank.window.gap_ns - told,
        useful_percent: None,
    };
    rank.timeline.iter().copied().chain([rest])
}

/// Where the worlds lie on the axis of time.
struct Axis {
    starts: Vec<Nanos>,
    length: Nanos,
}

impl Axis {
    fn of(job: &JobSummary) -> Self {
        let worlds = job.record.worlds.iter();
        let starts = worlds.map(|it| it.ranks.iter().map(|it| it.window.start_unix_ns).min());
        let origin = starts.clone().flatten().min().unwrap_or_default();
        let starts = starts.map(|it| it.unwrap_or_default() - origin).collect_vec();
        let end = |it: Seat| starts[it.world] + spells(it.rank.record).map(|it| it.length_ns).sum();
        let length = seats(job).map(end).max().unwrap_or_default();
        Self { starts, length }
    }

    fn row(&self, seats: &[Seat]) -> [Shade; COLUMNS] {
        let mut cells = [Cell::default(); COLUMNS];
        for seat in seats {
            let mut start = self.starts[seat.world];
            for spell in spells(seat.rank.record) {
                let shares = [start, start + spell.length_ns].map(|it| it.share_of(self.length));
                let [from, to] = shares.map(|it| it * COLUMNS as f64);
                let [first, last] = shares.map(|it| steps(it, COLUMNS));
                let near =
                    cells.iter_mut().enumerate().take(last + 1).skip(first.saturating_sub(1));
                for (column, cell) in near {
                    let overlap = (to.min(column as f64 + 1.0) - from.max(column as f64)).max(0.0);
                    if let Some(percent) = spell.useful_percent {
                        cell.known += overlap;
                        cell.useful += overlap * f64::from(percent) / 100.0;
                    } else {
                        cell.unknown += overlap;
                    }
                }
                start += spell.length_ns;
            }
        }
        cells.map(Cell::shade)
    }
}

/// One path for each shade, with a rectangle for each run of it.
fn paths(rows: &[[Shade; COLUMNS]]) -> Markup {
    let mut paths = BTreeMap::<_, String>::new();
    for (y, row) in rows.iter().enumerate() {
        let mut x = 0;
        for (width, shade) in row.iter().dedup_with_count() {
            paths.entry(*shade).or_default().push_str(&rectangle([x, y], [width, 1]));
            x += width;
        }
    }
    html! {
        @for (shade, outline) in paths {
            @match shade {
                Shade::Absent => path.absent d=(outline) {},
                Shade::Unknown => path.unknown d=(outline) { title { "unknown" } },
                Shade::Useful(step) => path fill=(colour(step)) d=(outline) {
                    title { (step * 100 / STEPS) "% useful" }
                },
            }
        }
    }
}

fn map(job: &JobSummary, seats: &[Seat], untold: usize) -> Markup {
    let (axis, each) = (Axis::of(job), seats.len().div_ceil(MAX_ROWS));
    let rows = seats.chunks(each).map(|it| axis.row(it)).collect_vec();
    let labels =
        seats.iter().step_by(each).enumerate().step_by(rows.len().div_ceil(MAX_ROW_LABELS));
    let labels = labels.map(|(row, it)| ((row as f64 + 0.5) / rows.len() as f64, it.label()));
    let size = ([COLUMNS, rows.len()], rows.len() * (384 / rows.len()).min(30));
    let ramp = [0, STEPS / 2, STEPS].map(colour).join(",");
    let has = |shade| rows.as_flattened().contains(&shade);
    html! {
        @if seats.len() > 2 {
            @let all = paths(&[axis.row(seats)]);
            (plot("The useful share of all ranks over time", ([COLUMNS, 1], 18), [(0.5, "all".into())], &all))
        }
        #heat-map { (plot("The useful share of each rank over time", size, labels, &paths(&rows))) }
        (super::parts::axis(axis.length))
        p.legend {
            span { "0%" i.key.ramp style={ "background:linear-gradient(90deg," (ramp) ")" } {} "100% useful" }
            @if has(Shade::Unknown) { (key("unknown", "unknown")) }
            @if has(Shade::Absent) { (key("absent", "not running")) }
        }
        @if each > 1 || untold > 0 {
            p.remark {
                @if each > 1 { "Each row is the mean of " (each) " consecutive ranks. " }
                @if untold > 0 { "There is no timeline for " (count(untold, "rank")) "." }
            }
        }
    }
}

pub(super) fn over_time(job: &JobSummary) -> Markup {
    let seats = seats(job).collect_vec();
    let untold = seats.iter().filter(|it| it.rank.record.timeline.is_empty()).count();
    let body = if untold < seats.len() {
        map(job, &seats, untold)
    } else {
        html! { p.remark { "There is no timeline: these ranks were not read as they ran." } }
    };
    section("timeline", "Ranks over time", &body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Record, examples::job};

    /// The shades in the four quarters of one row that holds all ranks.
    fn quarters(record: &Record) -> [Shade; 4] {
        let job = JobSummary::of(record);
        let row = Axis::of(&job).row(&seats(&job).collect_vec());
        [1, 3, 5, 7].map(|eighth| row[eighth * COLUMNS / 8])
    }

    fn with_timelines(percents: &[[Option<u8>; 4]]) -> Record {
        let mut record = job(&[&vec![50; percents.len()]]);
        for (rank, percents) in record.worlds[0].ranks.iter_mut().zip(percents) {
            let spell = |useful_percent| Spell { length_ns: Nanos::millis(25_000), useful_percent };
            rank.timeline = percents.map(spell).into();
        }
        record
    }

    #[test]
    fn unknown_time_is_never_taken_for_zero() {
        let record = with_timelines(&[
            [Some(100), Some(0), None, None],
            [Some(50), Some(0), Some(80), None],
            [Some(0), Some(0), Some(80), Some(100)],
        ]);
        let [half, none, most] = [10, 0, 16].map(Shade::Useful);
        assert_eq!(quarters(&record), [half, none, most, Shade::Unknown]);
    }

    #[test]
    fn a_later_world_starts_later_and_a_clock_that_is_off_does_not() {
        let mut record = with_timelines(&[[Some(100); 4]; 2]);
        record.worlds[0].ranks[1].window.start_unix_ns = Nanos::millis(90_000);
        record.worlds.extend(job(&[&[50]]).worlds);
        record.worlds[1].ranks[0].window.start_unix_ns = Nanos::millis(300_000);
        assert_eq!(
            quarters(&record),
            [Shade::Useful(20), Shade::Absent, Shade::Absent, Shade::Unknown]
        );
    }
}
