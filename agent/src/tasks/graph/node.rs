//! One node of a graph: what it does, where it can run, and what that should cost.

use super::{
    Work,
    file::{Figure, Node, Placed, Run},
    profile::Profile,
    sites::{CPU_WATTS, Place, Sites, watts},
};
use crate::{
    report::words::{count, steps},
    tasks::model::{Cost, GUESS, Mode, ResourceId, Task, seconds},
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{hints::Hints, pool, units::Nanos};
use itertools::Itertools;
use serde_json::json;
use std::{
    collections::BTreeMap,
    hash::Hasher,
    path::{Path, PathBuf},
};

/// A command on CPUs can be stopped at any moment. The planner thinks in so many steps.
const CHECKPOINTS: u32 = 1000;

pub(crate) struct Command {
    /// At least one.
    pub(crate) words: Vec<String>,
    pub(crate) dir: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
}

/// A malleable task.
pub(crate) struct Member {
    pub(crate) spec: pool::Spec,
    pub(crate) hints: Hints,
    pub(crate) offset: usize,
}

fn refuse<const N: usize>(keys: [(&str, bool); N], kind: &str) -> Result<()> {
    keys.iter()
        .find(|it| it.1)
        .map_or(Ok(()), |(key, _)| bail!("`{key}` is not for a task with `{kind}`"))
}

impl Command {
    pub(super) fn of(node: &Node, home: &Path) -> Result<Self> {
        let words = match node.run.as_ref().context("it needs `run`, or `lib` and `func`")? {
            Run::Line(line) => vec!["/bin/sh".into(), "-c".into(), line.clone()],
            Run::Words(words) => words.clone(),
        };
        ensure!(
            words.last().is_some_and(|it| words.len() > 1 || !it.is_empty()),
            "its `run` is empty"
        );
        refuse(
            [
                ("args", node.args.is_some()),
                ("func", node.func.is_some()),
                ("hints", node.hints.is_some()),
            ],
            "run",
        )?;
        let dir = node.dir.as_ref().map_or(home.into(), |it| home.join(it));
        Ok(Self { words, dir, env: node.env.clone().unwrap_or_default() })
    }
}

impl Member {
    pub(super) fn of((node, offset): &Placed<Node>, home: &Path) -> Result<Self> {
        let Node { run, dir, env, cpus, on, .. } = node;
        refuse(
            [
                ("run", run.is_some()),
                ("dir", dir.is_some()),
                ("env", env.is_some()),
                ("cpus", cpus.is_some()),
                ("on", on.is_some()),
            ],
            "lib",
        )?;
        ensure!(
            (1..pool::ID_BYTES).contains(&node.name.len()),
            "an id has from 1 to {} bytes",
            pool::ID_BYTES - 1
        );
        let words = shlex::split(node.args.as_deref().unwrap_or_default())
            .context("its `args` has an open quote")?;
        let callbacks = [
            &node.init,
            &node.func,
            &node.finalize,
            &node.expand_send,
            &node.expand_recv,
            &node.shrink_send,
            &node.shrink_recv,
        ];
        let callbacks = callbacks.map(|it| it.clone().filter(|it| !it.is_empty()));
        ensure!(callbacks[pool::Callback::Func as usize].is_some(), "it needs `func`");
        let mut values = BTreeMap::new();
        values.extend(
            [("title", &node.title), ("user_data", &node.user_data)]
                .into_iter()
                .filter_map(|(key, it)| Some((key.into(), it.clone()?))),
        );
        let mut hints = Hints::default();
        for (key, value) in node.hints.iter().flatten() {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            ensure!(hints.set(key, &text)?, "there is no hint {key:?}");
            values.insert(key.clone(), text);
        }
        ensure!(hints.smallest().is_some(), "its hints allow no number of ranks");
        // The loader looks for a bare name in its own places, unless it is beside the graph.
        let lib = node.lib.clone().unwrap_or_default();
        let lib = if lib.components().count() > 1 || home.join(&lib).exists() {
            home.join(lib)
        } else {
            lib
        };
        let argv = if words.is_empty() { vec![node.name.clone()] } else { words };
        let texts = argv
            .iter()
            .chain(values.values())
            .chain(callbacks.iter().flatten())
            .chain([&node.name]);
        ensure!(
            !texts.into_iter().any(|it| it.contains('\0')),
            "C cannot take a text with a NUL in it"
        );
        Ok(Self {
            spec: pool::Spec { id: node.name.clone(), lib, argv, callbacks, values },
            hints,
            offset: *offset,
        })
    }
}

impl Work {
    pub(super) fn digest(&self, cpus: Option<u32>) -> String {
        let work = match self {
            Self::Command(Command { words, env, .. }) => json!([words, env, cpus.unwrap_or(1)]),
            Self::Gang { members, .. } => {
                members.iter().map(|it| json!([it.spec.argv, it.spec.callbacks])).collect()
            }
        };
        // It is stored, and what `Hash` feeds a hasher may change with the compiler.
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(work.to_string().as_bytes());
        format!("{:016x}", hasher.finish())
    }
}

/// Finds tasks' costs, and keeps count of what it had to assume.
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub(super) struct Estimator<'a> {
    sites: &'a Sites,
    profile: &'a Profile,
    untried: usize,
    assumes_power: bool,
    lacks_power: bool,
    is_simulated: bool,
    has_gangs: bool,
}

impl<'a> Estimator<'a> {
    pub(super) fn new(sites: &'a Sites, profile: &'a Profile, is_simulated: bool) -> Self {
        Self {
            sites,
            profile,
            untried: 0,
            assumes_power: sites.assumes_power,
            lacks_power: false,
            is_simulated,
            has_gangs: false,
        }
    }

