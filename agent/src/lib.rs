//! Ballast measures how much of an MPI job's CPU time goes to waiting, from outside the job.
//!
//! Data flows one way: [`kernel`] -> [`discover`] -> [`measure`] -> [`record`] -> [`report`].
//! [`engine`] is the loop that drives it, and [`cli`] the commands.

pub mod cli;
pub mod discover;
pub mod engine;
pub mod kernel;
pub mod measure;
pub mod record;
pub mod report;
