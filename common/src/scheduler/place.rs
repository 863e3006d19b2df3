//! Where a thread that wants a CPU is queued.

use super::{Machine, Part, Queue, Role, SLICE, Signs, Ticket, search::Query};
use crate::units::{Cpu, Nanos, Pid};

/// An ordinary thread that has slept is this far ahead of those that have not.
const CREDIT: Nanos = Nanos(2 * SLICE.0);
/// No ordinary thread is further behind. With the least pace of the clock, that bounds its wait.
const MOST_DEBT: Nanos = Nanos::millis(200);
/// What a thread has run as a guest puts it behind the rest of its team by no more than this.
const MOST_GUEST_DEBT: Nanos = Nanos(4 * SLICE.0);
/// A CPU that has threads queued and has not picked for this long is held by a higher class.
pub(super) const HELD: Nanos = Nanos::millis(50);

/// Where a thread is to be queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    /// The CPU.
    pub cpu: Cpu,
    /// Its queue.
    pub queue: Queue,
    /// The thread's place in it, if that is the main one.
    pub vtime: u64,
}

/// Chooses for a thread that wakes, and was last on `from`. [`queued`] follows.
#[inline(always)]
pub fn waking<M: Machine>(machine: &M, task: M::Task, from: Cpu) -> Cpu {
    let Some(ticket) = machine.ticket(task) else { return from };
    let (cpu, queue) = choose(machine, task, ticket, from);
    book(ticket, cpu, queue);
    cpu
}

#[inline(always)]
pub(super) fn book(ticket: &Ticket, cpu: Cpu, queue: Queue) {
    ticket.booked.set(cpu.0 + 1);
    ticket.booked_queue.set(queue);
}

/// Where a thread that is now on `from` goes, after it has woken or lost its CPU.
#[inline(always)]
pub fn queued<M: Machine>(machine: &M, task: M::Task, from: Cpu, has_woken: bool) -> Spot {
    let Some(ticket) = machine.ticket(task) else {
        return Spot { cpu: from, queue: Queue::MAIN, vtime: 0 };
    };
    let is_booked = ticket.booked.replace(0) == from.0 + 1;
    let (cpu, queue) = if is_booked {
        (from, ticket.booked_queue.get())
    } else {
        choose(machine, task, ticket, from)
    };
    if has_woken || !is_booked {
        ticket.stint.set(Nanos::ZERO);
    }
    let spot = announce(machine, ticket, cpu, queue, has_woken);
    // The kernel itself wakes the CPU whose run queue has the thread.
    if cpu != from {
        machine.kick(cpu, false);
    }
    spot
}

/// Where a guest goes that is benched on `from`, whose owner has work again.
#[inline(always)]
pub fn evicted<M: Machine>(machine: &M, task: M::Task, from: Cpu) -> Spot {
    let spot = queued(machine, task, from, false);
    super::pick::count(machine, from, |tally| tally.reclaims += 1);
    spot
}

#[inline(always)]
fn choose<M: Machine>(machine: &M, task: M::Task, ticket: &Ticket, from: Cpu) -> (Cpu, Queue) {
    let (affinity, process) = (machine.affinity(task), ticket.process.get());
    let claim = |signs| Query::claim(from, signs).within(affinity);
    let unused = Signs::IDLE | Signs::SPINNING;
    let Some(party) = machine.party(process) else {
        let free = machine
            .search(claim(Signs::IDLE).apart())
            .or_else(|| machine.search(claim(Signs::SPINNING | Signs::HOSTING)));
        let cpu = free.or_else(|| lighter(machine, affinity, Pid(0), from, 1));
        return (cpu.unwrap_or(from), Queue::MAIN);
    };
    let waits = ticket.waits.get() != 0;
    let queue = if waits { Queue::WAIT } else { Queue::MAIN };
    let at_home = if waits { Signs::IDLE } else { unused | Signs::HOSTING };
    if let Some(cpu) = machine.search(claim(at_home).at_home_of(process)) {
        return (cpu, queue);
    }
    let is_meek = party.part == Part::MEEK;
    if !waits && let Some(cpu) = machine.search(claim(unused)) {
        return (cpu, if is_meek { Queue::MEEK } else { Queue::BENCH });
    }
    let last = if party.owns(from) { from } else { ticket.cpu.get() };
    // A waiter stays with its caches, unless its CPU is held.
    let cpu = lighter(machine, affinity, process, last, if waits { 64 } else { 0 })
        .or_else(|| lighter(machine, affinity, Pid(0), from, 1));
    (cpu.unwrap_or(from), if is_meek { Queue::MEEK } else { queue })
}

