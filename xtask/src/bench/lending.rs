//! How much sooner jobs finish when they lend.

use super::{
    Bench, field, quote, row,
    statistics::{plain, slowdowns, speedup, spread},
};
use anyhow::{Context, Result};
use xtask::{apt, mpi::Mpi, truth};

/// The arguments of `skew`, and the targets where MPI yields and where it only spins.
type Case = (&'static str, &'static str, &'static str);

pub(super) const TABLE: [Case; 5] = [
    ("10 100000 90 10 fixed", "1.75", "1.68"),
    ("10 100000 90 1 fixed", "1.75", "1.68"),
    ("50 20000 80 4 moving", "1.53", "1.42"),
    ("500 2000 90 4 fixed", "1.63", "1.30"),
    ("100 10000 50 4 fixed", "0.98", "0.97"),
];
pub(super) const BEYOND: [Case; 4] = [
    ("100 100000 90 10 fixed", "", ""),
    ("200 7000 65 3 fixed", "", ""),
    ("300 4000 75 2 moving", "", ""),
    ("3000 400 85 1 fixed", "", ""),
];

const LEND: &str = "ballast run --lend -o record.json --";
pub(super) const SPINS: &str = "--mca mpi_yield_when_idle 0";
pub(super) const GIVES_WAY: &str = "--mca mpi_yield_when_idle 1 -x OMP_WAIT_POLICY=passive";

/// Runs the scripts in turn, round after round, and gives what `measure` reads from each one's runs.
/// An empty script is left out.
pub(super) fn rounds<const N: usize>(
    bench: &Bench,
    scripts: &[String; N],
    measure: impl Fn(&str) -> Result<f64>,
) -> Result<[Vec<f64>; N]> {
    let mut all = [const { Vec::new() }; N];
    for round in 0..bench.options.rounds as usize {
        for which in (0..N).map(|turn| (turn + round) % N).filter(|it| !scripts[*it].is_empty()) {
            all[which].push(measure(&bench.script(&scripts[which])?)?);
        }
    }
    Ok(all)
}

pub(super) fn elapsed(output: &str) -> Result<f64> {
    field(output, "truth ", "elapsed")
}

/// `program` under DLB at its best, if there is a DLB.
pub(super) fn under_dlb(
    bench: &Bench,
    launcher: &str,
    program: impl FnOnce() -> Result<String>,
) -> Result<String> {
    let Some(prefix) = bench.options.dlb.as_deref().map(quote) else { return Ok(String::new()) };
    Ok(format!(
        "env -u OMP_NUM_THREADS {launcher} {GIVES_WAY} -x OMP_PROC_BIND=true -x OMP_PLACES=threads -x DLB_ARGS=--lewi \
         {prefix}/bin/dlb_run env LD_PRELOAD={prefix}/lib/libdlb_mpi.so {}",
        program()?
    ))
}

pub(super) fn unbound(ranks: u32, threads: u32) -> String {
    format!(
        "{} -np {ranks} --oversubscribe --bind-to none {GIVES_WAY} -x OMP_NUM_THREADS={threads}",
        Mpi::OpenMpi.tool("mpirun")
    )
}

pub(super) fn built(mpi: Mpi, flags: &str, arguments: &str) -> Result<String> {
    Ok(format!("{} {arguments}", quote(&mpi.build("skew.c", &format!("-fopenmp {flags}"))?)))
}

pub(super) fn skew(bench: &Bench, cases: &[Case]) -> Result<()> {
    let [open_mpi, mpich] = Mpi::ALL.map(|mpi| mpi.launcher(2));
    for (arguments, yielding, spinning) in cases {
        let (gcc, for_mpich) =
            (built(Mpi::OpenMpi, "", arguments)?, built(Mpi::Mpich, "", arguments)?);
        let clang = || built(Mpi::OpenMpi, "-DCLANG", arguments);
        let dlb = under_dlb(bench, &open_mpi, clang)?;
        let scripts = [
            format!("{open_mpi} {gcc}"),
            format!("{LEND} {open_mpi} {gcc}"),
            format!("{LEND} {open_mpi} {SPINS} {gcc}"),
            format!("{} {gcc}", unbound(2, 2)),
            format!("{mpich} {for_mpich}"),
            format!("{LEND} {mpich} {for_mpich}"),
            if dlb.is_empty() { String::new() } else { format!("{open_mpi} {}", clang()?) },
            dlb,
        ];
        let [pinned, lent, spun, free, hydra, lent_hydra, by_clang, dlb] =
            rounds(bench, &scripts, elapsed)?;
        let heavy: f64 = arguments.split(' ').nth(2).context("no share")?.parse()?;
        let ideal = format!(
            "ideal {:.2}, unbound {}",
            heavy.max(100.0 - heavy) / 50.0,
            speedup(&free, &pinned)
        );
        row(
            &format!("skew {arguments}"),
            &speedup(&lent, &pinned),
            &speedup(&dlb, &by_clang),
            &format!("{yielding} ({ideal})"),
        );
        row("  where Open MPI only spins", &speedup(&spun, &pinned), "", spinning);
        row("  MPICH, which only spins", &speedup(&lent_hydra, &hydra), "", spinning);
    }
    Ok(())
}

/// A slab of water that lies mostly in the first of two domains.
pub(super) fn gromacs(bench: &Bench) -> Result<()> {
    apt::install(bench.shell, &["gromacs"], &["gmx_mpi"])?;
    bench.script(&format!("bash {}", quote(&xtask::root().join("tests/programs/water.sh"))))?;
    let (launcher, mdrun) = (
        Mpi::OpenMpi.launcher(2),
        "gmx_mpi -nobackup mdrun -s water.tpr -dd 1 1 2 -dlb no -noconfout",
    );
    bench.script(&format!("ballast run -o record.json -- {launcher} {mdrun}"))?;
    let balance = &bench.json("record.json")?["summary"]["efficiency"]["load_balance"]["value"];
    let ideal = 1.0 / balance.as_f64().context("no load balance")?;
    let scripts = [
        format!("{launcher} {mdrun}"),
        format!("{LEND} {launcher} {mdrun}"),
        format!("{LEND} {launcher} {SPINS} {mdrun}"),
        format!("{} {mdrun} -pin off", unbound(2, 2)),
        under_dlb(bench, &launcher, || Ok(mdrun.into()))?,
    ];
    let per_day = |output: &str| {
        let line = output.lines().find_map(|line| line.strip_prefix("Performance:"));
        Ok(1.0
            / line
                .and_then(|it| it.split_whitespace().next())
                .context("no performance")?
                .parse::<f64>()?)
    };
    let [pinned, lent, spun, free, dlb] = rounds(bench, &scripts, per_day)?;
    let target = format!(
        "{:.2} (ideal {ideal:.2}, unbound {})",
        1.0 + 0.85 * (ideal - 1.0),
        speedup(&free, &pinned)
    );
    row("GROMACS, uneven domains", &speedup(&lent, &pinned), &speedup(&dlb, &pinned), &target);
    row("  where Open MPI only spins", &speedup(&spun, &pinned), "", "");
    Ok(())
}

/// `--lend` where there is nothing to gain.
pub(super) fn futile(bench: &Bench) -> Result<()> {
    let (launcher, chatter) =
        (Mpi::OpenMpi.launcher(2), quote(&Mpi::OpenMpi.build("chatter.c", "")?));
    for arguments in ["pingpong 2000000 0", "allreduce 3000000 0"] {
        let scripts = ["", LEND].map(|prefix| format!("{prefix} {launcher} {chatter} {arguments}"));
        let [bare, lent] = rounds(bench, &scripts, |output| field(output, "round ", "mean_ns"))?;
        row(
            &format!("chatter {arguments} under --lend"),
            &spread(&slowdowns(&lent, &bare), "%"),
            "",
            "at most 3%",
        );
    }
    Ok(())
}

/// How late a rank notices its message while a guest has its CPU.
pub(super) fn polling(bench: &Bench) -> Result<()> {
    for mpi in Mpi::ALL {
        let script = format!(
            "{LEND} {} {} recv 400 5",
            mpi.launcher(2),
            quote(&mpi.build("waits.c", "-pthread")?)
        );
        let outputs = (0..bench.options.repeats)
            .map(|_| bench.script(&script))
            .collect::<Result<Vec<_>>>()?;
        for (name, what) in [("median", "median"), ("worst", "99th centile")] {
            let times = outputs
                .iter()
                .map(|it| Ok(1e3 * field(it, "late ", name)?))
                .collect::<Result<Vec<_>>>()?;
            row(
                &format!("{mpi:?}: message noticed, {what}"),
                &plain(&times, "ms"),
                "",
                "at most 1 ms",
            );
        }
    }
    Ok(())
}

/// A job of pure MPI lends to a program that has no CPU of its own.
pub(super) fn borrow(bench: &Bench) -> Result<()> {
    let analysis = quote(&Mpi::OpenMpi.build("analysis.c", "-pthread")?);
    for (mpi, arguments) in
        [(Mpi::OpenMpi, "20 200000 90 1 fixed"), (Mpi::Mpich, "40 100000 80 1 moving")]
    {
        let lender = format!(
            "{} {} {arguments}",
            mpi.launcher(2),
            quote(&mpi.build("skew.c", "-Wno-unknown-pragmas")?)
        );
        let pair = format!(
            "ballast run --borrow -- {analysis} 2 mark & SKEW_MARK=mark {LEND} {lender}; wait"
        );
        let (mut bare, mut lent, mut shares) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..bench.options.rounds {
            let (alone, together) = (bench.script(&lender)?, bench.script(&pair)?);
            bare.push(elapsed(&alone)?);
            lent.push(elapsed(&together)?);
            shares
                .push(100.0 * field(&together, "analysis ", "cpu")? / truth::sum(&together, "mpi"));
        }
        row(
            &format!("{mpi:?} {arguments}: wait borrowed"),
            &plain(&shares, "%"),
            "",
            "at least 80%",
        );
        row("  the lender's slowdown", &spread(&slowdowns(&lent, &bare), "%"), "", "at most 2%");
    }
    Ok(())
}
