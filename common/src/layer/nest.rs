//! One thread's open calls, one for each layer at most. As in [`crate::call`], each is known by the
//! stack slot of its return address, and no return address is rewritten.

use super::{Entry, Layer, tally::Name};
use crate::{call::Site, units::Nanos};
use bytemuck::{Pod, Zeroable};

/// Calls deeper than this many layers count as part of their caller.
pub const DEPTH: usize = 8;

/// The rows that a handle stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Subject {
    /// The file's, or zero if there is none.
    pub file: u64,
    /// That of the group or dataset within it, or zero.
    pub object: u64,
}

/// One open call.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    /// Where it began.
    pub site: Site,
    /// What it is.
    pub entry: Entry,
    /// When it began.
    pub began: Nanos,
    /// The time of the calls that it has made to other layers.
    pub inner: Nanos,
    /// What it works on.
    pub subject: Subject,
    /// Its arguments. Of one that is `INDIRECT`, the first is the handle itself. The last two are
    /// zero, and let a mask bound the index: old verifiers lose track of a comparison.
    pub arguments: [u64; 8],
    /// One more than the size of its datatype, once that is known. For a system call, the address of
    /// its `struct file`.
    pub detail: u64,
    /// The layers around it, four bits each, with the innermost lowest.
    pub path: u32,
    /// A bit for each of those, and for its own.
    layers: u32,
}

impl Frame {
    /// The argument with this number, from one.
    #[inline(always)]
    pub fn argument(&self, number: u8) -> u64 {
        self.arguments[usize::from(number.wrapping_sub(1)) % 8]
    }
}

/// The open calls. Only the thread itself writes here.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Nest {
    depth: u64,
    frames: [Frame; DEPTH],
    /// Room to build a name in. A probe may be preempted, so it cannot be the CPU's.
    pub name: Name,
    /// A name's last part may reach into this.
    spill: [u8; 256],
}

impl Nest {
    /// The innermost call.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "the depth is small")]
    pub fn top(&mut self) -> Option<&mut Frame> {
        self.depth.checked_sub(1).map(|index| &mut self.frames[index as usize % DEPTH])
    }

    /// Opens a call, unless its layer has one open already.
    #[inline(always)]
    pub fn push(&mut self, site: Site, entry: Entry, is_nestable: bool) -> Option<&mut Frame> {
        let (path, layers) = self.top().map_or((0, 0), |outer| {
            (outer.path << 4 | u32::from(outer.entry.meaning.layer.0), outer.layers)
        });
        let bit = u32::from(entry.meaning.layer.bit());
        if self.depth >= DEPTH as u64 || layers & bit != 0 && !is_nestable {
            return None;
        }
        self.depth += 1;
        let frame = self.top()?;
        (frame.site, frame.entry, frame.path, frame.layers) = (site, entry, path, layers | bit);
        (frame.inner, frame.subject, frame.detail) = Default::default();
        Some(frame)
    }

    /// Closes the innermost call, which took `time`.
    #[inline(always)]
    pub fn pop(&mut self, time: Nanos) {
        self.depth = self.depth.saturating_sub(1);
        if let Some(outer) = self.top() {
            outer.inner += time;
        }
    }
}

/// The layers of a [`Frame::path`], outermost first.
pub fn layers_of(path: u32) -> impl Iterator<Item = Layer> {
    let nibbles = path.to_be_bytes().into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.filter(|nibble| *nibble != 0).map(Layer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer::Meaning;

    fn push(nest: &mut Nest, layer: Layer) -> Option<u32> {
        let entry = Entry { meaning: Meaning { layer, ..Meaning::default() }, ..Entry::default() };
        nest.push(Site::default(), entry, false).map(|frame| frame.path)
    }

    #[test]
    fn each_layer_nests_once_and_its_caller_learns_its_time() {
        let mut nest = Nest::zeroed();
        assert_eq!(push(&mut nest, Layer::PNETCDF), Some(0));
        push(&mut nest, Layer::MPI_IO).unwrap();
        assert_eq!(push(&mut nest, Layer::PNETCDF), None);
        let path = push(&mut nest, Layer::POSIX).unwrap();
        assert_eq!(layers_of(path).collect::<Vec<_>>(), [Layer::PNETCDF, Layer::MPI_IO]);
        nest.pop(Nanos(30));
        assert_eq!(nest.top().unwrap().inner, Nanos(30));
        nest.pop(Nanos(50));
        assert_eq!(nest.top().unwrap().inner, Nanos(50));
        nest.pop(Nanos(60));
        assert!(nest.top().is_none());
    }
}
