//! What the node agent costs: to the jobs that it watches, to other work, and in itself.

use super::{
    Bench, field, quote, row,
    statistics::{differences, median, slowdowns, spread},
};
use anyhow::{Context, Result};
use std::{
    fs, thread,
    time::{Duration, Instant, SystemTime},
};
use xtask::{
    agent::{Site, eventually, sum},
    mpi::Mpi,
    truth,
};

const MIB: f64 = 1024.0 * 1024.0;

pub(super) fn new_site(bench: &Bench, name: &str) -> Result<Site> {
    Site::new(&bench.ballast, &bench.shell.create_dir(name)?)
}

fn stop_agent(site: &mut Site) {
    site.agent = None;
    // The kernel takes a moment to remove its hooks.
    thread::sleep(Duration::from_millis(400));
}

fn gauge(site: &Site, name: &str) -> Result<f64> {
    Ok(sum(&site.metrics()?, &format!("ballast_agent_{name}")))
}

fn wait_for_processes(site: &Site, count: f64) -> Result<()> {
    eventually("the ranks", || ((gauge(site, "processes").ok()? - count).abs() < 0.5).then_some(()))
}

/// The agent's resident memory and its kernel maps. Maps that it has mapped count twice.
fn mebibytes(site: &Site) -> Result<f64> {
    let pid = site.agent.as_ref().context("no agent")?.0.id();
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo"))?
        .filter_map(|it| fs::read_to_string(it.ok()?.path()).ok());
    let value = |text: &str, name: &str| {
        text.lines().find_map(|it| it.strip_prefix(name)?.trim().parse::<u64>().ok())
    };
    let maps: std::collections::HashMap<_, _> =
        descriptors.filter_map(|it| value(&it, "map_id:").zip(value(&it, "memlock:"))).collect();
    Ok((gauge(site, "resident_bytes")? + maps.values().sum::<u64>() as f64) / MIB)
}

pub(super) fn watched(bench: &Bench) -> Result<()> {
    let mut site = new_site(bench, "watched")?;
    let job =
        format!("{} {} 2", Mpi::OpenMpi.launcher(2), quote(&Mpi::OpenMpi.build("pauses.c", "")?));
    let [mut bare, mut watched, mut delays] = [const { Vec::new() }; 3];
    for _ in 0..bench.options.rounds.div_ceil(2) {
        bare.push(100.0 * truth::sum(&site.run(&job)?, "lost"));
        site.start_agent()?;
        let number = site.start(&job)?;
        let began = || {
            truth::lines(
                &fs::read_to_string(site.directory.join(format!("{number}.out"))).ok()?,
                "began ",
            )
            .first()?["at"]
                .parse::<f64>()
                .ok()
        };
        let began = eventually("Init", began)?;
        let is_measured =
            || (sum(&site.metrics().ok()?, "ballast_world_useful") > 0.0).then(SystemTime::now);
        let measured =
            eventually("a measurement", is_measured)?.duration_since(SystemTime::UNIX_EPOCH)?;
        delays.push(1e3 * (measured.as_secs_f64() - began));
        watched.push(100.0 * truth::sum(&site.wait(number)?.1, "lost"));
        stop_agent(&mut site);
    }
    row(
        "Agent: pauses added, summed over both ranks",
        &spread(&differences(&watched, &bare), "%"),
        "-",
        "at most 0.2%",
    );
    row("Agent: from Init to a figure in /metrics", &spread(&delays, "ms"), "-", "at most 100 ms");
    Ok(())
}

