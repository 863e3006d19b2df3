//! The record as the JSON that DLB 3.7.0's TALP writes.
//!
//! One world is the region `Global`; with more, `Global` is their sum and each is a region too. The
//! program's own regions follow.

use crate::record::summary::{self, Figures, JobSummary, RankSummary};
use anyhow::{Result, ensure};
use ballast_common::{
    pop::{Pop, balance},
    sheet::GLOBAL,
    talp::{self, Process, Region, Times, Whole},
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::io::Write;

#[derive(serde::Serialize)]
struct Written<'a> {
    #[serde(flatten)]
    file: talp::File<'a>,
    /// What TALP has no keys for.
    ballast: Value,
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a small count")]
fn process(rank: &RankSummary, times: Times) -> Process {
    let (record, cpus) = (rank.record, rank.callers.round().clamp(1.0, 1e6) as u64);
    Process {
        rank: rank.rank,
        pid: record.pid,
        host: record.host.clone(),
        cpuset: rank.cpus().to_string(),
        cpus,
        resets: 0,
        times,
        hybrid: Vec::new(),
    }
}

/// The keys of the time in OpenMP and GPU runtimes.
fn runtime_keys(times: &summary::Times) -> Vec<(&'static str, Value)> {
    let idle = times.idle.unwrap_or_default();
    let keys = [
        ("ompSerializationTime", idle.serial_ns),
        ("ompLoadImbalanceTime", idle.imbalance_ns),
        ("ompSchedulingTime", idle.scheduling_ns),
        ("gpuRuntimeTime", times.split.offload_ns),
    ];
    keys.map(|(key, time)| (key, time.0.into())).into()
}

/// Those, and the efficiencies that they change.
fn hybrid_keys(figures: &Figures) -> Vec<(&'static str, Value)> {
    let (hybrid, open_mp) = (figures.hybrid, figures.hybrid.and_then(|it| it.open_mp));
    let shares = [
        ("parallelEfficiency", figures.efficiency.map(|it| it.parallel_efficiency)),
        ("ompParallelEfficiency", open_mp.map(|it| it.parallel_efficiency)),
        ("ompSerializationEfficiency", open_mp.map(|it| it.serialisation_efficiency)),
        ("ompLoadBalance", open_mp.map(|it| it.load_balance)),
        ("ompSchedulingEfficiency", open_mp.map(|it| it.scheduling_efficiency)),
        ("deviceOffloadEfficiency", hybrid.and_then(|it| it.offload_efficiency)),
    ];
    let shares =
        shares.into_iter().filter_map(|(key, it)| Some((key, talp::rounded(it?.value).into())));
    shares.chain(runtime_keys(&figures.times)).collect()
}

/// The region that spans the windows of `ranks`, whose efficiencies are the report's own.
fn whole_run(name: String, ranks: &[&RankSummary], figures: &Figures) -> Region {
    let whole = |rank: &&RankSummary| {
        let (split, count) = (rank.times.split, rank.count() as u64);
        // TALP counts Init and Finalize too.
        let calls = rank.calls().unwrap_or(0).saturating_add(2);
        let (elapsed_ns, useful_ns, mpi_ns) = (rank.elapsed_ns, split.useful_ns, split.mpi_ns);
        let times = Times { elapsed_ns, useful_ns, mpi_ns, calls, count };
        Process { hybrid: runtime_keys(&rank.times), ..process(rank, times) }
    };
    let mut region = Region::of(name, ranks.iter().map(whole).collect());
    let ([node, rank], times) = (
        figures.busiest.map(|it| it.value),
        Times { elapsed_ns: figures.elapsed_ns, ..region.whole.times },
    );
    let efficiency = figures
        .efficiency
        .and(figures.times.efficiency())
        .map(|it| Pop::new(it.value, node, rank, balance));
    region.whole = Whole { times, ranks: times.count, efficiency, ..region.whole };
    region.hybrid = hybrid_keys(figures);
    region.has_calls = ranks.iter().all(|it| it.calls().is_some());
    let mut is_single = ranks.iter().map(|it| it.record.group.is_none());
    region.processes.retain(|_| is_single.next() == Some(true));
    region
}

pub(super) fn write(job: &JobSummary, mut out: impl Write) -> Result<()> {
    ensure!(!job.worlds.is_empty(), "TALP's format needs MPI ranks, and this job had none");
    let mut regions = vec![whole_run(GLOBAL.into(), &job.ranks().collect_vec(), &job.figures)];
    for (world, number) in job.worlds.iter().zip(1..) {
        let own = (job.worlds.len() > 1).then(|| format!("World {number}"));
        regions.extend(
            own.clone()
                .map(|name| whole_run(name, &world.ranks.iter().collect_vec(), &world.figures)),
        );
        let parts = world.ranks.iter().flat_map(|rank| {
            rank.record.regions.iter().map(|it| (it.name.as_str(), process(rank, it.times)))
        });
        let mut parts = parts.into_group_map();
        for (name, parts) in world.regions.iter().filter_map(|it| parts.remove_entry(it.name)) {
            regions
                .push(Region::of(own.iter().map(String::as_str).chain([name]).join(": "), parts));
        }
    }
    let end = jiff::Timestamp::from_nanosecond(
        (job.record.start_unix_ns + job.record.elapsed_ns).0.into(),
    )?;
    let timestamp = &end.strftime("%Y-%m-%dT%H:%M:%S").to_string();
    let ballast = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "unknownTime": job.figures.times.split.unknown_ns,
        "timeError": job.figures.times.error_ns,
        "notes": super::caveats::caveats(job),
    });
    serde_json::to_writer_pretty(
        &mut out,
        &Written { file: talp::File { regions: &regions, timestamp }, ballast },
    )?;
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
