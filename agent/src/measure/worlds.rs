//! Groups measured processes into MPI worlds, and those into a record.

use super::member::{Member, Node};
use crate::record::{Record, World};
use std::collections::{HashMap, HashSet};

/// The record of the worlds that `members` make up, oldest first.
///
/// Two processes with one seat are in two worlds: launchers reuse their names. A process that was
/// never seen in MPI counts only if it fills an empty seat beside others that were.
pub fn assemble<'a>(members: impl IntoIterator<Item = &'a Member>, node: &Node) -> Record {
    let members = members.into_iter().filter(|member| member.has_been_read());
    let mut members: Vec<_> = members.map(|member| (!member.uses_mpi(), member)).collect();
    // Those that have yet to call Init are no ranks so far.
    members.retain(|(idle, member)| !(*idle && member.admission.is_starting && member.is_open()));
    members.sort_by_key(|(idle, member)| (*idle, member.admission.adopted));
    let mut record = Record::default();
    let (mut by_name, mut taken) = (HashMap::<_, Vec<usize>>::new(), HashSet::new());
    for (idle, member) in members {
        let identity = member.identity();
        let seat = &identity.seat;
        let namesakes = by_name.entry(&seat.world).or_default();
        let free = namesakes.iter().copied().find(|&index| !taken.contains(&(index, seat.rank)));
        let Some(index) = free.or((!idle).then_some(record.worlds.len())) else { continue };
        if free.is_none() {
            let again = if namesakes.is_empty() {
                String::new()
            } else {
                format!("-{}", namesakes.len() + 1)
            };
            let (id, launcher) = (format!("{}{again}", seat.world), seat.launcher.to_owned());
            record.worlds.push(World { id, launcher, size: seat.size, ranks: Vec::new() });
            namesakes.push(index);
        }
        taken.insert((index, seat.rank));
        record.worlds[index].ranks.push(member.rank(node));
        if record.command.is_empty() {
            record.command.clone_from(&identity.command);
        }
        if let Some(cpus) = identity.allocation.as_ref().and_then(|allocation| allocation.cpus) {
            record.allocated_cpus.insert(node.host.clone(), cpus);
        }
    }
    for world in &mut record.worlds {
        world.ranks.sort_by_key(|rank| rank.rank);
    }
    record.span_its_ranks();
    record
}
