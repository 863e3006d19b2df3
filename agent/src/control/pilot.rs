//! Steers the ranks that an engine finds, as their owners have asked: it places them as they start,
//! and on a thread of its own it lends and rebalances by their readings.

use super::{
    guard,
    journal::{Journal, State},
    lending::{Means, Session, terms},
    order::{Rank, Setting},
    reading::Reading,
    rebalance::Rebalancing,
    target::{ProcessId, Target},
};
use crate::{
    cpus::CpuSet,
    discover::identity::{Identity, Wishes},
    kernel::{self, desks::Desks, sched},
    lock,
    record::{Lending, Steering},
};
use anyhow::Result;
use ballast_common::units::{Nanos, Pid};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
};

/// The longest time between two steps, and so between two pulses.
const STEP: Nanos = Nanos::millis(100);
/// Steps take at most one part in so many of a CPU, once a job is under way.
const REST: f64 = 100.0;
/// When one rank ends, the others are likely about to.
const AFTER_A_LOSS: Nanos = Nanos::millis(500);

/// User and world.
type Key = (u32, String);

struct Rider {
    rank: Rank,
    wishes: Wishes,
    reading: Arc<Reading>,
    steering: Option<Steering>,
}

/// What a session was begun for. When that changes, it is begun anew.
#[derive(PartialEq)]
struct Occasion {
    /// Each rank, with its mask and its job's CPUs once the journal has them.
    ranks: Vec<(ProcessId, Option<[CpuSet; 2]>)>,
    borrower: Option<ProcessId>,
}

/// One world that is steered.
#[derive(Default)]
struct Flight {
    occasion: Option<Occasion>,
    session: Option<Session>,
    /// What each rank lent in earlier sessions.
    earlier: HashMap<Pid, Lending>,
    rebalancing: Rebalancing,
    enrolled: HashSet<Pid>,
    has_begun: bool,
    /// No session begins before this.
    resumes: Nanos,
}

