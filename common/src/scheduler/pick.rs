//! What a CPU runs next, and for how long.
//!
//! In order: a waiter whose turn is due; the owner's useful threads and ordinary ones, by weight;
//! guests, nearest first; borrowers with no CPU of their own; a waiter.

use super::{
    Machine, POLLING_INTERVAL, Part, Party, Queue, Role, SLICE, Seat, Signs, Tally, Ticket,
    place::{self, HELD},
    search::Query,
};
use crate::units::{Cpu, Nanos, Pid};

/// With the interrupt that ends it, a turn is long enough to leave MPI.
const TURN: Nanos = Nanos(15_000);
const LONGEST_TURN: Nanos = Nanos(500_000);
/// On a machine so slow that turns would take more than one part in so many, they are rarer.
const REST: u64 = 16;
const LONGEST_PAUSE: Nanos = Nanos::millis(50);
/// Nothing announces that a thread begins to spin. So for this long after a guest was here, a caller
/// is looked at in each polling interval. Otherwise the tick is soon enough.
const WARM: Nanos = Nanos::millis(120);
/// The virtual clock runs at least at this fraction of the real one, however heavy its threads are.
const LEAST_PACE: u64 = 8;
/// Each meek borrower gets a slice in this time, or in a quarter of it if there are few.
const RATION: Nanos = Nanos::millis(1600);

#[inline(always)]
pub(super) fn count(machine: &impl Machine, cpu: Cpu, change: impl FnOnce(&mut Tally)) {
    if let Some(cell) = machine.tally(cpu) {
        let mut tally = cell.get();
        change(&mut tally);
        cell.set(tally);
    }
}

#[inline(always)]
fn role_of(ticket: &Ticket, party: Option<&Party>, cpu: Cpu) -> Role {
    match party {
        Some(_) if ticket.waits.get() != 0 => Role::SPINNER,
        Some(party) if !party.owns(cpu) => Role::GUEST,
        _ => Role::USEFUL,
    }
}

#[inline(always)]
fn pause(seat: &Seat) -> Nanos {
    Nanos(seat.turn_cost.get().0 * REST).max(POLLING_INTERVAL).min(LONGEST_PAUSE)
}

/// `task` gets `cpu`, or keeps it.
#[inline(always)]
pub fn starts<M: Machine>(machine: &M, cpu: Cpu, task: M::Task) {
    let (Some(seat), Some(ticket)) = (machine.seat(cpu), machine.ticket(task)) else { return };
    let (now, party) = (machine.now(), machine.party(ticket.process.get()));
    let mut role = role_of(ticket, party, cpu);
    let mut alarm = (machine.length(cpu, Queue::WAIT) > 0).then(|| seat.next_turn.get());
    if role == Role::SPINNER && seat.turn_began.get() != Nanos::ZERO {
        // The way back to the waiter takes about as long as the way here did.
        let switch = now - seat.turn_began.get();
        seat.turn_ends.set(now + (TURN + switch + switch).min(LONGEST_TURN));
        (role, alarm) = (Role::POLLER, Some(seat.turn_ends.get()));
    } else if role == Role::GUEST {
        seat.hosted.set(now);
        if ticket.stint.get() == Nanos::ZERO && seat.role.get() != Role::GUEST {
            count(machine, cpu, |tally| tally.loans += 1);
        }
    } else if role == Role::USEFUL {
        if place::rebase(machine, ticket, cpu, party.is_some()) > 0 {
            seat.clock.set(ticket.vtime.get());
        }
        if alarm.is_none() && ticket.is_caller.get() != 0 && now - seat.hosted.get() < WARM {
            alarm = Some(now + pause(seat));
        }
    }
    seat.charged.set(now);
    seat.served.set(now);
    take_role(machine, cpu, seat, role);
    if let Some(at) = alarm {
        set_alarm(machine, cpu, seat, at);
    }
}

#[inline(always)]
fn take_role(machine: &impl Machine, cpu: Cpu, seat: &Seat, role: Role) {
    seat.role.set(role);
    machine.show(cpu, Signs::IDLE, false);
    machine.show(cpu, Signs::SPINNING, role == Role::SPINNER);
    machine.show(cpu, Signs::HOSTING, role == Role::GUEST);
}

#[inline(always)]
fn set_alarm(machine: &impl Machine, cpu: Cpu, seat: &Seat, at: Nanos) {
    if seat.alarm.replace(at) != at {
        machine.set_alarm(cpu, at);
    }
}

/// The alarm of `cpu` rings.
#[inline(always)]
pub fn alarm(machine: &impl Machine, cpu: Cpu) {
    if let Some(seat) = machine.seat(cpu) {
        seat.alarm.set(Nanos::ZERO);
        machine.kick(cpu, seat.role.get() != Role::VACANT);
    }
}

/// `task` loses `cpu`.
#[inline(always)]
pub fn stops<M: Machine>(machine: &M, cpu: Cpu, task: M::Task, is_runnable: bool) {
    let (Some(seat), Some(ticket)) = (machine.seat(cpu), machine.ticket(task)) else { return };
    charge(machine, cpu, seat, task, ticket);
    take_role(machine, cpu, seat, Role::VACANT);
    if !is_runnable {
        ticket.waits.set(0);
    }
}

