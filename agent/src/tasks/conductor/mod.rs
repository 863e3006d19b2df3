//! Follows the plan, and plans anew when there is cause. The simulator, the runner and the server
//! all tell it what has happened, and do what it says. It reads no clock and starts nothing.
//!
//! Each resource starts its parts in the planned order, as soon as they are ready and fit. With
//! true estimates, no part then starts later than planned.

mod planning;

use super::{
    events::Log,
    history::{Fate, History, State, Stay},
    model::{Mode, Resource, ResourceId, Task, TaskId},
    plan::{Algorithm, Part, Tuning},
    stint::Stint,
};
use ballast_common::units::Nanos;

use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::Arc,
};

/// A stay whose length is off by this share makes the plan stale.
const DRIFT: f64 = 0.05;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) algorithm: Algorithm,
    pub(crate) tuning: Tuning,
    /// Nothing is planned until so many applications have come.
    pub(crate) required_applications: usize,
    /// Whether tasks are told when to stop, and do not stop at a checkpoint by themselves.
    pub(crate) stops_by_timer: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    /// Start it, or go on with it, as [`Conductor::stint`] says.
    Start(TaskId),
    /// Stop it at its next checkpoint.
    Suspend(TaskId),
}

/// What is known of a task beyond its fate.
#[derive(Clone, Default)]
struct Progress {
    checkpoint: u32,
    /// How many of the tasks that it waits for have not ended.
    unmet: usize,
    followers: Vec<TaskId>,
    /// How many of its parts are in the queues.
    queued: u8,
    is_held: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    task: TaskId,
    part: Part,
    /// It is due when its task has so many parts left.
    turn: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Nothing,
    QuickPlan,
    Plan,
}

pub(crate) struct Conductor {
    settings: Settings,
    pub(crate) history: History,
    pub(crate) log: Log,
    progress: Vec<Progress>,
    open: BTreeSet<TaskId>,
    /// The open tasks that wait for no other, and are neither running nor held.
    ready: BTreeSet<TaskId>,
    running: BTreeMap<TaskId, Stint>,
    queues: Vec<VecDeque<Entry>>,
    free: Vec<u32>,
    applications: usize,
    need: Need,
    has_drifted: bool,
    /// Whether the plan rests on guesses, so that its order is not worth waiting for.
    is_guessing: bool,
    /// The next arrival that a resource waits for.
    arrival: Option<Nanos>,
    /// No review comes before then.
    calm_until: Nanos,
    owes_search: bool,
    /// When all that is known will end, if the plan can tell.
    pub(crate) expected_end: Option<Nanos>,
}

impl Conductor {
    pub(crate) fn new(resources: Vec<Resource>, settings: Settings, mut log: Log) -> Self {
        log.begin(&resources, &settings);
        Self {
            queues: vec![VecDeque::new(); resources.len()],
            free: resources.iter().map(|it| it.units).collect(),
            history: History::new(resources, settings.algorithm),
            settings,
            log,
            progress: Vec::new(),
            open: BTreeSet::new(),
            ready: BTreeSet::new(),
            running: BTreeMap::new(),
            applications: 0,
            need: Need::Nothing,
            has_drifted: false,
            is_guessing: false,
            arrival: None,
            calm_until: Nanos::ZERO,
            owes_search: false,
            expected_end: None,
        }
    }

    pub(crate) fn task(&self, id: TaskId) -> &Task {
        &self.history.tasks[id]
    }

    pub(crate) fn stint(&self, id: TaskId) -> Option<&Stint> {
        self.running.get(&id)
    }

