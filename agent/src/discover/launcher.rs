//! Which world a process was launched into, and as which rank.
//!
//! It all comes from the environment, which the user controls: these are labels, never authority.

use super::proc;
use ballast_common::units::RankId;
use procfs::process::Process;
use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    hash::{Hash, Hasher},
};

const MAX_ANCESTORS: usize = 64;
const MAX_PROXY_COMMAND_BYTES: u64 = 16 << 10;

/// The environment that a process started with.
pub struct Environment(HashMap<OsString, OsString>);

impl Environment {
    /// Empty if it cannot be read.
    pub fn of(process: &Process) -> Self {
        Self(process.environ().unwrap_or_default())
    }

    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str()
    }
}

/// Ten hexadecimal digits that stand for `value`, on every node alike.
pub fn digest(value: impl Hash) -> String {
    let mut hasher = fnv::FnvHasher::default();
    value.hash(&mut hasher);
    format!("{:010x}", hasher.finish().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24)
}

/// How one launcher tells a process its place. Each field lists variables, best first.
struct Convention {
    name: &'static str,
    /// A variable that must be set, and how its value must begin.
    mark: (&'static str, &'static str),
    rank: &'static [&'static str],
    size: &'static [&'static str],
    /// The same two, among the ranks on one node.
    local: &'static [[&'static str; 2]],
    /// All of these together name the world.
    world: &'static [&'static str],
}

const HYDRA: &str = "Hydra";
const SLURM_LOCAL: [&str; 2] = ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"];

