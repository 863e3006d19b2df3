//! The planner: a pure function from the work that is left to a plan.

mod bound;
mod draft;
mod lane;
mod names;
mod rules;
mod search;

pub(crate) use bound::Bound;
pub(crate) use names::{Algorithm, Family};

use super::model::{self, Resource, ResourceId, Task, TaskId};
use ballast_common::units::Nanos;

/// What is left of a task.
#[derive(Clone, Debug)]
pub(crate) struct Job<'a> {
    pub(crate) id: TaskId,
    pub(crate) task: &'a Task,
    /// The checkpoint that it goes on from.
    pub(crate) from: u32,
    /// It starts no sooner. This is never in the past.
    pub(crate) ready: Nanos,
    /// Positions of earlier jobs.
    pub(crate) after: Vec<usize>,
    /// The mode that it runs in until it is ready, and can go on in at no cost.
    pub(crate) running: Option<usize>,
}

/// Units that a running task holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Busy {
    pub(crate) resource: ResourceId,
    pub(crate) width: u32,
    pub(crate) until: Nanos,
}

pub(crate) struct Problem<'a> {
    pub(crate) now: Nanos,
    pub(crate) resources: &'a [Resource],
    pub(crate) busy: Vec<Busy>,
    pub(crate) jobs: Vec<Job<'a>>,
}

/// One stay of a job on a resource, `from` one checkpoint `to` another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// Its position in the problem.
    pub(crate) job: usize,
    pub(crate) mode: usize,
    pub(crate) from: u32,
    pub(crate) to: u32,
    pub(crate) start: Nanos,
    pub(crate) end: Nanos,
    /// Whether it only lengthens the stay that is under way.
    pub(crate) goes_on: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// In order of their starts.
    pub(crate) parts: Vec<Part>,
    pub(crate) end: Nanos,
    pub(crate) joules: f64,
    pub(crate) idle_joules: f64,
}

/// The algorithms' parameters.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub(crate) seed: u64,
    /// Switching takes the fastest resource once the least load is this share of the greatest.
    pub(crate) ratio_higher: f64,
    /// It goes back to the earliest end below this share.
    pub(crate) ratio_lower: f64,
    pub(crate) kpb_share: f64,
    /// The chances that annealing takes a loss with, at its start and end.
    pub(crate) first_chance: f64,
    pub(crate) last_chance: f64,
    pub(crate) cooling: f64,
    /// Its tries for each job at each temperature.
    pub(crate) loops_factor: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            seed: 1,
            ratio_higher: 0.9,
            ratio_lower: 0.5,
            kpb_share: 0.5,
            first_chance: 0.4,
            last_chance: 0.02,
            cooling: 0.95,
            loops_factor: 16,
        }
    }
}

impl Job<'_> {
    /// The least time that it takes in `mode`.
    fn length(&self, mode: usize) -> Nanos {
        let steps = self.task.checkpoints - self.from;
        if self.running == Some(mode) {
            self.task.compute(mode, steps)
        } else {
            self.task.stay(mode, steps)
        }
    }

    fn fastest(&self) -> usize {
        draft::least(0..self.task.modes.len(), |it| self.length(*it).0 as f64)
    }
}

impl Problem<'_> {
    fn size(&self) -> usize {
        self.jobs.iter().map(|it| it.task.modes.len()).sum()
    }

    fn followers(&self) -> Vec<Vec<usize>> {
        model::followers(self.jobs.iter().map(|it| it.after.as_slice()))
    }
}

impl Algorithm {
    /// In a `hurry`, the default does not search.
    pub(crate) fn plan(self, problem: &Problem, tuning: &Tuning, hurry: bool) -> Plan {
        let Self { family, variant } = self;
        match family {
            _ if problem.jobs.is_empty() => rules::heft(problem, variant),
            Family::Best => search::best(problem, variant, tuning, hurry),
            Family::Genetic => search::genetic(problem, variant, tuning),
            Family::Annealing => search::annealing(problem, variant, tuning),
            Family::Heft => rules::heft(problem, variant),
            Family::MinMin | Family::MaxMin | Family::Sufferage | Family::ReMinMin => {
                rules::batch(problem, family, variant)
            }
            _ => rules::in_turn(problem, family, variant, tuning),
        }
    }
}
