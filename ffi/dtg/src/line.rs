//! A rank's connection to the runner. Waiting on it takes no CPU.

use anyhow::{Context, Result};
use ballast_common::pool::{FromRank, ToRank};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    os::fd::AsFd,
    sync::{Mutex, PoisonError},
};

const LOST: &str = "`ballast tasks run` has gone";

pub(crate) struct Line {
    reader: Mutex<BufReader<TcpStream>>,
    writer: Mutex<TcpStream>,
}

impl Line {
    pub(crate) fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).with_context(|| {
            format!("cannot reach `ballast tasks run` at {address}: see its --listen")
        })?;
        stream.set_nodelay(true)?;
        Ok(Self {
            reader: Mutex::new(BufReader::new(stream.try_clone()?)),
            writer: Mutex::new(stream),
        })
    }

    pub(crate) fn send(&self, message: &FromRank) -> Result<()> {
        let bytes = [serde_json::to_vec(message)?, vec![0]].concat();
        self.writer.lock().unwrap_or_else(PoisonError::into_inner).write_all(&bytes).context(LOST)
    }

    /// The next message, if it has come or if this `waits`.
    pub(crate) fn receive(&self, waits: bool) -> Result<Option<ToRank>> {
        let mut reader = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let has_come = |it: &TcpStream| {
            poll(&mut [PollFd::new(it.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        };
        if !waits && reader.buffer().is_empty() && !has_come(reader.get_ref()) {
            return Ok(None);
        }
        let bytes = (&mut *reader).split(0).next().context(LOST)?.context(LOST)?;
        Ok(Some(
            serde_json::from_slice(&bytes)
                .context("`ballast` and libdtg.so are of different versions")?,
        ))
    }
}
