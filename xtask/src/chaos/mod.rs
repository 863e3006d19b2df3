//! `cargo xtask chaos`: a node on which everything goes wrong, in a guest.
//!
//! This boots the guest, where the same program runs the [`storm`]. The seed fixes what is done and
//! in which order, but not the moment at which it meets the agent.

mod dice;
mod jobs;
mod mischief;
mod records;
mod storm;

use anyhow::{Context, Result};
use clap::Args;
use std::{env, path::PathBuf, time::Duration};
use xshell::{Shell, cmd};
use xtask::{guest::Guest, kernels::Kernel, mpi::Mpi, setup};

#[derive(Args)]
pub(crate) struct Options {
    /// Chooses what happens
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// End after the agent has been killed this often
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    kills: u32,
    /// The kernel series
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// Use this binary and the libraries beside it, and neither build nor install anything
    #[arg(long, value_name = "FILE")]
    ballast: Option<PathBuf>,
    /// Keep the logs in DIR [default: target/chaos/SEED]
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// This is the guest
    #[arg(long, hide = true)]
    inside: bool,
}

pub(crate) fn run(shell: &Shell, options: &Options) -> Result<()> {
    let Options { seed, kills, kernel, ballast, logs, inside } = options;
    if *inside {
        return storm::run(*seed, *kills);
    }
    let ballast = if let Some(given) = ballast {
        std::path::absolute(given)?
    } else {
        setup::basics(shell)?;
        kernel.fetch(shell)?;
        xtask::build_ballast()?
    };
    let logs = logs.clone().unwrap_or(xtask::target().join(format!("chaos/{seed}")));
    let logs = shell.create_dir(std::path::absolute(logs)?)?;
    // The guest gets copies, so that a build meanwhile changes nothing.
    let bin = shell.create_dir(logs.join("bin"))?;
    let mut programs = vec![
        (env::current_exe()?, "xtask".into()),
        (ballast.with_file_name("libdlb_mpi.so"), "libdlb_mpi.so".into()),
        (ballast, "ballast".into()),
        (Mpi::Mpich.build("steps.c", "")?, "steps".into()),
        (Mpi::OpenMpi.build("analysis.c", "-pthread")?, "analysis".into()),
    ];
    for mpi in Mpi::ALL {
        programs.push((mpi.build("steady.c", "-fopenmp")?, mpi.tool("steady")));
    }
    for (program, name) in programs {
        cmd!(shell, "install -s {program} {bin}/{name}").quiet().run()?;
    }
    let script = format!(
        "cp bin/* /usr/bin/\n. {}\nxtask chaos --inside --seed {seed} --kills {kills} >storm.log\n",
        shlex::try_quote(&xtask::root().join("tests/guests/chaos.sh").to_string_lossy())?
    );
    eprintln!("What happens is in {}", logs.join("storm.log").display());
    let limit = Some(Duration::from_mins(5 + u64::from(*kills)));
    let outcome = Guest { kernel: *kernel, exchange: &logs, limit }.run_on_four_cores(&script);
    shell.remove_path(bin)?;
    let log = shell.read_file(logs.join("storm.log")).unwrap_or_default();
    let lines: Vec<_> = log.lines().collect();
    outcome.with_context(|| {
        format!("seed {seed} failed after:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"))
    })?;
    println!("{}", lines.last().context("the guest said nothing")?);
    Ok(())
}
