//! The algorithms that try many plans: genetic, annealing, and the default.
//!
//! All work on one genome, an order of the jobs with a mode for each. Their effort is counted in
//! placements and never in time, and their chance is seeded, so the same input gives the same plan.

use super::{
    Plan, Problem, Tuning,
    bound::Bound,
    draft::{Draft, least},
    names::{Family, Variant},
    rules,
};
use ballast_common::units::Nanos;
use fastrand::Rng;
use itertools::{Itertools, iproduct};

/// The most placements of one search, some tens of milliseconds.
const EFFORT: usize = 600_000;
/// The default takes one placement for so much of the plan's length, which is about 1% of it.
const PLAN_FOR_PLACEMENT: Nanos = Nanos(10_000);
/// It tries at most this many plans for each job.
const TRIES_FOR_JOB: usize = 150;
/// With more modes than this in all, it leaves the slower heuristics out.
const LARGE: usize = 20_000;
const POPULATION: usize = 20;
const CHANCE_TO_CHANGE: f64 = 0.6;
const ROUNDS_WITHOUT_GAIN: usize = 10;

#[derive(Clone, Copy)]
struct Gene {
    mode: usize,
    may_split: bool,
}

#[derive(Clone)]
struct Genome {
    /// Each job follows those that it waits for.
    order: Vec<usize>,
    genes: Vec<Gene>,
    /// The objective, with a little for ending the rest early, which leads a search over level ground.
    score: f64,
}

struct Search<'a> {
    draft: Draft<'a>,
    random: Rng,
    tries_left: usize,
    /// The best plan so far, by its objective and then its score.
    best: (Plan, [f64; 2]),
    /// A plan that ends by then is as good as any.
    enough: Nanos,
}

/// What a plan is judged by.
fn objective(variant: Variant, length: Nanos, joules: f64) -> f64 {
    if variant.energy { joules + length.seconds() * 1e-6 } else { length.0 as f64 }
}

fn judge(problem: &Problem, variant: Variant, plan: &Plan) -> f64 {
    objective(variant, plan.end - problem.now, plan.joules + plan.idle_joules)
}

impl<'a> Search<'a> {
    fn new(problem: &'a Problem, variant: Variant, tuning: &Tuning, start: Plan) -> Self {
        let judged = [judge(problem, variant, &start), f64::MAX];
        Self {
            draft: Draft::new(problem, variant, true),
            random: Rng::with_seed(tuning.seed),
            tries_left: EFFORT / problem.jobs.len(),
            best: (start, judged),
            enough: Nanos::ZERO,
        }
    }

    fn is_over(&self) -> bool {
        self.tries_left == 0 || self.best.0.end <= self.enough
    }

    /// Makes the genome's plan, which is kept if it is the best so far.
    fn try_out(&mut self, order: Vec<usize>, genes: Vec<Gene>) -> Genome {
        let draft = &mut self.draft;
        draft.clear();
        for &job in &order {
            let whole = draft.whole(job, genes[job].mode, draft.ready(job));
            draft.commit(&if genes[job].may_split { draft.with_split(whole) } else { whole });
        }
        let now = draft.problem.now;
        let value = objective(draft.variant, draft.end - now, draft.joules + draft.idle_joules());
        let mean = |sum: Nanos, count: usize| sum.share_of(draft.end - now) / count as f64;
        let rest = mean(draft.job_ends().iter().map(|it| *it - now).sum(), order.len())
            + mean(draft.lane_ends().map(|it| it - now).sum(), draft.problem.resources.len());
        let score = if draft.variant.energy { value } else { value * (1.0 + 0.2 * rest) };
        if [value, score] < self.best.1 {
            self.best = (draft.plan(), [value, score]);
        }
        self.tries_left = self.tries_left.saturating_sub(1);
        Genome { order, genes, score }
    }

    /// The genome that comes closest to the best plan.
    fn of_best(&mut self) -> Genome {
        let parts = &self.best.0.parts;
        let order = parts.iter().map(|it| it.job).unique().collect_vec();
        let mut genes = vec![None; order.len()];
        for part in parts {
            genes[part.job] = Some(Gene { mode: part.mode, may_split: genes[part.job].is_some() });
        }
        self.try_out(order, genes.into_iter().flatten().collect())
    }

    /// Gives one job another mode, or another place in the order, or both.
    fn mutate(&mut self, order: &mut [usize], genes: &mut [Gene]) {
        let (jobs, random) = (&self.draft.problem.jobs, &mut self.random);
        let at = random.usize(..order.len());
        let (job, kind) = (order[at], random.u8(..4));
        let modes = jobs[job].task.modes.len();
        if kind < 3 && modes > 1 {
            let (old, mode) = (genes[job].mode, random.usize(..modes));
            genes[job] = Gene { mode, may_split: random.bool() };
            // A level load stays level only by an exchange.
            let other = random.usize(..order.len());
            let resource = |job: usize, mode: usize| jobs[job].task.modes[mode].resource;
            if kind == 0 && resource(other, genes[other].mode) == resource(job, mode) {
                let mut modes = jobs[other].task.modes.iter();
                let back = modes.position(|it| it.resource == resource(job, old));
                genes[other].mode = back.unwrap_or(genes[other].mode);
            }
            if kind < 2 {
                return;
            }
        }
        let first =
            order[..at].iter().rposition(|it| jobs[job].after.contains(it)).map_or(0, |it| it + 1);
        let free = order[at + 1..].iter().take_while(|it| !jobs[**it].after.contains(&job)).count();
        match random.usize(first..=at + free) {
            to if to < at => order[to..=at].rotate_right(1),
            to => order[at..=to].rotate_left(1),
        }
    }

