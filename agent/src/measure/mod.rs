//! From kernel counters to each thread's times, and what the kernel needs in order to count:
//! unwind tables, layouts, probes and a sampling rate.

pub(crate) mod cfi;
mod estimate;
pub mod follow;
pub mod layers;
mod layout;
pub mod ledger;
pub mod member;
mod probes;
pub mod rate;
pub mod sheets;
mod team;
mod timed;
mod timeline;
pub mod workshop;
pub mod worlds;
