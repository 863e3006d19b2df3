//! The POP efficiency hierarchy, as TALP defines it for MPI.
//!
//! The formulas are written on each rank's useful *share* of its time. Where all ranks have the
//! same elapsed time that is TALP's result. Where they do not, as in a killed job, every figure
//! still lies between 0 and 1 and each parent is still the product of its children.

use crate::units::Nanos;

/// The classified time of a rank, a node or a world.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Load {
    /// Time outside MPI.
    pub useful: Nanos,
    /// Time inside MPI.
    pub mpi: Nanos,
}

impl Load {
    /// The useful share, if there is any time.
    pub fn efficiency(self) -> Option<f64> {
        let total = self.useful + self.mpi;
        (total != Nanos::ZERO).then(|| self.useful.share_of(total))
    }
}

impl core::iter::Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |a, b| Self { useful: a.useful + b.useful, mpi: a.mpi + b.mpi })
    }
}

/// One value for each node of the hierarchy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Pop<T> {
    /// The useful share of all time: communication efficiency times load balance.
    pub parallel_efficiency: T,
    /// The useful share of the busiest rank.
    pub communication_efficiency: T,
    /// The mean rank against the busiest: the product of the next two.
    pub load_balance: T,
    /// The busiest node against the busiest rank.
    pub load_balance_in: T,
    /// The mean node against the busiest.
    pub load_balance_out: T,
}

impl<T: Copy> Pop<T> {
    /// The hierarchy from the useful shares of the whole, the busiest node and the busiest rank.
    /// `ratio` divides one by another, so that a caller can carry errors along.
    pub fn new(whole: T, busiest_node: T, busiest_rank: T, ratio: impl Fn(T, T) -> T) -> Self {
        Self {
            parallel_efficiency: whole,
            communication_efficiency: busiest_rank,
            load_balance: ratio(whole, busiest_rank),
            load_balance_in: ratio(busiest_node, busiest_rank),
            load_balance_out: ratio(whole, busiest_node),
        }
    }
}

/// `part / whole` for shares where `part <= whole`. Ranks that all do nothing are in balance.
pub fn balance(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (part / whole).min(1.0) } else { 1.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_windows_give_talps_figures() {
        // Two nodes of two ranks, 100 ns each. In TALP's terms E = 100, m = 50, mp = 10, mn = 30.
        let ranks = [90, 50, 40, 20].map(|ns| Load { useful: Nanos(ns), mpi: Nanos(100 - ns) });
        let share = |loads: &[Load]| loads.iter().copied().sum::<Load>().efficiency().unwrap();
        let pop = Pop::new(share(&ranks), share(&ranks[..2]), share(&ranks[..1]), balance);
        for (got, expected) in [
            (pop.parallel_efficiency, 50.0 / 100.0),
            (pop.communication_efficiency, 90.0 / 100.0),
            (pop.load_balance, 50.0 / 90.0),
            (pop.load_balance_in, 70.0 / 90.0),
            (pop.load_balance_out, 50.0 / 70.0),
        ] {
            assert!((got - expected).abs() < 1e-12, "{pop:?}");
        }
    }

    #[test]
    fn no_time_gives_no_efficiency() {
        assert_eq!(Load::default().efficiency(), None);
    }
}
