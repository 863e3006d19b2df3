//! Groups measured processes into MPI worlds.

use super::ledger::{Member, Node};
use crate::record::World;
use std::collections::{HashMap, HashSet};

/// The worlds that `members` make up, oldest first.
///
/// Two processes with one seat are in two worlds: launchers reuse their names. A process that was
/// never seen in MPI counts only if it fills an empty seat beside others that were.
pub fn assemble<'a>(members: impl IntoIterator<Item = &'a Member>, node: &Node) -> Vec<World> {
    let mut members: Vec<_> =
        members.into_iter().map(|member| (!member.uses_mpi(), member)).collect();
    members.sort_by_key(|(idle, member)| (*idle, member.identity.adopted));
    let mut worlds = Vec::<World>::new();
    let (mut by_name, mut taken) = (HashMap::<_, Vec<usize>>::new(), HashSet::new());
    for (idle, member) in members {
        let seat = &member.identity.seat;
        let namesakes = by_name.entry((seat.launcher, &seat.world)).or_default();
        let free = namesakes.iter().copied().find(|&index| !taken.contains(&(index, seat.rank)));
        let Some(index) = free.or((!idle).then_some(worlds.len())) else { continue };
        if free.is_none() {
            let again = if namesakes.is_empty() {
                String::new()
            } else {
                format!("#{}", namesakes.len() + 1)
            };
            let (id, launcher) = (format!("{}{again}", seat.world), seat.launcher.to_owned());
            worlds.push(World { id, launcher, size: seat.size, ranks: Vec::new() });
            namesakes.push(index);
        }
        taken.insert((index, seat.rank));
        worlds[index].ranks.push(member.rank(node));
    }
    for world in &mut worlds {
        world.ranks.sort_by_key(|rank| rank.rank);
    }
    worlds
}
