//! An ordinary user's jobs, what they must print, and what /proc says of their threads.
//!
//! A lender has rank 0 on CPU 0 and rank 1 on CPU 1. Each may be given the CPU two above its own too.

use super::{dice::Dice, records::entries};
use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};
use xtask::{agent::eventually, mpi::Mpi};

const ANN: u32 = 2000;
/// Of the fields of `stat` after the name. proc(5)
const CHILDREN_FAULTS: usize = 8;
const POLICY: usize = 38;
/// The slice that lending gives, which Linux shows from 6.12.
const SHORT_SLICE: &str = "100000";
/// One process that takes these steps prints the sum of 1 to 31.
const STEPS: &str = "steps 30 10000";
const CHECKSUM: &str = "checksum=496\n";
/// `analysis` gives up after two minutes.
const LONGEST_BORROWING: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Two uneven ranks that check their own sums, until they are told to end.
    Lender,
    /// A command that borrows, likewise.
    Borrower,
    /// A short job.
    Passer,
}

pub(super) struct Job {
    pub(super) kind: Kind,
    name: String,
    child: Child,
    /// For each rank, the masks that it may rightly have. An order that failed may have been carried out.
    pub(super) homes: [Vec<String>; 2],
    pub(super) is_ending: bool,
    was_killed: bool,
    began: Instant,
}

fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn stat(task: &Path, field: usize) -> Option<String> {
    Some(text(task.join("stat")).rsplit_once(") ")?.1.split(' ').nth(field)?.into())
}

fn value(file: PathBuf, key: &str) -> Option<String> {
    Some(text(file).lines().find(|it| it.starts_with(key))?.split_whitespace().last()?.into())
}

fn pid(process: &Path) -> Option<Pid> {
    process.file_name()?.to_str()?.parse().ok().map(Pid::from_raw)
}

/// The processes whose command lines, with spaces between the words, are `wanted`. The oldest is first.
pub(super) fn processes(wanted: impl Fn(&str) -> bool) -> Vec<Pid> {
    let line = |process: &Path| text(process.join("cmdline")).replace('\0', " ");
    entries("/proc").filter_map(|it| pid(&it).filter(|_| wanted(line(&it).trim_end()))).collect()
}

fn directory(process: Pid) -> PathBuf {
    format!("/proc/{process}").into()
}

impl Job {
    /// Starts one. Only a passer can do without the agent, so the others have met it when this returns.
    pub(super) fn start(kind: Kind, number: u32, dice: &mut Dice) -> Result<Self> {
        let (name, mut homes) = (format!("job-{number}"), ["0", "1"].map(|it| vec![it.to_owned()]));
        let line = match kind {
            Kind::Lender => {
                let (mpi, scheduler) = (dice.pick(&Mpi::ALL), dice.pick(&["stock", "auto"]));
                let (launcher, program) = (mpi.launcher(2), mpi.tool("steady"));
                format!(
                    "ballast run --lend --spare-threads 1 --scheduler {scheduler} -- {launcher} {program} {name}"
                )
            }
            Kind::Borrower => {
                let cpus = dice.pick(&["0-1", "3"]);
                homes[0] = vec![cpus.into()];
                File::create(Path::new("/home/ann").join(&name))?;
                format!("taskset -c {cpus} ballast run --borrow -- analysis 1 {name}")
            }
            Kind::Passer => format!("taskset -c 3 {}{STEPS}", dice.pick(&["", "ballast run -- "])),
        };
        println!("{name}: {line}");
        let words: Vec<_> = line.split(' ').collect();
        let output = File::create(format!("{name}.log"))?;
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .uid(ANN)
            .gid(ANN)
            .env("HOME", "/home/ann")
            .current_dir("/home/ann");
        let child =
            command.stdin(Stdio::null()).stderr(output.try_clone()?).stdout(output).spawn()?;
        let mut job = Self {
            kind,
            name,
            child,
            homes,
            is_ending: kind == Kind::Passer,
            was_killed: false,
            began: Instant::now(),
        };
        if !job.is_ending {
            let has_begun = |job: &Self| {
                !job.family(|program| program != "ballast" && program != "taskset").is_empty()
            };
            eventually("a job to begin", || {
                (has_begun(&job) || job.child.try_wait().ok()?.is_some()).then_some(())
            })?;
        }
        Ok(job)
    }

