//! The node agent: the engine on a thread of its own, and tokio for the socket, HTTP and signals.

mod answer;
pub mod config;
mod core;
mod http;
mod saver;
mod socket;

use crate::record::store::Store;
use anyhow::{Context, Result};
use ballast_common::units::Pid;
use config::{Config, Source};
use socket::Socket;
use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// How often the configuration file is looked at.
const CONFIG_INTERVAL: Duration = Duration::from_secs(2);
/// What is left of a killed agent has this long to go.
const REMAINS: Duration = Duration::from_secs(10);

/// What the command line says. It outranks the file.
#[derive(clap::Args)]
pub struct Overrides {
    /// Serve /metrics at ADDR [default: 127.0.0.1:9756]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Take clients at PATH [default: /run/ballast/agent.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Keep records in DIR [default: /var/lib/ballast]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Look only at process PID and its descendants
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    only_tree: Option<u32>,
}

/// What the agent's tasks share.
struct Agent {
    core: core::Handle,
    store: Arc<Store>,
    config: watch::Receiver<Arc<Config>>,
    tree_root: Option<Pid>,
}

/// Runs the agent until it is told to stop.
pub fn run(source: Source, overrides: &Overrides) -> Result<()> {
    crate::kernel::share_heaps();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .build()?;
    let result = runtime.block_on(serve(source, overrides));
    // A query may be caught in a file system.
    runtime.shutdown_background();
    result
}

/// Takes what only one agent can have. That comes before the kernel programs load, so clients wait
/// for those, and do not take the node for one without an agent.
///
/// An agent that is killed as it starts a guard leaves a child with copies of all its descriptors,
/// and the kernel is slow to close those of probes.
async fn claim(
    state: &Path,
    address: SocketAddr,
    path: &Path,
) -> Result<(Arc<Store>, TcpListener, Socket)> {
    let attempt = async || {
        let store = Arc::new(Store::open(state)?);
        let web = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        Ok((store, web, Socket::bind(path)?))
    };
    let (start, follows_a_death) = (Instant::now(), socket::is_abandoned(path).await);
    loop {
        match attempt().await {
            Err(_) if follows_a_death && start.elapsed() < REMAINS => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            claimed => return claimed,
        }
    }
}

async fn serve(mut source: Source, overrides: &Overrides) -> Result<()> {
    let (mut hangup, mut terminate, mut interrupt) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let first = Arc::new(source.load()?);
    crate::kernel::features::require_privilege()?;
    let tree_root = overrides.only_tree.map(Pid);
    if let Some(root) = tree_root {
        procfs::process::Process::new(root.raw())
            .ok()
            .with_context(|| format!("--only-tree: there is no process {root}"))?;
    }
    let path = overrides.socket.as_ref().unwrap_or(&first.socket);
    let state = overrides.state_dir.as_ref().unwrap_or(&first.state_dir);
    let (store, web, socket) = claim(state, overrides.listen.unwrap_or(first.listen), path).await?;
    let (configure, config) = watch::channel(Arc::clone(&first));
    let (core, mut stopped) = core::start(tree_root, path, &store, &config)?;
    tracing::info!("serving http://{}/metrics and {}", web.local_addr()?, socket.path.display());

    let agent = Arc::new(Agent { core, store, config, tree_root });
    tokio::spawn(http::serve(web, Arc::clone(&agent)));
    let mut clients = std::pin::pin!(socket.serve(&agent));
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let mut ticks = tokio::time::interval(CONFIG_INTERVAL);
    loop {
        let reload = tokio::select! {
            () = &mut clients => continue,
            _ = ticks.tick() => source.has_changed(),
            _ = hangup.recv() => true,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            failure = &mut stopped => return failure.context("the engine has crashed")?,
        };
        if reload {
            match source.load() {
                Ok(new) => {
                    if (new.listen, &new.socket, &new.state_dir)
                        != (first.listen, &first.socket, &first.state_dir)
                    {
                        tracing::warn!(
                            "listen, socket and state_dir change only when the agent is restarted"
                        );
                    }
                    configure.send_replace(Arc::new(new));
                    tracing::info!("the configuration was reloaded");
                }
                Err(error) => tracing::error!("keeping the configuration as it was: {error:#}"),
            }
        }
    }
    tracing::info!("stopping");
    agent.core.stop();
    stopped.await.context("the engine has crashed")?
}
