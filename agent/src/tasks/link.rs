//! Connections that carry messages, each ended by a NUL. All that they bring arrives in one inbox,
//! and no peer can hold up whoever sends to it.

use crate::kernel::unread;
use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use std::{
    fs,
    os::{fd::AsFd, unix::fs::FileTypeExt},
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    task::{AbortHandle, JoinHandle},
    time::{Instant, sleep},
};

const MAX_MESSAGE_BYTES: u64 = 4 << 20;
/// How long a paced message waits for the one before it to be read.
const PATIENCE: Duration = Duration::from_secs(1);

/// The usual reason why no more is heard.
pub(crate) const CLOSED: &str = "its connection has closed";

/// A message, or why there will be no more.
pub(crate) type Heard = Result<Vec<u8>>;

pub(crate) struct Inbox {
    sender: mpsc::Sender<(usize, Heard)>,
    receiver: mpsc::Receiver<(usize, Heard)>,
    links: usize,
}

/// One connection. When this is dropped, what was sent is still written, and then it closes.
pub(crate) struct Link {
    pub(crate) id: usize,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    reader: AbortHandle,
    writer: Option<JoinHandle<()>>,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(16);
        Self { sender, receiver, links: 0 }
    }

    /// The next that is heard, with the id of its link.
    pub(crate) async fn next(&mut self) -> (usize, Heard) {
        self.receiver.recv().await.expect("the inbox keeps a sender")
    }

    /// On a link that `is_paced`, a message goes out once the one before it has been read. Sched's
    /// own Python client takes one message from each read, and then waits for the next read.
    pub(crate) fn link(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + AsFd + Send + 'static,
        is_paced: bool,
    ) -> Link {
        let (id, inbox) = (self.links, self.sender.clone());
        self.links += 1;
        let gauge = is_paced.then(|| stream.as_fd().try_clone_to_owned().ok()).flatten();
        let (reader, mut writer) = tokio::io::split(stream);
        let reader = tokio::spawn(async move {
            let mut reader = BufReader::new(reader);
            loop {
                let mut bytes = Vec::new();
                drop((&mut reader).take(MAX_MESSAGE_BYTES).read_until(0, &mut bytes).await);
                let heard = match (bytes.len() as u64, bytes.pop()) {
                    (_, Some(0)) => Ok(bytes),
                    (MAX_MESSAGE_BYTES, _) => {
                        Err(anyhow!("it sent a message past the limit of 4 MiB"))
                    }
                    _ => Err(anyhow!(CLOSED)),
                };
                let is_last = heard.is_err();
                if inbox.send((id, heard)).await.is_err() || is_last {
                    break;
                }
            }
        });
        let (outgoing, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
        let writer = tokio::spawn(async move {
            while let Some(bytes) = queue.recv().await {
                let start = Instant::now();
                while gauge.as_ref().is_some_and(|it| unread::is_any(it.as_fd()))
                    && start.elapsed() < PATIENCE
                {
                    sleep(Duration::from_millis(1)).await;
                }
                if writer.write_all(&bytes).await.is_err() {
                    break;
                }
            }
        });
        Link { id, outgoing, reader: reader.abort_handle(), writer: Some(writer) }
    }
}

impl Link {
    /// A peer that has gone is noticed by reading.
    pub(crate) fn send_bytes(&self, mut bytes: Vec<u8>) {
        bytes.push(0);
        drop(self.outgoing.send(bytes));
    }

    pub(crate) fn send(&self, message: &impl Serialize) {
        self.send_bytes(serde_json::to_vec(message).expect("messages are plain data"));
    }

    /// Closes them, and waits a little for their last messages to be written.
    pub(crate) async fn close(links: impl IntoIterator<Item = Self>) {
        let writers: Vec<_> = links.into_iter().filter_map(|mut it| it.writer.take()).collect();
        let deadline = Instant::now() + PATIENCE;
        for writer in writers {
            drop(tokio::time::timeout_at(deadline, writer).await);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// A socket that goes when this is dropped.
pub(crate) struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    /// It takes the place of one that nobody listens at, and of nothing else.
    pub(crate) fn bind(path: &Path) -> Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        let refused = |it: std::io::Error| it.kind() == std::io::ErrorKind::ConnectionRefused;
        if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
            drop(fs::remove_file(path));
        }
        let listener = UnixListener::bind(path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        Ok(Self { listener, path: path.into() })
    }

    /// The next connection. With no descriptor to spare, that waits until there is one.
    pub(crate) async fn accept(&self) -> UnixStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}
