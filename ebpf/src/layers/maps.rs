//! The layers' own maps and settings. The agent sets the sizes that are given as 1 here.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    btf_maps::{Array, HashMap, LruHashMap},
    macros::btf_map,
};
use ballast_common::{
    layer::{
        Cost, Entry, Key, Plan, Purse,
        nest::{Nest, Subject},
        tally::File,
    },
    settings::FileOffsets,
    units::KernelPid,
};
use core::{
    intrinsics::{AtomicOrdering::Relaxed, atomic_xadd},
    mem::MaybeUninit,
};

#[unsafe(no_mangle)]
pub static FILE_OFFSETS: MaybeUninit<FileOffsets> = MaybeUninit::zeroed();

/// Reads one of those offsets.
macro_rules! offset {
    ($field:ident) => {
        $crate::maps::setting!($crate::layers::maps::FILE_OFFSETS => $field)
    };
}
pub(crate) use offset;

#[btf_map]
pub static PLANS: HashMap<KernelPid, Plan, 1> = HashMap::new();
#[btf_map]
pub static PURSES: HashMap<u32, Purse, 1> = HashMap::new();
#[btf_map]
pub static ENTRIES: Array<Entry, 1, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map]
pub static COSTS: HashMap<Key, Cost, 1> = HashMap::new();
#[btf_map]
pub static FILES: HashMap<Key, File, 1> = HashMap::new();
/// The rows that take what finds no room there, and so must always find room themselves.
#[btf_map]
pub static RESERVED: HashMap<Key, File, 1> = HashMap::new();
/// Nobody deletes from the next three but to make room.
#[btf_map]
pub static NESTS: LruHashMap<Key, Nest, 1> = LruHashMap::new();
#[btf_map]
pub static HANDLES: LruHashMap<Key, Subject, 1> = LruHashMap::new();
/// The return addresses that the agent has been told of.
#[btf_map]
pub static RETURNS: LruHashMap<Key, u8, 1> = LruHashMap::new();
/// Zeroes to insert, which are too large for the BPF stack.
#[btf_map]
pub static BLANK_NEST: Array<Nest, 1> = Array::new();
#[btf_map]
pub static BLANK_FILE: Array<File, 1> = Array::new();

/// The entry of a hash map, made of `blank` if it is new and there is room.
macro_rules! entry {
    ($map:ident, $key:expr, $blank:expr) => {
        $crate::maps::value($map.get_ptr_mut($key)).or_else(|| {
            let _ = $map.insert($key, $blank, $crate::maps::NO_REPLACE);
            $crate::maps::value($map.get_ptr_mut($key))
        })
    };
}
pub(crate) use entry;

/// Adds to a counter that the process's other threads share.
#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    // Linux 5.10 has one atomic instruction: an addition whose result is unused. LLVM would make
    // another of adding a constant zero.
    if amount != 0 {
        // SAFETY: the reference is aligned and valid.
        unsafe { atomic_xadd::<_, _, { Relaxed }>(counter, amount) };
    }
}
