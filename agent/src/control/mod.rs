//! Decides who may run where, and makes it so.
//!
//! The [`table`] says who owns each CPU, and the [`journal`] keeps it on file. A [`steward`] changes
//! both, and then the processes. Users' [`order`]s and the engine's [`pilot`] are its clients, and
//! the [`guard`] outlives them.

pub mod cgroup;
pub mod dossier;
pub mod fence;
pub mod flight;
pub mod groups;
pub mod guard;
mod hwloc;
pub mod journal;
pub mod lending;
pub mod lever;
pub mod loan;
pub mod order;
pub mod pilot;
pub mod pins;
pub mod placement;
pub mod pulse;
pub mod reading;
pub mod rebalance;
pub mod seating;
pub mod steward;
pub mod table;
pub mod target;
pub mod topology;
