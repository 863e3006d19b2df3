//! The times that the DLB library takes inside one process, in memory that others can read: the
//! agent, `ballast run`, and TALP's calls from outside.
//!
//! Each word has one writer, and is true on its own at every moment, so readers need no lock and a
//! process may be killed anywhere. They copy the words and bound them, since any may be rubbish.

use crate::{
    calls::{self, MAX_CALLS},
    segment::Text,
    talp::Times,
    units::{Nanos, Pid, RankId},
};
use std::{
    fs::File,
    io,
    mem::offset_of,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use zerocopy::{FromBytes, IntoBytes};

/// A reader takes no sheet of another version.
pub const VERSION: u64 = 1;
/// The name of the memory file.
pub const NAME: &str = "ballast-sheet";
/// Names the directory in which `ballast run` wants sheets. On its own node, that has a namesake in
/// /dev/shm for the live sheets. Elsewhere each process leaves a copy as it ends.
pub const VARIABLE: &str = "BALLAST_SHEETS";
/// How `ballast run` spells the library's path, after its directory. The library then knows that the
/// program did not ask for it.
pub const ONLY_TO_TIME: &str = "/./libdlb_mpi.so";
/// So many threads have a lane each.
pub const LANES: usize = 256;
/// So many regions can be read from outside.
pub const REGIONS: usize = 256;
/// `DLB_MONITOR_NAME_MAX`.
pub const NAME_BYTES: usize = 128;
/// The region that spans the whole run. It comes first.
pub const GLOBAL: &str = "Global";

/// How much of a growing total has fallen into the spells in which this ran.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct Meter(AtomicU64);

impl Meter {
    /// Its amount, now that the total is `total`.
    #[inline]
    pub fn read(&self, total: u64) -> u64 {
        // While it runs, the word holds the amount less the total, and its lowest bit is set.
        let word = self.0.load(Relaxed);
        let amount = word.wrapping_add((total << 1) * (word & 1)).cast_signed() >> 1;
        amount.max(0).cast_unsigned()
    }

    /// Whether it runs.
    #[inline]
    pub fn runs(&self) -> bool {
        self.0.load(Relaxed) & 1 == 1
    }

    /// Has it run or stand from now on, and gives its amount.
    #[inline]
    pub fn set(&self, runs: bool, total: u64) -> u64 {
        let amount = self.read(total);
        self.0.store(if runs { amount.wrapping_sub(total) << 1 | 1 } else { amount << 1 }, Relaxed);
        amount
    }

    /// Stops it at zero.
    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}

/// Adds to a word that has one writer.
#[inline]
pub fn add(word: &AtomicU64, amount: u64) {
    word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// What is known of the process.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Head {
    /// [`VERSION`].
    pub version: AtomicU64,
    /// Its id, in its own namespace.
    pub pid: AtomicU64,
    /// Its rank.
    pub rank: AtomicU64,
    /// Its world's size, or zero while its MPI calls are not timed.
    pub size: AtomicU64,
    /// When `MPI_Init` returned, since 1970.
    pub start_unix: AtomicU64,
    /// From then to the call of `MPI_Finalize`.
    pub window: Meter,
    /// What timing one call costs, in nanoseconds.
    pub cost: AtomicU64,
    /// How many threads have wanted a lane.
    pub lanes: AtomicU64,
    /// How many regions are in use.
    pub regions: AtomicU64,
    /// Its node.
    pub host: Text<72>,
    /// Its program.
    pub program: Text<64>,
    /// What its launcher calls the launch, if anything.
    pub launch: Text<112>,
}

/// One region.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Region {
    /// Its name.
    pub name: Text<NAME_BYTES>,
    /// Its part of the time, of all threads' time, of their time in MPI, and of their calls.
    pub meters: [Meter; 4],
    /// How often it has been stopped.
    pub count: AtomicU64,
    padding: [u64; 3],
}

/// One thread that calls MPI or starts regions.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Lane {
    /// Its id.
    pub tid: AtomicU64,
    /// The time from its first such call to its end.
    pub life: Meter,
    /// Its time in MPI.
    pub mpi: Meter,
    /// The calls that it has finished.
    pub calls: AtomicU64,
    /// The number of the function that it was last in.
    pub function: AtomicU64,
    padding: [u64; 3],
    /// The time and the count of each function's finished calls.
    pub functions: [[AtomicU64; 2]; MAX_CALLS],
}

/// The whole sheet. Only the pages that are in use take memory.
#[repr(C, align(64))]
pub struct Sheet {
    /// The process.
    pub head: Head,
    /// Its regions.
    pub regions: [Region; REGIONS],
    /// Its threads.
    pub lanes: [Lane; LANES],
}

/// The totals that a region's meters take their parts of.
#[inline]
pub fn totals(lanes: &[Lane], now: Nanos) -> [u64; 4] {
    lanes.iter().fold([now.0, 0, 0, 0], |[now, life, mpi, calls], it| {
        let calls = calls.wrapping_add(it.calls.load(Relaxed));
        [now, life.wrapping_add(it.life.read(now)), mpi.wrapping_add(it.mpi.read(now)), calls]
    })
}

impl Region {
    /// Its times, now that the [`totals`] are these.
    #[inline]
    pub fn times(&self, totals: [u64; 4]) -> Times {
        let [elapsed, life, mpi, calls] =
            std::array::from_fn(|at| self.meters[at].read(totals[at]));
        let (useful_ns, mpi_ns) = (Nanos(life) - Nanos(mpi), Nanos(mpi.min(life)));
        Times {
            elapsed_ns: Nanos(elapsed),
            useful_ns,
            mpi_ns,
            calls,
            count: self.count.load(Relaxed),
        }
    }
}

