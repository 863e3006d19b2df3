//! `ballast tasks serve`: the conductor, behind Sched's socket.
//!
//! A client is heard only about its own tasks. Whatever goes wrong with one ends its connection and
//! its tasks, and nothing else.

use super::{
    config::{Config, Interrupt},
    profiles::Profiles,
    protocol::{Client, FromClient, FromServer, Listed, MAX_OPEN_TASKS},
};
use crate::{
    report::words::plain,
    tasks::{
        conductor::{Action, Conductor, Settings},
        energy::Meter,
        events::Log,
        history::State,
        host::{self, Host, Occasion},
        link::{CLOSED, Inbox, Link, Socket},
        model::{Task, TaskId},
        report::Outcome,
    },
};
use anyhow::{Result, bail, ensure};
use ballast_common::units::{Nanos, Pid};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::Path,
    process::Command,
};

const TICK: Nanos = Nanos::millis(200);
/// After a signal, what clients have already said is still heard for this long.
const LAST_WORDS: Nanos = Nanos::millis(100);

struct Server<'a> {
    config: &'a Config,
    profiles: Profiles,
    conductor: Conductor,
    stops_by_timer: bool,
    /// Each with its open tasks.
    clients: BTreeMap<usize, (Client, BTreeSet<TaskId>)>,
    owners: Vec<usize>,
    /// A stay ends when its hook does: at this checkpoint, or for good.
    hooks: HashMap<Pid, (TaskId, Option<u32>)>,
}

impl Server<'_> {
    fn tell(&self, task: TaskId, message: &FromServer) {
        self.clients.get(&self.owners[task]).into_iter().for_each(|it| it.0.link.send(message));
    }

    fn register(&mut self, now: Nanos, client: usize, list: Vec<Listed>) -> Result<()> {
        let (first, open) = (self.owners.len(), self.clients[&client].1.len());
        ensure!(
            open + list.len() <= MAX_OPEN_TASKS,
            "it would have more than {MAX_OPEN_TASKS} open tasks"
        );
        let task = |Listed { name, size, checkpoints, resources, dependencies }| {
            // Clients list all that they can use, of which a node has some.
            let known = resources.iter().filter_map(|it| self.profiles.resource(it)).collect();
            Ok(Task {
                modes: self.profiles.modes(&name, size, known)?,
                name,
                size,
                checkpoints: checkpoints.get(),
                after: dependencies.iter().map(|it| first + it).collect(),
                arrival: now,
                is_guess: self.profiles.is_guessing(),
            })
        };
        let tasks = list.into_iter().map(task).collect::<Result<_>>()?;
        let ids = self.conductor.register(now, tasks);
        self.owners.resize(ids.end, client);
        if let Some((client, open)) = self.clients.get_mut(&client) {
            open.extend(ids.clone());
            client.link.send(&FromServer::Taskids { taskids: ids.collect() });
        }
        if self.config.computer_interrupt == Interrupt::GetProgress {
            for id in self.conductor.running().collect::<Vec<_>>() {
                self.conductor.log.write(
                    now,
                    "TASK_GETPROGRESS",
                    || serde_json::json!({ "id": id }),
                );
                self.tell(id, &FromServer::TaskProgress { id });
            }
        }
        Ok(())
    }

    fn end_stay(&mut self, now: Nanos, id: TaskId, checkpoint: Option<u32>) {
        match checkpoint {
            Some(_) => self.conductor.suspended(now, id, checkpoint),
            None => self.conductor.finished(now, id),
        }
    }

    /// Starts the hook for a stay that ends, if there is one.
    fn hook(&self, now: Nanos, id: TaskId) -> Option<Pid> {
        let (mut hook, resource) = (
            Command::new(self.config.resource_taskendhook.as_ref()?),
            self.conductor.mode(id)?.resource,
        );
        let about =
            |id| [self.conductor.task(id).name.clone(), self.conductor.task(id).size.to_string()];
        hook.arg(&self.profiles.resources[resource].name).args(about(id));
        if let Some((next, start)) = self.conductor.next_on(resource) {
            hook.args(about(next)).arg((start - now).to_string());
        }
        host::spawn(&mut hook, None).inspect_err(|error| tracing::warn!("{error:#}")).ok()
    }

    fn hear(&mut self, now: Nanos, client: usize, message: FromClient) -> Result<()> {
        if let Some(id) = message.id() {
            ensure!(
                self.owners.get(id) == Some(&client),
                "it spoke of task {id}, which is not its own"
            );
            // Its word may have crossed an abort, or a request for progress.
            let is_leaving = self.hooks.values().any(|it| it.0 == id);
            if !self.conductor.is_open(id) || is_leaving {
                return Ok(());
            }
        }
        let (id, checkpoint) = match message {
            FromClient::Tasklist { tasklist } => return self.register(now, client, tasklist),
            FromClient::Quit => {
                self.drop_client(now, client, "its client quit");
                return Ok(());
            }
            FromClient::TaskAbort { id } => {
                let skipped =
                    self.conductor.abort(now, id, State::Failed("its client gave it up".into()));
                for id in skipped.into_iter().chain([id]) {
                    self.clients.entry(client).and_modify(|it| _ = it.1.remove(&id));
                    self.tell(id, &FromServer::TaskAbort { id });
                }
                return Ok(());
            }
            FromClient::Progress { id, progress } => {
                self.conductor.progressed(now, id, progress);
                return Ok(());
            }
            FromClient::TaskStarted { id }
            | FromClient::TaskFinished { id }
            | FromClient::TaskSuspended { id, .. }
                if self.conductor.stint(id).is_none() =>
            {
                bail!("it spoke of task {id} as running, which it was not told to start")
            }
            FromClient::TaskStarted { id } => {
                self.conductor.started(now, id);
                return Ok(());
            }
            FromClient::TaskSuspended { id, progress } => (id, Some(progress)),
            FromClient::TaskFinished { id } => {
                self.clients.entry(client).and_modify(|it| _ = it.1.remove(&id));
                (id, None)
            }
        };
        match self.hook(now, id) {
            Some(pid) => _ = self.hooks.insert(pid, (id, checkpoint)),
            None => self.end_stay(now, id, checkpoint),
        }
        Ok(())
    }

    fn drop_client(&mut self, now: Nanos, client: usize, why: &str) {
        let Some((client, open)) = self.clients.remove(&client) else { return };
        client.link.send(&FromServer::Quit);
        for id in open {
            self.conductor.abort(now, id, State::Failed(why.into()));
        }
    }

    fn conduct(&mut self, now: Nanos) {
        for action in self.conductor.step(now) {
            match action {
                Action::Suspend(id) => self.tell(id, &FromServer::TaskSuspend { id }),
                Action::Start(id) => {
                    let Some((mode, stint)) = self.conductor.mode(id).zip(self.conductor.stint(id))
                    else {
                        continue;
                    };
                    let resource = self.profiles.resources[mode.resource].name.clone();
                    let (endprogress, onend) =
                        (!self.stops_by_timer).then(|| (stint.to, "suspend".into())).unzip();
                    self.tell(id, &FromServer::TaskStart { id, resource, endprogress, onend });
                }
            }
        }
        self.conductor.log.flush();
    }
}

