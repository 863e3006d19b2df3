//! `ballast tasks run`: drives the conductor with real processes.
//!
//! The conductor counts units, and the runner knows which are free. A task that is to start may
//! have to wait for them, while malleable tasks give back what they hold beyond their least.

mod deeds;
mod process;
pub(crate) mod remote;
mod wishes;

pub(crate) use deeds::Give;

use super::{
    conductor::{Action, Conductor, Settings},
    energy::Meter,
    events::Log,
    graph::{Graph, Place, Work},
    history::State,
    host::{self, Host, Occasion},
    link::{Inbox, Link},
    model::{Mode, ResourceId, TaskId},
    pool::{News, Pool, launch},
    report::Outcome,
};
use crate::{
    cpus::CpuSet,
    report::words::{count, plain, time},
};
use anyhow::{Result, anyhow};
use ballast_common::units::{Nanos, Pid};
use deeds::Deeds;
use process::Process;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Write,
    process::ExitStatus,
};

/// How often the runner looks at young tasks, and at old ones.
const TICKS: [Nanos; 2] = [Nanos::millis(20), Nanos::millis(250)];
/// A pool whose launcher has ended gets this long to say who failed.
const LAST_WORDS: Nanos = Nanos::millis(200);
/// A pool gets this long to finalize MPI.
const FAREWELL: Nanos = Nanos::millis(20_000);

pub(crate) struct Options {
    /// All CPUs that the run may use.
    pub(crate) cpus: CpuSet,
    /// Those for a task on a device that has none of its own.
    pub(crate) shared_cpus: CpuSet,
    pub(crate) pool: launch::Options,
    pub(crate) is_quiet: bool,
    pub(crate) give: Give,
}

/// A task, the size that it is to have, and since when somebody waits for that.
type Wait = (String, u32, Nanos);

struct Runner<'a> {
    graph: &'a Graph,
    options: &'a Options,
    conductor: Conductor,
    /// Each resource's free units.
    free: Vec<BTreeSet<u32>>,
    /// The commands that wait for units.
    starting: Vec<TaskId>,
    processes: BTreeMap<TaskId, Process>,
    deeds: Deeds,
    /// With the resource that its ranks are.
    pool: Option<(Pool<'a>, ResourceId)>,
    /// Those who have connected.
    callers: HashMap<usize, (Link, Option<Wait>)>,
    /// When something last started.
    stirred: Nanos,
    /// Why the run ends early, and when.
    doom: Option<(anyhow::Error, Nanos)>,
}

