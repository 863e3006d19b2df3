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

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread::ScopedJoinHandle,
};

/// Locks a mutex whose contents are sound at every moment.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread's result. Its panic becomes this thread's.
fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
