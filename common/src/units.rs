//! Times, process ids, CPU numbers and ranks, as types that cannot be mixed up.

use bytemuck::{Pod, Zeroable};
use core::{fmt, iter::Sum, ops, time::Duration};

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl From<$name> for $inner {
            fn from(value: $name) -> Self {
                value.0
            }
        }
    };
}

unit! {
    /// A span of time, or an instant on `CLOCK_MONOTONIC`. Sums and differences saturate.
    Nanos(u64)
}
unit! {
    /// A process or thread id, as the agent's pid namespace numbers it.
    Pid(u32)
}
unit! {
    /// A process or thread id, as the initial pid namespace numbers it.
    KernelPid(u32)
}
unit! {
    /// A logical CPU's number.
    Cpu(u32)
}
unit! {
    /// A rank in `MPI_COMM_WORLD`.
    RankId(u32)
}

impl Pid {
    /// The id as system calls take it.
    pub fn raw(self) -> i32 {
        self.0.cast_signed()
    }
}

impl Nanos {
    /// No time. As an instant it means "not yet".
    pub const ZERO: Self = Self(0);

    /// So many milliseconds.
    pub const fn millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    /// Whether it is no time.
    pub fn is_zero(&self) -> bool {
        *self == Self::ZERO
    }

    /// The span in seconds.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e9
    }

    /// The span times `factor`. A factor that is negative or not a number gives zero.
    #[must_use]
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn scaled(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor + 0.5) as u64)
    }

    /// Which part of `whole` this is; zero when `whole` is.
    pub fn share_of(self, whole: Self) -> f64 {
        if whole == Self::ZERO { 0.0 } else { self.0 as f64 / whole.0 as f64 }
    }
}

impl ops::Add for Nanos {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::AddAssign for Nanos {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl ops::Sub for Nanos {
    type Output = Self;
    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Nanos {
    fn sum<I: Iterator<Item = Self>>(spans: I) -> Self {
        spans.fold(Self::ZERO, ops::Add::add)
    }
}

impl From<Duration> for Nanos {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl From<Nanos> for Duration {
    fn from(span: Nanos) -> Self {
        Self::from_nanos(span.0)
    }
}
