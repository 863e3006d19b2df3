//! `cargo xtask bench`: Ballast's cost, accuracy and gains, beside their targets and beside DLB.
//!
//! Runs with and without an observer take turns, and each ratio is of neighbouring runs, so that a
//! machine whose speed drifts still gives fair figures. Nothing else should be running.

mod accuracy;
mod agent;
mod commands;
mod cost;
mod eight;
mod graphs;
mod lending;
mod library;
mod malleable;
mod masks;
mod modules;
mod statistics;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::{
    path::PathBuf,
    time::{Duration, Instant},
};
use xshell::Shell;
use xtask::{
    mpi::{self, Mpi},
    setup,
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Also measure the DLB that is installed under PREFIX, built for Open MPI
    #[arg(long, value_name = "PREFIX")]
    dlb: Option<PathBuf>,
    /// Also plan Sched's cases, from DIR/cases/NAME/NAME.sim and the profiles in `DIR/ms_results`
    #[arg(long, value_name = "DIR", value_parser = |it: &str| std::path::absolute(it))]
    sched: Option<PathBuf>,
    /// Rounds of each cost benchmark
    #[arg(long, default_value_t = 31, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Runs of each accuracy benchmark
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Run only these [default: all]
    groups: Vec<Group>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Group {
    Hpcc,
    Chatter,
    Pauses,
    Startup,
    Sampled,
    Short,
    Exact,
    Lammps,
    Watched,
    Bystanders,
    Load,
    Churn,
    Masks,
    Skew,
    Beyond,
    Gromacs,
    Futile,
    Polling,
    Borrow,
    Guest,
    SchedExt,
    Library,
    Cooperative,
    Io,
    OpenMp,
    Commands,
    Graphs,
    Malleable,
}

/// Who watches a job.
#[derive(Clone, Copy, Default)]
struct Observers {
    /// The flags of `ballast run`, if it does.
    ballast: Option<&'static str>,
    talp: bool,
}

const NOBODY: Observers = Observers { ballast: None, talp: false };
const BALLAST: Observers = Observers { ballast: Some(""), talp: false };
const TALP: Observers = Observers { ballast: None, talp: true };

struct Bench<'a> {
    shell: &'a Shell,
    options: &'a Options,
    ballast: PathBuf,
}

/// One finished job.
struct Run {
    stdout: String,
    stderr: String,
    /// Around the whole command, Ballast included.
    outer: Duration,
    /// Around mpirun alone.
    inner: Duration,
}

impl Bench<'_> {
    /// Runs `program` on two ranks. Ballast leaves `record.json`, and TALP `talp.json`.
    fn job(&self, observers: Observers, program: &str) -> Result<Run> {
        let ballast = observers
            .ballast
            .map(|flags| format!("{} run {flags} -o record.json --", quote(&self.ballast)));
        let talp = self.options.dlb.as_ref().filter(|_| observers.talp).map(|prefix| {
            let library = quote(&prefix.join("lib/libdlb_mpi.so"));
            format!("-x DLB_ARGS='--talp --talp-output-file=talp.json' -x LD_PRELOAD={library}")
        });
        let mpirun = format!("{} {} {program}", Mpi::OpenMpi.launcher(2), talp.unwrap_or_default());
        let timed =
            format!("start=$EPOCHREALTIME; {mpirun} && echo took from=$start to=$EPOCHREALTIME");
        let words = shlex::split(&ballast.unwrap_or_default()).context("bad quoting")?;
        // The kernel takes a moment to clear away the probes of the run before.
        std::thread::sleep(Duration::from_millis(300));
        let start = Instant::now();
        let command = self.shell.cmd("env").args(words).args(["bash", "-c", &timed]);
        let output = command
            .envs(mpi::ENVIRONMENT)
            .env("LC_ALL", "C")
            .env("BALLAST_SOCKET", "no-agent")
            .ignore_status()
            .output()?;
        let (outer, stdout) = (start.elapsed(), String::from_utf8(output.stdout)?);
        ensure!(
            output.status.success(),
            "{mpirun} failed:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let inner = Duration::from_secs_f64(
            field(&stdout, "took ", "to")? - field(&stdout, "took ", "from")?,
        );
        Ok(Run { stdout, stderr: String::from_utf8(output.stderr)?, outer, inner })
    }

    /// Runs a script with `ballast` on its PATH and no agent, and gives all that it prints.
    fn script(&self, script: &str) -> Result<String> {
        std::thread::sleep(Duration::from_millis(200));
        let path =
            format!("{}:{}", self.ballast.with_file_name("").display(), std::env::var("PATH")?);
        let command = self.shell.cmd("bash").args(["-ec", &format!("exec 2>&1\n{script}")]);
        let command =
            command.envs(mpi::ENVIRONMENT).env("PATH", path).env("BALLAST_SOCKET", "no-agent");
        let output = command.ignore_status().output()?;
        let printed = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "{script} failed:\n{printed}");
        Ok(printed)
    }

    fn json(&self, file: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.shell.read_file(file)?)?)
    }
}

