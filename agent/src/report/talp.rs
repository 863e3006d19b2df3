//! The JSON that DLB 3.7.0's TALP writes, for TALP-Pages and other readers of it.
//!
//! What TALP measures and Ballast does not has the value that TALP gives when that part of it is
//! switched off. Calls that were not counted are `null`. One world is the region `Global`; with
//! more, `Global` is their sum and each is a region too.

use super::efficiencies;
use crate::record::summary::{Figures, JobSummary, RankSummary};
use anyhow::{Result, ensure};
use ballast_common::units::Nanos;
use itertools::Itertools;
use serde_json::{Map, Value, json};
use std::{collections::HashMap, io::Write};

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

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a small count")]
fn cpus(rank: &RankSummary) -> u64 {
    rank.callers.round().clamp(1.0, 1e6) as u64
}

/// The keys that a region and a process both have.
fn measurements(ranks: &[&RankSummary], elapsed: Nanos) -> Value {
    // TALP counts Init and Finalize too.
    let calls: Option<Vec<_>> =
        ranks.iter().map(|rank| Some(rank.calls()?.saturating_add(2))).collect();
    let cpus: u64 = ranks.iter().map(|rank| cpus(rank)).sum();
    let mut keys = json!({
        "numCpus": cpus,
        "avgCpus": cpus as f64,
        "numMeasurements": ranks.iter().map(|rank| rank.count()).sum::<usize>(),
        "numMpiCalls": calls.map(|calls| calls.into_iter().fold(0, u64::saturating_add)),
        "elapsedTime": elapsed,
        "usefulTime": ranks.iter().map(|rank| rank.times.split.useful_ns).sum::<Nanos>(),
        "mpiTime": ranks.iter().map(|rank| rank.times.split.mpi_ns).sum::<Nanos>(),
    });
    for key in SWITCHED_OFF {
        keys[key] = 0.into();
    }
    keys
}

fn region(ranks: &[&RankSummary], figures: &Figures) -> Value {
    let mut keys = measurements(ranks, figures.elapsed_ns);
    keys["numMpiRanks"] = keys["numMeasurements"].clone();
    keys["numNodes"] = ranks.iter().map(|rank| &rank.record.host).unique().count().into();
    let [node, rank] = figures.busiest.map(|it| figures.elapsed_ns.scaled(1.0 - it.value).0);
    keys["minMpiNormdProc"] = rank.into();
    keys["minMpiNormdNode"] = node.into();
    for it in efficiencies(&figures.efficiency.unwrap_or_default()) {
        keys[it.talp_key] = figures.efficiency.map(|_| (it.value.value * 1e4).round() / 1e4).into();
    }
    keys["parallelEfficiency"] = keys["mpiParallelEfficiency"].clone();
    for key in ONE_WITHOUT_OPENMP_OR_GPU {
        keys[key] = 1.0.into();
    }
    for key in ZERO_WITHOUT_GPU {
        keys[key] = 0.into();
    }
    keys
}

fn process(rank: &RankSummary, nodes: &HashMap<&str, usize>) -> Value {
    let mut keys = measurements(&[rank], rank.elapsed_ns);
    keys["rank"] = rank.rank.0.into();
    keys["pid"] = rank.record.pid.0.into();
    keys["nodeId"] = nodes.get(rank.record.host.as_str()).copied().into();
    keys["hostname"] = rank.record.host.as_str().into();
    keys["cpuset"] = rank.cpus().to_string().into();
    keys["numResets"] = 0.into();
    keys
}

pub(super) fn write(job: &JobSummary, mut out: impl Write) -> Result<()> {
    ensure!(!job.worlds.is_empty(), "TALP's format needs MPI ranks, and this job had none");
    let nodes: HashMap<_, _> = job.hosts().into_iter().zip(0..).collect();
    let worlds = job.worlds.iter().zip(1..).filter(|_| job.worlds.len() > 1);
    let worlds = worlds.map(|(it, number)| {
        (format!("World {number}"), it.ranks.iter().collect_vec(), &it.figures)
    });
    let (mut application, mut processes) = (Map::new(), Map::new());
    for (name, ranks, figures) in
        [("Global".to_owned(), job.ranks().collect(), &job.figures)].into_iter().chain(worlds)
    {
        application.insert(name.clone(), region(&ranks, figures));
        processes.insert(
            name,
            ranks
                .iter()
                .filter(|it| it.record.group.is_none())
                .map(|rank| process(rank, &nodes))
                .collect(),
        );
    }
    let global = &application["Global"];
    let end = jiff::Timestamp::from_nanosecond(
        (job.record.start_unix_ns + job.record.elapsed_ns).0.into(),
    )?;
    let file = json!({
        "dlbVersion": "3.7.0",
        "timestamp": end.strftime("%Y-%m-%dT%H:%M:%S").to_string(),
        "ballast": {
            "version": env!("CARGO_PKG_VERSION"),
            "unknownTime": job.figures.times.split.unknown_ns,
            "timeError": job.figures.times.error_ns,
            "notes": super::caveats::caveats(job),
        },
        "resources": {
            "numCpus": global["numCpus"],
            "numNodes": global["numNodes"],
            "numMpiRanks": global["numMpiRanks"],
            "numGpus": 0,
        },
        "Application": application,
        "Process": processes,
    });
    serde_json::to_writer_pretty(&mut out, &file)?;
    Ok(writeln!(out)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;

    #[test]
    fn the_figures_follow_from_the_times_by_talps_formulas() {
        let mut bytes = Vec::new();
        write(&JobSummary::of(&job(&[&[90, 50], &[40, 20]])), &mut bytes).unwrap();
        let file: Value = serde_json::from_slice(&bytes).unwrap();
        let key = |key: &str| file["Application"]["Global"][key].as_f64().unwrap();
        let [mean, rank, node] =
            [key("mpiTime") / key("numCpus"), key("minMpiNormdProc"), key("minMpiNormdNode")]
                .map(|mpi| key("elapsedTime") - mpi);
        for (name, expected) in [
            ("mpiLoadBalanceIn", node / rank),
            ("mpiLoadBalanceOut", mean / node),
            ("parallelEfficiency", 0.5),
        ] {
            assert!((key(name) - expected).abs() < 1e-4, "{name}");
        }
        assert_eq!(file["Process"]["Global"][2]["nodeId"], 1);
        assert!(file["Process"]["Global"][2]["numMpiCalls"].is_null());
    }
}
