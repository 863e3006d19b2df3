//! Asks the node's agent.

use crate::wire::{self, Envelope, Reply, Request};
use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use std::{
    env,
    io::{ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(30);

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
        match exchange(stream, request).with_context(failure)? {
            Reply::Done(answer) => return Ok(Some(answer)),
            Reply::Refused(reason) => bail!("{reason}"),
            Reply::Busy if start.elapsed() > PATIENCE => {
                bail!("you have too many connections to the agent")
            }
            Reply::Busy => thread::sleep(Duration::from_millis(fastrand::u64(20..200))),
        }
    }
}

fn exchange<T: DeserializeOwned>(mut stream: UnixStream, request: &Request) -> Result<Reply<T>> {
    stream.set_read_timeout(Some(PATIENCE))?;
    // An agent that refuses early has closed its end, and its reason can still be read.
    drop(stream.write_all(&wire::frame(&Envelope { protocol: wire::PROTOCOL, request })?));
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix).context("it gave no answer")?;
    let mut bytes = wire::buffer(prefix, wire::MAX_REPLY_BYTES)?;
    stream.read_exact(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}
