//! The BPF and perf system calls, for maps that many threads use, batched reads of them, and
//! perf events whose period changes.

use aya_obj::generated::{bpf_attr, bpf_cmd, perf_event_attr};
use ballast_common::units::{Cpu, Nanos, Pid};
use bytemuck::Pod;
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

// include/uapi/linux/perf_event.h
const PERF_EVENT_IOC_PERIOD: libc::Ioctl = 0x4008_2404;
const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_TYPE_SOFTWARE: u32 = 1;
const PERF_TYPE_TRACEPOINT: u32 = 2;
const PERF_COUNT_SW_CPU_CLOCK: u64 = 0;

pub(super) fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `result` must come from a call that returns a new descriptor.
pub(super) unsafe fn new_fd(result: libc::c_long) -> io::Result<OwnedFd> {
    let fd = i32::try_from(check(result)?).map_err(io::Error::other)?;
    // SAFETY: nothing else owns the descriptor, by this function's contract.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(super) fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

pub(super) fn count(length: usize) -> io::Result<u32> {
    u32::try_from(length).map_err(io::Error::other)
}

pub(super) fn blank() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Every pointer in `attr` must be good for what `command` does through it.
pub(super) unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> libc::c_long {
    // SAFETY: by this function's contract.
    unsafe { libc::syscall(libc::SYS_bpf, command as u32, attr, size_of::<bpf_attr>()) }
}

/// Stores `value` under `key`, or deletes the key if there is no value.
///
/// # Safety
/// The map's keys and values must have the sizes of `K` and `V`.
pub(super) unsafe fn map_store<K, V: ?Sized>(
    map: BorrowedFd,
    key: &K,
    value: Option<&V>,
) -> io::Result<()> {
    let mut attr = blank();
    attr.__bindgen_anon_2.map_fd = number(map);
    attr.__bindgen_anon_2.key = ptr::from_ref(key) as u64;
    attr.__bindgen_anon_2.__bindgen_anon_1.value =
        value.map_or(0, |v| ptr::from_ref(v).cast::<u8>() as u64);
    let command = value.map_or(bpf_cmd::BPF_MAP_DELETE_ELEM, |_| bpf_cmd::BPF_MAP_UPDATE_ELEM);
    // SAFETY: the kernel only reads the key and the value, whose sizes are right.
    check(unsafe { bpf(command, &mut attr) }).map(drop)
}

/// The value under `key`.
///
/// # Safety
/// As for [`map_store`].
pub(super) unsafe fn map_get<K, V: Pod>(map: BorrowedFd, key: &K) -> io::Result<V> {
    let (mut attr, mut value) = (blank(), V::zeroed());
    attr.__bindgen_anon_2.map_fd = number(map);
    attr.__bindgen_anon_2.key = ptr::from_ref(key) as u64;
    attr.__bindgen_anon_2.__bindgen_anon_1.value = &raw mut value as u64;
    // SAFETY: the sizes are right, and any bytes make a `Pod`.
    check(unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr) }).map(|_| value)
}

/// Makes a map read-only, so that the verifier takes its values for constants.
pub(super) fn map_freeze(map: BorrowedFd) -> io::Result<()> {
    let mut attr = blank();
    attr.__bindgen_anon_2.map_fd = number(map);
    // SAFETY: it holds no pointer.
    check(unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut attr) }).map(drop)
}

/// Calls `visit` with each entry of a map.
///
/// # Safety
/// As for [`map_store`].
pub(super) unsafe fn map_visit<K: Pod, V: Pod>(
    map: BorrowedFd,
    mut visit: impl FnMut(&K, &V),
) -> io::Result<()> {
    const BATCH: u32 = 128;
    let (mut keys, mut values) =
        (vec![K::zeroed(); BATCH as usize], vec![V::zeroed(); BATCH as usize]);
    let mut attr = blank();
    // Hash maps and arrays both keep their place in a `u32`.
    let mut place = 0_u32;
    attr.batch.map_fd = number(map);
    attr.batch.out_batch = &raw mut place as u64;
    loop {
        attr.batch.keys = keys.as_mut_ptr() as u64;
        attr.batch.values = values.as_mut_ptr() as u64;
        attr.batch.count = BATCH;
        // SAFETY: both buffers hold a whole batch, and any bytes make a `Pod`.
        let result = check(unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr) });
        let more = match result {
            Ok(_) => true,
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            Err(error) => return Err(error),
        };
        // SAFETY: this is the member that the command fills in.
        let filled = unsafe { attr.batch.count } as usize;
        keys.iter().zip(&values).take(filled).for_each(|(key, value)| visit(key, value));
        if !more {
            return Ok(());
        }
        attr.batch.in_batch = &raw mut place as u64;
    }
}

/// What makes a perf event fire.
#[derive(Clone, Copy)]
pub(super) enum Trigger {
    /// A timer on one CPU, with its period.
    Clock(Cpu, Nanos),
    /// The trace event with this id, in one process.
    TraceEvent(u64, Pid),
}

/// Opens a perf event that runs `program`.
pub(super) fn perf_event(trigger: Trigger, program: BorrowedFd) -> io::Result<OwnedFd> {
    // SAFETY: the structure holds only integers.
    let mut attr: perf_event_attr = unsafe { std::mem::zeroed() };
    attr.size = count(size_of::<perf_event_attr>())?;
    let (pid, cpu): (i32, i32);
    (attr.type_, attr.config, attr.__bindgen_anon_1.sample_period, pid, cpu) = match trigger {
        Trigger::Clock(cpu, period) => {
            (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CPU_CLOCK, period.0, -1, cpu.0.cast_signed())
        }
        Trigger::TraceEvent(id, pid) => (PERF_TYPE_TRACEPOINT, id, 1, pid.raw(), -1),
    };
    // SAFETY: `attr` states its own size, and the call returns a descriptor.
    let event = unsafe {
        new_fd(libc::syscall(libc::SYS_perf_event_open, &attr, pid, cpu, -1, PERF_FLAG_FD_CLOEXEC))?
    };
    // SAFETY: the request takes a descriptor by value.
    let set =
        unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    check(set.into())?;
    Ok(event)
}

/// Restarts a clock event with another period.
pub(super) fn set_period(event: BorrowedFd, period: Nanos) -> io::Result<()> {
    // SAFETY: the request reads one `u64`.
    check(unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_PERIOD, &period.0) }.into())
        .map(drop)
}
