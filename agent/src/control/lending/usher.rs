//! The thread on each lent CPU that makes a waiting owner give way, and gives it its turns to poll.
//!
//! It runs ahead of everything else there, so whenever it wakes the kernel notes on the CPU's desk
//! what it interrupted. A waiter that only spins is put in the idle class for as long as it waits.
//! A turn is a few microseconds in the urgent class. With no waiter about, the usher rests.

use super::{
    trial::Trial,
    visitors::{Visit, Visitors},
};
use crate::{
    control::target::Target,
    kernel::{
        self,
        desks::{Desks, OpenDesk},
        sched::{self, Class, SELF},
    },
};
use anyhow::{Context, Result};
use ballast_common::{
    desk::{Bell, Desk},
    units::{Cpu, KernelPid, Nanos, Pid},
};
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::EventFd,
};
use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

/// A waiter polls at least this often.
pub const INTERVAL: Nanos = Nanos(950_000);
/// With the interrupt that ends it, a turn is long enough to leave MPI.
const TURN: Nanos = Nanos(15_000);
/// After a waiter that yields has missed a turn, it is given its turns for this long.
const FORCED: Nanos = Nanos::millis(5);
/// On a machine where its own work is slow, an usher still takes only one part in so many of its CPU.
const REST: f64 = 10.0;
const LONGEST_PAUSE: Nanos = Nanos::millis(20);
const MAX_CUTS: u32 = 4;
/// A thread that lost the CPU to the usher less than this long ago has been passed over by nobody.
const MOMENT: Nanos = Nanos(100_000);
/// Nothing announces that a thread begins to spin. So where guests come, the usher keeps looking for
/// this long after one did. Elsewhere the samples are soon enough.
const WARM: Nanos = Nanos::millis(120);

/// The rank that lends a CPU.
pub struct Owner {
    /// The process.
    pub target: Arc<Target>,
    /// Its key in the kernel's maps.
    pub tgid: KernelPid,
    /// The threads whose class is their own affair.
    pub special: Vec<Pid>,
    /// Whether its waiting threads leave the CPU to guests unasked.
    pub yields: bool,
    /// The nanoseconds that other jobs have run on its CPUs.
    pub visited: AtomicU64,
}

impl Owner {
    fn give(&self, tid: Pid, class: Class) -> bool {
        self.target.touch(tid, || class.give(tid, 0)).is_ok()
    }
}

/// A world's ushers. When this is dropped they undo what they did, and end.
pub struct Ushers {
    stop: Arc<(AtomicBool, EventFd)>,
    threads: Vec<JoinHandle<()>>,
}

impl Ushers {
    /// Starts one on each of `posts`.
    pub fn start(
        desks: &Arc<Desks>,
        posts: impl Iterator<Item = (Cpu, Arc<Owner>)>,
        visitors: Option<&Arc<Visitors>>,
        trial: Option<&Arc<Trial>>,
    ) -> Result<Self> {
        let mut ushers =
            Self { stop: Arc::new((false.into(), crate::doorbell()?)), threads: Vec::new() };
        let (report, reports) = mpsc::channel();
        for (cpu, owner) in posts {
            let (desks, stop, report, visitors) =
                (Arc::clone(desks), Arc::clone(&ushers.stop), report.clone(), visitors.cloned());
            let trial = trial.cloned();
            let work = move || match take_post(&desks, cpu, &owner) {
                Ok(desk) => {
                    drop(report);
                    let (lease, visit, forced_until, slept) = Default::default();
                    Usher { cpu, desk, owner, visitors, lease, visit, trial, forced_until, slept }
                        .work(&stop);
                }
                Err(error) => drop(report.send(error)),
            };
            ushers.threads.push(
                thread::Builder::new().name("usher".into()).stack_size(128 << 10).spawn(work)?,
            );
        }
        drop(report);
        reports.recv().map_or(Ok(ushers), Err)
    }
}