pub(super) fn bystanders(bench: &Bench) -> Result<()> {
    let mut site = new_site(bench, "bystanders")?;
    let bystander = quote(&Mpi::OpenMpi.build("bystander.c", "-Wl,--as-needed")?);
    let idlers = quote(&Mpi::Mpich.build("idlers.c", "-pthread")?);
    // Switches and then execs: with no agent, with an idle one, and with one that has a job.
    let mut times = [const { [const { Vec::new() }; 3] }; 2];
    for _ in 0..bench.options.rounds.div_ceil(2) {
        let mut measure = |site: &mut Site, state: usize| {
            ["switch", "exec"].iter().zip(&mut times).try_for_each(|(kind, times)| {
                times[state].push(field(
                    &site.run(&format!("{bystander} {kind}"))?,
                    "each ",
                    "ns",
                )?);
                anyhow::Ok(())
            })
        };
        measure(&mut site, 0)?;
        site.start_agent()?;
        measure(&mut site, 1)?;
        let job = site.start(&format!("rm -f stop; {idlers} stop 0"))?;
        wait_for_processes(&site, 1.0)?;
        measure(&mut site, 2)?;
        site.run("touch stop")?;
        site.wait(job)?;
        stop_agent(&mut site);
    }
    let [switches, execs] = &times;
    for (state, name, target) in [(1, "no job", "none"), (2, "a job", "at most 200 ns")] {
        let added = spread(&differences(&switches[state], &switches[0]), "ns");
        row(
            &format!("Agent with {name}: a {:.0} ns context switch", median(&switches[0])),
            &added,
            "-",
            target,
        );
        let added = spread(&slowdowns(&execs[state], &execs[0]), "%");
        row(
            &format!("Agent with {name}: a {:.0} µs fork and exec", median(&execs[0]) / 1e3),
            &added,
            "-",
            "at most 2%",
        );
    }
    Ok(())
}

/// Open MPI gives a rank three threads.
pub(super) fn load(bench: &Bench) -> Result<()> {
    let idlers = quote(&Mpi::OpenMpi.build("idlers.c", "-pthread")?);
    for (extra, target) in [(0, "0.5% of a core, 64 MiB, 20 ms"), (27, "at most ten times that")] {
        let mut site = new_site(bench, &format!("load{extra}"))?;
        site.start_agent()?;
        let launcher = format!(
            "{} -np 16 --oversubscribe --mca pml ob1 --mca mpi_yield_when_idle 1",
            Mpi::OpenMpi.tool("mpirun")
        );
        let jobs = (1..=16).map(|count| {
            let job = site.start(&format!("{launcher} {idlers} stop {extra}"))?;
            wait_for_processes(&site, f64::from(16 * count)).map(|()| job)
        });
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        thread::sleep(Duration::from_secs(10));
        let (start, cpu, mut scrapes) =
            (Instant::now(), gauge(&site, "cpu_seconds_total")?, Vec::new());
        for _ in 0..3 {
            thread::sleep(Duration::from_secs(15));
            let asked = Instant::now();
            site.metrics()?;
            scrapes.push(asked.elapsed().as_secs_f64() * 1e3);
        }
        let share =
            100.0 * (gauge(&site, "cpu_seconds_total")? - cpu) / start.elapsed().as_secs_f64();
        let what = format!(
            "Agent: 256 ranks, {} threads, {} dropped",
            gauge(&site, "threads")?,
            gauge(&site, "dropped_total")?
        );
        row(
            &what,
            &format!("{share:.2}%, {:.0} MiB, {:.1} ms", mebibytes(&site)?, median(&scrapes)),
            "-",
            target,
        );
        site.run("touch stop")?;
        jobs.into_iter().try_for_each(|job| site.wait(job).map(drop))?;
    }
    Ok(())
}

pub(super) fn churn(bench: &Bench) -> Result<()> {
    let mut site = new_site(bench, "churn")?;
    fs::write(site.directory.join("agent.toml"), "[metrics]\nkeep_finished_seconds = 1")?;
    site.start_agent()?;
    let steps = quote(&Mpi::Mpich.build("steps.c", "")?);
    let mut after = |hundreds: u32| {
        (0..hundreds).try_for_each(|_| {
            site.run(&format!("seq 100 | xargs -P2 -I% {steps} 1 1000")).map(drop)
        })?;
        thread::sleep(Duration::from_secs(16));
        let [memory, fds, entries] =
            ["resident_bytes", "open_descriptors", "map_entries"].map(|name| gauge(&site, name));
        anyhow::Ok(format!("{:.1} MiB, {} fds, {} entries", memory? / MIB, fds?, entries?))
    };
    let states = [
        ("at its start", after(0)?),
        ("after 100 short jobs", after(1)?),
        ("after 2,000 more", after(20)?),
    ];
    for (when, state) in states {
        row(&format!("Agent: {when}"), &state, "-", "back where it began");
    }
    let stored = site.run("ballast jobs --last 9999 | grep -c finished")?;
    row("Agent: of those 2,100 jobs, stored", stored.trim(), "-", "-");
    Ok(())
}
