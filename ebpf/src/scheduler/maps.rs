//! The scheduler's own maps and settings. The agent sizes the arrays that are given as 1 here to
//! the number of CPUs, and gives it the other programs' unwind tables.

use crate::task::Task;
use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE, bpf_timer},
    btf_maps::{Array, HashMap},
    helpers::generated::bpf_task_storage_get,
    macros::btf_map,
};
use ballast_common::{
    scheduler::{Exit, Lease, Party, Seat, Tally, Ticket},
    settings::SchedulerSettings,
    thread::{CpuBits, MAX_CPUS},
    units::Pid,
};
use core::{cell::Cell, mem::MaybeUninit, ptr};

#[unsafe(no_mangle)]
pub static OPTIONS: MaybeUninit<SchedulerSettings> = MaybeUninit::zeroed();

/// Reads one field of the scheduler's settings.
macro_rules! option {
    ($($field:ident).+) => {
        $crate::maps::setting!($crate::scheduler::maps::OPTIONS => $($field).+)
    };
}
pub(crate) use option;

#[repr(C)]
pub struct Alarm {
    pub timer: bpf_timer,
}

#[btf_map]
pub static SEATS: Array<Seat, 1> = Array::new();
#[btf_map]
pub static ALARMS: Array<Alarm, 1> = Array::new();
#[btf_map]
pub static TALLIES: Array<Cell<Tally>, 1> = Array::new();
#[btf_map]
pub static LEASES: Array<Lease, 1> = Array::new();
#[btf_map]
pub static RINGS: Array<CpuBits, 1> = Array::new();
/// For each 64 CPUs, a cache line with a word for each sign.
#[btf_map]
pub static SIGNS: Array<[u64; 8], { MAX_CPUS as usize / 64 }> = Array::new();
#[btf_map]
pub static PARTIES: HashMap<Pid, Party, 16_384, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();
#[btf_map]
pub static EXIT: Array<Exit, 1> = Array::new();
#[btf_map]
pub static TICKETS: Tickets = Tickets {
    r#type: ptr::null(),
    key: ptr::null(),
    value: ptr::null(),
    max_entries: ptr::null(),
    map_flags: ptr::null(),
};

/// A map of task storage, which aya does not have. The loader reads the fields' types.
#[repr(C)]
pub struct Tickets {
    r#type: *const [i32; BPF_MAP_TYPE_TASK_STORAGE as usize],
    key: *const i32,
    value: *const Ticket,
    max_entries: *const [i32; 0],
    map_flags: *const [i32; BPF_F_NO_PREALLOC as usize],
}

// SAFETY: the pointers are never followed.
unsafe impl Sync for Tickets {}

impl Tickets {
    #[inline(always)]
    pub fn get(&self, task: Task, flags: u64) -> Option<&'static Ticket> {
        let map = ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the verifier checks the task, and the value lives for as long as that does.
        unsafe { bpf_task_storage_get(map, task.0 as *mut _, ptr::null_mut(), flags).cast::<Ticket>().as_ref() }
    }
}
