//! A task's shared library. Once loaded it stays, since its threads and MPI's hooks may point into it.

use crate::mpi;
use anyhow::{Context, Result, anyhow};
use ballast_common::pool::{Spec, Trial};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::{
    ffi::{c_int, c_void},
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

pub(crate) type Function = unsafe extern "C" fn(*mut c_void) -> c_int;

/// Tasks' functions often have the same names, so each library keeps its symbols to itself.
fn open(spec: &Spec) -> Result<&'static Library> {
    // SAFETY: running its initialisers is what the user asks for.
    let library = unsafe { Library::open(Some(&spec.lib), RTLD_NOW | RTLD_LOCAL) };
    Ok(Box::leak(Box::new(
        library.map_err(|it| anyhow!(it).context("its library cannot be loaded"))?,
    )))
}

/// Its callbacks, in the order of the spec's.
pub(crate) fn load(spec: &Spec) -> Result<Vec<Option<Function>>> {
    let library = open(spec)?;
    let find = |name: &String| {
        // SAFETY: the graph says that it is a callback.
        let found = unsafe { library.get::<Function>(name.as_str()) };
        found
            .ok()
            .map(|it| *it)
            .with_context(|| format!("{} has no function {name:?}", spec.lib.display()))
    };
    spec.callbacks.iter().map(|it| it.as_ref().map(find).transpose()).collect()
}

/// Reads specs from standard input, which is a file, and adds a [`Trial`] for each to that.
pub(crate) fn try_all() -> Result<()> {
    let specs: Vec<Spec> = serde_json::from_reader(io::stdin().lock())?;
    let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    for spec in &specs {
        let trial: Trial =
            load(spec).and_then(|_| mpi::identify(open(spec)?)).map_err(|it| format!("{it:#}"));
        file.write_all(&serde_json::to_vec(&trial)?)?;
    }
    Ok(())
}
