//! A machine of cores with two CPUs, caches with 8 and nodes with 64, in simulated time.

use crate::{
    scheduler::{
        place::Spot,
        search::{self, Query},
        *,
    },
    thread::CpuBits,
    units::{Cpu, Nanos, Pid},
};
use core::{cell::Cell, cmp::Reverse, ops::Range};
use std::{
    cell::RefCell,
    collections::{BTreeSet, BinaryHeap, HashMap},
};

const TICK: Nanos = Nanos::millis(4);
/// No event makes more searches.
const MOST_SEARCHES: u32 = 16;

#[derive(Default)]
pub(super) struct Thread {
    pub(super) ticket: Ticket,
    pub(super) allowed: Range<u32>,
    pub(super) weight: u32,
    pub(super) polls: Cell<bool>,
    pub(super) is_awake: Cell<bool>,
    pub(super) cpu: Cell<Cpu>,
    pub(super) slice_ends: Cell<Nanos>,
    /// When it last got or lost a CPU.
    pub(super) since: Cell<Nanos>,
    pub(super) ran: Cell<Nanos>,
    pub(super) longest_wait: Cell<Nanos>,
}

impl Thread {
    pub(super) fn new(process: Pid, allowed: Range<u32>) -> Self {
        let thread =
            Self { cpu: Cpu(allowed.start).into(), allowed, weight: 100, ..Self::default() };
        thread.ticket.process.set(process);
        thread
    }
}

#[derive(Default)]
struct Processor {
    seat: Seat,
    tally: Cell<Tally>,
    lease: Lease,
    rings: [CpuBits; RINGS as usize],
    /// Each thread with its virtual time.
    queues: [RefCell<Vec<(u64, usize)>>; 4],
    running: Cell<Option<usize>>,
    alarm: Cell<Nanos>,
    is_held: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Simulation {
    now: Cell<Nanos>,
    /// When the last run began.
    start: Cell<Nanos>,
    cpus: Vec<Processor>,
    threads: Vec<Thread>,
    parties: HashMap<Pid, Party>,
    signs: Vec<[Cell<u64>; Signs::COUNT]>,
    /// Times at which a CPU has a tick, or else perhaps its alarm.
    events: RefCell<BinaryHeap<Reverse<(Nanos, Cpu, bool)>>>,
    kicked: RefCell<BTreeSet<Cpu>>,
    here: Cell<Cpu>,
    taken: Cell<Option<usize>>,
    steps: Cell<u32>,
}

fn bits(cpus: impl Iterator<Item = u32>) -> CpuBits {
    let mut bits = CpuBits::default();
    cpus.for_each(|cpu| bits[cpu as usize / 64] |= 1 << (cpu % 64));
    bits
}

impl Simulation {
    pub(super) fn new(cpus: u32) -> Self {
        let processor = |own: u32| {
            let ring =
                |cpu: u32| [2, 8, 64, 512].iter().filter(|size| own / *size != cpu / *size).count();
            let others = |index| bits((0..cpus).filter(|cpu| *cpu != own && ring(*cpu) == index));
            Processor { rings: core::array::from_fn(others), ..Processor::default() }
        };
        let machine = Self {
            now: Nanos::millis(10_000).into(),
            cpus: (0..cpus).map(processor).collect(),
            signs: (0..cpus.div_ceil(64)).map(|_| Default::default()).collect(),
            ..Self::default()
        };
        for cpu in (0..cpus).map(Cpu) {
            let first = machine.now() + Nanos(u64::from(cpu.0) * 37_000 % TICK.0);
            machine.events.borrow_mut().push(Reverse((first, cpu, true)));
            machine.kick(cpu, false);
        }
        machine.settle();
        machine
    }

    pub(super) fn enter(&mut self, process: Pid, part: Part, home: Range<u32>) {
        self.parties.insert(process, Party::new(part, bits(home.clone())));
        home.for_each(|cpu| {
            self.cpus[cpu as usize].lease = Lease { owner: process, world: Pid(1) }
        });
    }

    pub(super) fn add(&mut self, thread: Thread) -> usize {
        self.threads.push(thread);
        self.threads.len() - 1
    }

    pub(super) fn threads(&self) -> usize {
        self.threads.len()
    }

    fn cpu(&self, cpu: Cpu) -> &Processor {
        &self.cpus[cpu.0 as usize]
    }

    fn queue(&self, cpu: Cpu, queue: Queue) -> &RefCell<Vec<(u64, usize)>> {
        &self.cpu(cpu).queues[queue.0 as usize]
    }

    fn insert(&self, task: usize, Spot { cpu, queue, vtime }: Spot) {
        assert!(self.threads[task].allowed.contains(&cpu.0), "thread {task} on CPU {cpu}");
        let list = &mut *self.queue(cpu, queue).borrow_mut();
        let before =
            |it: &(u64, usize)| queue != Queue::MAIN || vtime.wrapping_sub(it.0).cast_signed() >= 0;
        list.insert(list.partition_point(before), (vtime, task));
    }

