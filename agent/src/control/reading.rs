//! What control needs to know of a running rank's times.

use crate::record::{self, Role};
use ballast_common::units::{Nanos, Pid};
use procfs::process::Process;
use std::collections::BTreeMap;

/// One rank's sums so far, or their growth over a period.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The time that they cover.
    pub elapsed: Nanos,
    /// Whether `MPI_Init` is behind it. Until then, MPI moves the rank about.
    pub is_ready: bool,
    /// The time that its first caller has spent in MPI.
    pub waited: Nanos,
    /// The part of that in which the thread left its CPU to others.
    pub gave_way: Nanos,
    /// Each thread's role, and its time on a CPU outside MPI.
    pub threads: BTreeMap<Pid, (Role, Nanos)>,
}

impl Reading {
    /// From the kernel programs' counters.
    pub fn measured<'a>(
        threads: impl Iterator<Item = &'a record::Thread> + Clone,
        elapsed: Nanos,
        is_ready: bool,
    ) -> Self {
        let caller = threads.clone().filter(|it| it.role == Role::Caller).min_by_key(|it| it.tid);
        let worked = |it: &record::Thread| it.on_cpu.total() - it.on_cpu.mpi_ns;
        Self {
            elapsed,
            is_ready,
            waited: caller.map(|it| it.total().mpi_ns).unwrap_or_default(),
            gave_way: caller.map(|it| it.runnable.mpi_ns + it.sleeping.mpi_ns).unwrap_or_default(),
            threads: threads.filter_map(|it| Some((it.tid?, (it.role, worked(it))))).collect(),
        }
    }

    /// From /proc, which cannot tell MPI from work. Init is taken to be over once a second thread works.
    pub fn guessed(process: &Process, now: Nanos) -> Self {
        let tasks = process.tasks().into_iter().flatten().flatten();
        let times = tasks.filter_map(|task| {
            let role = if task.tid == task.pid { Role::Caller } else { Role::Unknown };
            Some((
                Pid(task.tid.cast_unsigned()),
                (role, Nanos(task.schedstat().ok()?.sum_exec_runtime)),
            ))
        });
        let reading = Self { elapsed: now, threads: times.collect(), ..Self::default() };
        Self { is_ready: reading.has_team(), ..reading }
    }

    /// Whether a second thread has done some work.
    pub fn has_team(&self) -> bool {
        self.threads
            .values()
            .filter(|(role, ran)| *role != Role::Progress && *ran > Nanos::millis(3))
            .count()
            > 1
    }

    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let grown = self.threads.iter().map(|(tid, (role, worked))| {
            (*tid, (*role, *worked - earlier.threads.get(tid).map(|it| it.1).unwrap_or_default()))
        });
        Self {
            elapsed: self.elapsed - earlier.elapsed,
            is_ready: self.is_ready,
            waited: self.waited - earlier.waited,
            gave_way: self.gave_way - earlier.gave_way,
            threads: grown.collect(),
        }
    }

    /// The share of a CPU that each thread which did any work to speak of has used.
    pub fn loads(&self) -> impl Iterator<Item = (Pid, f64)> {
        let loads =
            self.threads.iter().map(|(tid, (_, worked))| (*tid, worked.share_of(self.elapsed)));
        loads.filter(|(_, load)| *load > 0.002)
    }
}