    fn is_device(&self, resource: ResourceId) -> bool {
        matches!(self.sites.places[resource], Place::Device { .. })
    }

    /// The resources that it can run on, each with how many units it takes there.
    fn fits(&self, node: &Node, work: &Work) -> Result<Vec<(ResourceId, u32)>> {
        let Sites { resources, places, pool, .. } = self.sites;
        if let Work::Gang { members, .. } = work {
            let (least, units): (u64, _) = (
                members.iter().filter_map(|it| it.hints.smallest()).map(u64::from).sum(),
                resources[*pool].units,
            );
            let with = if members.len() > 1 { "with those that it is coupled to, " } else { "" };
            ensure!(
                least <= u64::from(units),
                "{with}it needs {least} ranks, and the pool has {units}: see --ranks"
            );
            return Ok(vec![(*pool, u32::try_from(least)?)]);
        }
        let cpus = node.cpus.unwrap_or(1);
        ensure!(cpus > 0, "its `cpus` must be 1 or more");
        let width = |resource: ResourceId| match places[resource] {
            Place::Cpus(_) => (cpus <= resources[resource].units).then_some((resource, cpus)),
            Place::Device { .. } => node.on.is_some().then_some((resource, 1)),
            Place::Ranks => None,
        };
        let fits: Vec<_> = match &node.on {
            None => (0..resources.len()).filter_map(width).collect(),
            Some(names) => {
                let fit = |name: &String| {
                    width(self.sites.find(name)?).with_context(|| {
                        format!("resource {name:?} has fewer than its {cpus} CPUs")
                    })
                };
                names.list().iter().unique().map(fit).try_collect()?
            }
        };
        ensure!(
            !fits.is_empty(),
            "no resource that it may use has {}",
            count(cpus as usize, "CPU")
        );
        Ok(fits)
    }

    fn stated(&self, figure: Option<&Figure>, resource: ResourceId) -> Result<Option<f64>> {
        Ok(match figure {
            None => None,
            Some(Figure::Everywhere(value)) => Some(*value),
            Some(Figure::ByResource(table)) => {
                table.keys().try_for_each(|it| self.sites.find(it).map(drop))?;
                table.get(&self.sites.resources[resource].name).copied()
            }
        })
    }

    /// A measured time counts before a stated one. Where there is neither, it takes as long as on
    /// its slowest resource.
    pub(super) fn task(
        &mut self,
        node: &Node,
        name: String,
        work: &Work,
        digest: &str,
    ) -> Result<Task> {
        let fits = self.fits(node, work)?;
        let time = |&(resource, _): &(ResourceId, u32)| {
            let stated = self.stated(node.seconds.as_ref(), resource)?.map(seconds).transpose()?;
            anyhow::Ok(
                self.profile.time(&name, digest, &self.sites.resources[resource].name).or(stated),
            )
        };
        let times: Vec<_> = fits.iter().map(time).try_collect()?;
        let slowest = times.iter().flatten().max().copied();
        self.untried += usize::from(slowest.is_some() && times.contains(&None));
        let mut modes = Vec::new();
        for (&(resource, width), time) in fits.iter().zip(times) {
            let (stated, is_device) =
                (self.stated(node.watts.as_ref(), resource)?, self.is_device(resource));
            self.lacks_power |= stated.is_none() && is_device;
            self.assumes_power |= stated.is_none() && !is_device;
            let power = watts(stated.unwrap_or(if is_device {
                0.0
            } else {
                CPU_WATTS[1] * f64::from(width)
            }))?;
            let (mut compute, mut width) = (time.or(slowest).unwrap_or(GUESS), width);
            let mut joules = power * compute.seconds();
            if let Work::Gang { .. } = work {
                // Its work is spread over its mean size of last time, or over all the pool.
                let (mean, units) = (
                    self.profile.ranks(&name, digest).unwrap_or(width.into()),
                    self.sites.resources[resource].units,
                );
                let size =
                    u32::try_from(steps(mean / f64::from(units), units as usize))?.max(width);
                joules *= mean / f64::from(width);
                compute = compute.scaled(mean / f64::from(size));
                // A real run starts it as soon as its least size fits.
                width = if self.is_simulated { size } else { width };
                self.has_gangs = true;
            }
            modes.push(Mode { resource, width, cost: Cost { compute, joules, ..Cost::default() } });
        }
        let can_move =
            matches!(work, Work::Command(_)) && !fits.iter().any(|it| self.is_device(it.0));
        let checkpoints = if can_move { CHECKPOINTS } else { 1 };
        Ok(Task {
            name,
            size: 0,
            checkpoints,
            after: Vec::new(),
            arrival: Nanos::ZERO,
            modes: modes.into(),
            is_guess: slowest.is_none(),
        })
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let [idle, busy] = CPU_WATTS;
        let notes = [
 (self.has_gangs && self.is_simulated, "Each malleable task keeps one size here, the mean of its last run, and is taken to scale perfectly.".into()),
            (
                self.untried > 0,
                format!(
                    "For {}, a resource with no known time was taken to be as slow as the slowest.",
                    count(self.untried, "task")
                ),
            ),
            (
                self.assumes_power,
                format!(
                    "Where the graph states no power, the model takes {idle} W for a CPU, and {busy} W more while it has a task."
                ),
            ),
            (
                self.lacks_power,
                "The model leaves out tasks on devices that state no `watts`.".into(),
            ),
        ];
        notes.into_iter().filter(|it| it.0).map(|it| it.1).collect()
    }
}
