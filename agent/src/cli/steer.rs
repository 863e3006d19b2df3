//! The options of `ballast run` that steer, and the variables that they give the job.

use super::launch::{Launch, Traits};
use crate::{
    control::{
        placement, seating,
        target::{YIELD, asks_for_pins},
        topology::Topology,
    },
    discover::identity::{RunTag, Wishes},
    kernel::features::fair_scheduler,
    kernel::{
        sched::{self, SELF},
        sched_ext,
    },
};
use anyhow::{Context, Result};
use ballast_common::order::{Order, Scheduler};
use clap::{Args, value_parser};
use itertools::Itertools;

/// A rank gets at most this many spare threads for each of its own, unless the user says otherwise.
const SPARES_EACH: u32 = 3;

#[derive(Args)]
pub(super) struct SchedulerArg {
    /// The scheduler to lend with
    #[arg(long, value_enum, default_value_t, env = "BALLAST_SCHEDULER", value_name = "NAME")]
    pub(super) scheduler: Scheduler,
}

#[derive(Args)]
pub(super) struct SteerArgs {
    /// Let ranks' spare threads, and jobs that borrow, run on the CPUs of ranks that wait in MPI
    #[arg(long)]
    lend: bool,
    /// Add N OpenMP threads to each rank [default: three for each of its own, up to the other ranks' CPUs]
    #[arg(long, requires = "lend", value_name = "N", value_parser = value_parser!(u32).range(0..=2048))]
    spare_threads: Option<u32>,
    #[command(flatten)]
    scheduler: SchedulerArg,
    /// Run the command on the waiting time of a job that lends, beside any CPUs of its own
    #[arg(long, conflicts_with = "lend")]
    pub(super) borrow: bool,
    /// Bind the ranks by POLICY, off other jobs' CPUs: see `ballast place --help`
    #[arg(long, value_name = "POLICY")]
    place: Option<String>,
    /// Move CPUs, for good, to ranks that are steadily busier and have threads for them
    #[arg(long, conflicts_with = "lend")]
    rebalance: bool,
}

/// What a run starts with.
#[derive(Default)]
pub(super) struct Preparation {
    pub(super) wishes: Wishes,
    /// For the job's environment.
    pub(super) variables: Vec<(&'static str, String)>,
    /// For the user.
    pub(super) remarks: Vec<String>,
}

impl SteerArgs {
    pub(super) fn wishes(&self, exact: bool) -> Wishes {
        let scheduler = if self.lend { self.scheduler.scheduler } else { Scheduler::default() };
        Wishes {
            exact,
            lend: self.lend,
            scheduler,
            rebalance: self.rebalance,
            place: self.place.clone(),
            ..Wishes::default()
        }
    }

    /// Fails if the job cannot be placed as it asks. `traits` looks at its programs, and `is_helped`
    /// says that an agent or root will be there to make its waits give way.
    pub(super) fn prepare(
        &self,
        mut preparation: Preparation,
        launch: &Launch,
        traits: impl FnOnce() -> Option<Traits>,
        is_helped: bool,
    ) -> Result<Preparation> {
        if preparation.wishes.steer() {
            // hwloc's first use changes the environment for a moment, so it comes before the job starts.
            Topology::of_this_node()?;
        }
        if let Some(given) = &self.place {
            preparation.place(given, launch).context("--place")?;
        }
        if preparation.wishes.scheduler == Scheduler::SchedExt && launch.is_local() {
            sched_ext::require().context("--scheduler")?;
        }
        if self.lend {
            let cpus = u32::try_from(sched::affinity(SELF)?.len())?;
            let cpus = launch.number("SLURM_CPUS_ON_NODE").unwrap_or(cpus);
            preparation.lend(launch, traits(), cpus, self.spare_threads, is_helped);
        }
        if (preparation.wishes.steer() || !preparation.variables.is_empty()) && launch.may_use_ssh()
        {
            preparation.forward(launch);
        }
        Ok(preparation)
    }
}

impl Preparation {
    /// Has Open MPI pass the variables on to other nodes. It takes either a list or `-x`, not both.
    fn forward(&mut self, launch: &Launch) {
        const LIST: &str = "OMPI_MCA_mca_base_env_list";
        let names =
            self.variables.iter().map(|(name, _)| *name).filter(|name| !name.starts_with("OMPI_"));
        let names = names.chain([RunTag::VARIABLE]).collect_vec();
        if launch.words.contains(&"-x") {
            self.remarks.push(format!(
                "for ranks on other nodes, add to the command: -x {}",
                names.join(" -x ")
            ));
        } else {
            self.variables.push((
                LIST,
                (launch.variable)(LIST).iter().map(String::as_str).chain(names).join(";"),
            ));
        }
    }