/// One thread, as it was read.
#[derive(Clone, Debug, Default)]
pub struct ThreadTimes {
    /// Its id, in the process's namespace.
    pub tid: Pid,
    /// Its time so far.
    pub life: Nanos,
    /// Each function that it has been in, with the time and the number of calls.
    pub functions: Vec<(String, Nanos, u64)>,
}

/// A sheet, as it was read.
#[derive(Clone, Debug, Default)]
pub struct Copy {
    /// The process, in its own namespace.
    pub pid: Pid,
    /// Its rank and its world's size, if its MPI calls are timed.
    pub seat: Option<(RankId, u32)>,
    /// When `MPI_Init` returned.
    pub start_unix: Nanos,
    /// The time since, up to `MPI_Finalize`.
    pub elapsed: Nanos,
    /// Whether that has been called.
    pub is_finalized: bool,
    /// What timing one call costs.
    pub cost: Nanos,
    /// Its node, its program, and its launch.
    pub names: [String; 3],
    /// Its threads.
    pub threads: Vec<ThreadTimes>,
    /// How many more there were no lanes for.
    pub lost_threads: u64,
    /// Its regions, with [`GLOBAL`] first.
    pub regions: Vec<(String, Times)>,
}

fn read<T: FromBytes + IntoBytes>(
    file: &File,
    at: usize,
    count: u64,
    most: usize,
) -> io::Result<Vec<T>> {
    let count = usize::try_from(count).unwrap_or(most).min(most);
    let mut items = T::new_vec_zeroed(count).map_err(|_| io::ErrorKind::OutOfMemory)?;
    file.read_exact_at(items.as_mut_bytes(), at as u64).map(|()| items)
}

impl Copy {
    /// Reads the sheet in `file` as of `now`, on the process's monotonic clock.
    pub fn read(file: &File, now: Nanos) -> io::Result<Self> {
        let head = &read::<Head>(file, offset_of!(Sheet, head), 1, 1)?[0];
        let get = |word: &AtomicU64| word.load(Relaxed);
        let small = |word: &AtomicU64| u32::try_from(get(word)).unwrap_or_default();
        if get(&head.version) != VERSION {
            return Err(io::Error::other("its DLB library is of another version of Ballast"));
        }
        let regions =
            read::<Region>(file, offset_of!(Sheet, regions), get(&head.regions), REGIONS)?;
        let lanes = read::<Lane>(file, offset_of!(Sheet, lanes), get(&head.lanes), LANES)?;
        let thread = |lane: &Lane| {
            let finished: Nanos = lane.functions.iter().map(|[time, _]| Nanos(get(time))).sum();
            let unfinished =
                if lane.mpi.runs() { Nanos(lane.mpi.read(now.0)) - finished } else { Nanos::ZERO };
            let named = calls::all()
                .map(|(name, _)| ("MPI", name))
                .enumerate()
                .chain([(calls::NODE_BARRIER, ("DLB", "Barrier"))]);
            let functions = named.filter_map(|(number, (library, name))| {
                let [time, calls] = &lane.functions[number];
                let time = Nanos(get(time))
                    + if get(&lane.function) == number as u64 { unfinished } else { Nanos::ZERO };
                (time.0 | get(calls) != 0).then(|| (format!("{library}_{name}"), time, get(calls)))
            });
            ThreadTimes {
                tid: Pid(small(&lane.tid)),
                life: Nanos(lane.life.read(now.0)),
                functions: functions.collect(),
            }
        };
        let totals = totals(&lanes, now);
        Ok(Self {
            pid: Pid(small(&head.pid)),
            seat: (small(&head.rank) < small(&head.size))
                .then(|| (RankId(small(&head.rank)), small(&head.size))),
            start_unix: Nanos(get(&head.start_unix)),
            elapsed: Nanos(head.window.read(now.0)),
            is_finalized: !head.window.runs(),
            cost: Nanos(get(&head.cost)).min(Nanos::millis(1)),
            names: [head.host.text(), head.program.text(), head.launch.text()],
            threads: lanes.iter().map(thread).collect(),
            lost_threads: get(&head.lanes) - lanes.len() as u64,
            regions: regions.iter().map(|it| (it.name.text(), it.times(totals))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_meter_counts_only_while_it_runs() {
        let meter = Meter::default();
        let amounts = [(true, 100), (true, 130), (false, 150), (false, 170), (true, 200)];
        assert_eq!(amounts.map(|(runs, total)| meter.set(runs, total)), [0, 30, 50, 50, 50]);
        assert_eq!([260, 140].map(|total| meter.read(total)), [110, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]
        #[test]
        fn rubbish_is_read_within_the_limits_or_refused(seed: u64, length in 0..2 * size_of::<Sheet>(), now: u64) {
            let (file, mut bytes) = (tempfile::tempfile().unwrap(), vec![0; length]);
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            file.write_all_at(&bytes, 0).and(file.write_all_at(&VERSION.to_ne_bytes(), 0)).unwrap();
            match Copy::read(&file, Nanos(now)) {
                Ok(copy) => prop_assert!(copy.threads.len() <= LANES && copy.regions.len() <= REGIONS),
                Err(_) => prop_assert!(length < size_of::<Sheet>()),
            }
        }
    }
}
