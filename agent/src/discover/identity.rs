//! Who a process is: its user, its place in a world and a job, and the `ballast run` that it is under.
//!
//! Only the user id carries authority. It comes from the kernel; the rest are labels.

use super::{
    launcher::{Environment, Seat, ancestors, digest},
    proc,
    selection::Selection,
    slurm::Allocation,
};
use crate::cpus::CpuSet;
use anyhow::Result;
use ballast_common::{
    order::Scheduler,
    units::{Cpu, KernelPid, Pid},
};
use nix::unistd::User;
use procfs::process::Process;

const MAX_COMMAND_BYTES: u64 = 1024;

/// What a `ballast run` asks to be done with its ranks, beyond sampling them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    /// Probe every call.
    pub exact: bool,
    /// Time the calls of these modules.
    pub modules: Selection,
    /// Lend their waiting time.
    pub lend: bool,
    /// The scheduler for that.
    pub scheduler: Scheduler,
    /// Move CPUs to the busier ones.
    pub rebalance: bool,
    /// Place them by this policy.
    pub place: Option<String>,
}

impl Wishes {
    /// Whether they are to have probes on calls.
    pub fn probe(&self) -> bool {
        self.exact || !self.modules.is_empty()
    }

    /// Whether they are to be steered.
    pub fn steer(&self) -> bool {
        self.lend || self.rebalance || self.place.is_some()
    }
}

/// Marks the processes of one `ballast run`, on whichever node they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunTag {
    /// Names the run.
    pub id: String,
    /// What it asks for.
    pub wishes: Wishes,
}

impl RunTag {
    /// The variable that carries the tag to the ranks.
    pub const VARIABLE: &str = "BALLAST_RUN";

    /// A new tag.
    pub fn new(wishes: Wishes) -> Self {
        Self { id: digest(fastrand::u64(..)), wishes }
    }

    /// The value of the variable. The policy comes last, since it may hold commas.
    pub fn value(&self) -> String {
        let Wishes { exact, modules, lend, scheduler, rebalance, place } = &self.wishes;
        let flags = [
            (exact, ",exact"),
            (&!modules.is_empty(), ",modules"),
            (lend, ",lend"),
            (rebalance, ",rebalance"),
            (&(*scheduler == Scheduler::Stock), ",stock"),
            (&(*scheduler == Scheduler::SchedExt), ",sched_ext"),
        ];
        let flags = flags.into_iter().filter(|(on, _)| **on).map(|(_, word)| word);
        let place = place.iter().flat_map(|policy| [",place=", policy]);
        [self.id.as_str()].into_iter().chain(flags).chain(place).collect()
    }

    fn from_environment(environment: &Environment) -> Option<Self> {
        let value = environment.get(Self::VARIABLE)?;
        let (words, place) =
            value.split_once(",place=").map_or((value, None), |(a, b)| (a, Some(b.into())));
        let (id, has) = (words.split(',').next()?, |flag| words.split(',').any(|it| it == flag));
        let named = [("stock", Scheduler::Stock), ("sched_ext", Scheduler::SchedExt)];
        let scheduler = named.into_iter().find(|it| has(it.0)).unwrap_or_default().1;
        let modules = environment.get(Selection::VARIABLE).filter(|_| has("modules"));
        let wishes = Wishes {
            exact: has("exact"),
            modules: modules.and_then(Selection::from_value).unwrap_or_default(),
            lend: has("lend"),
            scheduler,
            rebalance: has("rebalance"),
            place,
        };
        let plain = (1..=32).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        plain.then(|| Self { id: id.to_owned(), wishes })
    }
}

/// Who a measured process is.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its key in the kernel's maps.
    pub tgid: KernelPid,
    /// Its id.
    pub pid: Pid,
    /// Its real user.
    pub uid: u32,
    /// That user's name, or else the number.
    pub user: String,
    /// The file name of its program.
    pub program: String,
    /// The start of its command line.
    pub command: Vec<String>,
    /// Its place among its peers.
    pub seat: Seat,
    /// Its Slurm job.
    pub allocation: Option<Allocation>,
    /// The run that it belongs to.
    pub run: Option<RunTag>,
    /// The CPUs that its threads were on when it was found.
    pub first_cpus: CpuSet,
}

impl Identity {
    /// Reads it from /proc.
    pub fn read(process: &Process, tgid: KernelPid) -> Result<Self> {
        let environment = Environment::of(process);
        let uid = proc::status(process)?.ruid;
        let program = process.exe()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let cpus = process.tasks()?.filter_map(|task| task.ok()?.stat().ok()?.processor);
        // A launcher may give its ranks a clean environment.
        let inherited = || {
            let own =
                ancestors(process).take_while(|it| proc::status(it).is_ok_and(|it| it.ruid == uid));
            own.map(|it| Environment::of(&it)).find_map(|it| RunTag::from_environment(&it))
        };
        Ok(Self {
            tgid,
            pid: Pid(process.pid.cast_unsigned()),
            uid,
            user: User::from_uid(uid.into())
                .ok()
                .flatten()
                .map_or(uid.to_string(), |user| user.name),
            program: program.trim_end_matches(" (deleted)").to_owned(),
            command: proc::command(process, MAX_COMMAND_BYTES)?,
            seat: Seat::of(process, &environment),
            allocation: Allocation::of(process, &environment),
            run: RunTag::from_environment(&environment).or_else(inherited),
            first_cpus: cpus.map(|cpu| Cpu(cpu.cast_unsigned())).collect(),
        })
    }

    /// The id of its job: Slurm's, or else one made from its world, the same on every node.
    pub fn job(&self) -> String {
        self.allocation
            .as_ref()
            .map_or_else(|| format!("mpi-{}", self.seat.world), |it| it.job.clone())
    }
}
