//! One measured process, as of the last reading of the kernel's maps.

use super::{estimate::Counters, ledger::Admission, sheets};
use crate::{
    discover::{
        identity::Identity,
        names::{self, Functions},
    },
    kernel,
    record::{self, Edge, Probes, Role},
};
use anyhow::Result;
use ballast_common::{
    sheet,
    units::Nanos,
    window::{Evidence, Process},
};
use std::{
    collections::BTreeSet,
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
    /// Its live threads.
    pub live: Vec<record::Thread>,
    ended: Vec<record::Thread>,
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
            live,
            ended,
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
            (self.ended, self.probe_time[1]) = Default::default();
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
                thread.forget_split();
            }
            let ended = counters.thread.ended != Nanos::ZERO;
            self.probe_time[usize::from(ended)] += counters.probe_time(cost);
            if ended { self.keep_ended(thread) } else { self.live.push(thread) }
        }
    }

    fn keep_ended(&mut self, thread: record::Thread) {
        let main = Some(self.identity().pid);
        let is_like = |other: &&mut record::Thread| {
            other.role == thread.role && ![other.tid, thread.tid].contains(&main)
        };
        match self.ended.iter_mut().skip(MAX_ENDED_THREADS).find(is_like) {
            Some(others) => others.absorb(thread),
            None => self.ended.push(thread),
        }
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
        let threads =
            self.live.iter().chain(&self.ended).filter(|it| it.total().total() != Nanos::ZERO);
        let mut threads: Vec<_> = threads.cloned().collect();
        threads.sort_by_key(|it| (it.tid != Some(identity.pid), it.tid.is_none(), it.tid));
        // Some thread called Init, even if none was seen to.
        if threads.iter().all(|thread| thread.role != Role::Caller)
            && let Some(first) = threads.first_mut()
        {
            first.role = Role::Caller;
        }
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
            problems: self.problems.iter().cloned().collect(),
            threads,
            ..record::Rank::default()
        };
        self.exact.iter().for_each(|sheet| sheets::apply(sheet, &mut rank));
        rank
    }
}