impl Runner<'_> {
    fn say(&self, now: Nanos, name: &str, what: &str) {
        let (all, open) = (self.graph.tasks.len(), self.conductor.open_count());
        let left = self.conductor.expected_end.filter(|it| *it > now && open > 0);
        let left = left.map(|it| format!(" ({} to go)", time(it - now))).unwrap_or_default();
        let line = format!(
            "ballast: [{}/{all}] {} {}{left}\n",
            all - open,
            plain(name, 80),
            plain(what, 400)
        );
        if !self.options.is_quiet {
            drop(std::io::stderr().write_all(line.as_bytes()));
        }
    }

    /// The CPUs that some units of a resource are, if they are any.
    fn cpus(&self, resource: ResourceId, units: &[u32]) -> Option<CpuSet> {
        match &self.graph.places[resource] {
            Place::Cpus(cpus) => Some(
                cpus.iter().zip(0..).filter(|it| units.contains(&it.1)).map(|it| it.0).collect(),
            ),
            Place::Device { cpus, .. } => cpus.clone(),
            Place::Ranks => None,
        }
    }

    fn start(&mut self, now: Nanos, id: TaskId, Mode { resource, width, .. }: Mode) -> Result<()> {
        let (graph, Work::Command(command)) = (self.graph, &self.graph.works[id]) else {
            return Ok(());
        };
        let units: Vec<_> = self.free[resource].iter().copied().take(width as usize).collect();
        let (own, name, site) =
            (self.cpus(resource, &units), &graph.tasks[id].name, &graph.resources[resource].name);
        let (cpus, is_new) = (
            own.clone().unwrap_or(self.options.shared_cpus.clone()),
            !self.processes.contains_key(&id),
        );
        let mut process = if let Some(mut process) = self.processes.remove(&id) {
            // The table gives a process its first mask back.
            self.deeds.settle();
            process.go_on(cpus);
            process
        } else {
            let device = if let Place::Device { env, .. } = &graph.places[resource] {
                Some(env)
            } else {
                None
            };
            let more = [
                (remote::TASK_VARIABLE, name.clone()),
                ("BALLAST_RESOURCE", site.clone()),
                (remote::VARIABLE, std::process::id().to_string()),
            ];
            let device =
                device.into_iter().flatten().map(|(name, value)| (name.as_str(), value.clone()));
            Process::start(now, command, cpus, more.into_iter().chain(device))?
        };
        let place = own.as_ref().map(|it| format!(", {}", it.named())).unwrap_or_default();
        self.say(
            now,
            name,
            &format!("{} on {site}{place}", if is_new { "starts" } else { "goes on" }),
        );
        if let Some(it) = own.filter(|_| !process.delegates) {
            self.deeds.claim(now, process.pid, it);
        }
        for it in &units {
            self.free[resource].remove(it);
        }
        (process.units, self.stirred) = (Some((resource, units)), now);
        self.processes.insert(id, process);
        self.conductor.delayed(now, id);
        self.conductor.started(now, id);
        Ok(())
    }

    fn suspend(&mut self, now: Nanos, id: TaskId) {
        if self.starting.extract_if(.., |it| *it == id).count() > 0 {
            self.conductor.delayed(now, id);
        }
        if let Some(process) = self.processes.get_mut(&id)
            && let Some((resource, units)) = process.units.take()
        {
            process.stop();
            self.deeds.give_up(process.pid);
            self.free[resource].extend(units);
            self.say(now, &self.graph.tasks[id].name, "is suspended");
        }
        self.conductor.suspended(now, id, None);
    }

    fn close(&mut self, now: Nanos, id: TaskId, failure: Option<String>) {
        let name = &self.graph.tasks[id].name;
        self.starting.retain(|it| *it != id);
        if let Some(why) = failure {
            let skipped = self.conductor.abort(now, id, State::Failed(why.clone())).len();
            let more = if skipped > 0 {
                format!("; {} after it will not run", count(skipped, "task"))
            } else {
                String::new()
            };
            self.say(now, name, &format!("has failed: {why}{more}"));
        } else {
            self.conductor.finished(now, id);
            self.say(
                now,
                name,
                &format!(
                    "is done after {}",
                    time(now - self.conductor.history.fates[id].started.unwrap_or(now))
                ),
            );
        }
    }

    fn ended(&mut self, now: Nanos, pid: Pid, status: ExitStatus) {
        if self.pool.as_ref().is_some_and(|it| it.0.launcher == pid) {
            let error = anyhow!(
                "the pool's launcher has ended: {}",
                host::failure(status).unwrap_or("exit status 0".into())
            );
            self.doom.get_or_insert((error, now + LAST_WORDS));
        }
        let Some((id, process)) = self.processes.extract_if(.., |_, it| it.pid == pid).next()
        else {
            return;
        };
        self.deeds.forget(pid);
        process.units.into_iter().for_each(|(resource, units)| self.free[resource].extend(units));
        self.close(now, id, host::failure(status));
    }

    /// Gives whether the conductor has heard something new.
    fn tend_pool(&mut self, now: Nanos) -> bool {
        let Some((pool, resource)) = &mut self.pool else { return false };
        let (resource, mut has_news) = (*resource, false);
        let modes = self
            .starting
            .iter()
            .filter_map(|it| self.conductor.mode(*it))
            .filter(|it| it.resource == resource);
        // A gang that has ended may let others start, which should get its ranks first.
        if !pool.news.iter().any(|it| matches!(it, News::Finished(_) | News::Failed(..))) {
            pool.balance(now, &mut self.free[resource], modes.map(|it| it.width as usize).sum());
        }
        for news in std::mem::take(&mut pool.news) {
            match news {
                News::Started(id) => {
                    self.conductor.delayed(now, id);
                    self.conductor.started(now, id);
                    self.say(now, &self.graph.tasks[id].name, "starts");
                }
                News::Resized(name, size) => {
                    self.say(now, &name, &format!("now has {}", count(size as usize, "rank")));
                }
                News::Finished(id) => {
                    self.close(now, id, None);
                    has_news = true;
                }
                News::Failed(id, why) => {
                    if let Some(id) = id {
                        self.close(now, id, Some(why.clone()));
                    }
                    self.doom =
                        Some((anyhow!("the run ends with its pool: {}", plain(&why, 600)), now));
                    return false;
                }
            }
        }
        has_news
    }

    /// Does all that is due.
    fn conduct(&mut self, host: &Host) {
        let mut has_news = true;
        while has_news {
            let before = host.now();
            self.conductor.review(before);
            let (actions, now) = (self.conductor.step(before), host.now());
            self.conductor.charge(before, now);
            has_news = false;
            for action in actions {
                match (action, &mut self.pool) {
                    (Action::Start(id), Some((pool, _)))
                        if matches!(self.graph.works[id], Work::Gang { .. }) =>
                    {
                        pool.admit(id);
                    }
                    (Action::Start(id), _) => self.starting.push(id),
                    (Action::Suspend(id), _) => {
                        self.suspend(now, id);
                        has_news = true;
                    }
                }
            }
            for id in std::mem::take(&mut self.starting) {
                let Some(mode) = self
                    .conductor
                    .mode(id)
                    .filter(|it| it.width as usize <= self.free[it.resource].len())
                else {
                    self.starting.push(id);
                    continue;
                };
                if let Err(error) = self.start(host.now(), id, mode) {
                    self.close(now, id, Some(format!("{error:#}")));
                    has_news = true;
                }
            }
            has_news |= self.tend_pool(host.now());
        }
        let now = host.now();
        self.deeds.tick(now);
        self.processes.values_mut().for_each(|it| it.tick(now, &self.options.cpus));
        self.answer_waiters(now);
        self.conductor.log.flush();
    }
}

