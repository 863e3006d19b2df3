//! The efficiencies of OpenMP and of offloading, by the formulas of TALP's model hybrid-v2.

use super::{
    Estimate, Rank,
    modules::catalogue::{GPU, OPEN_MP},
    times::Times,
};
use ballast_common::{pop::balance, units::Nanos};
use serde::Serialize;

/// Why OpenMP's threads did no work, outside MPI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Idle {
    /// The first thread was outside parallel regions.
    pub serial_ns: Nanos,
    /// They waited for one another within a region.
    pub imbalance_ns: Nanos,
    /// They ran the runtime's own code.
    pub scheduling_ns: Nanos,
}

impl std::ops::Add for Idle {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            serial_ns: self.serial_ns + other.serial_ns,
            imbalance_ns: self.imbalance_ns + other.imbalance_ns,
            scheduling_ns: self.scheduling_ns + other.scheduling_ns,
        }
    }
}

/// `times`, which are those of the threads of `rank` that count, with what its modules found.
pub(super) fn refine(mut times: Times, rank: &Rank) -> Times {
    let totals = |name| rank.modules.get(name).map(|it| &it.totals);
    if let Some(team) = totals(OPEN_MP.name) {
        let [serial_ns, imbalance_ns, scheduling_ns] =
            ["serial_ns", "imbalance_ns", "scheduling_ns"].map(|name| team.time(name));
        times.idle = Some(Idle { serial_ns, imbalance_ns, scheduling_ns });
        times.split.open_mp_ns = serial_ns + imbalance_ns + scheduling_ns;
        times.split.mpi_ns += team.time("mpi_wait_ns");
        // The workers' wait is worked out from the first thread's MPI time, and shares its error.
        times.error_ns = times.error_ns.scaled(team.get("threads") as f64);
    }
    let errors = [OPEN_MP.name, GPU.name].into_iter().filter_map(totals);
    times.runtime_error_ns = super::combined_error(errors.map(|it| it.time("error_ns")));
    times
}

/// The part of the tree that OpenMP has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OpenMp {
    /// The share of all time that OpenMP does not lose: the product of the other three.
    pub parallel_efficiency: Estimate,
    /// What is left by code outside parallel regions.
    pub serialisation_efficiency: Estimate,
    /// What is left by waits within them.
    pub load_balance: Estimate,
    /// What is left by the runtime's own work.
    pub scheduling_efficiency: Estimate,
}

/// The efficiencies of a job that has OpenMP teams, or calls a GPU runtime.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Hybrid {
    /// The share of all time outside MPI: communication efficiency times load balance.
    pub mpi_parallel_efficiency: Estimate,
    /// Present if there are teams.
    pub open_mp: Option<OpenMp>,
    /// The share of the time outside MPI that is outside GPU runtimes too, if any was inside.
    pub offload_efficiency: Option<Estimate>,
}

impl Hybrid {
    pub(super) fn of(times: &Times, mpi_parallel_efficiency: Estimate) -> Option<Self> {
        let split = times.split;
        let ratio = |part: Nanos, whole: Nanos| {
            let value = balance(part.seconds(), whole.seconds());
            let error = times.runtime_error_ns + split.unknown_ns.scaled(value.max(1.0 - value));
            Estimate { value, error: error.share_of(whole).min(1.0) }
        };
        let open_mp = times.idle.map(|idle| {
            let busy = split.useful_ns + split.mpi_ns + split.offload_ns;
            let with_serial = busy + idle.serial_ns;
            let with_waits = with_serial + idle.imbalance_ns;
            OpenMp {
                parallel_efficiency: ratio(busy, split.classified()),
                serialisation_efficiency: ratio(busy, with_serial),
                load_balance: ratio(with_serial, with_waits),
                scheduling_efficiency: ratio(with_waits, with_waits + idle.scheduling_ns),
            }
        });
        let on_host = split.useful_ns + split.open_mp_ns;
        let offload_efficiency =
            (split.offload_ns != Nanos::ZERO).then(|| ratio(on_host, on_host + split.offload_ns));
        (open_mp.is_some() || offload_efficiency.is_some()).then_some(Self {
            mpi_parallel_efficiency,
            open_mp,
            offload_efficiency,
        })
    }
}
