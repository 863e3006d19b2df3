//! What a thread is doing, and what a piece of code is for: one number says both.

use crate::units::Nanos;
use bytemuck::{Pod, Zeroable};

/// Useful work, something unknown, or an MPI function. The agent numbers the named functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Activity(pub u16);

impl Activity {
    /// Anything outside MPI.
    pub const USEFUL: Self = Self(0);
    /// A stack that could not be classified.
    pub const UNKNOWN: Self = Self(1);
    /// An entry point that TALP does not time, such as `MPI_Wtime`. It marks code only: a thread
    /// in such a function is useful.
    pub const UNTIMED: Self = Self(2);
    /// MPI's own code, with no entry point on the stack to name it.
    pub const INTERNAL: Self = Self(3);
    /// `MPI_Init` or `MPI_Init_thread`.
    pub const INIT: Self = Self(4);
    /// `MPI_Finalize`.
    pub const FINALIZE: Self = Self(5);
    /// The number of the first of the other functions.
    pub const FIRST_NAMED: u16 = 6;

    /// Whether this is time in MPI.
    #[inline(always)]
    pub fn is_mpi(self) -> bool {
        self >= Self::INTERNAL
    }

    /// Whether this is a timed function that applications call.
    #[inline(always)]
    pub fn is_entry(self) -> bool {
        self > Self::INTERNAL
    }

    /// Whether this is a function that is called within the window.
    #[inline(always)]
    pub fn is_named(self) -> bool {
        self.0 >= Self::FIRST_NAMED
    }
}

/// An amount for each of the three kinds of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Split {
    /// Outside MPI.
    pub useful_ns: Nanos,
    /// Inside MPI.
    pub mpi_ns: Nanos,
    /// Not classified.
    pub unknown_ns: Nanos,
}

impl Split {
    /// Books `time` under the kind that `activity` belongs to.
    #[inline(always)]
    pub fn book(&mut self, activity: Activity, time: Nanos) {
        if activity.is_mpi() {
            self.mpi_ns += time;
        } else if activity == Activity::UNKNOWN {
            self.unknown_ns += time;
        } else {
            self.useful_ns += time;
        }
    }

    /// Each kind times `factor`.
    #[must_use]
    pub fn scaled(self, factor: f64) -> Self {
        self.zip(self, |time, _| time.scaled(factor))
    }

    fn zip(self, other: Self, both: impl Fn(Nanos, Nanos) -> Nanos) -> Self {
        Self {
            useful_ns: both(self.useful_ns, other.useful_ns),
            mpi_ns: both(self.mpi_ns, other.mpi_ns),
            unknown_ns: both(self.unknown_ns, other.unknown_ns),
        }
    }

    /// All three kinds together.
    pub fn total(self) -> Nanos {
        self.useful_ns + self.mpi_ns + self.unknown_ns
    }
}

impl core::ops::Add for Split {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, Nanos::add)
    }
}

impl core::ops::Sub for Split {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, Nanos::sub)
    }
}

impl core::iter::Sum for Split {
    fn sum<I: Iterator<Item = Self>>(splits: I) -> Self {
        splits.fold(Self::default(), core::ops::Add::add)
    }
}
