//! Darshan's modules, and how each of their counters is made from a row of ours.
//!
//! A record's counters have no names in the log: only their order says what they are. The comments
//! give Darshan's names.

use crate::record::modules::{
    Counters, Section, Table,
    catalogue::{HDF5, MPI_IO, Module, PNETCDF, POSIX, SIZES},
};
use Cell::{Begin, Count, End, Highest, MetaTime, Seconds, Sized, Unobserved, UnobservedTime};
use ballast_common::units::Nanos;
use std::iter::repeat_n;

/// What Darshan's readers take for "not observed".
pub(super) const UNOBSERVED: i8 = -1;

/// One or more counters of a record. Each takes 8 bytes.
enum Cell {
    /// The sum of these.
    Count(&'static [&'static str]),
    /// Each of these, unless the row has calls of unknown size.
    Sized(&'static [&'static str]),
    /// The last byte of this extent.
    Highest(&'static str),
    /// So many integers that Ballast does not observe.
    Unobserved(usize),
    /// For each of these kinds of call, when the first began. It is zero if there was none.
    Begin(&'static [&'static str]),
    /// The same for when the last ended.
    End(&'static [&'static str]),
    /// This time.
    Seconds(&'static str),
    /// The [`meta_time`] that is in no other record.
    MetaTime,
    /// So many floats that Ballast does not observe.
    UnobservedTime(usize),
}

/// One of Darshan's modules.
pub(super) struct Layout {
    /// Its slot in the header.
    pub(super) id: usize,
    pub(super) version: u32,
    /// The module of ours that it is made from.
    pub(super) source: &'static Module,
    /// Whether its records are of datasets, and so name their file too.
    pub(super) is_of_datasets: bool,
    cells: &'static [&'static [Cell]],
}

const TRANSFERS: &[&str] = &["open", "read", "write", "close"];
const BYTES: Cell = Sized(&["bytes_read", "bytes_written"]);
const OPENED: Cell = Count(&["creates", "opens"]);
/// The floats that POSIX, MPI-IO and H5D share.
const TRANSFER_TIMES: [Cell; 6] = [
    Begin(TRANSFERS),
    End(TRANSFERS),
    Seconds("read_ns"),
    Seconds("write_ns"),
    MetaTime,
    UnobservedTime(6), // The slowest calls, and the spread over ranks
];

const POSIX_COUNTS: &[Cell] = &[
    Count(&["opens"]),
    Unobserved(2), // FILENOS, DUPS
    Count(&["reads"]),
    Count(&["writes"]),
    Count(&["seeks"]),
    Count(&["stats"]),
    Unobserved(1), // MMAPS
    Count(&["syncs"]),
    Count(&["data_syncs"]),
    Unobserved(4), // Renames, MODE
    BYTES,
    Highest("read_extent"),
    Highest("write_extent"),
    Count(&["consecutive_reads"]),
    Count(&["consecutive_writes"]),
    Count(&["sequential_reads"]),
    Count(&["sequential_writes"]),
    Unobserved(7), // RW_SWITCHES, alignment, the slowest calls' sizes
    Sized(&SIZES[0]),
    Sized(&SIZES[1]),
    Unobserved(20), // Common strides and sizes, the fastest and slowest ranks
];

const MPI_IO_COUNTS: &[Cell] = &[
    Unobserved(2), // INDEP_OPENS, COLL_OPENS
    Count(&["independent_reads"]),
    Count(&["independent_writes"]),
    Count(&["collective_reads"]),
    Count(&["collective_writes"]),
    Count(&["split_reads"]),
    Count(&["split_writes"]),
    Count(&["nonblocking_reads"]),
    Count(&["nonblocking_writes"]),
    Count(&["syncs"]),
    Unobserved(1), // HINTS
    Count(&["views"]),
    Unobserved(1), // MODE
    BYTES,
    Unobserved(3), // RW_SWITCHES, the slowest calls' sizes
    Sized(&SIZES[0]),
    Sized(&SIZES[1]),
    Unobserved(12), // Common sizes, the fastest and slowest ranks
];

const H5D_COUNTS: &[Cell] = &[
    OPENED,
    Count(&["reads"]),
    Count(&["writes"]),
    Count(&["syncs"]),
    Unobserved(90), // Bytes, sizes, selections and the dataset's shape
];

const H5F: &[Cell] = &[
    OPENED,
    Count(&["syncs"]),
    Unobserved(1), // USE_MPIIO
    Begin(&["open", "close"]),
    End(&["open", "close"]),
    MetaTime,
];

