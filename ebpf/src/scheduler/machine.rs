//! The kernel, as the policy sees it.

use super::{
    kfuncs::{self, Cursor},
    maps::{ALARMS, LEASES, PARTIES, RINGS, SEATS, SIGNS, TALLIES, TICKETS, option},
};
use crate::{
    maps::value,
    stack,
    task::{self, Task, kernel},
};
use aya_ebpf::helpers::generated::bpf_timer_start;
use ballast_common::{
    activity::Activity,
    scheduler::{
        self, Lease, Machine, Party, Queue, SLICE, Seat, Sight, Signs, Tally, Ticket, pick, place,
        search::{self, Query},
    },
    thread::CpuBits,
    units::{Cpu, Nanos, Pid},
    unwind::Walk,
};
use core::{
    cell::Cell,
    intrinsics::{AtomicOrdering::SeqCst, atomic_and, atomic_or},
};

/// `BPF_F_TIMER_ABS | BPF_F_TIMER_CPU_PIN`.
const AT_THAT_TIME_HERE: u64 = 3;
/// Stands for no CPU, and for a process outside the agent's pid namespace.
const NONE: u32 = u32::MAX;

/// The verifier allows only the dispatch callback to take threads, even in code that never runs. So
/// the others get a search that cannot.
pub struct Kernel<const TAKES: bool>;

pub const KERNEL: Kernel<false> = Kernel;
pub const DISPATCHER: Kernel<true> = Kernel;

#[inline(always)]
pub fn queue_id(cpu: Cpu, queue: Queue) -> u64 {
    u64::from(cpu.0) << 2 | u64::from(queue.0 & 3)
}

#[inline(always)]
pub fn set_slice(task: Task, slice: u64) {
    let field = task.0.wrapping_add((option!(offsets.task_scx) + option!(offsets.scx_slice)).into());
    // SAFETY: the verifier lets a scheduler write this field and one other.
    unsafe { (field as *mut u64).write_volatile(slice) };
}

/// Calls `visit` with the first task of a queue.
#[inline(always)]
fn first<T>(cpu: Cpu, queue: Queue, visit: impl FnOnce(*mut Cursor, Task) -> T) -> Option<T> {
    let mut cursor = Cursor::uninit();
    // SAFETY: the verifier checks that a cursor is opened and closed, and one that could not be opened is empty.
    unsafe {
        kfuncs::cursor_open(&raw mut cursor, queue_id(cpu, queue), 0);
        let task = kfuncs::cursor_next(&raw mut cursor);
        let result = (task != 0).then(|| visit(&raw mut cursor, Task(task)));
        kfuncs::cursor_close(&raw mut cursor);
        result
    }
}

impl<const TAKES: bool> Machine for Kernel<TAKES> {
    type Task = Task;

    #[inline(always)]
    fn now(&self) -> Nanos {
        task::now()
    }

    #[inline(always)]
    fn words(&self) -> u32 {
        option!(cpus).div_ceil(64)
    }

    #[inline(always)]
    fn seat(&self, cpu: Cpu) -> Option<&Seat> {
        SEATS.get(cpu.0)
    }

    #[inline(always)]
    fn tally(&self, cpu: Cpu) -> Option<&Cell<Tally>> {
        TALLIES.get(cpu.0)
    }