    fn neighbour(&mut self, genome: &Genome) -> Genome {
        let (mut order, mut genes) = (genome.order.clone(), genome.genes.clone());
        self.mutate(&mut order, &mut genes);
        self.try_out(order, genes)
    }

    /// Walks from `genome`, and cools from one temperature to the other over the tries that are left.
    fn anneal(&mut self, mut genome: Genome, [hot, cold]: [f64; 2], levels: usize) {
        let tries = self.tries_left;
        while !self.is_over() {
            let level = (tries - self.tries_left) * levels / tries;
            let heat = hot * (cold / hot).powf(level as f64 / levels as f64);
            let next = self.neighbour(&genome);
            if next.score <= genome.score - heat * self.random.f64().ln() {
                genome = next;
            }
        }
    }

    /// One parent's order up to a point and the other's from there, with their modes.
    fn child(&mut self, [a, b]: [&Genome; 2]) -> Genome {
        let crosses = self.random.f64() < CHANCE_TO_CHANGE;
        let cut = if crosses { self.random.usize(..a.order.len()) } else { a.order.len() };
        let (mut order, mut genes, mut has) =
            (a.order[..cut].to_vec(), b.genes.clone(), vec![false; a.order.len()]);
        for &job in &order {
            (genes[job], has[job]) = (a.genes[job], true);
        }
        order.extend(b.order.iter().filter(|it| !has[**it]));
        if self.random.f64() < CHANCE_TO_CHANGE {
            self.mutate(&mut order, &mut genes);
        }
        self.try_out(order, genes)
    }
}

pub(super) fn genetic(problem: &Problem, variant: Variant, tuning: &Tuning) -> Plan {
    let start = rules::in_turn(problem, Family::Mct, variant, tuning);
    let mut search = Search::new(problem, variant, tuning, start);
    let mut population = vec![search.of_best()];
    while population.len() < POPULATION && !search.is_over() {
        let Genome { mut order, mut genes, .. } = population[0].clone();
        for _ in 0..population.len() {
            search.mutate(&mut order, &mut genes);
        }
        population.push(search.try_out(order, genes));
    }
    let mut stale = 0;
    while stale < ROUNDS_WITHOUT_GAIN && !search.is_over() {
        let before = search.best.1;
        for _ in 0..POPULATION {
            let parents = [(); 2].map(|()| &population[search.random.usize(..POPULATION)]);
            population.push(search.child(parents));
        }
        population.sort_by(|a, b| a.score.total_cmp(&b.score));
        population.truncate(POPULATION);
        stale = if search.best.1 < before { 0 } else { stale + 1 };
    }
    search.best.0
}

pub(super) fn annealing(problem: &Problem, variant: Variant, tuning: &Tuning) -> Plan {
    let start = rules::in_turn(problem, Family::Mct, variant, tuning);
    let mut search = Search::new(problem, variant, tuning, start);
    let genome = search.of_best();
    // At first a typical loss is taken with one chance, and at last with the other.
    let losses = (0..POPULATION).map(|_| search.neighbour(&genome).score - genome.score);
    let loss = losses.filter(|it| *it > 0.0).sorted_by(f64::total_cmp).collect_vec();
    let loss = loss.get(loss.len() / 4).copied().unwrap_or(1.0);
    let heats = [tuning.first_chance, tuning.last_chance].map(|it| -loss / it.ln());
    let cooling = std::iter::successors(Some(heats[0]), |it| Some(it * tuning.cooling));
    let levels = cooling.take(1000).take_while(|it| *it >= heats[1]).count().max(1);
    let wanted = (levels * problem.jobs.len()).saturating_mul(tuning.loops_factor);
    search.tries_left = search.tries_left.min(wanted);
    search.anneal(genome, heats, levels);
    search.best.0
}

/// The best plan of the heuristics, improved by a bounded search unless there is a `hurry`.
pub(super) fn best(problem: &Problem, variant: Variant, tuning: &Tuning, hurry: bool) -> Plan {
    use Family::{Kpb, MaxMin, Mct, Met, MinMin, Olb, ReMinMin, Sufferage, Switching};
    let is_small = problem.size() <= LARGE && !hurry;
    let can_move = problem.jobs.iter().any(|it| it.task.modes.len() > 1 && it.task.checkpoints > 1);
    let variants = [false, true].map(|migrating| Variant { migrating, ..variant });
    let variants = variants.into_iter().take(1 + usize::from(can_move && is_small));
    let families =
        [Family::Heft, Mct, Met, Olb, Switching, Kpb, MinMin, MaxMin, Sufferage, ReMinMin];
    let families = families.into_iter().take(if is_small { usize::MAX } else { 2 });
    let plans = iproduct!(variants, families)
        .map(|(variant, family)| super::Algorithm { family, variant }.plan(problem, tuning, hurry));
    let start = least(plans, |it| judge(problem, variant, it));
    if hurry {
        return start;
    }
    let (bound, jobs) = (Bound::of(problem), problem.jobs.len());
    let affordable = usize::try_from((start.end - problem.now).0 / PLAN_FOR_PLACEMENT.0);
    let mut search = Search::new(problem, variant, tuning, start);
    search.tries_left =
        search.tries_left.min(TRIES_FOR_JOB * jobs).min(affordable.unwrap_or(usize::MAX) / jobs);
    search.enough = if variant.energy { Nanos::ZERO } else { bound.end };
    let thrifty = problem
        .jobs
        .iter()
        .map(|it| Gene { mode: bound.thriftiest(problem, it), may_split: false });
    let starts = [search.of_best(), search.try_out(rules::by_rank(problem), thrifty.collect())];
    let genome = least(starts, |it| it.score);
    let heat = genome.score / jobs as f64;
    search.anneal(genome, [heat * 0.15, heat * 0.005], 50);
    search.best.0
}
