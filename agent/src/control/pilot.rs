//! Steers the ranks that an engine finds, as their owners have asked: it places them as they start,
//! and on a thread of its own it lends and rebalances by their readings.

use super::{
    flight::{Crew, Flight},
    journal::{Journal, View},
    lending::{
        Consent, Means, Session,
        bridge::{self, Bridge, Bridges},
    },
    order::Rank,
    pulse::Pulse,
    reading::Reading,
    seating::Seating,
    steward::Steward,
    target::Target,
};
use crate::{
    discover::identity::{Identity, Wishes},
    kernel::{self, programs::Programs, sched},
    lock,
    record::Steering,
};
use anyhow::{Result, anyhow};
use ballast_common::{
    bulletin::Bulletin,
    units::{Nanos, Pid},
};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

/// The usual time between two steps.
const STEP: Nanos = Nanos::millis(100);
/// Steps take at most one part in so many of a CPU, once a job is under way.
const REST: f64 = 100.0;

/// User and world.
type Key = (u32, String);

fn key(Rank { identity, .. }: &Rank) -> Key {
    (identity.uid, identity.seat.world.clone())
}

struct Rider {
    rank: Rank,
    wishes: Wishes,
    reading: Arc<Reading>,
    steering: Option<Steering>,
}

/// An engine's pilot.
pub struct Pilot {
    means: Means,
    riders: Mutex<BTreeMap<Pid, Rider>>,
    /// Only the pilot's thread changes these. Others may look between its steps.
    flights: Mutex<HashMap<Key, Flight>>,
    seating: Seating,
    is_flying: AtomicBool,
    /// Whether a rank has left the place that it was given.
    has_strays: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Pilot {
    /// Starts its thread, which sleeps until there is something to steer.
    pub fn start(
        journal: Journal,
        programs: Option<&Programs>,
        bulletin: Option<&'static Bulletin>,
        consent: Consent,
    ) -> Result<Arc<Self>> {
        let ((alarm, stirs), (riders, flights, seating, is_flying, has_strays, thread)) =
            (mpsc::sync_channel(4), Default::default());
        let engine = Target::open(Pid(std::process::id()))?.id;
        let (desks, sched_ext) =
            programs.map(|it| (Arc::clone(&it.desks), Arc::clone(&it.sched_ext))).unzip();
        let means = Means { journal, engine, desks, alarm, sched_ext, bulletin, consent };
        let pilot =
            Arc::new(Self { means, riders, flights, seating, is_flying, has_strays, thread });
        let own = Arc::clone(&pilot);
        *lock(&pilot.thread) =
            Some(thread::Builder::new().name("pilot".into()).spawn(move || own.fly(&stirs))?);
        Ok(pilot)
    }

    /// The journal.
    pub fn journal(&self) -> &Journal {
        &self.means.journal
    }

    /// Tells the users of the DLB library that some mask has changed.
    pub fn announce_masks(&self) {
        self.means.bulletin.inspect(|it| _ = it.edition.fetch_add(1, Relaxed));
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
        rank.target.origin();
        let wishes = wishes.and_then(|wishes| {
            let is_own = !wishes.steer() || rank.target.user()? == identity.uid;
            if is_own { Ok(wishes) } else { Err(anyhow!("it runs as another user")) }
        });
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
            match self.seating.place(self.journal(), &rank, policy, || self.ranks()) {
                Ok(cpus) => steering.cpus = Some(cpus),
                Err(error) => steering.notes.push(format!("nothing was placed: {error}")),
            }
        }
        let flies = wishes.lend || wishes.rebalance || !is_starting;
        lock(&self.riders)
            .insert(identity.pid, Rider { rank, wishes, reading: Arc::default(), steering });
        if flies {
            self.stir();
        }
    }

