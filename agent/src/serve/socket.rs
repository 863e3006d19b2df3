//! Takes clients on the Unix socket. The kernel says who each one is (unix(7), `SO_PEERCRED`).
//!
//! One user can hold only so many connections, for only so long, and is served one at a time.

use super::{
    Agent,
    answer::{self, Peer},
};
use anyhow::{Context, Result, ensure};
use ballast_common::wire::{self, Envelope, Reply};
use std::{
    collections::HashMap,
    fs::{self, DirBuilder, Permissions},
    io::Write,
    os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Mutex,
    time::timeout,
};

const MAX_CONNECTIONS_PER_USER: usize = 32;
/// To send a request, and again to read the reply.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The bound socket. Its file is removed when this is dropped.
pub(super) struct Socket {
    listener: UnixListener,
    pub(super) path: PathBuf,
}

/// Makes the directory of the socket at `path`, which has other files of the agent's too.
pub(super) fn make_room(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o755).create(path.with_file_name(""));
    made.with_context(|| format!("cannot listen on {}", path.display()))
}

impl Socket {
    pub(super) fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
                ensure!(
                    std::os::unix::net::UnixStream::connect(path).is_err(),
                    "another agent is listening there"
                );
                fs::remove_file(path)?;
            }
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            Ok(Self { listener, path: path.into() })
        };
        bind().with_context(|| format!("cannot listen at {}", path.display()))
    }

    pub(super) async fn serve(&self, agent: &Arc<Agent>) {
        // Each connection holds its user's turn, so the count of references is theirs plus one.
        let mut turns = HashMap::<u32, Arc<Mutex<()>>>::new();
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(credentials) = stream.peer_cred() else { continue };
            let peer = Peer { uid: credentials.uid(), pid: credentials.pid() };
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            let turn = turns.entry(peer.uid).or_default();
            if Arc::strong_count(turn) <= MAX_CONNECTIONS_PER_USER {
                let (agent, turn) = (Arc::clone(agent), Arc::clone(turn));
                tokio::spawn(async move {
                    if let Err(error) = converse(stream, peer, agent, &turn).await {
                        tracing::debug!("a client of user {}: {error:#}", peer.uid);
                    }
                });
            } else if let (Ok(mut stream), Ok(busy)) =
                (stream.into_std(), wire::frame(&Reply::<()>::Busy))
            {
                drop(stream.write(&busy));
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

async fn read_request(stream: &mut UnixStream) -> Result<wire::Request> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix).await?;
    let mut bytes = wire::buffer(prefix, wire::MAX_REQUEST_BYTES)?;
    stream.read_exact(&mut bytes).await?;
    let Envelope::<serde_json::Value> { protocol, request } = serde_json::from_slice(&bytes)?;
    ensure!(
        protocol == wire::PROTOCOL,
        "the agent is Ballast {}, with protocol {} and not {protocol}: use the same version",
        env!("CARGO_PKG_VERSION"),
        wire::PROTOCOL,
    );
    Ok(serde_json::from_value(request)?)
}

async fn converse(
    mut stream: UnixStream,
    peer: Peer,
    agent: Arc<Agent>,
    turn: &Mutex<()>,
) -> Result<()> {
    let request = timeout(TIME_LIMIT, read_request(&mut stream)).await?;
    let _turn = turn.lock().await;
    let reply = tokio::task::spawn_blocking(move || answer::answer(&agent, peer, request?)).await?;
    let reply = reply.or_else(|error| wire::frame(&Reply::<()>::Refused(format!("{error:#}"))))?;
    Ok(timeout(TIME_LIMIT, stream.write_all(&reply)).await??)
}
