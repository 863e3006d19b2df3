//! Ballast measures how much of an MPI job's CPU time goes to waiting, from outside the job.
//!
//! Data flows one way: [`kernel`] -> [`discover`] -> [`measure`] -> [`record`] -> [`report`].
//! [`control`] decides who runs where. [`engine`] is the loop that drives both, [`serve`] the node agent around that, and [`cli`]
//! the commands. `tasks` plans and runs task graphs, as a client of [`control`].

pub mod cli;
pub mod control;
pub mod discover;
pub mod engine;
pub mod kernel;
pub mod measure;
pub mod record;
pub mod report;
pub mod serve;
mod tasks;

use anyhow::{Context, Result, ensure};
use ballast_common::cpus;
use nix::{
    sys::eventfd::{EfdFlags, EventFd},
    unistd::Uid,
};
use std::{
    fs::{DirBuilder, File},
    io::Read,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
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

/// What `work` makes of each item, in their order. Neighbours go to different threads.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = std::thread::available_parallelism().map_or(1, |it| it.get().min(16));
    let share = |first| items.iter().skip(first).step_by(threads).map(&work).collect::<Vec<_>>();
    let mut shares: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads.min(items.len())).map(|first| scope.spawn(move || share(first))).collect();
        workers.into_iter().map(|it| join(it).into_iter()).collect()
    });
    (0..items.len()).filter_map(|index| shares[index % threads].next()).collect()
}

/// A descriptor by which one thread wakes another.
fn doorbell() -> Result<EventFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)
}

fn make_directory(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}

/// Opens a directory that only this user may write to, and makes it if need be.
fn private_directory(path: &Path) -> Result<File> {
    make_directory(path)?;
    let (place, user) = (path.display(), Uid::effective().as_raw());
    let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path);
    let directory = opened.with_context(|| format!("cannot open {place}"))?;
    let found = directory.metadata()?;
    // Whoever owns a link can point it elsewhere later.
    let is_own = found.uid() == user && [0, user].contains(&path.symlink_metadata()?.uid());
    ensure!(
        is_own && found.mode() & 0o022 == 0,
        "others can write to the directory {place}: give it to user {user}, with mode 700"
    );
    Ok(directory)
}

/// The text of a file that a person may have saved, of at most `most` bytes.
fn text_of(path: &Path, most: u64) -> Result<String> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let fits = file.metadata()?.len() <= most
        && file.take(most + 1).read_to_end(&mut bytes)? as u64 <= most;
    ensure!(fits, "it is larger than the limit of {} MiB", most >> 20);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

#[cfg(test)]
mod fuzz;
