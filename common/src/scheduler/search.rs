//! Finds a CPU by its signs, one word at a step.

use super::{Machine, Queue, RINGS, Signs, word_of};
use crate::{
    thread::MAX_CPUS,
    units::{Cpu, Pid},
};
use bytemuck::{Pod, Zeroable};

/// No search takes more steps.
pub const MAX_STEPS: u32 = 1 + RINGS * MAX_CPUS / 64;

const FIND: u8 = 0;
const CLAIM: u8 = 1;
/// This and the following stand for the queues.
const TAKE: u8 = 2;
const CYCLIC: u8 = u8::MAX;

/// What to look for, and what to do with it. It fits three registers.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    affinity: u64,
    from: Cpu,
    home: Pid,
    signs: Signs,
    action: u8,
    first_ring: u8,
    padding: u16,
}

impl Query {
    #[inline(always)]
    fn new(from: Cpu, signs: Signs, action: u8, first_ring: u8) -> Self {
        Self { from, signs, action, first_ring, ..Self::zeroed() }
    }

    /// The nearest CPU with one of `signs`, which is removed so that nobody else gets it.
    #[inline(always)]
    pub fn claim(from: Cpu, signs: Signs) -> Self {
        Self::new(from, signs, CLAIM, 0)
    }

    /// The nearest CPU with one of `signs` from whose `queue` a thread can be taken, which it is.
    #[inline(always)]
    pub fn take(from: Cpu, signs: Signs, queue: Queue) -> Self {
        Self::new(from, signs, TAKE + queue.0.to_le_bytes()[0], 0)
    }

    /// The next CPU by number with one of `signs`. `from` itself comes last.
    #[inline(always)]
    pub fn after(from: Cpu, signs: Signs) -> Self {
        Self::new(from, signs, FIND, CYCLIC)
    }

    /// With SMT siblings last.
    #[inline(always)]
    #[must_use]
    pub fn apart(self) -> Self {
        Self { first_ring: 1, ..self }
    }

    /// Only within this affinity.
    #[inline(always)]
    #[must_use]
    pub fn within(self, affinity: u64) -> Self {
        Self { affinity, ..self }
    }

    /// Only among the CPUs that this process owns, unless it is zero.
    #[inline(always)]
    #[must_use]
    pub fn at_home_of(self, home: Pid) -> Self {
        Self { home, ..self }
    }
}

/// Carries a query out.
#[inline(always)]
pub fn run(machine: &impl Machine, query: Query) -> Option<Cpu> {
    let steps = 1 + machine.words() * if query.first_ring == CYCLIC { 1 } else { RINGS };
    (0..MAX_STEPS).take_while(|step| *step < steps).find_map(|step| machine.step(query, step))
}

/// The word that a step looks at, and the CPUs in it.
#[inline(always)]
fn span(machine: &impl Machine, query: Query, step: u32) -> Option<(u32, u64)> {
    let (words, own) = (machine.words().max(1), 1 << (query.from.0 % 64));
    let word = |step: u32| (query.from.0 / 64 + step) % words;
    Some(match (query.first_ring, step) {
        (CYCLIC, 0) => (word(0), !(own | (own - 1))),
        (CYCLIC, _) => (word(step), u64::MAX),
        (_, 0) => (word(0), own),
        (first, _) => {
            let ring = (u32::from(first) + (step - 1) / words) % RINGS;
            (word(step - 1), word_of(machine.ring(query.from, ring)?, word(step - 1)))
        }
    })
}

/// Carries one of its steps out.
#[inline(always)]
pub fn step(machine: &impl Machine, query: Query, step: u32) -> Option<Cpu> {
    let (word, mut cpus) = span(machine, query, step)?;
    if cpus != 0 {
        cpus &= machine.showing(word, query.signs);
    }
    if cpus != 0 && query.affinity != 0 {
        cpus &= machine.allowed(query.affinity, word);
    }
    if cpus != 0 && query.home != Pid(0) {
        cpus &= word_of(&machine.party(query.home)?.home, word);
    }
    // Counting on from its own number keeps all CPUs from trying the same one first.
    let turn = if query.first_ring == CYCLIC { 0 } else { query.from.0 % 64 };
    cpus = cpus.rotate_right(turn);
    for _ in 0..64 {
        if cpus == 0 {
            break;
        }
        let cpu = Cpu(word * 64 + (cpus.trailing_zeros() + turn) % 64);
        if machine.attempt(query, cpu) {
            return Some(cpu);
        }
        cpus &= cpus - 1;
    }
    None
}

/// Does a query's action to one CPU, and says whether that worked.
#[inline(always)]
pub fn attempt(machine: &impl Machine, query: Query, cpu: Cpu) -> bool {
    match query.action {
        FIND => true,
        CLAIM => {
            let remove =
                |sign: Signs| query.signs.0 & sign.0 != 0 && machine.show(cpu, sign, false);
            remove(Signs::IDLE) || remove(Signs::SPINNING) || remove(Signs::HOSTING)
        }
        queue => {
            // Another world's threads may not run here, and trying would take their queue's lock.
            let (own, other) = (machine.lease(query.from).world, machine.lease(cpu).world);
            let is_related = own == other || own == Pid(0) || other == Pid(0);
            cpu != query.from && is_related && machine.take(cpu, Queue(u32::from(queue - TAKE)))
        }
    }
}