/// The thread on `cpu` offers it to others.
#[inline(always)]
pub fn yields(machine: &impl Machine, cpu: Cpu) {
    if let Some(seat) = machine.seat(cpu) {
        seat.has_yielded.set(1);
    }
}

#[inline(always)]
fn charge<M: Machine>(machine: &M, cpu: Cpu, seat: &Seat, task: M::Task, ticket: &Ticket) {
    let (now, role) = (machine.now(), seat.role.get());
    let ran = now - seat.charged.replace(now);
    ticket.stint.set(ticket.stint.get() + ran);
    if role == Role::USEFUL || role == Role::GUEST {
        let weighed = ran.0.wrapping_mul(100) / u64::from(machine.weight(task).max(1));
        ticket.vtime.set(ticket.vtime.get().wrapping_add(weighed));
    }
    if role == Role::USEFUL {
        seat.clock.set(seat.clock.get().wrapping_add(ran.0 / LEAST_PACE));
    } else if role == Role::GUEST {
        let is_rank = machine.party(ticket.process.get()).is_none_or(|it| it.part == Part::LENDER);
        count(
            machine,
            cpu,
            |tally| if is_rank { tally.hosted += ran } else { tally.visited += ran },
        );
    }
}

/// What is known of the thread that a CPU has, if that could run on.
#[derive(Clone, Copy, Default)]
struct Incumbent {
    role: Role,
    is_meek: bool,
    /// Whether it has not had its slice yet.
    is_fresh: bool,
    has_yielded: bool,
    vtime: u64,
}

/// Has `cpu` take a thread, keep the `running` one, or idle.
#[inline(always)]
pub fn next<M: Machine>(machine: &M, cpu: Cpu, running: Option<M::Task>) {
    let (Some(seat), now) = (machine.seat(cpu), machine.now()) else { return };
    let (was, has_yielded) = (seat.role.get(), seat.has_yielded.replace(0) != 0);
    seat.served.set(now);
    machine.show(cpu, Signs::ALIVE, true);
    let running = running.filter(|_| was != Role::VACANT);
    let running = running.and_then(|task| Some((task, machine.ticket(task)?)));
    let mut incumbent = Incumbent::default();
    if let Some((task, ticket)) = running {
        if was == Role::POLLER && now < seat.turn_ends.get() && !has_yielded {
            machine.extend(task);
            return set_alarm(machine, cpu, seat, seat.turn_ends.get());
        }
        charge(machine, cpu, seat, task, ticket);
        incumbent = Incumbent { has_yielded, ..examine(machine, cpu, task, ticket) };
    }
    let (began, has_waiter) = (seat.turn_began.take(), machine.length(cpu, Queue::WAIT) > 0);
    if was == Role::POLLER {
        // One turn that the machine held up does not make it a slow machine.
        let cost = seat.turn_cost.get().max(TURN).0;
        seat.turn_cost.set(Nanos((3 * cost + (now - began).0.min(4 * cost)) / 4));
    }
    if was == Role::POLLER || !has_waiter {
        seat.next_turn.set(machine.now() + pause(seat));
    }
    if has_waiter && now >= seat.next_turn.get() && machine.take(cpu, Queue::WAIT) {
        seat.turn_began.set(now);
        count(machine, cpu, |tally| tally.polls += 1);
        if let Some((_, ticket)) = running
            && incumbent.role == Role::GUEST
            && incumbent.is_fresh
        {
            place::book(ticket, cpu, if incumbent.is_meek { Queue::MEEK } else { Queue::BENCH });
        }
        return;
    }
    let has_taken = machine.replace(cpu, incumbent.into());
    let lengths = Queue::ALL.map(|queue| machine.length(cpu, queue));
    machine.show(cpu, Signs::CROWDED, lengths[0] > 0);
    machine.show(cpu, Signs::BEGGING, lengths[3] > 0);
    machine.show(cpu, Signs::QUEUED, lengths[0] | lengths[1] | lengths[2] | lengths[3] > 0);
    match running {
        _ if has_taken => {}
        Some((task, ticket)) => {
            if !incumbent.is_fresh {
                ticket.stint.set(Nanos::ZERO);
            }
            machine.extend(task);
            starts(machine, cpu, task);
        }
        None => rest(machine, cpu, seat),
    }
}

#[inline(always)]
fn examine<M: Machine>(machine: &M, cpu: Cpu, task: M::Task, ticket: &Ticket) -> Incumbent {
    let party = machine.party(ticket.process.get());
    if party.is_none_or(|party| party.part != Part::LENDER) {
        ticket.waits.set(0);
    } else if let Some(sight) = machine.look(task) {
        ticket.is_caller.set(ticket.is_caller.get() | u32::from(sight.is_call));
        ticket.waits.set(ticket.is_caller.get() & u32::from(sight.polls));
    }
    Incumbent {
        role: role_of(ticket, party, cpu),
        is_meek: party.is_some_and(|party| party.part == Part::MEEK),
        is_fresh: ticket.stint.get() < SLICE,
        has_yielded: false,
        vtime: ticket.vtime.get(),
    }
}