    #[inline(always)]
    fn lease(&self, cpu: Cpu) -> Lease {
        LEASES.get(cpu.0).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn ring(&self, cpu: Cpu, ring: u32) -> Option<&CpuBits> {
        RINGS.get(cpu.0 * scheduler::RINGS + ring)
    }

    #[inline(always)]
    fn showing(&self, word: u32, signs: Signs) -> u64 {
        let Some(words) = SIGNS.get(word) else { return 0 };
        let wanted = |bit: usize| u64::from(signs.0 >> bit & 1).wrapping_neg();
        (0..Signs::COUNT).fold(0, |all, bit| all | words[bit] & wanted(bit))
    }

    #[inline(always)]
    fn show(&self, cpu: Cpu, sign: Signs, shown: bool) -> bool {
        show_sign(cpu.0, sign.0.trailing_zeros(), shown.into()) != 0
    }

    #[inline(always)]
    fn ticket(&self, task: Task) -> Option<&Ticket> {
        let ticket = TICKETS.get(task, 0)?;
        // A task has no id yet when its ticket is made.
        if ticket.process.get() == Pid(0) {
            let process = task.leader().pid();
            ticket.process.set(if process == Pid(0) { Pid(NONE) } else { process });
        }
        Some(ticket)
    }

    #[inline(always)]
    fn party(&self, process: Pid) -> Option<&Party> {
        value(PARTIES.get_ptr_mut(process)).map(|party| &*party)
    }

    #[inline(always)]
    fn weight(&self, task: Task) -> u32 {
        kernel(task.0, option!(offsets.task_scx) + option!(offsets.scx_weight))
    }

    #[inline(always)]
    fn affinity(&self, task: Task) -> u64 {
        kernel(task.0, option!(offsets.task_cpus))
    }

    #[inline(always)]
    fn allowed(&self, affinity: u64, word: u32) -> u64 {
        kernel(affinity, word * 8)
    }

    #[inline(always)]
    fn look(&self, task: Task) -> Option<Sight> {
        // With core scheduling, a CPU also picks for its sibling.
        let seen = if task.0 == Task::current().0 { look_at_stack() } else { NONE };
        (seen != NONE).then_some(Sight { is_call: seen & 1 != 0, polls: seen & 2 != 0 })
    }

    #[inline(always)]
    fn length(&self, cpu: Cpu, queue: Queue) -> u32 {
        // SAFETY: the verifier checks a kfunc's arguments, and where it is called.
        unsafe { kfuncs::queue_length(queue_id(cpu, queue)) }.max(0).cast_unsigned()
    }

    #[inline(always)]
    fn earliest(&self, cpu: Cpu) -> Option<u64> {
        let offset = option!(offsets.task_scx) + option!(offsets.scx_vtime);
        first(cpu, Queue::MAIN, |_, task| kernel(task.0, offset))
    }

    #[inline(always)]
    fn take(&self, from: Cpu, queue: Queue) -> bool {
        // SAFETY: as in `length`.
        TAKES && unsafe { kfuncs::move_to_local(queue_id(from, queue), 0) != 0 }
    }

    #[inline(always)]
    fn evict(&self, cpu: Cpu) {
        evict_guest(cpu.0);
    }

    #[inline(always)]
    fn extend(&self, task: Task) {
        set_slice(task, SLICE.0);
    }

    #[inline(always)]
    fn kick(&self, cpu: Cpu, preempt: bool) {
        // SAFETY: as in `length`.
        unsafe { kfuncs::kick_cpu(cpu.0, if preempt { kfuncs::PREEMPT } else { kfuncs::IF_IDLE }) };
    }

    #[inline(always)]
    fn set_alarm(&self, cpu: Cpu, at: Nanos) {
        if let Some(alarm) = value(ALARMS.get_ptr_mut(cpu.0)) {
            // SAFETY: the timer was made when the scheduler started.
            unsafe { bpf_timer_start(&raw mut alarm.timer, at.0, AT_THAT_TIME_HERE) };
        }
    }

    #[inline(always)]
    fn replace(&self, cpu: Cpu, [vtime, rest]: [u64; 2]) -> bool {
        replace_task(cpu.0, vtime, rest) != 0
    }

    #[inline(always)]
    fn search(&self, query: Query) -> Option<Cpu> {
        let [a, b, c] = bytemuck::cast(query);
        Some(Cpu(if TAKES { take_from_any(a, b, c) } else { search_cpus(a, b, c) })).filter(|cpu| cpu.0 != NONE)
    }

    #[inline(always)]
    fn step(&self, query: Query, step: u32) -> Option<Cpu> {
        let [a, b, c] = bytemuck::cast(query);
        Some(Cpu(if TAKES { take_from_word(a, b, c, step) } else { search_word(a, b, c, step) })).filter(|cpu| cpu.0 != NONE)
    }

    #[inline(always)]
    fn attempt(&self, query: Query, cpu: Cpu) -> bool {
        let [a, b, c] = bytemuck::cast(query);
        0 != if TAKES { take_from_one(a, b, c, cpu.0) } else { search_one(a, b, c, cpu.0) }
    }
}

/// The verifier checks an exported function once, not at each call or turn of a loop.
macro_rules! verified_once {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name($($argument: $type),*) -> u32 $body
    )*};
}

