//! `dlb_run`: runs a command with its CPUs reserved, so that it lends and borrows those very CPUs.

use clap::Parser;
use std::{ffi::OsString, process::ExitCode};

/// Run a command with the CPUs that it starts on reserved for it in Ballast's DLB library
#[derive(Parser)]
#[command(name = "dlb_run", version, disable_version_flag = true)]
struct Arguments {
    /// Say what is run
    #[arg(long)]
    verbose: bool,
    /// Print the version
    #[arg(short = 'v', long, action = clap::ArgAction::Version)]
    version: (),
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let Arguments { verbose, command, .. } = Arguments::parse();
    if verbose {
        eprintln!("dlb_run: process {} becomes {command:?}", std::process::id());
    }
    eprintln!("dlb_run: {}", ballast_ffi::launch::launch(&command, None));
    ExitCode::FAILURE
}
