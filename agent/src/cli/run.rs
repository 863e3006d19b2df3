//! `ballast run`: the engine, embedded, for one command and its descendants.

use super::{caller::Caller, complain, output::OutputArgs, signals::Signals};
use crate::{
    engine::{Engine, Options},
    kernel::{self, child},
    measure::{follow::Probing, worlds},
    record::{CpuTimes, Outcome, Record},
};
use anyhow::{Context, Result};
use ballast_common::units::{Nanos, Pid};
use clap::{Args, ValueHint};
use nix::sys::{
    prctl,
    resource::{UsageWho, getrusage},
    time::{TimeVal, TimeValLike},
};
use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode, ExitStatus},
};

// The statuses that `env` and `timeout` use.
pub(super) const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A sample costs up to 14 µs in a virtual machine, and nearly all of that is the interrupt. So this
/// takes at most 0.9% from ranks that all wait for each other.
const SAMPLES_PER_SECOND: u32 = 625;

#[derive(Args)]
pub(super) struct RunArgs {
    /// Time and count every MPI call with probes, at some microseconds a call
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    output: OutputArgs,
    /// The command and its arguments, usually an mpirun line
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &RunArgs) -> Result<ExitCode> {
    let caller = Caller::find()?;
    let file = args.output.open(caller.as_ref())?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    if let Some(caller) = &caller {
        caller.restore_environment(&mut command);
    }
    child::inherit_present_state(&mut command, caller.map(|caller| caller.credentials))?;

    let signals = Signals::take()?;
    // Processes that outlive their parents stay in the tree that is measured.
    prctl::set_child_subreaper(true)?;
    let mut engine = Engine::start(Options {
        tree_root: Some(Pid(std::process::id())),
        probing: if args.exact { Probing::Exact } else { Probing::Window },
        samples_per_second: SAMPLES_PER_SECOND,
    })?;
    let start = kernel::now();
    let pid = match command.spawn() {
        Ok(child) => child.id(),
        Err(error) => {
            let status =
                if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
            complain(
                &anyhow::Error::new(error)
                    .context(format!("cannot run {}", args.command[0].display())),
            );
            return Ok(status.into());
        }
    };

    kernel::hurry();
    // From here on, nothing that goes wrong may end the job or hide its status.
    let mut health = Ok(());
    let status = loop {
        health = health.and_then(|()| engine.work_until(signals.fd()));
        if let Some(status) = signals.handle(pid)? {
            break status;
        }
    };
    let delivered =
        health.and_then(|()| record(&mut engine, args, start, status)).and_then(|record| {
            let printed = args.output.print(&record, io::stderr().lock());
            file.map_or(Ok(()), |file| file.write(&record)).and(printed)
        });
    engine.abandon();
    match delivered.inspect_err(complain) {
        Err(_) if status.success() => Ok(OWN_FAILURE.into()),
        _ => child::exit_like(status),
    }
}

fn record(engine: &mut Engine, args: &RunArgs, start: Nanos, status: ExitStatus) -> Result<Record> {
    let elapsed_ns = kernel::now() - start;
    // A launcher that aborts a job may exit before the ranks that it killed.
    engine.work_while_running(Nanos::millis(100))?;
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let nanos = |time: TimeVal| Nanos(time.num_nanoseconds().cast_unsigned());
    let mut members: Vec<_> =
        engine.running().context("cannot read the counters")?.cloned().collect();
    members.append(&mut engine.ended);
    Ok(Record {
        command: args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
        start_unix_ns: engine.node.boot_unix + start,
        elapsed_ns,
        outcome: status.code().map(Outcome::Exit).or(status.signal().map(Outcome::Signal)),
        cpu: Some(CpuTimes {
            user_ns: nanos(usage.user_time()),
            system_ns: nanos(usage.system_time()),
        }),
        drops: engine.drops()?,
        problems: engine.problems.iter().cloned().collect(),
        worlds: worlds::assemble(&members, &engine.node),
    })
}
