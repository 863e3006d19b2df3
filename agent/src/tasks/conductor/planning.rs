//! When the conductor plans, what it asks of the planner, and how a plan becomes its queues.

use super::{Conductor, DRIFT, Entry, Need, Settings};
use crate::tasks::{
    events,
    model::{Mode, TaskId},
    plan::{Busy, Family, Job, Plan, Problem},
    stint::Stint,
};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::collections::HashMap;

impl Conductor {
    /// Asks for a new plan if events have overtaken this one, and a task waits beside idle units.
    pub(crate) fn review(&mut self, now: Nanos) {
        if self.owes_search && now >= self.calm_until {
            self.need = Need::Plan;
        }
        let is_late = |(id, stint): (&TaskId, &Stint)| stint.overrun(self.task(*id), now) > DRIFT;
        let could_start = |id: &TaskId| {
            let task = self.task(*id);
            task.arrival <= now && task.modes.iter().any(|it| it.width <= self.free[it.resource])
        };
        if now >= self.calm_until
            && (self.has_drifted || self.running.iter().any(is_late))
            && self.free.iter().any(|it| *it > 0)
            && self.ready.iter().any(could_start)
        {
            self.need = self.need.max(Need::QuickPlan);
        }
    }

    /// Notes the real time that planning took, so that reviews take a tenth of a CPU at most.
    pub(crate) fn charge(&mut self, start: Nanos, end: Nanos) {
        self.calm_until = self.calm_until.max(end + (end - start).scaled(9.0));
    }

    /// The work that is left. With `may_stop`, running tasks are free from their next checkpoint on.
    fn problem(&self, now: Nanos, may_stop: bool) -> Problem<'_> {
        let mut problem =
            Problem { now, resources: &self.history.resources, busy: Vec::new(), jobs: Vec::new() };
        // For each open task that will end: the job that it is, or the time at which it does.
        let mut places = HashMap::<TaskId, Result<usize, Nanos>>::with_capacity(self.open.len());
        'tasks: for &id in self.open.iter().filter(|it| !self.progress[**it].is_held) {
            let (task, from) = (self.task(id), self.progress[id].checkpoint);
            let mut job = Job {
                id,
                task,
                from,
                ready: task.arrival.max(now),
                after: Vec::new(),
                running: None,
            };
            if let Some(stint) = self.stint(id) {
                let is_free = may_stop && task.modes.len() > 1 && stint.is_last(task);
                job.from = if is_free { stint.next_checkpoint(task, now) } else { stint.to };
                job.ready = stint.expected_end(task, job.from, now);
                job.running = is_free.then_some(stint.mode);
                let Mode { resource, width, .. } = task.modes[stint.mode];
                problem.busy.push(Busy { resource, width, until: job.ready });
                if job.from == task.checkpoints {
                    places.insert(id, Err(job.ready));
                    continue;
                }
            }
            for before in task.after.iter().filter(|it| self.is_open(**it)) {
                match places.get(before) {
                    Some(Ok(position)) => job.after.push(*position),
                    Some(Err(end)) => job.ready = job.ready.max(*end),
                    None => continue 'tasks,
                }
            }
            places.insert(id, Ok(problem.jobs.len()));
            problem.jobs.push(job);
        }
        problem
    }

    pub(crate) fn plan_if_due(&mut self, now: Nanos) {
        if self.need == Need::Nothing || self.applications < self.settings.required_applications {
            return;
        }
        let Settings { algorithm, tuning, .. } = &self.settings;
        let is_guessing = self.open.iter().any(|it| self.task(*it).is_guess);
        // In a rush of arrivals, the search waits for a calm moment.
        let is_rushed = self.need == Need::Plan && now < self.calm_until && !is_guessing;
        let hurry = self.need == Need::QuickPlan || is_guessing || is_rushed;
        self.owes_search = is_rushed || self.owes_search && hurry;
        let may_stop = algorithm.variant.dynamic && !(hurry && algorithm.family == Family::Best);
        let problem = self.problem(now, may_stop);
        let plan = algorithm.plan(&problem, tuning, hurry);
        let schedule = self.log.is_open().then(|| events::schedule(&problem, &plan));
        let jobs = problem.jobs.iter().map(|it| (it.id, it.running.map(|_| it.from))).collect_vec();
        self.log.schedule(now, schedule);
        (self.need, self.has_drifted, self.is_guessing) = (Need::Nothing, false, is_guessing);
        self.expected_end = (!is_guessing).then_some(plan.end);
        self.follow(&plan, &jobs);
    }

    /// `jobs` has each job's task, and the checkpoint at which it is free if it runs.
    fn follow(&mut self, plan: &Plan, jobs: &[(TaskId, Option<u32>)]) {
        for entry in self.queues.iter_mut().flat_map(|it| it.drain(..)) {
            self.progress[entry.task].queued = 0;
        }
        let mut stops = jobs.iter().map(|it| it.1).collect_vec();
        let mut planned = vec![None; jobs.len()];
        for part in plan.parts.iter().rev() {
            let task = jobs[part.job].0;
            let end = planned[part.job].map_or(part.end, |[_, end]: [Nanos; 2]| end);
            planned[part.job] = Some([part.start, end]);
            if part.goes_on {
                stops[part.job] = Some(part.to);
            } else {
                self.progress[task].queued += 1;
                let entry = Entry { task, part: *part, turn: self.progress[task].queued };
                self.queues[self.history.tasks[task].modes[part.mode].resource].push_front(entry);
            }
        }
        for ((&(id, _), stop), planned) in jobs.iter().zip(stops).zip(planned) {
            if let Some((stint, stop)) = self.running.get_mut(&id).zip(stop) {
                stint.stop_at(&self.history.tasks[id], stop);
            }
            let fate = &mut self.history.fates[id];
            fate.planned =
                fate.planned.or(planned.filter(|_| !self.is_guessing && fate.started.is_none()));
        }
    }
}
