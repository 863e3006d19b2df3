//! The I/O modules of a record as a Darshan log of format 3.41, with a record for each rank and file.
//!
//! The log is a header, and then zlib streams: the job, the names, and one for each module. It is
//! little-endian. Darshan knows only one world, so each world's ranks are numbered after the last's.

mod layouts;
mod lookup8;

use super::{caveats::caveats, words::plain};
use crate::record::{
    Rank, Record,
    modules::{OVERFLOW, Section, UNNAMED},
    summary::JobSummary,
};
use anyhow::{Result, ensure};
use flate2::{Compression, write::ZlibEncoder};
use itertools::Itertools;
use layouts::{LAYOUTS, Layout, UNOBSERVED, meta_time, signed};
use std::io::{self, Write};

const VERSION: &[u8; 8] = b"3.41\0\0\0\0";
const MAGIC: u64 = 6_567_223;
const ZLIB: u64 = 0;
const HEADER_BYTES: usize = 1328;
const MODULE_SLOTS: usize = 64;
const JOB_BYTES: usize = 4096;
/// A dataset's file is looked for before the first so many `:/` in its name.
const MAX_SEPARATORS: usize = 64;
const METADATA_BYTES: usize = 1024;
/// Readers find the command only if a mount follows it. The record has no mounts, so this is the one
/// that every system has, with the word that Darshan's own tools print for an unknown type.
const MOUNTS: &str = "\nUNKNOWN\t/\0";

/// The measured ranks, under their numbers in the log.
struct Ranks<'a> {
    numbered: Vec<(u64, &'a Rank)>,
    /// How many there are, measured or not.
    size: u64,
}

impl<'a> Ranks<'a> {
    fn of(record: &'a Record) -> Self {
        let (mut numbered, mut size) = (Vec::new(), 0);
        for world in &record.worlds {
            let numbers = || world.ranks.iter().map(|it| u64::from(it.rank.0));
            numbered.extend(numbers().map(|it| size + it).zip(&world.ranks));
            size += numbers().map(|it| it + 1).chain(world.size.map(u64::from)).max().unwrap_or(0);
        }
        Self { numbered, size }
    }

    fn sections(&self, layout: &Layout) -> impl Iterator<Item = (u64, &'a Section)> {
        let name = layout.source.name;
        self.numbered.iter().filter_map(move |(number, it)| Some((*number, it.modules.get(name)?)))
    }

    fn names(&self, layout: &Layout) -> impl Iterator<Item = &'a String> {
        self.sections(layout).flat_map(|(_, section)| layout.rows(section).keys())
    }

    /// Whether a module's records lack anything: ranks, a stretch of time, or files' names.
    fn is_partial(&self, layout: &Layout) -> bool {
        (self.numbered.len() as u64) < self.size
            || self.numbered.iter().any(|(_, rank)| !rank.window.gap_ns.is_zero())
            || self.sections(layout).any(|(_, section)| section.totals.get("shed_ns") > 0)
            || self.names(layout).any(|name| [OVERFLOW, UNNAMED].contains(&name.as_str()))
    }
}

fn compressed(parts: impl IntoIterator<Item = Vec<u8>>) -> io::Result<Vec<u8>> {
    let mut stream = ZlibEncoder::new(Vec::new(), Compression::default());
    parts.into_iter().try_for_each(|part| stream.write_all(&part))?;
    stream.finish()
}

/// Lines of `key=value`, as many as fit.
fn metadata(job: &JobSummary) -> Vec<u8> {
    let known = [
        // PyDarshan's summary fails without it.
        ("lib_ver", Some(concat!("ballast-", env!("CARGO_PKG_VERSION")).to_owned())),
        ("job", job.record.job.as_ref().map(|it| plain(it, 64))),
        ("user", job.record.user.as_ref().map(|it| plain(it, 64))),
        ("worlds", (job.worlds.len() > 1).then(|| job.worlds.len().to_string())),
    ];
    let known = known.into_iter().filter_map(|(key, value)| Some(format!("{key}={}\n", value?)));
    let notes = caveats(job).into_iter().zip(1..).map(|(note, n)| format!("note{n}={note}\n"));
    let mut bytes = Vec::new();
    for line in known.chain(notes) {
        if bytes.len() + line.len() < METADATA_BYTES {
            bytes.extend(line.bytes());
        }
    }
    bytes.resize(METADATA_BYTES, 0);
    bytes
}

fn job_region(job: &JobSummary, size: u64) -> Vec<u8> {
    let record = job.record;
    let number = |text: &Option<String>| {
        text.as_ref().and_then(|it| it.parse().ok()).unwrap_or(i64::from(UNOBSERVED))
    };
    let [start, end] = [record.start_unix_ns, record.start_unix_ns + record.elapsed_ns]
        .map(|it| [it.0 / 1_000_000_000, it.0 % 1_000_000_000].map(signed));
    let numbers = [&[number(&record.user)][..], &start, &end, &[signed(size), number(&record.job)]];
    let mut bytes = numbers.concat().into_iter().flat_map(i64::to_le_bytes).collect_vec();
    bytes.extend(metadata(job));
    let command = plain(&super::words::command(record), JOB_BYTES);
    let room = command.floor_char_boundary(JOB_BYTES - bytes.len() - MOUNTS.len());
    bytes.extend(command[..room].bytes().chain(MOUNTS.bytes()));
    bytes
}

