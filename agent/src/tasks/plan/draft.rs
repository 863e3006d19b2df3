//! A plan in the making. Every algorithm places tasks through this, so none can break a dependency,
//! overfill a resource or use one that a task cannot run on.

use super::{Job, Part, Plan, Problem, lane::Lane, names::Variant};
use crate::tasks::model::{Mode, ResourceId};
use ballast_common::units::Nanos;

/// Where a job could go: in one part, or in two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub(super) early: Option<Part>,
    pub(super) last: Part,
}

impl Choice {
    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        self.early.iter().chain([&self.last])
    }
}

pub(super) struct Draft<'a> {
    pub(super) problem: &'a Problem<'a>,
    pub(super) variant: Variant,
    /// Whether a part may go into a gap before parts that were placed earlier.
    inserts: bool,
    blank: Vec<Lane>,
    lanes: Vec<Lane>,
    /// When each job that has been placed ends.
    ends: Vec<Nanos>,
    parts: Vec<Part>,
    pub(super) end: Nanos,
    pub(super) joules: f64,
}

impl<'a> Draft<'a> {
    pub(super) fn new(problem: &'a Problem, variant: Variant, inserts: bool) -> Self {
        let now = problem.now;
        let mut blank: Vec<_> =
            problem.resources.iter().map(|it| Lane::new(now, it.units)).collect();
        for busy in &problem.busy {
            blank[busy.resource].take(now, busy.until, busy.width);
        }
        let (lanes, ends) = (blank.clone(), vec![now; problem.jobs.len()]);
        let parts = Vec::new();
        let mut draft =
            Self { problem, variant, inserts, blank, lanes, ends, parts, end: now, joules: 0.0 };
        draft.clear();
        draft
    }

    pub(super) fn clear(&mut self) {
        self.lanes.iter_mut().zip(&self.blank).for_each(|(lane, blank)| lane.reset(blank));
        self.parts.clear();
        (self.end, self.joules) = (self.lane_ends().max().unwrap_or(self.problem.now), 0.0);
    }

    pub(super) fn lane_ends(&self) -> impl Iterator<Item = Nanos> + Clone {
        self.lanes.iter().map(Lane::end)
    }

    pub(super) fn job_ends(&self) -> &[Nanos] {
        &self.ends
    }

