//! Decides who may run where, and makes it so.

mod hwloc;
pub mod placement;
pub mod topology;
