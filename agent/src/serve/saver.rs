//! Writes records to the store on a thread of its own, so that a slow or full disk stops nothing else.

use super::config::Config;
use crate::{
    engine::registry::Entry,
    lock,
    record::store::{Bounds, Name, Store},
};
use anyhow::Result;
use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};
use tokio::sync::watch;

const MAX_WAITING: usize = 4096;
const PRUNING_INTERVAL: Duration = Duration::from_hours(1);
/// A record that could not be written is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Shared {
    /// The newest version of each record that is not on disk yet.
    waiting: Mutex<BTreeMap<Name, Entry>>,
    failures: AtomicU64,
}

pub(super) struct Saver {
    shared: Arc<Shared>,
    wake: mpsc::SyncSender<()>,
    thread: JoinHandle<()>,
}

impl Saver {
    pub(super) fn start(store: Arc<Store>, config: watch::Receiver<Arc<Config>>) -> Result<Self> {
        let (shared, (wake, woken)) = (Arc::<Shared>::default(), mpsc::sync_channel(1));
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("saver".into()).spawn(move || {
            let bounds = || config.borrow().bounds();
            let (mut bytes, mut pruned) = (store.prune(bounds()), Instant::now());
            loop {
                let last =
                    woken.recv_timeout(RETRY_INTERVAL) == Err(RecvTimeoutError::Disconnected);
                bytes += own.write_waiting(&store);
                if bytes > bounds().bytes || pruned.elapsed() > PRUNING_INTERVAL {
                    // Some room is made, so that the next record does not set this off again.
                    bytes = store.prune(Bounds { bytes: bounds().bytes / 20 * 19, ..bounds() });
                    pruned = Instant::now();
                }
                if last {
                    return;
                }
            }
        })?;
        Ok(Self { shared, wake, thread })
    }

    pub(super) fn save(&self, entry: Entry) {
        let mut waiting = lock(&self.shared.waiting);
        if waiting.len() < MAX_WAITING || waiting.contains_key(&entry.name) {
            waiting.insert(entry.name.clone(), entry);
        } else {
            self.shared.failures.fetch_add(1, Ordering::Relaxed);
        }
        let _ = self.wake.try_send(());
    }

    /// How many writes have failed, or found no room to wait.
    pub(super) fn failures(&self) -> u64 {
        self.shared.failures.load(Ordering::Relaxed)
    }

    /// Writes what waits, and ends the thread.
    pub(super) fn finish(self) {
        drop(self.wake);
        drop(self.thread.join());
    }
}

impl Shared {
    /// Gives the space that finished records took. Those that fail wait on.
    fn write_waiting(&self, store: &Store) -> u64 {
        let (mut bytes, names) = (0, lock(&self.waiting).keys().cloned().collect::<Vec<_>>());
        for (name, entry) in names.iter().filter_map(|name| lock(&self.waiting).remove_entry(name))
        {
            match store.save(&name, &entry.record, entry.running) {
                Ok(taken) => bytes += if entry.running { 0 } else { taken },
                Err(error) => {
                    if (self.failures.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two() {
                        tracing::error!("{error:#}");
                    }
                    lock(&self.waiting).entry(name).or_insert(entry);
                }
            }
        }
        bytes
    }
}
