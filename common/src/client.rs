//! Asks the node's agent, which may be stopped, killed or replaced at any moment.
//!
//! Asking twice does no harm, so a request that the agent dies on is made again.

use crate::{
    bulletin::Bulletin,
    wire::{self, Envelope, Reply, Request},
};
use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use std::{
    env,
    io::{self, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(30);
/// An agent that is being restarted is back within this time.
pub const RESTART: Duration = Duration::from_secs(15);

/// Where the agent listens, if there is one.
pub fn socket() -> PathBuf {
    env::var_os("BALLAST_SOCKET")
        .filter(|path| !path.is_empty())
        .unwrap_or(wire::DEFAULT_SOCKET.into())
        .into()
}

/// The agent's answer. It is an error if there is no agent.
pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    ask_if_there(request)?.with_context(|| {
        format!(
            "no agent is listening at {}: start `ballast agent`, or set BALLAST_SOCKET",
            socket().display()
        )
    })
}

/// The same as [`ask`], but where an agent has run, one is given the time of a [`RESTART`] to come
/// back. `pause` lets a moment pass, and says whether to go on waiting.
pub fn ask_when_back<T: DeserializeOwned>(
    request: &Request,
    mut pause: impl FnMut(Duration) -> bool,
) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < RESTART && Bulletin::beside(&socket()).exists() {
        match ask_if_there(request)? {
            Some(answer) => return Ok(answer),
            None if pause(Duration::from_millis(100)) => {}
            None => break,
        }
    }
    ask(request)
}

/// The agent's answer, or `None` if there is no agent.
pub fn ask_if_there<T: DeserializeOwned>(request: &Request) -> Result<Option<T>> {
    ask_at(&socket(), request)
}

/// The same, of the agent at `socket`.
pub fn ask_at<T: DeserializeOwned>(socket: &Path, request: &Request) -> Result<Option<T>> {
    let (start, failure) =
        (Instant::now(), || format!("cannot ask the agent at {}", socket.display()));
    loop {
        let stream = match UnixStream::connect(socket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
            {
                return Ok(None);
            }
            stream => stream.with_context(failure)?,
        };
        let kind = |error: &anyhow::Error| error.downcast_ref().map(io::Error::kind);
        let hindrance = match exchange(stream, request) {
            Ok(Reply::Done(answer)) => return Ok(Some(answer)),
            Ok(Reply::Refused(reason)) => bail!("{reason}"),
            Ok(Reply::Busy) => anyhow!("you have too many connections to it"),
            Err(error) => match kind(&error) {
                Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                    anyhow!("it hangs up")
                }
                Some(ErrorKind::WouldBlock) => {
                    anyhow!("it gave no answer in {PATIENCE:?}: is it frozen?")
                }
                _ => return Err(error.context(failure())),
            },
        };
        if start.elapsed() >= PATIENCE {
            return Err(hindrance.context(failure()));
        }
        thread::sleep(Duration::from_millis(fastrand::u64(20..200)));
    }
}

fn exchange<T: DeserializeOwned>(mut stream: UnixStream, request: &Request) -> Result<Reply<T>> {
    stream.set_read_timeout(Some(PATIENCE))?;
    // An agent that refuses early has closed its end, and its reason can still be read.
    drop(stream.write_all(&wire::frame(&Envelope { protocol: wire::PROTOCOL, request })?));
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let mut bytes = wire::buffer(prefix, wire::MAX_REPLY_BYTES)?;
    stream.read_exact(&mut bytes)?;
    serde_json::from_slice(&bytes).context(concat!(
        "Ballast ",
        env!("CARGO_PKG_VERSION"),
        " does not understand its answer: use the version that the agent has"
    ))
}
