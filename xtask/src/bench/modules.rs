//! What the I/O modules cost, and how the OpenMP figures stand beside TALP's.

use super::{
    Bench, NOBODY, Observers,
    cost::Rounds,
    field, quote, row,
    statistics::{median, plain, slowdowns, spread},
};
use anyhow::Result;
use xtask::mpi::{IO_LIBRARIES, Mpi};

const ALL_IO: Observers = Observers { ballast: Some("--module io"), talp: false };
const MIB: u32 = 1 << 20;

/// Each job does nothing but write, to memory, unless it has work between its writes.
pub(super) fn io(bench: &Bench) -> Result<()> {
    let files = quote(&Mpi::OpenMpi.build("files.c", IO_LIBRARIES)?);
    for (layer, count, bytes, work_us) in [
        ("posix", 20_000, MIB, 0),
        ("mpiio", 6000, MIB, 0),
        ("pnetcdf", 5000, MIB, 0),
        ("hdf5", 5000, MIB, 0),
        ("hdf5", 300, MIB, 5000),
        ("posix", 6_000_000, 8, 0),
        ("mpiio", 2_000_000, 8, 0),
        ("pnetcdf", 1_000_000, 8, 0),
    ] {
        let program = format!("{files} loop {layer} {count} {bytes} {work_us}");
        let rounds = Rounds::under(bench, &[NOBODY, ALL_IO], &program, bench.options.rounds)?;
        let [bare, watched, _] = rounds.measure(|run| field(&run.stdout, "truth ", "elapsed"))?;
        let [_, shed, _] = rounds.measure(|run| Ok(run.stderr.contains("too often").into()))?;
        let each_us = 1e6 * median(&bare) / f64::from(count);
        let sheds = if median(&shed) > 0.5 { ", sheds" } else { "" };
        row(
            &format!("{layer}, {bytes} B every {each_us:.1} µs{sheds}"),
            &spread(&slowdowns(&watched, &bare), "%"),
            "-",
            if bytes == MIB { "at most 1%" } else { "at most 10%" },
        );
    }
    Ok(())
}

/// Both watch the same run of one rank with two threads, built with clang.
pub(super) fn open_mp(bench: &Bench) -> Result<()> {
    let Some(prefix) = &bench.options.dlb else {
        row("OpenMP beside TALP", "-", "needs --dlb", "");
        return Ok(());
    };
    let team = quote(&Mpi::OpenMpi.build("team.c", "-fopenmp -DCLANG")?);
    for arguments in
        ["1000 3000 0 7000 1000", "1000 1000 3000 5000 4000", "1000 0 0 3000 3000 20000"]
    {
        let mut runs = Vec::new();
        for _ in 0..bench.options.repeats {
            bench.script(&format!(
                "ballast run -o ours.talp -- {} -np 1 --bind-to none -x OMP_NUM_THREADS=2 -x OMP_PROC_BIND=true \
                 -x DLB_ARGS='--talp --talp-openmp --talp-output-file=theirs.json' -x LD_PRELOAD={} {team} {arguments}",
                Mpi::OpenMpi.tool("mpirun"),
                quote(&prefix.join("lib/libdlb_mpi.so")),
            ))?;
            runs.push([bench.json("ours.talp")?, bench.json("theirs.json")?]);
        }
        for key in [
            "parallelEfficiency",
            "ompSerializationEfficiency",
            "ompLoadBalance",
            "ompSchedulingEfficiency",
        ] {
            let [ours, theirs] = [0, 1].map(|which| {
                let shares =
                    runs.iter().filter_map(|it| it[which]["Application"]["Global"][key].as_f64());
                plain(&shares.map(|it| 100.0 * it).collect::<Vec<_>>(), "%")
            });
            row(&format!("team {arguments}: {key}"), &ours, &theirs, "");
        }
    }
    Ok(())
}
