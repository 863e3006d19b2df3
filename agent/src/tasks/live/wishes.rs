//! What a user asks of a run while it goes on.

use super::{
    Runner,
    remote::{Answer, Request, Wish},
};
use crate::tasks::{
    graph::Place,
    link::Heard,
    model::{Mode, TaskId},
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::units::Nanos;

impl Runner<'_> {
    fn is_cpus(&self, mode: &Mode) -> bool {
        matches!(self.graph.places[mode.resource], Place::Cpus(_))
    }

    /// Stops a command, which from then on can only go on with CPUs.
    fn interrupt(&mut self, now: Nanos, id: TaskId) -> Result<()> {
        let Some(mode) = self.conductor.mode(id) else { return Ok(()) };
        ensure!(self.is_cpus(&mode), "it is running on a device, which it would keep");
        self.suspend(now, id);
        if !self.conductor.task(id).modes.iter().all(|it| self.is_cpus(it)) {
            self.conductor.confine(id, mode);
        }
        Ok(())
    }

    fn relocate(&mut self, now: Nanos, id: TaskId, name: &str) -> Result<()> {
        let resource = self.graph.resources.iter().position(|it| it.name == name);
        let (resource, modes) = (
            resource.with_context(|| format!("there is no resource {name:?}"))?,
            &self.graph.tasks[id].modes,
        );
        let like = modes
            .iter()
            .find(|it| it.resource == resource)
            .or(modes.iter().find(|it| self.is_cpus(it)));
        let mode = like.map(|it| Mode { resource, ..*it }).filter(|it| self.is_cpus(it));
        let mode = mode.context("only a task on CPUs can be moved, and only to CPUs")?;
        ensure!(
            mode.width <= self.graph.resources[resource].units,
            "{name:?} has fewer than its {} CPUs",
            mode.width
        );
        self.interrupt(now, id)?;
        self.conductor.confine(id, mode);
        Ok(())
    }

    fn grant(&mut self, now: Nanos, name: &str, wish: &Wish) -> Result<()> {
        if self.graph.members().any(|it| it.spec.id == name) {
            let (Wish::Resize(size), Some((pool, _))) = (wish, &mut self.pool) else {
                bail!("a malleable task can only be resized")
            };
            return pool.wish(name, *size);
        }
        let is_it = |id: &TaskId| {
            self.graph.tasks[*id].name == name
                && matches!(self.graph.works[*id], super::Work::Command(_))
        };
        let id = (0..self.graph.tasks.len()).find(is_it).context("the graph has no such task")?;
        ensure!(self.conductor.is_open(id), "it has ended");
        match wish {
            Wish::Suspend => self.interrupt(now, id).map(|()| self.conductor.hold(id, true))?,
            Wish::Resume => self.conductor.hold(id, false),
            Wish::Move(resource) => self.relocate(now, id, resource)?,
            Wish::Delegate => {
                let process = self.processes.get_mut(&id).context("it has not started")?;
                process.delegates = true;
                self.deeds.give_up(process.pid);
                self.deeds.settle();
            }
            Wish::Resize(_) => bail!("only a task with a `lib` can be resized"),
        }
        Ok(())
    }

    pub(super) fn hear_caller(&mut self, now: Nanos, link: usize, heard: Heard) {
        let Some((link, _)) = self.callers.remove(&link) else { return };
        let Ok(bytes) = heard else { return };
        let request = serde_json::from_slice::<Request>(&bytes)
            .context("the run is of another version of Ballast");
        match request.and_then(|it| {
            self.grant(now, &it.0, &it.1).with_context(|| format!("task {:?}", it.0)).map(|()| it)
        }) {
            Ok((name, Wish::Resize(Some(size)))) => {
                _ = self.callers.insert(link.id, (link, Some((name, size, now))));
            }
            answer => {
                link.send(&answer.map(drop).map_err(|it| format!("{it:#}")));
                // It stays until it has read that, even if the run ends now.
                self.callers.insert(link.id, (link, None));
            }
        }
    }

    /// Tells those who wait for a resize how that went, once it has.
    pub(super) fn answer_waiters(&mut self, now: Nanos) {
        let Some((pool, _)) = &self.pool else { return };
        for (link, wait) in self.callers.values_mut() {
            if let Some(verdict) = wait
                .as_ref()
                .and_then(|(name, size, since)| pool.verdict(name, *size, now - *since))
            {
                let answer: Answer = verdict.map_err(|it| it.to_string());
                link.send(&answer);
                *wait = None;
            }
        }
    }
}
