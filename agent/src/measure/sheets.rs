//! The exact times that the DLB library takes inside a rank. They replace what samples said of the
//! same threads, or make a whole record where there are no kernel programs.

use super::{
    team::Neighbourhood,
    timed::{self, Timed},
};
use crate::record::{
    Edge, FunctionTime, Probes, Rank, Record, Region, Role, Thread, Window, World,
};
use ballast_common::{
    activity::Split,
    sheet::{Copy, ThreadTimes},
    units::Nanos,
};
use itertools::Itertools;
use std::{collections::HashMap, ffi::OsStr, fs, path::Path};

/// Ranks of one world return from Init within this time of one another, on clocks that differ.
const SKEW: Nanos = Nanos::millis(5000);

/// Gives `thread` the MPI time of `exact`, and keeps its time in each state.
fn overwrite(Timed { thread, functions, .. }: &mut Timed, exact: &ThreadTimes) {
    let whole: Nanos = exact.functions.iter().map(|it| it.1).sum();
    let mut mpi = whole.min(thread.total().total());
    let scale = if mpi < whole { mpi.share_of(whole) } else { 1.0 };
    let time = |(name, time, calls): &(String, Nanos, u64)| {
        (name.clone(), FunctionTime { time_ns: time.scaled(scale), calls: Some(*calls) })
    };
    *functions = exact.functions.iter().map(time).collect();
    // The kernel saw each pause begin, so its word on those stands as far as it can.
    let mut states = [&mut thread.sleeping, &mut thread.runnable, &mut thread.on_cpu];
    let mut shares = [states[0].mpi_ns, states[1].mpi_ns, states[2].total()].map(|most| {
        let share = most.min(mpi);
        mpi = mpi - share;
        share
    });
    for (state, share) in states.iter_mut().zip(&mut shares) {
        let more = mpi.min(state.total() - *share);
        (*share, mpi) = (*share + more, mpi - more);
        **state = state.corrected(*share, Nanos::ZERO);
    }
    (thread.role, thread.mpi_error_ns) = (Role::Caller, Nanos::ZERO);
}

/// Adds a sheet's regions to its rank, and its times to the `threads`.
pub(super) fn apply(sheet: &Copy, rank: &mut Rank, threads: &mut [Timed]) {
    let regions = sheet.regions.iter().skip(1).filter(|(_, times)| times.elapsed_ns != Nanos::ZERO);
    rank.regions =
        regions.map(|(name, times)| Region { name: name.clone(), times: *times }).collect();
    take_times(sheet, rank, threads);
    // A rank of a pool does nothing while it is parked, which would pass for useful sleep.
    let (mut parked, first) = (rank.parked(), Some(rank.pid));
    for Timed { thread, .. } in threads.iter_mut().filter(|it| it.thread.tid == first) {
        for state in [&mut thread.sleeping, &mut thread.runnable, &mut thread.on_cpu] {
            for time in [&mut state.useful_ns, &mut state.unknown_ns] {
                (*time, parked) = (*time - parked, parked - *time);
            }
        }
    }
}

/// That is done if they cover the same part of the rank's life.
fn take_times(sheet: &Copy, rank: &mut Rank, threads: &mut [Timed]) {
    if sheet.seat.is_none() || rank.window.start == Edge::Missed {
        return;
    }
    // In a container, only the first thread's id can be told from outside.
    let own = |exact: &&ThreadTimes| {
        if exact.tid == sheet.pid {
            Some(rank.pid)
        } else {
            (sheet.pid == rank.pid).then_some(exact.tid)
        }
    };
    let exact = sheet.threads.iter().filter_map(|it| Some((own(&it)?, it))).collect_vec();
    let (mut calls, mut is_whole) = (0_u64, sheet.lost_threads == 0);
    for timed in threads {
        match exact.iter().find(|(tid, it)| {
            Some(*tid) == timed.thread.tid && (!it.functions.is_empty() || *tid == rank.pid)
        }) {
            Some((_, exact)) => {
                overwrite(timed, exact);
                calls = exact.functions.iter().fold(calls, |sum, it| sum.saturating_add(it.2));
            }
            None => is_whole &= timed.thread.role != Role::Caller,
        }
    }
    let earlier = rank.probes.map(|it| it.cost_ns).unwrap_or_default();
    let cost_ns = (earlier + Nanos(sheet.cost.0.saturating_mul(calls))).min(rank.window.elapsed_ns);
    if is_whole {
        rank.probes = Some(Probes { cost_ns, by_library: true });
    }
}

