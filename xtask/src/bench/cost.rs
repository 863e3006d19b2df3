//! How much longer a job takes when it is observed.

use super::{
    BALLAST, Bench, NOBODY, Run, TALP, field, quote, row,
    statistics::{median, spread},
};
use anyhow::Result;
use xtask::mpi::Mpi;

/// For each round, `measure` of a bare run, of one under Ballast, and of one under TALP if there is one.
fn rounds(
    bench: &Bench,
    program: &str,
    measure: impl Fn(&Run) -> Result<f64>,
) -> Result<[Vec<f64>; 3]> {
    let observers = [NOBODY, BALLAST, TALP];
    let count = if bench.options.dlb.is_some() { 3 } else { 2 };
    let mut results = [const { Vec::new() }; 3];
    for round in 0..bench.options.rounds as usize {
        for which in (0..count).map(|turn| (turn + round) % count) {
            results[which].push(measure(&bench.job(observers[which], program)?)?);
        }
    }
    Ok(results)
}

fn slowdown(what: &str, [bare, ballast, talp]: &[Vec<f64>; 3]) {
    let percent = |observed: &[f64]| {
        let ratios: Vec<_> =
            observed.iter().zip(bare).map(|(it, bare)| 100.0 * (it / bare - 1.0)).collect();
        spread(&ratios, "%")
    };
    row(what, &percent(ballast), &percent(talp), "at most 1%");
}

pub(super) fn hpcc(bench: &Bench) -> Result<()> {
    let times = rounds(bench, "hpcc", |run| Ok(run.inner.as_secs_f64()))?;
    slowdown(&format!("hpcc, N=2000 ({:.2} s)", median(&times[0])), &times);
    Ok(())
}

pub(super) fn chatter(bench: &Bench) -> Result<()> {
    let chatter = quote(&Mpi::OpenMpi.build("chatter.c", "")?);
    for pattern in ["pingpong", "allreduce"] {
        for (count, work_ns) in [(1_000_000, 0), (50_000, 10_000), (1_010, 500_000)] {
            let program = format!("{chatter} {pattern} {count} {work_ns}");
            let times = rounds(bench, &program, |run| field(&run.stdout, "round ", "mean_ns"))?;
            slowdown(
                &format!("chatter {pattern}, {:.2} µs a round", median(&times[0]) / 1e3),
                &times,
            );
        }
    }
    Ok(())
}

/// The whole command's time, so that work which Ballast does during `MPI_Init` counts too.
pub(super) fn startup(bench: &Bench) -> Result<()> {
    let program = format!("{} 10 1000", quote(&Mpi::OpenMpi.build("steps.c", "")?));
    let [bare, ballast, talp] = rounds(bench, &program, |run| Ok(run.outer.as_secs_f64() * 1e3))?;
    let added = |times: &[f64]| {
        spread(&times.iter().zip(&bare).map(|(it, bare)| it - bare).collect::<Vec<_>>(), "ms")
    };
    row("Time added before and after the job", &added(&ballast), &added(&talp), "under 150 ms");
    Ok(())
}
