//! Sched's files and protocol, in terms of the task model.

pub(crate) mod config;
pub(crate) mod group;
pub(crate) mod profiles;
pub(crate) mod protocol;
pub(crate) mod serve;
pub(crate) mod sim;
pub(crate) mod wrap;
