//! The process that outlives whoever changed the table. There is one for each journal, for as long
//! as that holds anything.
//!
//! It undoes the loans of an engine that has died or frozen, gives stolen CPUs back when the taker
//! ends, and keeps masks true. It reads the journal without the lock, which a frozen engine may hold.

use super::{
    cgroup,
    journal::{Journal, View},
    steward::Steward,
    target::{ProcessId, Target},
};
use crate::kernel::{
    self,
    sched::{self, Class, SELF},
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::{Nanos, Pid};
use itertools::Itertools;
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::{
        prctl,
        signal::{SigSet, Signal},
        signalfd::SignalFd,
    },
    unistd,
};
use std::{
    collections::{HashMap, HashSet},
    fs,
    os::fd::AsFd,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

const TICK_MILLISECONDS: u8 = 100;
/// An engine whose pulse has not changed for this long is frozen.
pub const SILENCE: Nanos = Nanos::millis(600);
/// Looking at every thread takes at most one part in so many of a CPU.
const REST: f64 = 300.0;

/// Starts the journal's guard, unless there is one.
pub fn summon(journal: &Journal) -> Result<()> {
    let Some(post) = journal.take_post()? else { return Ok(()) };
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ballast");
    // The lock goes with the descriptor, so the post is never vacant in between.
    command.arg("guard").arg(&journal.root).stdin(post).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.env_clear().spawn().context("cannot start Ballast's guard")?;
    // `ballast run` collects every child's status, and may have got this one.
    ensure!(
        child.wait().ok().is_none_or(|status| status.success()),
        "Ballast's guard did not start"
    );
    Ok(())
}

/// Ends the loans of engines that have died, and tends the table. Says whether anything is left in it.
fn tidy(steward: &mut Steward, afresh: bool) -> Result<bool> {
    steward.end_orphaned_loans();
    steward.tend(afresh)
}

/// Does the guard's work once, for a service manager that has killed both the agent and its guard.
pub fn sweep(root: &Path) -> Result<()> {
    let journal = Journal::at(root)?;
    if journal.exists() { tidy(&mut Steward::open(&journal)?, false).map(drop) } else { Ok(()) }
}

struct Guard {
    journal: Journal,
    view: View,
    /// The frozen engines whose loans are undone.
    undone: HashSet<ProcessId>,
    /// The journal's processes and their engines, those that still run.
    watched: HashMap<Pid, Target>,
    /// Each engine's last pulse, and when that was first seen.
    pulses: HashMap<Pid, (Vec<u8>, Nanos)>,
    next_tending: Nanos,
    hotplug: Vec<u64>,
}

/// Guards the journal in `root`, in the background. Standard input is the post.
pub fn run(root: &Path) -> Result<()> {
    let journal = Journal::at(root)?;
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_set_mask()?;
    let signals = SignalFd::new(&signals)?;
    unistd::daemon(false, true)?;
    prctl::set_name(c"ballast-guard")?;
    drop(sched::set_affinity(SELF, &crate::cpus::CpuSet::ALL));
    kernel::hurry();
    kernel::programs::raise_limits();
    let (view, undone, watched, pulses, next_tending) = Default::default();
    let mut guard = Guard {
        journal,
        view,
        undone,
        watched,
        pulses,
        next_tending,
        hotplug: cgroup::hotplug_mark(),
    };
    let mut stopping = false;
    while guard.journal.exists() {
        match guard.turn(stopping) {
            Ok(true) if !stopping => {}
            Err(_) if !stopping => guard.next_tending = kernel::now() + Nanos::millis(1000),
            _ => return Ok(()),
        }
        // Only its waking needs to be urgent, and only beside a thread that was left in its turn.
        join_class(if guard.pulses.is_empty() { Class::NORMAL } else { Class::URGENT });
        let fds =
            [signals.as_fd()].into_iter().chain(guard.watched.values().map(|it| it.pidfd.as_fd()));
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect_vec();
        let _ = poll(&mut fds, TICK_MILLISECONDS);
        let mut ready = fds.iter().map(|fd| fd.any() == Some(true)).collect_vec().into_iter();
        stopping = ready.next() == Some(true);
        let ended = guard.watched.keys().zip(ready).filter(|(_, ended)| *ended);
        for pid in ended.map(|(pid, _)| *pid).collect_vec() {
            guard.watched.remove(&pid);
            guard.next_tending = Nanos::ZERO;
        }
    }
    // Somebody has deleted the journal.
    guard.undo_loans(|_| true);
    for room in guard.view.state.dossiers.values().filter_map(|it| it.room.as_ref()) {
        drop(room.remove());
    }
    Ok(())
}

/// Changes the guard's own class. Linux 7.3 warns in `put_prev_task_scx` if a running thread leaves
/// the real-time class while a `sched_ext` scheduler is being loaded, so that is waited out.
fn join_class(class: Class) {
    while class == Class::NORMAL && kernel::sched_ext::is_loading() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    drop(class.give(SELF, 2));
}

impl Guard {
    /// Says whether there is anything left to guard.
    fn turn(&mut self, stopping: bool) -> Result<bool> {
        self.follow_journal();
        let engines = self.engines();
        self.pulses.retain(|pid, _| engines.iter().any(|engine| engine.pid == *pid));
        let silent = engines.into_iter().filter(|it| stopping || self.is_lost(*it)).collect_vec();
        self.undo_loans(|engine| silent.contains(&engine));

        let start = kernel::now();
        let is_due =
            start >= self.next_tending || !silent.is_empty() || self.view.state.dossiers.is_empty();
        let Some(lock) = is_due.then(|| self.journal.try_lock()).transpose()?.flatten() else {
            return Ok(true);
        };
        let mut steward = Steward::with_lock(&self.journal, Some(lock))?;
        join_class(Class::NORMAL);
        let (any_left, cost) = kernel::cost_of(|| {
            // The kernel rewrites masks when a CPU goes, and does not put them back.
            let before = std::mem::replace(&mut self.hotplug, cgroup::hotplug_mark());
            tidy(&mut steward, before != self.hotplug)
        });
        self.next_tending = start + cost.scaled(REST);
        let any_left = any_left?;
        if !any_left {
            // The post is given up under the lock, so the next change finds it vacant.
            unistd::dup2_stdin(std::io::stdout())?;
        }
        Ok(any_left)
    }

    fn engines(&self) -> Vec<ProcessId> {
        let loans = self.view.state.dossiers.values().filter_map(|it| it.loan.as_ref());
        loans.map(|loan| loan.engine).unique_by(|it| it.pid).collect()
    }

    fn follow_journal(&mut self) {
        if !self.view.follow(&self.journal) {
            return;
        }
        let engines = self.engines();
        self.undone.clear();
        let ids: HashSet<_> =
            self.view.state.dossiers.values().map(|it| it.id).chain(engines).collect();
        self.watched.retain(|_, target| ids.contains(&target.id));
        for id in ids.into_iter().filter(|id| !self.watched.contains_key(&id.pid)).collect_vec() {
            self.watched.extend(Target::find(id).map(|target| (id.pid, target)));
            // A process that has just started is the likeliest to pin itself.
            self.next_tending = self.next_tending.min(kernel::now() + Nanos::millis(50));
        }
    }

    /// Whether an engine has died or fallen silent, and its loans have yet to be undone.
    fn is_lost(&mut self, engine: ProcessId) -> bool {
        let (pulse, now) =
            (fs::read(self.journal.pulse(engine)).unwrap_or_default(), kernel::now());
        let last = self.pulses.entry(engine.pid).or_insert((Vec::new(), now));
        if last.0 != pulse {
            *last = (pulse, now);
            self.undone.remove(&engine);
        }
        !self.watched.contains_key(&engine.pid) && Target::is_gone(engine)
            || now - last.1 >= SILENCE && self.undone.insert(engine)
    }

    fn undo_loans(&self, is_lost: impl Fn(ProcessId) -> bool) {
        for (pid, dossier) in &self.view.state.dossiers {
            match (dossier.loan.as_ref().filter(|it| is_lost(it.engine)), self.watched.get(pid)) {
                (Some(_), Some(target)) => self.view.state.undo_loan(target),
                (Some(loan), None) => loan.restore_groups(),
                (None, _) => {}
            }
        }
    }
}
