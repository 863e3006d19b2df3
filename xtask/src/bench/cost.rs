//! How much longer a job takes when it is observed.

use super::{
    BALLAST, Bench, NOBODY, Observers, Run, TALP, field, quote, row,
    statistics::{differences, median, slowdowns, spread},
};
use anyhow::Result;
use xtask::{mpi::Mpi, truth};

/// For each round, a bare run, one under Ballast, and one under TALP if there is one.
pub(super) struct Rounds([Vec<Run>; 3]);

impl Rounds {
    fn of(bench: &Bench, program: &str, rounds: u32) -> Result<Self> {
        let count = if bench.options.dlb.is_some() { 3 } else { 2 };
        Self::under(bench, &[NOBODY, BALLAST, TALP][..count], program, rounds)
    }

    /// The same, with other observers.
    pub(super) fn under(
        bench: &Bench,
        observers: &[Observers],
        program: &str,
        rounds: u32,
    ) -> Result<Self> {
        let count = observers.len();
        let mut runs = [const { Vec::new() }; 3];
        for round in 0..rounds as usize {
            for which in (0..count).map(|turn| (turn + round) % count) {
                runs[which].push(bench.job(observers[which], program)?);
            }
        }
        Ok(Self(runs))
    }

    pub(super) fn measure(&self, measure: impl Fn(&Run) -> Result<f64>) -> Result<[Vec<f64>; 3]> {
        let [bare, ballast, talp] =
            self.0.each_ref().map(|runs| runs.iter().map(&measure).collect::<Result<_>>());
        Ok([bare?, ballast?, talp?])
    }
}

fn slowdown(what: &str, [bare, ballast, talp]: &[Vec<f64>; 3]) {
    row(
        what,
        &spread(&slowdowns(ballast, bare), "%"),
        &spread(&slowdowns(talp, bare), "%"),
        "at most 1%",
    );
}

fn added(what: &str, [bare, ballast, talp]: &[Vec<f64>; 3], unit: &str, target: &str) {
    row(
        what,
        &spread(&differences(ballast, bare), unit),
        &spread(&differences(talp, bare), unit),
        target,
    );
}

pub(super) fn hpcc(bench: &Bench) -> Result<()> {
    let timer = quote(&Mpi::OpenMpi.build("window.c", "-shared -fPIC")?);
    let program = format!("sh -c 'LD_PRELOAD=\"$0 $LD_PRELOAD\" exec hpcc' {timer}");
    let rounds = Rounds::of(bench, &program, bench.options.rounds)?;
    let times = rounds.measure(|run| field(&run.stdout, "window ", "seconds"))?;
    slowdown(&format!("hpcc, Init to Finalize ({:.2} s)", median(&times[0])), &times);
    let times = rounds.measure(|run| Ok(run.inner.as_secs_f64()))?;
    slowdown(&format!("hpcc, all of mpirun ({:.2} s)", median(&times[0])), &times);
    Ok(())
}

pub(super) fn chatter(bench: &Bench) -> Result<()> {
    let chatter = quote(&Mpi::OpenMpi.build("chatter.c", "")?);
    for (pattern, count, work_ns) in [
        ("pingpong", 5_000_000, 0),
        ("allreduce", 3_000_000, 0),
        ("pingpong", 150_000, 10_000),
        ("allreduce", 3_030, 500_000),
    ] {
        let rounds = Rounds::of(
            bench,
            &format!("{chatter} {pattern} {count} {work_ns}"),
            bench.options.rounds,
        )?;
        let times = rounds.measure(|run| field(&run.stdout, "round ", "mean_ns"))?;
        slowdown(&format!("chatter {pattern}, {:.2} µs a round", median(&times[0]) / 1e3), &times);
    }
    Ok(())
}

/// The most that interruptions can cost: every pause of either rank holds up both.
pub(super) fn pauses(bench: &Bench) -> Result<()> {
    let program = format!("{} 2", quote(&Mpi::OpenMpi.build("pauses.c", "")?));
    let lost = Rounds::of(bench, &program, bench.options.rounds.div_ceil(3))?
        .measure(|run| Ok(100.0 * truth::sum(&run.stdout, "lost")))?;
    added("Pauses added, summed over both ranks", &lost, "%", "at most 1%");
    Ok(())
}

/// The whole command's time, so that work which Ballast does during `MPI_Init` counts too.
pub(super) fn startup(bench: &Bench) -> Result<()> {
    let program = format!("{} 10 1000", quote(&Mpi::OpenMpi.build("steps.c", "")?));
    let times = Rounds::of(bench, &program, bench.options.rounds)?
        .measure(|run| Ok(run.outer.as_secs_f64() * 1e3))?;
    added("Time added before and after the job", &times, "ms", "under 150 ms");
    Ok(())
}
