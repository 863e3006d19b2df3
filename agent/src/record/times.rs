//! The time of some threads, added up, and the shares of it that are efficiencies.
//!
//! As in TALP, these are wall-clock times of the threads that call MPI and of their OpenMP teams.
//! A share is of the classified time, and its error is wide enough for the unknown time to be of either kind.

use super::{
    Estimate, Rank, Thread, combined_error,
    hybrid::{self, Idle},
    lent::Shared,
};
use ballast_common::{activity::Split, units::Nanos};
use serde::Serialize;
use std::ops::Add;

/// The time of some threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Times {
    /// What it went to.
    #[serde(flatten)]
    pub split: Split,
    /// The error of the MPI time.
    pub error_ns: Nanos,
    /// That of the time in OpenMP and GPU runtimes.
    #[serde(skip_serializing_if = "Nanos::is_zero")]
    pub runtime_error_ns: Nanos,
    /// Present if there are OpenMP teams.
    #[serde(flatten)]
    pub idle: Option<Idle>,
    /// Absent where only the DLB library has measured, and under lending.
    #[serde(flatten)]
    pub off_cpu: Option<OffCpu>,
    /// Present under lending. The times are then those of the CPUs that are owned, and all that is not
    /// useful counts as MPI time.
    #[serde(flatten)]
    pub shared: Option<Shared>,
}

/// The parts of some threads' time that were not spent on a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct OffCpu {
    /// Of all the time, that spent waiting for a CPU.
    pub preempted_ns: Nanos,
    /// Of the useful time, the part spent asleep.
    pub asleep_ns: Nanos,
}

impl Add for OffCpu {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            preempted_ns: self.preempted_ns + other.preempted_ns,
            asleep_ns: self.asleep_ns + other.asleep_ns,
        }
    }
}

impl Times {
    /// Whether the sums are true. They stop at 2^64 ns, which is 584 years.
    pub fn fit(&self) -> bool {
        self.split.total() < Nanos(u64::MAX)
    }

    /// Those of the threads of `rank` that count.
    pub fn of_threads(rank: &Rank) -> Self {
        hybrid::refine(rank.threads.iter().filter(|it| it.counts()).map(Self::from).sum(), rank)
    }

    fn share(&self, part: Nanos, error: Nanos) -> Option<Estimate> {
        let whole = Some(self.split.classified()).filter(|it| *it != Nanos::ZERO)?;
        let value = part.share_of(whole);
        let error = error + self.split.unknown_ns.scaled(value.max(1.0 - value));
        Some(Estimate { value, error: error.share_of(self.split.total()).min(1.0) })
    }

    /// The share outside MPI, if any time was classified.
    pub fn efficiency(&self) -> Option<Estimate> {
        self.share(self.split.classified() - self.split.mpi_ns, self.error_ns)
    }

    /// The useful share, which OpenMP and GPU runtimes make smaller than that.
    pub fn useful_share(&self) -> Option<Estimate> {
        self.share(self.split.useful_ns, combined_error([self.error_ns, self.runtime_error_ns]))
    }
}

impl From<&Thread> for Times {
    fn from(thread: &Thread) -> Self {
        Self {
            split: thread.total(),
            error_ns: thread.mpi_error_ns,
            off_cpu: Some(OffCpu {
                preempted_ns: thread.runnable.total(),
                asleep_ns: thread.sleeping.useful_ns,
            }),
            ..Self::default()
        }
    }
}

impl std::iter::Sum for Times {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::default(), |a, b| Self {
            split: a.split + b.split,
            error_ns: combined_error([a.error_ns, b.error_ns]),
            runtime_error_ns: combined_error([a.runtime_error_ns, b.runtime_error_ns]),
            idle: a.idle.into_iter().chain(b.idle).reduce(Add::add),
            off_cpu: a.off_cpu.into_iter().chain(b.off_cpu).reduce(Add::add),
            shared: a.shared.into_iter().chain(b.shared).reduce(Add::add),
        })
    }
}
