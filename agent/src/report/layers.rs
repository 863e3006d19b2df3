//! What the text says of the modules that probe calls: the layers, the files, and users' libraries.

use super::{
    text::{DIM, headed},
    words::{bytes, count, percent, plain, time},
};
use crate::record::{
    layers,
    modules::{
        Counters, OVERFLOW, Section, Table, UNNAMED,
        catalogue::{self, LIBRARY_PREFIX, PNETCDF},
    },
    summary::{Figures, JobSummary},
};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::cmp::Reverse;

const MAX_ROWS: usize = 5;
const MAX_LAYERS: usize = 12;
const NAME_WIDTH: usize = 33;

/// A table for each thing that was measured.
pub(super) fn blocks(figures: &Figures) -> Vec<Vec<String>> {
    let (modules, whole) = (&figures.modules, figures.times.split.total());
    let row = |name: &str, calls: u64, time_ns: Nanos, own: Nanos| {
        let (name, share) = (plain(name, NAME_WIDTH), percent(time_ns.share_of(whole)));
        format!("{name:<34}{:>9}{share:>8}{calls:>14}{:>11}", time(time_ns), time(own))
    };
    let table = |title: &str, rows: Vec<String>| {
        let title = plain(title, NAME_WIDTH);
        headed(
            &format!("{title:<34}{:>9}{:>8}{:>14}{:>11}", "Time", "Share", "Calls", "Its own"),
            rows,
        )
    };
    let longest = |rows: &Table| {
        let rows = rows.iter().sorted_by_key(|(_, it)| Reverse(it.get("time_ns"))).take(MAX_ROWS);
        rows.map(|(name, it)| row(name, it.get("calls"), it.time("time_ns"), it.time("own_ns")))
            .collect_vec()
    };
    let tree = layers::tree(modules).into_iter().take(MAX_LAYERS).map(|it| {
        let name = "  ".repeat(it.depth) + catalogue::title(it.name);
        row(&name, it.calls, it.time_ns, it.own_ns)
    });
    let mut blocks = vec![table("Layer", tree.collect())];
    if let Some(section) = modules.get(PNETCDF.name) {
        let define = section.totals.time("define_ns");
        let define = format!(
            "{:<34}{:>9}{:>8}",
            "in define mode",
            time(define),
            percent(define.share_of(whole))
        );
        blocks.push(table(
            PNETCDF.title,
            longest(&section.categories).into_iter().chain([define]).collect(),
        ));
    }
    for (name, section) in modules.known().filter(|(name, _)| name.starts_with(LIBRARY_PREFIX)) {
        let name = catalogue::title(name);
        blocks.push(table(&format!("{name}, by category"), longest(&section.categories)));
        blocks.push(table(&format!("{name}, by function"), longest(&section.functions)));
    }
    blocks.extend(layers::lowest_io(modules).map(|(module, section)| files(module.title, section)));
    blocks
}

fn files(layer: &str, section: &Section) -> Vec<String> {
    let row = |(path, file): (&String, &Counters)| {
        let [read, written] =
            [("reads", "bytes_read"), ("writes", "bytes_written")].map(|(calls, moved)| {
                let moved =
                    Some(file.get(moved)).filter(|it| *it > 0 && file.get("unsized_calls") == 0);
                format!("{:>9}{:>11}", file.get(calls), moved.map(bytes).unwrap_or_default())
            });
        // A path's end tells the most.
        let end: String =
            plain(&path.chars().rev().collect::<String>(), 29).chars().rev().collect();
        let end = if path.contains(char::is_control) { plain(path, 29) } else { end };
        format!("{end:<30}{:>9}{read}{written}", time(file.file_time()))
    };
    let rows = section.files.iter().sorted_by_key(|(_, it)| Reverse(it.file_time()));
    let more = section.files.len().checked_sub(MAX_ROWS + 1);
    let more = more.map(|it| format!("{DIM}and {}{DIM:#}", count(it + 1, "more file")));
    let title = format!("File, in {layer}");
    let header = format!(
        "{title:<30}{:>9}{:>9}{:>11}{:>9}{:>11}",
        "Time", "Reads", "Read", "Writes", "Written"
    );
    headed(&header, rows.take(MAX_ROWS).map(row).chain(more))
}

/// Where the modules' figures are not whole.
pub(super) fn caveats(job: &JobSummary) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, section) in job.figures.modules.known() {
        let (title, totals) = (plain(catalogue::title(name), 40), &section.totals);
        let shed = totals.time("shed_ns");
        if !shed.is_zero() {
            let windows = job.ranks().map(|it| it.record.window.elapsed_ns).sum();
            lines.push(format!(
                "{title} was called too often to watch at little cost, so its figures leave out {} of the time. \
                 --exact counts every call.",
                percent(shed.share_of(windows).min(1.0))
            ));
        }
        let has = |row| section.files.contains_key(row) || section.datasets.contains_key(row);
        for (applies, sentence) in [
            (
                has(OVERFLOW),
                format!("{title}'s table of files was full: the rest are added up as {OVERFLOW}."),
            ),
            (
                has(UNNAMED),
                format!(
                    "Some {title} calls were on files that it was not seen to open: see {UNNAMED}."
                ),
            ),
        ] {
            lines.extend(applies.then_some(sentence));
        }
        for (counter, lack) in [
            ("untimed_calls", "were not seen to return, and have no time"),
            ("unsized_calls", "had a datatype of unknown size, and have no bytes"),
        ] {
            let calls = totals.get(counter);
            lines.extend((calls > 0).then(|| format!("Of {title}'s calls, {calls} {lack}.")));
        }
    }
    let foreign = job.record.ranks().flat_map(|rank| rank.modules.foreign()).unique().join(", ");
    lines.extend((!foreign.is_empty()).then(|| {
        format!(
            "This Ballast does not know these modules, and keeps them only in JSON: {}.",
            plain(&foreign, 200)
        )
    }));
    lines
}
