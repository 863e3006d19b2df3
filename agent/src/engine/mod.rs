//! The one loop: it takes the kernel's events, sends followers after processes, keeps the samplers
//! running, and reads the counters. It never touches a user's file, so nothing can hang it.

mod crew;
pub mod registry;

use crate::{
    control::{journal::Journal, lending::Consent, pilot::Pilot, reading::Reading},
    discover::{
        identity::{Identity, Wishes},
        launcher::ancestors,
    },
    kernel::{self, closer, programs::Programs, uprobes::Probe},
    lock,
    measure::{
        follow::{HUNG, News},
        ledger::Ledger,
        member::{Member, Node},
        rate,
        workshop::{Policy, Workshop},
    },
};
use anyhow::Result;
use ballast_common::{
    bulletin::Bulletin,
    event::{Drops, Event, Kind},
    units::{KernelPid, Nanos, Pid},
};
use crew::{Crew, Report};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};
use procfs::process::Process;
use std::{os::fd::BorrowedFd, sync::Arc, time::Duration};

/// The pilot gets readings this often, unless that would take more than 1% of a CPU.
const GLANCE: Nanos = Nanos::millis(100);

/// Gives a process's wishes, or why they are not granted. It may block.
pub type Hearing = Box<dyn Fn(&Identity) -> Result<Wishes> + Send + Sync>;

/// What to measure, and how.
pub struct Options {
    /// Only this process and its descendants; or else every process.
    pub tree_root: Option<Pid>,
    /// Room for at least this many processes at once.
    pub processes: u32,
    /// How often the counters are read while anything is measured.
    pub reading_interval: Nanos,
    /// How each process is measured.
    pub policy: Policy,
    /// How each is steered.
    pub wishes: Hearing,
    /// Where steering is journalled.
    pub journal: Journal,
    /// Where the DLB library is told of offers and masks.
    pub bulletin: Option<&'static Bulletin>,
    /// What the operator allows.
    pub consent: Consent,
}

/// A running engine.
pub struct Engine {
    tree_root: Option<Pid>,
    reading_interval: Nanos,
    programs: Programs,
    crew: Crew,
    ledger: Ledger,
    next_reading: Nanos,
    /// When the pilot is to have its next readings, while it needs any.
    next_glance: Nanos,
    /// When the timelines of the ranks that somebody runs want their next reading.
    next_spell: Option<Nanos>,
    /// Steers the processes that ask for it.
    pub pilot: Arc<Pilot>,
    /// What one sample costs on this node.
    pub sample_cost: Nanos,
    /// What its followers share.
    pub workshop: Arc<Workshop>,
    /// The machine.
    pub node: Node,
    /// When the counters were last read.
    pub read_at: Nanos,
    /// The processes that have ended, for the caller to take.
    pub ended: Vec<Member>,
    /// What went wrong beyond any one rank, for the caller to take.
    pub problems: Vec<String>,
}

/// Whether `process` is `root` or descends from it. Without a root, every process does.
pub fn is_in_tree(process: &Process, root: Option<Pid>) -> bool {
    root.is_none_or(|root| {
        process.pid == root.raw() || ancestors(process).any(|it| it.pid == root.raw())
    })
}

impl Engine {
    /// Loads the kernel programs, and starts to look for MPI in processes that get new code.
    pub fn start(options: Options) -> Result<Self> {
        let Options {
            tree_root,
            processes,
            reading_interval,
            policy,
            wishes,
            journal,
            bulletin,
            consent,
        } = options;
        let programs = Programs::load(tree_root, processes)?;
        programs.prober.prepare(Probe::FinalizeCalled)?;
        programs.prober.prepare(Probe::InitReturns)?;
        let pilot = Pilot::start(journal, Some(&programs), bulletin, consent)?;
        let boarding = Arc::clone(&pilot);
        let herald = move |identity: &_, is_starting| {
            boarding.board(identity, wishes(identity), is_starting);
        };
        let workshop = Arc::new(Workshop::new(
            Arc::clone(&programs.maps),
            Arc::clone(&programs.prober),
            Arc::clone(&programs.layers),
            policy,
            Box::new(herald),
        ));
        // If sampling does not work, that is reported when it is needed.
        let sample_cost = programs.samplers.cost().unwrap_or(Nanos(u64::MAX));
        let (crew, node) = (Crew::new(Arc::clone(&workshop))?, Node::here()?);
        let (ledger, next_reading, next_glance, read_at, ended, problems) = Default::default();
        Ok(Self {
            tree_root,
            reading_interval,
            programs,
            crew,
            ledger,
            next_reading,
            next_glance,
            next_spell: None,
            pilot,
            sample_cost,
            workshop,
            node,
            read_at,
            ended,
            problems,
        })
    }

