//! What a thread is doing, and what a piece of code is for: one number says both.

use crate::units::Nanos;
use bytemuck::{Pod, Zeroable};

/// Useful work, something unknown, a runtime, or an MPI function. The agent numbers the named functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Activity(pub u16);

impl Activity {
    /// The application's own work.
    pub const USEFUL: Self = Self(0);
    /// A stack that could not be classified.
    pub const UNKNOWN: Self = Self(1);
    /// An entry point that TALP does not time, such as `MPI_Wtime`. It marks code only: a thread
    /// in such a function is useful.
    pub const UNTIMED: Self = Self(2);
    /// A function of an OpenMP runtime that only answers, such as `omp_get_wtime`. It marks code only.
    pub const OMP_QUERY: Self = Self(3);
    /// A call from an OpenMP runtime to the application's code. It marks code only.
    pub const OMP_INVOKE: Self = Self(4);
    /// An OpenMP runtime's own work.
    pub const OMP_WORKING: Self = Self(5);
    /// A wait in an OpenMP runtime.
    pub const OMP_WAITING: Self = Self(6);
    /// A call into a GPU runtime.
    pub const OFFLOAD: Self = Self(7);
    /// MPI's own code, with no entry point on the stack to name it.
    pub const INTERNAL: Self = Self(8);
    /// `MPI_Init` or `MPI_Init_thread`.
    pub const INIT: Self = Self(9);
    /// `MPI_Finalize`.
    pub const FINALIZE: Self = Self(10);
    /// What records call that.
    pub const FINALIZE_NAME: &str = "MPI_Finalize";
    /// The number of the first of the other functions.
    pub const FIRST_NAMED: u16 = 11;

    /// Whether this is time in MPI.
    #[inline(always)]
    pub fn is_mpi(self) -> bool {
        self >= Self::INTERNAL
    }

    /// Whether this is of an OpenMP or a GPU runtime.
    #[inline(always)]
    pub fn is_runtime(self) -> bool {
        self >= Self::OMP_QUERY && self <= Self::OFFLOAD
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

/// An amount for each kind of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Split {
    /// In none of the others.
    pub useful_ns: Nanos,
    /// Inside MPI.
    pub mpi_ns: Nanos,
    /// Not classified.
    pub unknown_ns: Nanos,
    /// Inside an OpenMP runtime, waiting or not.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Nanos::is_zero"))]
    pub open_mp_ns: Nanos,
    /// Inside a GPU runtime.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Nanos::is_zero"))]
    pub offload_ns: Nanos,
}

impl Split {
    /// Books `time` under the kind that `activity` belongs to.
    #[inline(always)]
    pub fn book(&mut self, activity: Activity, time: Nanos) {
        if activity.is_mpi() {
            self.mpi_ns += time;
        } else if activity == Activity::UNKNOWN {
            self.unknown_ns += time;
        } else if activity == Activity::OFFLOAD {
            self.offload_ns += time;
        } else if activity.is_runtime() {
            self.open_mp_ns += time;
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
            open_mp_ns: both(self.open_mp_ns, other.open_mp_ns),
            offload_ns: both(self.offload_ns, other.offload_ns),
        }
    }

    /// All kinds together.
    pub fn total(self) -> Nanos {
        self.classified() + self.unknown_ns
    }

    /// All but the unknown.
    pub fn classified(self) -> Nanos {
        self.useful_ns + self.mpi_ns + self.open_mp_ns + self.offload_ns
    }

    /// The same total, where the MPI time and the unknown time are known better. The rest is shared
    /// out as it was.
    #[must_use]
    pub fn corrected(self, mpi_ns: Nanos, unknown_ns: Nanos) -> Self {
        let rest = self.total() - mpi_ns - unknown_ns;
        let share = |part: Nanos| rest.scaled(part.share_of(self.classified() - self.mpi_ns));
        let open_mp_ns = share(self.open_mp_ns).min(rest);
        let offload_ns = share(self.offload_ns).min(rest - open_mp_ns);
        Self {
            useful_ns: rest - open_mp_ns - offload_ns,
            mpi_ns,
            unknown_ns,
            open_mp_ns,
            offload_ns,
        }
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
