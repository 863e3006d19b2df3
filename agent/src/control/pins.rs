//! Where each thread of a process goes when the process's mask changes. It has no effects.
//!
//! A thread that had the whole mask gets the whole new one. One that was pinned to a part keeps its
//! position: the third CPU of the old mask becomes the third of the new.

use crate::cpus::CpuSet;
use ballast_common::units::Pid;
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap};

/// The masks of a process's threads.
pub type Masks = BTreeMap<Pid, CpuSet>;

/// The masks that `threads` should have within `new`. `first` has the pins that the process started
/// with inside `start`, which outlast a time on fewer CPUs.
pub fn carry_over(threads: &Masks, first: &Masks, start: &CpuSet, new: &CpuSet) -> Masks {
    let (old, targets) = (threads.values().collect::<CpuSet>(), new.iter().collect_vec());
    let mut neighbours = HashMap::new();
    let mut moved = |pin: &CpuSet, whole: &CpuSet| {
        if pin == whole {
            return new.clone();
        }
        // Threads that shared a pin spread out when there is room.
        let earlier = neighbours.entry(pin.clone()).and_modify(|it| *it += 1).or_insert(0_usize);
        let positions = whole.iter().positions(|cpu| pin.contains(cpu));
        positions.map(|index| targets[(index + *earlier * whole.len()) % targets.len()]).collect()
    };
    let place = |(tid, now)| (tid, first.get(tid).map_or((now, &old), |pin| (pin, start)));
    threads
        .iter()
        .map(place)
        .map(|(tid, (pin, whole)): (&Pid, _)| (*tid, moved(pin, whole)))
        .collect()
}

/// The masks for those of `threads` that have strayed from `mask`. A runtime pins its new threads to
/// the CPUs that it saw at the `start`.
pub fn strays(threads: &Masks, start: &CpuSet, mask: &CpuSet) -> Masks {
    let strayed = threads.iter().filter(|(_, now)| !now.is_subset(mask));
    let pins =
        strayed.map(|(tid, now)| (*tid, if now.is_subset(start) { now } else { start }.clone()));
    let pins = pins.collect();
    carry_over(&pins, &pins, start, mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masks(lists: &str) -> Masks {
        (1..).map(Pid).zip(lists.split_whitespace().map(|it| it.parse().unwrap())).collect()
    }

    #[test]
    fn pins_keep_their_positions() {
        for (now, first, new, expected) in [
            ("0-3 0-3", "", "5,7", "5,7 5,7"),
            ("0 1 2 3 0-3", "", "4-7", "4 5 6 7 4-7"),
            ("0,8 1,9", "", "2-3,10-11", "2,10 3,11"),
            ("0 1 2 3", "", "6-7", "6 7 6 7"),
            ("0 0 1 1", "", "4-7", "4 6 5 7"),
            ("6 6 6 6 6", "3 2 1 0", "4-7", "7 6 5 4 4-7"),
        ] {
            let start = masks(first).values().collect();
            let moved = carry_over(&masks(now), &masks(first), &start, &new.parse().unwrap());
            assert_eq!(moved, masks(expected), "{now} to {new}");
        }
    }

    #[test]
    fn only_strays_are_brought_back() {
        let [start, mask] = ["0-1", "4-5"].map(|it| it.parse().unwrap());
        assert_eq!(strays(&masks("1 0-7 4"), &start, &mask), masks("5 4-5"));
    }
}