    /// Has the verifier check the `sched_ext` scheduler now, so that starting it later is quick.
    pub fn prepare_scheduler(&self) -> Result<()> {
        self.programs.sched_ext.prepare()
    }

    /// Looks for MPI in the processes that are running already.
    pub fn look_back(&mut self) -> Result<()> {
        let processes = procfs::process::all_processes()?.flatten();
        let has_memory = |process: &Process| process.stat().is_ok_and(|stat| stat.vsize > 0);
        let processes =
            processes.filter(|process| is_in_tree(process, self.tree_root) && has_memory(process));
        let events = self
            .programs
            .ask_about(&processes.map(|it| Pid(it.pid.cast_unsigned())).collect::<Vec<_>>())?;
        self.turn(events, false)
    }

    /// Works until no rank's window is open, but for no longer than `patience`.
    pub fn work_while_running(&mut self, patience: Nanos) -> Result<()> {
        let deadline = kernel::now() + patience;
        self.read()?;
        while self.members().any(|it| it.uses_mpi() && it.is_open()) && kernel::now() < deadline {
            self.work(None, Some(deadline))?;
            self.read()?;
        }
        Ok(())
    }

    /// Waits for something to do, and does it. Says whether `interruption` is readable.
    pub fn work(
        &mut self,
        interruption: Option<BorrowedFd>,
        deadline: Option<Nanos>,
    ) -> Result<bool> {
        let now = kernel::now();
        let busy = !self.crew.is_idle() || !lock(&self.workshop.retired).is_empty();
        let deadlines = [
            deadline,
            busy.then_some(self.next_reading),
            self.pilot.is_flying().then_some(self.next_glance),
            self.next_spell,
            self.programs.samplers.jitter(now),
        ];
        let timeout =
            deadlines.into_iter().flatten().min().map(|it| Duration::from(it - now).into());
        let fds = [self.programs.events_fd(), self.crew.doorbell()].into_iter().chain(interruption);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut fds, timeout, None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let interrupted = fds.get(2).and_then(PollFd::any) == Some(true);
        let events = self.programs.take_events();
        self.turn(events, false).map(|()| interrupted)
    }

    /// Brings the members up to date.
    pub fn read(&mut self) -> Result<()> {
        let events = self.programs.take_events();
        self.turn(events, true)
    }

