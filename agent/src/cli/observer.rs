//! Who measures the command of a `ballast run`: the node's agent, or an engine of its own.

use super::{cluster::Cluster, signals::Signals};
use crate::{
    discover::identity::RunTag,
    engine::{Engine, Options},
    kernel::{self, features},
    measure::{rate::FULL_BUDGET, workshop::Treatment, worlds},
    record::Record,
    serve::{
        client,
        config::Permission,
        wire::{Request, Welcome},
    },
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::{Nanos, Pid};
use std::process::ExitStatus;

/// Room for this many MPI processes at once, or four for each CPU. More takes longer to set up.
const PROCESSES: u32 = 320;

pub(super) enum Observer {
    Agent,
    Embedded(Box<Engine>),
    /// This is a login node, and the ranks will be on nodes with agents.
    Elsewhere,
}

impl Observer {
    /// `for_another` says that the command will run as another user than this process does.
    pub(super) fn choose(exact: bool, for_another: bool, cluster: &Cluster) -> Result<Self> {
        let privilege = features::require_privilege();
        let welcome = match client::ask_if_there::<Welcome>(&Request::Hello) {
            Err(error) if privilege.is_ok() => {
                tracing::warn!("measuring without the agent: {error:#}");
                None
            }
            answer => answer?.filter(|welcome| welcome.watches_caller),
        };
        // The agent goes by the user that the ranks run as.
        let is_allowed =
            |it: &Welcome| !exact || it.permissions.contains(&Permission::Probes) && !for_another;
        if welcome.as_ref().is_some_and(is_allowed) {
            return Ok(Self::Agent);
        }
        if privilege.is_err() {
            ensure!(
                welcome.is_none(),
                "the operator does not allow you call probes: leave out --exact, or ask to be in a group under `allow.probes`"
            );
            if cluster.is_login_node() {
                return Ok(Self::Elsewhere);
            }
        }
        privilege.context("no agent watches this process")?;
        let treatment =
            Treatment { exact, refusal: None, budget: FULL_BUDGET, most_processes: usize::MAX };
        let engine = Engine::start(Options {
            tree_root: Some(Pid(std::process::id())),
            processes: PROCESSES,
            reading_interval: Nanos::millis(1000),
            policy: Box::new(move |_| treatment.clone()),
        })?;
        if exact {
            engine.workshop.probe_cost()?;
        }
        Ok(Self::Embedded(Box::new(engine)))
    }

    /// Waits for the command to end. A failure to measure it ends nothing, and is given beside its status.
    pub(super) fn wait(
        &mut self,
        signals: &mut Signals,
        command: u32,
    ) -> Result<(ExitStatus, Result<()>)> {
        let mut health = Ok(());
        if let Self::Embedded(_) = self {
            kernel::hurry();
        }
        loop {
            while let Self::Embedded(engine) = self
                && health.is_ok()
            {
                match engine.work(Some(signals.fd()), None) {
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
    pub(super) fn record(&mut self, tag: &RunTag) -> Result<Record> {
        match self {
            Self::Elsewhere => Ok(Record::default()),
            Self::Agent => client::ask(&Request::Run(tag.id.clone())),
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
        if let Self::Embedded(engine) = self {
            engine.abandon();
        }
    }
}
