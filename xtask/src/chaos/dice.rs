//! Choices that a seed fixes.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    thread,
    time::Duration,
};

pub(super) struct Dice(DefaultHasher);

impl Dice {
    /// Each `round` has dice of its own, so what one finds does not change the next one's choices.
    pub(super) fn new(seed: u64, round: u32) -> Self {
        let mut state = DefaultHasher::new();
        (seed, round).hash(&mut state);
        Self(state)
    }

    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.0.write_u8(0);
        usize::try_from(self.0.finish() % bound as u64).unwrap_or_default()
    }

    pub(super) fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == 0
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Sleeps for any part of `longest`.
    pub(super) fn pause(&mut self, longest: Duration) {
        thread::sleep(longest.mul_f64(self.below(1000) as f64 / 1000.0));
    }
}
