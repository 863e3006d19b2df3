//! Checks that what the agent has once stored stays, can be read, and never covers less than it did.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub(super) const STATE: &str = "/var/lib/ballast";

/// For each record's name: when it was written, and the time that its ranks were measured for.
#[derive(Default)]
pub(super) struct Records(BTreeMap<String, (SystemTime, u64)>);

pub(super) fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn checkpoints() -> impl Iterator<Item = PathBuf> {
    entries(Path::new(STATE).join("running"))
}

pub(super) fn finished() -> impl Iterator<Item = PathBuf> {
    entries(Path::new(STATE).join("jobs")).flat_map(entries)
}

fn measured_ns(file: &Path) -> Result<u64> {
    let record: Value = serde_json::from_slice(&fs::read(file)?)?;
    let worlds = record["worlds"].as_array().context("it has no worlds")?;
    let ranks = worlds.iter().filter_map(|world| world["ranks"].as_array()).flatten();
    ranks.map(|rank| rank["window"]["elapsed_ns"].as_u64().context("a rank has no window")).sum()
}

impl Records {
    /// Compares the store with the last look at it. No agent may be at work.
    pub(super) fn check(&mut self) -> Result<()> {
        let mut now = BTreeMap::new();
        for file in checkpoints().chain(finished()) {
            let name = file.file_name().unwrap_or_default().display().to_string();
            let (written, before) = (fs::metadata(&file)?.modified()?, self.0.remove(&name));
            let measured = match before {
                Some((then, measured)) if then == written => measured,
                _ => measured_ns(&file).with_context(|| format!("record {name} is corrupt"))?,
            };
            let earlier = before.map_or(0, |(_, measured)| measured);
            ensure!(measured >= earlier, "{name} went from {earlier} to {measured} ns");
            ensure!(
                now.insert(name.clone(), (written, measured)).is_none(),
                "{name} is there twice"
            );
        }
        ensure!(self.0.is_empty(), "these records are lost: {:?}", self.0.keys());
        self.0 = now;
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
