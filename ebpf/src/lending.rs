//! Keeps the desk of a CPU that is lent, and wakes its usher.

use crate::{
    maps::{self, BELLS, DESKS},
    measured::Measured,
    stack,
};
use aya_ebpf::{EbpfContext, helpers::generated::bpf_get_smp_processor_id};
use ballast_common::{
    activity::Activity,
    desk::Desk,
    units::{Cpu, KernelPid, Nanos, Pid},
};

/// This CPU's desk, if it is lent.
#[inline(always)]
pub fn desk() -> Option<&'static mut Desk> {
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { bpf_get_smp_processor_id() };
    maps::value(DESKS.get_ptr_mut(cpu)).filter(|desk| desk.owner != KernelPid(0))
}

/// This CPU's desk, if it has an usher, and the thread is one of its owner's that call MPI.
#[inline(always)]
pub fn desk_of(measured: &Measured) -> Option<&'static mut Desk> {
    desk().filter(|desk| {
        desk.owner == measured.key.tgid && desk.usher != Pid(0) && measured.thread.saw_entry != 0
    })
}

/// Notes what the current thread is doing, and says whether to ring the bell.
#[inline(always)]
pub fn sight(
    measured: &Measured,
    activity: Activity,
    ip: u64,
    next: Option<Pid>,
    now: Nanos,
) -> bool {
    let Some(desk) = desk_of(measured) else { return false };
    // A stack that cannot be read is no news.
    let waits = activity == Activity::UNKNOWN && desk.waiter == measured.thread.tid
        || stack::polls(activity, ip);
    desk.sight(measured.thread.tid, waits, next, now)
}

/// A thread that waited on `cpu` does so no longer: it has moved, or ended.
#[inline(always)]
pub fn withdraw(cpu: Cpu, tid: Pid) {
    if let Some(desk) = maps::value(DESKS.get_ptr_mut(cpu.0)) {
        desk.sight(tid, false, None, Nanos::ZERO);
    }
}

/// Books time that the current thread has run, if that was on another process's CPU.
#[inline(always)]
pub fn book(measured: &mut Measured, ran: Nanos) {
    if let Some(desk) = desk().filter(|desk| desk.owner != measured.key.tgid) {
        desk.lent += ran;
        measured.thread.borrowed += ran;
    }
}

/// Wakes this CPU's usher.
#[inline(always)]
pub fn ring(context: &impl EbpfContext) {
    BELLS.output(context, &0_u32, 0);
}
