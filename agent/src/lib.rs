//! Ballast measures how much of an MPI job's CPU time goes to waiting, from outside the job.
//!
//! Data flows one way: [`kernel`] -> [`discover`] -> [`measure`] -> [`record`] -> [`report`].
//! [`engine`] is the loop that drives it, [`serve`] the node agent around that, and [`cli`]
//! the commands.

pub mod cli;
pub mod control;
pub mod cpus;
pub mod discover;
pub mod engine;
pub mod kernel;
pub mod measure;
pub mod record;
pub mod report;
pub mod serve;

use anyhow::{Result, ensure};
use std::{
    fs::File,
    io::Read,
    path::Path,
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

/// The text of a file that a person may have saved, of at most `most` bytes.
fn text_of(path: &Path, most: u64) -> Result<String> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let fits = file.metadata()?.len() <= most
        && file.take(most + 1).read_to_end(&mut bytes)? as u64 <= most;
    ensure!(fits, "it is larger than the limit of {} MiB", most >> 20);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
