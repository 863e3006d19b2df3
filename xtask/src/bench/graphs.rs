//! Task graphs: plans beside Sched's, the time of planning, and runs beside their simulations.

use super::{
    Bench, quote, row,
    statistics::{plain, slowdowns, spread},
};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::{fmt::Write, time::Instant};

const ROUNDS: usize = 7;
/// Sched's cases, the applications that each waits for, and the seconds in its simulation's log.
const CASES: [(&str, u32, f64); 4] = [
    ("METMig2", 0, 20.122),
    ("conf_res1", 0, 22.393),
    ("conf_reqapps", 9, 31.069),
    ("conf_mig", 0, 4.757),
];

pub(super) fn seconds(nanos: &Value) -> Result<f64> {
    Ok(nanos.as_f64().context("the report lacks a time")? / 1e9)
}

/// The report of `ballast tasks WORDS`, and the seconds that the command took.
pub(super) fn report(bench: &Bench, words: &str) -> Result<(Value, f64)> {
    let start = Instant::now();
    let command = bench
        .shell
        .cmd(&bench.ballast)
        .arg("tasks")
        .args(shlex::split(words).context("bad quoting")?);
    let command = command
        .args(["-o", "report.json"])
        .envs(xtask::mpi::ENVIRONMENT)
        .env("BALLAST_SOCKET", "no-agent");
    command.quiet().ignore_stdout().ignore_stderr().run()?;
    let took = start.elapsed().as_secs_f64();
    Ok((bench.json("report.json")?, took))
}

fn cases(bench: &Bench) -> Result<()> {
    let Some(data) = &bench.options.sched else { return Ok(()) };
    for (case, applications, logged) in CASES {
        let resources = "[{name: IntelXeon}, {name: NvidiaTesla}, {name: MaxelerVectis}]";
        bench.shell.write_file(
            "config.yml",
            format!("resources: {resources}\ncomputer_required_applications: {applications}\n"),
        )?;
        let [file, profiles] = [format!("cases/{case}/{case}.sim"), "ms_results".into()]
            .map(|it| quote(&data.join(it)));
        let (report, took) = report(bench, &format!("simulate {file} --profiles {profiles}"))?;
        let (ours, bound) = (seconds(&report["makespan_ns"])?, seconds(&report["lower_bound_ns"])?);
        let [ours, theirs] =
            [ours, logged].map(|it| format!("{it:.3} s, {:+.2}%", 100.0 * (it / bound - 1.0)));
        row(
            &format!("{case}, above a bound of {bound:.3} s"),
            &format!("{ours}, in {:.0} ms", took * 1e3),
            &format!("Sched: {theirs}"),
            "half of Sched's",
        );
    }
    Ok(())
}

/// 100 kinds of task with random times on 64 resources. Each task waits for up to three of the 500 before it.
fn planning(bench: &Bench, count: usize) -> Result<()> {
    let (mut random, resources) =
        (fastrand::Rng::with_seed(7), (0..64).map(|it| format!("r{it}")).collect::<Vec<_>>());
    for (kind, resource) in (0..100).flat_map(|kind| resources.iter().map(move |it| (kind, it))) {
        bench.shell.write_file(
            format!("ms/ms_k{kind}(1)@{resource}_time.csv"),
            format!("T_init;T_comp;T_fini\ns;s;s\n0.01;{};0.01;\n", 0.1 + 10.0 * random.f64()),
        )?;
    }
    let names = resources.iter().map(|it| json!({ "name": it })).collect::<Value>();
    bench.shell.write_file("config.yml", format!("resources: {names}\ntaskloadermspath: ms\n"))?;
    let task = |id: usize| {
        let after: Vec<_> = (0..random.usize(..4).min(id))
            .map(|_| random.usize(id.saturating_sub(500)..id))
            .collect();
        json!({ "type": "TASKDEF", "id": id, "name": format!("k{}", random.u8(..100)), "size": 1, "checkpoints": 100, "dependencies": after, "resources": resources })
    };
    let registration =
        json!({ "type": "TASKREG", "time": 0, "tasks": (0..count).collect::<Value>() });
    bench.shell.write_file(
        "large.sim",
        (0..count).map(task).chain([registration]).collect::<Value>().to_string(),
    )?;
    for (algorithm, target) in [("HEFT", if count == 10_000 { "1 s" } else { "" }), ("Best", "")] {
        let times = (0..ROUNDS)
            .map(|_| Ok(report(bench, &format!("simulate large.sim -a {algorithm}"))?.1));
        row(
            &format!("{algorithm}, {count} tasks on 64, whole command"),
            &plain(&times.collect::<Result<Vec<_>>>()?, "s"),
            "",
            target,
        );
    }
    Ok(())
}

/// Each run is compared with the simulation that the run before it allows.
fn live(bench: &Bench, count: usize, loops: u32) -> Result<()> {
    let (mut random, mut graph) = (fastrand::Rng::with_seed(3), String::new());
    for id in 0..count {
        let after =
            Vec::from_iter((id > 0 && random.bool()).then(|| format!("t{}", random.usize(..id))));
        let program =
            format!("BEGIN {{ for (i = 0; i < {}; i++) sum += i }}", loops * random.u32(1..10));
        writeln!(graph, "[[task]]\nname = 't{id}'\nrun = ['awk', '{program}']\nafter = {after:?}")?;
    }
    bench.shell.write_file("graph.toml", graph)?;
    let makespan = |verb| seconds(&report(bench, &format!("{verb} graph.toml"))?.0["makespan_ns"]);
    let first = makespan("run")?;
    let pairs = (0..ROUNDS).map(|_| Ok((makespan("simulate")?, makespan("run")?)));
    let (simulated, real): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
    row(
        &format!("{count} CPU tasks in {first:.1} s, over simulated"),
        &spread(&slowdowns(&real, &simulated), "%"),
        "Sched: +100 to +370%",
        "10%",
    );
    Ok(())
}

pub(super) fn all(bench: &Bench) -> Result<()> {
    cases(bench)?;
    [10_000, 100_000].into_iter().try_for_each(|it| planning(bench, it))?;
    live(bench, 24, 1_000_000).and_then(|()| live(bench, 500, 20_000))
}
