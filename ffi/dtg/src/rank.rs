//! A rank from `MPI_Init` to `MPI_Finalize`: parked, or at its post.

use crate::{line::Line, mpi::Mpi, post::Post, watch::Watch};
use anyhow::{Context, Result};
use ballast_common::pool::{FromRank, PARKED, ToRank, VARIABLE};
use std::{env, io::Write, path::Path, sync::OnceLock};

static LINE: OnceLock<Line> = OnceLock::new();

pub(crate) fn complain(error: &anyhow::Error) {
    drop(std::io::stderr().write_all(format!("ballast: {error:#}\n").as_bytes()));
}

/// So that what a task has printed is out before those that wait for it start.
pub(crate) fn flush() {
    // SAFETY: null stands for every stream.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Ends the rank. Others may wait for it in MPI, so the runner then ends them all.
pub(crate) fn fail(error: &anyhow::Error) -> ! {
    flush();
    match LINE.get().filter(|it| it.send(&FromRank::Failed(format!("{error:#}"))).is_ok()) {
        // If it left now, the launcher would end other ranks, and they might be blamed.
        Some(line) => while line.receive(true).is_ok() {},
        None => complain(error),
    }
    // SAFETY: it only ends the process. Handlers might wait for other ranks.
    unsafe { libc::_exit(1) }
}

/// Programs that a task starts are not ranks.
fn clean_environment() {
    let preload = env::var("LD_PRELOAD").unwrap_or_default();
    // SAFETY: there is no other thread yet.
    unsafe {
        env::remove_var(VARIABLE);
        env::set_var(
            "LD_PRELOAD",
            preload
                .splitn(3, ':')
                .nth(2)
                .filter(|it| !it.contains("libdlb_mpi"))
                .unwrap_or_default(),
        );
    }
}

pub(crate) fn serve(mpi: &Path) -> Result<()> {
    let given =
        env::var(VARIABLE).with_context(|| format!("the launcher did not pass on {VARIABLE}"))?;
    let (secret, address) =
        given.split_once(' ').with_context(|| format!("{VARIABLE} is malformed"))?;
    clean_environment();
    let mpi: &Mpi = Box::leak(Box::new(Mpi::start(mpi)?));
    let (mut parked, line) = (Watch::start(PARKED)?, Line::connect(address)?);
    line.send(&FromRank::Hello {
        secret: secret.into(),
        rank: mpi.rank,
        size: mpi.size,
        pid: std::process::id(),
    })?;
    let line = LINE.get_or_init(|| line);
    loop {
        match line.receive(true)? {
            Some(ToRank::Join { gang, specs, couplings, before, layout }) => {
                drop(parked);
                let times =
                    Post::new(mpi, line, gang, &specs, couplings, before.is_some(), layout)?
                        .fill(before.as_ref())?;
                parked = Watch::start(PARKED)?;
                line.send(&FromRank::Left(times))?;
            }
            // The wait for the last rank is no task's either, and MPI's end stops the region.
            Some(ToRank::Quit) => {
                std::mem::forget(parked);
                return Mpi::end();
            }
            _ => {}
        }
    }
}
