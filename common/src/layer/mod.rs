//! Layers: the libraries and system calls that `--module` times call by call.
//!
//! The agent describes each probed function as an [`Entry`], and each process as a [`Plan`]. The
//! kernel keeps a thread's open calls in a [`nest::Nest`], and adds closed ones to a [`Cost`] for
//! the function and a [`tally::File`] for the file.

pub mod nest;
pub mod system;
pub mod tally;

use crate::units::Nanos;
use bytemuck::{Pod, Zeroable};

/// How many layers a process can have.
pub const LAYERS: usize = 16;

/// An item of an array whose length is a power of two. Old verifiers lose track of what the compiler
/// has proved of an index, so the mask has to stay.
#[inline(always)]
pub fn item<T, const N: usize>(array: &mut [T; N], index: usize) -> &mut T {
    &mut array[core::hint::black_box(index) % N]
}

/// One module, as one process numbers them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Layer(pub u8);

impl Layer {
    /// Stands for any library, where a probe fires outside all calls that are open.
    pub const STRAY: Self = Self(0);
    /// System calls.
    pub const POSIX: Self = Self(1);
    /// `MPI_File_*`.
    pub const MPI_IO: Self = Self(2);
    /// `ncmpi_*`.
    pub const PNETCDF: Self = Self(3);
    /// `H5*`.
    pub const HDF5: Self = Self(4);
    /// The number of the first of a user's modules.
    pub const FIRST_LIBRARY: u8 = 5;

    /// Its place in an array.
    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0) % LAYERS
    }

    /// Its place in a set.
    #[inline(always)]
    pub fn bit(self) -> u16 {
        1 << self.index()
    }

    /// Whether a call that returned `result` has succeeded.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "an `int` fills half of the register")]
    pub fn succeeded(self, result: u64) -> bool {
        match self {
            Self::POSIX => result.cast_signed() >= 0,
            Self::HDF5 => (result as u32).cast_signed() >= 0,
            _ => result as u32 == 0,
        }
    }
}

/// What a call does to its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Action(pub u8);

/// How a read or a write is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are MPI's terms")]
pub enum Manner {
    /// The layer does not say.
    Plain,
    Independent,
    Collective,
    Split,
    Nonblocking,
    /// The second half of a split one, which takes time and is no further operation.
    SplitEnd,
}

#[expect(missing_docs, reason = "the names say it")]
impl Action {
    pub const OTHER: Self = Self(0);
    pub const OPEN: Self = Self(1);
    pub const CREATE: Self = Self(2);
    pub const CLOSE: Self = Self(3);
    pub const SYNC: Self = Self(4);
    pub const SEEK: Self = Self(5);
    pub const STAT: Self = Self(6);
    pub const VIEW: Self = Self(7);
    pub const REDEF: Self = Self(8);
    pub const ENDDEF: Self = Self(9);
    pub const INDEPENDENT_WAIT: Self = Self(10);
    pub const COLLECTIVE_WAIT: Self = Self(11);
    pub const DATA_SYNC: Self = Self(12);
    /// All are below this.
    pub const COUNT: usize = 32;

    /// A read, or with `writes` a write.
    pub const fn transfer(writes: bool, manner: Manner) -> Self {
        Self(16 + 8 * writes as u8 + manner as u8)
    }

    /// Zero for a read and one for a write.
    #[inline(always)]
    pub fn direction(self) -> Option<usize> {
        (self.0 >= 16).then_some(usize::from(self.0 >> 3 & 1))
    }

    /// Whether it makes a handle.
    #[inline(always)]
    pub fn opens(self) -> bool {
        self == Self::OPEN || self == Self::CREATE
    }

    /// Which of a file's spans has its time: read, write, open, close, wait, or the rest.
    #[inline(always)]
    pub fn span(self) -> usize {
        match self {
            Self::OPEN | Self::CREATE => 2,
            Self::CLOSE => 3,
            Self::INDEPENDENT_WAIT | Self::COLLECTIVE_WAIT => 4,
            _ => self.direction().unwrap_or(5),
        }
    }
}

/// How to read a call. Arguments count from one, and zero means that there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Meaning {
    /// Whose function it is.
    pub layer: Layer,
    /// What it does.
    pub action: Action,
    /// The argument that is the name of what it opens.
    pub name: u8,
    /// The argument that counts items. The next is their MPI datatype.
    pub count: u8,
    /// Some of the constants below.
    pub flags: u16,
}

