//! The regions that a program names through the DLB library, over the ranks of a world.

use super::World;
use ballast_common::talp::Whole;
use itertools::Itertools;
use serde::Serialize;

/// One region of one world.
#[derive(Clone, Debug, Serialize)]
pub struct RegionSummary<'a> {
    /// What the program calls it.
    pub name: &'a str,
    /// Its figures.
    #[serde(flatten)]
    pub whole: Whole,
}

/// A world's regions, in the order in which they were named.
pub(super) fn of(world: &World) -> Vec<RegionSummary<'_>> {
    let all = || {
        world.ranks.iter().flat_map(|rank| {
            rank.regions.iter().map(|it| (it.name.as_str(), (&rank.host, it.times)))
        })
    };
    let mut parts = all().into_group_map();
    let names = all().filter_map(|(name, _)| parts.remove_entry(name));
    names.map(|(name, parts)| RegionSummary { name, whole: Whole::of(parts) }).collect()
}
