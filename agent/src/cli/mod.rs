//! The command line.

mod caller;
mod cluster;
mod doctor;
mod drawing;
mod launch;
mod manual;
mod mask;
mod observer;
mod output;
mod place;
mod preload;
mod run;
mod signals;
mod steer;
mod tasks;
mod top;

use crate::{
    control::guard,
    record::{self, merge::merge},
    report::{jobs, prometheus, words::count},
    serve::{self, config::Source},
};
use anyhow::Result;
use ballast_common::{
    client,
    order::{Order, Outcome, Scheduler},
    wire::Request,
};
use clap::{Args, CommandFactory, Parser, Subcommand};
use output::OutputArgs;
use std::{io::Write, path::PathBuf, process::ExitCode};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::{self, writer::BoxMakeWriter},
    prelude::*,
};

/// Shows how much of an unmodified MPI job's CPU time goes to waiting, and puts that time to use.
#[derive(Parser)]
#[command(name = "ballast", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much of Ballast's own log to show [default: info for the agent, and else warn]
    #[arg(long, global = true, env = "BALLAST_LOG", value_name = "LEVEL")]
    log: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command, and report where its MPI ranks' time went
    Run(run::RunArgs),
    /// Make one report of a job, from the agent, from records or from Prometheus
    Report(ReportArgs),
    /// List the running and finished jobs that the agent knows
    Jobs {
        /// Show this many finished jobs
        #[arg(long, short = 'n', default_value_t = 20, value_name = "N")]
        last: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch the running jobs, their ranks and threads, and the CPUs
    Top,
    /// Show which CPUs a placement policy gives to each rank
    Place(place::PlaceArgs),
    /// Measure every MPI job on this node, and serve the figures
    Agent {
        /// Read the configuration from FILE [default: /etc/ballast/agent.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        #[command(flatten)]
        overrides: serve::Overrides,
    },
    /// Show and change the CPUs that processes run on and own
    #[command(subcommand)]
    Mask(mask::MaskCommand),
    /// Turn lending on or off for a running job, with the threads that it has
    Lend {
        #[arg(value_parser = ["on", "off"])]
        state: String,
        /// Its id, as `ballast jobs` shows it
        job: String,
        #[command(flatten)]
        scheduler: steer::SchedulerArg,
    },
    /// Plan, simulate and run graphs of tasks
    #[command(subcommand)]
    Tasks(tasks::TasksCommand),
    /// Look after a journal, for as long as it holds anything
    #[command(hide = true)]
    Guard {
        journal: PathBuf,
        /// Only undo the loans that it holds
        #[arg(long)]
        once: bool,
    },
    /// Try each kernel feature and privilege that Ballast needs
    Doctor,
    /// Print this node's part of a run, for the `ballast run` on another node
    #[command(hide = true)]
    Part { id: String },
    /// Write the man pages and shell completions, for a package
    #[command(hide = true)]
    Manual { share: PathBuf },
}

#[derive(Args)]
struct ReportArgs {
    /// Records, such as one from each node, or a job's id
    #[arg(required = true, value_name = "JOB|FILE")]
    sources: Vec<PathBuf>,
    /// Get the job from the Prometheus at URL, and not from this node's agent
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

fn report(args: &ReportArgs) -> Result<()> {
    let read = |source: &PathBuf| {
        let is_id = |text: &&str| {
            !source.is_file() && text.rsplit(':').next().is_some_and(|id| !id.contains(['/', '.']))
        };
        match (&args.prometheus, source.to_str().filter(is_id)) {
            (Some(url), _) => prometheus::fetch(url, &source.to_string_lossy()),
            (None, Some(job)) => client::ask(&Request::Job(job.into()))
                .map_err(|it| it.context(format!("there is no file {job}"))),
            (None, None) => record::file::read(source),
        }
    };
    let parts: Result<_> = crate::in_parallel(&args.sources, read).into_iter().collect();
    // The process is about to end, and a large record takes long to free.
    let record = std::mem::ManuallyDrop::new(merge(parts?));
    match args.output.open(caller::Caller::find()?.as_ref())? {
        Some(file) => file.write(&record),
        None => args.output.print(&record, std::io::stdout().lock()),
    }
}

fn list_jobs(last: usize, json: bool) -> Result<()> {
    let lines: Vec<jobs::JobLine> = client::ask(&Request::Jobs(last))?;
    let text =
        if json { serde_json::to_string_pretty(&lines)? + "\n" } else { jobs::table(&lines) };
    output::print(text.as_bytes(), std::io::stdout().lock())
}

fn lend(job: String, on: bool, scheduler: Scheduler) -> Result<()> {
    let Outcome { lines, .. } = client::ask(&Request::Steer(Order::Lend { job, on, scheduler }))?;
    let text = format!(
        "Lending is {} for {} on this node.\n",
        if on { "on" } else { "off" },
        count(lines.len(), "rank")
    );
    output::print(text.as_bytes(), std::io::stdout().lock())
}

fn complain(error: &anyhow::Error) {
    // A log on a full disk must not cost the job its exit status.
    let _ = writeln!(std::io::stderr(), "ballast: {error:#}");
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let Cli { command, log } = Cli::parse();
    let wanted = if let Command::Tasks(it) = &command { it.prepare() } else { Ok((None, None)) };
    let Ok((level, file)) = wanted.inspect_err(complain) else { return ExitCode::FAILURE };
    let writer = file.map_or(BoxMakeWriter::new(std::io::stderr), BoxMakeWriter::new);
    let level = log.or(level).unwrap_or(if let Command::Agent { .. } = command {
        LevelFilter::INFO
    } else {
        LevelFilter::WARN
    });
    let levels =
        Targets::new().with_target("ballast", level).with_default(level.min(LevelFilter::WARN));
    tracing_subscriber::registry()
        .with(fmt::layer().log_internal_errors(false).with_writer(writer))
        .with(levels)
        .init();
    let result = match command {
        Command::Run(args) => {
            return run::run(&args).inspect_err(complain).unwrap_or(run::OWN_FAILURE.into());
        }
        Command::Tasks(command) => {
            return command.run().inspect_err(complain).unwrap_or(ExitCode::FAILURE);
        }
        Command::Doctor => return doctor::doctor(),
        Command::Report(args) => report(&args),
        Command::Jobs { last, json } => list_jobs(last, json),
        Command::Mask(command) => mask::mask(command),
        Command::Lend { state, job, scheduler } => lend(job, state == "on", scheduler.scheduler),
        Command::Guard { journal, once } => {
            if once {
                guard::sweep(&journal)
            } else {
                guard::run(&journal)
            }
        }
        Command::Top => top::top(),
        Command::Place(args) => place::place(&args),
        Command::Agent { config, overrides } => serve::run(Source::new(config), &overrides),
        Command::Part { id } => cluster::print_part(id),
        Command::Manual { share } => manual::write(Cli::command(), &share),
    };
    result.inspect_err(complain).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
