//! The engine's thread in the agent. It owns the engine and the registry, writes checkpoints, and
//! does what other threads send it between two turns.

use super::{config::Config, saver::Saver};
use crate::{
    control::{guard, journal::Journal, lending::Consent, pilot::Pilot},
    discover::identity::Identity,
    engine::{
        Engine, Options,
        registry::{Entry, Registry},
    },
    kernel,
    measure::{
        member::Member,
        rate::FULL_BUDGET,
        workshop::{Policy, Treatment},
    },
    record::store::{Name, Store},
    report::metrics::Health,
};
use anyhow::Result;
use ballast_common::{
    units::{Nanos, Pid},
    wire::Permission,
};
use nix::sys::eventfd::EventFd;
use std::{
    os::fd::AsFd,
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};
use tokio::sync::{oneshot, watch};

/// A restart loses at most this much, beside the time that it takes.
const CHECKPOINT_INTERVAL: Nanos = Nanos::millis(5000);
const FORGETTING_INTERVAL: Nanos = Nanos::millis(120_000);
/// However many ask, the kernel's maps are read for them at most this often.
const FRESH: Nanos = Nanos::millis(50);
/// The agent has room for this many MPI processes, or four for each CPU, with twelve threads each.
const PROCESSES: u32 = 1024;

type Task = Box<dyn FnOnce(&mut Core) + Send>;

/// The error of a question that came too late for this agent. The next one can answer it.
#[derive(Debug)]
pub(super) struct Stopping;

impl std::fmt::Display for Stopping {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the agent is stopping")
    }
}

impl std::error::Error for Stopping {}

struct Core {
    engine: Engine,
    registry: Registry,
    saver: Saver,
    config: watch::Receiver<Arc<Config>>,
    /// The reading that the registry has seen.
    updated: Nanos,
    /// When unused files were last dropped.
    forgot: Nanos,
    problems: u64,
    stopping: bool,
}

/// Reaches the engine's thread. Its methods block.
pub(super) struct Handle {
    tasks: mpsc::Sender<Task>,
    doorbell: Arc<EventFd>,
    pub(super) pilot: Arc<Pilot>,
}

fn policy(config: watch::Receiver<Arc<Config>>) -> Policy {
    let room = kernel::programs::room_for(PROCESSES);
    Box::new(move |identity| {
        let config = config.borrow().clone();
        let asked = identity.run.as_ref().map(|run| &run.wishes).filter(|it| it.probe());
        let is_allowed = asked.is_some()
            && config.authorize(
                identity.uid,
                Permission::Probes,
                &format!("probing the calls of process {}", identity.pid),
            );
        let granted = asked.filter(|_| is_allowed).cloned().unwrap_or_default();
        Treatment {
            exact: granted.exact,
            modules: granted.modules,
            holds: identity.run.as_ref().is_some_and(|run| run.wishes.place.is_some()),
            // No one user can take all the room.
            most_processes: room as usize / 4 * 3,
            refusal: (asked.is_some() && !is_allowed)
                .then(|| "the operator does not allow this user call probes".into()),
            budget: if identity.run.is_some() {
                FULL_BUDGET
            } else {
                config.sampling_percent.0 / 100.0
            },
        }
    })
}

/// Starts the engine. The receiver gets the reason why it stopped.
pub(super) fn start(
    tree_root: Option<Pid>,
    socket: &Path,
    store: &Arc<Store>,
    config: &watch::Receiver<Arc<Config>>,
) -> Result<(Handle, oneshot::Receiver<Result<()>>)> {
    let (policy, journal) = (policy(config.clone()), Journal::beside(socket)?);
    let steering = config.clone();
    let wishes = move |identity: &Identity| {
        let wishes = identity.run.as_ref().map(|run| run.wishes.clone()).unwrap_or_default();
        let (config, action) =
            (steering.borrow().clone(), format!("{wishes:?} for process {}", identity.pid));
        let allowed =
            !wishes.steer() || config.authorize(identity.uid, Permission::Steering, &action);
        if allowed { Ok(wishes) } else { Err(Permission::Steering.refusal()) }
    };
    let consent = |permission, action: &'static str| {
        let config = config.clone();
        Box::new(move |uid| {
            let config = config.borrow().clone();
            config.authorize(uid, permission, action)
        })
    };
    // What an earlier agent's guard looked after needs one again.
    if !journal.read()?.dossiers.is_empty() {
        guard::summon(&journal)?;
    }
    let mut engine = Engine::start(Options {
        journal,
        bulletin: Some(kernel::bulletin::open(socket)?),
        wishes: Box::new(wishes),
        consent: Consent {
            sharing: consent(Permission::Sharing, "sharing CPUs with another job"),
            sched_ext: consent(Permission::SchedExt, "having sched_ext schedule the node"),
        },
        tree_root,
        processes: PROCESSES,
        reading_interval: CHECKPOINT_INTERVAL,
        policy,
    })?;
    engine.look_back()?;
    let (registry, saver) =
        (Registry::new(store.checkpoints()), Saver::start(Arc::clone(store), config.clone())?);
    let pilot = Arc::clone(&engine.pilot);
    let core = Core {
        engine,
        registry,
        saver,
        config: config.clone(),
        updated: Nanos::ZERO,
        forgot: Nanos::ZERO,
        problems: 0,
        stopping: false,
    };
    let (tasks, inbox) = mpsc::channel();
    let doorbell = Arc::new(crate::doorbell()?);
    let (bell, (stop, stopped)) = (Arc::clone(&doorbell), oneshot::channel());
    thread::Builder::new()
        .name("engine".into())
        .spawn(move || drop(stop.send(core.run(&inbox, &bell))))?;
    Ok((Handle { tasks, doorbell, pilot }, stopped))
}

