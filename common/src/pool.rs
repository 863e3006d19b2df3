//! What `ballast tasks run` and the ranks of its pool say to each other: JSON, each message ended by
//! a NUL, on one TCP connection from each rank.
//!
//! A gang is the tasks that run together, usually one. The first rank of each is its leader, and
//! stays to the end. Only leaders hear of a resize, and tell their own ranks through MPI.

use crate::units::Nanos;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

/// Holds the pool's secret and the runner's address. It is on no command line: Hydra and srun pass
/// on all variables, and Open MPI those whose names begin like this.
pub const VARIABLE: &str = "OMPI_BALLAST_POOL";
/// The size of `task_id`, with its NUL.
pub const ID_BYTES: usize = 256;
/// How the name of the region begins in which a rank works for a task.
pub const TASK: &str = "task ";
/// The region in which a rank has no task. Its time is left out of a job's figures.
pub const PARKED: &str = "ballast:parked";

/// A task's functions, in the order of [`Spec::callbacks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are DTG's own names")]
pub enum Callback {
    Init,
    Func,
    Finalize,
    ExpandSend,
    ExpandRecv,
    ShrinkSend,
    ShrinkRecv,
}

/// A task, as its ranks need it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    /// Its name.
    pub id: String,
    /// Its library.
    pub lib: PathBuf,
    /// Its arguments, from `argv[0]` on.
    pub argv: Vec<String>,
    /// The name of each [`Callback`] that it has.
    pub callbacks: [Option<String>; 7],
    /// What `dtg_task_get_val` finds.
    pub values: BTreeMap<String, String>,
}

/// Tasks that have communicators in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Coupling {
    /// Its name.
    pub name: String,
    /// Their positions in the gang.
    pub members: Vec<usize>,
}

/// For each task of a gang, its ranks of the pool, in its own order.
pub type Layout = Vec<Vec<u32>>;

/// The MPI that task libraries are linked with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mpi {
    /// If not, it has MPICH's ABI.
    pub is_open_mpi: bool,
    /// Its library.
    pub path: PathBuf,
}

/// What trying a [`Spec`] gives: its MPI, or what is wrong with it.
pub type Trial = Result<Mpi, String>;

/// From the runner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToRank {
    /// To a parked rank.
    Join {
        /// The gang's number in the run.
        gang: usize,
        /// Its tasks.
        specs: Vec<Spec>,
        /// Its couplings.
        couplings: Vec<Coupling>,
        /// Its ranks so far, if it is running.
        before: Option<Layout>,
        /// Its ranks from now on.
        layout: Layout,
    },
    /// To a leader of this gang. One that has left it passes this over.
    Lead(usize, Lead),
    /// The run is over.
    Quit,
}

/// What a leader is told. A resize begins with the leaders waiting in `dtg_task_adapt`, so that no
/// rank is set aside for a task that is busy. Coupled tasks must wait in the same call, or one would
/// wait there for another that waits for its data. So they first agree on a call. Each attempt has a
/// number, its round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Lead {
    /// The task's parallel efficiency of late.
    Efficiency(f64),
    /// Say which call this is, and wait in the next for more.
    Prepare(u32),
    /// Go on to the call of the second number at least, say so, and wait there.
    Meet(u32, u64),
    /// There will be no resize.
    Cancel,
    /// Resize now.
    Resize(Layout),
}

/// One rank's part in a task so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Times {
    /// Since it joined.
    pub elapsed: Nanos,
    /// Of that, in MPI.
    pub mpi: Nanos,
    /// The task's calls of `dtg_task_adapt`.
    pub calls: u64,
    /// The task's size now.
    pub size: u32,
}

/// From a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromRank {
    /// It is parked for the first time.
    Hello {
        /// From [`VARIABLE`].
        secret: String,
        /// Its rank in the pool.
        rank: u32,
        /// The pool's size.
        size: u32,
        /// Its process, on its own node.
        pid: u32,
    },
    /// Sent from `dtg_task_adapt`, now and then.
    Pace(Times),
    /// `dtg_task_set_col` was called.
    Hint(String, String),
    /// A leader has had [`Lead::Prepare`] of this round, in this call.
    Prepared(u32, u64),
    /// A leader waits in the call that was agreed on in this round.
    Met(u32),
    /// A leader has resized. From its wait on, that took so long, without the callbacks.
    Resized(Nanos),
    /// It is parked again.
    Left(Times),
    /// Its task has failed, for this reason.
    Failed(String),
}
