//! `ballast tasks run` and `simulate`.

use super::{PlanArgs, real_log, sched::ConfigArgs};
use crate::{
    cli::{complain, launch::Launch, mask, output::OutputFile, preload},
    cpus::CpuSet,
    kernel::sched,
    tasks::{
        conductor::Settings,
        events::Log,
        graph::{Graph, Machine, profile::Profile},
        host, live,
        model::Workload,
        plan::Algorithm,
        pool::launch,
        report::{self, Outcome},
        sched::{profiles::Profiles, sim},
        simulate::{self, lower_bound},
        source::Source,
    },
};
use anyhow::{Context, Result, ensure};
use ballast_common::{hints::MAX_RANKS, order::Order};
use clap::{Args, value_parser};
use std::{
    env,
    ffi::OsString,
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    process::ExitCode,
};

#[derive(Args)]
struct GraphArgs {
    /// The CPUs for a graph that names none [default: those that are free for you]
    #[arg(long, value_name = "CPUS")]
    cpus: Option<CpuSet>,
    /// The size of the pool for malleable tasks [default: Slurm's tasks, or one rank for each CPU]
    #[arg(long, short = 'n', value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// Where measured times are kept [default: FILE.times]
    #[arg(long, value_name = "PATH")]
    times: Option<PathBuf>,
}

#[derive(Args)]
pub(in crate::cli) struct RunArgs {
    /// The graph: TOML, or DTG's JSON if it is named *.json
    file: PathBuf,
    #[command(flatten)]
    graph: GraphArgs,
    /// What starts the pool, given `-n RANKS` and a command [default: the mpiexec of the tasks' MPI]
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    launcher: Option<String>,
    /// Where the pool's ranks reach this process [default: loopback, or any address if they may be on other nodes]
    #[arg(long, value_name = "ADDR")]
    listen: Option<IpAddr>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    plan: PlanArgs,
}

#[derive(Args)]
pub(in crate::cli) struct SimulateArgs {
    /// A graph, or one of Sched's files if it is named *.sim [default: `SCHED_SIMFILE`, or as configured]
    file: Option<PathBuf>,
    /// Tabulate every algorithm, beside a lower bound
    #[arg(long, conflicts_with_all = ["algorithm", "events", "simulation_log"])]
    compare: bool,
    #[command(flatten)]
    graph: GraphArgs,
    #[command(flatten)]
    plan: PlanArgs,
    #[command(flatten)]
    config: ConfigArgs,
    /// Write Sched's simulation log to FILE
    #[arg(long, env = "SCHED_SIMLOG", value_name = "FILE")]
    simulation_log: Option<PathBuf>,
}

impl GraphArgs {
    /// `limit` has the CPUs that may be used. A simulation has none.
    fn machine(&self, limit: Option<CpuSet>, launcher: &[String]) -> Result<Machine> {
        let own = sched::affinity(sched::SELF)?;
        let owned =
            || mask::give(&Order::List).unwrap_or_default().iter().map(|it| &it.owns).collect();
        let cpus = self
            .cpus
            .clone()
            .or_else(|| Some(&own - &owned()).filter(|it| !it.is_empty()))
            .unwrap_or(own);
        if let Some(limit) = &limit {
            ensure!(
                cpus.is_subset(limit),
                "--cpus has {}, and this run may use only {}",
                (&cpus - limit).named(),
                limit.named()
            );
        }
        let (words, variable) =
            (launcher.iter().map(OsString::from).collect::<Vec<_>>(), |name: &str| {
                env::var(name).ok()
            });
        let launch = Launch::new(&words, &variable);
        let ranks = self
            .ranks
            .or(launch.number("SLURM_NTASKS"))
            .unwrap_or(cpus.len().try_into()?)
            .min(MAX_RANKS);
        Ok(Machine { cpus, limit, ranks, is_local: launch.is_local() })
    }

    fn profile(&self, file: &Path) -> Result<Profile> {
        Profile::read(&self.times.clone().unwrap_or(file.with_added_extension("times")))
    }
}

