//! Takes clients on the Unix socket. The kernel says who each one is (unix(7), `SO_PEERCRED`).
//!
//! One user can hold only so many connections, for only so long, and is served one at a time.

use super::{
    Agent,
    answer::{self, Peer},
    core::Stopping,
};
use crate::control::target::Target;
use anyhow::{Context, Result, ensure};
use ballast_common::{
    units::Pid,
    wire::{self, Envelope, Reply},
};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::stat::{Mode, umask},
};
use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io::{ErrorKind, Write},
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, FileTypeExt},
    },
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
/// A refusal may be logged, and anybody can earn one. So the user's next request waits this long.
const AFTER_A_REFUSAL: Duration = Duration::from_millis(50);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The bound socket. Its file is removed when this is dropped.
pub(super) struct Socket {
    listener: UnixListener,
    pub(super) path: PathBuf,
}

/// Whether there is a socket at `path` whose agent has died.
pub(super) async fn is_abandoned(path: &Path) -> bool {
    match UnixStream::connect(path).await.and_then(|stream| stream.peer_cred()) {
        Ok(listener) => listener
            .pid()
            .is_some_and(|pid| pid > 0 && Target::open(Pid(pid.cast_unsigned())).is_err()),
        Err(error) => error.kind() == ErrorKind::ConnectionRefused,
    }
}

impl Socket {
    /// Makes the socket and its directory, which are open to all users from their first moment. The
    /// umask is the whole process's, so no other thread may be making files.
    pub(super) fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            DirBuilder::new().recursive(true).mode(0o755).create(path.with_file_name(""))?;
            if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
                ensure!(
                    std::os::unix::net::UnixStream::connect(path).is_err(),
                    "another agent is listening there"
                );
                fs::remove_file(path)?;
            }
            umask(Mode::from_bits_truncate(0o111));
            Ok(Self { listener: UnixListener::bind(path)?, path: path.into() })
        };
        let own = umask(Mode::empty());
        let bound = bind();
        umask(own);
        bound.with_context(|| format!("cannot listen at {}", path.display()))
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
        "the agent is Ballast {VERSION}, with protocol {} and not {protocol}: use the same version",
        wire::PROTOCOL,
    );
    serde_json::from_value(request).with_context(|| {
        format!(
            "the agent is Ballast {VERSION}, and does not know this request: use the same version"
        )
    })
}

async fn converse(
    mut stream: UnixStream,
    peer: Peer,
    agent: Arc<Agent>,
    turn: &Mutex<()>,
) -> Result<()> {
    let request = timeout(TIME_LIMIT, read_request(&mut stream)).await?;
    let _turn = turn.lock().await;
    // A client that has given up, as on a frozen agent, takes it that its order was not carried out.
    ensure!(
        poll(&mut [PollFd::new(stream.as_fd(), PollFlags::empty())], 0_u8) == Ok(0),
        "it has left"
    );
    let reply = tokio::task::spawn_blocking(move || answer::answer(&agent, peer, request?)).await?;
    let is_refused = reply.is_err();
    let reply = reply.or_else(|error| {
        let reason = || Reply::<()>::Refused(format!("{error:#}"));
        wire::frame(&if error.is::<Stopping>() { Reply::Busy } else { reason() })
    })?;
    let sent = timeout(TIME_LIMIT, stream.write_all(&reply)).await;
    drop(stream);
    if is_refused {
        tokio::time::sleep(AFTER_A_REFUSAL).await;
    }
    Ok(sent??)
}
