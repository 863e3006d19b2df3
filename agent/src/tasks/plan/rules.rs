//! The heuristics that build a plan in one pass.

use super::{
    Plan, Problem, Tuning,
    draft::{Choice, Draft, least},
    names::{Family, Variant},
};
use crate::report::words::steps;
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::{cmp::Reverse, collections::BinaryHeap};

/// The batch heuristics choose among this many ready tasks, so their time grows with the graph's size.
const WINDOW: usize = 128;

/// Takes the tasks as they came, and picks a resource for each.
pub(super) fn in_turn(
    problem: &Problem,
    family: Family,
    variant: Variant,
    tuning: &Tuning,
) -> Plan {
    let mut draft = Draft::new(problem, variant, false);
    let (mut turn, mut is_level) = (0, false);
    for (job, it) in problem.jobs.iter().enumerate() {
        let effort = |choice: &Choice| {
            let part = &choice.last;
            if variant.energy { draft.joules_of(part) } else { (part.end - part.start).0 as f64 }
        };
        if family == Family::Switching {
            let loads = draft.lane_ends().map(|end| end - problem.now).minmax().into_option();
            let ratio = loads.map_or(0.0, |(least, most)| least.share_of(most));
            is_level = ratio > tuning.ratio_higher || is_level && ratio >= tuning.ratio_lower;
        }
        let choice = match family {
            Family::Linear => {
                let count = problem.resources.len();
                let resource = |it: &Choice| draft.mode(&it.last).resource;
                let next =
                    least(draft.wholes(job), |it| ((resource(it) + count - turn) % count) as f64);
                turn = (resource(&next) + 1) % count;
                draft.with_split(next)
            }
            Family::Olb => {
                let first = least(draft.wholes(job), |it| it.last.start.0 as f64);
                let moved = draft.with_split(draft.whole(job, it.fastest(), draft.ready(job)));
                draft.cheapest([first].into_iter().chain(moved.early.map(|_| moved)))
            }
            Family::Met => draft.with_split(least(draft.wholes(job), effort)),
            Family::Switching if is_level => draft.with_split(least(draft.wholes(job), effort)),
            Family::Kpb => {
                let sorted = draft.wholes(job).sorted_by(|a, b| effort(a).total_cmp(&effort(b)));
                let kept = steps(tuning.kpb_share, sorted.len()).max(1);
                draft.with_split(draft.cheapest(sorted.take(kept)))
            }
            Family::TestMigration
                if it.task.modes.len() > 1 && it.from < it.task.checkpoints / 2 =>
            {
                let (half, all) = (it.task.checkpoints / 2, it.task.checkpoints);
                let early = draft.part(job, 0, [it.from, half], draft.ready(job));
                Choice { early: Some(early), last: draft.part(job, 1, [half, all], early.end) }
            }
            _ => draft.best(job),
        };
        draft.commit(&choice);
    }
    draft.plan()
}

/// Picks the next task among those that are ready, and gives it its best resource.
pub(super) fn batch(problem: &Problem, family: Family, variant: Variant) -> Plan {
    let mut draft = Draft::new(problem, variant, false);
    let followers = problem.followers();
    let mut unmet = problem.jobs.iter().map(|it| it.after.len()).collect_vec();
    let mut ready: BinaryHeap<_> = unmet.iter().positions(|it| *it == 0).map(Reverse).collect();
    let idle_watts: f64 = problem.resources.iter().map(|it| it.idle_watts).sum();
    // Each candidate's choices, which hold until their resource is used.
    let mut window = Vec::<Vec<Choice>>::new();
    loop {
        while let Some(Reverse(job)) = (window.len() < WINDOW).then(|| ready.pop()).flatten() {
            window.push(draft.wholes(job).collect());
        }
        if window.is_empty() {
            return draft.plan();
        }
        let price = |it: &Choice| match family {
            Family::ReMinMin => {
                let end = it.last.end;
                (end.max(draft.end) - problem.now).seconds() * idle_watts
                    + it.parts().map(|part| draft.joules_of(part)).sum::<f64>()
                    + end.seconds() * 1e-6
            }
            _ => draft.price(it),
        };
        let urgency = |choices: &Vec<Choice>| {
            let two = |[best, second]: [f64; 2], it: f64| [best.min(it), second.min(best.max(it))];
            let [best, second] = choices.iter().map(price).fold([f64::MAX; 2], two);
            match family {
                Family::MaxMin => best,
                Family::Sufferage => second - best,
                _ => -best,
            }
        };
        let choices = window.remove(least(0..window.len(), |it| -urgency(&window[*it])));
        let job = choices[0].last.job;
        let targets = [*least(&choices, |it| price(it)), choices[problem.jobs[job].fastest()]];
        let choice = least(targets.into_iter().flat_map(|it| [it, draft.with_split(it)]), price);
        draft.commit(&choice);
        for used in choice.parts().map(|it| draft.mode(it).resource) {
            for choices in &mut window {
                let job = choices[0].last.job;
                let modes = &problem.jobs[job].task.modes;
                if let Some(mode) = modes.iter().position(|it| it.resource == used) {
                    choices[mode] = draft.whole(job, mode, draft.ready(job));
                }
            }
        }
        for &follower in &followers[job] {
            unmet[follower] -= 1;
            ready.extend((unmet[follower] == 0).then_some(Reverse(follower)));
        }
    }
}

/// The jobs by the length of the longest path from each to the end, the longest first.
pub(super) fn by_rank(problem: &Problem) -> Vec<usize> {
    let mut ranks = vec![Nanos::ZERO; problem.jobs.len()];
    for (job, it) in problem.jobs.iter().enumerate().rev() {
        let modes = it.task.modes.len();
        ranks[job] += Nanos((0..modes).map(|mode| it.length(mode)).sum::<Nanos>().0 / modes as u64);
        it.after.iter().for_each(|before| ranks[*before] = ranks[*before].max(ranks[job]));
    }
    // The sort is stable, so a job of no length still follows what it waits for.
    (0..ranks.len()).sorted_by_key(|it| Reverse(ranks[*it])).collect()
}

/// Puts each task, by rank, where it ends first, in a gap if there is one.
pub(super) fn heft(problem: &Problem, variant: Variant) -> Plan {
    let mut draft = Draft::new(problem, variant, true);
    for job in by_rank(problem) {
        draft.commit(&draft.best(job));
    }
    draft.plan()
}
