//! DLB's API, on the rules and formulas that Ballast's agent uses.
//!
//! [`abi`] has the C functions. Each acts on an [`instance`], which has a slot in the user's shared
//! `segment`. `lewi` lends there, [`drom`] moves CPUs for good, `barrier` waits, and `talp` keeps
//! times. [`mpi`] is what wrapped calls do. `agent` reaches jobs that do not use this library.

pub mod abi;
mod agent;
mod barrier;
mod callbacks;
pub mod code;
pub mod drom;
pub mod instance;
pub mod launch;
mod lewi;
pub mod mpi;
mod options;
mod segment;
mod status;
mod system;
mod talp;
mod team;

use std::{
    fmt::Display,
    io::Write,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// Locks a mutex whose contents are sound at every moment.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints to standard error in one write, with the process's name before each line.
fn say(text: impl Display) {
    let (prefix, text) =
        (format!("DLB[{}:{}]: ", system::host(), std::process::id()), text.to_string());
    let lines: String = text.lines().flat_map(|line| [&prefix, line, "\n"]).collect();
    drop(std::io::stderr().write_all(lines.as_bytes()));
}

/// The same, unless `--silent` is set.
fn warn(text: impl Display) {
    if !IS_SILENT.load(Relaxed) {
        say(format_args!("WARNING: {text}"));
    }
}

/// What a library does as it is loaded. One that `has_mpi` may be preloaded into any process, and so
/// does nothing unasked.
pub fn loaded(has_mpi: bool) {
    mpi::IS_WRAPPED.fetch_or(has_mpi, Relaxed);
    code::guarded(|| {
        // The agent looks for the sheet as MPI starts, which may be long before DLB does.
        if !has_mpi && !mpi::IS_WRAPPED.load(Relaxed) {
            talp::paper::get();
        }
        if std::env::var("DLB_AUTO_INIT").is_ok_and(|it| it.starts_with('1')) {
            instance::start_main(0, None, "")?;
            system::at_exit(abi::finalize_at_exit);
        }
        Ok(code::Code::SUCCESS)
    });
}

/// So many cases of a property test, the same on every run.
#[cfg(test)]
fn cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}
