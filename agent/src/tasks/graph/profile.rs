//! The times that a graph's tasks took in their latest runs, in a file beside it.

use crate::tasks::{
    history::{History, State},
    model::seconds,
    source::Source,
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Nanos;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    /// A digest of what the task runs. Times of anything else do not count.
    work: String,
    /// By resource.
    seconds: BTreeMap<String, f64>,
    /// The mean number of units that it had meanwhile, if that was not its least.
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Profile {
    format: u32,
    tasks: BTreeMap<String, Entry>,
    #[serde(skip)]
    pub(crate) path: PathBuf,
}

impl Profile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Ok(Self { format: FORMAT, tasks: BTreeMap::new(), path: path.into() });
        }
        let source = Source::read(path)?;
        let profile: Self =
            source.json(&source.text).context("cannot use the profile, which you may delete")?;
        ensure!(
            profile.format == FORMAT,
            "{} is of format {}, and this Ballast reads {FORMAT}",
            path.display(),
            profile.format
        );
        for (name, entry) in &profile.tasks {
            let checked = entry.seconds.values().try_for_each(|it| seconds(*it).map(drop));
            checked.with_context(|| format!("{}: task {name:?}", path.display()))?;
        }
        Ok(Self { path: path.into(), ..profile })
    }

    pub(super) fn time(&self, task: &str, work: &str, resource: &str) -> Option<Nanos> {
        seconds(*self.tasks.get(task).filter(|it| it.work == work)?.seconds.get(resource)?).ok()
    }

    pub(super) fn ranks(&self, task: &str, work: &str) -> Option<f64> {
        self.tasks.get(task).filter(|it| it.work == work)?.ranks.filter(|it| *it >= 1.0)
    }

    /// Takes in the tasks that were done on one resource. `works` has each one's digest.
    pub(crate) fn learn(&mut self, history: &History, works: &[String]) {
        for (id, stays) in history.stays.iter().into_group_map_by(|it| it.task) {
            let resource = stays.iter().map(|it| it.resource).all_equal_value();
            let (Ok(resource), State::Done) = (resource, &history.fates[id].state) else {
                continue;
            };
            let entry = self.tasks.entry(history.tasks[id].name.clone()).or_default();
            if entry.work != works[id] {
                *entry = Entry { work: works[id].clone(), ..Entry::default() };
            }
            let time: Nanos = stays.iter().map(|it| it.end - it.start).sum();
            let held: Nanos =
                stays.iter().map(|it| (it.end - it.start).scaled(it.width.into())).sum();
            let least = history.tasks[id].modes[0].width;
            entry.ranks = stays.iter().any(|it| it.width > least).then(|| held.share_of(time));
            entry.seconds.insert(history.resources[resource].name.clone(), time.seconds());
        }
    }
}
