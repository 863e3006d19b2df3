//! `dlb_taskset`: shows and changes masks through DROM.

use anyhow::{Context, Result, bail, ensure};
use ballast_common::{cpus::CpuSet, units::Pid};
use ballast_ffi::{drom, launch::launch};
use clap::{ArgGroup, Parser};
use std::{ffi::OsString, process::ExitCode};

/// Show or change the CPUs of processes that use Ballast's DLB library, and of ranks that its agent knows
#[derive(Parser)]
#[command(name = "dlb_taskset", version, disable_version_flag = true)]
#[command(group = ArgGroup::new("action").required(true).args(["list", "set", "remove"]))]
struct Arguments {
    /// List each process with its CPUs
    #[arg(short, long)]
    list: bool,
    /// Give these CPUs to the process, or to the command: 0,5-7 or 0xe1 or 0b11100001
    #[arg(short, long, visible_short_alias = 'c', visible_alias = "cpus", value_name = "CPUS")]
    set: Option<CpuSet>,
    /// Take these CPUs from the process, or from all
    #[arg(short, long, value_name = "CPUS")]
    remove: Option<CpuSet>,
    /// The process
    #[arg(short, long, conflicts_with = "command", value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Give stolen CPUs back afterwards
    #[arg(short, long)]
    borrow: bool,
    /// Not supported
    #[arg(short, long)]
    free_to_slurm: bool,
    /// Print the version
    #[arg(short = 'v', long, action = clap::ArgAction::Version)]
    version: (),
    /// A command to run on the CPUs of --set
    #[arg(trailing_var_arg = true, requires = "set")]
    command: Vec<OsString>,
}

fn act(Arguments { set, remove, pid, borrow, .. }: &Arguments) -> Result<()> {
    let flags = if *borrow { drom::RETURN_STOLEN } else { 0 };
    ensure!(set.is_none() || pid.is_some(), "--set needs --pid, or a command");
    for pid in pid.map_or_else(drom::processes, |pid| Ok(vec![Pid(pid)]))? {
        let about = || format!("process {pid}");
        let (old, _) = drom::mask_of(pid, 0).with_context(about)?;
        match set.clone().or(remove.as_ref().map(|cpus| &old - cpus)) {
            None => println!("PID {pid}'s current affinity list: [{old}]"),
            Some(new) if remove.is_some() && new == old => {}
            Some(new) if new.is_empty() => bail!("process {pid} would have no CPU left"),
            Some(new) => {
                drom::set_mask(pid, &new, flags).with_context(about)?;
                println!("PID {pid}'s affinity set to: [{new}]");
            }
        }
    }
    Ok(())
}

fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        !arguments.free_to_slurm,
        "--free-to-slurm needs a Slurm that Ballast does not support"
    );
    if let Some(cpus) = arguments.set.clone().filter(|_| !arguments.command.is_empty()) {
        let flags = drom::STEAL | if arguments.borrow { drom::RETURN_STOLEN } else { 0 };
        bail!("{}", launch(&arguments.command, Some((cpus, flags))));
    }
    drom::attach()?;
    let result = act(arguments);
    drom::detach()?;
    result
}

fn main() -> ExitCode {
    run(&Arguments::parse()).map_or_else(
        |error| {
            eprintln!("dlb_taskset: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