/// The rank that a sheet alone tells of, with its launch and its world's size.
fn rank(sheet: &Copy) -> Option<((String, u32), Rank)> {
    let ((number, size), [host, program, launch]) = (sheet.seat?, sheet.names.clone());
    let thread = |it: &ThreadTimes| {
        let on_cpu = Split { useful_ns: it.life.min(sheet.elapsed), ..Split::default() };
        let thread = Thread { tid: Some(it.tid), count: 1, on_cpu, ..Thread::default() };
        Timed { thread, ..Timed::default() }
    };
    let end = if sheet.is_finalized { Edge::Exact } else { Edge::Missed };
    let lost = format!("{} threads that call MPI were not timed", sheet.lost_threads);
    let threads = sheet.threads.iter().filter(|it| it.tid == sheet.pid || !it.functions.is_empty());
    let mut rank = Rank {
        rank: number,
        host,
        pid: sheet.pid,
        program,
        window: Window {
            start_unix_ns: sheet.start_unix,
            elapsed_ns: sheet.elapsed,
            end,
            ..Window::default()
        },
        is_wall_only: true,
        problems: (sheet.lost_threads > 0).then_some(lost).into_iter().collect(),
        ..Rank::default()
    };
    let mut timed = threads.clone().map(thread).collect_vec();
    apply(sheet, &mut rank, &mut timed);
    // Threads that shared a lane have no id to be found by.
    timed.iter_mut().zip(threads).for_each(|(thread, exact)| overwrite(thread, exact));
    timed::install(timed, &Neighbourhood::default(), &mut rank);
    Some(((launch, size), rank))
}

/// Gives each of `ranks`, which come in order of their start, to the first world of its launch that
/// started about then and lacks that rank.
fn into_worlds(ranks: impl Iterator<Item = ((String, u32), Rank)>) -> Vec<World> {
    let mut worlds = Vec::<World>::new();
    // Each launch's worlds, and for each rank how many of those are past taking it.
    let mut launches = HashMap::<_, (Vec<usize>, HashMap<_, usize>)>::new();
    for (launch, rank) in ranks {
        let (own, passed) = launches.entry(launch.clone()).or_default();
        let is_over = |&it: &usize| {
            worlds[it].ranks[0].window.start_unix_ns + SKEW <= rank.window.start_unix_ns
        };
        let passed = passed.entry(rank.rank).or_default();
        let next = own.partition_point(is_over).max(*passed);
        if next == own.len() {
            let id = crate::discover::launcher::digest((&launch, worlds.len()));
            own.push(worlds.len());
            worlds.push(World {
                id,
                launcher: "unknown".into(),
                size: Some(launch.1),
                ranks: vec![],
            });
        }
        *passed = next + 1;
        worlds[own[next]].ranks.push(rank);
    }
    for world in &mut worlds {
        world.ranks.sort_by_key(|it| it.rank);
    }
    worlds
}

/// The record of the sheets in `directories`, each as of its `end`.
pub fn assemble<'a>(
    directories: impl Iterator<Item = &'a Path>,
    end: impl Fn(&OsStr) -> Nanos,
) -> Record {
    let files = directories.flat_map(fs::read_dir).flatten().flatten();
    let sheets = files.map(|it| {
        fs::File::open(it.path()).and_then(|file| Copy::read(&file, end(&it.file_name())))
    });
    let (sheets, errors): (Vec<_>, Vec<_>) = sheets.partition_result();
    let ranks = sheets.iter().filter_map(rank).sorted_by_key(|it| it.1.window.start_unix_ns);
    let worlds = into_worlds(ranks);
    let problems = errors
        .iter()
        .map(|error| format!("A process was not measured: {error}"))
        .unique()
        .collect();
    Record { problems, worlds, ..Record::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ballast_common::units::RankId;

    #[test]
    fn launches_at_once_and_one_after_another_make_worlds_of_their_own() {
        let seat = |(launch, rank, seconds): (&str, u32, u64)| {
            let window =
                Window { start_unix_ns: Nanos::millis(1000 * seconds), ..Window::default() };
            ((launch.to_owned(), 2), Rank { rank: RankId(rank), window, ..Rank::default() })
        };
        let seats = [("a", 1, 0), ("a", 1, 1), ("b", 0, 1), ("a", 0, 2), ("a", 0, 9), ("a", 1, 9)];
        let worlds = into_worlds(seats.map(seat).into_iter());
        let ranks = worlds.iter().map(|it| it.ranks.iter().map(|it| it.rank).join(" "));
        assert_eq!(ranks.collect_vec(), ["0 1", "1", "0", "0 1"]);
    }

    #[test]
    fn exact_time_replaces_sampled_time_and_never_exceeds_the_threads_own() {
        let state = |useful, mpi, unknown| Split {
            useful_ns: Nanos(useful),
            mpi_ns: Nanos(mpi),
            unknown_ns: Nanos(unknown),
            ..Split::default()
        };
        let sampled = Thread {
            on_cpu: state(30, 20, 10),
            runnable: state(6, 4, 0),
            sleeping: state(20, 10, 0),
            ..Thread::default()
        };
        for (exact, expected) in
            [(5, [0, 0, 5]), (50, [36, 4, 10]), (90, [60, 4, 26]), (u64::MAX, [60, 10, 30])]
        {
            let mut timed = Timed { thread: sampled.clone(), ..Timed::default() };
            overwrite(
                &mut timed,
                &ThreadTimes {
                    functions: vec![("MPI_Recv".into(), Nanos(exact), 1)],
                    ..ThreadTimes::default()
                },
            );
            let Timed { thread, functions, .. } = timed;
            assert_eq!(
                [thread.on_cpu, thread.runnable, thread.sleeping].map(|it| it.mpi_ns.0),
                expected
            );
            assert_eq!(
                (thread.total().total(), thread.total().unknown_ns),
                (Nanos(100), Nanos::ZERO)
            );
            assert_eq!(functions["MPI_Recv"].time_ns, thread.total().mpi_ns);
        }
    }
}