/// Serves until a signal comes.
pub(crate) async fn serve(
    mut host: Host,
    path: &Path,
    config: &Config,
    settings: Settings,
    log: impl FnOnce() -> Result<Log>,
) -> Result<Outcome> {
    let (profiles, stops_by_timer) = (Profiles::new(config)?, settings.stops_by_timer);
    // A second server must not empty the log of the first.
    let (socket, mut inbox, mut meter) = (Socket::bind(path)?, Inbox::new(), Meter::find());
    let conductor = Conductor::new(profiles.resources.clone(), settings, log()?);
    let (clients, owners, hooks) = Default::default();
    let mut server = Server { config, profiles, conductor, stops_by_timer, clients, owners, hooks };
    tracing::info!("listening at {}", path.display());
    let (mut end, mut next_step) = (None, Nanos::ZERO);
    while end.is_none_or(|it| host.now() < it) {
        let (now, is_busy) = (host.now(), server.conductor.open_count() > 0);
        meter.read(is_busy);
        // What many clients say at once is planned for at once.
        let is_owed = now < next_step;
        if end.is_none() && !is_owed {
            server.conductor.review(now);
            server.conduct(now);
            let done = host.now();
            server.conductor.charge(now, done);
            next_step = done + (done - now).scaled(2.0).min(TICK);
        }

        let alarm = end.or(is_owed.then_some(next_step)).or(server
            .conductor
            .alarm()
            .into_iter()
            .chain(is_busy.then_some(now + TICK))
            .min());
        tokio::select! {
            stream = socket.accept() => {
                let link = inbox.link(stream, true);
                server.clients.insert(link.id, (Client::new(link), BTreeSet::new()));
            }
            (id, heard) = inbox.next() => {
                let Some((client, open)) = server.clients.get_mut(&id) else { continue };
                let is_loss = !open.is_empty() || !heard.as_ref().is_err_and(|it| it.to_string() == CLOSED);
                let heard = client.understand(heard).and_then(|it| it.map_or(Ok(()), |it| server.hear(host.now(), id, it)));
                if let Err(error) = heard {
                    let why = plain(&format!("client {id} was dropped: {error:#}"), 400);
                    if is_loss {
                        tracing::warn!("{why}");
                    }
                    server.drop_client(host.now(), id, &why);
                }
            }
            occasion = host.next(alarm) => match occasion {
                Occasion::Interrupt(_) => _ = end.get_or_insert(host.now() + LAST_WORDS),
                Occasion::Ended(pid, _) => {
                    if let Some((id, checkpoint)) = server.hooks.remove(&pid) {
                        server.end_stay(host.now(), id, checkpoint);
                    }
                }
                Occasion::Alarm => {}
            }
        }
    }
    drop(socket);
    server.conductor.log.mark(host.now(), "SCHEDULER_SIGNAL");
    let links = server.clients.into_values().map(|it| it.0.link);
    Link::close(links.inspect(|it| it.send(&FromServer::Quit))).await;
    host.end_all().await;
    let (history, logged) = server.conductor.finish(host.now());
    let mut outcome = Outcome::real(path, history, meter.total());
    outcome.notes.extend(server.profiles.note());
    outcome.trouble.extend(logged.err());
    Ok(outcome)
}