    pub(super) fn mode(&self, part: &Part) -> &'a Mode {
        &self.problem.jobs[part.job].task.modes[part.mode]
    }

    /// When a job can start, once all that it waits for is placed.
    pub(super) fn ready(&self, job: usize) -> Nanos {
        let Job { ready, after, .. } = &self.problem.jobs[job];
        after.iter().map(|it| self.ends[*it]).fold(*ready, Nanos::max)
    }

    /// The earliest place for the steps `from` one checkpoint `to` another.
    pub(super) fn part(&self, job: usize, mode: usize, [from, to]: [u32; 2], ready: Nanos) -> Part {
        let it = &self.problem.jobs[job];
        let Mode { resource, width, .. } = it.task.modes[mode];
        let lane = &self.lanes[resource];
        let at = |start, length, goes_on| Part {
            job,
            mode,
            from,
            to,
            start,
            end: start + length,
            goes_on,
        };
        if it.running == Some(mode) && from == it.from {
            let length = it.task.compute(mode, to - from);
            if lane.fit(ready, length, width) == ready {
                return at(ready, length, true);
            }
        }
        let length = it.task.stay(mode, to - from);
        let ready = if self.inserts { ready } else { ready.max(lane.last_start) };
        at(lane.fit(ready, length, width), length, false)
    }

    /// All that is left of a job, in one part.
    pub(super) fn whole(&self, job: usize, mode: usize, ready: Nanos) -> Choice {
        let it = &self.problem.jobs[job];
        Choice { early: None, last: self.part(job, mode, [it.from, it.task.checkpoints], ready) }
    }

    /// The same, in each of its modes.
    pub(super) fn wholes(&self, job: usize) -> impl Iterator<Item = Choice> {
        let ready = self.ready(job);
        (0..self.problem.jobs[job].task.modes.len()).map(move |mode| self.whole(job, mode, ready))
    }

    /// What the algorithms keep low: the time of the end, or the energy that the plan grows by.
    pub(super) fn price(&self, choice: &Choice) -> f64 {
        if !self.variant.energy {
            return choice.last.end.0 as f64;
        }
        let idle = |part: &Part| {
            let resource = self.mode(part).resource;
            (part.end - self.lanes[resource].end()).seconds() * self.idle_watts(resource)
        };
        // The time settles ties, as where no power is known.
        choice.parts().map(|it| self.joules_of(it) + idle(it)).sum::<f64>()
            + choice.last.end.seconds() * 1e-6
    }

    fn idle_watts(&self, resource: ResourceId) -> f64 {
        self.problem.resources[resource].idle_watts
    }

    pub(super) fn joules_of(&self, part: &Part) -> f64 {
        self.problem.jobs[part.job].task.joules(part.mode, part.to - part.from)
    }

    /// The cheapest of some choices, of which there is one at least.
    pub(super) fn cheapest(&self, choices: impl IntoIterator<Item = Choice>) -> Choice {
        least(choices, |it| self.price(it))
    }

    /// Where `whole` has to wait, the job may work elsewhere meanwhile, for as many checkpoints as
    /// fit with their own start and end. That is taken if the job as a whole gains.
    pub(super) fn with_split(&self, whole: Choice) -> Choice {
        let Part { job, mode: target, from, to, start: free, .. } = whole.last;
        let (it, ready) = (&self.problem.jobs[job], self.ready(job));
        if !self.variant.migrating || to - from < 2 || free <= ready {
            return whole;
        }
        let split = |mode| {
            let first = self.part(job, mode, [from, from + 1], ready);
            let steps = (first.end <= free).then(|| {
                let fixed = first.end - it.task.compute(mode, 1);
                it.task.steps_within(mode, free - fixed).clamp(1, to - from - 1)
            })?;
            let early = self.part(job, mode, [from, from + steps], ready);
            Some(Choice {
                early: Some(early),
                last: self.part(job, target, [early.to, to], early.end),
            })
        };
        let others = (0..it.task.modes.len()).filter(|mode| *mode != target);
        self.cheapest([whole].into_iter().chain(others.filter_map(split)))
    }

    /// The cheapest way to run a job, with a move to its fastest resource where that is allowed.
    pub(super) fn best(&self, job: usize) -> Choice {
        let best = self.cheapest(self.wholes(job));
        if !self.variant.migrating {
            return best;
        }
        let fastest = self.whole(job, self.problem.jobs[job].fastest(), self.ready(job));
        self.cheapest([best, fastest].map(|it| self.with_split(it)))
    }

    pub(super) fn commit(&mut self, choice: &Choice) {
        for part in choice.parts() {
            let Mode { resource, width, .. } = *self.mode(part);
            self.lanes[resource].take(part.start, part.end, width);
            self.joules += self.joules_of(part);
            self.parts.push(*part);
        }
        self.ends[choice.last.job] = choice.last.end;
        self.end = self.end.max(choice.last.end);
    }

    pub(super) fn idle_joules(&self) -> f64 {
        let ends = self.lane_ends().enumerate();
        ends.map(|(resource, end)| (end - self.problem.now).seconds() * self.idle_watts(resource))
            .sum()
    }

    pub(super) fn plan(&self) -> Plan {
        let mut parts = self.parts.clone();
        parts.sort_by_key(|it| it.start);
        Plan { parts, end: self.end, joules: self.joules, idle_joules: self.idle_joules() }
    }
}

/// The first of `items`, of which there is one at least, with the least `key`.
pub(super) fn least<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> f64) -> T {
    let keyed = items.into_iter().map(|it| (key(&it), it));
    keyed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("every task has a mode").1
}
