//! `DLB_PrintShmem`: who has which CPUs.

use crate::{code::Code, drom, segment::Segment, system};
use ballast_common::units::{Cpu, Pid};
use itertools::Itertools;
use std::sync::atomic::Ordering::Relaxed;

fn cell(segment: Segment, first: usize, cpu: Cpu, has_colour: bool) -> String {
    let word = segment.pool(first).words().word(cpu);
    let id = |name: Option<Pid>| name.and_then(|it| segment.named(it)).map(|it| segment.id(it));
    let (owner, guest) = (id(word.owner()), id(word.guest()));
    let (state, colour) = match (owner, guest, word.is_lent()) {
        (None, None, _) => ("off", 37),
        (_, None, true) => ("idle", 32),
        (_, None, false) => ("busy", 31),
        (Some(_), Some(_), false) => ("reclaimed", 35),
        (_, Some(_), _) => ("lent", 33),
    };
    let [owner, guest] = [owner, guest].map(|it| it.map_or("-".into(), |it| it.to_string()));
    let text = format!("{:>4} {owner:>8} {guest:>8} {state:<9}", cpu.0);
    if has_colour { format!("\x1b[{colour}m{text}\x1b[0m") } else { text }
}

/// The processes, and the CPUs of each colour in so many `columns`.
pub(crate) fn describe(columns: usize, has_colour: bool) -> Result<String, Code> {
    drom::visiting(|segment| {
        let locked = segment.lock();
        let slots = locked.reap().taken();
        let mut lines = vec![format!("{:>10}  {:<20}{:<20}Stolen", "Process", "Mask", "Next mask")];
        lines.extend(slots.clone().map(|it| {
            let slot = segment.slot(it);
            format!(
                "{:>10}  {:<20}{:<20}{}",
                segment.id(it),
                slot.mask.get(),
                slot.future.get(),
                slot.stolen.get()
            )
        }));
        for first in slots.unique_by(|it| segment.holder(*it).pool.load(Relaxed)) {
            lines.push(format!(
                "\nColour {}: CPU, owner, guest, state",
                segment.pool(first).key.load(Relaxed) >> 1
            ));
            let cells = system::cpus()
                .iter()
                .map(|cpu| cell(segment, first, cpu, has_colour))
                .collect_vec();
            lines.extend(cells.chunks(columns).map(|row| row.join(" |").trim_end().to_owned()));
        }
        Ok(lines.join("\n"))
    })
}
