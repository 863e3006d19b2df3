//! Each I/O layer, summed over the ranks: what it moved, in which sizes, and its busiest files and datasets.

use super::parts::{bar, digits, facts, key, name, section, table};
use crate::record::modules::{
    Counters, Modules, OVERFLOW, Section, Table, UNNAMED,
    catalogue::{IO_LAYERS, MPI_IO, Module, PNETCDF, POSIX, SIZES},
};
use crate::report::words::{bytes, steps, time};
use itertools::Itertools;
use maud::{Markup, html};
use std::cmp::Reverse;

const MAX_ROWS: usize = 10;
const HISTOGRAM_PIXELS: usize = 72;
/// The rows that stand for many files, and what to say of them.
const LUMPED: [(&str, &str); 2] = [
    (OVERFLOW, "all that had no room, added up"),
    (UNNAMED, "all whose names are unknown, added up"),
];
/// The counters of reading and of writing: their class, calls, bytes and time.
const WAYS: [[&str; 4]; 2] =
    [["read", "reads", "bytes_read", "read_ns"], ["write", "writes", "bytes_written", "write_ns"]];

fn has_bytes(module: &Module) -> bool {
    [POSIX.name, MPI_IO.name].contains(&module.name)
}

/// A count of bytes, which is only a floor if some calls' sizes are unknown.
fn moved(row: &Counters, counter: &str) -> String {
    format!("{}{}", if row.get("unsized_calls") > 0 { "≥ " } else { "" }, bytes(row.get(counter)))
}

fn overview(module: &Module, totals: &Counters) -> Markup {
    let mut all = vec![("Time", time(totals.time("time_ns")))];
    if module.name == PNETCDF.name {
        all.push(("In define mode", time(totals.time("define_ns"))));
    }
    if has_bytes(module) {
        all.extend([
            ("Read", moved(totals, "bytes_read")),
            ("Written", moved(totals, "bytes_written")),
        ]);
    }
    let counts = [
        ("Reads", ["reads"].as_slice()),
        ("Writes", &["writes"]),
        ("Collective", &["collective_reads", "collective_writes"]),
        ("Non-blocking", &["nonblocking_reads", "nonblocking_writes"]),
        ("Sequential", &["sequential_reads", "sequential_writes"]),
        ("Opens", &["opens", "creates"]),
        ("Syncs", &["syncs"]),
    ];
    let counts = counts.map(|(label, names)| {
        (label, names.iter().map(|it| totals.get(it)).fold(0, u64::saturating_add))
    });
    all.extend(
        counts.into_iter().filter(|it| it.1 > 0).map(|(label, count)| (label, digits(count))),
    );
    facts(all)
}

/// "≤ 10 KiB" for `reads_to_10k`.
fn bucket(counter: &str) -> String {
    let limit = counter.rsplit('_').next().unwrap_or_default();
    let (number, prefix) = limit.split_at(limit.trim_end_matches(char::is_alphabetic).len());
    let unit = if prefix.is_empty() { "B".into() } else { format!("{}iB", prefix.to_uppercase()) };
    format!("{} {number} {unit}", if counter.contains("over") { ">" } else { "≤" })
}

/// A count in a few characters: "9,999", "12k", "3.4M".
fn brief(count: u64) -> String {
    match count as f64 {
        ..1e4 => digits(count),
        count @ ..1e6 => format!("{:.0}k", count / 1e3),
        count @ ..1e9 => format!("{:.1}M", count / 1e6),
        count => format!("{:.1}G", count / 1e9),
    }
}

