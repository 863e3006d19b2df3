//! A time before which no plan can end, whether it splits tasks or not.
//!
//! It is the larger of the longest path and a bound by work. For any weights of the resources that
//! add up to one, the busiest has at least the weighted mean of the work, and each task adds at least
//! its cheapest weighted time. Tasks that cannot start before some time put all that after it.

use super::{Job, Problem, draft::least};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::cmp::Reverse;

/// How many modes may be looked at in the search for good weights.
const EFFORT: usize = 2_000_000;
const MAX_ROUNDS: usize = 200;

pub(crate) struct Bound {
    pub(crate) end: Nanos,
    /// What a second of each whole resource is worth.
    weights: Vec<f64>,
}

/// The share of a whole resource's time that a job takes in `mode`.
fn load(problem: &Problem, job: &Job, mode: usize) -> f64 {
    let it = &job.task.modes[mode];
    job.length(mode).0 as f64 * f64::from(it.width)
        / f64::from(problem.resources[it.resource].units)
}

fn cheapest(problem: &Problem, job: &Job, weights: &[f64]) -> usize {
    let modes = &job.task.modes;
    least(0..modes.len(), |it| weights[modes[*it].resource] * load(problem, job, *it))
}

impl Bound {
    pub(crate) fn of(problem: &Problem) -> Self {
        let jobs = &problem.jobs;
        let (mut starts, mut ends) = (Vec::new(), Vec::<Nanos>::new());
        for job in jobs {
            let start = job.after.iter().map(|it| ends[*it]).fold(job.ready, Nanos::max);
            starts.push(start);
            ends.push(start + job.length(job.fastest()));
        }
        let path = ends.into_iter().max().unwrap_or(problem.now);
        let latest_first = (0..jobs.len()).sorted_by_key(|it| Reverse(starts[*it])).collect_vec();
        let units: u32 = problem.resources.iter().map(|it| it.units).sum();
        let mut weights =
            problem.resources.iter().map(|it| f64::from(it.units) / f64::from(units)).collect_vec();
        let mut best = Self { end: Nanos::ZERO, weights: weights.clone() };
        let rounds = if weights.len() > 1 { EFFORT / problem.size().max(1) } else { 1 };
        for round in 0..rounds.clamp(1, MAX_ROUNDS) {
            let placed = latest_first.iter().map(|&job| {
                let mode = cheapest(problem, &jobs[job], &weights);
                (starts[job], jobs[job].task.modes[mode].resource, load(problem, &jobs[job], mode))
            });
            let (placed, mut work) = (placed.collect_vec(), 0.0);
            let ends = placed.iter().map(|&(start, resource, load)| {
                work += weights[resource] * load;
                // Sums of floats may be a little high.
                start + Nanos(1).scaled(work * (1.0 - 1e-10) - 0.5)
            });
            let Some((last, end)) = ends.enumerate().max_by_key(|it| it.1) else { break };
            if end > best.end {
                best = Self { end, weights: weights.clone() };
            }
            // A resource that gets more than its share becomes dearer.
            let mut loads = vec![0.0; weights.len()];
            placed[..=last].iter().for_each(|it| loads[it.1] += it.2);
            let most = loads.iter().copied().fold(1.0, f64::max);
            let pace = 1.0 / (1.0 + round as f64 / 4.0);
            weights.iter_mut().zip(loads).for_each(|(it, load)| *it *= (pace * load / most).exp());
            let sum: f64 = weights.iter().sum();
            for it in &mut weights {
                *it /= sum;
            }
        }
        Self { end: best.end.max(path), ..best }
    }

    /// The mode in which a job wastes least of what is scarce.
    pub(super) fn thriftiest(&self, problem: &Problem, job: &Job) -> usize {
        cheapest(problem, job, &self.weights)
    }
}
