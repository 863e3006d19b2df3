//! What the kernel programs and the agent share: map layouts, the state machines that work on
//! them, and the POP formulas. Nothing here has an effect, so all of it is tested on the host.
//!
//! Every layout is `repr(C)` without padding, and all zeroes is a valid value of it.

#![cfg_attr(not(test), no_std)]
#![expect(clippy::inline_always, reason = "a BPF call passes five words at most, and returns one")]

pub mod activity;
pub mod call;
pub mod desk;
pub mod event;
pub mod ownership;
pub mod pop;
pub mod scheduler;
pub mod settings;
pub mod thread;
pub mod units;
pub mod unwind;
pub mod window;
