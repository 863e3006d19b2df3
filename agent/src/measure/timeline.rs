//! A rank's useful share over time, from the readings that were taken as it ran.

use crate::record::Spell;
use ballast_common::{activity::Split, units::Nanos};
use itertools::Itertools;

const MAX_SPELLS: usize = 64;
/// A shorter spell would hold too few samples.
const SHORTEST: Nanos = Nanos::millis(200);

/// The length of the window, and the time of the threads that count, at each reading that is kept.
#[derive(Clone, Debug, Default)]
pub(super) struct Timeline(Vec<(Nanos, Split)>);

impl Timeline {
    /// How long after a reading at `elapsed` the next is worth keeping.
    pub(super) fn step(elapsed: Nanos) -> Nanos {
        SHORTEST.max(elapsed.scaled(1.0 / MAX_SPELLS as f64))
    }

    /// Whether a reading at `elapsed` is wanted.
    pub(super) fn is_due(&self, elapsed: Nanos) -> bool {
        let last = self.0.last().map_or(Nanos::ZERO, |it| it.0);
        elapsed - last >= Self::step(last).scaled(0.75)
    }

    /// Adds a reading. Past the limit, the two neighbouring spells that are shortest become one.
    pub(super) fn push(&mut self, elapsed: Nanos, times: Split) {
        self.0.push((elapsed, times));
        if self.0.len() >= MAX_SPELLS {
            let edges = [Nanos::ZERO].into_iter().chain(self.0.iter().map(|it| it.0));
            let lengths = edges.tuple_windows().map(|(start, _, end)| end - start);
            self.0.remove(lengths.position_min().unwrap_or(0));
        }
    }

    /// The spells up to now, when the threads have had these `times`.
    pub(super) fn spells(&self, elapsed: Nanos, times: Split) -> Vec<Spell> {
        let width = times.total().share_of(elapsed);
        let earlier = self.0.iter().copied().filter(|it| it.0 + SHORTEST.scaled(0.5) < elapsed);
        let edges = [Default::default()].into_iter().chain(earlier).chain([(elapsed, times)]);
        let spell = |((start, before), (end, after)): ((Nanos, Split), (Nanos, Split))| {
            let (whole, grown) = ((end - start).scaled(width), after - before);
            let percent =
                Nanos(100).scaled(grown.useful_ns.share_of(whole - grown.unknown_ns)).0.min(100);
            let is_known = grown.unknown_ns.share_of(whole) <= 0.5;
            Spell {
                length_ns: end - start,
                useful_percent: u8::try_from(percent).ok().filter(|_| is_known),
            }
        };
        edges.tuple_windows().map(spell).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_few_even_spells_and_shows_its_phases() {
        let (mut timeline, hour) = (Timeline::default(), Nanos::millis(3_600_000));
        let times = |elapsed: Nanos| {
            let useful_ns = elapsed.min(hour);
            Split { useful_ns, mpi_ns: elapsed + elapsed - useful_ns, ..Split::default() }
        };
        for elapsed in (1..7200).map(|second| Nanos::millis(1000 * second)) {
            if timeline.is_due(elapsed) {
                timeline.push(elapsed, times(elapsed));
            }
        }
        let spells = timeline.spells(hour + hour, times(hour + hour));
        assert_eq!(spells.len(), MAX_SPELLS);
        assert_eq!(spells.iter().map(|it| it.length_ns).sum::<Nanos>(), hour + hour);
        assert!(spells.iter().all(|it| it.length_ns.share_of(hour) < 0.07), "{spells:?}");
        assert_eq!((spells[0].useful_percent, spells[63].useful_percent), (Some(50), Some(0)));
    }
}