impl From<Incumbent> for [u64; 2] {
    #[inline(always)]
    fn from(it: Incumbent) -> Self {
        let flags =
            u64::from(it.is_meek) | u64::from(it.is_fresh) << 1 | u64::from(it.has_yielded) << 2;
        [it.vtime, flags << 32 | u64::from(it.role.0)]
    }
}

impl From<[u64; 2]> for Incumbent {
    #[inline(always)]
    fn from([vtime, rest]: [u64; 2]) -> Self {
        let [is_meek, is_fresh, has_yielded] = [32, 33, 34].map(|bit| rest >> bit & 1 == 1);
        Self { role: Role(rest.to_le_bytes()[0].into()), is_meek, is_fresh, has_yielded, vtime }
    }
}

/// Takes a thread that comes before the `incumbent`, and says whether there was one.
#[inline(always)]
pub fn replace(machine: &impl Machine, cpu: Cpu, incumbent: [u64; 2]) -> bool {
    let (Some(seat), now) = (machine.seat(cpu), machine.now()) else { return false };
    let Incumbent { role, is_meek, is_fresh, has_yielded, vtime } = incumbent.into();
    let beggars = u64::from(machine.length(cpu, Queue::MEEK));
    let is_starving = (now - seat.meek_served.get()).0.wrapping_mul(beggars.max(4)) > RATION.0;
    let take_meek = || {
        seat.meek_served.set(now);
        beggars > 0 && machine.take(cpu, Queue::MEEK)
    };
    if (beggars == 0 || is_starving) && take_meek() {
        return true;
    }
    let is_wanted = role == Role::USEFUL || machine.length(cpu, Queue::MAIN) > 0;
    if is_wanted && machine.length(cpu, Queue::BENCH) > 0 {
        machine.evict(cpu);
    }
    if now >= seat.next_patrol.get() && patrol(machine, cpu, seat, is_wanted) {
        return true;
    }
    if role == Role::USEFUL {
        let margin = if is_fresh { SLICE.0.cast_signed() } else { 0 };
        let is_behind =
            |first: u64| has_yielded || vtime.wrapping_sub(first).cast_signed() > margin;
        return machine.earliest(cpu).is_some_and(is_behind) && machine.take(cpu, Queue::MAIN);
    }
    if is_wanted && machine.take(cpu, Queue::MAIN) {
        if role == Role::GUEST {
            count(machine, cpu, |tally| tally.reclaims += 1);
        }
        return true;
    }
    // Guests take turns with the rest of their team, so that all of it ends a loop together.
    let is_guest = role == Role::GUEST;
    if is_guest && is_fresh && !has_yielded {
        return false;
    }
    let (owner, near) = (machine.lease(cpu).owner, Query::take(cpu, Signs::CROWDED, Queue::MAIN));
    if machine.take(cpu, Queue::BENCH)
        || owner != Pid(0) && machine.search(near.at_home_of(owner)).is_some()
        || machine.search(near).is_some()
    {
        return true;
    }
    if is_guest {
        return is_meek && take_meek();
    }
    take_meek()
        || machine.search(Query::take(cpu, Signs::BEGGING, Queue::MEEK)).is_some()
        || role == Role::VACANT && machine.take(cpu, Queue::WAIT)
}

/// Looks at the next CPU that has threads queued, and takes one if that is held by a higher class,
/// or has too many. Says whether it did.
#[inline(always)]
fn patrol(machine: &impl Machine, cpu: Cpu, seat: &Seat, is_wanted: bool) -> bool {
    let now = machine.now();
    seat.next_patrol.set(now + SLICE);
    let Some(other) = machine.search(Query::after(seat.patrolled.get(), Signs::QUEUED)) else {
        return false;
    };
    seat.patrolled.set(other);
    if machine.seat(other).is_some_and(|it| now - it.served.get() > HELD) {
        // An idle CPU that has just been given a thread looks the same, and loses nothing by this.
        return Queue::ALL.into_iter().any(|queue| machine.take(other, queue));
    }
    // An owner that has work takes in nobody else's threads.
    let owner = machine.lease(cpu).owner;
    is_wanted
        && (owner == Pid(0) || owner == machine.lease(other).owner)
        && machine.length(other, Queue::MAIN) > machine.length(cpu, Queue::MAIN) + 1
        && machine.take(other, Queue::MAIN)
}

/// Goes idle. While anything is queued, it wakes now and then to patrol.
#[inline(always)]
fn rest(machine: &impl Machine, cpu: Cpu, seat: &Seat) {
    machine.show(cpu, Signs::IDLE, true);
    if machine.search(Query::after(cpu, Signs::QUEUED)).is_some() {
        set_alarm(machine, cpu, seat, machine.now() + HELD);
    }
}
