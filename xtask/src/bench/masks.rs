//! How long it takes to move a process, and to plan a placement.

use super::{Bench, quote, row, statistics::plain};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    process::Command,
    thread,
    time::{Duration, Instant},
};
use xtask::{
    agent::{Site, eventually},
    mpi::Mpi,
};

/// The milliseconds that each of the benchmark's rounds of `work` takes.
fn timed(bench: &Bench, mut work: impl FnMut(u32) -> Result<()>) -> Result<String> {
    let times = (0..bench.options.rounds).map(|round| {
        thread::sleep(Duration::from_millis(50));
        let start = Instant::now();
        work(round).map(|()| start.elapsed().as_secs_f64() * 1e3)
    });
    Ok(plain(&times.collect::<Result<Vec<_>>>()?, "ms"))
}

/// The agent replies once it has read every thread's new mask back.
fn ask(site: &Site, order: &Value) -> Result<()> {
    let (mut stream, mut reply) =
        (UnixStream::connect(site.directory.join("agent.sock"))?, Vec::new());
    let request = json!({"protocol": 1, "request": {"steer": order}}).to_string();
    stream
        .write_all(&[&u32::try_from(request.len())?.to_be_bytes(), request.as_bytes()].concat())?;
    stream.read_to_end(&mut reply)?;
    let reply: Value = serde_json::from_slice(reply.get(4..).unwrap_or_default())?;
    ensure!(reply["done"]["notes"] == json!([]), "{reply}");
    Ok(())
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub(super) fn all(bench: &Bench) -> Result<()> {
    let mut site = Site::new(&bench.ballast, &bench.shell.current_dir())?;
    site.start_agent()?;
    let crowd = quote(&Mpi::OpenMpi.build("crowd.c", "-pthread")?);
    for (threads, target) in [(64, "at most 1 ms"), (1024, "")] {
        site.start(&format!("{crowd} {threads} nap >{threads}.pid"))?;
        let pid: u32 = eventually("the threads", || {
            bench.shell.read_file(format!("{threads}.pid")).ok()?.trim().parse().ok()
        })?;
        for enforcer in ["affinity", "cpuset"] {
            let set = |round: u32| json!({"set": {"pid": pid, "cpus": (round % 2).to_string(), "steal": false, "enforcer": enforcer}});
            let times = timed(bench, |round| ask(&site, &set(round)))?;
            row(&format!("Moving {threads} threads by {enforcer}"), &times, "", target);
        }
        site.run(&format!("ballast mask reset {pid}"))?;
        for (socket, how) in [("agent.sock", "the agent"), ("no-agent", "no agent")] {
            let times = timed(bench, |round| {
                let mut command = Command::new(&bench.ballast);
                command.args(["mask", "set", &pid.to_string(), &(round % 2).to_string()]);
                succeed(command.env("BALLAST_SOCKET", site.directory.join(socket)))
            })?;
            row(&format!("  all of `ballast mask set`, with {how}"), &times, "", "");
            site.run(&format!("BALLAST_SOCKET={socket} ballast mask reset {pid}"))?;
        }
        site.run(&format!("kill {pid}"))?;
    }
    for policy in ["scatter", "bunch", "spread", "distrib"] {
        let arguments = [
            "place",
            "--ranks=1024",
            "--topology=package:4 numa:4 l3:4 core:8 pu:2",
            "--policy",
            policy,
        ];
        let times = timed(bench, |_| succeed(Command::new(&bench.ballast).args(arguments)))?;
        row(&format!("All of `ballast place`, 1,024 ranks, {policy}"), &times, "", "at most 10 ms");
    }
    Ok(())
}
