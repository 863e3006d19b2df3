//! How `ballast tasks suspend`, `resume`, `move` and `resize` reach a run: by a socket that is named
//! after its process, in a directory of the user's own.

use crate::tasks::link::Socket;
use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use std::{
    env, fs,
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
};

/// Tells a task which run it is part of.
pub(crate) const VARIABLE: &str = "BALLAST_TASKS";
/// Tells it its name.
pub(super) const TASK_VARIABLE: &str = "BALLAST_TASK";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Wish {
    Suspend,
    Resume,
    Move(String),
    /// With no size, the pool chooses again.
    Resize(Option<u32>),
    /// The task's own processes are to own its CPUs, and not its first.
    Delegate,
}

/// A task's name, and what is to happen to it.
pub(super) type Request = (String, Wish);
pub(super) type Answer = Result<(), String>;

fn directory() -> Result<PathBuf> {
    let path = PathBuf::from(format!("/dev/shm/ballast-tasks-{}", Uid::effective()));
    crate::private_directory(&path).map(|_| path)
}

pub(super) fn listen() -> Result<Socket> {
    Socket::bind(&directory()?.join(std::process::id().to_string()))
}

/// Within a task, frees its CPUs for the job that is about to start on them.
pub(crate) fn delegate() {
    let run = env::var(VARIABLE).ok().and_then(|it| it.parse().ok());
    if let Some((run, task)) = run.zip(env::var(TASK_VARIABLE).ok()) {
        drop(
            ask(Some(run), &task, &Wish::Delegate)
                .inspect_err(|error| tracing::debug!("{error:#}")),
        );
    }
}

/// Asks the `run` with that process id, or the user's only one, and waits until it is done.
pub(crate) fn ask(run: Option<u32>, task: &str, wish: &Wish) -> Result<()> {
    let paths = fs::read_dir(directory()?)?.flatten();
    let paths = paths.filter(|it| run.is_none_or(|run| it.file_name() == *run.to_string()));
    let connect = |entry: fs::DirEntry| match UnixStream::connect(entry.path()) {
        Ok(stream) => Some((entry.file_name(), stream)),
        Err(error) => {
            if error.kind() == ErrorKind::ConnectionRefused {
                drop(fs::remove_file(entry.path()));
            }
            None
        }
    };
    let mut runs = paths.filter_map(connect).collect_vec();
    let stream = match &mut runs[..] {
        [] => bail!(
            "no `ballast tasks run` of yours is running here{}",
            run.map(|it| format!(" as process {it}")).unwrap_or_default()
        ),
        [(_, stream)] => stream,
        all => bail!(
            "choose a run with --run: yours are processes {}",
            all.iter().map(|it| it.0.display()).join(", ")
        ),
    };
    stream.write_all(&[serde_json::to_vec(&(task, wish))?, vec![0]].concat())?;
    let answer = BufReader::new(stream).split(0).next().context("the run ended first")??;
    serde_json::from_slice::<Answer>(&answer)?.map_err(|it| anyhow!(it))
}
