//! The measured processes, and their times as of the last reading of the kernel's maps.
//!
//! The kernel only marks what has ended. Deleting it, once it has been read, is done here.

use super::estimate::Counters;
use crate::{
    discover::{
        launcher::Seat,
        names::{self, Functions},
    },
    kernel::{self, maps::Maps, probe_cost::ProbeCost},
    record::{self, CpuSet, Edge, Probes, Role},
};
use anyhow::Result;
use ballast_common::{
    units::{Cpu, KernelPid, Nanos, Pid},
    window::{Evidence, Process},
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{SystemTime, UNIX_EPOCH},
};

/// Ended threads beyond this many in one rank are added up, by role.
const MAX_ENDED_THREADS: usize = 256;
const MAX_PROBLEMS: usize = 8;

/// Who a measured process is.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its key in the kernel's maps.
    pub tgid: KernelPid,
    /// Its id.
    pub pid: Pid,
    /// When measuring began.
    pub adopted: Nanos,
    /// The file name of its program.
    pub program: String,
    /// Its place among its peers.
    pub seat: Seat,
    /// The CPUs that its threads were on when it was found.
    pub first_cpus: CpuSet,
}

impl Identity {
    pub(super) fn read(
        process: &procfs::process::Process,
        tgid: KernelPid,
        seat: Seat,
    ) -> Result<Self> {
        let program = process.exe()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let cpus = process.tasks()?.filter_map(|task| task.ok()?.stat().ok()?.processor);
        Ok(Self {
            tgid,
            pid: Pid(process.pid.cast_unsigned()),
            adopted: Nanos::ZERO,
            program: program.trim_end_matches(" (deleted)").to_owned(),
            seat,
            first_cpus: cpus.map(|cpu| Cpu(cpu.cast_unsigned())).collect(),
        })
    }
}

/// A measured process. It holds an MPI, and is a rank if it uses it.
#[derive(Clone, Debug)]
pub struct Member {
    /// Who it is.
    pub identity: Identity,
    /// The longest time between its samples so far.
    pub sampling_period: Nanos,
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
        window.init != Evidence::NONE
            || window.finalize != Evidence::NONE
            || called.any(|name| name != Functions::OTHER && !names::is_callable_before_init(name))
    }

    /// Whether its window is open.
    pub fn is_open(&self) -> bool {
        self.process.window.is_open()
    }

    /// The length of its window so far.
    pub fn elapsed(&self) -> Nanos {
        self.process.window.overlap(Nanos::ZERO, self.read_at)
    }

    fn take_in(&mut self, process: Process, threads: Vec<Counters>, now: Nanos, ledger: &Context) {
        if process.window.start != self.process.window.start {
            (self.ended, self.probe_time[1]) = Default::default();
        }
        (self.process, self.read_at, self.probe_time[0]) = (process, now, Nanos::ZERO);
        self.live.clear();
        for mut counters in threads {
            let thread = counters.times(now, &process, ledger.probe_cost, ledger.names);
            let ended = counters.thread.ended != Nanos::ZERO;
            self.probe_time[usize::from(ended)] += counters.probe_time(ledger.probe_cost);
            if !ended {
                self.live.push(thread);
            } else if self.ended.len() < MAX_ENDED_THREADS || thread.tid == Some(self.identity.pid)
            {
                self.ended.push(thread);
            } else {
                match self.ended[MAX_ENDED_THREADS..]
                    .iter_mut()
                    .find(|it| it.role == thread.role && it.tid != Some(self.identity.pid))
                {
                    Some(others) => others.absorb(thread),
                    None => self.ended.push(thread),
                }
            }
        }
    }

    /// The process as a rank in a record.
    pub fn rank(&self, node: &Node) -> record::Rank {
        let Process { window, exact, .. } = self.process;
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
        threads.sort_by_key(|thread| {
            (thread.tid != Some(self.identity.pid), thread.tid.is_none(), thread.tid)
        });
        // Some thread called Init, even if none was seen to.
        if threads.iter().all(|thread| thread.role != Role::Caller)
            && let Some(first) = threads.first_mut()
        {
            first.role = Role::Caller;
        }
        record::Rank {
            rank: self.identity.seat.rank,
            host: node.host.clone(),
            pid: self.identity.pid,
            program: self.identity.program.clone(),
            window: record::Window {
                start_unix_ns: node.boot_unix + window.start,
                elapsed_ns: self.elapsed(),
                start,
                end,
                error_ns: self.sampling_period.scaled(estimated as f64),
            },
            probes: (exact != 0).then(|| Probes { cost_ns: self.probe_time.into_iter().sum() }),
            problems: self.problems.iter().cloned().collect(),
            threads,
        }
    }
}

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
        Ok(Self {
            host,
            boot_unix: Nanos::from(SystemTime::now().duration_since(UNIX_EPOCH)?) - kernel::now(),
        })
    }
}

