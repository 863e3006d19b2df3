//! The one loop: it takes the kernel's events, sends followers after processes, keeps the samplers
//! running, and reads the counters. It never touches a user's file, so nothing can hang it.

mod crew;

use crate::{
    kernel::{self, closer, probe_cost, programs::Programs, uprobes::Probe},
    measure::{
        follow::{News, Probing, Workshop},
        ledger::{self, Ledger, Member, Node},
        rate,
    },
};
use anyhow::Result;
use ballast_common::{
    event::{Drops, Kind},
    units::{KernelPid, Nanos, Pid},
};
use crew::{Crew, Report};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};
use std::{collections::BTreeSet, os::fd::BorrowedFd, sync::Arc, time::Duration};

/// The counters are read this often while anything is measured.
const READING_INTERVAL: Nanos = Nanos::millis(1000);

/// What to measure, and how.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Only this process's descendants; or else every process.
    pub tree_root: Option<Pid>,
    /// How much to probe.
    pub probing: Probing,
    /// The samples that each world gets in a second, over all its threads.
    pub samples_per_second: u32,
}

/// A running engine.
pub struct Engine {
    options: Options,
    programs: Programs,
    workshop: Arc<Workshop>,
    crew: Crew,
    ledger: Ledger,
    probe_cost: probe_cost::ProbeCost,
    next_reading: Nanos,
    /// The machine.
    pub node: Node,
    /// The processes that have ended, for the caller to take.
    pub ended: Vec<Member>,
    /// What went wrong beyond any one rank, for the caller to take.
    pub problems: BTreeSet<String>,
}

impl Engine {
    /// Loads the kernel programs, and starts to look for MPI.
    pub fn start(options: Options) -> Result<Self> {
        let mut programs = Programs::load(options.tree_root)?;
        programs.watch_scheduler(true)?;
        let workshop =
            Arc::new(Workshop::new(Arc::clone(&programs.maps), Arc::clone(&programs.prober)));
        let mut crew = Crew::new(Arc::clone(&workshop), options.probing)?;
        let mut probe_cost = probe_cost::ProbeCost::default();
        programs.prober.prepare(Probe::FinalizeCalled)?;
        programs.prober.prepare(Probe::InitReturns)?;
        if options.probing == Probing::Exact {
            (probe_cost, crew.retired) = probe_cost::measure(&programs.prober)?;
        }
        let (ledger, node) = (Ledger::default(), Node::here()?);
        let (next_reading, ended, problems) = Default::default();
        Ok(Self {
            options,
            programs,
            workshop,
            crew,
            ledger,
            probe_cost,
            next_reading,
            node,
            ended,
            problems,
        })
    }

    /// Works until `interruption` is readable.
    pub fn work_until(&mut self, interruption: BorrowedFd) -> Result<()> {
        while !self.wait_and_turn(Some(interruption), None)? {}
        Ok(())
    }

    /// Works until no window is open, but for no longer than `patience`.
    pub fn work_while_running(&mut self, patience: Nanos) -> Result<()> {
        let deadline = kernel::now() + patience;
        while self.running()?.any(|member| member.uses_mpi() && member.is_open())
            && kernel::now() < deadline
        {
            self.wait_and_turn(None, Some(deadline))?;
        }
        Ok(())
    }

    /// Says whether `interruption` is readable.
    fn wait_and_turn(
        &mut self,
        interruption: Option<BorrowedFd>,
        deadline: Option<Nanos>,
    ) -> Result<bool> {
        let now = kernel::now();
        let reading = (!self.ledger.members.is_empty()).then_some(self.next_reading);
        let deadline =
            [deadline, reading, self.programs.samplers.jitter(now)].into_iter().flatten().min();
        let fds = [self.programs.events_fd(), self.crew.doorbell()].into_iter().chain(interruption);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut fds, deadline.map(|deadline| Duration::from(deadline - now).into()), None)
        {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let interrupted = fds.get(2).and_then(PollFd::any) == Some(true);
        self.turn(false).map(|()| interrupted)
    }

    /// Does whatever is due. With `read` the counters are read in any case.
    fn turn(&mut self, mut read: bool) -> Result<()> {
        let mut replan = false;
        let events = self.programs.take_events();
        // A follower reports an adoption before the kernel can say anything of the process.
        let mut lost = Vec::new();
        for (tgid, report) in self.crew.take_reports() {
            match report {
                Report::News(News::Adopted(identity)) => {
                    self.ledger.admit(*identity);
                    replan = true;
                }
                Report::News(News::Problem(problem)) => self.note(tgid, problem),
                Report::Lost => lost.push(tgid),
            }
        }
        for event in events {
            tracing::trace!("{event:?}");
            read |= [Kind::ENDED, Kind::CROWDED, Kind::NEW_CPU].contains(&event.kind);
            if ![Kind::CROWDED, Kind::NEW_CPU].contains(&event.kind) {
                self.crew.post(event);
            }
        }
        let due = kernel::now() >= self.next_reading;
        if due {
            self.next_reading = kernel::now() + READING_INTERVAL;
            closer::in_background(std::mem::take(&mut self.crew.retired));
        }
        if read || !lost.is_empty() || due && !self.ledger.members.is_empty() {
            let names = &self.workshop.library.functions;
            let context =
                ledger::Context { maps: &self.programs.maps, names, probe_cost: self.probe_cost };
            for member in self.ledger.read(&context, &lost)? {
                self.crew.dismiss(member.identity.tgid);
                self.ended.push(member);
            }
            replan = true;
        }
        if replan {
            let plan =
                rate::plan(self.ledger.members.values_mut(), self.options.samples_per_second);
            if let Err(error) = self.programs.samplers.set(&plan) {
                self.problems.insert(format!("Some time could not be sampled: {error:#}"));
            }
        }
        self.crew.dispatch();
        Ok(())
    }

    fn note(&mut self, tgid: KernelPid, problem: String) {
        tracing::debug!("process {tgid}: {problem}");
        match self.ledger.members.get_mut(&tgid) {
            Some(member) => member.note(problem),
            None => {
                self.problems.insert(format!("A process was not measured in full: {problem}"));
            }
        }
    }

    /// The processes that are being measured, as they are now.
    pub fn running(&mut self) -> Result<impl Iterator<Item = &Member>> {
        self.turn(true)?;
        Ok(self.ledger.members.values())
    }

    /// What the kernel programs have had no room for.
    pub fn drops(&self) -> Result<Drops> {
        self.programs.maps.drops()
    }

    /// Stops at once, for a process that is about to exit: the kernel's slow clean-up happens later.
    pub fn abandon(self) {
        closer::after_exit(&self.programs.prober);
        std::mem::forget(self);
    }
}
