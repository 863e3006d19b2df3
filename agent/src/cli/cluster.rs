//! Makes one report of a `ballast run` that spans the nodes of a Slurm job. Agents do not talk to
//! each other, so the user's own processes carry the parts.
//!
//! Around a launcher, a short extra step asks each node's agent. As a task of a step, each `run`
//! leaves its part in the working directory, and the one that completes the set reports.

use super::caller::on_behalf;
use crate::{
    discover::{
        identity::{RunTag, Wishes},
        launcher::{Environment, Seat},
    },
    kernel::child::Credentials,
    record::{Record, file, merge::merge},
};
use anyhow::{Context, Result, ensure};
use ballast_common::{client, wire::Request};
use itertools::Itertools;
use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

/// srun cuts lines that are longer than 1,024 bytes.
const LINE_CHARACTERS: usize = 200;
/// The first task waits this long for the others, before it says where the parts are.
const PATIENCE: Duration = Duration::from_secs(10);

/// Where this `ballast run` stands in a Slurm job.
pub(super) enum Cluster {
    /// In none, or on a job's only node, or as one program of several in an mpirun.
    Alone,
    /// Around whatever launches ranks on the job's nodes.
    Around { nodes: u32, on_login_node: bool },
    /// As one of the tasks of a step, or of the ranks of an mpirun.
    Task { seat: Seat, tasks: u32 },
}

impl Cluster {
    pub(super) fn find() -> Result<Self> {
        let own =
            procfs::process::Process::myself().context("cannot read /proc: is it mounted?")?;
        let environment = Environment::of(&own);
        let number = |name| environment.get(name)?.parse::<u32>().ok();
        let (seat, on_login_node) =
            (Seat::of(&own, &environment), environment.get("SLURMD_NODENAME").is_none());
        Ok(
            match (
                number("SLURM_JOB_ID").and(number("SLURM_JOB_NUM_NODES")),
                seat.launcher,
                seat.size,
            ) {
                (_, _, Some(tasks @ 2..))
                    if number("OMPI_NUM_APP_CTX").is_none_or(|programs| programs == 1) =>
                {
                    Self::Task { seat, tasks }
                }
                (Some(nodes), Seat::ALONE | "Slurm", _) if nodes > 1 || on_login_node => {
                    Self::Around { nodes, on_login_node }
                }
                _ => Self::Alone,
            },
        )
    }

    pub(super) fn is_login_node(&self) -> bool {
        matches!(self, Self::Around { on_login_node: true, .. })
    }

    /// Whether this is the one of the run's processes that tells the user what they all do.
    pub(super) fn speaks(&self) -> bool {
        !matches!(self, Self::Task { seat, .. } if seat.rank.0 != 0)
    }

    /// The run's tag. The tasks of a step are one run.
    pub(super) fn tag(&self, wishes: Wishes) -> RunTag {
        match self {
            Self::Task { seat, .. } => RunTag { id: seat.world.clone(), wishes },
            _ => RunTag::new(wishes),
        }
    }

    /// Adds the other nodes' ranks to this node's.
    pub(super) fn gather(&self, own: Record, tag: &RunTag) -> Record {
        let Self::Around { nodes, .. } = self else { return own };
        let (mut parts, problem) =
            ask_nodes(*nodes, tag).unwrap_or_else(|error| (Vec::new(), Some(format!("{error:#}"))));
        // Every node answers for itself, this one too.
        let host = own.ranks().next().map(|rank| rank.host.clone());
        parts.retain(|part| {
            part.ranks().next().is_some_and(|rank| Some(&rank.host) != host.as_ref())
        });
        parts.extend((!own.worlds.is_empty() || parts.is_empty()).then_some(own));
        let mut whole = merge(parts);
        whole.problems.extend(
            problem.map(|problem| {
                format!("Not every node of the Slurm job could be asked: {problem}")
            }),
        );
        whole
    }

