//! How many of a resource's units are free, over time.

use ballast_common::units::Nanos;

#[derive(Clone, Debug)]
pub(super) struct Lane {
    /// From each time on, so many units are free. Neighbours differ, and the last has them all.
    steps: Vec<(Nanos, u32)>,
    /// The latest start that has been planned.
    pub(super) last_start: Nanos,
}

impl Lane {
    pub(super) fn new(now: Nanos, units: u32) -> Self {
        Self { steps: vec![(now, units)], last_start: now }
    }

    /// When it is all free for good.
    pub(super) fn end(&self) -> Nanos {
        self.steps[self.steps.len() - 1].0
    }

    /// Becomes like `other`, in the memory that it has.
    pub(super) fn reset(&mut self, other: &Self) {
        self.steps.clone_from(&other.steps);
        self.last_start = other.last_start;
    }

    fn step_at(&self, time: Nanos) -> usize {
        self.steps.partition_point(|it| it.0 <= time).saturating_sub(1)
    }

    /// The first time, `from` then on, at which `width` units are free for so long.
    pub(super) fn fit(&self, from: Nanos, length: Nanos, width: u32) -> Nanos {
        if from >= self.end() {
            return from;
        }
        let mut start = from;
        for pair in self.steps[self.step_at(from)..].windows(2) {
            if pair[0].1 < width {
                start = pair[1].0;
            } else if pair[1].0 >= start + length {
                break;
            }
        }
        start
    }

    /// Makes a step begin at `time`, and gives its position.
    fn cut(&mut self, time: Nanos) -> usize {
        let index = self.step_at(time);
        if self.steps[index].0 == time {
            return index;
        }
        self.steps.insert(index + 1, (time, self.steps[index].1));
        index + 1
    }

    /// Takes units that [`Self::fit`] has found.
    pub(super) fn take(&mut self, start: Nanos, end: Nanos, width: u32) {
        if start >= end {
            return;
        }
        let (first, last) = (self.cut(start), self.cut(end));
        self.steps[first..last].iter_mut().for_each(|it| it.1 -= width);
        for index in [last, first] {
            if index > 0 && self.steps[index - 1].1 == self.steps[index].1 {
                self.steps.remove(index);
            }
        }
        self.last_start = self.last_start.max(start);
    }
}