    /// Does whatever is due. With `read` the counters are read in any case.
    ///
    /// The events were taken before the reports are: a follower reports an adoption before the
    /// kernel can say anything of the process.
    fn turn(&mut self, events: Vec<Event>, mut read: bool) -> Result<()> {
        let (mut replan, mut lost) = (false, Vec::new());
        for (tgid, report) in self.crew.take_reports() {
            match report {
                Report::News(News::Adopted(admission)) => {
                    if self.ledger.members.is_empty() {
                        // The clock may have been set since. While ranks run, it has to hold still.
                        self.node = Node::here()?;
                    }
                    self.ledger.admit(*admission);
                    self.next_spell.get_or_insert(kernel::now() + GLANCE);
                    replan = true;
                }
                Report::News(News::Problem(problem)) => self.note(tgid, problem),
                Report::News(News::Legible) => {
                    self.ledger.members.entry(tgid).and_modify(|it| it.admission.unseen = false);
                }
                Report::News(News::OpenMp) => {
                    self.ledger.members.entry(tgid).and_modify(|it| it.admission.open_mp = true);
                }
                Report::News(News::Sheet(file)) => {
                    self.ledger.members.entry(tgid).and_modify(|it| it.sheet = Some(file.into()));
                }
                Report::News(News::Watched(watch)) => {
                    self.ledger.members.entry(tgid).and_modify(|it| it.watch = Some(watch));
                }
                Report::Lost | Report::News(News::Refused) => lost.push(tgid),
            }
        }
        for event in events {
            tracing::trace!("{event:?}");
            read |= event.kind == Kind::ENDED;
            if matches!(event.kind, Kind::MAPPED | Kind::READY) {
                self.pilot.keep_placed(event.pid);
            }
            match event.kind {
                Kind::CROWDED | Kind::NEW_CPU => read = true,
                Kind::READY => {
                    read |= self.pilot.is_flying();
                    self.crew.retry();
                }
                Kind::BORN => self.pilot.stir(),
                _ => self.crew.post(event),
            }
        }
        read |= self.pilot.is_flying() && kernel::now() >= self.next_glance;
        read |= self.next_spell.is_some_and(|due| kernel::now() >= due);
        if kernel::now() >= self.next_reading {
            self.next_reading = kernel::now() + self.reading_interval;
            read |= !self.ledger.members.is_empty();
            closer::in_background(std::mem::take(&mut lock(&self.workshop.retired)));
            self.crew.retry();
            for tgid in self.crew.stuck() {
                self.note(tgid, HUNG.into());
            }
        }
        if read || !lost.is_empty() {
            let (taken, cost) = kernel::cost_of(|| self.take_reading(&lost));
            taken?;
            // Steering cannot begin until readings have shown a rank's threads, whatever they cost.
            let youngest =
                self.members().filter(|it| it.steering.is_some()).map(Member::elapsed).min();
            let pause = cost.scaled(100.0).min(youngest.unwrap_or(Nanos(u64::MAX)).scaled(0.25));
            self.next_glance = self.read_at + GLANCE.max(pause);
            let watched = self.members().filter(|it| it.admission.budget >= rate::FULL_BUDGET);
            let step = watched.filter_map(Member::timeline_step).min();
            self.next_spell = step.map(|step| self.read_at + step.max(cost.scaled(1000.0)));
            replan = true;
        }
        if replan {
            self.programs.watch_scheduler(self.ledger.members.keys().copied())?;
            if let Err(error) = self
                .programs
                .samplers
                .set(&rate::plan(self.ledger.members.values_mut(), self.sample_cost))
            {
                self.report(format!("Some time could not be sampled: {error:#}"));
            }
        }
        self.crew.dispatch();
        Ok(())
    }

    /// Reads the counters, and trades them with the pilot for what it has done.
    fn take_reading(&mut self, lost: &[KernelPid]) -> Result<()> {
        self.read_at = kernel::now();
        let ended = self.ledger.read(
            &self.programs.maps,
            &self.workshop.library.functions,
            lost,
            &self.node,
        )?;
        let pids: Vec<_> = ended.iter().map(|member| member.identity().pid).collect();
        let landed = self.pilot.land(&pids, |it| self.ledger.members.contains_key(&it.tgid));
        for (mut member, steering) in ended.into_iter().zip(landed) {
            self.crew.dismiss(member.identity().tgid);
            member.steering = steering;
            self.ended.push(member);
        }
        for member in self.ledger.members.values_mut() {
            let reading =
                || Reading::measured(member.live(), member.elapsed(), member.is_past_init());
            member.steering = self.pilot.exchange(member.identity().pid, reading);
        }
        Ok(())
    }

    fn note(&mut self, tgid: KernelPid, problem: String) {
        tracing::debug!("process {tgid}: {problem}");
        match self.ledger.members.get_mut(&tgid) {
            Some(member) => member.note(problem),
            None => self.report(format!("A process was not measured: {problem}")),
        }
    }

    fn report(&mut self, problem: String) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// The processes that are being measured.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.ledger.members.values()
    }

    /// What the kernel programs have had no room for.
    pub fn drops(&self) -> Result<Drops> {
        self.programs.maps.drops()
    }

    /// How many entries the kernel held for measured processes after the last reading.
    pub fn map_entries(&self) -> usize {
        self.ledger.map_entries
    }

    /// Stops at once, for a process that is about to exit: the kernel's slow clean-up happens later.
    pub fn abandon(self) {
        self.pilot.stop();
        closer::after_exit(&self.programs.prober);
        std::mem::forget(self);
    }
}
