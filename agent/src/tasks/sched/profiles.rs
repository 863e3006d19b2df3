//! Sched's measurements: a directory of times and energies, and a file of idle powers.

use super::config::Config;
use crate::tasks::{
    model::{Cost, GUESS, Mode, Resource, ResourceId, seconds},
    source::Source,
};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

/// The columns of a profile.
const COLUMNS: usize = 7;
const TASK_ENERGY: usize = 2;
const TIMES: [usize; 3] = [4, 5, 6];
/// The resources that the keys of an idle-power file stand for.
const IDLE_KEYS: [(&str, &str); 3] =
    [("IntelXeon", "cpu"), ("NvidiaTesla", "gpu"), ("MaxelerVectis", "fpga")];

pub(crate) struct Profiles {
    pub(crate) resources: Vec<Resource>,
    ids: HashMap<String, ResourceId>,
    directory: Option<PathBuf>,
    known: HashMap<(String, u64, ResourceId), Cost>,
    /// The first profile that had no energy beside its times.
    lacks_energy: Option<PathBuf>,
}

/// The means of a profile's rows, which follow two lines of headings.
fn means(path: &Path) -> Result<[f64; COLUMNS]> {
    let source = Source::read(path)?;
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(b';').has_headers(false).flexible(true).trim(csv::Trim::All);
    let (mut sums, mut count) = ([0.0; COLUMNS], 0.0);
    let rows = reader.from_reader(source.text.as_bytes()).into_records();
    for row in rows.filter(|it| !it.as_ref().is_ok_and(|it| it.iter().all(str::is_empty))).skip(2) {
        let row = row?;
        let line = row.position().map_or(0, csv::Position::line).try_into()?;
        let width = row.len() - row.iter().rev().take_while(|it| it.is_empty()).count();
        ensure!(
            width == COLUMNS,
            source.on_line(line, format!("a row has {COLUMNS} numbers, not {width}"))
        );
        for (sum, cell) in sums.iter_mut().zip(&row) {
            let number = cell.parse().ok().filter(|it: &f64| it.is_finite());
            *sum +=
                number.ok_or_else(|| source.on_line(line, format!("{cell:?} is not a number")))?;
        }
        count += 1.0;
    }
    ensure!(count > 0.0, source.on_line(3, "there is no row of numbers after the two headings"));
    Ok(sums.map(|it| it / count))
}

/// In watts. A resource that is not one of Sched's three is found as `NAME_power_avg`.
fn idle_watts(powers: &Map<String, Value>, resource: &str) -> Result<f64> {
    let key = format!(
        "{}_power_avg",
        IDLE_KEYS.iter().find(|it| it.0 == resource).map_or(resource, |it| it.1)
    );
    let milliwatts = powers.get(&key).and_then(|it| it[0].as_f64()).filter(|it| *it >= 0.0);
    Ok(milliwatts.with_context(|| {
        format!("{key} must be a list that starts with the milliwatts of {resource}")
    })? / 1e3)
}

impl Profiles {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let mut resources: Vec<_> = config
            .resources
            .iter()
            .map(|it| Resource { name: it.name.clone(), units: 1, idle_watts: 0.0 })
            .collect();
        if let Some(path) = &config.resourceloaderms_idle {
            let source = Source::read(path)?;
            let powers = source.json(&source.text)?;
            for it in &mut resources {
                it.idle_watts =
                    idle_watts(&powers, &it.name).with_context(|| path.display().to_string())?;
            }
        }
        let (ids, directory) = (
            resources.iter().map(|it| it.name.clone()).zip(0..).collect(),
            config.taskloadermspath.clone(),
        );
        if let Some(path) = &directory {
            path.read_dir()
                .with_context(|| format!("cannot read the profiles in {}", path.display()))?;
        }
        Ok(Self { resources, ids, directory, known: HashMap::new(), lacks_energy: None })
    }

    pub(crate) fn resource(&self, name: &str) -> Option<ResourceId> {
        self.ids.get(name).copied()
    }

    /// Whether there are none, so that every cost is a guess.
    pub(crate) fn is_guessing(&self) -> bool {
        self.directory.is_none()
    }

    pub(crate) fn note(&self) -> Option<String> {
        self.lacks_energy.as_ref().map(|it| {
            format!(
                "The energy leaves out tasks that have no profile of it, such as {}.",
                it.display()
            )
        })
    }

    fn cost(&mut self, name: &str, size: u64, resource: ResourceId) -> Result<Cost> {
        let Some(directory) = &self.directory else {
            return Ok(Cost { compute: GUESS, ..Cost::default() });
        };
        let key = (name.to_owned(), size, resource);
        if let Some(cost) = self.known.get(&key) {
            return Ok(*cost);
        }
        let resource = &self.resources[resource].name;
        ensure!(
            !name.contains('/'),
            "a task's name is part of its profile's, and cannot hold a slash"
        );
        let [time, energy] = ["time", "energy"]
            .map(|it| directory.join(format!("ms_{name}({size})@{resource}_{it}.csv")));
        ensure!(
            time.exists(),
            "there is no profile of {name:?} at size {size} on {resource}: {} is missing",
            time.display()
        );
        let times = means(&time)?;
        let [init, compute, fini] =
            TIMES.map(|it| seconds(times[it]).map_err(|it| anyhow!("{}: {it}", time.display())));
        let joules = if energy.exists() {
            means(&energy)?[TASK_ENERGY] / 1e3
        } else {
            self.lacks_energy.get_or_insert(energy);
            0.0
        };
        Ok(*self.known.entry(key).or_insert(Cost {
            init: init?,
            compute: compute?,
            fini: fini?,
            joules,
        }))
    }

    /// The ways to run a task on `resources`.
    pub(crate) fn modes(
        &mut self,
        name: &str,
        size: u64,
        resources: Vec<ResourceId>,
    ) -> Result<Arc<[Mode]>> {
        ensure!(!resources.is_empty(), "task {name:?} names no resource that is here");
        let mode =
            |resource| Ok(Mode { resource, width: 1, cost: self.cost(name, size, resource)? });
        itertools::Itertools::unique(resources.into_iter()).map(mode).collect()
    }
}
