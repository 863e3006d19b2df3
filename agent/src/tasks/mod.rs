//! Task graphs: plan, simulate and run work on a node's resources, all as the user.
//!
//! [`graph`] and [`sched`] read files into the [`model`]. The [`conductor`] asks the [`plan`]ner and
//! follows its plan, driven by the [`simulate`]r, by the [`live`] runner with its [`pool`] of ranks,
//! or by Sched's clients. It leaves a [`history`], which the [`report`] shows.

pub(crate) mod conductor;
mod energy;
pub(crate) mod events;
pub(crate) mod graph;
mod history;
pub(crate) mod host;
mod link;
pub(crate) mod live;
pub(crate) mod model;
pub(crate) mod plan;
pub(crate) mod pool;
pub(crate) mod report;
pub(crate) mod sched;
pub(crate) mod simulate;
pub(crate) mod source;
mod stint;
