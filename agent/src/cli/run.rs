//! `ballast run`: runs a command as if Ballast were not there, and reports on it.

use super::{
    caller::{Caller, on_behalf},
    cluster::Cluster,
    complain,
    launch::Launch,
    observer::Choice,
    output::OutputArgs,
    preload::{self, Preload},
    signals::Signals,
    steer::{Preparation, SteerArgs},
};
use crate::{
    discover::{
        identity::{RunTag, Wishes},
        selection::Selection,
    },
    kernel::child,
    measure::member::unix_now,
    record::{CpuTimes, Outcome, Record},
};
use anyhow::{Context, Result};
use ballast_common::units::Nanos;
use clap::{Args, ValueHint};
use nix::sys::{
    prctl,
    resource::{UsageWho, getrusage},
    time::{TimeVal, TimeValLike},
};
use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Command, ExitCode, ExitStatus},
    time::Instant,
};

// The statuses that `env` and `timeout` use.
pub(super) const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Args)]
pub(super) struct RunArgs {
    /// Time and count every MPI call with probes, at some microseconds a call
    #[arg(long)]
    exact: bool,
    /// Time the calls of posix, mpiio, pnetcdf or hdf5, of all four with io, or those that a TOML file names
    #[arg(long, short, value_name = "NAME|FILE", value_hint = ValueHint::FilePath)]
    module: Vec<PathBuf>,
    #[command(flatten)]
    steer: SteerArgs,
    #[command(flatten)]
    output: OutputArgs,
    /// The command and its arguments, usually an mpirun line
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub(super) fn run(args: &RunArgs) -> Result<ExitCode> {
    crate::tasks::live::remote::delegate();
    let caller = Caller::find()?;
    let file = args.output.open(caller.as_ref())?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    if let Some(caller) = &caller {
        caller.restore_environment(&mut command);
    }
    let user = caller.map(|caller| caller.credentials);
    child::inherit_present_state(&mut command, user.clone())?;

    let (cluster, mut signals) = (Cluster::find()?, Signals::take()?);
    let modules = on_behalf(user.as_ref(), || Selection::of(&args.module))?;
    let wishes = Wishes { modules, ..args.steer.wishes(args.exact) };
    let choice = Choice::make(&wishes, args.steer.borrow, user.is_some(), &cluster)?;
    let launch = Launch::new(&args.command, &|name| std::env::var(name).ok());
    let traits = || launch.traits(user.as_ref());
    let library = preload::library().filter(|_| choice == Choice::Unprivileged);
    let (preload, variables) = library.map(|it| Preload::new(&it, &launch)).transpose()?.unzip();
    let remark =
        "with neither the agent nor root, this preloads libdlb_mpi.so to time each MPI call";
    let (mut variables, remarks) =
        (variables.unwrap_or_default(), preload.iter().map(|_| remark.into()).collect());
    if choice != Choice::Embedded && !wishes.modules.is_empty() {
        variables.push((Selection::VARIABLE, wishes.modules.value()));
    }
    let Preparation { wishes, variables, remarks } = args.steer.prepare(
        Preparation { wishes, variables, remarks },
        &launch,
        traits,
        choice != Choice::Unprivileged,
    )?;
    for remark in remarks.iter().filter(|_| cluster.speaks()) {
        let _ = writeln!(io::stderr(), "ballast: {remark}");
    }
    let (mut observer, tag) = (choice.start(&wishes, preload)?, cluster.tag(wishes));
    let uses_agents = observer.uses_agents();
    command.envs(variables).envs(uses_agents.then(|| (RunTag::VARIABLE, tag.value())));
    // Processes that outlive their parents stay in the tree that is measured.
    prctl::set_child_subreaper(true)?;
    signals.call_witness();
    let start = (unix_now(), Instant::now());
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

    // From here on, nothing that goes wrong may end the job or hide its status.
    if args.steer.borrow {
        drop(
            observer
                .borrow(pid, &signals)
                .context("nothing will be borrowed")
                .inspect_err(complain),
        );
    }
    let (status, health) = observer.wait(&mut signals, pid)?;
    let delivered = outline(args, start, status).and_then(|outline| {
        let mut measured = health.and_then(|()| observer.record(&tag, &mut signals))?;
        if uses_agents {
            // A task's earlier runs have the same tag.
            measured
                .worlds
                .retain(|world| world.ranks.iter().any(|it| it.window.end_unix_ns() > start.0));
            measured = cluster.gather(measured, &tag);
        }
        let Record { job, user: owner, allocated_cpus, drops, problems, worlds, .. } = measured;
        let own = Record { job, user: owner, allocated_cpus, drops, problems, worlds, ..outline };
        let Some(record) = cluster.meet(own, user.as_ref()) else { return Ok(()) };
        drop(args.output.print(&record, io::stderr().lock()).inspect_err(complain));
        file.map_or(Ok(()), |file| file.write(&record))
    });
    observer.abandon();
    // A report that was only to be read is not worth a job's status. A script may need the file.
    match delivered.map_err(|error| complain(&error)) {
        Err(()) if status.success() && args.output.is_file() => Ok(OWN_FAILURE.into()),
        _ => child::exit_like(status),
    }
}

/// What is known of the command without measuring it.
fn outline(
    args: &RunArgs,
    (start_unix_ns, start): (Nanos, Instant),
    status: ExitStatus,
) -> Result<Record> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let nanos = |time: TimeVal| Nanos(time.num_nanoseconds().cast_unsigned());
    Ok(Record {
        command: args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
        start_unix_ns,
        elapsed_ns: start.elapsed().into(),
        outcome: status.code().map(Outcome::Exit).or(status.signal().map(Outcome::Signal)),
        cpu: Some(CpuTimes {
            user_ns: nanos(usage.user_time()),
            system_ns: nanos(usage.system_time()),
        }),
        ..Record::default()
    })
}
