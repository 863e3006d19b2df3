//! Asks hwloc for a machine's tree, and copies it out. Nothing else touches the library.

use super::topology::{Kind, Object};
use crate::{kernel::environment, text_of};
use anyhow::{Context, Result, ensure};
use ballast_common::{thread::MAX_CPUS, units::Cpu, words::plain};
use hwlocality::{
    object::{TopologyObject, attributes::ObjectAttributes, types::ObjectType},
    topology::builder::{BuildFlags, TopologyBuilder},
};
use itertools::Itertools;
use std::{path::Path, sync::Once};

const MOST_XML_BYTES: u64 = 32 << 20;

/// hwloc's plugins bring in GPU drivers and libxml2, and only a variable keeps them out. It looks
/// for them when no topology exists, so the first one is kept for good.
fn builder() -> TopologyBuilder {
    static FIRST: Once = Once::new();
    let keep_one = || std::mem::forget(TopologyBuilder::new());
    FIRST.call_once(|| environment::with(c"HWLOC_PLUGINS_PATH=", keep_one));
    TopologyBuilder::new()
}

pub(super) fn this_machine() -> Result<Object> {
    // The x86 component runs the caller on each CPU in turn, and Linux's needs no help from it.
    let builder = builder().without_component("x86")?;
    let found = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED)?.build()?;
    ensure!(
        found.is_this_system(),
        "an HWLOC_ variable describes another machine: unset it, or set HWLOC_THISSYSTEM=1"
    );
    copy(found.root_object())
}

pub(super) fn xml(path: &Path) -> Result<Object> {
    // hwloc's own parser knows only the line ends that lstopo writes.
    let text =
        text_of(path, MOST_XML_BYTES)?.trim().replace('\r', "\n").replace("\n\n", "\n") + "\n";
    ensure!(text != "\n", "it is empty");
    let found = builder().from_xml(&text).ok().and_then(|it| it.build().ok());
    copy(found.context("it is not XML as `lstopo FILE.xml` writes it")?.root_object())
}

pub(super) fn synthetic(description: &str) -> Result<Object> {
    const EXPECTED: &str = "expected an XML file, or levels such as \"package:2 core:4 pu:2\"";
    let description = description.split_whitespace().join(" ");
    // hwloc would build any number of objects, and masks of any length.
    let levels =
        description.split_inclusive([')', ']']).filter_map(|it| it.split(['(', '[', ']']).next());
    let mut cpus = 1.0;
    for level in levels.flat_map(str::split_whitespace) {
        let count = level.split_once(':').map_or(level, |(_, count)| count).parse::<u64>();
        cpus *=
            count.ok().with_context(|| format!("{} is no level: {EXPECTED}", plain(level, 40)))?
                as f64;
    }
    ensure!(cpus <= MAX_CPUS.into(), "it has {cpus} CPUs, and the limit is {MAX_CPUS}");
    let indexes =
        description.split("indexes=").skip(1).filter_map(|it| it.split([' ', ')']).next());
    for list in indexes.filter(|it| it.chars().all(|it| it.is_ascii_digit() || it == ',')) {
        let numbers = list.split_terminator(',').map(|it| it.parse().unwrap_or(u64::MAX));
        let numbers = numbers.collect_vec();
        ensure!(numbers.iter().all_unique(), "its indexes hold a number twice");
        ensure!(
            numbers.iter().all(|it| *it < MAX_CPUS.into()),
            "its indexes go beyond {}",
            MAX_CPUS - 1
        );
    }
    let found = builder().from_synthetic(&description).ok().and_then(|it| it.build().ok());
    copy(found.context(EXPECTED)?.root_object())
}

fn cpu(number: usize) -> Result<Cpu> {
    let fitting = u32::try_from(number).ok().filter(|it| *it < MAX_CPUS);
    fitting
        .map(Cpu)
        .with_context(|| format!("it has CPU {number}, and numbers end at {}", MAX_CPUS - 1))
}

fn copy(object: &TopologyObject) -> Result<Object> {
    let kind = match (object.object_type(), object.attributes()) {
        (ObjectType::Machine, _) => Kind::Machine,
        (ObjectType::Package, _) => Kind::Package(object.logical_index()),
        (ObjectType::Core, _) => Kind::Core,
        (ObjectType::PU, _) => Kind::Cpu(cpu(object.os_index().context("a CPU has no number")?)?),
        (_, Some(ObjectAttributes::Cache(cache))) => {
            Kind::Cache { level: cache.depth(), bytes: cache.size().map_or(0, u64::from) }
        }
        _ => Kind::Group,
    };
    // A NUMA node without CPUs hangs from an object that has none either.
    let has_cpus = |child: &&TopologyObject| child.cpuset().is_some_and(|it| !it.is_empty());
    Ok(Object {
        kind,
        numa_nodes: object.memory_children().filter_map(TopologyObject::os_index).collect(),
        children: object.normal_children().filter(has_cpus).map(copy).try_collect()?,
    })
}
