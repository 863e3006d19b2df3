//! The rounds of `cargo xtask chaos`. Each is one agent's life: it starts, things happen to it and
//! to the jobs, and it is stopped or killed. Then no loan may be left, and no record harmed.

use super::{
    dice::Dice,
    jobs::{Job, Kind, processes},
    mischief::{self, FullDisk, Loiterers, RUNTIME},
    records::{self, Records, entries},
};
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;
use std::{
    fs::{self, File},
    process::{Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};
use xtask::agent::{Owned, eventually};

/// An agent is given this long to lend, if it is to.
const CHANCE_TO_LEND: Duration = Duration::from_secs(8);
/// Some agents live long enough for a short job to end, and for a checkpoint.
const LONG_LIFE: Duration = Duration::from_secs(6);

#[derive(Default)]
struct Tally {
    kills: u32,
    kills_amid_loans: u32,
    kills_of_the_guard: u32,
    stops: u32,
    freezes: u32,
    orders: u32,
    rude_clients: u32,
    full_disks: u32,
    jobs_started: u32,
    jobs_right: u32,
    jobs_killed: u32,
}

/// A command of root's that runs beside the storm, and so may meet the agent's end.
struct Order {
    /// The rank that it moves, and where to.
    moves: Option<(usize, String)>,
    outcome: JoinHandle<Result<String>>,
}

#[derive(Default)]
struct Storm {
    jobs: Vec<Job>,
    order: Option<Order>,
    is_lending_off: bool,
    disk: Option<FullDisk>,
    records: Records,
    /// How long the last agent took to start.
    start_up: Duration,
    tally: Tally,
}

fn ballast(arguments: &str) -> Result<String> {
    let output = Command::new("ballast").args(arguments.split(' ')).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

fn guards() -> Vec<nix::unistd::Pid> {
    processes(|line| line.starts_with("ballast guard"))
}

struct Agent(Owned, String);

impl Agent {
    fn start(round: u32) -> Result<Self> {
        let (log, mut command) = (format!("agent-{round}.log"), Command::new("ballast"));
        command.arg("agent").stdin(Stdio::null()).stderr(File::create(&log)?);
        Ok(Self(Owned::spawn(&mut command)?, log))
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.1).unwrap_or_default()
    }

    fn is_alive(&mut self) -> Result<()> {
        match self.0.0.try_wait()? {
            Some(status) => bail!("the agent ended by itself, with {status}:\n{}", self.log()),
            None => Ok(()),
        }
    }

    fn serves(&mut self) -> Result<()> {
        let has_news =
            || (self.log().contains("serving") || self.is_alive().is_err()).then_some(());
        eventually("the agent", has_news).and_then(|()| self.is_alive())
    }

    fn end(mut self, signal: Signal) -> Result<()> {
        self.is_alive()?;
        self.0.signal(signal)?;
        let status = eventually("the agent to end", || self.0.0.try_wait().ok()?)?;
        let (log, is_as_told) = (self.log(), signal == Signal::SIGKILL || status.success());
        ensure!(is_as_told && !log.contains("panicked"), "the agent ended with {status}:\n{log}");
        Ok(())
    }
}

impl Storm {
    fn job(&mut self, kind: Kind) -> Option<&mut Job> {
        self.jobs.iter_mut().find(|job| job.kind == kind)
    }

    /// Starts a job, unless there is one of the kind.
    fn start(&mut self, kind: Kind, dice: &mut Dice) -> Result<()> {
        if self.job(kind).is_none() {
            self.tally.jobs_started += 1;
            self.is_lending_off &= kind != Kind::Lender;
            self.jobs.push(Job::start(kind, self.tally.jobs_started, dice)?);
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        self.finish_order();
        for mut job in std::mem::take(&mut self.jobs) {
            match job.verdict()? {
                Some(true) => self.tally.jobs_killed += 1,
                Some(false) => self.tally.jobs_right += 1,
                None => self.jobs.push(job),
            }
        }
        Ok(())
    }

    fn give_order(&mut self, dice: &mut Dice) {
        self.finish_order();
        let (rank, choice) = (dice.below(2), dice.below(6));
        let enforcer = dice.pick(&["auto", "affinity"]);
        let Some(pid) = self.job(Kind::Lender).and_then(|job| job.rank(rank)) else { return };
        let (line, mask) = match choice {
            0 | 1 => (format!("mask reset {pid}"), Some(rank.to_string())),
            2 => {
                let mask = format!("{rank},{}", rank + 2);
                (format!("mask set {pid} {mask} --enforcer {enforcer}"), Some(mask))
            }
            _ => {
                let list = ballast("mask list").unwrap_or_default();
                let Some(job) = list.split(' ').find(|it| it.starts_with("mpi-")) else { return };
                self.is_lending_off = !self.is_lending_off && choice == 3;
                (format!("lend {} {job}", if self.is_lending_off { "off" } else { "on" }), None)
            }
        };
        println!("ballast {line}");
        if let Some((job, mask)) = self.job(Kind::Lender).zip(mask.clone()) {
            job.homes[rank].push(mask);
        }
        let outcome = thread::spawn(move || ballast(&line));
        self.order = Some(Order { moves: mask.map(|it| (rank, it)), outcome });
    }

    fn finish_order(&mut self) {
        let Some(Order { moves, outcome }) = self.order.take() else { return };
        if let Ok(Err(error)) = outcome.join() {
            return println!("the order failed: {error}");
        }
        self.tally.orders += 1;
        if let Some((job, (rank, mask))) = self.job(Kind::Lender).zip(moves) {
            job.homes[rank] = vec![mask];
        }
    }

    /// Something that needs no agent.
    fn stir(&mut self, dice: &mut Dice) -> Result<()> {
        let kind = dice.pick(&[Kind::Lender, Kind::Borrower, Kind::Borrower]);
        match dice.below(18) {
            0..=2 => self.start(Kind::Passer, dice)?,
            5..=9 => self.give_order(dice),
            10 | 11 => self.job(kind).map_or(Ok(()), Job::end)?,
            12 => self.job(kind).into_iter().for_each(Job::kill),
            13 if self.disk.is_none() => {
                println!("{} fills its disk", self.disk.insert(FullDisk::new(dice)?).0.display());
                self.tally.full_disks += 1;
            }
            _ => {}
        }
        Ok(())
    }

    fn loan(&self) -> Option<String> {
        self.jobs.iter().find_map(Job::loan)
    }

    fn check(&mut self) -> Result<()> {
        let undone = eventually("loans to be undone", || self.loan().is_none().then_some(()));
        undone.with_context(|| self.loan().unwrap_or_default())?;
        self.records.check()
    }

    /// What an agent that serves lives through.
    fn trouble(&mut self, agent: &Agent, dice: &mut Dice) -> Result<Loiterers> {
        self.reap()?;
        self.start(Kind::Lender, dice)?;
        if dice.one_in(12) {
            self.start(Kind::Borrower, dice)?;
        }
        self.start(Kind::Passer, dice)?;
        self.stir(dice)?;
        let start = Instant::now();
        let is_due =
            self.job(Kind::Lender).is_some_and(|job| !job.is_ending) && !self.is_lending_off;
        while is_due && self.loan().is_none() && start.elapsed() < CHANCE_TO_LEND {
            thread::sleep(Duration::from_millis(200));
        }
        if start.elapsed() >= CHANCE_TO_LEND {
            println!("nothing is lent yet");
        }
        if dice.one_in(5) {
            println!("the agent freezes, with {:?}", self.loan());
            agent.0.signal(Signal::SIGSTOP)?;
            self.tally.freezes += 1;
            self.check()?;
            if dice.one_in(3) {
                return Ok(Vec::new());
            }
            agent.0.signal(Signal::SIGCONT)?;
        }
        self.stir(dice)?;
        let is_rude = dice.one_in(3);
        self.tally.rude_clients += u32::from(is_rude);
        let loiterers = if is_rude { mischief::misbehave(dice)? } else { Vec::new() };
        let longest = dice.pick(&[Duration::from_secs(1), Duration::from_secs(1), LONG_LIFE]);
        dice.pause(longest);
        Ok(loiterers)
    }

    fn round(&mut self, round: u32, dice: &mut Dice) -> Result<()> {
        let (start, mut agent) = (Instant::now(), Agent::start(round)?);
        let is_cut_short = round > 0 && dice.one_in(6);
        let _loiterers = if is_cut_short {
            dice.pause(self.start_up);
            Vec::new()
        } else {
            agent.serves()?;
            self.start_up = start.elapsed();
            self.trouble(&agent, dice)?
        };
        let loan = self.loan();
        if !is_cut_short && dice.one_in(8) {
            println!("the agent is stopped, with {loan:?}");
            agent.0.signal(Signal::SIGCONT)?;
            agent.end(Signal::SIGTERM)?;
            self.tally.stops += 1;
        } else {
            println!("the agent is killed, with {loan:?}");
            // A service manager kills both, and then runs the unit's `ExecStopPost`.
            let doomed = if dice.one_in(6) { guards() } else { Vec::new() };
            let takes_guard =
                doomed.iter().filter(|it| kill(**it, Signal::SIGKILL).is_ok()).count() > 0;
            agent.end(Signal::SIGKILL)?;
            if takes_guard {
                println!(
                    "so is its guard: {:?}",
                    ballast(&format!("guard --once {RUNTIME}/agent.journal"))
                );
            }
            self.tally.kills += 1;
            self.tally.kills_amid_loans += u32::from(loan.is_some());
            self.tally.kills_of_the_guard += u32::from(takes_guard);
        }
        self.finish_order();
        self.check()?;
        if dice.one_in(2) {
            self.disk = None;
        }
        self.stir(dice)
    }

    /// Lets all end under one more agent, which must then give every record, and leave nothing.
    fn calm(&mut self, round: u32) -> Result<()> {
        self.disk = None;
        self.jobs.iter_mut().try_for_each(Job::end)?;
        let mut agent = Agent::start(round)?;
        agent.serves()?;
        eventually("the jobs to end", || {
            self.reap().map(|()| self.jobs.is_empty().then_some(())).transpose()
        })??;
        let settled = || {
            let jobs: Vec<Value> =
                serde_json::from_str(&ballast("jobs --json --last 100000").ok()?).ok()?;
            (records::checkpoints().count() == 0 && jobs.iter().all(|job| job["running"] == false))
                .then_some(jobs)
        };
        let listed = eventually("every record to be finished", settled)?;
        agent.end(Signal::SIGTERM)?;
        self.records.check()?;
        let stored = self.records.len();
        ensure!(listed.len() == stored, "{} jobs are listed, of {stored}", listed.len());
        if stored > 0 {
            let files: Vec<_> = records::finished().map(|it| it.display().to_string()).collect();
            ballast(&format!("report --format json {}", files.join(" ")))?;
        }
        eventually("the guard to end", || guards().is_empty().then_some(()))?;
        let left = entries("/sys/fs/cgroup").find(|it| it.to_string_lossy().contains("ballast-"));
        ensure!(left.is_none(), "{left:?} is left");
        Ok(())
    }
}

pub(super) fn run(seed: u64, kills: u32) -> Result<()> {
    let (mut storm, mut round, start) = (Storm::default(), 0, Instant::now());
    while storm.tally.kills < kills {
        println!(
            "round {round}, after {} kills and {} s",
            storm.tally.kills,
            start.elapsed().as_secs()
        );
        storm.round(round, &mut Dice::new(seed, round))?;
        round += 1;
    }
    storm.calm(round)?;
    let Tally {
        kills_amid_loans,
        kills_of_the_guard,
        stops,
        freezes,
        orders,
        rude_clients,
        full_disks,
        jobs_right,
        jobs_killed,
        ..
    } = storm.tally;
    println!(
        "{kills} kills ({kills_amid_loans} amid loans, {kills_of_the_guard} with the guard), {stops} stops, \
         {freezes} freezes, {orders} orders, {rude_clients} rude clients, {full_disks} full disks: \
         {jobs_right} jobs right, {jobs_killed} killed on purpose, {} records whole",
        storm.records.len()
    );
    Ok(())
}
