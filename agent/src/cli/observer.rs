//! Who measures and steers the command of a `ballast run`: the node's agent, or an engine of its own.

use super::{
    cluster::Cluster,
    mask,
    preload::{self, Preload},
    signals::Signals,
};
use crate::{
    control::{journal::Journal, lending::Consent, pilot::Pilot, reading::Reading, target::Target},
    discover::identity::{RunTag, Wishes},
    engine::{Engine, Options},
    kernel::{self, features},
    measure::{rate::FULL_BUDGET, workshop::Treatment, worlds},
    record::Record,
};
use anyhow::{Context, Result, ensure};
use ballast_common::{
    client,
    order::{Order, Outcome, Scheduler},
    units::{Nanos, Pid},
    wire::{Permission, Request, Welcome},
};
use itertools::Itertools;
use std::{process::ExitStatus, sync::Arc, time::Duration};

/// Room for this many MPI processes at once, or four for each CPU. More takes longer to set up.
const PROCESSES: u32 = 320;

/// Who it is to be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Choice {
    Agent,
    Embedded,
    /// The DLB library measures, if it is there, and the ranks are steered as far as a user may steer their own.
    Unprivileged,
    /// This is a login node, and the ranks will be on nodes with agents.
    Elsewhere,
}

pub(super) enum Observer {
    Agent,
    Embedded(Box<Engine>),
    Unprivileged(Arc<Pilot>, Wishes, Option<Preload>),
    Elsewhere,
}

impl Choice {
    /// `for_another` says that the command will run as another user than this process does.
    pub(super) fn make(
        wishes: &Wishes,
        borrows: bool,
        for_another: bool,
        cluster: &Cluster,
    ) -> Result<Self> {
        let privilege = features::require_privilege();
        let welcome = match client::ask_if_there::<Welcome>(&Request::Hello) {
            // An agent that is frozen, or of another version, must not keep a job from starting.
            Err(error) => {
                tracing::warn!("measuring without the agent: {error:#}");
                None
            }
            Ok(answer) => answer.filter(|welcome| welcome.watches_caller),
        };
        let steers = wishes.steer() || borrows;
        let in_kernel = wishes.scheduler == Scheduler::SchedExt;
        let needs = [
            (wishes.probe(), Permission::Probes),
            (steers, Permission::Steering),
            (in_kernel, Permission::SchedExt),
        ];
        // The agent goes by the user that the ranks run as.
        let lacking = welcome.as_ref().map(|it| {
            needs.into_iter().find(|(needed, permission)| {
                *needed && (for_another || !it.permissions.contains(permission))
            })
        });
        match lacking {
            Some(None) => return Ok(Self::Agent),
            _ if privilege.is_ok() => return Ok(Self::Embedded),
            Some(Some((_, permission))) => return Err(permission.refusal()),
            None if cluster.is_login_node() => return Ok(Self::Elsewhere),
            None => {}
        }
        ensure!(!borrows, "--borrow needs the agent, or root");
        ensure!(wishes.modules.is_empty(), "--module needs the agent, or root");
        ensure!(!in_kernel, "sched_ext needs the agent, or root");
        let has_library = preload::library().is_some();
        if !wishes.rebalance && (has_library || steers && !wishes.exact) {
            return Ok(Self::Unprivileged);
        }
        let lack = if has_library { "" } else { ", libdlb_mpi.so is not installed beside ballast" };
        privilege
            .with_context(|| format!("no agent watches this process{lack}"))
            .map(|()| Self::Embedded)
    }

    pub(super) fn start(self, wishes: &Wishes, preload: Option<Preload>) -> Result<Observer> {
        let (journal, wishes) = (Journal::beside(&client::socket())?, wishes.clone());
        // An engine of its own has root's privilege, whoever the job runs as.
        let consent = Consent { sharing: Box::new(|uid| uid == 0), sched_ext: Box::new(|_| true) };
        match self {
            Self::Agent => return Ok(Observer::Agent),
            Self::Elsewhere => return Ok(Observer::Elsewhere),
            Self::Unprivileged => {
                return Ok(Observer::Unprivileged(
                    Pilot::start(journal, None, None, consent)?,
                    wishes,
                    preload,
                ));
            }
            Self::Embedded => {}
        }
        let (exact, scheduler) = (wishes.exact, wishes.lend.then_some(wishes.scheduler));
        let has_modules = !wishes.modules.is_empty();
        let treatment = Treatment {
            exact,
            modules: wishes.modules.clone(),
            holds: wishes.place.is_some(),
            refusal: None,
            budget: FULL_BUDGET,
            most_processes: usize::MAX,
        };
        let engine = Engine::start(Options {
            tree_root: Some(Pid(std::process::id())),
            processes: PROCESSES,
            reading_interval: Nanos::millis(1000),
            policy: Box::new(move |_| treatment.clone()),
            wishes: Box::new(move |_| Ok(wishes.clone())),
            journal,
            bulletin: None,
            consent,
        })?;
        if exact || has_modules {
            engine.workshop.probe_cost()?;
        }
        if has_modules {
            engine.workshop.bench()?;
        }
        match scheduler {
            Some(Scheduler::SchedExt) => engine.prepare_scheduler()?,
            // The report says why, if it is then not used.
            Some(Scheduler::Auto) => drop(engine.prepare_scheduler()),
            Some(Scheduler::Stock) | None => {}
        }
        Ok(Observer::Embedded(Box::new(engine)))
    }
}

