//! `ballast tasks serve` and `wrap`, and the finding of Sched's configuration.

use super::{PlanArgs, real_log};
use crate::tasks::{
    events::InUse,
    host,
    sched::{config::Config, group, protocol::DEFAULT_SOCKET, serve, wrap},
};
use anyhow::Result;
use clap::Args;
use std::{path::PathBuf, process::ExitCode};

#[derive(Args)]
#[command(next_help_heading = "Sched's files")]
pub(super) struct ConfigArgs {
    /// Sched's configuration
    #[arg(long, env = "SCHED_CONFIG", default_value = "config.yml", value_name = "FILE")]
    config: PathBuf,
    /// The directory of profiles, in the place of the configuration's
    #[arg(long, value_name = "DIR")]
    profiles: Option<PathBuf>,
    /// The file of idle powers, in the place of the configuration's
    #[arg(long, value_name = "FILE")]
    idle_power: Option<PathBuf>,
}

impl ConfigArgs {
    pub(super) fn read(&self) -> Result<Config> {
        let mut config = Config::read(&self.config)?;
        config.taskloadermspath = self.profiles.clone().or(config.taskloadermspath);
        config.resourceloaderms_idle = self.idle_power.clone().or(config.resourceloaderms_idle);
        Ok(config)
    }
}

#[derive(Args)]
pub(in crate::cli) struct ServeArgs {
    /// Where to listen [default: as configured, or /tmp/sched.socket]
    #[arg(long, env = "SCHED_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    plan: PlanArgs,
    #[command(flatten)]
    config: ConfigArgs,
}

pub(super) fn serve(args: &ServeArgs) -> Result<ExitCode> {
    let (config, file) = (args.config.read()?, args.plan.open(&args.config.config)?);
    let socket =
        args.socket.clone().or(config.unixsocketpath.clone()).unwrap_or(DEFAULT_SOCKET.into());
    let (settings, log) =
        (args.plan.settings(config.settings()), || real_log(args.plan.events.as_deref()));
    let outcome =
        host::block_on(async |host| serve::serve(host, &socket, &config, settings, log).await)?;
    Ok(args.plan.conclude(file, &outcome))
}

#[derive(Args)]
pub(in crate::cli) struct WrapArgs {
    /// The group: which programs to join, and how their tasks depend on each other
    #[arg(env = "WRAP_FILE")]
    file: PathBuf,
    /// How each program is run
    #[arg(long, env = "SCHED_TASKDEF", value_name = "FILE")]
    definitions: Option<PathBuf>,
    /// Where the server listens
    #[arg(long, env = "SCHED_SOCKET", default_value = DEFAULT_SOCKET, value_name = "PATH")]
    socket: PathBuf,
    /// Where to listen for the programs [default: in a temporary directory]
    #[arg(long, env = "WRAP_SOCKET", value_name = "PATH")]
    listen: Option<PathBuf>,
    /// Write the output of program N to `PREFIX_N.out` and `.err`
    #[arg(long, env = "WRAP_LOGPREFIX", value_name = "PREFIX")]
    log_prefix: Option<PathBuf>,
    /// Log how each program ended to FILE
    #[arg(long, env = "SCHED_EVENTLOG", value_name = "FILE")]
    events: Option<PathBuf>,
}

pub(super) fn wrap(args: &WrapArgs) -> Result<()> {
    let (programs, directory) =
        (group::read(&args.file, args.definitions.as_deref())?, tempfile::tempdir()?);
    let own = args.listen.clone().unwrap_or(directory.path().join("socket"));
    let places =
        wrap::Places { server: &args.socket, own: &own, log_prefix: args.log_prefix.as_deref() };
    // One variable may be meant for both this and the server.
    let log = real_log(args.events.as_deref())
        .or_else(|it| if it.is::<InUse>() { real_log(None) } else { Err(it) })?;
    host::block_on(async |host| wrap::wrap(host, &places, programs, log).await)
}
