//! Sched's measurements: a directory of times and energies, and a file of idle powers.

use super::config::Config;
use crate::tasks::{
    model::{Cost, GUESS, Mode, Resource, ResourceId, seconds},
    source::Source,
};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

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

/// The means of some of a profile's columns. Their names are followed by a line of units.
fn means<const N: usize>(path: &Path, names: [&str; N]) -> Result<[f64; N]> {
    let source = Source::read(path)?;
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(b';').has_headers(false).flexible(true).trim(csv::Trim::All);
    let rows: Vec<_> = reader.from_reader(source.text.as_bytes()).into_records().try_collect()?;
    let mut rows = rows.iter().filter(|it| !it.iter().all(str::is_empty));
    let find = |row: &csv::StringRecord| {
        names
            .iter()
            .map(|name| row.iter().position(|it| it.eq_ignore_ascii_case(name)))
            .collect::<Option<Vec<_>>>()
    };
    let lacking = || {
        source.on_line(
            1,
            format!("no line names the columns {}, with semicolons between them", names.join(", ")),
        )
    };
    let (columns, mut sums, mut count) = (rows.find_map(find).ok_or_else(lacking)?, [0.0; N], 0.0);
    for row in rows.skip(1) {
        let line = row.position().map_or(0, csv::Position::line).try_into()?;
        for (sum, cell) in
            sums.iter_mut().zip(columns.iter().map(|it| row.get(*it).unwrap_or_default()))
        {
            let number = cell.parse().ok().filter(|it: &f64| it.is_finite());
            *sum +=
                number.ok_or_else(|| source.on_line(line, format!("{cell:?} is not a number")))?;
        }
        count += 1.0;
    }
    ensure!(
        count > 0.0,
        source.on_line(3, "there is no row of numbers after the names and the units")
    );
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
        let times = means(&time, ["T_init", "T_comp", "T_fini"])?;
        let [init, compute, fini] =
            times.map(|it| seconds(it).map_err(|it| anyhow!("{}: {it}", time.display())));
        let joules = if energy.exists() {
            means(&energy, ["E_Task"])?[0] / 1e3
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
        resources.into_iter().unique().map(mode).collect()
    }
}
