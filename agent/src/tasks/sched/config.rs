//! Sched's `config.yml`. Keys that it has for its LP solver and for Ampehre are passed over.

use crate::tasks::{
    conductor::Settings,
    model::MAX_RESOURCES,
    plan::{Algorithm, Tuning},
    source::Source,
};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use serde::{Deserialize, Deserializer, de::Error};
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
pub(crate) struct Named {
    pub(crate) name: String,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Interrupt {
    #[default]
    #[serde(rename = "no_interrupt")]
    None,
    /// No plan needs the tasks to stand still, so `suspend_executor` only asks for progress too.
    #[serde(alias = "suspend_executor")]
    GetProgress,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
enum RunUntil {
    #[default]
    ProgressSuspend,
    EstimationTimer,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(skip)]
    pub(crate) path: PathBuf,
    pub(crate) resources: Vec<Named>,
    #[serde(default, deserialize_with = "algorithm")]
    scheduler: Algorithm,
    #[serde(default)]
    pub(crate) computer_interrupt: Interrupt,
    #[serde(default)]
    computer_required_applications: usize,
    #[serde(default)]
    task_rununtil: RunUntil,
    pub(crate) taskloadermspath: Option<PathBuf>,
    pub(crate) resourceloaderms_idle: Option<PathBuf>,
    pub(crate) resource_taskendhook: Option<PathBuf>,
    pub(crate) unixsocketpath: Option<PathBuf>,
    pub(crate) simulation_file: Option<PathBuf>,
    genetic_seed: Option<u64>,
    sa_ratio_lower: Option<f64>,
    sa_ratio_higher: Option<f64>,
    kpb_percentage: Option<f64>,
    simann_init_prob: Option<f64>,
    simann_loops_factor: Option<usize>,
    simann_reduce: Option<f64>,
    simann_min_prob: Option<f64>,
}

fn algorithm<'de, D: Deserializer<'de>>(from: D) -> Result<Algorithm, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let config: Self =
            yaml_serde::from_str(&source.text).map_err(|it| anyhow!("{}: {it}", path.display()))?;
        config.check().with_context(|| path.display().to_string())?;
        Ok(Self { path: path.into(), ..config })
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_RESOURCES).contains(&self.resources.len()),
            "resources: name from 1 to {MAX_RESOURCES}"
        );
        let twice = self.resources.iter().map(|it| &it.name).duplicates().next();
        ensure!(twice.is_none(), "resources: {:?} is there twice", twice.iter().join(""));
        let shares = [
            ("sa_ratio_lower", self.sa_ratio_lower),
            ("sa_ratio_higher", self.sa_ratio_higher),
            ("kpb_percentage", self.kpb_percentage),
        ];
        for (key, value) in shares {
            ensure!(
                value.is_none_or(|it| (0.0..=1.0).contains(&it)),
                "{key}: it must be from 0 to 1"
            );
        }
        let chances = [
            ("simann_init_prob", self.simann_init_prob),
            ("simann_reduce", self.simann_reduce),
            ("simann_min_prob", self.simann_min_prob),
        ];
        for (key, value) in chances {
            ensure!(
                value.is_none_or(|it| it > 0.0 && it < 1.0),
                "{key}: it must be above 0 and below 1"
            );
        }
        Ok(())
    }

    pub(crate) fn settings(&self) -> Settings {
        let usual = Tuning::default();
        Settings {
            algorithm: self.scheduler,
            tuning: Tuning {
                seed: self.genetic_seed.unwrap_or(usual.seed),
                ratio_higher: self.sa_ratio_higher.unwrap_or(usual.ratio_higher),
                ratio_lower: self.sa_ratio_lower.unwrap_or(usual.ratio_lower),
                kpb_share: self.kpb_percentage.unwrap_or(usual.kpb_share),
                first_chance: self.simann_init_prob.unwrap_or(usual.first_chance),
                last_chance: self.simann_min_prob.unwrap_or(usual.last_chance),
                cooling: self.simann_reduce.unwrap_or(usual.cooling),
                loops_factor: self.simann_loops_factor.unwrap_or(usual.loops_factor),
            },
            required_applications: self.computer_required_applications,
            stops_by_timer: self.task_rununtil == RunUntil::EstimationTimer,
        }
    }
}
