//! Lending, one ownership word at a time.
//!
//! [`steps`] are what a process does to one CPU. [`masks`] makes DLB's calls of them, and [`counts`]
//! the calls of programs that know only how many threads they have: their words are tokens. In the
//! asynchronous mode, [`requests`] are met as CPUs come free.

mod counts;
mod masks;
mod requests;
mod steps;

pub(crate) use masks::{Action, Which};

use crate::{
    code::Code,
    instance::{Instance, Policy},
    lock,
    options::Options,
    system::{self, MASK_CPUS},
    team,
};
use ballast_common::{
    cpus::CpuSet,
    segment::SharedSet,
    thread::MAX_CPUS,
    units::{Cpu, Nanos},
};
use itertools::Itertools;
use std::{
    cell::RefCell,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{AcqRel, Relaxed},
        },
    },
    thread::JoinHandle,
};

/// A thread's affinity is read again after this long.
const FRESH: Nanos = Nanos::millis(20);

/// One instance's lending.
#[derive(Default)]
pub(crate) struct State {
    is_disabled: AtomicBool,
    /// The most CPUs that it wants, or zero.
    most: AtomicU32,
    /// The CPUs or tokens that there are.
    all: CpuSet,
    /// Those that it may use.
    reach: CpuSet,
    /// Those that it would borrow, its own first and then the nearest.
    order: Mutex<Arc<[Cpu]>>,
    /// In the asynchronous mode, the CPUs that the program knows it has.
    told: SharedSet,
    /// The number of threads that the program was last told.
    threads: AtomicU32,
    /// The requests that were put aside when it lent or was disabled.
    shelved: AtomicU32,
    /// When it may next look whether somebody who is in its way has died.
    next_suspicion: AtomicU64,
    helper: Mutex<Option<JoinHandle<()>>>,
    telling: Mutex<()>,
}

impl State {
    pub(crate) fn new(policy: Policy, options: &Options) -> Self {
        let mut all = system::cpus();
        if policy == Policy::Counts {
            all.extend((MASK_CPUS..MAX_CPUS).map(Cpu));
        }
        let reach =
            if policy == Policy::Masks { &all - &system::out_of_reach() } else { all.clone() };
        Self { most: options.number("lewi-max-parallelism").into(), all, reach, ..Self::default() }
    }
}

impl Instance {
    /// Itself, if it may lend and borrow now.
    #[inline]
    pub(crate) fn lender(&'static self) -> Result<&'static Self, Code> {
        match self.policy {
            Policy::None => Err(Code::NO_LEWI),
            _ if self.lending.is_disabled.load(Relaxed) => Err(Code::DISABLED),
            _ => Ok(self),
        }
    }

    pub(crate) fn start_lending(&'static self) -> Result<(), Code> {
        self.lending.told.set(&self.held());
        if self.policy == Policy::Counts {
            self.tell_count();
        }
        if self.is_async && self.policy != Policy::None {
            *lock(&self.lending.helper) = Some(self.start_helper()?);
        }
        Ok(())
    }

    /// Leaves its CPUs to their guests only if they are to stay public.
    pub(crate) fn end_lending(&'static self) {
        self.stop_helper();
        self.withdraw_requests();
        let is_public = self.tuning.takes_any.load(Relaxed)
            || lock(&self.options).lists("debug-opts", "lend-post-mortem");
        for cpu in self.known() {
            if self.owns(cpu) && !is_public {
                self.reclaim(cpu);
            } else {
                self.pool.public.put(cpu, self.pool.public.contains(cpu) || self.owns(cpu));
                self.lend(cpu);
            }
        }
    }

    /// The CPUs or tokens that anybody may have.
    fn known(&self) -> impl Iterator<Item = Cpu> + Clone + use<'_> {
        // Tokens are handed out from the first on.
        let tokens = self.pool.tokens.load(Relaxed);
        self.lending.all.iter().take_while(move |cpu| cpu.0 < MASK_CPUS + tokens)
    }

    /// Those that it runs on, or is about to.
    pub(crate) fn held(&self) -> CpuSet {
        self.known().filter(|cpu| self.uses(*cpu)).collect()
    }

    pub(crate) fn owned(&self) -> CpuSet {
        self.known().filter(|cpu| self.owns(*cpu)).collect()
    }

    /// Those that it would borrow, best first.
    fn order(&self) -> Arc<[Cpu]> {
        Arc::clone(&lock(&self.lending.order))
    }