pub(super) fn run(args: &RunArgs) -> Result<ExitCode> {
    ensure!(
        !is_sim(&args.file),
        "a .sim file has no commands to run: see `ballast tasks simulate`"
    );
    let launcher = shlex::split(args.launcher.as_deref().unwrap_or_default())
        .context("--launcher has an open quote")?;
    live::remote::delegate();
    let own = sched::affinity(sched::SELF)?;
    let (machine, mut profile) =
        (args.graph.machine(Some(own.clone()), &launcher)?, args.graph.profile(&args.file)?);
    let (graph, file) = (Graph::read(&args.file, &machine, &profile)?, args.plan.open(&args.file)?);
    let Machine { cpus, ranks, is_local, .. } = machine;
    let pool = launch::Options {
        ranks,
        launcher,
        is_local,
        cpus,
        listen: args.listen,
        library: preload::library(),
    };
    let options = live::Options {
        shared_cpus: args.graph.cpus.clone().unwrap_or(own.clone()),
        cpus: own,
        pool,
        is_quiet: args.quiet,
        give: |it| mask::give(it).map(drop),
    };
    let (settings, log) =
        (args.plan.settings(Settings::default()), real_log(args.plan.events.as_deref())?);
    let mut outcome =
        host::block_on(async |host| live::run(host, &graph, &options, settings, log).await)?;
    outcome.notes.extend(graph.notes.iter().cloned());
    if graph.tasks.iter().any(|it| it.is_guess) {
        outcome.notes.push("Some tasks had no time yet, so there is no plan to compare with. Those that finished have one now.".into());
    }
    profile.learn(&outcome.history, &graph.digests);
    let saved = OutputFile::replace(
        &profile.path,
        (serde_json::to_string_pretty(&profile)? + "\n").as_bytes(),
    );
    drop(saved.context("the measured times are not kept: see --times").inspect_err(complain));
    let status = args.plan.conclude(file, &outcome);
    Ok(if outcome.history.has_succeeded() { status } else { ExitCode::FAILURE })
}

fn is_sim(file: &Path) -> bool {
    file.extension().is_some_and(|it| it.eq_ignore_ascii_case("sim"))
}

/// The file that is meant, what it holds, how it is planned, and what was assumed.
fn load(args: &SimulateArgs) -> Result<(PathBuf, Workload, Settings, Vec<String>)> {
    if let Some(file) = args.file.as_ref().filter(|it| !is_sim(it)) {
        let graph = Graph::read(file, &args.graph.machine(None, &[])?, &args.graph.profile(file)?)?;
        return Ok((
            file.clone(),
            graph.workload()?,
            Settings { stops_by_timer: true, ..Settings::default() },
            graph.notes,
        ));
    }
    let config = args.config.read()?;
    let file = args
        .file
        .clone()
        .or(env::var_os("SCHED_SIMFILE").map(PathBuf::from))
        .or(config.simulation_file.clone());
    let (file, mut profiles) = (file.context("name a file to simulate")?, Profiles::new(&config)?);
    ensure!(
        !profiles.is_guessing(),
        "{} has no taskloadermspath: say where the profiles are, there or with --profiles",
        config.path.display()
    );
    let workload = sim::read(&Source::read(&file)?, &mut profiles)?;
    Ok((file, workload, config.settings(), profiles.note().into_iter().collect()))
}

pub(super) fn simulate(args: &SimulateArgs) -> Result<()> {
    let (subject, workload, settings, notes) = load(args)?;
    let (file, settings) = (args.plan.open(&subject)?, args.plan.settings(settings));
    let bound = lower_bound(&workload, &settings);
    let outcome = |algorithm, log| {
        let history =
            simulate::simulate(&workload, &Settings { algorithm, ..settings.clone() }, log)?;
        anyhow::Ok(Outcome::simulated(&subject, history, bound, notes.clone()))
    };
    if args.compare {
        let outcomes = crate::in_parallel(&Algorithm::all(), |it| outcome(*it, Log::default()));
        let outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
        return args.plan.deliver(file, io::stdout().lock(), |it| report::compare(&outcomes, it));
    }
    let mut log = Log::default();
    log.add(args.plan.events.as_deref(), false)?;
    log.add(args.simulation_log.as_deref(), true)?;
    let outcome = outcome(settings.algorithm, log)?;
    args.plan.deliver(file, io::stdout().lock(), |it| outcome.render(it))
}
