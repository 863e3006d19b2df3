//! One measured process, as of the last reading of the kernel's maps.

use super::{
    estimate::Counters,
    layers::{
        Watch,
        rows::{Moment, Rows},
    },
    ledger::Admission,
    sheets,
    team::Neighbourhood,
    timed::{self, Timed},
    timeline::Timeline,
};
use crate::{
    cpus::CpuSet,
    discover::{
        identity::Identity,
        names::{self, Functions},
    },
    kernel,
    record::{self, Edge, Probes, Role, summary::Times},
};
use anyhow::Result;
use ballast_common::{
    activity::Split,
    sheet,
    units::Nanos,
    window::{Evidence, Process},
};
use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

/// Ended threads beyond this many in one rank are added up, by role.
const MAX_ENDED_THREADS: usize = 256;
const MAX_PROBLEMS: usize = 8;

/// The machine that the engine runs on.
#[derive(Clone, Debug)]
pub struct Node {
    /// Its name.
    pub host: String,
    /// What to add to the kernel's clock to get Unix time.
    pub boot_unix: Nanos,
}

impl Node {
    /// This machine.
    pub fn here() -> Result<Self> {
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        Ok(Self { host, boot_unix: unix_now() - kernel::now() })
    }
}

/// The time since 1970.
pub fn unix_now() -> Nanos {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into()
}

/// A measured process. It holds an MPI, and is a rank if it uses it.
#[derive(Clone, Debug)]
pub struct Member {
    /// Who it is, and how it is measured.
    pub admission: Admission,
    /// The longest time between its samples so far.
    pub sampling_period: Nanos,
    /// What was done to it.
    pub steering: Option<record::Steering>,
    /// Where the DLB library keeps its times, if it has that.
    pub sheet: Option<Arc<File>>,
    /// What that held at the last reading.
    exact: Option<sheet::Copy>,
    /// Its modules, until their rows have been read for the last time.
    pub watch: Option<Arc<Watch>>,
    /// What those rows held, and what they lack.
    probed: (record::Modules, Vec<String>),
    live: Vec<Timed>,
    ended: Vec<Timed>,
    timeline: Timeline,
    /// The ranks that it shares CPUs with.
    pub(super) around: Neighbourhood,
    /// The cost of probes in the live threads, and in those that have ended.
    probe_time: [Nanos; 2],
    process: Process,
    read_at: Nanos,
    problems: BTreeSet<String>,
}

impl Member {
    pub(super) fn new(admission: Admission) -> Self {
        let (sampling_period, steering, live, ended, probe_time, process, read_at, problems) =
            Default::default();
        Self {
            admission,
            sampling_period,
            steering,
            sheet: None,
            exact: None,
            watch: None,
            probed: Default::default(),
            live,
            ended,
            timeline: Timeline::default(),
            around: Neighbourhood::default(),
            probe_time,
            process,
            read_at,
            problems,
        }
    }

    /// Who it is.
    pub fn identity(&self) -> &Identity {
        &self.admission.identity
    }

    /// Its live threads.
    pub fn live(&self) -> impl Iterator<Item = &record::Thread> + Clone {
        self.live.iter().map(|it| &it.thread)
    }

    /// The CPUs that its own threads have worked on.
    pub(super) fn cpus(&self) -> CpuSet {
        record::own_cpus(self.live.iter().chain(&self.ended).map(|it| &it.thread))
    }

    /// How soon its timeline wants another reading.
    pub fn timeline_step(&self) -> Option<Nanos> {
        self.is_open().then(|| Timeline::step(self.elapsed()))
    }

