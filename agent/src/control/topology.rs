//! A machine's packages, NUMA nodes, caches, cores and online CPUs, as a tree of plain data.
//!
//! The tree is hwloc's: memory hangs from the object that it is local to, every leaf is a CPU, and
//! leaves may differ in depth. Topology order is the order of the leaves.

use super::hwloc;
use crate::cpus::CpuSet;
use anyhow::{Context, Result};
use ballast_common::{units::Cpu, words::plain};
use std::path::Path;
use std::sync::{Arc, Mutex};

/// What an object of the tree is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Machine,
    Package(usize),
    /// A die, a cluster, or the CPUs of a NUMA node.
    Group,
    Cache {
        level: usize,
        bytes: u64,
    },
    Core,
    Cpu(Cpu),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub(crate) kind: Kind,
    pub(crate) numa_nodes: Vec<usize>,
    pub(crate) children: Vec<Object>,
}

/// A CPU, and the objects above it by their numbers, which rise in topology order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Leaf {
    pub(super) cpu: Cpu,
    /// The leaf itself, where no core is known.
    pub(super) core: u32,
    /// The nearest object with memory.
    pub(super) numa: u32,
    /// The root, where no package is known.
    pub(super) package: u32,
    /// From the root down to the leaf itself.
    path: Vec<u32>,
    /// How much of the path the previous leaf has too.
    shared: u32,
}

/// A machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    root: Object,
    leaves: Vec<Leaf>,
    /// Each CPU's position in `leaves`, by its number.
    positions: Vec<Option<usize>>,
}

impl Object {
    /// The `allowed` part, and its lowest CPU, by which hwloc orders what it has restricted.
    fn within(&self, allowed: &CpuSet) -> Option<(Cpu, Self)> {
        let mut kept: Vec<_> = self.children.iter().filter_map(|it| it.within(allowed)).collect();
        kept.sort_by_key(|(lowest, _)| *lowest);
        let lowest = match self.kind {
            Kind::Cpu(cpu) => allowed.contains(cpu).then_some(cpu)?,
            _ => kept.first()?.0,
        };
        let children = kept.into_iter().map(|(_, child)| child).collect();
        Some((lowest, Self { kind: self.kind, numa_nodes: self.numa_nodes.clone(), children }))
    }

    /// The CPUs below, in topology order.
    pub(crate) fn cpus(&self) -> Vec<Cpu> {
        match self.kind {
            Kind::Cpu(cpu) => vec![cpu],
            _ => self.children.iter().flat_map(Self::cpus).collect(),
        }
    }

    /// How many CPUs are below.
    pub(super) fn weight(&self) -> usize {
        self.children.iter().map(Self::weight).sum::<usize>().max(1)
    }

    fn list_leaves(&self, mut leaf: Leaf, next: &mut u32, leaves: &mut Vec<Leaf>) {
        let number = std::mem::replace(next, *next + 1);
        leaf.path.push(number);
        if !self.numa_nodes.is_empty() {
            leaf.numa = number;
        }
        match self.kind {
            Kind::Package(_) => leaf.package = number,
            Kind::Core => leaf.core = number,
            Kind::Cpu(cpu) => {
                let core = if leaf.core == 0 { number } else { leaf.core };
                let shared = leaves.last().map_or(0, |previous| previous.shares(&leaf));
                return leaves.push(Leaf { cpu, core, shared, ..leaf });
            }
            _ => {}
        }
        for (child, leaf) in
            self.children.iter().zip(std::iter::repeat_n(leaf, self.children.len()))
        {
            child.list_leaves(leaf, next, leaves);
        }
    }
}

impl Leaf {
    fn depth(&self) -> u32 {
        u32::try_from(self.path.len()).unwrap_or_default()
    }

    fn shares(&self, other: &Self) -> u32 {
        self.path.iter().zip(&other.path).take_while(|(a, b)| a == b).map(|_| 1).sum()
    }
}

impl Topology {
    /// This machine with all its online CPUs, whatever the caller's cpuset and affinity are.
    pub fn here() -> Result<Self> {
        hwloc::this_machine().map(Self::new).context("cannot read this machine's topology")
    }

    /// The same, read again only when a CPU has come or gone.
    pub fn of_this_node() -> Result<Arc<Self>> {
        static KNOWN: Mutex<Option<Arc<Topology>>> = Mutex::new(None);
        let (known, online) = (&mut *crate::lock(&KNOWN), super::cgroup::online()?);
        let current = known.take().filter(|it| it.cpus() == online);
        Ok(Arc::clone(known.insert(current.map_or_else(|| Self::here().map(Arc::new), Ok)?)))
    }

    /// The machine in an XML file from lstopo, or in one of hwloc's synthetic descriptions.
    pub fn load(spec: &str) -> Result<Self> {
        let path = Path::new(spec);
        let is_file = path.exists()
            || spec.contains('/')
            || path.extension().is_some_and(|it| it.eq_ignore_ascii_case("xml"));
        let root = if is_file { hwloc::xml(path) } else { hwloc::synthetic(spec) };
        root.map(Self::new)
            .with_context(|| format!("cannot read the topology \"{}\"", plain(spec, 200)))
    }