fn histogram(totals: &Counters) -> Option<Markup> {
    let most = SIZES.as_flattened().iter().map(|it| totals.get(it)).max().filter(|it| *it > 0)?;
    Some(html! {
        p.remark { "Calls by size" }
        .sizes {
            @for (reads, writes) in SIZES[0].into_iter().zip(SIZES[1]) {
                div {
                    div {
                        @for (class, calls) in [("read", totals.get(reads)), ("write", totals.get(writes))] {
                            @if calls > 0 {
                                @let pixels = steps(calls as f64 / most as f64, HISTOGRAM_PIXELS);
                                b title={ (class) "s: " (digits(calls)) } {
                                    (brief(calls)) i class=(class) style={ "height:" (pixels) "px" } {}
                                }
                            }
                        }
                    }
                    small { (bucket(reads)) }
                }
            }
        }
    })
}

/// The rows that took longest. Those that stand for many come first, so that they are never left out.
fn busiest(module: &Module, (title, noun): (&str, &str), rows: &Table) -> Option<Markup> {
    let lumped = |name: &str| LUMPED.iter().find(|it| it.0 == name).map(|it| it.1);
    let rows = rows.iter().map(|(name, row)| (lumped(name), row.file_time(), name, row));
    let rows = rows.sorted_by_key(|it| Reverse((it.0.is_some(), it.1))).collect_vec();
    let longest = rows.iter().map(|it| it.1).max()?;
    let is_pnetcdf = module.name == PNETCDF.name;
    let mut headings = vec![title, "", "Time", "Reads", "Writes"];
    headings.extend(["Read", "Written"].into_iter().filter(|_| has_bytes(module)));
    headings.extend(is_pnetcdf.then_some("Define mode"));
    Some(table(&headings, rows, (MAX_ROWS, noun), |(lumped, all, file, row)| {
        let [read, write] = WAYS.map(|[class, .., time]| (class, row.time(time)));
        let parts = [read, write, ("nested", all - read.1 - write.1)];
        html! {
            th { code { (name(file)) } @if let Some(why) = lumped { " " mark { (why) } } }
            td.narrow { (bar(parts.map(|(class, part)| (class, part.share_of(longest))))) }
            td { (time(all)) }
            @for [_, calls, ..] in WAYS { td { (digits(row.get(calls))) } }
            @if has_bytes(module) { @for [_, _, amount, _] in WAYS { td { (moved(row, amount)) } } }
            @if is_pnetcdf { td { (time(row.time("define_ns"))) } }
        }
    }))
}

fn layer(module: &Module, measured: &Section) -> Markup {
    let drawings = [
        histogram(&measured.totals),
        busiest(module, ("File", "file"), &measured.files),
        busiest(module, ("Dataset", "dataset"), &measured.datasets),
    ];
    let body = html! {
        (overview(module, &measured.totals))
        @for drawing in drawings.iter().flatten() { (drawing) }
        @if drawings.iter().any(Option::is_some) {
            p.legend { (key("read", "reads")) (key("write", "writes")) (key("nested", "other calls")) }
        }
    };
    section(module.name, &format!("I/O: {}", module.title), &body)
}

pub(super) fn layers(modules: &Modules) -> impl Iterator<Item = Markup> {
    IO_LAYERS.into_iter().filter_map(|module| Some(layer(module, modules.get(module.name)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_named_by_their_limits() {
        assert_eq!(
            [0, 2, 5, 9].map(|it| bucket(SIZES[0][it])),
            ["≤ 100 B", "≤ 10 KiB", "≤ 4 MiB", "> 1 GiB"]
        );
    }

    #[test]
    fn overflow_is_flagged_however_little_time_it_took() {
        let row = |time| {
            [("write_ns", time), ("bytes_written", 7), ("unsized_calls", 1)].into_iter().collect()
        };
        let mut rows: Table = (10..40).map(|it| (format!("/f{it}"), row(it))).collect();
        rows.insert(OVERFLOW.into(), row(1));
        let page = busiest(&MPI_IO, ("File", "file"), &rows).unwrap().into_string();
        for part in ["(table full)</bdi></code> <mark>", "/f39", "≥ 7 B", "And 21 more files."] {
            assert!(page.contains(part), "no {part:?} in {page}");
        }
    }
}