    pub(crate) fn sort_cpus(&self, options: &Options) {
        let (own, affinity) = (self.slot.mask.get(), options.text("lewi-affinity"));
        let nodes = if self.policy == Policy::None || affinity == "mask" {
            Vec::new()
        } else {
            system::nodes()
        };
        let near: CpuSet = nodes.iter().filter(|node| !(*node & &own).is_empty()).collect();
        let is_wanted =
            |cpu: &Cpu| near.contains(*cpu) || near.is_empty() || affinity != "nearby-only";
        let cpus =
            (&self.lending.reach | &own).iter().filter(|cpu| cpu.0 < MASK_CPUS).filter(is_wanted);
        *lock(&self.lending.order) =
            cpus.sorted_by_key(|cpu| (!own.contains(*cpu), !near.contains(*cpu))).collect();
    }

    /// Tells the program what a new mask has changed of the CPUs that it held `before`.
    pub(crate) fn follow_ownership(&'static self, before: &CpuSet) {
        let options = lock(&self.options).clone();
        self.sort_cpus(&options);
        if self.policy == Policy::Masks {
            self.known().for_each(|cpu| _ = self.give_back(cpu));
            let now = self.held();
            self.tell(&(&now - before), &(before - &now));
        } else {
            team::follow(self);
        }
    }

    pub(crate) fn set_enabled(&'static self, is_enabled: bool) -> Code {
        if self.lending.is_disabled.swap(!is_enabled, AcqRel) != is_enabled {
            return Code::NO_UPDATE;
        }
        match (self.policy, is_enabled) {
            (Policy::Counts, true) => self.resume_requests(),
            (Policy::Counts, false) => self.go_home(),
            (Policy::Masks, false) => {
                self.withdraw_requests();
                self.change(self.known(), |cpu| {
                    if self.owns(cpu) { self.reclaim(cpu) } else { self.shed(cpu) }
                });
            }
            _ => {}
        }
        Code::SUCCESS
    }

    /// Gives up what it holds beyond `most`, borrowed CPUs first. Zero lifts the limit.
    pub(crate) fn limit(&'static self, most: u32) -> Code {
        self.lending.most.store(most, Relaxed);
        if most > 0 {
            self.change(self.own_first().skip(most as usize), |cpu| self.shed(cpu));
        }
        Code::SUCCESS
    }

    /// Lends all but one CPU.
    pub(crate) fn lend_spares(&'static self) {
        self.change(self.own_first().skip(1), |cpu| self.shed(cpu));
    }

    /// What it holds, its own CPUs first.
    pub(crate) fn own_first(&self) -> impl Iterator<Item = Cpu> + use<> {
        let (held, owned) = (self.held(), self.owned());
        (&held & &owned).iter().chain((&held - &owned).iter())
    }

    /// How many more it may take.
    fn room(&self) -> usize {
        match self.lending.most.load(Relaxed) {
            0 => usize::MAX,
            most => (most as usize).saturating_sub(self.held().len()),
        }
    }

    /// Lends what the calling thread runs on, since that is about to block, and gives those CPUs.
    pub(crate) fn block(&'static self) -> CpuSet {
        thread_local! {
            static AFFINITY: RefCell<(Nanos, CpuSet)> = RefCell::default();
        }
        let keep = usize::from(self.tuning.keeps_one.load(Relaxed));
        if self.policy == Policy::Counts {
            self.lend_all_but(keep);
            return CpuSet::default();
        }
        let cpus: CpuSet = if team::is_led(self) {
            self.own_first().skip(keep).collect()
        } else {
            AFFINITY.with_borrow_mut(|(read, cpus)| {
                let now = system::roughly_now();
                if now - *read > FRESH
                    || !nix::sched::sched_getcpu()
                        .is_ok_and(|cpu| cpus.contains(Cpu(cpu.try_into().unwrap_or(0))))
                {
                    (*read, *cpus) = (now, system::affinity());
                }
                cpus.iter().skip(keep).collect()
            })
        };
        cpus.iter().for_each(|cpu| _ = self.lend(cpu));
        cpus
    }

    /// Takes back what [`Self::block`] has lent. A thread that was only a guest needs a CPU too.
    pub(crate) fn unblock(&'static self, lent: &CpuSet) {
        if self.policy == Policy::Counts {
            return self.return_from_call();
        }
        let own: CpuSet = lent.iter().filter(|cpu| self.owns(*cpu)).collect();
        if own.is_empty() {
            let lost: CpuSet =
                lent.iter().filter(|cpu| self.borrow(*cpu).0 != Code::SUCCESS).collect();
            self.tell(&CpuSet::default(), &lost);
        } else {
            self.change(own.iter(), |cpu| self.reclaim(cpu));
        }
    }
}
