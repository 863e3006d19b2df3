//! Which world a process was launched into, and as which rank.
//!
//! It all comes from the environment, which the user controls: these are labels, never authority.

use ballast_common::units::RankId;
use procfs::process::Process;
use std::{collections::HashMap, ffi::OsString};

const MAX_LABEL_BYTES: usize = 128;
const MAX_ANCESTORS: usize = 16;

type Environment = HashMap<OsString, OsString>;

/// How one launcher tells a process its place. Each field lists variables, best first.
struct Convention {
    name: &'static str,
    /// One of these must be set.
    marks: &'static [&'static str],
    rank: &'static [&'static str],
    size: &'static [&'static str],
    /// All of these together name the world.
    world: &'static [&'static str],
}

const HYDRA: &str = "Hydra";

/// Slurm comes last: under mpirun its variables are inherited from the launcher's daemon.
const CONVENTIONS: [Convention; 5] = [
    Convention {
        name: "Open MPI",
        marks: &["OMPI_COMM_WORLD_RANK"],
        rank: &["OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        world: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Convention {
        name: HYDRA,
        marks: &["MPI_LOCALRANKID"],
        rank: &["PMI_RANK", "PMI_ID"],
        size: &["PMI_SIZE"],
        world: &[],
    },
    Convention {
        name: "Cray PALS",
        marks: &["PALS_RANKID"],
        rank: &["PALS_RANKID"],
        size: &["PMI_SIZE"],
        world: &["PALS_APID"],
    },
    Convention {
        name: "PMIx",
        marks: &["PMIX_RANK"],
        rank: &["PMIX_RANK"],
        size: &["SLURM_STEP_NUM_TASKS"],
        world: &["PMIX_NAMESPACE"],
    },
    Convention {
        name: "Slurm",
        // A batch script has a task number too, and no step.
        marks: &["SLURM_STEP_NUM_TASKS"],
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS"],
        world: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

/// A process's place among its peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    /// Who started it.
    pub launcher: &'static str,
    /// The same for all ranks of one launch, on every node.
    pub world: String,
    /// Its rank.
    pub rank: RankId,
    /// How many ranks there are, if the launcher says.
    pub size: Option<u32>,
}

impl Seat {
    /// The seat of `process`. One that no launcher started is a world of its own.
    pub fn of(process: &Process) -> Self {
        let Some(mut seat) = Self::from_environment(&process.environ().unwrap_or_default()) else {
            let world = format!("pid {}", process.pid);
            return Self { launcher: "none", world, rank: RankId(0), size: Some(1) };
        };
        if seat.launcher == HYDRA {
            seat.world = hydra_world(process).unwrap_or_default();
        }
        seat.world.truncate(seat.world.floor_char_boundary(MAX_LABEL_BYTES));
        seat
    }

    fn from_environment(environment: &Environment) -> Option<Self> {
        let values = |names: &'static [&str]| {
            names.iter().filter_map(|name| environment.get(&OsString::from(name))?.to_str())
        };
        let number = |names| values(names).find_map(|value| value.trim().parse().ok());
        CONVENTIONS.iter().find_map(|convention| {
            values(convention.marks).next()?;
            let rank = number(convention.rank)?;
            Some(Self {
                launcher: convention.name,
                world: itertools::Itertools::dedup(values(convention.world))
                    .collect::<Vec<_>>()
                    .join("."),
                rank: RankId(rank),
                size: number(convention.size).filter(|size| *size > rank),
            })
        })
    }
}

/// The process's parent, its parent, and so on.
pub fn ancestors(process: &Process) -> impl Iterator<Item = Process> {
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    std::iter::successors(parent(process), parent)
}

/// Hydra names no world in the environment. Its proxy on each node is told where mpiexec listens,
/// and the number of the process group.
fn hydra_world(process: &Process) -> Option<String> {
    ancestors(process).take(MAX_ANCESTORS).find_map(|ancestor| {
        let words = ancestor.cmdline().ok()?;
        let after = |flag| words.iter().skip_while(|word| *word != flag).nth(1);
        let mpiexec = after("--control-port").or_else(|| after("--upstream-port"))?;
        Some(format!("{mpiexec}.{}", after("--pgid")?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(variables: &str) -> Option<(&'static str, String, u32, Option<u32>)> {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let seat = Seat::from_environment(&pairs.map(|(k, v)| (k.into(), v.into())).collect())?;
        Some((seat.launcher, seat.world, seat.rank.0, seat.size))
    }

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4";

    #[test]
    fn mpirun_outranks_the_slurm_step_that_its_daemon_runs_in() {
        assert_eq!(seat(STEP), Some(("Slurm", "7.2".into(), 1, Some(4))));
        let open_mpi =
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=99 PMIX_RANK=5";
        assert_eq!(
            seat(&format!("{STEP} {open_mpi}")),
            Some(("Open MPI", "99".into(), 5, Some(8)))
        );
        let hydra = format!("{STEP} MPI_LOCALRANKID=0 PMI_RANK=6 PMI_SIZE=8");
        assert_eq!(seat(&hydra), Some(("Hydra", String::new(), 6, Some(8))));
    }

    #[test]
    fn other_launchers_are_known() {
        assert_eq!(seat("PALS_RANKID=3 PALS_APID=ab"), Some(("Cray PALS", "ab".into(), 3, None)));
        let pmix = format!("{STEP} PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.2");
        assert_eq!(seat(&pmix), Some(("PMIx", "slurm.pmix.7.2".into(), 1, Some(4))));
    }

    #[test]
    fn a_batch_script_and_nonsense_give_no_seat() {
        assert_eq!(seat("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), None);
        assert_eq!(seat("OMPI_COMM_WORLD_RANK=-1"), None);
        assert_eq!(seat("OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=2").unwrap().3, None);
    }
}