    pub(super) fn wake(&self, task: usize) {
        let thread = &self.threads[task];
        if !thread.is_awake.replace(true) {
            thread.since.set(self.now());
            self.steps.set(0);
            if thread.allowed.len() > 1 {
                thread.cpu.set(place::waking(self, task, thread.cpu.get()));
            }
            self.insert(task, place::queued(self, task, thread.cpu.get(), true));
            self.kick(thread.cpu.get(), false);
            self.settle();
        }
    }

    pub(super) fn sleep(&self, task: usize) {
        let cpu = self.threads[task].cpu.get();
        self.threads[task].is_awake.set(false);
        if self.running(cpu) == Some(task) {
            self.stop(cpu, false);
            self.kick(cpu, false);
        }
        let queues = self.cpus.iter().flat_map(|it| &it.queues);
        queues.for_each(|queue| queue.borrow_mut().retain(|it| it.1 != task));
        self.settle();
    }

    pub(super) fn set_polling(&self, task: usize, polls: bool) {
        self.threads[task].polls.set(polls);
    }

    pub(super) fn is_polling(&self, task: usize) -> bool {
        self.threads[task].polls.get()
    }

    /// A real-time task takes `cpu` for good.
    pub(super) fn hold(&self, cpu: Cpu) {
        self.cpu(cpu).is_held.set(true);
        self.stop(cpu, true);
        self.show(cpu, Signs::IDLE, false);
        self.settle();
    }

    /// Books the time since a thread last got or lost a CPU.
    fn account(&self, task: usize, was_running: bool) {
        let thread = &self.threads[task];
        let span = self.now() - thread.since.replace(self.now());
        if was_running {
            thread.ran.set(thread.ran.get() + span);
        } else if thread.is_awake.get() {
            thread.longest_wait.set(thread.longest_wait.get().max(span));
        }
    }

    fn stop(&self, cpu: Cpu, is_runnable: bool) {
        if let Some(task) = self.cpu(cpu).running.take() {
            self.account(task, true);
            pick::stops(self, cpu, task, is_runnable);
            if is_runnable {
                self.insert(task, place::queued(self, task, cpu, false));
            }
        }
    }

    fn settle(&self) {
        let kicked = || self.kicked.borrow_mut().pop_first();
        for (round, cpu) in core::iter::from_fn(kicked).enumerate() {
            assert!(round < 8 * self.cpus.len(), "the CPUs keep kicking one another");
            self.here.set(cpu);
            self.steps.set(0);
            pick::next(self, cpu, self.running(cpu));
            if let Some(task) = self.taken.take() {
                self.stop(cpu, true);
                self.account(task, false);
                self.threads[task].cpu.set(cpu);
                self.cpu(cpu).running.set(Some(task));
                self.extend(task);
                pick::starts(self, cpu, task);
            }
        }
    }

    /// Lets time pass. Shares and waits are of this run alone.
    pub(super) fn run(&self, span: Nanos) {
        let (start, end) = (self.now(), self.now() + span);
        self.start.set(start);
        for thread in &self.threads {
            thread.ran.take();
            thread.longest_wait.take();
            thread.since.set(start);
        }
        let due = || {
            let events = &mut *self.events.borrow_mut();
            events.peek().copied().filter(|it| it.0.0 <= end).and_then(|_| events.pop())
        };
        while let Some(Reverse((at, cpu, is_tick))) = due() {
            self.now.set(at.max(self.now()));
            if is_tick {
                self.events.borrow_mut().push(Reverse((at + TICK, cpu, true)));
                if self.running(cpu).is_some_and(|task| self.threads[task].slice_ends.get() <= at) {
                    self.kick(cpu, true);
                }
            } else if self.cpu(cpu).alarm.get() == at {
                self.cpu(cpu).alarm.take();
                pick::alarm(self, cpu);
            }
            self.settle();
        }
        self.now.set(end);
        for (task, thread) in self.threads.iter().enumerate() {
            self.account(task, self.running(thread.cpu.get()) == Some(task));
        }
    }

    pub(super) fn running(&self, cpu: Cpu) -> Option<usize> {
        self.cpu(cpu).running.get()
    }

    pub(super) fn share(&self, task: usize) -> f64 {
        self.threads[task].ran.get().share_of(self.now() - self.start.get())
    }

    pub(super) fn longest_wait(&self, task: usize) -> Nanos {
        self.threads[task].longest_wait.get()
    }

    /// The queued threads that have work, but for guests that make room for a turn.
    fn eager(&self) -> Vec<usize> {
        let queues = self.cpus.iter().map(|it| it.queues[Queue::MAIN.0 as usize].borrow().clone());
        queues.flatten().map(|it| it.1).filter(|task| !self.is_polling(*task)).collect()
    }

    /// A CPU that idles or spins, with a thread that could use it.
    pub(super) fn waste(&self) -> Option<(Cpu, usize)> {
        let is_unused = |cpu: &Cpu| {
            self.running(*cpu).is_none_or(|task| self.is_polling(task))
                && self.cpu(*cpu).seat.role.get() != Role::POLLER
        };
        let eager = self.eager();
        (0..).map(Cpu).take(self.cpus.len()).filter(is_unused).find_map(|cpu| {
            Some((cpu, *eager.iter().find(|task| self.threads[**task].allowed.contains(&cpu.0))?))
        })
    }