fn name_record(name: &str) -> Vec<u8> {
    let text = name.replace('\0', "\u{fffd}");
    [&lookup8::hash(name).to_le_bytes(), text.as_bytes(), &[0]].concat()
}

/// The file's part of a dataset's name. Either part may hold the `:/` that stands between them.
fn file_of<'a>(dataset: &'a str, section: &Section) -> &'a str {
    let files = || dataset.match_indices(":/").take(MAX_SEPARATORS).map(|(at, _)| &dataset[..at]);
    files().find(|it| section.files.contains_key(*it)).or(files().next()).unwrap_or(dataset)
}

fn module_region(layout: &Layout, ranks: &Ranks, record: &Record) -> io::Result<Vec<u8>> {
    compressed(ranks.sections(layout).flat_map(|(rank, section)| {
        let datasets = section.datasets.iter().filter(|_| !layout.is_of_datasets);
        let datasets = datasets.map(|(name, row)| (file_of(name, section), meta_time(row)));
        let in_datasets = datasets.into_grouping_map().sum();
        layout.rows(section).iter().map(move |(name, row)| {
            let file = layout.is_of_datasets.then(|| lookup8::hash(file_of(name, section)));
            let ids = [lookup8::hash(name), rank].into_iter().chain(file).map(u64::to_le_bytes);
            let inner = in_datasets.get(name.as_str()).copied().unwrap_or_default();
            ids.chain(layout.counters(row, record.start_unix_ns, inner)).flatten().collect()
        })
    }))
}

pub(super) fn write(job: &JobSummary, mut out: impl Write) -> Result<()> {
    let ranks = Ranks::of(job.record);
    let used = LAYOUTS.iter().filter(|it| ranks.names(it).next().is_some()).collect_vec();
    ensure!(
        !used.is_empty(),
        "Darshan's format needs I/O on files, and none was recorded: run the job with `--module io`"
    );
    let mut body = compressed([job_region(job, ranks.size)])?;
    let mut append = |region: Vec<u8>| {
        let place = [HEADER_BYTES + body.len(), region.len()].map(|it| it as u64);
        body.extend(region);
        place
    };
    let names = used.iter().flat_map(|it| ranks.names(it)).unique();
    let names = append(compressed(names.map(|it| name_record(it)))?);
    let (mut places, mut versions, mut partial) = ([[0; 2]; MODULE_SLOTS], [0; MODULE_SLOTS], 0);
    for layout in used {
        places[layout.id] = append(module_region(layout, &ranks, job.record)?);
        versions[layout.id] = layout.version;
        partial |= u64::from(ranks.is_partial(layout)) << layout.id;
    }
    let words = [&[MAGIC, ZLIB, partial][..], &names, places.as_flattened()].concat();
    let mut header = VERSION.to_vec();
    header.extend(words.into_iter().flat_map(u64::to_le_bytes));
    header.extend(versions.into_iter().flat_map(u32::to_le_bytes));
    Ok(out.write_all(&[header, body].concat())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;
    use serde_json::json;

    fn section(file: &str, shed_ns: u64) -> Section {
        let section = json!({"totals": {"calls": 1, "shed_ns": shed_ns}, "files": {file: {}}});
        serde_json::from_value(section).unwrap()
    }

    #[test]
    fn whatever_is_missing_sets_the_partial_flag() {
        for (file, shed_ns, size, flags) in [
            ("/a", 0, 1, 0),
            (OVERFLOW, 0, 1, 2),
            (UNNAMED, 0, 1, 2),
            ("/a", 1, 1, 2),
            ("/a", 0, 2, 2),
        ] {
            let (mut record, mut log) = (job(&[&[50]]), Vec::new());
            record.worlds[0].size = Some(size);
            record.worlds[0].ranks[0].modules.add("posix", &section(file, shed_ns));
            write(&JobSummary::of(&record), &mut log).unwrap();
            assert_eq!(log[24], flags, "{file} {shed_ns} {size}");
        }
    }

    #[test]
    fn worlds_are_numbered_one_after_the_other() {
        let mut record = job(&[&[50, 50]]);
        record.worlds.extend_from_within(..);
        (record.worlds[0].size, record.worlds[1].size) = (Some(5), None);
        let ranks = Ranks::of(&record);
        assert_eq!(ranks.numbered.iter().map(|it| it.0).collect_vec(), [0, 1, 5, 6]);
        assert_eq!(ranks.size, 7);
    }

    #[test]
    fn long_text_is_cut_to_fit_the_job_region() {
        let mut record = job(&[&[50]]);
        record.command = vec!["€\n".repeat(3000)];
        record.problems = vec!["€".repeat(300); 3];
        let region = job_region(&JobSummary::of(&record), 1);
        let (metadata, command) = region[7 * 8..].split_at(METADATA_BYTES);
        assert!(region.len() <= JOB_BYTES && metadata.ends_with(&[0]));
        assert_eq!(str::from_utf8(command).unwrap().lines().count(), 2);
    }

    #[test]
    fn a_dataset_finds_its_file() {
        assert_eq!(file_of("/c:/f.h5:/a:/b", &section("/c:/f.h5", 0)), "/c:/f.h5");
        assert_eq!(file_of("/f.h5:/a:/b", &section(OVERFLOW, 0)), "/f.h5");
    }
}
