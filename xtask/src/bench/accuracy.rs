//! How far the reported MPI share is from the job's own timers, in percentage points.

use super::{BALLAST, Bench, Observers, TALP, quote, row, statistics::spread};
use anyhow::{Context, Result};
use xtask::{mpi::Mpi, truth};

const EXACT: Observers = Observers { ballast: Some("--exact"), talp: false };

fn steps(seconds: u64, step_us: u64) -> Result<String> {
    let program = quote(&Mpi::OpenMpi.build("steps.c", "")?);
    Ok(format!("{program} {} {step_us}", seconds * 1_000_000 / step_us))
}

fn ballast_share(bench: &Bench) -> Result<(f64, f64)> {
    truth::reported_share(&bench.json("record.json")?["summary"])
        .context("the record has no efficiency")
}

fn talp_share(bench: &Bench) -> Result<f64> {
    let global = &bench.json("talp.json")?["Application"]["Global"];
    let (mpi, useful) =
        global["mpiTime"].as_f64().zip(global["usefulTime"].as_f64()).context("no TALP times")?;
    Ok(mpi / (mpi + useful))
}

/// TALP is not random, so one short run shows its error.
fn talp_error(bench: &Bench, step_us: u64) -> Result<String> {
    if bench.options.dlb.is_none() {
        return Ok("-".into());
    }
    let truth = truth::mpi_share(&bench.job(TALP, &steps(2, step_us)?)?.stdout);
    Ok(format!("{:+.2} points", 100.0 * (talp_share(bench)? - truth)))
}

fn sampling_period_us(bench: &Bench) -> Result<u64> {
    let log = bench
        .job(Observers { ballast: Some("--log debug"), talp: false }, &steps(1, 1_000)?)?
        .stderr;
    let period = log
        .lines()
        .rev()
        .find_map(|line| line.split_once("is sampled every ")?.1.strip_suffix(" µs")?.parse().ok());
    period.context("Ballast logged no sampling period")
}

/// The kernel's tick is 1 or 4 ms. The last two steps are the mean time between samples, and half of it.
pub(super) fn sampled(bench: &Bench) -> Result<()> {
    let period_us = sampling_period_us(bench)?;
    for step_us in [10, 100, 4_000, 100_000, period_us, period_us / 2] {
        let errors = (0..bench.options.repeats).map(|_| {
            let truth = truth::mpi_share(&bench.job(BALLAST, &steps(20, step_us)?)?.stdout);
            Ok(100.0 * (ballast_share(bench)?.0 - truth))
        });
        let errors = spread(&errors.collect::<Result<Vec<_>>>()?, "points");
        row(
            &format!("MPI share, 20 s in steps of {step_us} µs"),
            &errors,
            &talp_error(bench, step_us)?,
            "within 1 point",
        );
    }
    Ok(())
}

pub(super) fn short(bench: &Bench) -> Result<()> {
    let (mut inside, mut stated) = (0, Vec::new());
    for step_us in
        [10, 100, 1_000, 4_000, 100_000].into_iter().cycle().take(2 * bench.options.rounds as usize)
    {
        let truth = truth::mpi_share(&bench.job(BALLAST, &steps(1, step_us)?)?.stdout);
        let (share, error) = ballast_share(bench)?;
        inside += usize::from((share - truth).abs() <= error);
        stated.push(100.0 * error);
    }
    let found =
        format!("{inside} of {} within ±{:.1}", stated.len(), super::statistics::median(&stated));
    row("MPI share, 1 s runs", &found, "-", "within the stated 99% error");
    Ok(())
}

pub(super) fn exact(bench: &Bench) -> Result<()> {
    for step_us in [1_000, 10_000, 100_000] {
        let (mut errors, mut miscounted) = (Vec::new(), 0.0);
        for _ in 0..bench.options.repeats {
            let output = bench.job(EXACT, &steps(5, step_us)?)?.stdout;
            errors.push(100.0 * (ballast_share(bench)?.0 - truth::mpi_share(&output)));
            miscounted += (truth::reported_calls(&bench.json("record.json")?["summary"])
                - truth::sum(&output, "calls"))
            .abs();
        }
        let what = format!("--exact, steps of {step_us} µs: {miscounted} miscounted");
        row(
            &what,
            &spread(&errors, "points"),
            &talp_error(bench, step_us)?,
            "within 0.5 points; counts equal",
        );
    }
    Ok(())
}

/// Ballast and TALP watch the same run.
pub(super) fn lammps(bench: &Bench) -> Result<()> {
    let [mut ballast, mut talp, mut apart] = [const { Vec::new() }; 3];
    for _ in 0..3 * bench.options.repeats {
        let output =
            bench.job(Observers { talp: true, ..BALLAST }, "lmp -in slab.lammps -log none")?.stdout;
        let table = truth::lammps_comm_share(&output).context("LAMMPS printed no timing table")?;
        let share = ballast_share(bench)?.0;
        ballast.push(100.0 * (share - table));
        if bench.options.dlb.is_some() {
            talp.push(100.0 * (talp_share(bench)? - table));
            apart.push(100.0 * (share - talp_share(bench)?));
        }
    }
    row(
        "LAMMPS, against its table's Comm",
        &spread(&ballast, "points"),
        &spread(&talp, "points"),
        "-",
    );
    row("LAMMPS, against TALP in the same run", &spread(&apart, "points"), "-", "-");
    Ok(())
}