/// Ends with every process that it has started.
pub(crate) async fn run(
    mut host: Host,
    graph: &Graph,
    options: &Options,
    settings: Settings,
    log: Log,
) -> Result<Outcome> {
    let (mut inbox, mut pool) = (Inbox::new(), None);
    if let Some(id) = graph.works.iter().position(|it| matches!(it, Work::Gang { .. })) {
        let launched = launch::launch(&mut host, &mut inbox, graph, &options.pool).await;
        if launched.is_err() {
            host.end_all().await;
        }
        pool = Some((Pool::new(graph, launched?), graph.tasks[id].modes[0].resource));
    }
    let socket = remote::listen()
        .inspect_err(|error| tracing::warn!("tasks cannot be steered by hand: {error:#}"))
        .ok();
    let mut runner = Runner {
        graph,
        options,
        conductor: Conductor::new(
            graph.resources.clone(),
            Settings { stops_by_timer: true, ..settings },
            log,
        ),
        free: graph.resources.iter().map(|it| (0..it.units).collect()).collect(),
        starting: Vec::new(),
        processes: BTreeMap::new(),
        deeds: Deeds::new(options.give),
        pool,
        callers: HashMap::new(),
        stirred: Nanos::ZERO,
        doom: None,
    };
    let (mut meter, mut interrupt) = (Meter::find(), None);
    runner.conductor.register(Nanos::ZERO, graph.tasks.clone());
    // The first plan is made before the clock starts.
    runner.conductor.plan_if_due(Nanos::ZERO);
    host.restart_clock();
    while interrupt.is_none() {
        meter.read(true);
        runner.conduct(&host);
        let now = host.now();
        if runner.conductor.open_count() == 0 || runner.doom.as_ref().is_some_and(|it| it.1 <= now)
        {
            break;
        }
        let tick = now + (now - runner.stirred).clamp(TICKS[0], TICKS[1]);
        tokio::select! {
            biased;
            occasion = host.next(Some(runner.conductor.alarm().map_or(tick, |it| it.min(tick)))) => match occasion {
                Occasion::Interrupt(signal) => interrupt = Some(signal),
                Occasion::Ended(pid, status) => runner.ended(host.now(), pid, status),
                Occasion::Alarm => {}
            },
            (link, heard) = inbox.next() => match &mut runner.pool {
                Some((pool, resource)) if pool.has_link(link) => pool.hear(host.now(), link, heard, &mut runner.free[*resource]),
                _ => runner.hear_caller(host.now(), link, heard),
            },
            Some(stream) = async { Some(socket.as_ref()?.accept().await) } => {
                let link = inbox.link(stream, false);
                runner.callers.insert(link.id, (link, None));
            }
        }
    }
    let (end, joules) = (host.now(), meter.total());
    let Runner { conductor, pool, deeds, callers, doom, .. } = runner;
    drop(socket);
    Link::close(callers.into_values().map(|it| it.0)).await;
    if let Some((pool, _)) = pool.as_ref().filter(|_| interrupt.is_none() && doom.is_none()) {
        pool.quit();
        while matches!(host.next(Some(end + FAREWELL)).await, Occasion::Ended(pid, _) if pid != pool.launcher)
        {
        }
    }
    deeds.settle();
    host.end_all().await;
    let (mut history, logged) = conductor.finish(end);
    let (stays, accounts) = pool.map(|it| it.0.end(end)).unwrap_or_default();
    history.stays.retain(|it| matches!(graph.works[it.task], Work::Command(_)));
    history.stays.extend(stays);
    let mut outcome =
        Outcome { accounts, interrupt, ..Outcome::real(&graph.source.path, history, joules) };
    outcome.trouble.extend(doom.map(|it| it.0).into_iter().chain(logged.err()));
    Ok(outcome)
}