const PNETCDF_FILE: &[Cell] = &[
    Count(&["creates"]),
    Count(&["opens"]),
    Count(&["redefs"]),
    Count(&["independent_waits"]),
    Count(&["collective_waits"]),
    Count(&["syncs"]),
    Unobserved(3), // Bytes, WAIT_FAILURES
    Begin(&["open", "close", "wait"]),
    End(&["open", "close", "wait"]),
    MetaTime,
    Seconds("wait_ns"),
];

/// POSIX, MPI-IO, H5F, H5D and `PNETCDF_FILE`.
pub(super) const LAYOUTS: [Layout; 5] = [
    Layout::of_files(1, 4, &POSIX, &[POSIX_COUNTS, &TRANSFER_TIMES]),
    Layout::of_files(2, 3, &MPI_IO, &[MPI_IO_COUNTS, &TRANSFER_TIMES]),
    Layout::of_files(3, 3, &HDF5, &[H5F]),
    Layout {
        is_of_datasets: true,
        ..Layout::of_files(4, 2, &HDF5, &[H5D_COUNTS, &TRANSFER_TIMES])
    },
    Layout::of_files(5, 3, &PNETCDF, &[PNETCDF_FILE]),
];

/// A count as Darshan holds it.
pub(super) fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// The time that Darshan books under metadata.
pub(super) fn meta_time(row: &Counters) -> Nanos {
    ["open_ns", "close_ns", "meta_ns"].into_iter().map(|it| row.time(it)).sum()
}

impl Layout {
    const fn of_files(
        id: usize,
        version: u32,
        source: &'static Module,
        cells: &'static [&'static [Cell]],
    ) -> Self {
        Self { id, version, source, is_of_datasets: false, cells }
    }

    /// The rows of `section` that become its records.
    pub(super) fn rows<'a>(&self, section: &'a Section) -> &'a Table {
        if self.is_of_datasets { &section.datasets } else { &section.files }
    }

    /// The counters of the record for `row`, in a job that began at `start`. A file's row
    /// includes the metadata time `in_datasets`, which readers would add to it a second time.
    pub(super) fn counters(
        &self,
        row: &Counters,
        start: Nanos,
        in_datasets: Nanos,
    ) -> Vec<[u8; 8]> {
        let sum = |names: &[&str]| names.iter().map(|it| row.get(it)).fold(0, u64::saturating_add);
        let (integer, float) =
            (|it| signed(it).to_le_bytes(), |it: Nanos| it.seconds().to_le_bytes());
        let instant =
            |edge: &str, kind: &str| float(row.time(&format!("{edge}_{kind}_ns")) - start);
        let unobserved = i64::from(UNOBSERVED).to_le_bytes();
        let mut words = Vec::new();
        for cell in self.cells.iter().copied().flatten() {
            match *cell {
                Count(names) => words.push(integer(sum(names))),
                Sized(names) if row.get("unsized_calls") > 0 => {
                    words.extend(repeat_n(unobserved, names.len()));
                }
                Sized(names) => words.extend(names.iter().map(|it| integer(row.get(it)))),
                Highest(extent) => words.push(integer(row.get(extent).saturating_sub(1))),
                Unobserved(count) => words.extend(repeat_n(unobserved, count)),
                Begin(kinds) => words.extend(kinds.iter().map(|it| instant("first", it))),
                End(kinds) => words.extend(kinds.iter().map(|it| instant("last", it))),
                Seconds(name) => words.push(float(row.time(name))),
                MetaTime => words.push(float(meta_time(row) - in_datasets)),
                UnobservedTime(count) => {
                    words.extend(repeat_n(f64::from(UNOBSERVED).to_le_bytes(), count));
                }
            }
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_record_has_as_many_counters_as_its_version() {
        let counts =
            LAYOUTS.map(|it| it.counters(&Counters::default(), Nanos::ZERO, Nanos::ZERO).len());
        assert_eq!(counts, [69 + 17, 51 + 17, 3 + 5, 94 + 17, 9 + 8]);
    }

    #[test]
    fn bytes_that_lack_a_call_are_not_observed() {
        let written = |unsized_calls| {
            let row =
                [("bytes_written", 7), ("unsized_calls", unsized_calls)].into_iter().collect();
            i64::from_le_bytes(LAYOUTS[1].counters(&row, Nanos::ZERO, Nanos::ZERO)[15])
        };
        assert_eq!([0, 1].map(written), [7, -1]);
    }
}
