//! Regions, and the JSON in which DLB 3.7.0's TALP writes them, for TALP-Pages and other readers.
//!
//! What TALP measures and Ballast does not has the value that TALP gives when that part of it is
//! switched off. Calls that were not counted are `null`.

use crate::{
    pop::{Load, Pop, balance},
    units::{Nanos, Pid, RankId},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};
use std::{collections::HashMap, hash::Hash, ops::Add};

const SWITCHED_OFF: [&str; 11] = [
    "cycles",
    "instructions",
    "numOmpParallels",
    "numOmpTasks",
    "numGpuRuntimeCalls",
    "ompLoadImbalanceTime",
    "ompSchedulingTime",
    "ompSerializationTime",
    "gpuRuntimeTime",
    "gpuUsefulTime",
    "gpuCommunicationTime",
];
const ONE_WITHOUT_OPENMP_OR_GPU: [&str; 5] = [
    "ompParallelEfficiency",
    "ompLoadBalance",
    "ompSchedulingEfficiency",
    "ompSerializationEfficiency",
    "deviceOffloadEfficiency",
];
const ZERO_WITHOUT_GPU: [&str; 7] = [
    "numGpus",
    "maxGpuUsefulTime",
    "maxGpuActiveTime",
    "gpuParallelEfficiency",
    "gpuLoadBalance",
    "gpuCommunicationEfficiency",
    "gpuOrchestrationEfficiency",
];

/// The time in one region, of one process or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// For how long it was open. Of several processes, the longest.
    pub elapsed_ns: Nanos,
    /// The threads' time outside MPI.
    pub useful_ns: Nanos,
    /// Their time inside.
    pub mpi_ns: Nanos,
    /// Their MPI calls.
    pub calls: u64,
    /// How often it was stopped.
    pub count: u64,
}

impl Times {
    /// How many threads were timed, on average.
    pub fn mean_threads(self) -> f64 {
        ((self.useful_ns + self.mpi_ns).share_of(self.elapsed_ns) * 100.0).round() / 100.0
    }

    /// The useful time and the rest.
    pub fn load(self) -> Load {
        Load { useful: self.useful_ns, mpi: self.mpi_ns }
    }
}

impl Add for Times {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            elapsed_ns: self.elapsed_ns.max(other.elapsed_ns),
            useful_ns: self.useful_ns + other.useful_ns,
            mpi_ns: self.mpi_ns + other.mpi_ns,
            calls: self.calls.saturating_add(other.calls),
            count: self.count.saturating_add(other.count),
        }
    }
}

/// One region, over all the processes that were in it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Whole {
    /// Their sum.
    #[serde(flatten)]
    pub times: Times,
    /// How many they are.
    pub ranks: u64,
    /// How many nodes they are on.
    pub nodes: u64,
    /// The hierarchy, if there is any time.
    pub efficiency: Option<Pop<f64>>,
}

impl Whole {
    /// From each process's node and times.
    pub fn of<Node: Hash + Eq>(parts: impl IntoIterator<Item = (Node, Times)>) -> Self {
        let nodes = parts.into_iter().into_group_map();
        let sum = |parts: &Vec<Times>| parts.iter().copied().fold(Times::default(), Add::add);
        let most = |parts: &mut dyn Iterator<Item = Times>| {
            parts.filter_map(|it| it.load().efficiency()).fold(0.0, f64::max)
        };
        let (node, rank) =
            (most(&mut nodes.values().map(sum)), most(&mut nodes.values().flatten().copied()));
        let times = sum(&nodes.values().map(sum).collect());
        Self {
            times,
            ranks: nodes.values().map(|it| it.len() as u64).sum(),
            nodes: nodes.len() as u64,
            efficiency: times.load().efficiency().map(|whole| Pop::new(whole, node, rank, balance)),
        }
    }

    /// The time in MPI of a CPU of the busiest rank, and of the busiest node.
    pub fn least_mpi(&self) -> [Nanos; 2] {
        let pop = self.efficiency.unwrap_or_default();
        let rank = pop.communication_efficiency;
        [rank, rank * pop.load_balance_in].map(|useful| self.times.elapsed_ns.scaled(1.0 - useful))
    }
}

/// One process in one region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    /// Its rank.
    pub rank: RankId,
    /// Its id.
    pub pid: Pid,
    /// Its node's name.
    pub host: String,
    /// Its CPUs, as a list.
    pub cpuset: String,
    /// How many of its threads were measured.
    pub cpus: u64,
    /// How often the region was reset.
    pub resets: u64,
    /// Its times.
    pub times: Times,
    /// The keys that OpenMP and GPU runtimes change, where those were measured.
    #[serde(skip)]
    pub hybrid: Vec<(&'static str, Value)>,
}

/// One region, as a file has it.
pub struct Region {
    /// Its name.
    pub name: String,
    /// Its figures.
    pub whole: Whole,
    /// How many threads were measured.
    pub cpus: u64,
    /// Whether the calls were counted.
    pub has_calls: bool,
    /// As in [`Process`].
    pub hybrid: Vec<(&'static str, Value)>,
    /// The processes that are known one by one.
    pub processes: Vec<Process>,
}

impl Region {
    /// The region that these processes make up.
    pub fn of(name: String, processes: Vec<Process>) -> Self {
        let whole = Whole::of(processes.iter().map(|it| (&it.host, it.times)));
        Self {
            name,
            whole,
            cpus: processes.iter().map(|it| it.cpus).sum(),
            has_calls: true,
            hybrid: Vec::new(),
            processes,
        }
    }

