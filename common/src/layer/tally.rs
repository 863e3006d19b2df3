//! One layer's operations on one file, in one process. The rules for sizes and for sequential access
//! are Darshan's.

use super::{Action, item};
use crate::units::Nanos;
use bytemuck::{Pod, Zeroable};

/// A process has this many rows for each layer.
pub const MAX_FILES: u64 = 1024;
/// What is only read, and what lies within files, stops here. Imports cannot crowd out results.
pub const MAX_MINOR_FILES: u64 = 768;

/// The id of the row for files that found no room. The agent makes this one and the next two.
pub const OVERFLOW: u64 = 1;
/// The same for datasets.
pub const OBJECT_OVERFLOW: u64 = 2;
/// The id of the row for handles that were not seen to be opened.
pub const UNNAMED: u64 = 3;

/// Each bucket of sizes but the last ends with one of these.
const SIZE_LIMITS: [u64; 9] =
    [100, 1 << 10, 10 << 10, 100 << 10, 1 << 20, 4 << 20, 10 << 20, 100 << 20, 1 << 30];

/// The bytes of a [`Name`].
pub const NAME_BYTES: usize = 512;

/// The parts of a path, last first, each ended by a zero. The rest is zeroes, unless it is cut short.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Name(pub [u64; NAME_BYTES / 8]);

/// An id for a row, from `id` and one more `word`. It is never one of the reserved ids.
#[inline(always)]
pub fn mix(id: u64, word: u64) -> u64 {
    let product = (id ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ product >> 29) | 1 << 63
}

/// The time in one kind of operation.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Its sum.
    pub time_ns: u64,
    /// When the first began, or zero.
    pub first: Nanos,
    /// When the last ended.
    pub last: Nanos,
}

/// The data that went one way.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    /// How much.
    pub bytes: u64,
    /// One past the highest offset.
    pub extent: u64,
    /// The offset of the last byte of the last access.
    last_byte: u64,
    /// Accesses that began after that.
    pub sequential: u64,
    /// Those that began right after it.
    pub consecutive: u64,
    /// Accesses by size, in the first ten.
    pub sizes: [u64; 16],
}

/// Adds to a counter that other threads may be adding to.
pub type Add = fn(&mut u64, u64);

impl Flow {
    /// Counts an access of `bytes`.
    #[inline(always)]
    pub fn count(&mut self, bytes: u64, add: Add) {
        add(&mut self.bytes, bytes);
        // A sum of signs has no branch for the verifier to follow.
        let above =
            SIZE_LIMITS.iter().fold(0, |sum, limit| sum + (limit.wrapping_sub(bytes) >> 63));
        add(item(&mut self.sizes, usize::try_from(above).unwrap_or(0)), 1);
    }

    /// Notes where that access began.
    #[inline(always)]
    pub fn place(&mut self, offset: u64, bytes: u64, add: Add) {
        if offset > self.last_byte {
            add(&mut self.sequential, 1);
            add(&mut self.consecutive, u64::from(offset == self.last_byte + 1));
        }
        if bytes != 0 {
            self.last_byte = offset.wrapping_add(bytes - 1);
            self.extent = self.extent.max(offset.wrapping_add(bytes));
        }
    }
}

/// One row: a file, or a group or dataset within one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct File {
    /// The row that its name starts from, or zero for a file.
    pub parent: u64,
    /// Not zero if it was opened as a dataset.
    pub is_dataset: u32,
    /// The epoch of its layer when define mode began.
    pub defining_epoch: u32,
    /// When that was, or zero outside it.
    pub defining_since: Nanos,
    /// The time of the define modes that are over.
    pub define: Nanos,
    /// Reads and writes whose size is not known.
    pub unsized_calls: u64,
    /// The calls that succeeded, by [`Action`].
    pub calls: [u64; Action::COUNT],
    /// Their time, by [`Action::span`].
    pub spans: [Span; 8],
    /// Reads and writes.
    pub flows: [Flow; 2],
    /// Its name.
    pub name: Name,
}

impl File {
    /// Counts a call.
    #[inline(always)]
    pub fn count(&mut self, action: Action, began: Nanos, ended: Nanos, add: Add) {
        add(item(&mut self.calls, action.0.into()), 1);
        let span = item(&mut self.spans, action.span());
        add(&mut span.time_ns, (ended - began).0);
        if span.first == Nanos::ZERO {
            span.first = began;
        }
        span.last = ended;
    }

    /// The time in define mode up to `now`, in a layer that is in `epoch`.
    #[inline(always)]
    pub fn define_time(&self, now: Nanos, epoch: u16) -> Nanos {
        let is_defining =
            self.defining_since != Nanos::ZERO && self.defining_epoch == u32::from(epoch);
        if is_defining { self.define + (now - self.defining_since) } else { self.define }
    }

    /// Follows a PnetCDF file into and out of define mode, at the return of a call.
    #[inline(always)]
    pub fn follow_mode(&mut self, action: Action, now: Nanos, epoch: u16) {
        if action == Action::CREATE || action == Action::REDEF {
            (self.defining_since, self.defining_epoch) = (now, epoch.into());
        } else if action == Action::ENDDEF || action == Action::CLOSE {
            (self.define, self.defining_since) = (self.define_time(now, epoch), Nanos::ZERO);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADD: Add = |counter, amount| *counter += amount;

    #[test]
    fn buckets_include_their_limits_and_order_is_judged_by_the_last_byte() {
        let mut flow = Flow::default();
        for (offset, bytes) in [(0, 100), (100, 101), (500, 1 << 20), (0, (1 << 30) + 1), (7, 0)] {
            flow.count(bytes, ADD);
            flow.place(offset, bytes, ADD);
        }
        assert_eq!(flow.sizes[..10], [2, 1, 0, 0, 1, 0, 0, 0, 0, 1]);
        assert_eq!((flow.sequential, flow.consecutive, flow.extent), (2, 1, (1 << 30) + 1));
    }

    #[test]
    fn define_mode_adds_up_and_is_not_guessed_across_a_gap() {
        let mut file = File::zeroed();
        for (action, now) in [(Action::CREATE, 10), (Action::ENDDEF, 30), (Action::REDEF, 100)] {
            file.follow_mode(action, Nanos(now), 1);
        }
        assert_eq!([1, 2].map(|epoch| file.define_time(Nanos(105), epoch)), [Nanos(25), Nanos(20)]);
    }
}