/// An engine's pilot.
pub struct Pilot {
    means: Means,
    riders: Mutex<BTreeMap<Pid, Rider>>,
    /// Only the pilot's thread changes these. Others may look between its steps.
    flights: Mutex<HashMap<Key, Flight>>,
    is_flying: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Pilot {
    /// Starts its thread, which sleeps until there is something to steer.
    pub fn start(
        journal: Journal,
        desks: Option<Arc<Desks>>,
        may_share: Box<dyn Fn(u32) -> bool + Send + Sync>,
    ) -> Result<Arc<Self>> {
        let ((alarm, stirs), (riders, flights, is_flying, thread)) =
            (mpsc::sync_channel(4), Default::default());
        let engine = Target::open(Pid(std::process::id()))?.id;
        let means = Means { journal, engine, desks, alarm, may_share };
        let pilot = Arc::new(Self { means, riders, flights, is_flying, thread });
        let own = Arc::clone(&pilot);
        *lock(&pilot.thread) =
            Some(thread::Builder::new().name("pilot".into()).spawn(move || own.fly(&stirs))?);
        Ok(pilot)
    }

    /// The journal.
    pub fn journal(&self) -> &Journal {
        &self.means.journal
    }

    /// The ranks that it knows.
    pub fn ranks(&self) -> Vec<Rank> {
        lock(&self.riders).values().map(|rider| rider.rank.clone()).collect()
    }

    /// Takes a rank on, and places it if it `is_starting`. An error says why it is not steered as it wishes.
    pub fn board(&self, identity: &Identity, wishes: Result<Wishes>, is_starting: bool) {
        let Ok(target) = Target::open(identity.pid) else { return };
        if lock(&self.riders).get(&identity.pid).is_some_and(|it| it.rank.target.id == target.id) {
            return;
        }
        let rank = Rank { identity: identity.clone().into(), target: target.into() };
        let notes = wishes
            .as_ref()
            .err()
            .map(|error| format!("nothing was steered: {error}"))
            .into_iter()
            .collect_vec();
        let wishes = wishes.unwrap_or_default();
        let mut steering = (wishes.steer() || !notes.is_empty())
            .then(|| Steering { notes, ..Steering::default() });
        if let Some((policy, steering)) =
            wishes.place.as_ref().filter(|_| is_starting).zip(steering.as_mut())
        {
            let setting =
                Setting { journal: self.journal(), uid: identity.uid, ranks: &self.ranks() };
            match policy
                .parse()
                .map_err(anyhow::Error::msg)
                .and_then(|it| setting.place_rank(&rank, &it))
            {
                Ok(cpus) => steering.cpus = Some(cpus),
                Err(error) => steering.notes.push(format!("nothing was placed: {error:#}")),
            }
        }
        let flies = wishes.lend || wishes.rebalance || !is_starting;
        lock(&self.riders)
            .insert(identity.pid, Rider { rank, wishes, reading: Arc::default(), steering });
        if flies {
            self.stir();
        }
    }

    /// Has it look at once, since something has happened.
    pub fn stir(&self) {
        self.is_flying.store(true, Relaxed);
        let _ = self.means.alarm.try_send(true);
    }

    /// Whether it needs frequent readings.
    pub fn is_flying(&self) -> bool {
        self.is_flying.load(Relaxed)
    }

    /// Takes in a rank's `reading`, if it needs one, and gives what has been done to the rank.
    pub fn exchange(&self, pid: Pid, reading: impl FnOnce() -> Reading) -> Option<Steering> {
        let mut riders = lock(&self.riders);
        let rider = riders.get_mut(&pid)?;
        if self.is_flying() {
            let was_ready = std::mem::replace(&mut rider.reading, reading().into()).is_ready;
            if rider.reading.is_ready && !was_ready {
                self.stir();
            }
        }
        rider.steering.clone()
    }

    /// Lets the ranks that have `ended` go, and gives what was done to each. Others that have died go too.
    pub fn land(&self, ended: &[Pid]) -> Vec<Option<Steering>> {
        if !ended.is_empty()
            && let Ok(flights) = self.flights.try_lock()
        {
            flights.values().for_each(|flight| self.account(flight));
        }
        let mut riders = lock(&self.riders);
        let landed = ended.iter().map(|pid| riders.remove(pid)?.steering).collect();
        riders.retain(|pid, rider| rider.steering.is_some() || sched::has_thread(*pid, *pid));
        if self.is_flying() && !ended.is_empty() {
            self.stir();
        }
        landed
    }

    /// Undoes every loan, and ends its thread.
    pub fn stop(&self) {
        let _ = self.means.alarm.send(false);
        drop(lock(&self.thread).take().map(JoinHandle::join));
    }

    fn fly(&self, stirs: &mpsc::Receiver<bool>) {
        kernel::hurry();
        let (mut known, mut pulsed, mut next) = (Known::default(), Nanos::ZERO, Nanos::ZERO);
        let (mut pause, pulse) = (STEP, self.journal().pulse(self.means.engine));
        loop {
            let wait = if self.is_flying() {
                (next - kernel::now()).min(STEP)
            } else {
                Nanos(u64::MAX >> 2)
            };
            let stirred = stirs.recv_timeout(wait.into()).ok();
            let (start, flights) = (kernel::now(), &mut *lock(&self.flights));
            // The guard may have undone the loans meanwhile.
            if stirred == Some(false) || start - pulsed > guard::SILENCE - STEP {
                for flight in flights.values_mut() {
                    self.end_session(flight);
                }
            }
            if stirred == Some(false) {
                return drop(fs::remove_file(pulse));
            }
            if start - pulsed >= STEP.scaled(0.5) {
                if flights.values().any(|flight| flight.session.is_some()) {
                    drop(fs::write(&pulse, start.to_string()));
                }
                pulsed = start;
            }
            if stirred.is_some() || start >= next {
                known.follow(self.journal());
                let ((), took) = kernel::cost_of(|| self.step(flights, &mut known));
                // Threads are born in bursts, of which only the first is announced.
                pause = if stirred.is_some() {
                    Nanos::millis(1) + took
                } else {
                    (pause + pause + pause).min(STEP.max(took.scaled(REST)))
                };
                next = kernel::now() + pause;
                self.is_flying.store(!flights.is_empty(), Relaxed);
            }
        }
    }

    fn step(&self, flights: &mut HashMap<Key, Flight>, known: &mut Known) {
        let riders = lock(&self.riders)
            .values()
            .map(|it| (it.rank.clone(), it.wishes.clone(), Arc::clone(&it.reading)))
            .collect_vec();
        let key = |rank: &Rank| (rank.identity.uid, rank.identity.seat.world.clone());
        let mut worlds = riders
            .iter()
            .sorted_by_key(|it| it.0.identity.seat.rank)
            .into_group_map_by(|it| key(&it.0));
        let lends = |(rank, wishes, _): &(Rank, Wishes, _), state: &State| {
            state.dossiers.get(&rank.identity.pid).and_then(|it| it.lends).unwrap_or(wishes.lend)
        };
        worlds
            .retain(|_, riders| riders.iter().any(|it| it.1.rebalance || lends(it, &known.state)));
        for (_, mut flight) in flights.extract_if(|key, _| !worlds.contains_key(key)) {
            self.end_session(&mut flight);
        }
        for (world, riders_of_world) in worlds {
            // A process that only holds an MPI is no rank.
            let is_ready = riders_of_world.iter().any(|it| it.2.is_ready);
            let seats =
                riders_of_world.iter().rev().unique_by(|it| it.0.identity.seat.rank).collect_vec();
            let (ranks, readings): (Vec<_>, Vec<_>) =
                seats.iter().rev().map(|it| (it.0.clone(), &*it.2)).unzip();
            let flight = flights.entry(world.clone()).or_default();
            for (rank, ..) in seats.iter().filter(|it| it.1.lend && !is_ready) {
                if flight.enrolled.insert(rank.identity.pid)
                    && let Err(error) = terms::enrol(&self.means, rank)
                {
                    tracing::debug!("{error:#}");
                }
            }
            let expected = ranks[0].identity.seat.local.map_or(0, |local| local.ranks as usize);
            if !is_ready || !flight.has_begun && ranks.len() < expected {
                continue;
            }
            flight.has_begun = true;
            if seats.iter().any(|it| it.1.rebalance) {
                match flight.rebalancing.step(self.journal(), &ranks, &readings) {
                    Ok(masks) => masks
                        .into_iter()
                        .for_each(|(pid, mask)| self.amend(pid, |it| it.cpus = Some(mask))),
                    Err(error) => self.note(&ranks, &format!("nothing was rebalanced: {error:#}")),
                }
            }
            if seats.iter().any(|it| lends(it, &known.state)) {
                let others = riders
                    .iter()
                    .map(|it| &it.0)
                    .filter(|it| key(it) != world)
                    .cloned()
                    .collect_vec();
                self.lend(flight, known, &ranks, &others, &readings);
            } else {
                self.end_session(flight);
            }
        }
    }

    fn lend(
        &self,
        flight: &mut Flight,
        known: &mut Known,
        ranks: &[Rank],
        others: &[Rank],
        readings: &[&Reading],
    ) {
        let own = flight.session.as_ref().and_then(Session::borrower);
        let occasion = known.occasion(ranks, own);
        if flight.occasion.as_ref() != Some(&occasion) {
            if flight.occasion.as_ref().is_some_and(|it| it.ranks.len() > ranks.len()) {
                flight.resumes = kernel::now() + AFTER_A_LOSS;
            }
            self.end_session(flight);
            if kernel::now() < flight.resumes || ranks.iter().any(|rank| rank.target.is_ending()) {
                return;
            }
            match Session::begin(&self.means, ranks, others, occasion.borrower) {
                Ok(session) => flight.session = Some(session),
                Err(error) => self.note(ranks, &format!("nothing was lent: {error:#}")),
            }
            known.follow(self.journal());
            flight.occasion =
                Some(Occasion { borrower: occasion.borrower, ..known.occasion(ranks, own) });
        }
        let Some(session) = &mut flight.session else { return };
        session.refusal.take().inspect(|refusal| self.note(ranks, refusal));
        if let Err(error) = session.step(&self.means, readings) {
            self.note(ranks, &format!("lending was given up: {error:#}"));
            self.end_session(flight);
            known.follow(self.journal());
            flight.occasion = Some(known.occasion(ranks, None));
        }
        self.account(flight);
    }

    fn end_session(&self, flight: &mut Flight) {
        if let Some(Err(error)) = flight.session.as_mut().map(|session| session.end(&self.means)) {
            tracing::warn!("{error:#}");
        }
        self.account(flight);
        flight.earlier.extend(flight.accounts(&self.means));
        (flight.session, flight.occasion) = (None, None);
    }

    fn account(&self, flight: &Flight) {
        for (pid, lending) in flight.accounts(&self.means) {
            self.amend(pid, |steering| steering.lending = Some(lending));
        }
    }

    fn amend(&self, pid: Pid, change: impl FnOnce(&mut Steering)) {
        if let Some(rider) = lock(&self.riders).get_mut(&pid) {
            change(rider.steering.get_or_insert_default());
        }
    }

    /// What goes wrong because the job is ending is not worth a note.
    fn note(&self, ranks: &[Rank], note: &str) {
        if ranks.iter().any(|rank| rank.target.is_ending()) {
            return;
        }
        tracing::debug!("job {}: {note}", ranks[0].identity.job());
        for rank in ranks {
            self.amend(rank.identity.pid, |steering| {
                if steering.notes.len() < 4 && !steering.notes.iter().any(|it| it == note) {
                    steering.notes.push(note.into());
                }
            });
        }
    }
}

impl Flight {
    fn accounts(&self, means: &Means) -> Vec<(Pid, Lending)> {
        let now = self.session.iter().flat_map(|session| session.accounts(means));
        now.map(|(pid, now)| {
            (pid, self.earlier.get(&pid).map_or(now, |earlier| now.after(earlier)))
        })
        .collect()
    }
}

/// The journal, as the pilot last read it.
#[derive(Default)]
struct Known {
    state: State,
    edition: Option<(u64, i64, i64)>,
}

impl Known {
    fn follow(&mut self, journal: &Journal) {
        let edition = journal.edition();
        if edition != self.edition
            && let Ok(state) = journal.read()
        {
            *self = Self { state, edition };
        }
    }

    /// A borrower stays with the lender that has it.
    fn occasion(&self, ranks: &[Rank], own: Option<ProcessId>) -> Occasion {
        let masks = |rank: &Rank| {
            self.state.table.tenants.get(&rank.identity.pid).map(|it| [it.mask(), it.bound.clone()])
        };
        let askers = self
            .state
            .dossiers
            .values()
            .filter(|it| it.borrows && (it.loan.is_none() || Some(it.id) == own));
        let borrower =
            askers.min_by_key(|it| (Some(it.id) != own, it.uid != ranks[0].identity.uid));
        Occasion {
            ranks: ranks.iter().map(|rank| (rank.target.id, masks(rank))).collect(),
            borrower: borrower.map(|it| it.id),
        }
    }
}
