//! A thread's times, with the details that a record keeps only for its rank as a whole.

use super::team::{self, Neighbourhood};
use crate::record::{
    self, FunctionTime, Rank, Role, combined_error,
    modules::{Section, catalogue::GPU},
};
use ballast_common::{thread::Parallel, units::Nanos};
use std::collections::BTreeMap;

/// One thread, or several that have ended.
#[derive(Clone, Debug, Default)]
pub(super) struct Timed {
    pub(super) thread: record::Thread,
    /// Its MPI time by function.
    pub(super) functions: BTreeMap<String, FunctionTime>,
    pub(super) parallel: Parallel,
    /// The sampling error of its time in OpenMP and GPU runtimes.
    pub(super) runtime_error: Nanos,
    /// That of its time outside parallel regions.
    pub(super) serial_error: Nanos,
    /// Whether it ended before the window did.
    pub(super) left_early: bool,
}

impl Timed {
    /// Makes this stand for `other` too.
    pub(super) fn absorb(&mut self, other: Self) {
        self.thread.absorb(&other.thread);
        self.parallel = self.parallel.plus(other.parallel, 1.0);
        self.runtime_error = combined_error([self.runtime_error, other.runtime_error]);
        for (name, time) in other.functions {
            self.functions.entry(name).or_default().add(time);
        }
    }
}

/// Gives `rank` its threads, and the modules that their samples make.
pub(super) fn install(mut threads: Vec<Timed>, around: &Neighbourhood, rank: &mut Rank) {
    team::form(&mut threads, around, rank);
    let counted = || threads.iter().filter(|it| it.thread.counts());
    let offloading = || counted().filter(|it| !it.thread.total().offload_ns.is_zero());
    let time: Nanos = offloading().map(|it| it.thread.total().offload_ns).sum();
    let error = combined_error(offloading().map(|it| it.runtime_error));
    let totals = [("time_ns", time.0), ("error_ns", error.0)].into_iter().collect();
    rank.modules.add(GPU.name, &Section { totals, ..Section::default() });

    let callers = threads.iter_mut().filter(|it| it.thread.role == Role::Caller);
    rank.modules.add_mpi_functions(callers.flat_map(|it| std::mem::take(&mut it.functions)));
    rank.threads = threads.into_iter().map(|it| it.thread).collect();
}
