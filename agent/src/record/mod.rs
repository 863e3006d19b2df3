//! The job record: all that was measured, and nothing that can be worked out from it.
//! Every report is made from one. `docs/formats.md` describes its JSON.

mod estimate;
pub mod file;
pub mod hybrid;
pub mod layers;
pub mod lent;
pub mod merge;
pub mod modules;
pub mod regions;
pub mod store;
pub mod summary;
mod times;

pub use estimate::{Estimate, Z};
pub use lent::{KernelLending, Lending};
pub use modules::Modules;

use crate::cpus::CpuSet;
use ballast_common::{
    activity::Split,
    event::Drops,
    units::{Cpu, Nanos, Pid, RankId},
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// One job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The id that an agent knows it by.
    pub job: Option<String>,
    /// Whose it is, where an agent measured it.
    pub user: Option<String>,
    /// The command that was run, or else that of its first rank.
    pub command: Vec<String>,
    /// When it started.
    pub start_unix_ns: Nanos,
    /// How long it took, from start to end.
    pub elapsed_ns: Nanos,
    /// How it ended.
    pub outcome: Option<Outcome>,
    /// The CPU time of all its processes.
    pub cpu: Option<CpuTimes>,
    /// How many CPUs the batch system gave it on each node.
    pub allocated_cpus: BTreeMap<String, u32>,
    /// What the kernel programs had no room for meanwhile, in any job. Of several nodes, the most.
    pub drops: Drops,
    /// Why figures may be missing.
    pub problems: Vec<String>,
    /// Each `MPI_COMM_WORLD` that it made.
    pub worlds: Vec<World>,
}

impl Record {
    /// The problem of a run that was only steered.
    pub const UNMEASURED: &str =
        "Nothing was measured: that takes the agent, root, or libdlb_mpi.so";

    /// The ranks of all worlds.
    pub fn ranks(&self) -> impl Iterator<Item = &Rank> + Clone {
        self.worlds.iter().flat_map(|world| &world.ranks)
    }

    /// Whether any rank had yet to reach Finalize.
    pub fn is_running(&self) -> bool {
        self.ranks().any(|rank| rank.window.end == Edge::Open)
    }

    /// Sets the start and the length to those of the ranks' windows.
    pub fn span_its_ranks(&mut self) {
        let (start, end) = span(self.ranks());
        (self.start_unix_ns, self.elapsed_ns) = (start, end - start);
    }
}

/// The two parts of `USER:JOB`, or the one of `JOB`.
pub fn user_and_job(given: &str) -> (Option<&str>, &str) {
    given.split_once(':').map_or((None, given), |(user, job)| (Some(user), job))
}

/// From the first window's start to the last one's end.
fn span<'a>(ranks: impl Iterator<Item = &'a Rank> + Clone) -> (Nanos, Nanos) {
    let start = ranks.clone().map(|rank| rank.window.start_unix_ns).min();
    start.zip(ranks.map(|rank| rank.window.end_unix_ns()).max()).unwrap_or_default()
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It exited with this status.
    Exit(i32),
    /// This signal killed it.
    Signal(i32),
}

impl Outcome {
    /// Whether it is anything but success.
    pub fn failed(self) -> bool {
        self != Self::Exit(0)
    }
}

/// CPU time as `time` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuTimes {
    /// In user mode.
    pub user_ns: Nanos,
    /// In the kernel.
    pub system_ns: Nanos,
}

impl std::ops::Add for CpuTimes {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { user_ns: self.user_ns + other.user_ns, system_ns: self.system_ns + other.system_ns }
    }
}

/// The ranks of one launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct World {
    /// Its name, the same on every node.
    pub id: String,
    /// Who started it.
    pub launcher: String,
    /// How many ranks it has, measured or not.
    pub size: Option<u32>,
    /// The measured ones, in order.
    pub ranks: Vec<Rank>,
}

/// One process of a world.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    /// Its number.
    pub rank: RankId,
    /// Its node.
    pub host: String,
    /// Its process id.
    pub pid: Pid,
    /// The file name of its program.
    pub program: String,
    /// The part of its life that was measured.
    pub window: Window,
    /// Present if its calls were timed one by one, and not by samples.
    pub probes: Option<Probes>,
    /// Present if this stands for all of a node's ranks, as it does when it comes from Prometheus.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
    /// Whether it has an OpenMP runtime.
    #[serde(default)]
    pub open_mp: bool,
    /// Present if steering was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steering: Option<Steering>,
    /// Whether only the DLB library has seen it. Its threads' time then all stands as time on a CPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_wall_only: bool,
    /// The regions that it has named through that library.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub regions: Vec<Region>,
    /// What the modules that it used have measured.
    pub modules: Modules,
    /// Its window, in up to 64 spells. Empty where it was not read as it ran.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Spell>,
    /// Why its figures are worse than they could be.
    pub problems: Vec<String>,
    /// Its threads, the first one first.
    pub threads: Vec<Thread>,
}

impl Rank {
    /// Its part in lending, if it has lent.
    pub fn lending(&self) -> Option<Lending> {
        self.steering.as_ref()?.lending
    }

    /// The time that its threads have run on CPUs that others lent.
    pub fn borrowed_ns(&self) -> Nanos {
        self.threads.iter().map(|thread| thread.borrowed_ns).sum()
    }
}

/// A stretch of a rank's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spell {
    /// How long it was.
    pub length_ns: Nanos,
    /// The useful part of it, unless most of it is unknown.
    pub useful_percent: Option<u8>,
}

