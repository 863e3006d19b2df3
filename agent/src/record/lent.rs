//! A rank's part in lending, and its times then, which are those of the CPUs that it owns.
//!
//! Its threads share CPUs by design then, so how long one of them is in MPI says nothing of waste.

use super::{Rank, Role, combined_error, times::Times};
use ballast_common::{activity::Split, units::Nanos};
use serde::{Deserialize, Serialize};

/// A rank's part in lending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lending {
    /// How many CPUs it owned when it last lent.
    pub cpus: f64,
    /// The time that the job's other ranks ran on them.
    pub lent_ns: Nanos,
    /// The time that other jobs did.
    pub lent_to_jobs_ns: Nanos,
    /// For how long lending was on.
    pub lasted_ns: Nanos,
    /// For how much of that the stock scheduler did it.
    pub stock_ns: Nanos,
    /// The part of `sched_ext`.
    pub sched_ext: KernelLending,
}

/// What the `sched_ext` scheduler did on a rank's CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelLending {
    /// For how long it lent them.
    pub lasted_ns: Nanos,
    /// How often a guest got one.
    pub loans: u64,
    /// How often a guest had to leave, since the rank had work again.
    pub reclaims: u64,
    /// How many turns the rank was given to poll.
    pub polls: u64,
}

impl std::ops::Add for KernelLending {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            lasted_ns: self.lasted_ns + other.lasted_ns,
            loans: self.loans.saturating_add(other.loans),
            reclaims: self.reclaims.saturating_add(other.reclaims),
            polls: self.polls.saturating_add(other.polls),
        }
    }
}

impl Lending {
    /// With the times of an `earlier` spell added.
    #[must_use]
    pub fn after(self, earlier: &Self) -> Self {
        let lent_to_jobs_ns = self.lent_to_jobs_ns + earlier.lent_to_jobs_ns;
        Self {
            lent_ns: self.lent_ns + earlier.lent_ns,
            lent_to_jobs_ns,
            lasted_ns: self.lasted_ns + earlier.lasted_ns,
            stock_ns: self.stock_ns + earlier.stock_ns,
            sched_ext: self.sched_ext + earlier.sched_ext,
            ..self
        }
    }
}

/// The CPU time that has changed hands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Shared {
    /// What others ran on these ranks' CPUs.
    pub lent_ns: Nanos,
    /// Of that, the part of other jobs.
    pub lent_to_jobs_ns: Nanos,
    /// What these ranks ran on others' CPUs.
    pub borrowed_ns: Nanos,
}

impl std::ops::Add for Shared {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            lent_ns: self.lent_ns + other.lent_ns,
            lent_to_jobs_ns: self.lent_to_jobs_ns + other.lent_to_jobs_ns,
            borrowed_ns: self.borrowed_ns + other.borrowed_ns,
        }
    }
}

/// Of the time that `ranks` lent to measured processes, the share that they borrowed themselves.
/// The two are read at different moments, and this also makes them agree.
pub(super) fn share_inside(ranks: &[Rank]) -> f64 {
    let lent = ranks.iter().filter_map(|rank| Some(rank.lending()?.lent_ns)).sum();
    ranks.iter().map(Rank::borrowed_ns).sum::<Nanos>().share_of(lent)
}

/// The times of a rank that has lent. `inside` is its world's [`share_inside`].
pub(super) fn times(rank: &Rank, inside: f64) -> Option<Times> {
    let lending = rank.lending()?;
    let threads = || rank.threads.iter().filter(|thread| thread.role != Role::Progress);
    let (ran, owned): (Split, _) =
        (threads().map(|it| it.on_cpu).sum(), rank.window.elapsed_ns.scaled(lending.cpus));
    let (hosted, borrowed_ns) = (lending.lent_ns.scaled(inside), rank.borrowed_ns());
    // From Prometheus, a node's times come worked out.
    let useful_ns =
        if rank.group.is_some() { ran.useful_ns } else { ran.useful_ns + hosted - borrowed_ns }
            .min(owned);
    let unknown_ns = ran.unknown_ns.min(owned - useful_ns);
    let lent_ns = lending.lent_ns.max(hosted) + lending.lent_to_jobs_ns;
    Some(Times {
        split: Split {
            useful_ns,
            mpi_ns: owned - useful_ns - unknown_ns,
            unknown_ns,
            ..Split::default()
        },
        // A thread that is never seen in MPI is no caller, so only callers are in doubt.
        error_ns: combined_error(
            threads().filter(|it| it.role == Role::Caller).map(|it| it.mpi_error_ns),
        ),
        shared: Some(Shared { lent_ns, lent_to_jobs_ns: lent_ns - hosted, borrowed_ns }),
        ..Times::default()
    })
}
