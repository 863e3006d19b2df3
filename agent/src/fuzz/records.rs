//! Job records, through their merge and every view of them.

use super::{cases, damage};
use crate::{
    record::{Record, examples::job, file, merge::merge},
    report::{
        Format,
        jobs::{self, JobLine},
        top::Top,
    },
};
use clap::ValueEnum;
use proptest::prelude::*;
use ratatui::{Terminal, backend::TestBackend};
use serde_json::{Value, json};

const SECOND: u64 = 1_000_000_000;

/// A record that has every key: a world with modules and regions, one that lends, and one from Prometheus.
fn full_record() -> Value {
    let mut record = job(&[&[90], &[40]]);
    record.worlds.extend([job(&[&[70]]), job(&[&[20]])].into_iter().flat_map(|it| it.worlds));
    let mut record: Value = serde_json::from_str(&file::compact(&record).unwrap()).unwrap();
    let calls = json!({"calls": 3, "time_ns": 20 * SECOND, "own_ns": 15 * SECOND});
    let io = json!({
        "calls": 3, "time_ns": 20 * SECOND, "own_ns": SECOND, "shed_ns": 1, "reads": 2, "bytes_read": 9,
        "reads_to_100": 2, "read_ns": SECOND, "first_read_ns": SECOND, "read_extent": 9,
    });
    let lending = json!({
        "cpus": 1.5, "lent_ns": SECOND, "lent_to_jobs_ns": SECOND, "lasted_ns": SECOND, "stock_ns": 1,
        "sched_ext": {"lasted_ns": SECOND, "loans": 2, "reclaims": 1, "polls": 1},
    });
    let whole = json!({
        "job": "7", "user": "ada", "outcome": {"signal": 9}, "problems": ["it was late"],
        "cpu": {"user_ns": SECOND, "system_ns": SECOND}, "allocated_cpus": {"node0": 8},
    });
    let measured = json!({
        "probes": {"cost_ns": SECOND}, "problems": ["it was slow"],
        "timeline": [{"length_ns": 40 * SECOND, "useful_percent": 90}],
        "regions": [{"name": "solve", "elapsed_ns": SECOND, "useful_ns": SECOND, "mpi_ns": 1, "calls": 1, "count": 1}],
    });
    let modules = json!({
        "openmp": {"version": 1, "totals": {"threads": 2, "serial_ns": SECOND, "mpi_wait_ns": SECOND}},
        "hdf5": {"version": 1, "totals": calls, "files": {"/f": calls}, "datasets": {"/f:/d": calls}},
        "posix": {"version": 1, "totals": io, "files": {"/f": io}, "within": {"hdf5": calls}},
        "library:a": {"version": 1, "totals": calls, "functions": {"f": calls}, "categories": {"c": calls}},
        "lustre": {"version": 1},
    });
    for (place, more) in [
        ("", whole),
        ("/worlds/0/ranks/0", measured),
        ("/worlds/0/ranks/0/modules", modules),
        ("/worlds/0/ranks/1/threads/0/on_cpu", json!({"offload_ns": SECOND})),
        ("/worlds/1", json!({"id": "2"})),
        (
            "/worlds/1/ranks/0",
            json!({"steering": {"cpus": "0-1", "lending": lending, "notes": ["no"]}}),
        ),
        ("/worlds/2", json!({"id": "3"})),
        ("/worlds/2/ranks/0", json!({"group": {"ranks": 4, "busiest": 0.5}})),
    ] {
        let Value::Object(more) = more else { unreachable!() };
        record.pointer_mut(place).unwrap().as_object_mut().unwrap().extend(more);
    }
    record
}

/// Makes each view of `record`, and checks that it is of its format and cannot steer its reader.
pub(super) fn check_views(record: &Record) -> Result<(), TestCaseError> {
    let is_plain = |text: &str| !text.contains(|it: char| it.is_control() && it != '\n');
    for format in Format::value_variants() {
        let mut bytes = Vec::new();
        if let Err(error) = format.write(record, &mut bytes) {
            let causes = ["needs MPI ranks", "needs I/O", "584 years"];
            prop_assert!(causes.iter().any(|it| error.to_string().contains(it)), "{error}");
            prop_assert_ne!(*format, Format::Json);
            continue;
        }
        let text = String::from_utf8_lossy(&bytes);
        let is_sound = match format {
            Format::Text => {
                let without_styles = text.split('\u{1b}').skip(1).map(|it| {
                    it.trim_start_matches(|it: char| it == '[' || it.is_ascii_digit())
                        .strip_prefix('m')
                });
                without_styles.into_iter().all(|it| it.is_some_and(is_plain))
                    && !text.contains("NaN")
            }
            Format::Json => {
                file::parse(&text).is_ok_and(|it| it.ranks().count() == record.ranks().count())
            }
            Format::Csv => csv::Reader::from_reader(&*bytes)
                .records()
                .all(|row| row.is_ok_and(|it| it.iter().all(|it| !it.starts_with('=')))),
            Format::Talp => serde_json::from_str::<Value>(&text).is_ok_and(|it| it.is_object()),
            Format::Html => !text.contains("<script") && !text.contains("NaN") && is_plain(&text),
            Format::Darshan => bytes.starts_with(b"3.41"),
        };
        prop_assert!(is_sound, "{format:?}:\n{text}");
    }
    prop_assert!(is_plain(&jobs::table(&[JobLine::of("7", record, true)])));
    let (mut top, mut screen) = (Top::default(), Terminal::new(TestBackend::new(60, 20)).unwrap());
    top.refresh(vec![record.clone()]);
    screen.draw(|frame| top.draw(frame)).unwrap();
    prop_assert!(is_plain(&screen.backend().to_string()));
    Ok(())
}

proptest! {
    #![proptest_config(cases(80))]
    #[test]
    fn a_damaged_record_is_refused_or_makes_sound_reports(
        edits in damage::edits(24),
        world in 0..5_usize,
        is_merged: bool,
    ) {
        let mut document = full_record();
        let sound = file::parse(&document.to_string()).unwrap();
        // Some views are only of a job that has one world.
        if let Some(only) = document["worlds"].get(world).cloned() {
            document["worlds"] = json!([only]);
        }
        // One edit that is refused would hide the others.
        let mut record = None;
        for edit in edits {
            let mut damaged = document.clone();
            damage::edit(&mut damaged, &[edit]);
            if let Ok(read) = file::parse(&damaged.to_string()) {
                (document, record) = (damaged, Some(read));
            }
        }
        if let Some(record) = record {
            check_views(&if is_merged { merge(vec![sound, record]) } else { record })?;
        }
    }
}

#[test]
fn the_sound_record_has_every_view() {
    let record = file::parse(&full_record().to_string()).unwrap();
    for format in Format::value_variants() {
        format.write(&record, &mut Vec::new()).unwrap();
    }
    check_views(&record).unwrap();
}