/// What a reading needs.
pub struct Context<'a> {
    /// The kernel's maps.
    pub maps: &'a Maps,
    /// The names of MPI's functions.
    pub names: &'a Functions,
    /// What call probes cost.
    pub probe_cost: ProbeCost,
}

/// The processes that are being measured.
#[derive(Default)]
pub struct Ledger {
    /// By their keys in the kernel's maps.
    pub members: HashMap<KernelPid, Member>,
}

impl Ledger {
    /// Opens an account.
    pub fn admit(&mut self, identity: Identity) {
        let member = Member {
            sampling_period: Nanos::ZERO,
            live: Vec::new(),
            ended: Vec::new(),
            probe_time: Default::default(),
            process: Process::default(),
            read_at: Nanos::ZERO,
            problems: BTreeSet::new(),
            identity,
        };
        self.members.insert(member.identity.tgid, member);
    }

    /// Reads the kernel's maps, and hands over the members that have ended. Those in `lost` end
    /// now, whatever the kernel thinks.
    pub fn read(&mut self, context: &Context, lost: &[KernelPid]) -> Result<Vec<Member>> {
        let maps = context.maps;
        // Processes first: if one has ended by now, the threads that are read next are final.
        let mut processes = HashMap::new();
        maps.processes.visit(|tgid, process| processes.extend([(*tgid, *process)]))?;
        let now = kernel::now();
        let mut threads = HashMap::new();
        maps.threads.visit(|key, thread| {
            threads.insert(*key, Counters { thread: *thread, functions: BTreeMap::new() });
        })?;
        for tgid in lost {
            let process = processes.entry(*tgid).or_default();
            process.window.close(now, Evidence::NONE);
            process.ended = now;
        }

        let has_ended =
            |tgid| processes.get(&tgid).is_some_and(|process| process.ended != Nanos::ZERO);
        let mut dead_functions = Vec::new();
        maps.functions.visit(|key, function| match threads.get_mut(&key.thread) {
            Some(counters) => {
                counters.functions.insert(key.activity, *function);
                if counters.thread.ended != Nanos::ZERO || has_ended(key.thread.tgid) {
                    dead_functions.push(*key);
                }
            }
            None if !self.members.contains_key(&key.thread.tgid) => dead_functions.push(*key),
            None => {}
        })?;
        for key in &dead_functions {
            maps.functions.remove(key);
        }

        let mut by_process = HashMap::<_, Vec<_>>::new();
        for (key, counters) in threads {
            let known = self
                .members
                .get(&key.tgid)
                .is_some_and(|it| it.identity.adopted == counters.thread.adopted);
            // A newer thread belongs to a process whose news is still on its way.
            let orphan =
                !known && counters.thread.adopted < now && !processes.contains_key(&key.tgid);
            if orphan || known && (counters.thread.ended != Nanos::ZERO || has_ended(key.tgid)) {
                maps.threads.remove(&key);
            }
            if known {
                by_process.entry(key.tgid).or_default().push(counters);
            }
        }
        for (tgid, member) in &mut self.members {
            if let Some(process) = processes.get(tgid) {
                member.take_in(*process, by_process.remove(tgid).unwrap_or_default(), now, context);
            }
        }
        let ended = self.members.extract_if(|tgid, _| has_ended(*tgid));
        Ok(ended
            .map(|(tgid, member)| {
                maps.processes.remove(&tgid);
                member
            })
            .collect())
    }
}
