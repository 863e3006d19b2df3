//! What every command that waits for real tasks needs: a clock, signals, and children that never
//! outlive it.

use crate::{
    control::target::Target,
    cpus::CpuSet,
    kernel::{self, child, ward},
    report::words,
};
use anyhow::{Context, Result};
use ballast_common::units::{Nanos, Pid};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    signal::{Signal, kill, raise},
};
use std::{
    collections::HashSet,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus, Stdio},
    sync::OnceLock,
    task::Poll,
    time::Duration,
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::sleep,
};

/// How long processes get to end by themselves.
const GRACE: Nanos = Nanos::millis(3000);
const INTERRUPTS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

pub(crate) enum Occasion {
    Interrupt(Signal),
    Ended(Pid, ExitStatus),
    Alarm,
}

pub(crate) struct Host {
    zero: Nanos,
    signals: Vec<(Signal, unix::Signal)>,
}

/// Runs `work` on this thread, which the children's lives are tied to.
pub(crate) fn block_on<T>(work: impl AsyncFnOnce(Host) -> Result<T>) -> Result<T> {
    prctl::set_child_subreaper(true)?;
    allow_descriptors();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // A signal that `nohup` or a shell has set aside stays so.
        let ignored = procfs::process::Process::myself()?.status()?.sigign;
        let wanted = INTERRUPTS
            .into_iter()
            .chain([Signal::SIGTSTP])
            .filter(|it| ignored >> (*it as u32 - 1) & 1 == 0)
            .chain([Signal::SIGCHLD]);
        let signals = wanted.map(|it| Ok((it, unix::signal(SignalKind::from_raw(it as i32))?)));
        work(Host { zero: kernel::now(), signals: signals.collect::<Result<_>>()? }).await
    })
}

impl Host {
    /// The time since it began.
    pub(crate) fn now(&self) -> Nanos {
        kernel::now() - self.zero
    }

    pub(crate) fn restart_clock(&mut self) {
        self.zero = kernel::now();
    }

    /// Waits for a signal, the end of a child, or the `alarm`.
    pub(crate) async fn next(&mut self, alarm: Option<Nanos>) -> Occasion {
        loop {
            if let Some((pid, status)) = child::reap() {
                return Occasion::Ended(Pid(pid), status);
            }
            let wait = alarm.map_or(Duration::MAX, |it| (it - self.now()).into());
            let signal = std::future::poll_fn(|context| {
                let come = self
                    .signals
                    .iter_mut()
                    .find_map(|(name, it)| it.poll_recv(context).is_ready().then_some(*name));
                come.map_or(Poll::Pending, Poll::Ready)
            });
            match tokio::time::timeout(wait, signal).await {
                Ok(Signal::SIGCHLD) => {}
                Ok(Signal::SIGTSTP) => self.pause(),
                Ok(signal) => return Occasion::Interrupt(signal),
                Err(_) => return Occasion::Alarm,
            }
        }
    }

    /// Stops with every child, and with the clock, until it is continued.
    fn pause(&mut self) {
        let is_running = |it: &Target| {
            procfs::process::Process::new(it.id.pid.raw())
                .and_then(|it| it.stat())
                .is_ok_and(|it| it.state != 'T')
        };
        let (start, stopped) =
            (kernel::now(), stop(|| descendants().into_iter().filter(is_running).collect()));
        let _ = raise(Signal::SIGSTOP);
        stopped.iter().rev().for_each(|it| signal(it, Signal::SIGCONT));
        self.zero += kernel::now() - start;
    }

    /// Asks every process below this one to end, and kills those that do not, or all at a signal.
    pub(crate) async fn end_all(&mut self) {
        let (mut deadline, mut asked) = (self.now() + GRACE, HashSet::new());
        // One that cannot be killed, being another user's or stuck in the kernel, is not waited for.
        while self.now() < deadline + GRACE {
            let family = descendants();
            if family.is_empty() {
                break;
            }
            for process in family {
                if self.now() >= deadline {
                    signal(&process, Signal::SIGKILL);
                } else if asked.insert(process.id) {
                    signal(&process, Signal::SIGTERM);
                    signal(&process, Signal::SIGCONT);
                }
            }
            sleep(Duration::from_millis(2)).await;
            if let Occasion::Interrupt(_) = self.next(Some(self.now() + Nanos::millis(20))).await {
                deadline = self.now();
            }
            while child::reap().is_some() {}
        }
        while child::reap().is_some() {}
    }
}

/// The limit on descriptors that this process was started with, once it has raised its own.
static DESCRIPTORS: OnceLock<(u64, u64)> = OnceLock::new();

/// Makes room for a connection from each client or rank.
fn allow_descriptors() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        DESCRIPTORS.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Starts a child, which gets no input.
pub(crate) fn spawn(command: &mut Command, cpus: Option<CpuSet>) -> Result<Pid> {
    ward::keep(command, cpus, DESCRIPTORS.get().copied());
    let child = command.stdin(Stdio::null()).spawn();
    let place =
        command.get_current_dir().map(|it| format!(" in {}", it.display())).unwrap_or_default();
    Ok(Pid(child
        .with_context(|| format!("cannot run {}{place}", command.get_program().display()))?
        .id()))
}

/// A process and its descendants that have not ended, parents first. The journal's guard is left to end
/// by itself, once it has cleaned up.
pub(crate) fn family(root: Pid) -> Vec<Target> {
    let mut family: Vec<_> = Target::open(root).into_iter().collect();
    let mut done = 0;
    while let Some(children) = family.get(done).map(Target::children) {
        family.extend(children.into_iter().flat_map(Target::open));
        done += 1;
    }
    family.retain(|it| !it.has_ended() && it.name != "ballast-guard");
    family
}

fn descendants() -> Vec<Target> {
    let own = Target::open(Pid(std::process::id())).map(|it| it.children());
    own.unwrap_or_default().into_iter().flat_map(family).collect()
}

/// Stops what `find` finds, and gives that. It looks again, since one may fork as it is stopped.
pub(crate) fn stop(find: impl Fn() -> Vec<Target>) -> Vec<Target> {
    let (mut seen, mut stopped) = (HashSet::new(), Vec::new());
    loop {
        let known = stopped.len();
        stopped.extend(
            find()
                .into_iter()
                .filter(|it| seen.insert(it.id))
                .inspect(|it| signal(it, Signal::SIGSTOP)),
        );
        if stopped.len() == known {
            return stopped;
        }
    }
}

pub(crate) fn signal(process: &Target, signal: Signal) {
    if !process.has_ended() {
        let _ = kill(nix::unistd::Pid::from_raw(process.id.pid.raw()), signal);
    }
}

/// Why a process counts as failed, if it does.
pub(crate) fn failure(status: ExitStatus) -> Option<String> {
    let killed = status.signal().map(|it| format!("killed by {}", words::signal(it)));
    killed.or(status.code().filter(|it| *it != 0).map(|it| format!("exit status {it}")))
}
