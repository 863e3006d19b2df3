//! Measures a job with neither the agent nor privilege, by preloading `libdlb_mpi.so` into it.

use super::launch::Launch;
use crate::{kernel, measure::sheets, record::Record};
use anyhow::{Context, Result, ensure};
use ballast_common::sheet;
use itertools::Itertools;
use std::{
    env, fs,
    path::{Path, PathBuf},
};
use tempfile::TempDir;

const LIBRARY: &str = "libdlb_mpi.so";

/// Where the library is: beside this program, or in the `lib` beside its directory.
pub(super) fn library() -> Option<PathBuf> {
    let own = env::current_exe().ok()?;
    [own.parent()?.to_owned(), own.parent()?.with_file_name("lib")]
        .into_iter()
        .find(|it| it.join(LIBRARY).exists())
}

/// The directories in which a job's ranks leave their sheets. They go when this is dropped.
pub(super) struct Preload {
    /// For this node's ranks, and for the others' if there may be any.
    directories: Vec<TempDir>,
}

impl Preload {
    /// Gives the variables for the job too. `library` is the directory that has it.
    pub(super) fn new(
        library: &Path,
        launch: &Launch,
    ) -> Result<(Self, Vec<(&'static str, String)>)> {
        let near = tempfile::Builder::new().prefix("ballast-sheets-").tempdir_in("/dev/shm");
        let mut directories = vec![near.context("cannot make a directory in /dev/shm")?];
        if let Some(home) = env::home_dir().filter(|_| !launch.is_local()) {
            let (cache, name) = (
                home.join(".cache/ballast"),
                directories[0].path().file_name().unwrap_or_default(),
            );
            let far = fs::create_dir_all(&cache).and_then(|()| {
                tempfile::Builder::new().prefix(name).rand_bytes(0).tempdir_in(&cache)
            });
            directories.push(
                far.with_context(|| format!("cannot make a directory in {}", cache.display()))?,
            );
        }
        let [library, wanted] = [library, directories[directories.len() - 1].path()]
            .map(|it| it.to_string_lossy().into_owned());
        ensure!(
            !library.contains([' ', ':']),
            "{library} cannot be preloaded from, since its name has a space or a colon"
        );
        let mut variables = vec![(sheet::VARIABLE, wanted)];
        let others = (launch.variable)("LD_PRELOAD");
        if !others.as_ref().is_some_and(|it| it.contains(LIBRARY)) {
            variables.push((
                "LD_PRELOAD",
                [format!("{library}{}", sheet::ONLY_TO_TIME)].into_iter().chain(others).join(":"),
            ));
        }
        Ok((Self { directories }, variables))
    }

    /// What the ranks have left.
    pub(super) fn record(&self) -> Record {
        sheets::assemble(self.directories.iter().map(TempDir::path), kernel::now())
    }
}
