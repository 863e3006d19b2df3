//! The resources of a graph: its sets of CPUs, its devices, and the pool of its malleable tasks.

use super::file::{File, Site};
use crate::{
    cpus::CpuSet,
    tasks::{
        model::{MAX_RESOURCES, Resource, ResourceId},
        source::Source,
    },
};
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

/// The model's watts for one CPU where the graph states none: while idle, and more while busy.
pub(super) const CPU_WATTS: [f64; 2] = [2.0, 8.0];

/// Where a graph is to run.
pub(crate) struct Machine {
    /// The CPUs for a graph that names none.
    pub(crate) cpus: CpuSet,
    /// The CPUs that a graph may name. There is no limit in a simulation, and only there.
    pub(crate) limit: Option<CpuSet>,
    /// The size of the pool.
    pub(crate) ranks: u32,
    /// Whether all of the pool is on this node.
    pub(crate) is_local: bool,
}

pub(crate) enum Place {
    Cpus(CpuSet),
    /// With the CPUs for its task's threads, if it has its own.
    Device {
        env: BTreeMap<String, String>,
        cpus: Option<CpuSet>,
    },
    /// Ranks that are not one to a CPU of this node.
    Ranks,
}

#[derive(Default)]
pub(super) struct Sites {
    pub(super) resources: Vec<Resource>,
    pub(super) places: Vec<Place>,
    /// The resource whose units are the pool's ranks.
    pub(super) pool: ResourceId,
    /// Whether some CPUs' idle power is the model's own.
    pub(super) assumes_power: bool,
    named: CpuSet,
}

pub(super) fn watts(value: f64) -> Result<f64> {
    ensure!((0.0..=1e7).contains(&value), "{value} is not a power from 0 to 10000000 watts");
    Ok(value)
}

impl Sites {
    pub(super) fn find(&self, name: &str) -> Result<ResourceId> {
        self.resources
            .iter()
            .position(|it| it.name == name)
            .with_context(|| format!("there is no resource {name:?}"))
    }

    fn add(&mut self, name: &str, units: u32, idle_watts: Option<f64>, place: Place) -> Result<()> {
        ensure!(self.find(name).is_err(), "there is already a resource of that name");
        ensure!(
            self.resources.len() < MAX_RESOURCES,
            "there are more than {MAX_RESOURCES} resources"
        );
        let has_cpus = !matches!(place, Place::Device { .. });
        self.assumes_power |= has_cpus && idle_watts.is_none();
        let idle_watts = watts(idle_watts.unwrap_or(if has_cpus {
            CPU_WATTS[0] * f64::from(units)
        } else {
            0.0
        }))?;
        self.resources.push(Resource { name: name.into(), units, idle_watts });
        self.places.push(place);
        Ok(())
    }

    fn add_site(
        &mut self,
        name: &str,
        site: &Site,
        is_device: bool,
        machine: &Machine,
    ) -> Result<()> {
        if let Some(cpus) = &site.cpus {
            ensure!(!cpus.is_empty(), "its `cpus` is empty");
            let shared = cpus & &self.named;
            ensure!(shared.is_empty(), "an earlier resource has {} too", shared.named());
            if let Some(limit) = machine.limit.as_ref().filter(|it| !cpus.is_subset(it)) {
                bail!(
                    "it has {}, and this run may use only {}",
                    (cpus - limit).named(),
                    limit.named()
                );
            }
            self.named = &self.named | cpus;
        }
        if is_device {
            return self.add(
                name,
                1,
                site.idle_watts,
                Place::Device {
                    env: site.env.clone().unwrap_or_default(),
                    cpus: site.cpus.clone(),
                },
            );
        }
        ensure!(site.env.is_none(), "only a [device] has `env`");
        let cpus = site.cpus.clone().context("it needs `cpus`, such as \"0-3\"")?;
        self.add(name, cpus.len().try_into()?, site.idle_watts, Place::Cpus(cpus))
    }

    pub(super) fn new(source: &Source, file: &File, machine: &Machine) -> Result<Self> {
        let mut sites = Self::default();
        let all =
            file.sets.iter().map(|it| (it, false)).chain(file.devices.iter().map(|it| (it, true)));
        for (((name, site), offset), is_device) in all {
            let added = sites.add_site(name, site, is_device, machine);
            added.map_err(|it| source.error(*offset, format!("resource {name:?}: {it:#}")))?;
        }
        let (rest, has_pool) =
            (&machine.cpus - &sites.named, file.nodes.iter().any(|it| it.0.lib.is_some()));
        let has_commands = file.nodes.iter().any(|it| it.0.lib.is_none());
        let units = rest.len().try_into()?;
        // One rank to each CPU can take turns with commands.
        let is_one = file.sets.is_empty() && machine.is_local && machine.ranks == units;
        let mut own = |name, units, place| {
            sites.pool = sites.resources.len();
            sites
                .add(name, units, None, place)
                .map_err(|it| source.error(0, format!("resource {name:?}: {it:#}")))
        };
        if file.sets.is_empty() && units > 0 && (has_commands || is_one) {
            own("cpu", units, Place::Cpus(rest))?;
        }
        if has_pool && !is_one {
            own("ranks", machine.ranks, Place::Ranks)?;
        }
        Ok(sites)
    }
}
