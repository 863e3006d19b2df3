//! The structures of `dlb_talp.h`, as DLB 3.6 and 3.7 lay them out.

#![expect(clippy::cast_possible_truncation, reason = "the ABI has floats and ints")]

use crate::{code::Code, talp::outside::Part};
use ballast_common::{
    pop::{Load, balance},
    segment::Text,
    sheet::NAME_BYTES,
    talp::{Times, Whole},
    units::Nanos,
};
use std::{
    ffi::CString,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// `dlb_monitor_t`. The program reads it at any time, so it is never freed.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Monitor {
    name: usize,
    cpus: AtomicU32,
    mean_cpus: f32,
    counters: [u64; 2],
    measurements: AtomicU32,
    resets: AtomicU32,
    calls: AtomicU64,
    other_calls: [u64; 3],
    start: AtomicU64,
    stop: AtomicU64,
    elapsed: AtomicU64,
    useful: AtomicU64,
    mpi: AtomicU64,
    other_times: [u64; 7],
    /// The region's number.
    pub(super) number: usize,
}

impl Monitor {
    pub(crate) fn new(name: CString, number: usize, cpus: usize) -> &'static Self {
        let name = name.into_raw().expose_provenance();
        Box::leak(Box::new(Self { name, number, mean_cpus: cpus as f32, ..Self::default() }))
    }

    #[inline]
    pub(crate) fn show(&self, times: Times, threads: usize) {
        self.cpus.store(threads as u32, Relaxed);
        self.measurements.store(times.count as u32, Relaxed);
        self.calls.store(times.calls, Relaxed);
        self.elapsed.store(times.elapsed_ns.0, Relaxed);
        self.useful.store(times.useful_ns.0, Relaxed);
        self.mpi.store(times.mpi_ns.0, Relaxed);
    }

    #[inline]
    pub(crate) fn show_span(&self, start: Option<Nanos>, stop: Nanos) {
        if let Some(start) = start {
            self.start.store(start.0, Relaxed);
        }
        self.stop.store(stop.0, Relaxed);
    }

    pub(crate) fn reset(&self) {
        self.show(Times::default(), 0);
        self.show_span(Some(Nanos::ZERO), Nanos::ZERO);
        self.resets.fetch_add(1, Relaxed);
    }

    pub(crate) fn resets(&self) -> u64 {
        self.resets.load(Relaxed).into()
    }
}

fn name_field(name: &str) -> [u8; NAME_BYTES] {
    let name = Text::<NAME_BYTES>::cut(name.as_bytes());
    std::array::from_fn(|at| name.get(at).copied().unwrap_or(0))
}

/// `dlb_pop_metrics_t`.
#[repr(C)]
pub(super) struct PopMetrics {
    name: [u8; NAME_BYTES],
    cpus: u32,
    ranks: u32,
    nodes: u32,
    mean_cpus: f32,
    gpus: u32,
    counters: [f64; 2],
    measurements: u64,
    calls: u64,
    other_calls: [u64; 3],
    times: [Nanos; 3],
    other_times: [u64; 4],
    least_mpi: [f64; 2],
    gpu_times: [u64; 5],
    efficiencies: [f32; 6],
    /// Those of OpenMP, and of offloading.
    other_efficiencies: [f32; 5],
    gpu_efficiencies: [f32; 4],
}

impl PopMetrics {
    pub(super) fn new(name: &str, whole: &Whole, cpus: u64) -> Self {
        let (pop, times) = (whole.efficiency.unwrap_or_default(), whole.times);
        let efficiencies = [
            pop.parallel_efficiency,
            pop.parallel_efficiency,
            pop.communication_efficiency,
            pop.load_balance,
            pop.load_balance_in,
            pop.load_balance_out,
        ];
        let (gpus, counters, other_calls, other_times, gpu_times, gpu_efficiencies) =
            Default::default();
        Self {
            name: name_field(name),
            cpus: cpus as u32,
            ranks: if crate::mpi::world().is_some() { whole.ranks as u32 } else { 0 },
            nodes: whole.nodes as u32,
            mean_cpus: times.mean_threads() as f32,
            gpus,
            counters,
            measurements: times.count,
            calls: times.calls,
            other_calls,
            times: [times.elapsed_ns, times.useful_ns, times.mpi_ns],
            other_times,
            least_mpi: whole.least_mpi().map(|it| it.0 as f64),
            gpu_times,
            efficiencies: efficiencies.map(|it| it as f32),
            other_efficiencies: [whole.efficiency.map_or(0.0, |_| 1.0); 5],
            gpu_efficiencies,
        }
    }
}

/// `dlb_node_metrics_t`.
#[repr(C)]
pub(super) struct NodeMetrics {
    name: [u8; NAME_BYTES],
    node: u32,
    processes: u32,
    /// Useful time and MPI time: their sums, and their greatest.
    times: [Nanos; 4],
    efficiencies: [f32; 3],
}

impl NodeMetrics {
    /// Of those processes that have any time in the region.
    pub(super) fn new(name: &str, parts: &[Part]) -> Result<Self, Code> {
        let loads: Vec<_> =
            parts.iter().map(|it| it.1).filter(|it| it.efficiency().is_some()).collect();
        let sum: Load = loads.iter().copied().sum();
        let [useful, mpi] = [|it: &Load| it.useful, |it: &Load| it.mpi]
            .map(|time| loads.iter().map(time).max().unwrap_or_default());
        let efficiency = sum.efficiency().ok_or(Code::NO_ENTRY)?;
        let load_balance = balance(sum.useful.seconds() / loads.len() as f64, useful.seconds());
        Ok(Self {
            name: name_field(name),
            node: crate::mpi::world().map_or(0, |it| it.node),
            processes: loads.len() as u32,
            times: [sum.useful, sum.mpi, useful, mpi],
            efficiencies: [efficiency, efficiency / load_balance, load_balance].map(|it| it as f32),
        })
    }
}

/// `dlb_node_times_t`.
#[repr(C)]
pub(super) struct NodeTimes {
    pub(super) pid: u32,
    pub(super) mpi: Nanos,
    pub(super) useful: Nanos,
}

const _: () = assert!(size_of::<Monitor>() == 176 && size_of::<PopMetrics>() == 384);
const _: () = assert!(size_of::<NodeMetrics>() == 184 && size_of::<NodeTimes>() == 24);
