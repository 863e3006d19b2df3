//! Shares a pool's ranks between its tasks. It has no effects.
//!
//! Each spare rank goes where it adds most speed, by Amdahl's law. A task's serial share comes from
//! its measurements, or else from its hints.

use ballast_common::{hints::Hints, units::Nanos};
use itertools::Itertools;
use std::{cmp::Reverse, collections::BinaryHeap};

/// A task of which nothing is known is hoped to scale well, so that it gets the chance to show it.
const HOPE: f64 = 0.02;
/// A rank must be this much more use elsewhere to be moved.
const LOYALTY: f64 = 1.25;

/// What has been seen of how a task scales.
#[derive(Clone, Debug, Default)]
pub(super) struct Scaling {
    by_efficiency: Option<f64>,
    /// The seconds of one step at the last two sizes, the latest first.
    steps: [Option<(u32, f64)>; 2],
}

impl Scaling {
    /// At `size` ranks, the share `efficiency` of the time was useful, and a `step` took so long.
    pub(super) fn note(&mut self, size: u32, efficiency: f64, step: Nanos) {
        let blend = |old: Option<f64>, new: f64| old.map_or(new, |old| 0.7 * old + 0.3 * new);
        if size > 1 {
            let serial = (1.0 / efficiency.max(1e-3) - 1.0) / f64::from(size - 1);
            self.by_efficiency = Some(blend(self.by_efficiency, serial.min(1.0)));
        }
        let same = self.steps[0].filter(|it| it.0 == size);
        let now = Some((size, blend(same.map(|it| it.1), step.seconds())));
        self.steps = [now, if same.is_some() { self.steps[1] } else { self.steps[0] }];
    }

    /// Work that every rank repeats looks useful, and shows only in the time of a step.
    pub(super) fn serial_share(&self) -> Option<f64> {
        let by_steps = self.steps[0].zip(self.steps[1]).and_then(|((n, a), (m, b))| {
            let parallel = (a - b) / (1.0 / f64::from(n) - 1.0 / f64::from(m));
            let serial = a - parallel / f64::from(n);
            Some(if parallel > 0.0 { serial / (serial + parallel) } else { 1.0 })
                .filter(|it| it.is_finite())
        });
        by_steps.into_iter().chain(self.by_efficiency).reduce(f64::max)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub(super) hints: &'a Hints,
    /// Its size, unless it has yet to start.
    pub(super) size: Option<u32>,
    /// The size that the user wants.
    pub(super) wish: Option<u32>,
    pub(super) measured: Option<f64>,
}

impl Claim<'_> {
    /// The size that it has whatever the others want.
    pub(super) fn least(&self) -> u32 {
        self.hints.smallest().into_iter().chain(self.size).min().unwrap_or(1)
    }

    /// How much it matters that it grows `from` one size `to` another.
    fn urgency(&self, from: u32, to: u32) -> (bool, i32, u64) {
        let serial = self.measured.or(self.hints.serial_share()).unwrap_or(HOPE).clamp(HOPE, 0.99);
        let speed = |size: u32| 1.0 / (serial + (1.0 - serial) / f64::from(size));
        let gain = (speed(to) - speed(from)) / f64::from(to - from)
            * if Some(to) <= self.size { LOYALTY } else { 1.0 };
        // Positive floats have the order of their bits.
        (
            self.wish.is_some() || Some(to) == self.hints.smallest(),
            self.hints.priority,
            gain.max(0.0).to_bits(),
        )
    }
}

/// The size of each. Their least sizes must fit into `ranks`.
pub(super) fn allot(ranks: u32, claims: &[Claim]) -> Vec<u32> {
    let mut sizes = claims.iter().map(Claim::least).collect_vec();
    let mut spare = ranks.saturating_sub(sizes.iter().sum());
    let mut larger = claims
        .iter()
        .map(|claim| {
            claim
                .hints
                .sizes()
                .filter(|it| *it > claim.least())
                .take_while(|it| claim.wish.is_none_or(|wish| *it <= wish))
        })
        .collect_vec();
    let mut bid = |index: usize, size| {
        larger[index].next().map(|to| (claims[index].urgency(size, to), Reverse(index), to))
    };
    let mut bids: BinaryHeap<_> =
        sizes.iter().enumerate().filter_map(|(index, size)| bid(index, *size)).collect();
    while let Some((_, Reverse(index), to)) = bids.pop() {
        if let Some(left) = spare.checked_sub(to - sizes[index]) {
            (spare, sizes[index]) = (left, to);
            bids.extend(bid(index, to));
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hints(text: &str) -> Hints {
        let mut hints = Hints::default();
        for (key, value) in text.split_whitespace().filter_map(|it| it.split_once('=')) {
            assert!(hints.set(key, value).unwrap());
        }
        hints
    }

    fn claim(hints: &Hints) -> Claim<'_> {
        Claim { hints, size: None, wish: None, measured: None }
    }

    #[test]
    fn ranks_go_by_hints() {
        for (first, second, expected) in [
            ("", "", [128, 128]),
            ("num_max=3", "power_of_two=true", [3, 128]),
            ("num_min=200 step=50", "", [200, 56]),
            ("", "priority=1 num_max=250", [6, 250]),
            ("t_s=1 t_p=1", "", [8, 248]),
        ] {
            assert_eq!(
                allot(256, &[claim(&hints(first)), claim(&hints(second))]),
                expected,
                "{first}"
            );
        }
    }

    #[test]
    fn measurements_count_before_hints_and_a_wish_before_both() {
        let any = hints("t_s=0 t_p=1");
        let running =
            |measured, wish| Claim { size: Some(4), measured: Some(measured), wish, hints: &any };
        assert_eq!(allot(8, &[running(0.6, None), running(0.0, None)]), [1, 7]);
        assert_eq!(allot(8, &[running(0.04, None), running(0.02, None)]), [4, 4]);
        assert_eq!(allot(8, &[running(0.6, Some(6)), running(0.0, None)]), [6, 2]);
    }

    #[test]
    fn the_serial_share_is_found_from_waits_and_from_steps() {
        let seen = |notes: &[(u32, f64, u64)]| {
            let mut scaling = Scaling::default();
            for it in notes {
                scaling.note(it.0, it.1, Nanos::millis(it.2));
            }
            scaling.serial_share().map(|it| format!("{it:.2}"))
        };
        assert_eq!(seen(&[(1, 1.0, 100)]), None);
        assert_eq!(seen(&[(5, 0.5, 40)]).unwrap(), "0.25");
        assert_eq!(seen(&[(1, 1.0, 100), (2, 1.0, 75)]).unwrap(), "0.50");
    }
}