/// Of the CPUs that are allowed and `home`'s, `last` or the one after it, if that has fewer threads
/// by more than `margin`.
#[inline(always)]
fn lighter(
    machine: &impl Machine,
    affinity: u64,
    home: Pid,
    last: Cpu,
    margin: u32,
) -> Option<Cpu> {
    let next =
        machine.search(Query::after(last, Signs::ALIVE).within(affinity).at_home_of(home))?;
    let usable =
        machine.allowed(affinity, last.0 / 64) & machine.showing(last.0 / 64, Signs::ALIVE);
    let may_stay = usable >> (last.0 % 64) & 1 == 1
        && machine.party(home).is_none_or(|party| party.owns(last));
    if !may_stay || next == last {
        return Some(next);
    }
    let now = machine.now();
    let load = |cpu| {
        let is_held = machine.seat(cpu).is_some_and(|seat| now - seat.served.get() > HELD);
        machine.length(cpu, Queue::MAIN) + (u32::from(is_held) << 16)
    };
    Some(if load(next) + margin < load(last) { next } else { last })
}

/// Puts a thread's virtual time on the clock of `cpu`, and gives how far ahead of that it is.
#[inline(always)]
pub(super) fn rebase(machine: &impl Machine, ticket: &Ticket, cpu: Cpu, is_party: bool) -> i64 {
    let clock = |cpu| machine.seat(cpu).map_or(0, |seat| seat.clock.get());
    let lead = ticket.vtime.get().wrapping_sub(clock(ticket.cpu.replace(cpu))).cast_signed();
    let (credit, debt) =
        if is_party { (Nanos::ZERO, MOST_GUEST_DEBT) } else { (CREDIT, MOST_DEBT) };
    let lead = lead.max(-credit.0.cast_signed()).min(debt.0.cast_signed());
    ticket.vtime.set(clock(cpu).wrapping_add_signed(lead));
    lead
}

/// Lets `cpu` and the others know of a thread that is about to be queued there.
#[inline(always)]
fn announce(
    machine: &impl Machine,
    ticket: &Ticket,
    cpu: Cpu,
    queue: Queue,
    has_woken: bool,
) -> Spot {
    let mut is_owed = false;
    machine.show(cpu, Signs::QUEUED, true);
    if queue == Queue::MAIN {
        let is_party = machine.party(ticket.process.get()).is_some();
        is_owed = rebase(machine, ticket, cpu, is_party) < 0 && has_woken;
        machine.show(cpu, Signs::CROWDED, true);
    } else if queue == Queue::MEEK {
        machine.show(cpu, Signs::BEGGING, true);
    }
    let role = machine.seat(cpu).map_or(Role::VACANT, |seat| seat.role.get());
    // A CPU that gets a waiter has to set its alarm.
    let preempts = role == Role::SPINNER
        || role == Role::GUEST && (queue == Queue::MAIN || queue == Queue::WAIT)
        || role == Role::USEFUL && (is_owed || queue == Queue::WAIT || queue == Queue::BENCH);
    if preempts {
        machine.kick(cpu, true);
    }
    Spot { cpu, queue, vtime: ticket.vtime.get() }
}