impl Drop for Ushers {
    fn drop(&mut self) {
        self.stop.0.store(true, Relaxed);
        let _ = self.stop.1.write(1);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn take_post(desks: &Arc<Desks>, cpu: Cpu, owner: &Owner) -> Result<OpenDesk> {
    sched::set_affinity(SELF, &cpu.into())
        .with_context(|| format!("Ballast may not run on CPU {cpu}"))?;
    Class::URGENT.give(SELF, 1).context("Ballast may not use real-time priority")?;
    desks.open(cpu, owner.tgid, Pid(nix::unistd::gettid().as_raw().cast_unsigned()))
}

struct Usher {
    cpu: Cpu,
    desk: OpenDesk,
    owner: Arc<Owner>,
    visitors: Option<Arc<Visitors>>,
    /// The waiter that is lowered, and since when.
    lease: Option<(Pid, Nanos)>,
    /// Another job's thread that is here.
    visit: Option<Visit>,
    trial: Option<Arc<Trial>>,
    /// A waiter that yields gets its turns from the usher until then, since it has missed one.
    forced_until: Nanos,
    /// When it last went to sleep.
    slept: Nanos,
}

impl Usher {
    fn work(mut self, (stopping, stop): &(AtomicBool, EventFd)) {
        let (mut before, mut looked) = (self.desk.read(), kernel::now());
        let (mut last_wait, mut last_guest, mut waited) = (looked, looked, Nanos::ZERO);
        let needs_help = !self.owner.yields || self.visitors.is_some();
        while !stopping.load(Relaxed) {
            let (desk, now) = (self.desk.read(), kernel::now());
            if self.visit.is_some() {
                let away = (desk.displaced - before.displaced) - (desk.lent - before.lent);
                self.owner.visited.fetch_add(away.0, Relaxed);
            }
            if desk.waiter != Pid(0) {
                waited += (now - looked).min(LONGEST_PAUSE);
            }
            if desk.waiter != Pid(0) || desk.displaced != before.displaced {
                last_wait = now;
            }
            if desk.lent != before.lent {
                last_guest = now;
            }
            self.trial.take_if(|trial| !trial.hear(waited, now));
            let was_interrupted = desk.left == desk.interrupted
                && (desk.left > self.slept || now - desk.left < MOMENT);
            let is_out = desk.left != Nanos::ZERO && !was_interrupted;
            self.attend(&desk, &before, is_out, needs_help);
            (before, looked) = (desk, now);
            // A waiter that yields rings when it loses the CPU. One that has it needs nobody.
            let is_warm = !self.owner.yields && now - last_guest < WARM && now - last_wait < WARM;
            if self.trial.is_some() || is_out || self.lease.is_some() || is_warm {
                let rest = (kernel::now() - now).scaled(REST).min(LONGEST_PAUSE);
                self.pause_until(now + INTERVAL.max(rest), is_out, stop);
            } else {
                let bell = if needs_help { Bell::SEEN } else { Bell::DISPLACED };
                self.listen(if self.has_meek_visitors() { Bell::OUSTED } else { bell }, None, stop);
                last_wait = kernel::now();
            }
        }
        self.end_lease();
    }

    fn has_meek_visitors(&self) -> bool {
        self.visitors.as_ref().is_some_and(|it| it.is_meek)
    }

    /// How long it is to sleep.
    fn rest_until(&mut self, end: Nanos) -> Duration {
        let now = kernel::now();
        if end > now {
            self.slept = now;
        }
        (end - now).into()
    }

    /// Sleeps until `bell` rings, and says whether it did.
    fn listen(&mut self, bell: Bell, until: Option<Nanos>, stop: &EventFd) -> bool {
        self.desk.set_bell(bell);
        let rest = until.map(|it| self.rest_until(it).into());
        if until.is_none() {
            self.slept = kernel::now();
        }
        let mut fds = [self.desk.bell(), stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds, rest, None);
        let has_rung = fds[0].any() == Some(true);
        self.desk.set_bell(Bell::OFF);
        has_rung
    }

    /// Even the idle class is owed a few microseconds, and the scheduler would pay them with all
    /// the time up to the next interrupt. So if a lowered waiter gets the CPU ahead of a guest, or a
    /// meek visitor ahead of the owner, the bell cuts in.
    fn pause_until(&mut self, end: Nanos, has_guest: bool, stop: &EventFd) {
        for cut in 0..MAX_CUTS {
            let bell = match self.lease {
                Some(_) if has_guest || cut > 0 => Bell::SEATED,
                Some(_) => Bell::OVERTAKING,
                None if self.has_meek_visitors() => Bell::OUSTED,
                None => break,
            };
            if !self.listen(bell, Some(end), stop) {
                return;
            }
        }
        thread::sleep(self.rest_until(end));
    }

    /// Does what the waiter needs, which `is_out` if another thread has had its CPU.
    fn attend(&mut self, desk: &Desk, before: &Desk, is_out: bool, needs_help: bool) {
        let waiter = desk.waiter;
        if self.lease.is_some_and(|(tid, _)| tid != waiter) {
            self.end_lease();
        }
        if waiter == Pid(0) || self.owner.special.contains(&waiter) {
            return;
        }
        let now = kernel::now();
        if is_out && now - desk.left > INTERVAL.scaled(1.5) {
            self.forced_until = now + FORCED;
        }
        if is_out && (needs_help || now < self.forced_until) && !self.give_turn(waiter) {
            return self.end_lease();
        }
        if needs_help && self.lease.is_none() {
            self.owner.give(waiter, Class::IDLE);
            self.lease = Some((waiter, now));
        }
        if let (Some(visitors), Some((_, since))) = (&self.visitors, self.lease) {
            // The job's own guests come first, and a visitor that sleeps is of no use.
            let has_guests = desk.lent != before.lent && self.visit.is_none();
            let stands = self.visit.as_ref().is_some_and(Visit::is_offer);
            if !is_out && !has_guests && !stands && now - since >= INTERVAL {
                let is_first = self.visit.take().is_none();
                self.visit = visitors.invite(self.cpu, is_first);
            }
        }
    }

    /// Says whether the waiter still waits after it.
    fn give_turn(&mut self, waiter: Pid) -> bool {
        // Without a real-time budget, all that can be done is not to hold it back.
        if !self.owner.give(waiter, Class::URGENT) {
            return false;
        }
        thread::sleep(TURN.into());
        self.owner.give(waiter, if self.lease.is_some() { Class::IDLE } else { Class::NORMAL });
        self.desk.read().waiter == waiter
    }

    fn end_lease(&mut self) {
        self.visit = None;
        if let Some((tid, _)) = self.lease.take() {
            self.owner.give(tid, Class::NORMAL);
        }
    }
}
