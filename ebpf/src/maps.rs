//! The maps and settings that the programs share with the agent.
//!
//! Hash maps are preallocated, as 5.10 demands of perf event programs. The agent sets the sizes
//! that are given as 1 here.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_NOEXIST},
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, PerfEventArray, RingBuf},
    macros::btf_map,
};
use ballast_common::{
    desk::Desk,
    event::{Drops, Event, FileKey},
    settings::{Sampling, Settings},
    thread::{Function, FunctionKey, MAX_CPUS, Thread, ThreadKey},
    units::KernelPid,
    unwind::{Layout, Span},
    window::{FILTER_SLOTS, Process},
};
use core::mem::MaybeUninit;

const MMAPABLE: usize = BPF_F_MMAPABLE as usize;

/// The flag for an insertion that must not replace an entry.
pub const NO_REPLACE: u64 = BPF_NOEXIST as u64;

#[unsafe(no_mangle)]
pub static SETTINGS: MaybeUninit<Settings> = MaybeUninit::zeroed();

/// Reads one field of the settings, or of other settings that are named first.
macro_rules! setting {
    ($($field:ident).+) => {
        $crate::maps::setting!($crate::maps::SETTINGS => $($field).+)
    };
    ($settings:path => $($field:ident).+) => {
        // SAFETY: the loader fills in the settings; the volatile read keeps the compiler from
        // assuming the zeroes above.
        unsafe { (&raw const (*$settings.as_ptr()).$($field).+).read_volatile() }
    };
}
pub(crate) use setting;

#[btf_map]
pub static EVENTS: RingBuf<Event, { 1 << 20 }> = RingBuf::new();
#[btf_map]
static DROPS: Array<Drops, 1> = Array::new();
/// Files that are known to hold no MPI.
#[btf_map]
pub static HARMLESS: LruHashMap<FileKey, u8, 8192> = LruHashMap::new();
#[btf_map]
pub static PROCESSES: HashMap<KernelPid, Process, 1> = HashMap::new();
#[btf_map]
pub static FILTER: Array<u8, { FILTER_SLOTS as usize }> = Array::new();
#[btf_map]
pub static THREADS: HashMap<ThreadKey, Thread, 1> = HashMap::new();
#[btf_map]
pub static FUNCTIONS: HashMap<FunctionKey, Function, 1> = HashMap::new();
/// One thread of zeroes, to insert: a thread is too large for the BPF stack.
#[btf_map]
pub static BLANK_THREAD: Array<Thread, 1> = Array::new();
#[btf_map]
pub static SAMPLING: Array<Sampling, { MAX_CPUS as usize }> = Array::new();
#[btf_map]
pub static DESKS: Array<Desk, { MAX_CPUS as usize }, MMAPABLE> = Array::new();
#[btf_map]
pub static BELLS: PerfEventArray = PerfEventArray::new();
#[btf_map]
pub static LAYOUTS: HashMap<KernelPid, Layout, 1> = HashMap::new();
#[btf_map]
pub static SPANS: Array<Span, 1, MMAPABLE> = Array::new();
/// Unwind rules and rows.
#[btf_map]
pub static TABLES: Array<u64, 1, MMAPABLE> = Array::new();

/// Makes a map's value a reference.
///
/// Values outlive a run of a program, and who may write which field is stated with their types.
#[inline(always)]
pub fn value<T>(pointer: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the pointer comes from a lookup, and the verifier bounds every access through it.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

/// This CPU's value in a per-CPU array.
#[inline(always)]
pub fn local<T, const N: usize>(map: &PerCpuArray<T, N>, index: u32) -> Option<&'static mut T> {
    value(map.get_ptr_mut(index))
}

/// Counts something that found no room. Two CPUs that count at once may count one.
#[inline(always)]
pub fn count_drop(counter: impl FnOnce(&mut Drops) -> &mut u64) {
    if let Some(drops) = value(DROPS.get_ptr_mut(0)) {
        *counter(drops) += 1;
    }
}