    /// The whole record, if it is this process's to report.
    pub(super) fn meet(&self, mut own: Record, user: Option<&Credentials>) -> Option<Record> {
        let Self::Task { seat, tasks } = self else { return Some(own) };
        // The other tasks come only if they ran the same world. A shell that srun started did not.
        let Some(world) = own.worlds.iter_mut().find(|world| world.id.starts_with(&seat.world))
        else {
            return Some(own);
        };
        world.ranks.retain(|rank| rank.rank == seat.rank);
        let place = PathBuf::from(format!("ballast-parts-{}", seat.world));
        let claimed = on_behalf(user, || leave_and_claim(&place, seat, *tasks as usize, &own));
        claimed.unwrap_or_else(|error| {
            own.problems
                .push(format!("The tasks could not meet in {}: {error:#}", place.display()));
            Some(own)
        })
    }
}

/// The parts that came, and what srun said if some did not.
fn ask_nodes(nodes: u32, tag: &RunTag) -> Result<(Vec<Record>, Option<String>)> {
    let mut srun = Command::new("srun");
    srun.args([format!("--nodes={nodes}"), format!("--ntasks={nodes}")]).arg("--job-name=ballast");
    srun.args([
        "--ntasks-per-node=1",
        "--cpus-per-task=1",
        "--overlap",
        "--mpi=none",
        "--cpu-bind=none",
        "--export=ALL",
    ]);
    srun.args([
        "--label",
        "--quiet",
        "--immediate=20",
        "--time=1",
        "--kill-on-bad-exit=0",
        "--output=all",
        "--error=all",
    ]);
    let output =
        srun.arg(env::current_exe()?).args(["part", &tag.id]).stdin(Stdio::null()).output();
    let output = output.context("cannot run srun")?;
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter_map(|line| line.split_once(": |")).into_group_map();
    let parts: Vec<_> =
        lines.values().filter_map(|lines| file::parse(&lines.concat()).ok()).collect();
    let complaint = || {
        String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("srun failed").to_owned()
    };
    let problem = (parts.len() < nodes as usize).then(complaint);
    Ok((parts, problem))
}

/// `ballast part`: prints this node's part of a run, for [`ask_nodes`].
pub(super) fn print_part(id: String) -> Result<()> {
    let pause = |time| {
        thread::sleep(time);
        true
    };
    let text = file::compact(&client::ask_when_back(&Request::Run(id), pause)?)?;
    let mut out = std::io::stdout().lock();
    for line in &text.chars().chunks(LINE_CHARACTERS) {
        writeln!(out, "|{}", line.collect::<String>())?;
    }
    Ok(())
}

fn parts_in(place: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(place).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|it| it == "json")).collect()
}

fn leave_and_claim(
    place: &Path,
    seat: &Seat,
    tasks: usize,
    own: &Record,
) -> Result<Option<Record>> {
    fs::create_dir_all(place)?;
    let part = place.join(format!("{}.json", seat.rank));
    fs::write(part.with_extension("partial"), file::compact(own)?)?;
    fs::rename(part.with_extension("partial"), part)?;

    let start = Instant::now();
    while parts_in(place).len() < tasks {
        if seat.rank.0 != 0 || !place.exists() {
            return Ok(None);
        } else if start.elapsed() > PATIENCE {
            let place = place.display();
            super::complain(&anyhow::anyhow!(
                "the last task to end will report. If none does, run `ballast report {place}/*.json`"
            ));
            return Ok(None);
        }
        thread::sleep(Duration::from_millis(50));
    }
    // Of tasks that see the set complete at once, one can rename it.
    let claimed = place.with_extension("claimed");
    if fs::rename(place, &claimed).is_err() {
        return Ok(None);
    }
    let parts: Vec<_> = parts_in(&claimed).iter().map(|path| file::read(path)).try_collect()?;
    ensure!(
        parts.len() == tasks,
        "{} of its {tasks} parts are in {}",
        parts.len(),
        claimed.display()
    );
    fs::remove_dir_all(claimed)?;
    Ok(Some(merge(parts)))
}