impl Meaning {
    /// The first argument is a handle.
    pub const HANDLE: u16 = 1;
    /// The first argument points at the handle.
    pub const INDIRECT: u16 = 1 << 1;
    /// The count has 64 bits.
    pub const LARGE: u16 = 1 << 2;
    /// What it opens is a dataset.
    pub const DATASET: u16 = 1 << 3;
    /// It may leave by a jump through a pointer, and so pass no `ret` that has a probe.
    pub const JUMPS_OUT: u16 = 1 << 4;
    /// Datatypes are Open MPI's: pointers to objects that hold their size.
    pub const OPEN_MPI: u16 = 1 << 5;
    /// Datatypes are MPICH's: integers, which hold their size if they are built in.
    pub const MPICH: u16 = 1 << 6;
    /// It is `MPI_Type_size_x`, which tells the size of MPICH's other datatypes.
    pub const TELLS_SIZE: u16 = 1 << 7;
    /// Where Open MPI's objects have it: `opal_datatype_t.size`.
    pub const SIZE_OFFSET: u64 = 24;

    /// Whether it has `flag`.
    #[inline(always)]
    pub fn has(self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

/// One probed function of one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// Where its entry probe is.
    pub address: u64,
    /// Its number among the process's functions, or its system call's.
    pub function: u16,
    /// What it does.
    pub meaning: Meaning,
}

/// What the kernel is to watch in one process. Only the agent writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Plan {
    /// What one probe adds to a call.
    pub probe_cost: Nanos,
    /// Names the process's rows for good.
    pub watch: u32,
    /// The index of its first [`Entry`]. They are in order of address.
    pub first_entry: u32,
    /// How many it has.
    pub entries: u32,
    /// A bit for each layer that counts now.
    pub active: u16,
    /// Not zero if Init may have returned before the probes came.
    pub is_late: u8,
    /// Not zero if the probes may cost any amount.
    pub is_unbounded: u8,
    /// For each layer, how often it was switched on. What was open before that is unknown.
    pub epochs: [u16; LAYERS],
}

/// What one process has used up. Only the kernel writes it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Purse {
    /// The time that each layer's probes have added.
    pub spent: [u64; LAYERS],
    /// The sum of those.
    pub total: u64,
    /// The rows that each layer has in the table of files.
    pub files: [u64; LAYERS],
    /// When the agent was last told that the probes cost too much.
    pub complained: Nanos,
    /// Calls that found no room in the table of functions.
    pub lost: u64,
}

impl Purse {
    /// What probes may have cost a process that was adopted `elapsed` ago: 20 ms, and then 4%.
    #[inline(always)]
    fn allowance(elapsed: Nanos) -> u64 {
        Nanos::millis(20).0 + elapsed.0 / 25
    }

    /// Whether `layer` has to be switched off: too much is spent, and much of that on this layer.
    #[inline(always)]
    pub fn is_overdrawn(&self, layer: Layer, elapsed: Nanos) -> bool {
        let allowance = Self::allowance(elapsed);
        let stray = if layer > Layer::POSIX { self.spent[Layer::STRAY.index()] } else { 0 };
        self.total > allowance && self.spent[layer.index()] + stray > allowance / 4
    }

    /// Whether enough is saved up to switch layers on again.
    pub fn has_recovered(&self, elapsed: Nanos) -> bool {
        self.total < Self::allowance(elapsed) / 4 * 3
    }
}

/// Names a row of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    /// As in [`Plan`].
    pub watch: u32,
    /// The layer. For a handle, its epoch is above that.
    pub layer: u32,
    /// A file, a handle or a thread; or a function, with its [`nest::Frame::path`] in the high half.
    pub id: u64,
}

/// The calls of one function from within the same layers.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Cost {
    /// How many there were.
    pub calls: u64,
    /// Their time.
    pub time_ns: u64,
    /// The part of that in no other layer.
    pub own_ns: u64,
    /// Those whose return was not seen.
    pub untimed_calls: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_costly_layer_is_switched_off_and_only_until_time_has_paid_for_it() {
        let mut purse = Purse { total: Nanos::millis(80).0, ..Purse::default() };
        purse.spent[Layer::MPI_IO.index()] = Nanos::millis(75).0;
        purse.spent[Layer::POSIX.index()] = Nanos::millis(5).0;
        let [second, later] = [1000, 3000].map(Nanos::millis);
        assert!(purse.is_overdrawn(Layer::MPI_IO, second) && !purse.has_recovered(second));
        assert!(!purse.is_overdrawn(Layer::POSIX, second));
        assert!(!purse.is_overdrawn(Layer::MPI_IO, later) && purse.has_recovered(later));
    }
}