    /// Its processes whose programs are `wanted`.
    fn family(&self, wanted: impl Fn(&str) -> bool) -> Vec<Pid> {
        processes(|line| line.ends_with(&self.name) && line.split(' ').next().is_some_and(&wanted))
    }

    /// The processes that do its work, with their ranks. The children of a rank count as that rank.
    fn workers(&self) -> impl Iterator<Item = (usize, Pid)> {
        let workers = self.family(|program| program.starts_with("steady") || program == "analysis");
        workers.into_iter().filter_map(|process| {
            let variables =
                Some(text(directory(process).join("environ"))).filter(|it| !it.is_empty())?;
            let is_second = ["OMPI_COMM_WORLD_RANK=1\0", "PMI_RANK=1\0"]
                .iter()
                .any(|it| variables.contains(it));
            Some((is_second.into(), process))
        })
    }

    /// A lender's rank, once that is past `MPI_Init` and has waited for a child.
    pub(super) fn rank(&self, wanted: usize) -> Option<Pid> {
        let is_at_work =
            |process| stat(&directory(process), CHILDREN_FAULTS).is_some_and(|it| it != "0");
        self.workers()
            .find(|(rank, process)| *rank == wanted && is_at_work(*process))
            .map(|it| it.1)
    }

    /// Some thread that is away from home, or has a class or a slice that it did not start with.
    pub(super) fn loan(&self) -> Option<String> {
        self.workers().find_map(|(rank, process)| {
            entries(directory(process).join("task")).find_map(|task| {
                let (mask, policy) = (value(task.join("status"), "Cpus_allowed_list")?, stat(&task, POLICY)?);
                let slice = value(task.join("sched"), "se.slice").unwrap_or_default();
                let homes = &self.homes[rank];
                (!homes.contains(&mask) || policy != "0" || slice == SHORT_SLICE).then(|| {
                    format!("{} of {} is on {mask} of {homes:?}, with policy {policy} and slice {slice}", task.display(), self.name)
                })
            })
        })
    }

    /// Tells it to end.
    pub(super) fn end(&mut self) -> Result<()> {
        let mark = Path::new("/home/ann").join(&self.name);
        if !std::mem::replace(&mut self.is_ending, true) {
            println!("{} is to end", self.name);
            if self.kind == Kind::Lender { fs::write(mark, "")? } else { fs::remove_file(mark)? }
        }
        Ok(())
    }

    /// Kills one of its workers, if it has any yet. A launcher then kills the other.
    pub(super) fn kill(&mut self) {
        let victim = if self.kind == Kind::Lender {
            self.rank(1)
        } else {
            self.workers().next().map(|it| it.1)
        };
        if victim.is_some_and(|it| kill(it, Signal::SIGKILL).is_ok()) {
            println!("{} is killed", self.name);
            (self.was_killed, self.is_ending) = (true, true);
        }
    }

    /// Once it has ended: whether it was killed. It is an error if it failed by itself.
    pub(super) fn verdict(&mut self) -> Result<Option<bool>> {
        if self.kind == Kind::Borrower && self.began.elapsed() > LONGEST_BORROWING {
            self.end()?;
        }
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let said = text(format!("{}.log", self.name));
        let is_right = match self.kind {
            Kind::Lender => said.matches(" wrong=0\n").count() == 2,
            Kind::Borrower => true,
            Kind::Passer => said.contains(CHECKSUM),
        };
        ensure!(
            self.was_killed || self.is_ending && status.success() && is_right,
            "{} has failed, with {status}:\n{said}",
            self.name
        );
        Ok(Some(self.was_killed))
    }
}
