//! Other processes' times: from their sheets, and from the agent for ranks that have none.

use crate::{agent, code::Code, drom, segment::Segment, system};
use ballast_common::{
    pop::Load,
    sheet::{Copy, GLOBAL},
    units::Pid,
};
use itertools::Itertools;
use std::{fs::File, sync::atomic::Ordering::Acquire};

/// One process's time in a region.
pub(crate) type Part = (Pid, Load);

fn sheet(segment: Segment, slot: usize) -> Option<Copy> {
    let holder = segment.holder(slot);
    let (pid, descriptor) = (holder.pid.load(Acquire), holder.sheet.load(Acquire).checked_sub(1)?);
    let copy = Copy::read(&File::open(format!("/proc/{pid}/fd/{descriptor}")).ok()?, system::now())
        .ok()?;
    (copy.pid == Pid(pid)).then_some(copy)
}

/// The time of each process that has the region `name`, in the order of their ids.
pub(crate) fn region(name: &str, asks_agent: bool) -> Result<Vec<Part>, Code> {
    let (segment, name) =
        (drom::attached()?, if name.eq_ignore_ascii_case(GLOBAL) { GLOBAL } else { name });
    let own = segment.taken().filter_map(|slot| {
        let copy = sheet(segment, slot)?;
        Some((copy.pid, copy.regions.iter().find(|it| it.0 == name)?.1.load()))
    });
    let others = asks_agent.then(agent::times).into_iter().flatten().filter_map(|rank| {
        let named = || rank.regions.iter().find(|it| it.0 == name).map(|it| it.1);
        Some((rank.pid, if name == GLOBAL { rank.load } else { named()? }))
    });
    Ok(own.chain(others).unique_by(|it| it.0).sorted_by_key(|it| it.0).collect())
}

/// One process's time so far. Zero stands for the caller.
pub(crate) fn process(pid: Pid) -> Result<Load, Code> {
    if pid == Pid(0) || pid == system::pid() {
        return Ok(super::regions()?.read(super::Handle::Global)?.1.load());
    }
    let segment = drom::attached()?;
    let own =
        segment.find(pid).and_then(|slot| Some(sheet(segment, slot)?.regions.first()?.1.load()));
    own.or_else(|| agent::times().into_iter().find(|it| it.pid == pid).map(|it| it.load))
        .ok_or(Code::NO_PROCESS)
}
