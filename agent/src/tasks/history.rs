//! What happened in a run, real or simulated. Every report is made from this.

use super::{
    model::{Resource, ResourceId, Task, TaskId},
    plan::Algorithm,
};
use ballast_common::units::Nanos;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Open,
    Done,
    /// With the cause.
    Failed(String),
    /// It never started.
    Skipped,
    Interrupted,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Fate {
    pub(crate) state: State,
    pub(crate) added: Nanos,
    pub(crate) started: Option<Nanos>,
    pub(crate) ended: Option<Nanos>,
    /// Its start and end in the first plan that had it and no guesses.
    pub(crate) planned: Option<[Nanos; 2]>,
}

/// A time that a task spent on some units of a resource.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stay {
    pub(crate) task: TaskId,
    pub(crate) resource: ResourceId,
    pub(crate) width: u32,
    pub(crate) start: Nanos,
    pub(crate) end: Nanos,
    /// By the model.
    pub(crate) joules: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct History {
    pub(crate) algorithm: Algorithm,
    pub(crate) resources: Vec<Resource>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) fates: Vec<Fate>,
    pub(crate) stays: Vec<Stay>,
}

impl History {
    pub(super) fn new(resources: Vec<Resource>, algorithm: Algorithm) -> Self {
        Self { algorithm, resources, tasks: Vec::new(), fates: Vec::new(), stays: Vec::new() }
    }

    /// When the first task became known. Reports count from then.
    pub(crate) fn origin(&self) -> Nanos {
        self.fates.first().map(|it| it.added).unwrap_or_default()
    }

    pub(crate) fn makespan(&self) -> Nanos {
        self.stays.iter().map(|it| it.end).max().unwrap_or_default() - self.origin()
    }

    /// The makespan that was first planned, if every task was in a plan.
    pub(crate) fn planned_makespan(&self) -> Option<Nanos> {
        let ends = self.fates.iter().map(|it| Some(it.planned?[1]));
        Some(ends.collect::<Option<Vec<_>>>()?.into_iter().max()? - self.origin())
    }

    /// By the model: what the tasks use, and what each resource draws until its last task ends.
    pub(crate) fn joules(&self) -> [f64; 2] {
        let mut ends = vec![Nanos::ZERO; self.resources.len()];
        self.stays.iter().for_each(|it| ends[it.resource] = ends[it.resource].max(it.end));
        let idle = self
            .resources
            .iter()
            .zip(ends)
            .map(|(it, end)| it.idle_watts * (end - self.origin()).seconds());
        [self.stays.iter().fold(0.0, |sum, it| sum + it.joules), idle.sum()]
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.fates.iter().all(|it| it.state == State::Done)
    }
}