verified_once! {
    fn replace_task(cpu: u32, vtime: u64, rest: u64) {
        pick::replace(&DISPATCHER, Cpu(cpu), [vtime, rest]).into()
    }

    fn search_cpus(a: u64, b: u64, c: u64) {
        search::run(&KERNEL, bytemuck::cast([a, b, c])).map_or(NONE, u32::from)
    }

    fn search_word(a: u64, b: u64, c: u64, step: u32) {
        search::step(&KERNEL, bytemuck::cast([a, b, c]), step).map_or(NONE, u32::from)
    }

    fn search_one(a: u64, b: u64, c: u64, cpu: u32) {
        search::attempt(&KERNEL, bytemuck::cast([a, b, c]), Cpu(cpu)).into()
    }

    fn take_from_any(a: u64, b: u64, c: u64) {
        search::run(&DISPATCHER, bytemuck::cast([a, b, c])).map_or(NONE, u32::from)
    }

    fn take_from_word(a: u64, b: u64, c: u64, step: u32) {
        search::step(&DISPATCHER, bytemuck::cast([a, b, c]), step).map_or(NONE, u32::from)
    }

    fn take_from_one(a: u64, b: u64, c: u64, cpu: u32) {
        search::attempt(&DISPATCHER, bytemuck::cast([a, b, c]), Cpu(cpu)).into()
    }

    fn show_sign(cpu: u32, sign: u32, shown: u32) {
        let Some(words) = value(SIGNS.get_ptr_mut(cpu / 64)) else { return 0 };
        let (word, bit) = (&raw mut words[sign as usize % 8], 1_u64 << (cpu % 64));
        // SAFETY: the word lies in the map. Reading it first spares the other CPUs' caches.
        let before = unsafe {
            match (word.read_volatile() & bit != 0, shown != 0) {
                (false, true) => atomic_or::<_, _, { SeqCst }>(word, bit),
                (true, false) => atomic_and::<_, _, { SeqCst }>(word, !bit),
                (is_shown, _) => return is_shown.into(),
            }
        };
        (before & bit != 0).into()
    }

    fn look_at_stack() {
        let registers = task::user_registers();
        match stack::walk(task::current_tgid(), registers).map(Walk::verdict) {
            None | Some(Activity::UNKNOWN) => NONE,
            Some(seen) => u32::from(seen.is_entry()) | u32::from(stack::polls(seen, registers.ip)) << 1,
        }
    }

    fn evict_guest(cpu: u32) {
        let send = |cursor, task: Task| {
            let spot = place::evicted(&KERNEL, task, Cpu(cpu));
            let queue = queue_id(spot.cpu, spot.queue);
            // SAFETY: the task is the cursor's. If it has left the bench meanwhile, nothing happens.
            unsafe {
                if spot.queue == Queue::MAIN {
                    kfuncs::cursor_set_vtime(cursor, spot.vtime);
                    kfuncs::cursor_move_by_vtime(cursor, task.0, queue, 0);
                } else {
                    kfuncs::cursor_move(cursor, task.0, queue, 0);
                }
            }
        };
        first(Cpu(cpu), Queue::BENCH, send).is_some().into()
    }
}