    /// Notes a reason why the figures are worse than they could be.
    pub fn note(&mut self, problem: String) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.insert(problem);
        }
    }

    /// Whether it was seen to use MPI, and does not merely link to it.
    pub fn uses_mpi(&self) -> bool {
        let window = self.process.window;
        let mut called = self.live.iter().chain(&self.ended).flat_map(|it| it.functions.keys());
        self.admission.unseen
            || window.init != Evidence::NONE
            || window.finalize != Evidence::NONE
            || called.any(|name| name != Functions::OTHER && !names::is_callable_before_init(name))
    }

    /// Whether its counters have been read yet.
    pub fn has_been_read(&self) -> bool {
        self.read_at != Nanos::ZERO
    }

    /// Whether `MPI_Init` is behind it.
    pub fn is_past_init(&self) -> bool {
        self.process.window.init == Evidence::PROBE
            || self.live.iter().any(|thread| {
                thread.functions.keys().any(|name| {
                    !name.starts_with("MPI_Init")
                        && name != Functions::OTHER
                        && !names::is_callable_before_init(name)
                })
            })
    }

    /// Whether its window is open.
    pub fn is_open(&self) -> bool {
        self.process.window.is_open()
    }

    /// The length of its window so far.
    pub fn elapsed(&self) -> Nanos {
        self.process.window.overlap(Nanos::ZERO, self.read_at)
    }

    pub(super) fn take_in(
        &mut self,
        process: Process,
        threads: Vec<Counters>,
        now: Nanos,
        names: &Functions,
    ) {
        if process.window.start != self.process.window.start {
            (self.ended, self.probe_time[1], self.timeline, self.around) = Default::default();
        }
        (self.process, self.read_at, self.probe_time[0]) = (process, now, Nanos::ZERO);
        self.live.clear();
        if let Some(file) = &self.sheet {
            // A process that was killed has left its meters running.
            let end = if process.ended == Nanos::ZERO { kernel::now() } else { process.ended };
            match sheet::Copy::read(file, end) {
                Ok(copy) => self.exact = Some(copy),
                Err(error) => self.note(format!("the library's own times were not used: {error}")),
            }
        }
        let cost = self.admission.probe_cost.unwrap_or_default();
        for mut counters in threads {
            let mut thread = counters.times(now, &process, cost, names);
            if self.admission.unseen {
                thread.thread.forget_split();
            }
            let ended = counters.thread.ended != Nanos::ZERO;
            self.probe_time[usize::from(ended)] += counters.probe_time(cost);
            if ended { self.keep_ended(thread) } else { self.live.push(thread) }
        }
        if self.is_open() && self.timeline.is_due(self.elapsed()) {
            self.timeline.push(self.elapsed(), self.counted());
        }
    }

    /// Takes its modules' rows from among `all`.
    pub(super) fn take_rows(&mut self, all: &mut HashMap<u32, Rows>, node: &Node) {
        let Some(watch) = &self.watch else { return };
        let window = self.process.window;
        let moment = Moment {
            start: window.start,
            end: window.start + self.elapsed(),
            boot_unix: node.boot_unix,
        };
        self.probed = watch.sections(&watch.take(all), moment);
        if !self.is_open() {
            if self.admission.is_starting && window.init != Evidence::PROBE {
                self.probed.1 =
                    vec!["modules counted nothing, since they wait for MPI_Init to return".into()];
            }
            self.watch = None;
        }
    }

    /// The time so far of the threads that count, by the kernel's counters alone.
    fn counted(&self) -> Split {
        let mut rank = record::Rank::default();
        rank.window.elapsed_ns = self.elapsed();
        timed::install(self.threads(), &self.around, &mut rank);
        Times::of_threads(&rank).split
    }

    fn keep_ended(&mut self, timed: Timed) {
        let main = Some(self.identity().pid);
        let kind = |it: &Timed| (it.thread.role, it.left_early, it.parallel.inside.is_zero());
        let is_like = |other: &&mut Timed| {
            kind(other) == kind(&timed) && ![other.thread.tid, timed.thread.tid].contains(&main)
        };
        match self.ended.iter_mut().skip(MAX_ENDED_THREADS).find(is_like) {
            Some(others) => others.absorb(timed),
            None => self.ended.push(timed),
        }
    }

    /// The threads that have had time in the window, the first one first.
    fn threads(&self) -> Vec<Timed> {
        let all = self.live.iter().chain(&self.ended);
        let mut threads: Vec<_> =
            all.filter(|it| !it.thread.total().total().is_zero()).cloned().collect();
        let main = Some(self.identity().pid);
        threads.sort_by_key(|Timed { thread, .. }| {
            (thread.tid != main, thread.tid.is_none(), thread.tid)
        });
        // Some thread called Init, even if none was seen to.
        if threads.iter().all(|it| it.thread.role != Role::Caller)
            && let Some(first) = threads.first_mut()
        {
            first.thread.role = Role::Caller;
        }
        threads
    }

    /// The process as a rank in a record.
    pub fn rank(&self, node: &Node) -> record::Rank {
        let (window, identity) = (self.process.window, self.identity());
        let edge = |evidence| match evidence {
            Evidence::PROBE => Edge::Exact,
            Evidence::STACK => Edge::Estimated,
            _ => Edge::Missed,
        };
        let (start, end) =
            (edge(window.init), if window.is_open() { Edge::Open } else { edge(window.finalize) });
        let estimated = [start, end].into_iter().filter(|edge| *edge == Edge::Estimated).count();
        let mut rank = record::Rank {
            rank: identity.seat.rank,
            host: node.host.clone(),
            pid: identity.pid,
            program: identity.program.clone(),
            window: record::Window {
                start_unix_ns: node.boot_unix + window.start,
                elapsed_ns: self.elapsed(),
                gap_ns: Nanos::ZERO,
                start,
                end,
                error_ns: self.sampling_period.scaled(estimated as f64),
            },
            probes: self
                .admission
                .probe_cost
                .map(|_| Probes { cost_ns: self.probe_time.into_iter().sum(), by_library: false }),
            open_mp: self.admission.open_mp,
            steering: self.steering.clone(),
            problems: self.problems.iter().chain(&self.probed.1).cloned().collect(),
            modules: self.probed.0.clone(),
            ..record::Rank::default()
        };
        let mut threads = self.threads();
        self.exact.iter().for_each(|sheet| sheets::apply(sheet, &mut rank, &mut threads));
        timed::install(threads, &self.around, &mut rank);
        // The earlier readings are the kernel's, so the last must be too.
        let times =
            if self.exact.is_some() { self.counted() } else { Times::of_threads(&rank).split };
        // They know nothing of parking.
        if rank.parked().is_zero() {
            rank.timeline = self.timeline.spells(self.elapsed(), times);
        }
        rank
    }
}
