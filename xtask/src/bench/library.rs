//! The DLB library beside DLB's own. Each program is built once, and loads one or the other.

use super::{
    Bench, field,
    lending::{BEYOND, GIVES_WAY, TABLE, built, elapsed, rounds},
    quote, row,
    statistics::{plain, slowdowns, speedup, spread},
};
use anyhow::Result;
use std::path::PathBuf;
use xtask::{dist, mpi::Mpi};

/// Where Ballast's is installed, and DLB's if there is one.
struct Prefixes([Option<PathBuf>; 2]);

impl Prefixes {
    fn new(bench: &Bench) -> Result<(Self, String)> {
        let own = xtask::target().join("prefix");
        dist::install(bench.shell, &bench.ballast, &own)?;
        let flags = format!("-ldlb_mpi -I{0}/include -L{0}/lib", own.display());
        Ok((Self([Some(own), bench.options.dlb.clone()]), flags))
    }

    /// `script` under each, with its tools on the PATH.
    fn each(&self, script: &str) -> [String; 2] {
        let under = |prefix| {
            format!("export PATH={prefix}/bin:$PATH LD_LIBRARY_PATH={prefix}/lib\n{script}")
        };
        self.0.each_ref().map(|prefix| prefix.as_deref().map(quote).map(under).unwrap_or_default())
    }
}

pub(super) fn calls(bench: &Bench) -> Result<()> {
    let (prefixes, flags) = Prefixes::new(bench)?;
    let talp = "-x DLB_ARGS='--talp --talp-summary=none'";
    let hot = quote(&Mpi::OpenMpi.build("dlb/hot.c", &flags)?);
    let scripts = prefixes.each(&format!("{} {talp} {hot}", Mpi::OpenMpi.launcher(1)));
    for (what, name, base) in [
        ("Added to each MPI call", "wrapped", Some("bare")),
        ("Region start and stop", "region", None),
        ("LendCpu and ReclaimCpu", "loan", None),
    ] {
        let time = |output: &str| {
            Ok(field(output, "hot ", name)?
                - base.map_or(Ok(0.0), |it| field(output, "hot ", it))?)
        };
        let [own, dlb] = rounds(bench, &scripts, time)?;
        row(what, &plain(&own, "ns"), &plain(&dlb, "ns"), "at most half");
    }

    let (launcher, chatter) =
        (Mpi::OpenMpi.launcher(2), quote(&Mpi::OpenMpi.build("chatter.c", "")?));
    for arguments in ["pingpong 1000000 0", "allreduce 1000000 0"] {
        let [own, dlb] = prefixes
            .each(&format!("{launcher} {talp} -x LD_PRELOAD=libdlb_mpi.so {chatter} {arguments}"));
        let scripts = [format!("{launcher} {chatter} {arguments}"), own, dlb];
        let [bare, own, dlb] =
            rounds(bench, &scripts, |output| field(output, "round ", "mean_ns"))?;
        let [own, dlb] = [own, dlb].map(|it| spread(&slowdowns(&it, &bare), "%"));
        row(&format!("chatter {arguments}, timed"), &own, &dlb, "");
    }
    Ok(())
}

/// `skew -DWITH_DLB`, under each compiler's runtime.
pub(super) fn skew(bench: &Bench) -> Result<()> {
    let ((prefixes, flags), launcher) = (Prefixes::new(bench)?, Mpi::OpenMpi.launcher(2));
    let lending = format!("env -u OMP_NUM_THREADS {launcher} {GIVES_WAY} -x DLB_ARGS=--lewi");
    for (arguments, ..) in TABLE.iter().chain(&BEYOND[1..]) {
        for (compiler, choice) in [("GCC", ""), ("clang", "-DCLANG")] {
            let program = built(Mpi::OpenMpi, &format!("{choice} -DWITH_DLB {flags}"), arguments)?;
            let places = "-x OMP_PROC_BIND=true -x OMP_PLACES=threads";
            let [own, dlb] = prefixes.each(&format!("{lending} {places} dlb_run {program}"));
            let scripts =
                [format!("{launcher} {}", built(Mpi::OpenMpi, choice, arguments)?), own, dlb];
            let [pinned, own, dlb] = rounds(bench, &scripts, elapsed)?;
            row(
                &format!("skew {arguments}, {compiler}"),
                &speedup(&own, &pinned),
                &speedup(&dlb, &pinned),
                "DLB's best",
            );
        }
    }
    Ok(())
}