impl Core {
    fn run(mut self, inbox: &mpsc::Receiver<Task>, doorbell: &EventFd) -> Result<()> {
        kernel::hurry();
        let mut next_checkpoint = Nanos::ZERO;
        while !self.stopping {
            self.engine.work(Some(doorbell.as_fd()), Some(next_checkpoint))?;
            if kernel::now() >= next_checkpoint {
                next_checkpoint = kernel::now() + CHECKPOINT_INTERVAL;
                self.checkpoint()?;
                self.tidy();
            } else if self.engine.read_at != self.updated {
                self.update()?;
            }
            let _ = doorbell.read();
            for task in inbox.try_iter() {
                task(&mut self);
            }
        }
        self.checkpoint()?;
        self.saver.finish();
        self.engine.abandon();
        Ok(())
    }

    fn update(&mut self) -> Result<()> {
        self.updated = self.engine.read_at;
        let linger =
            Nanos::millis(1000 * u64::from(self.config.borrow().metrics.keep_finished_seconds.0));
        let drops = self.engine.drops()?;
        for entry in self.registry.update(&mut self.engine, drops, linger) {
            tracing::debug!("a world of job {} has ended", entry.name.job);
            self.saver.save(entry);
        }
        for problem in self.engine.problems.drain(..) {
            tracing::warn!("{problem}");
            self.problems += 1;
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<()> {
        let is_stale = kernel::now() - self.engine.read_at > FRESH;
        if self.engine.members().any(|member| is_stale || !member.has_been_read()) {
            self.engine.read()?;
        }
        self.update()
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.refresh()?;
        for entry in self.registry.entries(&self.engine, |_, running| running) {
            self.saver.save(entry);
        }
        Ok(())
    }

    fn tidy(&mut self) {
        let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
        // A job's next step needs the same libraries, so they stay for a while.
        if self.registry.is_empty() || kernel::now() - self.forgot > FORGETTING_INTERVAL {
            self.engine.workshop.forget_unused();
            self.forgot = kernel::now();
        }
        kernel::trim_heap();
    }
}

impl Handle {
    fn send(&self, task: Task) {
        drop(self.tasks.send(task));
        self.wake();
    }

    /// Has the engine look at what is due.
    pub(super) fn wake(&self) {
        let _ = self.doorbell.write(1);
    }

    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Core) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        self.send(Box::new(move |core| {
            drop(sender.send(core.refresh().and_then(|()| question(core))));
        }));
        receiver.recv().map_err(|_| Stopping)?
    }

    /// The worlds in memory that are `wanted`, as they are now.
    pub(super) fn entries(
        &self,
        wanted: impl Fn(&Name) -> bool + Send + 'static,
    ) -> Result<Vec<Entry>> {
        self.ask(move |core| Ok(core.registry.entries(&core.engine, |name, _| wanted(name))))
    }

    /// Gives the ranks of a run a moment to end: a launcher that aborts may exit before they do.
    pub(super) fn let_run_end(&self, id: String) -> Result<()> {
        let is_open = move |it: &Member| {
            it.identity().run.as_ref().is_some_and(|run| run.id == id)
                && it.uses_mpi()
                && it.is_open()
        };
        if self.ask(move |core| Ok(core.engine.members().any(is_open)))? {
            thread::sleep(Duration::from(FRESH) * 2);
        }
        Ok(())
    }

    /// The agent's own state.
    pub(super) fn health(&self) -> Result<Health> {
        self.ask(|core| {
            Ok(Health {
                processes: core.engine.members().count(),
                threads: core.engine.members().map(|member| member.live().count()).sum(),
                map_entries: core.engine.map_entries(),
                drops: core.engine.drops()?,
                processes_dropped: core.problems + core.registry.left_out,
                records_dropped: core.saver.failures(),
            })
        })
    }

    /// Has the engine write its checkpoints and stop.
    pub(super) fn stop(&self) {
        self.send(Box::new(|core| core.stopping = true));
    }
}