    fn place(&mut self, given: &str, launch: &Launch) -> Result<()> {
        let Some(policy) = placement::resolve(given, launch.variable)? else {
            self.wishes.place = None;
            self.remarks.push("--place does nothing: MVAPICH's variables turn binding off".into());
            return Ok(());
        };
        if launch.is_local() {
            let topology = Topology::of_this_node()?;
            policy.check(&topology)?;
            if let Some(ranks) = launch.local_ranks() {
                seating::check_room(&policy, ranks, &super::mask::give(&Order::List)?)?;
            }
        }
        self.wishes.place = Some(policy.to_string());
        // MVAPICH would bind the ranks again.
        self.variables
            .extend(["MV2_ENABLE_AFFINITY", "MVP_ENABLE_AFFINITY"].map(|name| (name, "0".into())));
        Ok(())
    }

    fn lend(
        &mut self,
        launch: &Launch,
        traits: Option<Traits>,
        cpus: u32,
        spares: Option<u32>,
        is_helped: bool,
    ) {
        const THREADS: &str = "OMP_NUM_THREADS";
        // A script can start anything.
        let Traits { open_mp, pthreads, open_mpi } =
            traits.unwrap_or(Traits { open_mp: true, pthreads: true, open_mpi: true });
        let ranks = launch.local_ranks();
        let obstacle = if ranks == Some(1) {
            Some("a node has only one rank")
        } else if !(open_mp || pthreads) {
            Some("the program has no threads that could borrow")
        } else if !(is_helped || open_mpi && fair_scheduler().yielding_gives_way) {
            Some("without the agent or root, only Open MPI on Linux 6.6 or later gives way")
        } else {
            None
        };
        if let Some(obstacle) = obstacle {
            let others = if is_helped { "; another job can still borrow" } else { "" };
            self.wishes.lend = is_helped;
            return self.remarks.push(format!("--lend sets nothing, since {obstacle}{others}"));
        }
        let places = (launch.variable)("OMP_PLACES")
            .and_then(|it| it.split(['(', ')']).nth(1)?.trim().parse().ok());
        let own = launch
            .number(THREADS)
            .or(launch.cpus_each())
            .or(places)
            .or(ranks.filter(|_| launch.spreads_ranks(open_mpi)).map(|ranks| cpus / ranks))
            .unwrap_or(1)
            .max(1);
        let others =
            ranks.map_or(cpus.saturating_sub(own), |ranks| (ranks - 1).saturating_mul(own));
        let others = if launch.is_local() { others.min(cpus.saturating_sub(own)) } else { others };
        let spares = spares.unwrap_or(others.min(own.saturating_mul(SPARES_EACH)));
        let mut set = Vec::new();
        let grows = open_mp && spares > 0 && !launch.overrides(THREADS);
        if grows {
            // The deeper levels of a list such as 4,2 stay.
            let deeper =
                (launch.variable)(THREADS).and_then(|it| Some(it[it.find(',')?..].to_owned()));
            set.push((
                THREADS,
                format!("{}{}", own.saturating_add(spares), deeper.unwrap_or_default()),
            ));
        }
        if open_mp {
            // Each runtime's own variable outranks the standard one.
            set.push(("OMP_WAIT_POLICY", "passive".into()));
            let own = [
                ("GOMP_SPINCOUNT", "0"),
                ("KMP_BLOCKTIME", "0"),
                ("KMP_LIBRARY", "throughput"),
                ("OMP_DYNAMIC", "false"),
            ];
            set.extend(
                own.into_iter()
                    .filter(|(name, _)| (launch.variable)(name).is_some())
                    .map(|(name, value)| (name, value.into())),
            );
        }
        // Ballast pins the team. The runtime would pile the spares onto the rank's own places.
        if grows && asks_for_pins(launch.variable) {
            set.push(("OMP_PROC_BIND", "false".into()));
        }
        if open_mpi && fair_scheduler().yielding_gives_way {
            set.push((YIELD, "1".into()));
        }
        if !set.is_empty() {
            self.remarks.push(format!(
                "--lend sets {}",
                set.iter().map(|(name, value)| format!("{name}={value}")).join(" ")
            ));
        }
        if grows {
            self.remarks.push(format!("each rank has {own} own and {spares} spare threads; another team size can change rounding and memory use"));
        } else if open_mp && launch.overrides(THREADS) {
            self.remarks.push(format!("the command sets {THREADS} itself, so only the threads that a rank has beyond its CPUs can borrow"));
        }
        self.variables.extend(set);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn team(
        line: &str,
        variables: &[(&str, &str)],
        open_mp: bool,
        spares: Option<u32>,
    ) -> Option<String> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        let launch = Launch { words: line.split(' ').collect(), variable: &variable };
        let mut preparation = Preparation::default();
        preparation.lend(&launch, Some(Traits { open_mp, ..Traits::default() }), 64, spares, true);
        assert!(!preparation.remarks.is_empty());
        preparation
            .variables
            .into_iter()
            .find(|(name, _)| *name == "OMP_NUM_THREADS")
            .map(|it| it.1)
    }