/// Slurm comes last: under mpirun its variables are inherited from the launcher's daemon.
const CONVENTIONS: [Convention; 7] = [
    Convention {
        // Its job id has 16 bits, and comes round again. The second variable is random.
        name: "Open MPI",
        mark: ("OMPI_COMM_WORLD_RANK", ""),
        rank: &["OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        local: &[["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"]],
        world: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Convention {
        // Only Intel's names the world.
        name: HYDRA,
        mark: ("MPI_LOCALRANKID", ""),
        rank: &["PMI_RANK", "PMI_ID"],
        size: &["PMI_SIZE"],
        local: &[["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]],
        world: &["I_MPI_HYDRA_UUID"],
    },
    Convention {
        // mpirun_rsh, whose id is its process's: src/pm/mpirun/mpispawn.c.
        name: "MVAPICH",
        mark: ("MPIRUN_ID", ""),
        rank: &["PMI_ID"],
        size: &["MPIRUN_NPROCS"],
        local: &[
            ["MVP_COMM_WORLD_LOCAL_RANK", "MVP_COMM_WORLD_LOCAL_SIZE"],
            ["MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"],
        ],
        world: &["MPIRUN_ID"],
    },
    Convention {
        // srun's cray_shasta plugin sets these too, but has no PALS_LOCAL_SIZE.
        name: "Cray PALS",
        mark: ("PALS_RANKID", ""),
        rank: &["PALS_RANKID"],
        size: &["PMI_SIZE"],
        local: &[
            ["PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
            ["PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"],
            SLURM_LOCAL,
        ],
        world: &["PALS_APID"],
    },
    Convention {
        name: "PMIx",
        mark: ("PMIX_NAMESPACE", "slurm.pmix."),
        rank: &["PMIX_RANK"],
        size: &["SLURM_STEP_NUM_TASKS"],
        local: &[SLURM_LOCAL],
        world: &["PMIX_NAMESPACE", "SLURM_RESTART_COUNT"],
    },
    Convention {
        // Under any other server, such as PRRTE's, a Slurm step counts daemons and not ranks.
        name: "PMIx",
        mark: ("PMIX_RANK", ""),
        rank: &["PMIX_RANK"],
        size: &[],
        local: &[],
        world: &["PMIX_NAMESPACE", "SLURM_RESTART_COUNT"],
    },
    Convention {
        name: "Slurm",
        // A batch script has a task number too, and no step.
        mark: ("SLURM_STEP_NUM_TASKS", ""),
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS"],
        local: &[SLURM_LOCAL],
        world: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

/// A process's place among its peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    /// Who started it.
    pub launcher: &'static str,
    /// A [`digest`] that is the same for all ranks of one launch, on every node.
    pub world: String,
    /// Its rank.
    pub rank: RankId,
    /// How many ranks there are, if the launcher says.
    pub size: Option<u32>,
    /// Its place on this node, if the launcher says.
    pub local: Option<Local>,
}

/// A rank's place among those of its world that are on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    /// Its number there.
    pub index: u32,
    /// How many there are.
    pub ranks: u32,
}

impl Local {
    /// Slurm lists each node's count, as in `4(x2),3`. The others give this node's alone.
    fn read([index, ranks]: [&str; 2], environment: &Environment) -> Option<Self> {
        let node = environment.get("SLURM_NODEID").filter(|_| ranks == SLURM_LOCAL[1]);
        let mut counts = environment.get(ranks)?.split(',').flat_map(|item| {
            let (count, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
            std::iter::repeat_n(count, nodes.parse().unwrap_or(0))
        });
        let ranks = counts.nth(node.map_or(Ok(0), str::parse).ok()?)?.parse().ok()?;
        let index = environment.get(index)?.parse().ok()?;
        (index < ranks).then_some(Self { index, ranks })
    }
}

impl Seat {
    /// The launcher of a process that was started by hand.
    pub const ALONE: &str = "none";

    /// The seat of `process`. One that no launcher started is a world of its own.
    pub fn of(process: &Process, environment: &Environment) -> Self {
        let mut seat = Self::from_environment(environment).unwrap_or_else(|| {
            let start = process.stat().map(|stat| stat.starttime).ok();
            let world = format!("{:?} {} {start:?}", nix::unistd::gethostname(), process.pid);
            let local = Some(Local { index: 0, ranks: 1 });
            Self { launcher: Self::ALONE, world, rank: RankId(0), size: Some(1), local }
        });
        if seat.launcher == HYDRA && seat.world.is_empty() {
            seat.world = hydra_world(process).unwrap_or_default();
        }
        seat.world = digest((seat.launcher, &seat.world));
        seat
    }

    /// Whether a launcher gave a seat to the process with this environment.
    pub fn is_given(environment: &Environment) -> bool {
        Self::from_environment(environment).is_some()
    }

    fn from_environment(environment: &Environment) -> Option<Self> {
        let values = |names: &'static [&str]| names.iter().filter_map(|name| environment.get(name));
        let number = |names| values(names).find_map(|value| value.trim().parse().ok());
        CONVENTIONS.iter().find_map(|convention| {
            let (mark, start) = convention.mark;
            environment.get(mark).filter(|it| it.starts_with(start))?;
            let rank = number(convention.rank)?;
            Some(Self {
                launcher: convention.name,
                world: values(convention.world).collect::<Vec<_>>().join("."),
                rank: RankId(rank),
                size: number(convention.size).filter(|size| *size > rank),
                local: convention.local.iter().find_map(|names| Local::read(*names, environment)),
            })
        })
    }
}

/// The process's parent, its parent, and so on.
pub fn ancestors(process: &Process) -> impl Iterator<Item = Process> {
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    std::iter::successors(parent(process), parent).take(MAX_ANCESTORS)
}

/// The nearest ancestor that is not just a script around this rank.
pub fn launcher_of(process: &Process) -> Option<Process> {
    let seat = |process: &Process| Seat::from_environment(&Environment::of(process));
    let own = seat(process);
    ancestors(process).find(|ancestor| own.is_none() || seat(ancestor) != own)
}

/// MPICH's Hydra names no world in the environment. Its proxy on each node is told where mpiexec
/// listens, and the number of the process group.
fn hydra_world(process: &Process) -> Option<String> {
    ancestors(process).find_map(|ancestor| {
        let words = proc::command(&ancestor, MAX_PROXY_COMMAND_BYTES).ok()?;
        let after = |flag| words.iter().skip_while(|word| *word != flag).nth(1);
        let mpiexec = after("--control-port").or_else(|| after("--upstream-port"))?;
        Some(format!("{mpiexec}.{}", after("--pgid")?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole_seat(variables: &str) -> Option<Seat> {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        Seat::from_environment(&Environment(pairs.map(|(k, v)| (k.into(), v.into())).collect()))
    }

    fn local(variables: &str) -> Option<(u32, u32)> {
        whole_seat(variables)?.local.map(|it| (it.index, it.ranks))
    }

    fn seat(variables: &str) -> Option<(&'static str, String, u32, Option<u32>)> {
        let seat = whole_seat(variables)?;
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
    fn intel_mpi_and_mpirun_rsh_name_their_worlds() {
        let intel = "MPI_LOCALRANKID=0 PMI_RANK=6 PMI_SIZE=8 I_MPI_HYDRA_UUID=9d26-7c";
        assert_eq!(seat(intel), Some(("Hydra", "9d26-7c".into(), 6, Some(8))));
        let rsh = "MPIRUN_ID=77 MPIRUN_NPROCS=8 PMI_ID=5 \
                   MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=4";
        assert_eq!(seat(rsh), Some(("MVAPICH", "77".into(), 5, Some(8))));
        assert_eq!(local(rsh), Some((1, 4)));
    }

    #[test]
    fn a_step_numbers_the_ranks_only_if_it_started_them() {
        let step = format!("{STEP} SLURM_NODEID=0 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)");
        let prrte = format!("{step} PMIX_RANK=2 PMIX_NAMESPACE=prterun-n1-9@1");
        assert_eq!(seat(&prrte), Some(("PMIx", "prterun-n1-9@1".into(), 2, None)));
        assert_eq!(local(&prrte), None);
        for plugin in
            ["PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.2", "PALS_RANKID=1 PALS_LOCAL_RANKID=1"]
        {
            assert_eq!(local(&format!("{step} {plugin}")), Some((1, 2)), "{plugin}");
        }
    }

    #[test]
    fn slurms_list_of_counts_gives_this_nodes() {
        let local = |node: &str| {
            let pairs =
                [("SLURM_NODEID", node), (SLURM_LOCAL[0], "2"), (SLURM_LOCAL[1], "4(x2),3,1")];
            let environment = Environment(pairs.map(|(k, v)| (k.into(), v.into())).into());
            Local::read(SLURM_LOCAL, &environment).map(|it| it.ranks)
        };
        assert_eq!(["1", "2", "3", "4"].map(local), [Some(4), Some(3), None, None]);
    }

    #[test]
    fn a_batch_script_and_nonsense_give_no_seat() {
        assert_eq!(seat("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), None);
        assert_eq!(seat("OMPI_COMM_WORLD_RANK=-1"), None);
        assert_eq!(seat("OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=2").unwrap().3, None);
    }
}
