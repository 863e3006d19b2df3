//! Our graphs and DTG's, checked and put in terms of the task model.
//!
//! Tasks that are coupled must run at the same time, so to the planner they are one task: a gang.

mod file;
mod node;
pub(crate) mod profile;
mod sites;

pub(crate) use node::{Command, Member};
pub(crate) use sites::{Machine, Place};

use super::{
    model::{self, Application, MAX_TASKS, Resource, Task, Workload, in_order},
    source::Source,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{pool::Coupling, units::Nanos};
use file::{File, Node, Placed};
use itertools::Itertools;
use node::Estimator;
use profile::Profile;
use sites::Sites;
use std::{collections::HashMap, path::Path};

/// What a task does.
pub(crate) enum Work {
    Command(Command),
    Gang { members: Vec<Member>, couplings: Vec<Coupling> },
}

pub(crate) struct Graph {
    pub(crate) source: Source,
    pub(crate) resources: Vec<Resource>,
    /// What each resource is.
    pub(crate) places: Vec<Place>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) works: Vec<Work>,
    /// A digest of each work, and where in the source it stands.
    pub(crate) digests: Vec<String>,
    offsets: Vec<usize>,
    pub(crate) notes: Vec<String>,
}

/// The nodes of a file, by name.
struct Index<'a> {
    source: &'a Source,
    nodes: &'a [Placed<Node>],
    positions: HashMap<&'a str, usize>,
}

impl<'a> Index<'a> {
    fn new(source: &'a Source, nodes: &'a [Placed<Node>]) -> Result<Self> {
        ensure!(
            (1..=MAX_TASKS).contains(&nodes.len()),
            source
                .error(0, format!("a graph has from 1 to {MAX_TASKS} tasks, not {}", nodes.len()))
        );
        let mut positions = HashMap::new();
        for (position, (node, offset)) in nodes.iter().enumerate() {
            let is_new = positions.insert(node.name.as_str(), position).is_none();
            ensure!(
                is_new,
                source.error(*offset, format!("there is already a task {:?}", node.name))
            );
        }
        Ok(Self { source, nodes, positions })
    }

    fn find(&self, name: &str, offset: usize) -> Result<usize> {
        self.positions
            .get(name)
            .copied()
            .ok_or_else(|| self.source.error(offset, format!("there is no task {name:?}")))
    }

    /// For each node, the first of those that it is coupled with, however indirectly.
    fn gangs(&self, file: &File) -> Result<Vec<usize>> {
        let mut gangs = (0..self.nodes.len()).collect_vec();
        let root = |gangs: &[usize], node| {
            itertools::iterate(node, |it| gangs[*it]).find(|it| gangs[*it] == *it).unwrap_or(node)
        };
        for ((name, tasks), offset) in &file.couplings {
            let members: Vec<_> = tasks.iter().map(|it| self.find(it, *offset)).try_collect()?;
            let is_sound = !members.is_empty()
                && members.iter().all_unique()
                && members.iter().all(|it| self.nodes[*it].0.lib.is_some());
            ensure!(
                is_sound,
                self.source.error(
                    *offset,
                    format!("coupling {name:?} must list tasks that have a `lib`, each once")
                )
            );
            let roots = members.iter().map(|it| root(&gangs, *it)).collect_vec();
            let first = roots.iter().copied().min().unwrap_or_default();
            roots.into_iter().chain(members).for_each(|it| gangs[it] = first);
        }
        Ok((0..gangs.len()).map(|it| root(&gangs, it)).collect())
    }

    /// For each gang, those that it waits for.
    fn dependencies(&self, file: &File, gangs: &[usize]) -> Result<Vec<Vec<usize>>> {
        let own = self.nodes.iter().flat_map(|(node, at)| {
            node.after.iter().flat_map(file::Names::list).map(|it| ([it, &node.name], *at))
        });
        let mut after = vec![Vec::new(); gangs.len()];
        for ([first, second], offset) in
            own.chain(file.edges.iter().map(|(it, at)| (it.each_ref(), *at)))
        {
            let [from, to] = [gangs[self.find(first, offset)?], gangs[self.find(second, offset)?]];
            let why = || {
                format!(
                    "{second:?} cannot wait for {first:?}: they are coupled, and so run together"
                )
            };
            ensure!(from != to || first == second, self.source.error(offset, why()));
            after[to].push(from);
        }
        Ok(after.into_iter().map(|it| it.into_iter().unique().collect()).collect())
    }
}