    #[test]
    fn ranks_that_ssh_starts_get_the_variables_too() {
        let forwarded = |line: &'static str| {
            let launch = Launch { words: line.split(' ').collect(), variable: &|_| None };
            let mut preparation =
                Preparation { variables: vec![("A", "1".into())], ..Preparation::default() };
            assert!(launch.may_use_ssh());
            preparation.forward(&launch);
            preparation.remarks.pop().or(preparation.variables.pop().map(|it| it.1)).unwrap()
        };
        assert_eq!(forwarded("mpirun -H a,b true"), "A;BALLAST_RUN");
        assert!(forwarded("mpirun -H a,b -x B true").ends_with("-x A -x BALLAST_RUN"));
    }

    #[test]
    fn spares_are_bounded_by_the_other_ranks_cpus_and_by_the_ranks_own() {
        let four = [("OMP_NUM_THREADS", "4")];
        assert_eq!(team("mpirun -np 2 true", &four, true, None).unwrap(), "8");
        assert_eq!(team("mpirun -np 16 true", &four, true, None).unwrap(), "16");
        assert_eq!(team("mpirun -np 16 true", &four, true, Some(1)).unwrap(), "5");
        assert_eq!(team("mpirun -np 32 true", &[], true, None).unwrap(), "8");
        assert_eq!(
            team("mpirun -np 2 true", &[("OMP_NUM_THREADS", " 3,2")], true, None).unwrap(),
            "6,2"
        );
        assert_eq!(team("mpirun -np 2 -x OMP_NUM_THREADS=2 true", &[], true, None), None);
        assert_eq!(team("mpirun -np 2 --bind-to core true", &[], true, None).unwrap(), "2");
        assert_eq!(
            team("srun -n 2 true", &[("OMP_PLACES", "cores(3)")], true, None).unwrap(),
            "12"
        );
        assert_eq!(team("mpirun -np 1 true", &four, true, None), None);
        assert_eq!(team("mpirun -np 2 true", &four, false, None), None);
    }
}