impl Observer {
    /// Whether agents see the ranks, and need to be told of the run.
    pub(super) fn uses_agents(&self) -> bool {
        matches!(self, Self::Agent | Self::Elsewhere)
    }

    /// Asks for other jobs' waiting time for `command`.
    pub(super) fn borrow(&self, command: u32, signals: &Signals) -> Result<()> {
        let order = Order::Borrow(Pid(command));
        match self {
            Self::Elsewhere => {
                anyhow::bail!("--borrow works only on the node where the command runs")
            }
            Self::Agent => client::ask_when_back::<Outcome>(&Request::Steer(order), |time| {
                !signals.come_within(time)
            })
            .map(drop),
            Self::Embedded(_) | Self::Unprivileged(..) => mask::carry_out(&order).map(drop),
        }
    }

    /// Waits for the command to end. A failure to measure it ends nothing, and is given beside its status.
    pub(super) fn wait(
        &mut self,
        signals: &mut Signals,
        command: u32,
    ) -> Result<(ExitStatus, Result<()>)> {
        let (mut health, mut last_news) = (Ok(()), kernel::now());
        if let Self::Embedded(_) = self {
            kernel::hurry();
        }
        loop {
            while health.is_ok() {
                let interrupted = match self {
                    Self::Embedded(engine) => engine.work(Some(signals.fd()), None),
                    Self::Unprivileged(pilot, wishes, _) if wishes.steer() => {
                        scout(pilot, wishes, signals, &mut last_news)
                    }
                    Self::Unprivileged(..) | Self::Agent | Self::Elsewhere => break,
                };
                match interrupted {
                    Ok(true) => break,
                    worked => health = worked.map(drop),
                }
            }
            if let Some(status) = signals.handle(command)? {
                return Ok((status, health));
            }
        }
    }

    /// What was measured on this node.
    pub(super) fn record(&mut self, tag: &RunTag, signals: &mut Signals) -> Result<Record> {
        match self {
            Self::Elsewhere => Ok(Record::default()),
            Self::Agent => {
                let mut remark = Some("waiting for the agent to come back with the report");
                client::ask_when_back(&Request::Run(tag.id.clone()), |time| {
                    remark.take().inspect(|it| tracing::warn!("{it}"));
                    signals.let_pass(time)
                })
            }
            Self::Unprivileged(pilot, wishes, preload) => {
                let pids = pilot.ranks().iter().map(|rank| rank.identity.pid).collect_vec();
                let notes = pilot
                    .land(&pids, |_| true)
                    .into_iter()
                    .flatten()
                    .flat_map(|it| it.notes)
                    .unique();
                let none = (pids.is_empty() && wishes.steer())
                    .then(|| "No rank was found to steer".into());
                let unmeasured =
                    || Record { problems: vec![Record::UNMEASURED.into()], ..Record::default() };
                let mut record = preload.as_ref().map_or_else(unmeasured, Preload::record);
                let lent = (wishes.lend && !record.worlds.is_empty()).then(|| {
                    "Without the agent, time that was lent still counts as waiting".into()
                });
                record.problems.extend(
                    none.into_iter().chain(lent).chain(notes.map(|it| format!("Steering: {it}"))),
                );
                Ok(record)
            }
            Self::Embedded(engine) => {
                // A launcher that aborts a job may exit before the ranks that it killed.
                engine.work_while_running(Nanos::millis(100))?;
                let record = worlds::assemble(engine.members().chain(&engine.ended), &engine.node);
                Ok(Record { drops: engine.drops()?, problems: engine.problems.clone(), ..record })
            }
        }
    }

    /// For just before the process exits.
    pub(super) fn abandon(self) {
        match self {
            Self::Embedded(engine) => engine.abandon(),
            Self::Unprivileged(pilot, ..) => pilot.stop(),
            Self::Agent | Self::Elsewhere => {}
        }
    }
}

/// Looks through /proc for what the kernel programs would announce, often while processes start and
/// seldom after. Says whether a signal has come.
fn scout(pilot: &Pilot, wishes: &Wishes, signals: &Signals, last_news: &mut Nanos) -> Result<bool> {
    let (start, known) = (kernel::now(), pilot.ranks());
    let is_new = |pid| known.iter().all(|rank| rank.identity.pid != pid);
    for process in Target::open(Pid(std::process::id()))?.family(is_new) {
        if let Some(rank) = mask::scouted(&process.process) {
            pilot.board(&rank.identity, Ok(wishes.clone()), true);
            *last_news = start;
        }
    }
    for rank in known.iter().filter(|_| pilot.is_flying()) {
        pilot.exchange(rank.identity.pid, || Reading::guessed(&rank.target.process, start));
    }
    let pause = (start - *last_news).scaled(0.02).clamp(Nanos::millis(2), Nanos::millis(100));
    let pause = Duration::from(pause.max((kernel::now() - start).scaled(4.0)));
    Ok(signals.come_within(pause))
}