    /// The keys that a region and a process both have.
    fn measurements(&self, times: Times, cpus: u64) -> Keys {
        let keys = [
            ("numCpus", cpus.into()),
            ("numMeasurements", times.count.into()),
            ("numMpiCalls", self.has_calls.then_some(times.calls).into()),
            ("elapsedTime", times.elapsed_ns.0.into()),
            ("usefulTime", times.useful_ns.0.into()),
            ("mpiTime", times.mpi_ns.0.into()),
        ];
        Keys(keys.into_iter().chain(SWITCHED_OFF.map(|key| (key, 0.into()))).collect())
    }

    fn process(&self, process: &Process, node: u64) -> Keys {
        let mut keys = self.measurements(process.times, process.cpus);
        keys.0.extend([
            ("rank", process.rank.0.into()),
            ("pid", process.pid.0.into()),
            ("nodeId", node.into()),
            ("hostname", process.host.as_str().into()),
            ("cpuset", process.cpuset.as_str().into()),
            ("numResets", process.resets.into()),
        ]);
        keys.with_hybrid(&process.hybrid)
    }

    fn application(&self) -> Keys {
        let Whole { times, ranks, nodes, efficiency } = self.whole;
        let (mut keys, [rank, node]) =
            (self.measurements(times, self.cpus), self.whole.least_mpi());
        for (key, number) in [
            ("numMpiRanks", ranks),
            ("numNodes", nodes),
            ("minMpiNormdProc", rank.0),
            ("minMpiNormdNode", node.0),
        ] {
            keys.set(key, number);
        }
        let pop = efficiency.unwrap_or_default();
        for (key, value) in [
            ("parallelEfficiency", pop.parallel_efficiency),
            ("mpiParallelEfficiency", pop.parallel_efficiency),
            ("mpiCommunicationEfficiency", pop.communication_efficiency),
            ("mpiLoadBalance", pop.load_balance),
            ("mpiLoadBalanceIn", pop.load_balance_in),
            ("mpiLoadBalanceOut", pop.load_balance_out),
        ] {
            keys.set(key, efficiency.map(|_| rounded(value)));
        }
        for key in ONE_WITHOUT_OPENMP_OR_GPU {
            keys.set(key, 1.0);
        }
        for key in ZERO_WITHOUT_GPU {
            keys.set(key, 0);
        }
        keys.with_hybrid(&self.hybrid)
    }
}

/// An efficiency, to the digits that a file has.
pub fn rounded(share: f64) -> f64 {
    (share * 1e4).round() / 1e4
}

/// An object's members in order. A large job has many objects, and a map would hash each key.
struct Keys<T = Value, Key = &'static str>(Vec<(Key, T)>);

impl<T: Serialize, Key: Serialize> Serialize for Keys<T, Key> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl Keys {
    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        match self.0.iter_mut().find(|it| it.0 == key) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((key, value.into())),
        }
    }

    fn with_hybrid(mut self, hybrid: &[(&'static str, Value)]) -> Self {
        for (key, value) in hybrid {
            self.set(key, value.clone());
        }
        let kinds = [
            "usefulTime",
            "mpiTime",
            "ompSerializationTime",
            "ompLoadImbalanceTime",
            "ompSchedulingTime",
            "gpuRuntimeTime",
        ];
        let time = |key| {
            Nanos(self.0.iter().find(|it| it.0 == key).and_then(|it| it.1.as_u64()).unwrap_or(0))
        };
        let all = Times {
            elapsed_ns: time("elapsedTime"),
            useful_ns: kinds.map(time).into_iter().sum(),
            ..Times::default()
        };
        self.set("avgCpus", all.mean_threads());
        self
    }
}

/// A region's processes, whose keys are made as they are written. The map numbers the nodes.
struct Processes<'a>(&'a Region, &'a HashMap<&'a String, u64>);

impl Serialize for Processes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(region, nodes) = self;
        serializer
            .collect_seq(region.processes.iter().map(|it| region.process(it, nodes[&it.host])))
    }
}

/// A whole file.
pub struct File<'a> {
    /// The first spans the run. Of several with one name, only the first is written.
    pub regions: &'a [Region],
    /// When the run ended.
    pub timestamp: &'a str,
}

impl Serialize for File<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let regions = || self.regions.iter().unique_by(|it| &it.name);
        let nodes =
            regions().flat_map(|it| &it.processes).map(|it| &it.host).unique().zip(0..).collect();
        let (cpus, whole) = self.regions.first().map(|it| (it.cpus, it.whole)).unwrap_or_default();
        let resources = json!({"numCpus": cpus, "numNodes": whole.nodes, "numMpiRanks": whole.ranks, "numGpus": 0});
        let mut file = serializer.serialize_map(None)?;
        file.serialize_entry("dlbVersion", "3.7.0")?;
        file.serialize_entry("timestamp", self.timestamp)?;
        file.serialize_entry("resources", &resources)?;
        file.serialize_entry(
            "Application",
            &Keys(regions().map(|it| (&it.name, it.application())).collect()),
        )?;
        file.serialize_entry(
            "Process",
            &Keys(regions().map(|it| (&it.name, Processes(it, &nodes))).collect()),
        )?;
        file.end()
    }
}

/// `text` for a spreadsheet, which takes a cell that starts like a formula for one, unless an
/// apostrophe comes first.
pub fn cell(text: &str) -> String {
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}