fn quote(path: &std::path::Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

fn field(output: &str, heading: &str, name: &str) -> Result<f64> {
    let lines = xtask::truth::lines(output, heading);
    let value = lines.first().and_then(|line| line.get(name)?.parse().ok());
    value.with_context(|| format!("the job printed no {name}:\n{output}"))
}

/// Prints one line of the table.
fn row(what: &str, ballast: &str, dlb: &str, target: &str) {
    println!("| {what:<44} | {ballast:<30} | {dlb:<28} | {target} |");
}

pub(crate) fn run(shell: &Shell, options: &Options) -> Result<()> {
    ensure!(
        xtask::is_root(),
        "the benchmarks need root: run `sudo --preserve-env=PATH,HOME cargo xtask bench`"
    );
    if let Some(library) = options.dlb.as_ref().map(|prefix| prefix.join("lib/libdlb_mpi.so")) {
        ensure!(
            library.is_absolute() && library.exists(),
            "--dlb needs an absolute path, and {}",
            library.display()
        );
    }
    setup::basics(shell)?;
    setup::test_tools(shell)?;
    let bench = Bench { shell, options, ballast: xtask::build_ballast()? };
    // Journals are in memory, as they are under /run.
    let scratch = tempfile::tempdir_in("/dev/shm")?;
    for input in ["hpccinf.txt", "slab.lammps"] {
        shell.copy_file(xtask::root().join("tests/programs").join(input), scratch.path())?;
    }
    let _inside = shell.push_dir(scratch.path());
    row("Median [spread]", "Ballast", "DLB", "Target");
    println!("|---|---|---|---|");
    let all = <Group as clap::ValueEnum>::value_variants().iter();
    all.filter(|group| options.groups.is_empty() || options.groups.contains(group)).try_for_each(
        |group| match group {
            Group::Hpcc => cost::hpcc(&bench),
            Group::Chatter => cost::chatter(&bench),
            Group::Pauses => cost::pauses(&bench),
            Group::Startup => cost::startup(&bench),
            Group::Sampled => accuracy::sampled(&bench),
            Group::Short => accuracy::short(&bench),
            Group::Exact => accuracy::exact(&bench),
            Group::Lammps => accuracy::lammps(&bench),
            Group::Watched => agent::watched(&bench),
            Group::Bystanders => agent::bystanders(&bench),
            Group::Load => agent::load(&bench),
            Group::Churn => agent::churn(&bench),
            Group::Masks => masks::all(&bench),
            Group::Skew => lending::skew(&bench, &lending::TABLE),
            Group::Beyond => lending::skew(&bench, &lending::BEYOND),
            Group::Gromacs => lending::gromacs(&bench),
            Group::Futile => lending::futile(&bench),
            Group::Polling => lending::polling(&bench),
            Group::Borrow => lending::borrow(&bench),
            Group::Guest => eight::stock(&bench),
            Group::Library => library::calls(&bench),
            Group::Cooperative => library::skew(&bench),
            Group::Io => modules::io(&bench),
            Group::OpenMp => modules::open_mp(&bench),
            Group::Commands => commands::all(&bench),
            Group::Graphs => graphs::all(&bench),
            Group::Malleable => malleable::all(&bench),
            Group::SchedExt => eight::sched_ext(&bench),
        },
    )
}
