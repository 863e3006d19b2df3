//! `cargo xtask`: set-up, the demo, tests, guests and benchmarks.

mod bench;
mod chaos;
mod checks;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;
use xtask::{
    guest::Guest,
    kernels::Kernel,
    mpi::{self, Mpi},
    setup,
};

/// Sets up, tests and benchmarks Ballast. Each task first installs what it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what building Ballast needs
    Setup,
    /// Build Ballast, and measure an uneven MPI program with it
    Demo,
    /// Run the formatters, the linters and the tests
    Test {
        /// Run only the tests whose names contain one of these, and no linters
        filters: Vec<String>,
        /// Run the tests that take too long for the rest, in their place
        #[arg(long)]
        long: bool,
    },
    /// Boot an emulated 8-CPU guest on this machine's files, with `ballast` on its PATH
    Vm {
        /// The kernel series
        #[arg(long, default_value = "6.1")]
        kernel: Kernel,
        /// What to run there [default: a shell]
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Stop, freeze and kill the agent at random in a guest, and check that nothing comes to harm
    Chaos(chaos::Options),
    /// Build a .deb, an .rpm and a tarball in target/dist
    Dist,
    /// Measure what Ballast costs and how right it is
    Bench(bench::Options),
}

fn main() -> Result<()> {
    let shell = xtask::shell()?;
    match Task::parse() {
        Task::Setup => setup::basics(&shell),
        Task::Demo => demo(&shell),
        Task::Test { filters, long } => checks::all(&shell, &filters, long),
        Task::Vm { kernel, command } => vm(&shell, kernel, &command),
        Task::Chaos(options) => chaos::run(&shell, &options),
        Task::Dist => dist(&shell),
        Task::Bench(options) => bench::run(&shell, &options),
    }
}

fn demo(shell: &Shell) -> Result<()> {
    setup::basics(shell)?;
    let (ballast, skew) = (xtask::build_ballast()?, Mpi::OpenMpi.build("skew.c", "-fopenmp")?);
    shell.change_dir(skew.with_file_name(""));
    let job = [
        &Mpi::OpenMpi.tool("mpirun"),
        "-np",
        "2",
        "--oversubscribe",
        "./skew",
        "40",
        "100000",
        "80",
        "4",
        "fixed",
    ];
    Ok(xtask::as_root(shell, ballast).args(["run", "--"]).args(job).envs(mpi::ENVIRONMENT).run()?)
}

fn dist(shell: &Shell) -> Result<()> {
    setup::basics(shell)?;
    xtask::dist::tools(shell)?;
    for package in xtask::dist::build(shell, &xtask::build_ballast()?)? {
        println!("{}", package.display());
    }
    println!("{}", xtask::tarball::build(shell)?.display());
    Ok(())
}

fn vm(shell: &Shell, kernel: Kernel, command: &[String]) -> Result<()> {
    setup::basics(shell)?;
    kernel.fetch(shell)?;
    let binaries = xtask::build_ballast()?.with_file_name("");
    let command = if command.is_empty() {
        "bash".into()
    } else {
        shlex::try_join(command.iter().map(String::as_str))?
    };
    let here = std::env::current_dir()?;
    let [binaries, here] = [&binaries, &here].map(|path| path.to_string_lossy());
    let script = format!(
        "PATH={}:$PATH\ncd {}\n{command}\n",
        shlex::try_quote(&binaries)?,
        shlex::try_quote(&here)?
    );
    Guest { kernel, exchange: &shell.create_dir(xtask::target().join("exchange"))?, limit: None }
        .run(&script)
}
