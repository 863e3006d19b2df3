//! From a process to a rank: which files it has mapped, which of them are MPI, where MPI's
//! functions are, and which world the process was launched into.
//!
//! Everything read here belongs to a user, and is treated as untrusted input.

pub mod calls;
pub mod code;
pub mod elf;
pub mod files;
pub mod identity;
pub mod image;
pub mod launcher;
pub mod library;
pub mod meanings;
pub mod memo;
pub mod names;
pub mod owners;
pub mod proc;
pub mod runtimes;
pub mod scout;
pub mod selection;
pub mod shared;
pub mod slurm;
pub mod source;
pub mod survey;
