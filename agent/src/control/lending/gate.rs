//! Decides whether guests are out or at home. It has no effects.
//!
//! Out, they cost switches and the ushers' turns. So they go home when no rank leaves its CPU to
//! them, and come out again when ranks wait.

use ballast_common::units::Nanos;

/// Guests stay out while ranks give way for this share of their time.
const USED: f64 = 0.04;
/// They come out when ranks wait for this share.
const WANTED: f64 = 0.08;
const LOOK: Nanos = Nanos::millis(80);
/// Each outing that was of no use doubles the next stay at home, up to so many times.
const MOST_DOUBLINGS: u32 = 7;

/// What a period showed, on average over the ranks.
#[derive(Clone, Copy, Default)]
pub struct Period {
    /// Its length.
    pub elapsed: Nanos,
    /// Time in MPI.
    pub waited: Nanos,
    /// The part of that off the CPU.
    pub gave_way: Nanos,
    /// Whether some rank did clearly more work than its own CPUs could have.
    pub outgrown: bool,
}

/// One world's gate. It starts open.
#[derive(Default)]
pub struct Gate {
    /// Whether guests are at home.
    pub is_shut: bool,
    seen: Period,
    doublings: u32,
}

impl Gate {
    /// Takes in a period.
    pub fn pass(&mut self, period: Period) {
        let seen = &mut self.seen;
        seen.elapsed += period.elapsed;
        seen.waited += period.waited;
        seen.gave_way += period.gave_way;
        seen.outgrown |= period.outgrown;
        if seen.elapsed < Nanos(LOOK.0 << if self.is_shut { self.doublings } else { 0 }) {
            return;
        }
        if self.is_shut {
            self.is_shut = seen.waited.share_of(seen.elapsed) < WANTED;
        } else {
            self.is_shut = !seen.outgrown && seen.gave_way.share_of(seen.elapsed) < USED;
            self.doublings =
                if self.is_shut { (self.doublings + 1).min(MOST_DOUBLINGS) } else { 0 };
        }
        self.seen = Period::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 1,000 periods guests are out, if ranks wait and give way for so many percent.
    fn outings(percents: impl Fn(u32) -> (u64, u64)) -> usize {
        let mut gate = Gate::default();
        let out = (0..1000).filter(|period| {
            let ([waited, gave_way], elapsed) =
                (<[_; 2]>::from(percents(*period)).map(Nanos::millis), Nanos::millis(100));
            gate.pass(Period { elapsed, waited, gave_way, outgrown: false });
            !gate.is_shut
        });
        out.count()
    }

    #[test]
    fn guests_are_out_only_while_that_is_of_use() {
        assert_eq!(outings(|_| (2, 1)), 0);
        assert_eq!(outings(|_| (40, 35)), 1000);
        assert!(outings(|_| (50, 0)) < 20, "all ranks wait at once");
        assert!((495..=500).contains(&outings(|period| if period < 500 {
            (2, 1)
        } else {
            (40, 35)
        })));
    }
}
