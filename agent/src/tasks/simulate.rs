//! Drives the conductor with tasks that take just as long as their estimates.

use super::{
    conductor::{Action, Conductor, Settings},
    events::Log,
    history::History,
    model::{TaskId, Workload},
    plan::{Bound, Job, Problem},
};
use anyhow::{Result, ensure};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::{cmp::Reverse, collections::BinaryHeap};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    HasBegun,
    /// At this checkpoint, of the stay that began then.
    Leaves(u32, Nanos),
}

pub(crate) fn simulate(workload: &Workload, settings: &Settings, log: Log) -> Result<History> {
    let (required, count) = (settings.required_applications, workload.applications.len());
    ensure!(
        required <= count,
        "the planner is to wait for {required} applications, but there are only {count}"
    );
    let mut conductor = Conductor::new(workload.resources.clone(), settings.clone(), log);
    let mut coming = workload.applications.iter().peekable();
    let (mut now, mut events) = (Nanos::ZERO, BinaryHeap::<Reverse<(Nanos, Event, TaskId)>>::new());
    loop {
        let times =
            [events.peek().map(|it| it.0.0), coming.peek().map(|it| it.at), conductor.alarm()];
        let Some(next) = times.into_iter().flatten().min() else { break };
        now = now.max(next);
        while let Some(Reverse((_, event, id))) = events.peek().copied().filter(|it| it.0.0 <= now)
        {
            events.pop();
            match event {
                Event::HasBegun => conductor.started(now, id),
                // A stay that was cut short leaves its first event behind.
                Event::Leaves(to, start)
                    if conductor.stint(id).is_none_or(|it| (it.to, it.start) != (to, start)) => {}
                Event::Leaves(to, _) if to < conductor.task(id).checkpoints => {
                    conductor.suspended(now, id, Some(to));
                }
                Event::Leaves(..) => conductor.finished(now, id),
            }
        }
        while let Some(application) = coming.next_if(|it| it.at <= now) {
            conductor.register(now, application.tasks.clone());
        }
        for action in conductor.step(now) {
            let (Action::Start(id) | Action::Suspend(id)) = action;
            let (task, Some(stint)) = (conductor.task(id), conductor.stint(id)) else { continue };
            if let Action::Start(_) = action {
                events.push(Reverse((stint.reaches(task, stint.from), Event::HasBegun, id)));
            }
            events.push(Reverse((
                stint.leaves(task, stint.to),
                Event::Leaves(stint.to, stint.start),
                id,
            )));
        }
    }
    let (history, logged) = conductor.finish(now);
    logged.map(|()| history)
}

/// The makespan that no planner can beat, even one that knows what will come.
pub(crate) fn lower_bound(workload: &Workload, settings: &Settings) -> Nanos {
    let at =
        |position: usize| workload.applications.get(position).map(|it| it.at).unwrap_or_default();
    let (origin, gate) = (at(0), at(settings.required_applications.saturating_sub(1)));
    let tasks = workload
        .applications
        .iter()
        .flat_map(|it| it.tasks.iter().map(|task| (it.at.max(gate), task)));
    let jobs = tasks.enumerate().map(|(id, (at, task))| Job {
        id,
        task,
        from: 0,
        ready: at.max(task.arrival),
        after: task.after.clone(),
        running: None,
    });
    let problem = Problem {
        now: origin,
        resources: &workload.resources,
        busy: Vec::new(),
        jobs: jobs.collect_vec(),
    };
    Bound::of(&problem).end - origin
}

#[cfg(test)]
mod tests;
