//! Shows the guard that an engine with loans is neither dead nor frozen, and sees that there is a guard.

use super::{guard, journal::Journal, target::ProcessId};
use crate::kernel;
use anyhow::Result;
use ballast_common::units::Nanos;
use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
};

const BEAT: Nanos = Nanos::millis(150);

/// A thread that beats until this is dropped.
pub struct Pulse {
    has_lapsed: Arc<AtomicBool>,
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Pulse {
    /// Starts it.
    pub fn start(journal: Journal, engine: ProcessId) -> Result<Self> {
        let (has_lapsed, (stop, stopped)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let lapse = Arc::clone(&has_lapsed);
        let beat = move || {
            let (file, mut last) = (journal.pulse(engine), kernel::now());
            while stopped.recv_timeout(BEAT.into()) == Err(RecvTimeoutError::Timeout) {
                let is_written = fs::write(&file, last.to_string()).is_ok();
                lapse.fetch_or(kernel::now() - last > guard::SILENCE - BEAT, Relaxed);
                last = if is_written { kernel::now() } else { last };
                // The guard ends with the Slurm step that it was started in.
                if journal.read_if_unguarded().is_some_and(|state| !state.dossiers.is_empty()) {
                    drop(guard::summon(&journal));
                    lapse.store(true, Relaxed);
                }
            }
            drop(fs::remove_file(file));
        };
        Ok(Self {
            has_lapsed,
            running: Some((stop, thread::Builder::new().name("pulse".into()).spawn(beat)?)),
        })
    }

    /// Whether a guard may have undone the loans since this was last asked.
    pub fn has_lapsed(&self) -> bool {
        self.has_lapsed.swap(false, Relaxed)
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}
