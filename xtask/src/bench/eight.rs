//! Lending between four ranks of two CPUs: in an emulated machine, unless this one will do.

use super::{
    Bench,
    lending::{SPINS, built, unbound, under_dlb},
    quote, row,
    statistics::{median, speedup},
};
use anyhow::Result;
use std::{fs, path::Path, time::Duration};
use xtask::{guest::Guest, kernels::Kernel, mpi::Mpi, truth};

const CASES: [&str; 3] =
    ["3 4000000 70 4 fixed", "4 4000000 70 4 moving", "2 12000000 55 3 moving"];

/// The time of each run under each of `lenders`, then of pinned ranks, unbound ones, pinned ones
/// with the same work shared evenly, and DLB. A lender
/// is the flags of `ballast run --lend` and of mpirun. Without a `kernel`, they run here.
fn race(
    bench: &Bench,
    kernel: Option<Kernel>,
    arguments: &str,
    lenders: &[(&str, &str)],
) -> Result<Vec<Vec<f64>>> {
    let pinned = format!(
        "{} -np 4 --use-hwthread-cpus --map-by slot:PE=2 --bind-to hwthread",
        Mpi::OpenMpi.tool("mpirun")
    );
    let (gcc, ballast) =
        (built(Mpi::OpenMpi, "-DBY_THREAD_CLOCK", arguments)?, quote(&bench.ballast));
    let mut even: Vec<_> = arguments.split(' ').collect();
    even[2] = "25";
    let lent = lenders
        .iter()
        .map(|(ours, its)| format!("{ballast} run --lend {ours} -- {pinned} {its} {gcc}"));
    let scripts: Vec<_> = lent
        .chain([
            format!("{pinned} {gcc}"),
            format!("{} {gcc}", unbound(4, 8)),
            format!("{pinned} {}", built(Mpi::OpenMpi, "-DBY_THREAD_CLOCK", &even.join(" "))?),
            under_dlb(bench, &pinned, || {
                built(Mpi::OpenMpi, "-DBY_THREAD_CLOCK -DCLANG", arguments)
            })?,
        ])
        .collect();
    let runs = scripts.iter().enumerate().filter(|(_, it)| !it.is_empty());
    let runs: String =
        runs.flat_map(|(index, it)| [it.clone(), format!(" >>{index}.txt\n")]).collect();
    let script = format!(
        "export OMP_NUM_THREADS=2
        taskset -pc $(hwloc-calc --physical-output --intersect pu pu:0-7) $$
        for _ in $(seq {}); do\n{runs}done",
        bench.options.repeats
    );
    let exchange = tempfile::tempdir()?;
    if let Some(kernel) = kernel {
        kernel.fetch(bench.shell)?;
        Guest { kernel, exchange: exchange.path(), limit: Some(Duration::from_mins(30)) }
            .run(&script)?;
    } else {
        bench.script(&format!("cd {}\n{script}", quote(exchange.path())))?;
    }
    let times = |index| {
        let output =
            fs::read_to_string(exchange.path().join(format!("{index}.txt"))).unwrap_or_default();
        truth::lines(&output, "truth rank=0 ")
            .iter()
            .filter_map(|it| it["elapsed"].parse().ok())
            .collect()
    };
    Ok((0..scripts.len()).map(times).collect())
}

fn ideal(arguments: &str) -> f64 {
    arguments.split(' ').nth(2).and_then(|heavy| heavy.parse().ok()).unwrap_or(f64::NAN) / 25.0
}

/// On the stock scheduler, with an MPI that yields.
pub(super) fn stock(bench: &Bench) -> Result<()> {
    for arguments in &CASES[..2] {
        let times = race(bench, Some(Kernel::V6_12), arguments, &[("", "")])?;
        let [lent, pinned, free, dlb] = [0, 1, 2, 4].map(|index| &times[index]);
        let target = format!(
            "ahead of both (ideal {:.2}, unbound {})",
            ideal(arguments),
            speedup(free, pinned)
        );
        let what = format!("emulated: {arguments} ({:.1} s)", median(pinned));
        row(&what, &speedup(lent, pinned), &speedup(dlb, pinned), &target);
    }
    Ok(())
}

/// By `sched_ext`, with an MPI that only spins.
pub(super) fn sched_ext(bench: &Bench) -> Result<()> {
    let will_do = Path::new("/sys/kernel/sched_ext").exists()
        && std::thread::available_parallelism()?.get() >= 8;
    let kernels =
        if will_do { vec![None] } else { vec![Some(Kernel::OldestBackport), Some(Kernel::Newest)] };
    for (kernel, arguments) in kernels.into_iter().flat_map(|kernel| CASES.map(|it| (kernel, it))) {
        let times = race(
            bench,
            kernel,
            arguments,
            &[("--scheduler sched_ext", SPINS), ("--scheduler stock", SPINS)],
        )?;
        let [in_kernel, stock, pinned, free, even, dlb] =
            [0, 1, 2, 3, 4, 5].map(|index| &times[index]);
        let (ideal, place) =
            (ideal(arguments), kernel.map_or("here".into(), |it| format!("emulated, {it:?}")));
        let halfway =
            if dlb.is_empty() { f64::NAN } else { ideal.midpoint(median(pinned) / median(dlb)) };
        row(
            &format!("{place}: {arguments} ({:.1} s)", median(pinned)),
            &speedup(in_kernel, pinned),
            &speedup(dlb, pinned),
            &format!(
                "{halfway:.2} (ideal {ideal:.2}, even work {}, unbound {})",
                speedup(even, pinned),
                speedup(free, pinned)
            ),
        );
        row("  on the stock scheduler", &speedup(stock, pinned), "", "less");
    }
    Ok(())
}
