//! The command line.

mod caller;
mod doctor;
mod output;
mod run;
mod signals;

use crate::record;
use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use output::OutputArgs;
use std::{path::PathBuf, process::ExitCode};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

/// Shows how much of an MPI job's CPU time goes to waiting, without touching the job.
#[derive(Parser)]
#[command(name = "ballast", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much of Ballast's own log to show
    #[arg(long, global = true, env = "BALLAST_LOG", value_name = "LEVEL", default_value = "warn")]
    log: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command, and report where its MPI ranks' time went
    Run(run::RunArgs),
    /// Show a job record again, in any format
    Report(ReportArgs),
    /// Try each kernel feature and privilege that Ballast needs
    Doctor,
}

#[derive(Args)]
struct ReportArgs {
    /// A record written by `ballast run --output FILE.json`
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
}

fn report(args: &ReportArgs) -> Result<ExitCode> {
    let record = record::file::read(&args.file)?;
    match args.output.open(caller::Caller::find()?.as_ref())? {
        Some(file) => file.write(&record)?,
        None => args.output.print(&record, std::io::stdout().lock())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn complain(error: &anyhow::Error) {
    anstream::eprintln!("ballast: {error:#}");
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let levels =
        Targets::new().with_target("ballast", cli.log).with_default(cli.log.min(LevelFilter::WARN));
    tracing_subscriber::registry()
        .with(fmt::layer().with_writer(std::io::stderr))
        .with(levels)
        .init();
    let (result, failure) = match &cli.command {
        Command::Run(args) => (run::run(args), ExitCode::from(run::OWN_FAILURE)),
        Command::Report(args) => (report(args), ExitCode::FAILURE),
        Command::Doctor => (Ok(doctor::doctor()), ExitCode::FAILURE),
    };
    result.unwrap_or_else(|error| {
        complain(&error);
        failure
    })
}