    /// The mode of a task that is running.
    pub(crate) fn mode(&self, id: TaskId) -> Option<Mode> {
        self.stint(id).map(|it| self.task(id).modes[it.mode])
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = TaskId> {
        self.running.keys().copied()
    }

    pub(crate) fn is_open(&self, id: TaskId) -> bool {
        self.open.contains(&id)
    }

    pub(crate) fn open_count(&self) -> usize {
        self.open.len()
    }

    /// The next task that is planned on a resource, and when.
    pub(crate) fn next_on(&self, resource: ResourceId) -> Option<(TaskId, Nanos)> {
        self.queues[resource]
            .iter()
            .find(|it| self.is_open(it.task))
            .map(|it| (it.task, it.part.start))
    }

    /// Takes in an application, whose tasks wait only for each other, by the ids that they get.
    pub(crate) fn register(&mut self, now: Nanos, tasks: Vec<Task>) -> Range<TaskId> {
        let first = self.progress.len();
        for (id, task) in (first..).zip(tasks) {
            self.log.new_task(now, id, &task, &self.history.resources);
            task.after.iter().for_each(|it| self.progress[*it].followers.push(id));
            self.progress.push(Progress { unmet: task.after.len(), ..Progress::default() });
            self.history.tasks.push(task);
            self.history.fates.push(Fate { added: now, ..Fate::default() });
            self.open.insert(id);
            self.note_readiness(id);
        }
        (self.applications, self.need) = (self.applications + 1, Need::Plan);
        first..self.progress.len()
    }

    fn note_readiness(&mut self, id: TaskId) {
        let it = &self.progress[id];
        if it.unmet == 0 && !it.is_held && self.is_open(id) && !self.running.contains_key(&id) {
            self.ready.insert(id);
        } else {
            self.ready.remove(&id);
        }
    }

    /// A task that was to start has had to wait until now for its units.
    pub(crate) fn delayed(&mut self, now: Nanos, id: TaskId) {
        let Some(stint) = self.running.get_mut(&id) else { return };
        let started = &mut self.history.fates[id].started;
        *started = started.map(|it| if it == stint.start { now } else { it });
        stint.start = now;
        stint.pass(now, stint.from);
    }

    /// A running task has begun its work.
    pub(crate) fn started(&mut self, now: Nanos, id: TaskId) {
        let Some((mode, stint)) = self.mode(id).zip(self.running.get_mut(&id)) else { return };
        stint.pass(now, stint.from);
        let resource = &self.history.resources[mode.resource].name;
        self.log.write(now, "TASK_STARTED", || json!({ "id": id, "res": resource }));
    }

    /// A running task has told how far it is.
    pub(crate) fn progressed(&mut self, now: Nanos, id: TaskId, checkpoint: u32) {
        let Some(stint) = self.running.get_mut(&id) else { return };
        stint.pass(now, checkpoint);
        self.log.write(now, "TASK_GOTPROGRESS", || json!({ "id": id, "progress": checkpoint }));
    }

    /// Frees a task's resource, if it has one, and notes that it got to the checkpoint `reached`.
    fn leave(&mut self, now: Nanos, id: TaskId, reached: u32) {
        let Some(stint) = self.running.remove(&id) else { return };
        let task = &self.history.tasks[id];
        let (Mode { resource, width, .. }, steps) =
            (task.modes[stint.mode], reached.saturating_sub(stint.from).max(1));
        let pace = (now - stint.start).share_of(task.stay(stint.mode, steps));
        self.has_drifted |= (pace - 1.0).abs() > DRIFT;
        self.free[resource] += width;
        let joules = task.joules(stint.mode, steps) * pace;
        self.history.stays.push(Stay {
            task: id,
            resource,
            width,
            start: stint.start,
            end: now,
            joules,
        });
    }

    /// A running task has stopped. If it cannot tell its `checkpoint`, the time tells.
    pub(crate) fn suspended(&mut self, now: Nanos, id: TaskId, checkpoint: Option<u32>) {
        let Some(stint) = self.stint(id) else { return };
        let task = self.task(id);
        let checkpoint =
            checkpoint.unwrap_or(stint.next_checkpoint(task, now)).min(task.checkpoints - 1);
        self.log.write(now, "TASK_SUSPENDED", || json!({ "id": id, "progress": checkpoint }));
        self.leave(now, id, checkpoint);
        self.progress[id].checkpoint = checkpoint;
        if self.progress[id].queued == 0 {
            self.need = self.need.max(Need::QuickPlan);
        }
        self.note_readiness(id);
    }

    fn close(&mut self, now: Nanos, id: TaskId, state: State) {
        self.leave(now, id, self.task(id).checkpoints);
        self.open.remove(&id);
        self.ready.remove(&id);
        let fate = &mut self.history.fates[id];
        (fate.state, fate.ended) = (state, Some(now));
        self.log.end_task(now, id, fate);
    }

    pub(crate) fn finished(&mut self, now: Nanos, id: TaskId) {
        if self.is_open(id) {
            self.close(now, id, State::Done);
            for follower in std::mem::take(&mut self.progress[id].followers) {
                self.progress[follower].unmet -= 1;
                self.note_readiness(follower);
            }
        }
    }

    /// Ends a task in `state`, and gives those that can now never run.
    pub(crate) fn abort(&mut self, now: Nanos, id: TaskId, state: State) -> Vec<TaskId> {
        let (mut next, mut skipped) = (vec![(id, state)], Vec::new());
        while let Some((task, state)) = next.pop() {
            if self.is_open(task) {
                self.close(now, task, state);
                skipped.extend((task != id).then_some(task));
                next.extend(self.progress[task].followers.iter().map(|it| (*it, State::Skipped)));
            }
        }
        self.has_drifted = true;
        skipped
    }

    /// Keeps a task that is not running from starting, or lets it again.
    pub(crate) fn hold(&mut self, id: TaskId, is_held: bool) {
        (self.progress[id].is_held, self.need) = (is_held, self.need.max(Need::QuickPlan));
        self.note_readiness(id);
    }

    /// Leaves a task that is not running only this way to run.
    pub(crate) fn confine(&mut self, id: TaskId, mode: Mode) {
        (self.history.tasks[id].modes, self.need) =
            (Arc::new([mode]), self.need.max(Need::QuickPlan));
    }

    /// The position of the entry that a resource can start now.
    fn due(&mut self, now: Nanos, resource: ResourceId) -> Option<usize> {
        while self.queues[resource].front().is_some_and(|it| !self.is_open(it.task)) {
            self.queues[resource].pop_front();
        }
        let reach = if self.is_guessing { usize::MAX } else { 1 };
        let reach = if self.free[resource] == 0 || self.ready.is_empty() { 0 } else { reach };
        for (position, entry) in self.queues[resource].iter().take(reach).enumerate() {
            let task = &self.history.tasks[entry.task];
            if self.ready.contains(&entry.task) && self.progress[entry.task].queued == entry.turn {
                if task.arrival <= now {
                    return (task.modes[entry.part.mode].width <= self.free[resource])
                        .then_some(position);
                }
                self.arrival = self.arrival.into_iter().chain([task.arrival]).min();
            }
        }
        None
    }

    /// What is to be done now.
    pub(crate) fn step(&mut self, now: Nanos) -> Vec<Action> {
        self.plan_if_due(now);
        let mut actions = Vec::new();
        for (&id, stint) in &mut self.running {
            if stint.is_due(&self.history.tasks[id], now) {
                self.log.write(now, "TASK_SUSPEND", || json!({ "id": id }));
                actions.push(Action::Suspend(id));
            }
        }
        self.arrival = None;
        for resource in 0..self.queues.len() {
            while let Some(Entry { task: id, part, .. }) =
                self.due(now, resource).and_then(|it| self.queues[resource].remove(it))
            {
                let (task, progress) = (&self.history.tasks[id], &mut self.progress[id]);
                progress.queued -= 1;
                // A task that went further than it was asked to still takes one step here.
                let steps = [progress.checkpoint, part.to.max(progress.checkpoint + 1)];
                let stint = Stint::new(task, part.mode, steps, now, self.settings.stops_by_timer);
                self.log.start_task(now, id, &self.history.resources[resource], stint.to);
                self.free[resource] -= task.modes[part.mode].width;
                self.history.fates[id].started.get_or_insert(now);
                self.running.insert(id, stint);
                self.ready.remove(&id);
                actions.push(Action::Start(id));
            }
        }
        actions
    }

    /// When [`Self::step`] has something to do though nothing happens.
    pub(crate) fn alarm(&self) -> Option<Nanos> {
        self.running
            .iter()
            .filter_map(|(id, it)| it.alarm(self.task(*id)))
            .chain(self.arrival)
            .min()
    }

    /// Ends what is still open, and the log.
    pub(crate) fn finish(mut self, now: Nanos) -> (History, anyhow::Result<()>) {
        while let Some(&id) = self.open.first() {
            let has_begun = self.history.fates[id].started.is_some();
            self.close(now, id, if has_begun { State::Interrupted } else { State::Skipped });
        }
        (self.history, self.log.end(now))
    }
}
