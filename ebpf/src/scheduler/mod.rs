//! The `sched_ext` scheduler's callbacks: `struct sched_ext_ops`, kernel/sched/ext/internal.h. The
//! policy is `ballast_common::scheduler`, and `machine` is what that acts through.
//!
//! Slices end only on ticks, so each CPU has a timer for its waiters' turns. There is no callback
//! for hotplug: the kernel then unloads the scheduler, and the agent loads it again.

mod kfuncs;
mod machine;
mod maps;

use crate::{
    maps::value,
    task::{Task, kernel},
};
use aya_ebpf::{
    bindings::BPF_LOCAL_STORAGE_GET_F_CREATE,
    helpers::generated::{
        bpf_probe_read_kernel_str, bpf_timer_init, bpf_timer_set_callback,
    },
};
use ballast_common::{
    scheduler::{Machine, Queue, SLICE, Seat, Signs, pick, place},
    thread::MAX_CPUS,
    units::Cpu,
};
use core::{ffi::c_void, ptr};
use machine::{DISPATCHER, KERNEL, queue_id};
use maps::{ALARMS, EXIT, SEATS, SIGNS, TICKETS, option};

/// `ENQUEUE_WAKEUP`, kernel/sched/sched.h.
const WAKEUP: u64 = 1;
/// `MAX_RT_PRIO`, include/linux/sched/prio.h.
const FIRST_ORDINARY_PRIORITY: i32 = 100;
const CLOCK_MONOTONIC: u64 = 1;
const NO_MEMORY: i32 = -12;

/// Each becomes the member that is named as it is, without `ops_`. The section only gets it past
/// aya's parser.
macro_rules! callbacks {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident = $index:literal),*) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = "raw_tp")]
        extern "C" fn $name(context: *const u64) -> i32 {
            // SAFETY: the context is the callback's arguments, which the verifier knows.
            $(let $argument = unsafe { context.add($index).read_volatile() };)*
            let _ = context;
            $body
        }
    )*};
}

callbacks! {
    fn ops_init() {
        (0..MAX_CPUS).take_while(|cpu| *cpu < option!(cpus)).map(|cpu| furnish(cpu)).find(|it| *it != 0).unwrap_or(0)
    }

    fn ops_init_task(task = 0) {
        if TICKETS.get(Task(task), BPF_LOCAL_STORAGE_GET_F_CREATE.into()).is_some() { 0 } else { NO_MEMORY }
    }

    fn ops_select_cpu(task = 0, previous = 1) {
        place::waking(&KERNEL, Task(task), number(previous)).0.cast_signed()
    }

    fn ops_enqueue(task = 0, flags = 1) {
        let spot = place::queued(&KERNEL, Task(task), cpu_of(task), flags & WAKEUP != 0);
        let queue = queue_id(spot.cpu, spot.queue);
        // SAFETY: the verifier checks a kfunc's arguments, and where it is called.
        unsafe {
            if spot.queue == Queue::MAIN {
                kfuncs::insert_by_vtime(task, queue, SLICE.0, spot.vtime, 0);
            } else {
                kfuncs::insert(task, queue, SLICE.0, 0);
            }
        }
        0
    }

    fn ops_dispatch(cpu = 0, previous = 1) {
        let current = Task::current();
        // What such a kernel took now would lie in the CPU's local queue, out of the others' reach.
        let is_outranked = option!(has_server) == 0
            && previous == 0
            && kernel::<i32>(current.0, option!(offsets.task_prio)) < FIRST_ORDINARY_PRIORITY
            && current.wants_cpu();
        if !is_outranked {
            pick::next(&DISPATCHER, number(cpu), (previous != 0).then_some(Task(previous)));
        }
        0
    }

    fn ops_running(task = 0) {
        pick::starts(&KERNEL, cpu_of(task), Task(task));
        0
    }

    fn ops_stopping(task = 0, is_runnable = 1) {
        pick::stops(&KERNEL, cpu_of(task), Task(task), is_runnable & 1 != 0);
        0
    }

    /// Says that it has not yielded to any thread in particular.
    fn ops_yield(task = 0) {
        pick::yields(&KERNEL, cpu_of(task));
        machine::set_slice(Task(task), 0);
        0
    }

    /// A CPU can leave idleness for a task of a higher class.
    fn ops_update_idle(cpu = 0, is_idle = 1) {
        if is_idle & 1 == 0 {
            KERNEL.show(number(cpu), Signs::IDLE, false);
        }
        0
    }

    /// A higher class has taken the CPU, so the thread that had it is queued where others can take it.
    fn ops_cpu_release() {
        // SAFETY: as in `ops_enqueue`.
        unsafe { kfuncs::requeue_local() };
        0
    }

    fn ops_exit(info = 0) {
        if let Some(exit) = value(EXIT.get_ptr_mut(0)) {
            copy_text(&mut exit.reason, kernel(info, option!(offsets.exit_reason)));
            copy_text(&mut exit.message, kernel(info, option!(offsets.exit_message)));
            exit.code = kernel(info, option!(offsets.exit_code));
            exit.kind = kernel::<u32>(info, option!(offsets.exit_kind)).into();
        }
        0
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the argument is an int")]
fn number(argument: u64) -> Cpu {
    Cpu(argument as u32)
}

#[inline(always)]
fn cpu_of(task: u64) -> Cpu {
    // SAFETY: as in `ops_enqueue`.
    Cpu(unsafe { kfuncs::task_cpu(task) })
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the texts are short")]
fn copy_text<const N: usize>(text: &mut [u8; N], address: u64) {
    // SAFETY: the helper checks the address, and writes no more than it is told.
    unsafe { bpf_probe_read_kernel_str(text.as_mut_ptr().cast(), N as u32, address as *const _) };
}

/// Makes a CPU's queues and its timer, and clears what an earlier run has left. Gives the error, if any.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn furnish(cpu: u32) -> i32 {
    let (Some(seat), Some(signs), Some(alarm)) =
        (value(SEATS.get_ptr_mut(cpu)), value(SIGNS.get_ptr_mut(cpu / 64)), ALARMS.get_ptr_mut(cpu))
    else {
        return NO_MEMORY;
    };
    (*seat, *signs) = (Seat::default(), [0; _]);
    // SAFETY: the timer lies in that map. Making it a second time fails, and does no harm.
    let error = unsafe {
        let timer = &raw mut (*alarm).timer;
        bpf_timer_init(timer, ptr::from_ref(&ALARMS).cast_mut().cast(), CLOCK_MONOTONIC);
        bpf_timer_set_callback(timer, ring as *mut c_void)
    };
    if error != 0 {
        return NO_MEMORY;
    }
    // SAFETY: as in `ops_enqueue`.
    let make = |queue| unsafe { kfuncs::create_queue(queue_id(Cpu(cpu), queue), -1) };
    Queue::ALL.into_iter().map(make).find(|error| *error != 0).unwrap_or(0)
}

#[inline(never)]
extern "C" fn ring(_map: *mut c_void, cpu: &u32, _value: *mut c_void) -> i32 {
    pick::alarm(&KERNEL, Cpu(*cpu));
    0
}