    /// A CPU that runs a guest, with a thread of its owner's that has none.
    pub(super) fn usurper(&self) -> Option<(Cpu, usize)> {
        let process = |task: usize| self.threads[task].ticket.process.get();
        self.eager().into_iter().find_map(|task| {
            let home = crate::thread::cpus_in(self.party(process(task))?.home);
            let is_guest =
                |other| process(other) != process(task) && self.party(process(other)).is_some();
            Some((home.into_iter().find(|cpu| self.running(*cpu).is_some_and(is_guest))?, task))
        })
    }
}

impl Machine for Simulation {
    type Task = usize;

    fn now(&self) -> Nanos {
        self.now.get()
    }

    fn words(&self) -> u32 {
        self.signs.len().try_into().unwrap()
    }

    fn seat(&self, cpu: Cpu) -> Option<&Seat> {
        Some(&self.cpu(cpu).seat)
    }

    fn tally(&self, cpu: Cpu) -> Option<&Cell<Tally>> {
        Some(&self.cpu(cpu).tally)
    }

    fn lease(&self, cpu: Cpu) -> Lease {
        self.cpu(cpu).lease
    }

    fn ring(&self, cpu: Cpu, ring: u32) -> Option<&CpuBits> {
        self.cpu(cpu).rings.get(ring as usize)
    }

    fn showing(&self, word: u32, signs: Signs) -> u64 {
        let each = self.signs[word as usize].iter().enumerate();
        each.filter(|(bit, _)| signs.0 >> bit & 1 == 1).fold(0, |all, (_, cpus)| all | cpus.get())
    }

    fn show(&self, cpu: Cpu, sign: Signs, shown: bool) -> bool {
        let (cpus, bit) =
            (&self.signs[cpu.0 as usize / 64][sign.0.ilog2() as usize], 1 << (cpu.0 % 64));
        cpus.replace(if shown { cpus.get() | bit } else { cpus.get() & !bit }) & bit != 0
    }

    fn ticket(&self, task: usize) -> Option<&Ticket> {
        Some(&self.threads[task].ticket)
    }

    fn party(&self, process: Pid) -> Option<&Party> {
        self.parties.get(&process)
    }

    fn weight(&self, task: usize) -> u32 {
        self.threads[task].weight
    }

    fn affinity(&self, task: usize) -> u64 {
        task as u64 + 1
    }

    fn allowed(&self, affinity: u64, word: u32) -> u64 {
        let allowed = &self.threads[usize::try_from(affinity).unwrap() - 1].allowed;
        let below = |cpu: u32| 1_u64.unbounded_shl(cpu.saturating_sub(word * 64)).wrapping_sub(1);
        below(allowed.end) & !below(allowed.start)
    }

    fn look(&self, task: usize) -> Option<Sight> {
        Some(Sight { is_call: self.is_polling(task), polls: self.is_polling(task) })
    }

    fn length(&self, cpu: Cpu, queue: Queue) -> u32 {
        self.queue(cpu, queue).borrow().len().try_into().unwrap()
    }

    fn earliest(&self, cpu: Cpu) -> Option<u64> {
        self.queue(cpu, Queue::MAIN).borrow().first().map(|it| it.0)
    }

    fn take(&self, from: Cpu, queue: Queue) -> bool {
        let list = &mut *self.queue(from, queue).borrow_mut();
        let first =
            list.iter().position(|it| self.threads[it.1].allowed.contains(&self.here.get().0));
        assert_eq!(self.taken.replace(first.map(|at| list.remove(at).1)), None);
        first.is_some()
    }

    fn evict(&self, cpu: Cpu) {
        let (_, task) = self.queue(cpu, Queue::BENCH).borrow_mut().remove(0);
        self.insert(task, place::evicted(self, task, cpu));
    }

    fn extend(&self, task: usize) {
        self.threads[task].slice_ends.set(self.now() + SLICE);
    }

    fn kick(&self, cpu: Cpu, preempt: bool) {
        if !self.cpu(cpu).is_held.get() && (preempt || self.running(cpu).is_none()) {
            self.kicked.borrow_mut().insert(cpu);
        }
    }

    fn set_alarm(&self, cpu: Cpu, at: Nanos) {
        self.cpu(cpu).alarm.set(at);
        self.events.borrow_mut().push(Reverse((at, cpu, false)));
    }

    fn replace(&self, cpu: Cpu, incumbent: [u64; 2]) -> bool {
        pick::replace(self, cpu, incumbent)
    }

    fn search(&self, query: Query) -> Option<Cpu> {
        search::run(self, query)
    }

    fn step(&self, query: Query, step: u32) -> Option<Cpu> {
        assert!(
            self.steps.replace(self.steps.get() + 1) < MOST_SEARCHES * (1 + RINGS * self.words())
        );
        search::step(self, query, step)
    }

    fn attempt(&self, query: Query, cpu: Cpu) -> bool {
        search::attempt(self, query, cpu)
    }
}
