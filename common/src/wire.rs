//! What clients and the agent say to each other: one request and one reply on each connection,
//! each of them JSON after its length in four big-endian bytes.

use crate::{order::Order, pop::Load, units::Pid};
use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

/// Where the agent listens, unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/ballast/agent.sock";
/// Changes when a message changes its meaning. A new request needs no new protocol, since an older
/// agent refuses it, and nor does a new field that has a default.
pub const PROTOCOL: u32 = 1;
/// The longest request that the agent reads.
pub const MAX_REQUEST_BYTES: u32 = 16 << 10;
/// The longest reply.
pub const MAX_REPLY_BYTES: u32 = 512 << 20;

/// A request, as it is sent.
#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    /// The sender's [`PROTOCOL`].
    pub protocol: u32,
    /// What it wants.
    pub request: T,
}

/// What a client wants. Each is about the caller's own jobs, or about all if that is root.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// A [`Welcome`].
    Hello,
    /// A line for each running job, and for this many finished ones.
    Jobs(usize),
    /// The record of the job with this id, which may have `USER:` in front.
    Job(String),
    /// The record of the worlds that ran under the `ballast run` with this id.
    Run(String),
    /// The record of each running job.
    Running,
    /// The [`RankTimes`] of each of their ranks.
    Times,
    /// The outcome of an order to the ownership table.
    Steer(Order),
}

/// Something that only root may have the agent do, unless the operator allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Permission {
    /// Probing every call.
    Probes,
    /// Changing where and when threads run.
    Steering,
    /// Lending to other users' jobs and across cpusets, and borrowing likewise.
    Sharing,
    /// Steering through the kernel's extensible scheduler.
    SchedExt,
}

impl Permission {
    /// What a user who lacks it is told.
    pub fn refusal(self) -> anyhow::Error {
        let (what, key) = match self {
            Self::Probes => ("call probes: leave out --exact, or", "probes"),
            Self::Steering => ("steering:", "steering"),
            Self::Sharing => ("to share CPUs with other jobs:", "sharing"),
            Self::SchedExt => ("sched_ext:", "sched_ext"),
        };
        anyhow!("the operator does not allow you {what} ask to be in a group under `allow.{key}`")
    }
}

/// The time of one running rank.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankTimes {
    /// Its process.
    pub pid: Pid,
    /// Since Init.
    pub load: Load,
    /// In each region that it has named.
    pub regions: Vec<(String, Load)>,
}

/// What the agent can do for a caller.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The agent's version.
    pub version: String,
    /// Whether it sees the caller's processes.
    pub watches_caller: bool,
    /// What the operator allows the caller.
    pub permissions: Vec<Permission>,
}

/// The agent's answer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// What was asked for.
    Done(T),
    /// Why not.
    Refused(String),
    /// The user has too many connections, or the agent is stopping. They may try again.
    Busy,
}

/// `message` with its length in front.
pub fn frame(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    serde_json::to_writer(&mut bytes, message)?;
    let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    ensure!(
        length <= MAX_REPLY_BYTES,
        "the message is past the limit of {} MiB",
        MAX_REPLY_BYTES >> 20
    );
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    Ok(bytes)
}

/// A buffer for the message whose length is `prefix`.
pub fn buffer(prefix: [u8; 4], most: u32) -> Result<Vec<u8>> {
    let length = u32::from_be_bytes(prefix);
    ensure!(length <= most, "a message of {length} bytes is past the limit of {most}");
    Ok(vec![0; length as usize])
}
