//! Shares that carry their errors.

use ballast_common::pop;
use serde::{Deserialize, Serialize};

/// Errors are 99% intervals: this many standard deviations.
pub const Z: f64 = 2.576;

/// A share between 0 and 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The best value.
    pub value: f64,
    /// How far the truth may be from it, at 99% confidence.
    pub error: f64,
}

impl Estimate {
    pub(super) fn divided_by(self, whole: Self) -> Self {
        if self == whole {
            // One node is in balance with itself, however little is known of it.
            return Self { value: 1.0, error: 0.0 };
        }
        let value = pop::balance(self.value, whole.value);
        Self {
            value,
            error: (self.error.hypot(value * whole.error) / whole.value.max(1e-9)).min(1.0),
        }
    }

    /// The same, but no less than `floor`.
    pub(super) fn at_least(self, floor: Self) -> Self {
        Self { value: self.value.max(floor.value), ..self }
    }

    /// The greatest of some shares, of which some may be unknown.
    ///
    /// The greatest of many noisy shares is mostly noise. So each is drawn towards the mean by the
    /// part of their spread that sampling explains, unless it stands clear of the mean. The error
    /// holds for all of them at once, since any may be the truly greatest.
    pub(super) fn greatest(shares: impl Iterator<Item = Option<Self>>) -> Self {
        let shares: Vec<_> = shares.collect();
        if let [Some(only)] = shares[..] {
            return only;
        }
        let known = || shares.iter().flatten();
        let count = known().count().max(1) as f64;
        let mean_of = |part: &dyn Fn(&Self) -> f64| known().map(part).sum::<f64>() / count;
        let (mean, noise) = (mean_of(&|it| it.value), mean_of(&|it| (it.error / Z).powi(2)));
        let spread = mean_of(&|it| (it.value - mean).powi(2));
        let real = if spread > noise { 1.0 - noise / spread } else { 0.0 };
        let reach = |it: &Self| it.error * (1.0 + 2.0 * count.ln() / (Z * Z)).sqrt();
        let most = |part: &dyn Fn(&Self) -> f64| known().map(part).fold(0.0, f64::max);
        let value = most(&|it| {
            if it.value - reach(it) > mean { it.value } else { mean + real * (it.value - mean) }
        });
        let high =
            if shares.contains(&None) { 1.0 } else { most(&|it| it.value + reach(it)).min(1.0) };
        Self { value, error: (value - most(&|it| it.value - reach(it))).max(high - value) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 256 ranks of 300 samples each, of which rank 0 is `first` useful and the others 70%.
    fn busiest(first: f64, seed: u64) -> Estimate {
        let mut random = fastrand::Rng::with_seed(seed);
        Estimate::greatest((0..256).map(|rank| {
            let truth = if rank == 0 { first } else { 0.7 };
            let value = (0..300).filter(|_| random.f64() < truth).count() as f64 / 300.0;
            Some(Estimate { value, error: Z * (value * (1.0 - value) / 300.0).sqrt() })
        }))
    }

    #[test]
    fn noise_among_many_ranks_is_no_imbalance_and_one_busy_rank_is() {
        for (truth, seed) in
            [0.7, 0.95].into_iter().flat_map(|truth| (0..10).map(move |seed| (truth, seed)))
        {
            let found = busiest(truth, seed);
            assert!((found.value - truth).abs() <= found.error.min(0.04), "{found:?} for {truth}");
        }
    }
}