/// One rank's time in a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// What the program calls it.
    pub name: String,
    /// The time.
    #[serde(flatten)]
    pub times: ballast_common::talp::Times,
}

/// What was done to a rank because its owner asked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// The CPUs that it was last given, by placement or rebalancing.
    pub cpus: Option<CpuSet>,
    /// Present if it has lent.
    pub lending: Option<Lending>,
    /// What was not done, and why.
    pub notes: Vec<String>,
}

/// What is known of ranks whose times were added up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// How many there are.
    pub ranks: u32,
    /// The useful share of the busiest.
    pub busiest: f64,
}

/// From the return of `MPI_Init` to the call of `MPI_Finalize`, or the nearest to that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// When it opened.
    pub start_unix_ns: Nanos,
    /// Its length, less the gap.
    pub elapsed_ns: Nanos,
    /// The part that was not measured, because no agent was running.
    pub gap_ns: Nanos,
    /// How the return of Init was found.
    pub start: Edge,
    /// How the call of Finalize was found.
    pub end: Edge,
    /// How far estimated edges may be off, together.
    pub error_ns: Nanos,
}

impl Window {
    /// Whether it closed at Finalize.
    pub fn is_finalized(&self) -> bool {
        matches!(self.end, Edge::Exact | Edge::Estimated)
    }

    /// When it closed, or was last read.
    pub fn end_unix_ns(&self) -> Nanos {
        self.start_unix_ns + self.elapsed_ns + self.gap_ns
    }
}

/// How one edge of a window was found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edge {
    /// By a probe.
    #[default]
    Exact,
    /// From stacks.
    Estimated,
    /// The function was not seen: the edge is where measuring began, or where the process ended.
    Missed,
    /// The rank was still running.
    Open,
}

/// What call probes did to a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probes {
    /// The time that they added, which is counted as MPI time.
    pub cost_ns: Nanos,
    /// Whether the times are those of the DLB library, inside the rank.
    #[serde(default)]
    pub by_library: bool,
}

/// What a thread is for. Evidence of an earlier role outweighs evidence of a later one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It calls MPI.
    #[default]
    Caller,
    /// It runs the application's code, and was not seen to call MPI.
    Worker,
    /// It is MPI's own.
    Progress,
    /// Its stack was never read.
    Unknown,
}

/// One thread's time in the window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    /// Its id; absent where many short-lived threads are added up.
    pub tid: Option<Pid>,
    /// How many threads this stands for.
    pub count: u64,
    /// Its name.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Whether it is a worker of the rank's OpenMP team.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_team: bool,
    /// The CPUs that it ran on.
    pub cpus: CpuSet,
    /// The CPU that it was last on, unless it has ended.
    pub last_cpu: Option<Cpu>,
    /// Time on a CPU.
    pub on_cpu: Split,
    /// Time waiting for a CPU.
    pub runnable: Split,
    /// Time blocked.
    pub sleeping: Split,
    /// Of its time on a CPU, the part on CPUs that other ranks lent.
    #[serde(default, skip_serializing_if = "Nanos::is_zero")]
    pub borrowed_ns: Nanos,
    /// The sampling error of its MPI time, and so of its useful time, at 99% confidence.
    pub mpi_error_ns: Nanos,
}

impl Thread {
    /// Whether efficiencies are made of its time.
    pub fn counts(&self) -> bool {
        self.role == Role::Caller || self.is_in_team
    }

    /// Its time in all three states.
    pub fn total(&self) -> Split {
        self.on_cpu + self.runnable + self.sleeping
    }

    /// Makes all of its time unknown.
    pub fn forget_split(&mut self) {
        for state in [&mut self.on_cpu, &mut self.runnable, &mut self.sleeping] {
            *state = Split { unknown_ns: state.total(), ..Split::default() };
        }
        (self.role, self.mpi_error_ns) = (Role::Unknown, Nanos::ZERO);
    }

    /// Makes this stand for `other` too.
    pub fn absorb(&mut self, other: &Self) {
        self.tid = None;
        self.count = self.count.saturating_add(other.count);
        self.cpus.extend(other.cpus.iter());
        self.on_cpu = self.on_cpu + other.on_cpu;
        self.runnable = self.runnable + other.runnable;
        self.sleeping = self.sleeping + other.sleeping;
        self.borrowed_ns += other.borrowed_ns;
        self.mpi_error_ns = combined_error([self.mpi_error_ns, other.mpi_error_ns]);
    }
}

/// The CPUs that those of `threads` ran on which are the application's own.
pub fn own_cpus<'a>(threads: impl IntoIterator<Item = &'a Thread>) -> CpuSet {
    let own = threads.into_iter().filter(|it| matches!(it.role, Role::Caller | Role::Worker));
    own.map(|it| &it.cpus).collect()
}

/// The error of a sum of independent estimates.
pub fn combined_error(errors: impl IntoIterator<Item = Nanos>) -> Nanos {
    Nanos(1).scaled(errors.into_iter().map(|error| (error.0 as f64).powi(2)).sum::<f64>().sqrt())
}

/// Time in one MPI function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct FunctionTime {
    /// The time, on and off the CPU.
    pub time_ns: Nanos,
    /// The number of calls, where probes counted all of them.
    pub calls: Option<u64>,
}

impl FunctionTime {
    /// Adds `other`. A count that lacks a part is no count.
    pub fn add(&mut self, other: Self) {
        let so_far = if *self == Self::default() { Some(0) } else { self.calls };
        self.calls = so_far.zip(other.calls).map(|(a, b)| a.saturating_add(b));
        self.time_ns += other.time_ns;
    }
}

#[cfg(test)]
pub(crate) mod examples;
