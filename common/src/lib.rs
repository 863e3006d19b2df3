//! What the kernel programs and the agent share: map layouts, the state machines that work on
//! them, and the POP formulas. All of it is tested on the host.
//!
//! Every layout is `repr(C)` without padding, and all zeroes is a valid value of it.
//!
//! The feature `std` adds what the DLB library shares with the agent: CPU sets, the memory that both
//! read, TALP's format, and the agent's messages with their client.

#![cfg_attr(not(any(test, feature = "std")), no_std)]
#![expect(clippy::inline_always, reason = "a BPF call passes five words at most, and returns one")]

pub mod activity;
pub mod call;
pub mod desk;
pub mod event;
pub mod layer;
pub mod ownership;
pub mod pop;
pub mod scheduler;
pub mod settings;
pub mod thread;
pub mod units;
pub mod unwind;
pub mod window;

#[cfg(feature = "std")]
pub mod bulletin;
#[cfg(feature = "std")]
pub mod calls;
#[cfg(feature = "std")]
pub mod client;
#[cfg(feature = "std")]
pub mod cpus;
#[cfg(feature = "std")]
pub mod hints;
#[cfg(feature = "std")]
pub mod order;
#[cfg(feature = "std")]
pub mod pool;
#[cfg(feature = "std")]
pub mod segment;
#[cfg(feature = "std")]
pub mod sheet;
#[cfg(feature = "std")]
pub mod talp;
#[cfg(feature = "std")]
pub mod wire;
#[cfg(feature = "std")]
pub mod words;