    /// Puts a placed rank back if it has moved itself. As PSM's libraries load, they save the mask,
    /// sleep on CPU 0 and restore it, which undoes a placement that came in between.
    pub fn keep_placed(&self, pid: Pid) {
        let place = |it: &Rider| it.wishes.place.as_ref().and(it.steering.as_ref()?.cpus.clone());
        let Some(place) = lock(&self.riders).get(&pid).and_then(place) else { return };
        if sched::affinity(pid).is_ok_and(|now| !now.is_subset(&place)) {
            self.has_strays.store(true, Relaxed);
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

    /// Lets the ranks that have `ended` go, and gives what was done to each. Others that have died
    /// go too, unless they are `expected` to be named here later.
    pub fn land(
        &self,
        ended: &[Pid],
        expected: impl Fn(&Identity) -> bool,
    ) -> Vec<Option<Steering>> {
        // A step that is under way is waited for, unless it is caught on the journal.
        let attempt = |_| {
            self.flights.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok()
        };
        if let Some(flights) = (0..if ended.is_empty() { 0 } else { 200 }).find_map(attempt) {
            self.report(&flights);
        }
        let mut riders = lock(&self.riders);
        let landed = ended.iter().map(|pid| riders.remove(pid)?.steering).collect();
        riders.retain(|_, Rider { rank, .. }| expected(&rank.identity) || !rank.target.has_ended());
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
        let (mut view, mut pulse, mut pause) = (View::default(), None::<Pulse>, STEP);
        let mut bridges = Bridges::default();
        loop {
            let stirred = if self.is_flying() {
                stirs.recv_timeout(pause.into()).ok()
            } else {
                stirs.recv().ok()
            };
            let flights = &mut *lock(&self.flights);
            if stirred == Some(false) || pulse.as_ref().is_some_and(Pulse::has_lapsed) {
                for flight in flights.values_mut() {
                    flight.end_session(&self.means);
                }
                bridges.end(&self.means);
            }
            if stirred == Some(false) {
                return flights.clear();
            }
            let (is_busy, took) =
                kernel::cost_of(|| self.step(flights, &mut bridges, &mut view, &mut pulse));
            // Threads are born in bursts, of which only the first is announced.
            pause = match stirred {
                Some(_) => Nanos::millis(1) + took,
                None => pause.scaled(3.0).min(STEP.max(took.scaled(REST))),
            };
            pulse.take_if(|_| !is_busy);
            self.is_flying.store(is_busy, Relaxed);
        }
    }

    /// Says whether anything is left to do.
    fn step(
        &self,
        flights: &mut HashMap<Key, Flight>,
        bridges: &mut Bridges,
        view: &mut View,
        pulse: &mut Option<Pulse>,
    ) -> bool {
        if self.has_strays.swap(false, Relaxed)
            && let Err(error) = Steward::open(self.journal()).and_then(|mut it| it.tend(false))
        {
            tracing::warn!("{error:#}");
        }
        view.follow(self.journal());
        let riders = lock(&self.riders)
            .values()
            .map(|it| (it.rank.clone(), it.wishes.clone(), Arc::clone(&it.reading)))
            .collect_vec();
        let worlds = riders
            .iter()
            .sorted_by_key(|it| it.0.identity.seat.rank)
            .into_group_map_by(|it| key(&it.0));
        let dossier = |rank: &Rank| view.state.dossiers.get(&rank.identity.pid);
        let choice = |rank: &Rank| dossier(rank).and_then(|it| it.lends);
        let crews = worlds.into_iter().map(|(key, riders)| {
            // Of a rank and a script around it that holds an MPI too, the rank came later.
            let seats =
                riders.into_iter().rev().unique_by(|it| it.0.identity.seat.rank).collect_vec();
            let (ranks, readings) = seats.iter().rev().map(|it| (it.0.clone(), &*it.2)).unzip();
            let lends = seats.iter().any(|(rank, wishes, _)| choice(rank).unwrap_or(wishes.lend));
            let scheduler = seats
                .iter()
                .find_map(|it| dossier(&it.0)?.scheduler)
                .unwrap_or(seats[0].1.scheduler);
            let rebalances = seats.iter().any(|it| it.1.rebalance);
            (key, Crew { ranks, readings, lends, scheduler, rebalances })
        });
        // A world whose lending was turned off keeps its accounts.
        let crews: HashMap<_, _> = crews
            .filter(|(key, it)| it.lends || it.rebalances || flights.contains_key(key))
            .collect();
        for (_, mut flight) in flights.extract_if(|key, _| !crews.contains_key(key)) {
            flight.end_session(&self.means);
        }
        let has_bridges =
            self.means.bulletin.is_some() && bridge::candidates(&view.state).next().is_some();
        if pulse.is_none() && (has_bridges || crews.values().any(|crew| crew.lends)) {
            *pulse = Pulse::start(self.journal().clone(), self.means.engine)
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .ok();
        }
        let all = riders.iter().map(|it| it.0.clone()).collect_vec();
        for (key, crew) in &crews {
            flights.entry(key.clone()).or_default().step(&self.means, view, crew, &all);
        }
        if self.means.bulletin.is_some() {
            view.follow(self.journal());
            bridges.step(&self.means, &view.state);
        }
        self.report(flights);
        let has_debts = self
            .settle_debts(flights, bridges, view)
            .inspect_err(|error| tracing::warn!("{error:#}"))
            .is_err();
        has_debts || has_bridges || crews.values().any(|crew| crew.lends || crew.rebalances)
    }

    /// Undoes the loans that a session could not, since the journal was not to be had.
    fn settle_debts(
        &self,
        flights: &HashMap<Key, Flight>,
        bridges: &Bridges,
        view: &mut View,
    ) -> Result<()> {
        view.follow(self.journal());
        let in_use: HashSet<_> = flights
            .values()
            .flat_map(|it| &it.session)
            .flat_map(Session::pids)
            .chain(bridges.open.iter().flat_map(Bridge::pids))
            .collect();
        let loans = view
            .state
            .dossiers
            .values()
            .filter(|it| it.loan.as_ref().is_some_and(|loan| loan.engine == self.means.engine));
        let debts = loans.map(|it| it.id.pid).filter(|pid| !in_use.contains(pid)).collect_vec();
        if debts.is_empty() {
            Ok(())
        } else {
            Steward::open(self.journal())?.end_loans(debts, self.means.engine)
        }
    }

    fn report(&self, flights: &HashMap<Key, Flight>) {
        let reporters: HashMap<_, _> =
            flights.iter().map(|(key, it)| (key, it.reporter(&self.means))).collect();
        for (pid, rider) in lock(&self.riders).iter_mut() {
            if let Some(report) = reporters.get(&key(&rider.rank)) {
                report(*pid, rider.steering.get_or_insert_default());
            }
        }
    }
}
