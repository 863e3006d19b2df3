//! `ballast tasks`: its commands, and what they have in common.

mod graph;
mod sched;

use super::{
    caller::Caller,
    complain,
    output::{self, OutputArgs, OutputFile},
};
use crate::{
    kernel::child,
    measure::member::unix_now,
    report::Format,
    tasks::{
        conductor::Settings,
        events::Log,
        live::remote::{self, Wish},
        plan::Algorithm,
        report::{self, Outcome},
    },
};
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use std::{
    env,
    fs::File,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{ExitCode, ExitStatus},
};
use tracing_subscriber::filter::LevelFilter;

#[derive(Subcommand)]
pub(super) enum TasksCommand {
    /// Run a graph of commands and malleable MPI tasks
    Run(graph::RunArgs),
    /// Work out how a graph, or one of Sched's .sim files, would run
    Simulate(graph::SimulateArgs),
    /// Schedule programs that speak Sched's protocol, until a signal comes
    Serve(sched::ServeArgs),
    /// Join several such programs into one application
    Wrap(sched::WrapArgs),
    /// Stop a task of a running graph, and give its CPUs to others
    Suspend(Named),
    /// Let a suspended task go on
    Resume(Named),
    /// Move a task to another set of CPUs
    Move {
        #[command(flatten)]
        named: Named,
        resource: String,
    },
    /// Give a malleable task so many ranks, and wait until it has them
    Resize {
        #[command(flatten)]
        named: Named,
        /// A number, or `auto` to leave it to the pool again
        #[arg(value_parser = size)]
        ranks: Size,
    },
}

#[derive(Clone)]
pub(super) struct Size(Option<u32>);

fn size(text: &str) -> Result<Size, std::num::ParseIntError> {
    (text != "auto").then(|| text.parse()).transpose().map(Size)
}

#[derive(Args)]
pub(super) struct Named {
    task: String,
    /// The process id of the `ballast tasks run` [default: your only one]
    #[arg(long, env = remote::VARIABLE, value_name = "PID")]
    run: Option<u32>,
}

/// For every command that plans.
#[derive(Args)]
struct PlanArgs {
    /// A family such as HEFT or Sufferage, with any of Energy, Mig and Dyn after it [default: Best]
    #[arg(long, short, value_name = "NAME")]
    algorithm: Option<Algorithm>,
    /// Write Sched's event log to FILE
    #[arg(long, env = "SCHED_EVENTLOG", value_name = "FILE")]
    events: Option<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

impl PlanArgs {
    fn settings(&self, settings: Settings) -> Settings {
        Settings { algorithm: self.algorithm.unwrap_or(settings.algorithm), ..settings }
    }

    /// Checks where the report goes, before there is any, and that nothing goes over the `input`.
    fn open(&self, input: &Path) -> Result<Option<OutputFile>> {
        let is_input = |it: &&Path| {
            it.canonicalize()
                .ok()
                .is_some_and(|it| input.canonicalize().is_ok_and(|input| it == input))
        };
        let outputs = [self.output.path(), self.events.as_deref()];
        ensure!(
            !outputs.iter().flatten().any(is_input),
            "{} would be overwritten: name another file for the output",
            input.display()
        );
        report::check(self.output.format())?;
        self.output.open(None)
    }

    /// Prints a report, and writes it to its file.
    fn deliver(
        &self,
        file: Option<OutputFile>,
        stream: impl Write,
        render: impl Fn(Format) -> String,
    ) -> Result<()> {
        let printed = output::print(render(self.output.printed()).as_bytes(), stream);
        file.map_or(printed, |it| it.put(render(self.output.format()).as_bytes()))
    }

    /// The same for a real run. Its exit status says whether all went well beyond its tasks.
    fn conclude(&self, file: Option<OutputFile>, outcome: &Outcome) -> ExitCode {
        let delivered = self.deliver(file, io::stderr().lock(), |it| outcome.render(it));
        let errors = outcome.trouble.iter().chain(delivered.as_ref().err()).map(complain).count();
        if let Some(signal) = outcome.interrupt {
            child::exit_like(ExitStatus::from_raw(signal as i32));
        }
        if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

/// The event log of something that starts now.
fn real_log(path: Option<&Path>) -> Result<Log> {
    let mut log = Log::default();
    log.epoch = unix_now();
    log.add(path, false).map(|()| log)
}

impl TasksCommand {
    /// Becomes the user who typed `sudo`. Gives the level and the file that Sched's variables want
    /// for Ballast's own log.
    pub(super) fn prepare(&self) -> Result<(Option<LevelFilter>, Option<File>)> {
        Caller::find()?.map_or(Ok(()), Caller::start_over)?;
        if !matches!(self, Self::Simulate(_) | Self::Serve(_) | Self::Wrap(_)) {
            return Ok((None, None));
        }
        let level =
            env::var("SCHED_LOG_PRIORITY").ok().map(|name| match &*name.trim().to_uppercase() {
                "DEBUG" => Ok(LevelFilter::DEBUG),
                "INFO" | "NOTICE" => Ok(LevelFilter::INFO),
                "WARN" => Ok(LevelFilter::WARN),
                "ERROR" | "CRIT" | "ALERT" | "FATAL" | "EMERG" => Ok(LevelFilter::ERROR),
                _ => Err(anyhow::anyhow!(
                    "SCHED_LOG_PRIORITY is {name:?}, and not DEBUG, NOTICE, WARN, ERROR or the like"
                )),
            });
        let open = |path: std::ffi::OsString| {
            File::options()
                .append(true)
                .create(true)
                .open(&path)
                .with_context(|| format!("cannot write to SCHED_LOG, {}", path.display()))
        };
        Ok((level.transpose()?, env::var_os("SCHED_LOG").map(open).transpose()?))
    }

    pub(super) fn run(self) -> Result<ExitCode> {
        let (named, wish) = match self {
            Self::Run(args) => return graph::run(&args),
            Self::Simulate(args) => return graph::simulate(&args).map(|()| ExitCode::SUCCESS),
            Self::Serve(args) => return sched::serve(&args),
            Self::Wrap(args) => return sched::wrap(&args).map(|()| ExitCode::SUCCESS),
            Self::Suspend(named) => (named, Wish::Suspend),
            Self::Resume(named) => (named, Wish::Resume),
            Self::Move { named, resource } => (named, Wish::Move(resource)),
            Self::Resize { named, ranks } => (named, Wish::Resize(ranks.0)),
        };
        remote::ask(named.run, &named.task, &wish).map(|()| ExitCode::SUCCESS)
    }
}
