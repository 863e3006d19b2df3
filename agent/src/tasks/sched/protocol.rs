//! Sched's socket protocol: a greeting, and then JSON objects, each ended by a NUL.

use crate::tasks::link::{Heard, Link};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use std::{fmt::Display, num::NonZeroU32, str::FromStr};

pub(crate) const DEFAULT_SOCKET: &str = "/tmp/sched.socket";
pub(super) const GREETING: &[u8] = b"PROTOCOL=1";
/// The most tasks that one client may have registered and not ended.
pub(super) const MAX_OPEN_TASKS: usize = 10_000;

/// Sched's Python client writes 512 as `512.0`.
fn whole<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    let number = f64::deserialize(from)?;
    number.to_string().parse().map_err(|error| D::Error::custom(format!("{number}: {error}")))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) name: String,
    #[serde(deserialize_with = "whole")]
    pub(super) size: u64,
    #[serde(deserialize_with = "whole")]
    pub(super) checkpoints: NonZeroU32,
    pub(super) resources: Vec<String>,
    /// Earlier positions in the same list.
    #[serde(default)]
    pub(super) dependencies: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "msg", rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum FromClient {
    Tasklist {
        tasklist: Vec<Listed>,
    },
    TaskStarted {
        id: usize,
    },
    TaskFinished {
        id: usize,
    },
    TaskSuspended {
        id: usize,
        #[serde(deserialize_with = "whole")]
        progress: u32,
    },
    Progress {
        id: usize,
        #[serde(deserialize_with = "whole")]
        progress: u32,
    },
    /// Not Sched's: by this, `wrap` gives up the tasks of one program and keeps the rest.
    TaskAbort {
        id: usize,
    },
    Quit,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "msg", rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum FromServer {
    Taskids {
        taskids: Vec<usize>,
    },
    TaskStart {
        id: usize,
        resource: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        endprogress: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        onend: Option<String>,
    },
    TaskSuspend {
        id: usize,
    },
    TaskAbort {
        id: usize,
    },
    TaskProgress {
        id: usize,
    },
    Quit,
}

impl FromClient {
    /// The task that it is about.
    pub(super) fn id(&self) -> Option<usize> {
        match *self {
            Self::TaskStarted { id }
            | Self::TaskFinished { id }
            | Self::TaskSuspended { id, .. }
            | Self::Progress { id, .. }
            | Self::TaskAbort { id } => Some(id),
            Self::Tasklist { .. } | Self::Quit => None,
        }
    }
}

/// The server's end of a connection.
pub(super) struct Client {
    pub(super) link: Link,
    has_greeted: bool,
}

impl Client {
    pub(super) fn new(link: Link) -> Self {
        Self { link, has_greeted: false }
    }

    /// What it has said, unless that was its greeting. After an error it is to be dropped.
    pub(super) fn understand(&mut self, heard: Heard) -> Result<Option<FromClient>> {
        let bytes = heard?;
        if !std::mem::replace(&mut self.has_greeted, true) {
            ensure!(bytes == GREETING, "it did not begin with PROTOCOL=1");
            return Ok(None);
        }
        let message = serde_json::from_slice(&bytes).context("it sent a malformed message")?;
        if let FromClient::Tasklist { tasklist } = &message {
            let is_wrong =
                |(index, it): &(usize, &Listed)| it.dependencies.iter().any(|it| it >= index);
            if let Some((index, _)) = tasklist.iter().enumerate().find(is_wrong) {
                bail!("task {index} of its list depends on one that is not before it");
            }
        }
        Ok(Some(message))
    }
}
