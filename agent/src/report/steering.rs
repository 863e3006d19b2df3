//! What the report says of steering: what lending did, or what it would gain, and where ranks were put.

use super::words::{percent, plain, time};
use crate::record::{
    KernelLending, Lending, Role,
    summary::{JobSummary, RankSummary, WorldSummary},
};
use ballast_common::units::Nanos;
use itertools::Itertools;

/// A smaller gain than this would go to lending's own costs.
const WORTHWHILE: f64 = 0.05;
const MAX_NAMED_RANKS: usize = 8;

pub(super) fn sentences(job: &JobSummary) -> Vec<String> {
    let steered =
        || job.ranks().filter_map(|rank| Some((rank.rank, rank.record.steering.as_ref()?)));
    let mut placed =
        steered().filter_map(|(rank, it)| Some(format!("{rank} on {}", it.cpus.as_ref()?)));
    let named = placed.by_ref().take(MAX_NAMED_RANKS).join("; ");
    let more = if placed.next().is_some() { "; and so on" } else { "" };
    let placed =
        (!named.is_empty()).then(|| format!("Ranks were put: {}{more}.", plain(&named, 200)));
    let notes = steered().flat_map(|(_, it)| &it.notes).unique().take(3).map(|note| {
        let mut text = plain(note, 400);
        text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
        text + "."
    });
    let notes = notes.collect_vec();
    let longest = job.worlds.iter().max_by_key(|it| it.figures.times.split.total());
    let lending = lent(job).or_else(|| longest.filter(|_| notes.is_empty()).and_then(prospect));
    lending.into_iter().chain(placed).chain(notes).collect()
}

fn lent(job: &JobSummary) -> Option<String> {
    let (times, shared) = (job.figures.times, job.figures.times.shared?);
    let to_jobs = if shared.lent_to_jobs_ns == Nanos::ZERO {
        String::new()
    } else {
        format!(" Other jobs borrowed {} of it.", time(shared.lent_to_jobs_ns))
    };
    let lasted = job.ranks().filter_map(|it| Some(it.record.lending()?.lasted_ns)).max()?;
    let is_partial = job.worlds.len() == 1 && lasted.share_of(job.figures.elapsed_ns) < 0.9;
    let part = if is_partial {
        format!(" Lending was on for {} of the run.", time(lasted))
    } else {
        String::new()
    };
    Some(format!(
        "The figures are of the {} of CPU time that the ranks owned. Waiting includes idle CPUs.{to_jobs}{part}{}",
        time(times.split.total()),
        schedulers(job)
    ))
}

/// Which scheduler lent. Prometheus does not know.
fn schedulers(job: &JobSummary) -> String {
    let all = job.ranks().filter_map(|it| it.record.lending());
    let all = all.fold(Lending::default(), |sum, it| sum.after(&it));
    let KernelLending { lasted_ns, loans, reclaims, .. } = all.sched_ext;
    let counts =
        format!("guests got a CPU {loans} times, and its owner took it back {reclaims} times");
    match (lasted_ns > Nanos::ZERO, all.stock_ns > Nanos::ZERO) {
        (true, false) => format!(" Lending was by sched_ext: {counts}."),
        (true, true) => format!(
            " Lending was by the stock scheduler for {} of the time. For the rest it was by sched_ext: {counts}.",
            percent(all.stock_ns.share_of(all.lasted_ns))
        ),
        (false, true) => " Lending was by the stock scheduler.".into(),
        (false, false) => String::new(),
    }
}

/// Lending evens out the ranks of a node. What their sums over the run do not show, it cannot promise.
fn prospect(world: &WorldSummary) -> Option<String> {
    let pop = world.figures.efficiency?;
    let ranks: usize = world.ranks.iter().map(RankSummary::count).sum();
    let gain = (1.0 - pop.load_balance_in.value) * pop.communication_efficiency.value;
    let has_threads = |rank: &RankSummary| {
        let works = |it: &crate::record::Thread| {
            it.role == Role::Worker && it.on_cpu.total().share_of(rank.elapsed_ns) > 0.01
        };
        // Prometheus does not know of threads.
        rank.record.open_mp || rank.record.group.is_some() || rank.record.threads.iter().any(works)
    };
    let can_borrow = world.ranks.iter().any(has_threads);
    Some(if ranks == world.ranks.iter().map(|rank| &rank.record.host).unique().count() {
        "--lend would gain nothing, since no two of these ranks share a node.".into()
    } else if !can_borrow {
        "--lend would not speed it up, since it has no threads that could borrow.".into()
    } else if gain >= WORTHWHILE {
        format!("--lend could shorten this run by up to {}.", percent(gain))
    } else if pop.communication_efficiency.value < 1.0 - 2.0 * WORTHWHILE {
        "Within nodes the load is even on average: --lend gains only if it moves from step to step."
            .into()
    } else {
        "--lend would gain little, since the load is even within nodes.".into()
    })
}
