//! What users ask of the ownership table, and what they are told.

use crate::{
    cpus::CpuSet,
    units::{Pid, RankId},
};
use serde::{Deserialize, Serialize};

/// How a mask is enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum Enforcer {
    /// A cpuset where the process can safely have one, and else affinity
    #[default]
    Auto,
    /// A cpuset below the process's own cgroup, which it cannot escape
    Cpuset,
    /// Each thread's affinity; a thread that strays is brought back
    Affinity,
}

/// The scheduler that a job is to lend with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum Scheduler {
    /// The second of these where it is available and allowed, and else the first
    #[default]
    Auto,
    /// The kernel's own, steered through affinity and priorities
    Stock,
    /// Ballast's, which schedules the whole node meanwhile
    #[cfg_attr(feature = "clap", value(name = "sched_ext", alias = "sched-ext"))]
    SchedExt,
}

/// One order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// A line for each rank, and for each process that is steered.
    List,
    /// A line for this process.
    Get(Pid),
    /// Gives a process a mask.
    Set {
        /// The process.
        pid: Pid,
        /// The mask.
        cpus: Box<CpuSet>,
        /// Whether CPUs are taken from their owners.
        steal: bool,
        /// How the mask is enforced.
        enforcer: Enforcer,
    },
    /// Gives a process the masks that it started with.
    Reset(Pid),
    /// Places a job's ranks by a policy.
    Place {
        /// The job's id.
        job: String,
        /// The policy's text.
        policy: String,
    },
    /// Turns a job's lending on or off.
    Lend {
        /// The job's id.
        job: String,
        /// Which.
        on: bool,
        /// The scheduler to lend with.
        scheduler: Scheduler,
    },
    /// A process and its descendants ask for other jobs' waiting time.
    Borrow(Pid),
    /// A process lends and borrows through the DLB library, and is to do so with other jobs too.
    Cooperate(Pid),
}

/// One process, as the table has it.
#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Line {
    /// Its id.
    pub pid: Pid,
    /// Its user.
    pub uid: u32,
    /// Its name.
    pub program: String,
    /// Its job, if it is a rank.
    pub job: Option<String>,
    /// Its rank.
    pub rank: Option<RankId>,
    /// Where its threads may run, by the kernel's word. Guests on others' CPUs are left out.
    pub mask: CpuSet,
    /// The part of that which it owns.
    pub owns: CpuSet,
    /// Its mask before anything was done.
    pub start: CpuSet,
    /// What has been stolen from it.
    pub lost: CpuSet,
    /// What holds it to its mask, if it is steered.
    pub enforcer: Option<Enforcer>,
    /// Whether it lends its waiting time.
    pub lends: bool,
    /// Whether `sched_ext` does that.
    pub in_kernel: bool,
    /// Whether it asks for other jobs'.
    pub borrows: bool,
    /// Whether it lends and borrows through the DLB library.
    pub cooperates: bool,
}

/// What came of an order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The processes that it was about, as they are now.
    pub lines: Vec<Line>,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl Order {
    /// The process that it names.
    pub fn pid(&mut self) -> Option<&mut Pid> {
        match self {
            Self::Get(pid)
            | Self::Reset(pid)
            | Self::Borrow(pid)
            | Self::Cooperate(pid)
            | Self::Set { pid, .. } => Some(pid),
            Self::List | Self::Place { .. } | Self::Lend { .. } => None,
        }
    }

    /// Whether it changes anything.
    pub fn steers(&self) -> bool {
        !matches!(self, Self::List | Self::Get(_))
    }
}