    fn new(root: Object) -> Self {
        let mut leaves = Vec::new();
        root.list_leaves(Leaf::default(), &mut 0, &mut leaves);
        let mut positions =
            vec![None; leaves.iter().map(|it| it.cpu.0 as usize + 1).max().unwrap_or(0)];
        for (position, leaf) in leaves.iter().enumerate() {
            positions[leaf.cpu.0 as usize] = Some(position);
        }
        Self { root, leaves, positions }
    }

    /// The online CPUs.
    pub fn cpus(&self) -> CpuSet {
        self.leaves.iter().map(|leaf| leaf.cpu).collect()
    }

    /// The number of edges between two CPUs: 2 for SMT siblings, and `u32::MAX` if one is unknown.
    pub fn distance(&self, a: Cpu, b: Cpu) -> u32 {
        let [a, b] = [a, b].map(|cpu| Some(&self.leaves[self.position(cpu)?]));
        a.zip(b).map_or(u32::MAX, |(a, b)| a.depth() + b.depth() - 2 * a.shares(b))
    }

    /// The distance to each leaf from the one at `position`, in one pass.
    pub(super) fn distances(&self, position: usize) -> Vec<u32> {
        let (depth, mut all) = (self.leaves[position].depth(), vec![0; self.leaves.len()]);
        // Two leaves share the least that any neighbours between them share.
        let (mut before, mut after) = (depth, depth);
        for at in (0..position).rev() {
            before = before.min(self.leaves[at + 1].shared);
            all[at] = depth + self.leaves[at].depth() - 2 * before;
        }
        for (leaf, distance) in self.leaves.iter().zip(&mut all).skip(position + 1) {
            after = after.min(leaf.shared);
            *distance = depth + leaf.depth() - 2 * after;
        }
        all
    }

    /// The machine as if it had only the `allowed` CPUs, unless it has none of them.
    pub(super) fn within(&self, allowed: &CpuSet) -> Option<Self> {
        self.root.within(allowed).map(|(_, root)| Self::new(root))
    }

    pub(crate) fn root(&self) -> &Object {
        &self.root
    }

    pub(super) fn leaves(&self) -> &[Leaf] {
        &self.leaves
    }

    fn position(&self, cpu: Cpu) -> Option<usize> {
        *self.positions.get(cpu.0 as usize)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_counts_edges() {
        let machine = Topology::load("pack:2 l3:2 core:2 pu:2(indexes=2*8:1*2)").unwrap();
        let from_first = [0, 8, 1, 2, 4, 16].map(|cpu| machine.distance(Cpu(0), Cpu(cpu)));
        assert_eq!(from_first, [0, 2, 4, 6, 8, u32::MAX]);
    }

    #[test]
    fn one_pass_gives_the_same_distances_on_leaves_of_unequal_depth() {
        let mut root = Topology::load("pack:2 l2:2 core:2 pu:2").unwrap().root;
        root.children[1].children[0] = root.children[1].children[0].children[1].clone();
        let machine = Topology::new(root);
        for (position, from) in machine.leaves.iter().enumerate() {
            let each: Vec<_> =
                machine.leaves.iter().map(|to| machine.distance(from.cpu, to.cpu)).collect();
            assert_eq!(machine.distances(position), each);
        }
    }

    #[test]
    fn this_machine_is_read_whole_and_without_plugins() {
        use nix::{sched, unistd::Pid};
        let (me, mut one) = (Pid::from_raw(0), sched::CpuSet::new());
        one.set(sched::sched_getcpu().unwrap()).unwrap();
        sched::sched_setaffinity(me, &one).unwrap();
        let read = |path| std::fs::read_to_string(path).unwrap();
        let online = read("/sys/devices/system/cpu/online").parse().unwrap();
        assert_eq!(Topology::here().unwrap().cpus(), online);
        assert_eq!(sched::sched_getaffinity(me).unwrap(), one);
        assert!(!read("/proc/self/maps").contains("/hwloc_"));
        assert_eq!(std::env::var_os("HWLOC_PLUGINS_PATH"), None);
    }

    #[test]
    fn each_bad_description_is_named() {
        for (spec, expected) in [
            ("pack:4096 core:4096 pu:4096", "it has 68719476736 CPUs, and the limit is 2048"),
            ("pack:2 [numa(memory=1GB)] l3:1(size=4MB) 1025", "it has 2050 CPUs"),
            ("pu:2(indexes=0,4000000000)", "its indexes go beyond 2047"),
            ("pu:2(indexes=0,99999999999999999999)", "its indexes go beyond 2047"),
            ("pu:2(indexes=1,1)", "a number twice"),
            ("pack:2 core:four", "core:four is no level"),
            ("shelf:2 pu:2", "expected an XML file, or levels"),
            ("pack:0 pu:2", "expected an XML file, or levels"),
            ("", "expected an XML file, or levels"),
            ("absent.xml", "No such file"),
            ("Cargo.toml", "it is not XML"),
        ] {
            let error = format!("{:#}", Topology::load(spec).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
