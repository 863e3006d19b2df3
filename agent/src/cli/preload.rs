//! Measures a job with neither the agent nor privilege, by preloading `libdlb_mpi.so` into it.

use super::launch::Launch;
use crate::{kernel, lock, measure::sheets, record::Record};
use anyhow::{Context, Result, ensure};
use ballast_common::{sheet, units::Nanos};
use itertools::Itertools;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::{
    collections::HashMap,
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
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
    ends: Ends,
}

/// When each sheet was closed. A rank that is killed leaves its clocks running.
type Ends = Arc<Mutex<HashMap<OsString, Nanos>>>;

fn watch(directory: &Path) -> Result<Ends> {
    let (ends, events) = (Ends::default(), Inotify::init(InitFlags::IN_CLOEXEC)?);
    events.add_watch(directory, AddWatchFlags::IN_CLOSE_WRITE)?;
    let noted = Arc::clone(&ends);
    thread::Builder::new().spawn(move || {
        while let Ok(closed) = events.read_events() {
            lock(&noted)
                .extend(closed.into_iter().filter_map(|it| Some((it.name?, kernel::now()))));
        }
    })?;
    Ok(ends)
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
            match far {
                Ok(far) => directories.push(far),
                Err(error) => tracing::warn!(
                    "ranks on other nodes will not be measured: cannot write to {}: {error}",
                    cache.display()
                ),
            }
        }
        let [library, wanted] = [library, directories[directories.len() - 1].path()]
            .map(|it| it.to_string_lossy().into_owned());
        ensure!(
            !library.contains([' ', ':']),
            "{library} cannot be preloaded from, since its name has a space or a colon"
        );
        let mut variables = vec![(sheet::VARIABLE, wanted)];
        // GCC's AddressSanitizer would refuse to start after another library.
        let own = (launch.variable)("ASAN_OPTIONS");
        variables.push((
            "ASAN_OPTIONS",
            ["verify_asan_link_order=0".into()].into_iter().chain(own).join(":"),
        ));
        let others = (launch.variable)("LD_PRELOAD");
        if !others.as_ref().is_some_and(|it| it.contains(LIBRARY)) {
            variables.push((
                "LD_PRELOAD",
                [format!("{library}{}", sheet::ONLY_TO_TIME)].into_iter().chain(others).join(":"),
            ));
        }
        let ends = watch(directories[0].path()).context("cannot watch for ranks that end")?;
        Ok((Self { directories, ends }, variables))
    }

    /// What the ranks have left.
    pub(super) fn record(&self) -> Record {
        let (ends, now) = (lock(&self.ends).clone(), kernel::now());
        sheets::assemble(self.directories.iter().map(TempDir::path), |name| {
            *ends.get(name).unwrap_or(&now)
        })
    }
}
