//! End-to-end tests: the release binary, this machine's kernel or a guest's, and real MPIs.
//!
//! They need root and the tools that `cargo xtask test` installs, and fail without them.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agent;
mod bindings;
mod clients;
mod cluster;
mod command;
mod faults;
mod figures;
mod formats;
mod harness;
mod hazards;
mod hybrid;
mod kernels;
mod launches;
mod lending;
mod library;
mod library_mpi;
mod malleable;
mod masks;
mod modules;
mod monitoring;
mod neighbours;
mod pages;
mod plans;
mod scheduler;
mod tasks;
