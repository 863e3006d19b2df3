//! The regions that a program names through the DLB library, over the ranks of a world.

use super::{Rank, World};
use ballast_common::{pool::PARKED, talp::Whole, units::Nanos};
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

impl Rank {
    /// How long it was parked in a pool of malleable tasks. Its threads' times leave that out.
    pub fn parked(&self) -> Nanos {
        self.regions.iter().filter(|it| it.name == PARKED).map(|it| it.times.elapsed_ns).sum()
    }
}

/// A world's regions, in the order in which they were named.
pub(super) fn of(world: &World) -> Vec<RegionSummary<'_>> {
    let all = || {
        world.ranks.iter().flat_map(|rank| {
            rank.regions
                .iter()
                .filter(|it| it.name != PARKED)
                .map(|it| (it.name.as_str(), (&rank.host, it.times)))
        })
    };
    let mut parts = all().into_group_map();
    let names = all().filter_map(|(name, _)| parts.remove_entry(name));
    names.map(|(name, parts)| RegionSummary { name, whole: Whole::of(parts) }).collect()
}
