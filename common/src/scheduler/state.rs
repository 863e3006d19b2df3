//! What the scheduler keeps, and what the agent tells it. All zeroes is the state to start from.

use crate::{
    thread::CpuBits,
    units::{Cpu, Nanos, Pid},
};
use bytemuck::{Pod, Zeroable};
use core::{cell::Cell, ops::BitOr};

/// A thread runs for this long, and on to the next tick, before another of its kind gets the CPU.
pub const SLICE: Nanos = Nanos::millis(3);
/// A waiter polls this often.
pub const POLLING_INTERVAL: Nanos = Nanos(950_000);
/// The kernel ejects the scheduler if a thread that could run does not for this long.
pub const WATCHDOG: Nanos = Nanos::millis(5000);
/// Each CPU has so many rings of others around it. The first holds its SMT siblings.
pub const RINGS: u32 = 5;

macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $choice:ident = $value:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            $($(#[$each])* pub const $choice: Self = Self($value);)*
        }
    };
}

choices! {
    /// One of a CPU's queues.
    Queue {
        /// Its owner's useful threads and all ordinary ones, by virtual time.
        MAIN = 0,
        /// Threads that wait in MPI.
        WAIT = 1,
        /// Guests that are about to run here, or have made room for a waiter's turn.
        BENCH = 2,
        /// Borrowers that have no CPU of their own.
        MEEK = 3,
    }
}

impl Queue {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::MAIN, Self::WAIT, Self::BENCH, Self::MEEK];
}

choices! {
    /// What the thread that a CPU runs is to it.
    Role {
        /// There is none, or it is of a higher class.
        VACANT = 0,
        /// The owner's thread at work, or an ordinary one.
        USEFUL = 1,
        /// A thread of another rank or job.
        GUEST = 2,
        /// A waiter that has the CPU since nobody else wants it.
        SPINNER = 3,
        /// A waiter that has its turn to poll.
        POLLER = 4,
    }
}

choices! {
    /// What a CPU shows the others.
    Signs {
        /// It has nothing to run.
        IDLE = 1,
        /// It runs a spinner.
        SPINNING = 2,
        /// It runs a guest.
        HOSTING = 4,
        /// Its main queue may hold threads.
        CROWDED = 8,
        /// Its meek queue may.
        BEGGING = 16,
        /// Any of its queues may.
        QUEUED = 32,
        /// It is online.
        ALIVE = 64,
    }
}

impl Signs {
    /// How many there are.
    pub const COUNT: usize = 7;
}

impl BitOr for Signs {
    type Output = Self;
    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

choices! {
    /// What a process has asked for.
    Part {
        /// It is a rank that lends.
        LENDER = 0,
        /// It borrows from another job.
        BORROWER = 1,
        /// It borrows, and has no CPU of its own.
        MEEK = 2,
    }
}

/// A process that lends or borrows.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Party {
    /// Its own CPUs. On any other, its threads are guests.
    pub home: CpuBits,
    /// What it has asked for.
    pub part: Part,
    padding: u32,
}

impl Party {
    /// One that owns `home`.
    pub fn new(part: Part, home: CpuBits) -> Self {
        Self { home, part, padding: 0 }
    }

    /// Whether `cpu` is its own.
    #[inline(always)]
    pub fn owns(&self, cpu: Cpu) -> bool {
        word_of(&self.home, cpu.0 / 64) >> (cpu.0 % 64) & 1 == 1
    }
}

/// One word of a set of CPUs.
#[inline(always)]
pub fn word_of(bits: &CpuBits, word: u32) -> u64 {
    // The verifier follows a mask, and loses a comparison that the compiler has moved.
    bits[core::hint::black_box(word) as usize % bits.len()]
}

/// Who lends a CPU. Both are zero if nobody does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Lease {
    /// The rank.
    pub owner: Pid,
    /// The first rank of its world on this node.
    pub world: Pid,
}

/// What has happened on a CPU. It fills a cache line.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// Guests that were given it.
    pub loans: u64,
    /// Guests that had to leave it, since its owner had work again.
    pub reclaims: u64,
    /// Turns that waiters were given.
    pub polls: u64,
    /// The time that the job's other ranks ran on it.
    pub hosted: Nanos,
    /// The time that other jobs did.
    pub visited: Nanos,
    padding: [u64; 3],
}

/// What a stack shows.
#[derive(Clone, Copy, Debug)]
pub struct Sight {
    /// The application has called MPI. MPI's own threads never do.
    pub is_call: bool,
    /// It is in MPI, and moves no data.
    pub polls: bool,
}

/// One CPU. Others only read it, but for `served`. It fills two cache lines.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Seat {
    /// The virtual time that its main queue has reached.
    pub(super) clock: Cell<u64>,
    /// Up to when the running thread has been charged.
    pub(super) charged: Cell<Nanos>,
    /// When it last picked, or was woken to.
    pub(super) served: Cell<Nanos>,
    /// When its meek queue was last empty or served.
    pub(super) meek_served: Cell<Nanos>,
    /// When it last ran a guest.
    pub(super) hosted: Cell<Nanos>,
    pub(super) next_turn: Cell<Nanos>,
    /// When the turn that is under way was decided, or zero.
    pub(super) turn_began: Cell<Nanos>,
    pub(super) turn_ends: Cell<Nanos>,
    /// How long a turn takes here, interrupts included.
    pub(super) turn_cost: Cell<Nanos>,
    pub(super) alarm: Cell<Nanos>,
    pub(super) next_patrol: Cell<Nanos>,
    /// The CPU that it looked at last.
    pub(super) patrolled: Cell<Cpu>,
    pub(super) role: Cell<Role>,
    pub(super) has_yielded: Cell<u32>,
    padding: [u32; 7],
}

/// One thread. Only the CPU that holds its run queue's lock, or wakes it, touches this.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Ticket {
    /// Its running time divided by its weight, on the clock of `cpu`.
    pub(super) vtime: Cell<u64>,
    /// How long it has run since it was last queued in earnest.
    pub(super) stint: Cell<Nanos>,
    /// Where it last shared time.
    pub(super) cpu: Cell<Cpu>,
    /// Its process.
    pub process: Cell<Pid>,
    /// One more than the CPU that has been chosen for it, or zero.
    pub(super) booked: Cell<u32>,
    pub(super) booked_queue: Cell<Queue>,
    /// Not zero once it has been seen to call MPI.
    pub(super) is_caller: Cell<u32>,
    /// Not zero if it was last seen polling there.
    pub(super) waits: Cell<u32>,
}

/// Why the scheduler was last unloaded.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exit {
    /// `scx_exit_info.exit_code`.
    pub code: u64,
    /// `scx_exit_info.kind`. It is zero while the scheduler runs, and is written last.
    pub kind: u64,
    /// The kernel's words for the kind.
    pub reason: [u8; 64],
    /// Its words for what happened.
    pub message: [u8; 256],
}