impl Graph {
    pub(crate) fn read(path: &Path, machine: &Machine, profile: &Profile) -> Result<Self> {
        Self::of(Source::read(path)?, machine, profile)
    }

    fn of(source: Source, machine: &Machine, profile: &Profile) -> Result<Self> {
        let is_json = source.path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
        let file = if is_json { File::of_json(&source)? } else { File::of_toml(&source)? };
        let (index, sites) =
            (Index::new(&source, &file.nodes)?, Sites::new(&source, &file, machine)?);
        let gangs = index.gangs(&file)?;
        let after = index.dependencies(&file, &gangs)?;
        let members = gangs.iter().copied().zip(&file.nodes).into_group_map();
        let name = |gang: &usize| members[gang].iter().map(|it| &it.0.name).join(" + ");
        let order = in_order(&after).map_err(|cycle| {
            let names = cycle.iter().chain(cycle.first()).map(|it| format!("{:?}", name(it)));
            source.error(
                file.nodes[cycle[0]].1,
                format!("there is a cycle: {}", names.take(20).join(" waits for ")),
            )
        })?;
        let order = order.into_iter().filter(|it| gangs[*it] == *it).collect_vec();
        let ids: HashMap<_, _> = order.iter().copied().zip(0..).collect();
        let couplings = file
            .couplings
            .iter()
            .map(|it| &it.0)
            .into_group_map_by(|it| gangs[index.positions[&*it.1[0]]]);
        let home =
            std::path::absolute(&source.path)?.parent().context("the graph is no file")?.to_owned();
        let mut estimator = Estimator::new(&sites, profile, machine.limit.is_none());
        let (mut tasks, mut works, mut digests) = (Vec::new(), Vec::new(), Vec::new());
        for gang in &order {
            let (nodes, name) = (&members[gang], name(gang));
            let blame = |(node, offset): &Placed<Node>, error: anyhow::Error| {
                source.error(*offset, format!("task {:?}: {error:#}", node.name))
            };
            let work = if nodes[0].0.lib.is_none() {
                Work::Command(Command::of(&nodes[0].0, &home).map_err(|it| blame(nodes[0], it))?)
            } else {
                let members = nodes
                    .iter()
                    .map(|it| Member::of(it, &home).map_err(|error| blame(it, error)))
                    .try_collect()?;
                let position = |name: &String| nodes.iter().position(|it| it.0.name == *name);
                let coupling = |(name, tasks): &&(String, Vec<String>)| Coupling {
                    name: name.clone(),
                    members: tasks.iter().filter_map(position).collect(),
                };
                Work::Gang {
                    members,
                    couplings: couplings.get(gang).into_iter().flatten().map(coupling).collect(),
                }
            };
            let digest = work.digest(nodes[0].0.cpus);
            let arrivals = nodes
                .iter()
                .map(|it| model::seconds(it.0.at.unwrap_or(0.0)).map_err(|error| blame(it, error)));
            let arrival = arrivals.process_results(|it| it.max())?.unwrap_or_default();
            let task = estimator
                .task(&nodes[0].0, name, &work, &digest)
                .map_err(|it| blame(nodes[0], it))?;
            tasks.push(Task {
                after: after[*gang].iter().map(|it| ids[it]).collect(),
                arrival,
                ..task
            });
            works.push(work);
            digests.push(digest);
        }
        let (notes, offsets) =
            (estimator.notes(), order.iter().map(|it| file.nodes[*it].1).collect());
        let Sites { resources, places, .. } = sites;
        Ok(Self { source, resources, places, tasks, works, digests, offsets, notes })
    }

    /// It can be simulated once every task has a time.
    pub(crate) fn workload(&self) -> Result<Workload> {
        if let Some((task, offset)) = self.tasks.iter().zip(&self.offsets).find(|it| it.0.is_guess)
        {
            bail!(self.source.error(
                *offset,
                format!(
                    "task {:?} has no profile: give it `seconds`, or run the graph once",
                    task.name
                )
            ));
        }
        let applications = vec![Application { at: Nanos::ZERO, tasks: self.tasks.clone() }];
        Ok(Workload { resources: self.resources.clone(), applications })
    }

    /// The malleable tasks.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Member> {
        self.works.iter().flat_map(|it| {
            if let Work::Gang { members, .. } = it { members.as_slice() } else { &[] }
        })
    }
}

#[cfg(test)]
mod tests;
