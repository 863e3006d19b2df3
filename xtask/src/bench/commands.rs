//! How long each command takes to answer, on small inputs and on large ones.

use super::{Bench, agent::new_site, quote, row, statistics::plain};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::{
    fs,
    process::{Command, Stdio},
    time::Instant,
};
use xtask::{agent::Site, mpi::Mpi};

const ROUNDS: usize = 7;
const NODES: u64 = 32;

/// `ballast WORDS`, beside the site's agent if that runs.
fn time(bench: &Bench, site: &Site, what: &str, words: &[&str]) -> Result<()> {
    let once = |_| {
        let (mut command, start) = (Command::new(&bench.ballast), Instant::now());
        command.args(words).current_dir(&site.directory).env("BALLAST_SOCKET", "agent.sock");
        let output = command.stdout(Stdio::null()).output()?;
        ensure!(
            output.status.success(),
            "{what} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    row(what, &plain(&(0..ROUNDS).map(once).collect::<Result<Vec<_>>>()?, "ms"), "", "100 ms");
    Ok(())
}

/// One record for each node, whose ranks are copies of those in `record`.
fn reports(bench: &Bench, site: &Site, record: &Value, ranks: u64) -> Result<()> {
    let (each, mut names) = (ranks / NODES, Vec::new());
    for node in 0..NODES {
        let mut part = record.clone();
        let originals =
            record["worlds"][0]["ranks"].as_array().context("the record has no ranks")?;
        let copy = |(number, original): (u64, &Value)| {
            let mut rank = original.clone();
            (rank["rank"], rank["host"]) = (number.into(), format!("node{node}").into());
            rank
        };
        part["worlds"][0]["ranks"] =
            (node * each..(node + 1) * each).zip(originals.iter().cycle()).map(copy).collect();
        part["worlds"][0]["size"] = ranks.into();
        names.push(format!("node{node}.json"));
        fs::write(site.directory.join(format!("node{node}.json")), part.to_string())?;
    }
    ["text", "html", "csv", "json"].into_iter().try_for_each(|format| {
        let words: Vec<_> = ["report", "--format", format]
            .into_iter()
            .chain(names.iter().map(String::as_str))
            .collect();
        time(bench, site, &format!("report, {ranks} ranks from {NODES} nodes, {format}"), &words)
    })
}

pub(super) fn all(bench: &Bench) -> Result<()> {
    let mut site = new_site(bench, "commands")?;
    fs::write(site.directory.join("agent.toml"), "[store]\nmax_mebibytes = 100000")?;
    for words in ["--help", "doctor", "run -- true", "mask list"] {
        time(
            bench,
            &site,
            &format!("{words}, with no agent"),
            &words.split(' ').collect::<Vec<_>>(),
        )?;
    }
    site.start_agent()?;
    site.run(&format!(
        "ballast run -o one.json -- {} {} 200 10000",
        Mpi::OpenMpi.launcher(2),
        quote(&Mpi::OpenMpi.build("steps.c", "")?)
    ))?;
    fs::write(
        site.directory.join("graph.toml"),
        "[[task]]\nname = 'a'\nrun = 'true'\nseconds = 1",
    )?;
    for words in
        ["mask list", "report one.json", "tasks simulate graph.toml", "tasks run graph.toml"]
    {
        time(bench, &site, words, &words.split(' ').collect::<Vec<_>>())?;
    }
    let (stored, mut count) = (site.directory.join("state/jobs/0"), 1);
    let first =
        xtask::agent::eventually("the record", || fs::read_dir(&stored).ok()?.next()?.ok())?;
    for wanted in [10_000, 100_000] {
        for number in std::mem::replace(&mut count, wanted)..wanted {
            let copy = stored.join(format!("{number}_0_{number}_w_.json"));
            // A file has a limited number of links.
            if number % 1000 == 1 {
                fs::copy(first.path(), copy).map(drop)
            } else {
                fs::hard_link(stored.join(format!("{0}_0_{0}_w_.json", number - 1)), copy)
            }?;
        }
        time(bench, &site, &format!("jobs, over {wanted} records"), &["jobs"])?;
        time(bench, &site, &format!("report JOB, among {wanted} records"), &["report", "5000"])?;
    }
    let record = serde_json::from_slice(&fs::read(site.directory.join("one.json"))?)?;
    [4096, 40_960].into_iter().try_for_each(|ranks| reports(bench, &site, &record, ranks))
}
