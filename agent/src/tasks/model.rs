//! The one task model: resources of interchangeable units, and tasks that take some units of one.
//!
//! A task depends only on tasks with lower ids, so the order of ids is one in which all can run.

use ballast_common::units::Nanos;
use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

/// A task's position among those of its run.
pub(crate) type TaskId = usize;
/// A resource's position among those of its run.
pub(crate) type ResourceId = usize;

/// The most tasks in one graph.
pub(crate) const MAX_TASKS: usize = 200_000;
/// The most resources in one graph.
pub(crate) const MAX_RESOURCES: usize = 1024;
/// The longest time that a file may state, about 116 days.
const MAX_SECONDS: f64 = 1e7;
/// What a task is taken to need when nothing is known of it.
pub(crate) const GUESS: Nanos = Nanos::millis(1000);

/// A set of CPUs, a pool of ranks, or a device, which is one unit.
#[derive(Clone, Debug)]
pub(crate) struct Resource {
    pub(crate) name: String,
    pub(crate) units: u32,
    /// What all of it draws, from the start of a run until its own last task ends.
    pub(crate) idle_watts: f64,
}

/// What a whole task costs. Each stay on a resource pays `init` and `fini` anew.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) init: Nanos,
    pub(crate) compute: Nanos,
    pub(crate) fini: Nanos,
    /// Beyond the idle power.
    pub(crate) joules: f64,
}

/// One way to run a task.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mode {
    pub(crate) resource: ResourceId,
    /// How many units it takes.
    pub(crate) width: u32,
    pub(crate) cost: Cost,
}

#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) name: String,
    /// The size of its problem, by which Sched tells profiles apart.
    pub(crate) size: u64,
    /// The equal steps of its work, at least one. It can stop after each, and go on elsewhere.
    pub(crate) checkpoints: u32,
    pub(crate) after: Vec<TaskId>,
    /// It starts no sooner.
    pub(crate) arrival: Nanos,
    /// At least one, and at most one for each resource.
    pub(crate) modes: Arc<[Mode]>,
    /// Whether its costs are a [`GUESS`].
    pub(crate) is_guess: bool,
}

/// Tasks that become known together.
#[derive(Clone, Debug)]
pub(crate) struct Application {
    pub(crate) at: Nanos,
    pub(crate) tasks: Vec<Task>,
}

/// All that there is to simulate.
#[derive(Clone, Debug)]
pub(crate) struct Workload {
    pub(crate) resources: Vec<Resource>,
    /// In order of time. Ids count on from one to the next.
    pub(crate) applications: Vec<Application>,
}

impl Task {
    /// The time of so many `steps`, rounded up so that no split is a gain in itself.
    pub(crate) fn compute(&self, mode: usize, steps: u32) -> Nanos {
        let whole = self.modes[mode].cost.compute;
        if steps == self.checkpoints {
            return whole;
        }
        let part = (u128::from(whole.0) * u128::from(steps)).div_ceil(self.checkpoints.into());
        Nanos(part.try_into().unwrap_or(u64::MAX))
    }

    /// How many whole steps fit into `time`.
    pub(crate) fn steps_within(&self, mode: usize, time: Nanos) -> u32 {
        let steps = (u128::from(time.0) * u128::from(self.checkpoints))
            .checked_div(self.modes[mode].cost.compute.0.into());
        steps.and_then(|it| it.try_into().ok()).unwrap_or(u32::MAX).min(self.checkpoints)
    }

    /// A stay of so many `steps`. It is never empty, so a task starts after what it waits for.
    pub(crate) fn stay(&self, mode: usize, steps: u32) -> Nanos {
        let cost = &self.modes[mode].cost;
        (cost.init + self.compute(mode, steps) + cost.fini).max(Nanos(1))
    }

    pub(crate) fn joules(&self, mode: usize, steps: u32) -> f64 {
        self.modes[mode].cost.joules * f64::from(steps) / f64::from(self.checkpoints)
    }
}

/// A time that a file states in seconds.
pub(crate) fn seconds(value: f64) -> anyhow::Result<Nanos> {
    anyhow::ensure!(
        (0.0..=MAX_SECONDS).contains(&value),
        "{value} is not a time from 0 to {MAX_SECONDS} seconds"
    );
    Ok(Nanos::millis(1000).scaled(value))
}

/// Orders nodes so that each follows those that it is `after`, and otherwise as they are. The error
/// is a cycle, in which each node waits for the next.
pub(crate) fn in_order(after: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let mut unmet: Vec<_> = after.iter().map(Vec::len).collect();
    let followers = followers(after.iter().map(Vec::as_slice));
    let mut free: BinaryHeap<_> =
        (0..after.len()).filter(|it| unmet[*it] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(node)) = free.pop() {
        order.push(node);
        for &follower in &followers[node] {
            unmet[follower] -= 1;
            free.extend((unmet[follower] == 0).then_some(Reverse(follower)));
        }
    }
    let next = |node: &usize| after[*node].iter().copied().find(|it| unmet[*it] > 0);
    // A walk as long as the graph has left every path that only leads to a cycle.
    let inside = std::iter::successors(unmet.iter().position(|it| *it > 0), next).nth(after.len());
    let Some(first) = inside else { return Ok(order) };
    let rest = std::iter::successors(next(&first), next).take_while(|it| *it != first);
    Err([first].into_iter().chain(rest).collect())
}

/// For each node, those that wait for it.
pub(crate) fn followers<'a>(after: impl ExactSizeIterator<Item = &'a [usize]>) -> Vec<Vec<usize>> {
    let mut followers = vec![Vec::new(); after.len()];
    for (node, after) in after.enumerate() {
        for it in after {
            followers[*it].push(node);
        }
    }
    followers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_named_without_what_leads_to_it() {
        assert_eq!(in_order(&[vec![2], vec![], vec![1]]), Ok(vec![1, 2, 0]));
        let mut cycle = in_order(&[vec![1], vec![2], vec![4, 3], vec![1], vec![]]).unwrap_err();
        cycle.sort_unstable();
        assert_eq!(cycle, [1, 2, 3]);
        assert_eq!(in_order(&[vec![0]]), Err(vec![0]));
    }
}
