//! The modules that this Ballast knows, and their counters. `docs/modules.md` says what each means.

use super::Section;
use foldhash::HashSet;
use std::sync::LazyLock;

/// How one counter of two ranks, or of two parts of a rank's life, becomes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// They add up.
    Sum,
    /// They add up, but the sum is absent if either is.
    Whole,
    /// The smaller of those that are present.
    Least,
    /// The greater.
    Most,
    /// They are independent errors.
    Error,
}

/// Counters that share a rule.
type Group = (Rule, &'static [&'static str]);

/// One module.
pub struct Module {
    /// Its key in a record.
    pub name: &'static str,
    /// What people call it.
    pub title: &'static str,
    /// It changes when a counter's meaning does.
    pub version: u32,
    counters: &'static [Group],
    /// Whether a section shows that the rank used it.
    pub(super) is_used: fn(&Section) -> bool,
}

/// The name of a user's module is this, and then the name in its file.
pub const LIBRARY_PREFIX: &str = "library:";

/// The counters of reads and of writes by size. The limits are in `common/src/layer/tally.rs`.
pub const SIZES: [[&str; 10]; 2] = {
    macro_rules! both {
        ($($limit:literal)*) => { [[$(concat!("reads_", $limit)),*], [$(concat!("writes_", $limit)),*]] };
    }
    both!("to_100" "to_1k" "to_10k" "to_100k" "to_1m" "to_4m" "to_10m" "to_100m" "to_1g" "over_1g")
};

/// For each kind of operation on a file: its time, when the first began, and when the last ended.
pub const SPANS: [[&str; 6]; 3] = {
    macro_rules! all {
        ($($kind:literal)*) => {
            [[$(concat!($kind, "_ns")),*], [$(concat!("first_", $kind, "_ns")),*], [$(concat!("last_", $kind, "_ns")),*]]
        };
    }
    all!("read" "write" "open" "close" "wait" "meta")
};

const CALLS: Group = (Rule::Sum, &["calls", "time_ns", "own_ns", "untimed_calls", "shed_ns"]);
const FILES: [Group; 9] = [
    CALLS,
    (
        Rule::Sum,
        &[
            "opens",
            "creates",
            "closes",
            "syncs",
            "data_syncs",
            "seeks",
            "stats",
            "views",
            "redefs",
            "enddefs",
            "independent_waits",
            "collective_waits",
            "other_calls",
            "define_ns",
        ],
    ),
    (
        Rule::Sum,
        &[
            "reads",
            "independent_reads",
            "collective_reads",
            "split_reads",
            "nonblocking_reads",
            "writes",
            "independent_writes",
            "collective_writes",
            "split_writes",
            "nonblocking_writes",
            "bytes_read",
            "bytes_written",
            "unsized_calls",
            "sequential_reads",
            "consecutive_reads",
            "sequential_writes",
            "consecutive_writes",
        ],
    ),
    (Rule::Sum, &SIZES[0]),
    (Rule::Sum, &SIZES[1]),
    (Rule::Sum, &SPANS[0]),
    (Rule::Least, &SPANS[1]),
    (Rule::Most, &SPANS[2]),
    (Rule::Most, &["read_extent", "write_extent"]),
];

const fn probed(name: &'static str, title: &'static str, counters: &'static [Group]) -> Module {
    Module { name, title, version: 1, counters, is_used: |it| it.totals.get("calls") > 0 }
}

/// Time by MPI function.
pub const MPI: Module = Module {
    name: "mpi",
    title: "MPI",
    version: 1,
    counters: &[(Rule::Sum, &["time_ns"]), (Rule::Whole, &["calls"])],
    is_used: |it| !it.functions.is_empty(),
};
/// Why the threads of an OpenMP team did no work.
pub const OPEN_MP: Module = Module {
    name: "openmp",
    title: "OpenMP",
    version: 1,
    counters: &[
        (Rule::Sum, &["threads", "serial_ns", "imbalance_ns", "scheduling_ns", "mpi_wait_ns"]),
        (Rule::Error, &["error_ns"]),
    ],
    is_used: |it| it.totals.get("threads") > 0,
};
/// Time in GPU runtimes.
pub const GPU: Module = Module {
    name: "gpu",
    title: "GPU runtimes",
    version: 1,
    counters: &[(Rule::Sum, &["time_ns"]), (Rule::Error, &["error_ns"])],
    is_used: |it| it.totals.get("time_ns") > 0,
};
/// System calls on regular files.
pub const POSIX: Module = probed("posix", "POSIX", &FILES);
/// `MPI_File_*`.
pub const MPI_IO: Module = probed("mpiio", "MPI-IO", &FILES);
/// `ncmpi_*`.
pub const PNETCDF: Module = probed("pnetcdf", "PnetCDF", &FILES);
/// HDF5's files, groups, datasets and attributes.
pub const HDF5: Module = probed("hdf5", "HDF5", &FILES);
/// Any module from a user's file.
const LIBRARY: Module = probed(LIBRARY_PREFIX, "", &[CALLS]);

/// The I/O layers, from the application down.
pub const IO_LAYERS: [&Module; 4] = [&HDF5, &PNETCDF, &MPI_IO, &POSIX];
const SAMPLED: [&Module; 3] = [&MPI, &OPEN_MP, &GPU];

impl Module {
    /// The module that a record calls `name`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let built_in = SAMPLED.into_iter().chain(IO_LAYERS).find(|it| it.name == name);
        built_in.or(name.starts_with(LIBRARY_PREFIX).then_some(&LIBRARY))
    }

    fn groups(&self) -> impl Iterator<Item = &'static Group> {
        self.counters.iter()
    }

    /// Its counters that have this rule.
    pub(super) fn ruled_by(&self, rule: Rule) -> impl Iterator<Item = &'static str> {
        self.groups().filter(move |it| it.0 == rule).flat_map(|it| it.1).copied()
    }

    /// The rule for one of its counters.
    pub(super) fn rule(&self, counter: &str) -> Rule {
        let mut special = self.groups().filter(|(rule, _)| *rule != Rule::Sum);
        special.find(|(_, names)| names.contains(&counter)).map_or(Rule::Sum, |(rule, _)| *rule)
    }
}

/// The catalogue's own copy of a counter's name, if any module has that counter.
pub(super) fn counter(name: &str) -> Option<&'static str> {
    static NAMES: LazyLock<HashSet<&str>> = LazyLock::new(|| {
        let groups = SAMPLED.into_iter().chain(IO_LAYERS).flat_map(Module::groups);
        groups.flat_map(|it| it.1).copied().collect()
    });
    NAMES.get(name).copied()
}

/// What people call the module `name`. For a user's module, that is the user's text.
pub fn title(name: &str) -> &str {
    name.strip_prefix(LIBRARY_PREFIX).or(Module::named(name).map(|it| it.title)).unwrap_or(name)
}

/// Whether the module `name` times calls with probes, and so is a layer that others nest in.
pub fn is_layer(name: &str) -> bool {
    SAMPLED.iter().all(|it| it.name != name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_counter() {
        let manual = include_str!("../../../../docs/modules.md");
        let groups = SAMPLED.into_iter().chain(IO_LAYERS).flat_map(Module::groups);
        let is_listed =
            |name: &&&str| !SIZES[1].contains(name) && !SPANS[1..].concat().contains(name);
        for name in groups.flat_map(|(_, names)| *names).filter(is_listed) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
