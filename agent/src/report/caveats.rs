//! What a reader must know before trusting the figures: which part of the job they cover, and how well.

use super::words::{count, percent, plain, time};
use crate::cpus::{CpuSet, ranges};
use crate::record::{
    Edge, Outcome, Role,
    modules::catalogue::OPEN_MP,
    summary::{JobSummary, RankSummary},
};
use ballast_common::{event::Drops, units::Nanos};
use itertools::Itertools;

/// One sentence for each thing that applies.
pub(super) fn caveats(job: &JobSummary) -> Vec<String> {
    let mut lines = Vec::from_iter(job.record.outcome.and_then(outcome));
    let partial =
        job.worlds.iter().zip(1..).filter(|(world, _)| !world.ranks_not_covered.is_empty());
    for (world, number) in partial.take(3) {
        let of = if job.worlds.len() > 1 { format!(" of world {number}") } else { String::new() };
        lines.push(format!(
            "Not covered: {}{of} (on other nodes, or never started). The figures are those of the other {}.",
            listed(&world.ranks_not_covered),
            count(world.ranks.len(), "rank"),
        ));
    }
    for (start, end, sentence) in [
        (
            Some(Edge::Missed),
            None,
            "MPI_Init was missed in {}: the window starts where measuring did.",
        ),
        (Some(Edge::Estimated), None, "The return of MPI_Init is estimated from samples in {}."),
        (None, Some(Edge::Estimated), "The call of MPI_Finalize is estimated from samples in {}."),
        (
            None,
            Some(Edge::Missed),
            "MPI_Finalize was not seen in {}: the window ends where the process did.",
        ),
        (None, Some(Edge::Open), "Still running when this was read: {}."),
    ] {
        let applies = |it: &RankSummary| {
            Some(it.record.window.start) == start || Some(it.record.window.end) == end
        };
        lines.extend(which(job, applies).map(|ranks| sentence.replace("{}", &ranks)));
    }
    lines.extend(missing_nodes(job));
    lines.extend(gap(job));
    lines.extend(parked(job));
    lines.extend(unused_cpus(job));
    lines.extend(unknown(job));
    lines.extend(team_in_mpi(job));
    lines.extend(workers(job).filter(|_| job.figures.times.shared.is_none()));
    lines.extend(probes(job));
    lines.extend(super::layers::caveats(job));
    for problem in job.ranks().flat_map(|rank| &rank.record.problems).unique().take(3) {
        let ranks = which(job, |rank| rank.record.problems.contains(problem)).unwrap_or_default();
        lines.push(format!("In {ranks}, {}.", plain(problem, 300)));
    }
    lines.extend(
        job.record.problems.iter().take(3).map(|problem| format!("{}.", plain(problem, 300))),
    );
    let Drops { events, threads, functions } = job.record.drops;
    for (dropped, sentence) in [
        (events, "The node dropped events meanwhile, so ranks may be missing."),
        (threads, "The node had more threads than Ballast can follow, so some may be missing."),
        (functions, "The node's table of MPI functions was full, so their times may fall short."),
    ] {
        lines.extend((dropped > 0).then(|| sentence.to_owned()));
    }
    lines
}

fn outcome(outcome: Outcome) -> Option<String> {
    match outcome {
        Outcome::Exit(0) => None,
        Outcome::Exit(status) => Some(format!("The command exited with status {status}.")),
        Outcome::Signal(number) => {
            Some(format!("The command was killed by {}.", super::words::signal(number)))
        }
    }
}

fn listed(ranks: &str) -> String {
    format!("rank{} {}", if ranks.contains([',', '-']) { "s" } else { "" }, plain(ranks, 60))
}

/// Names the ranks that something applies to, if there are any.
fn which(job: &JobSummary, applies: impl Fn(&RankSummary) -> bool) -> Option<String> {
    let ranks = job.ranks().filter(|rank| applies(rank)).map(|it| it.rank.0).collect_vec();
    match (ranks.len(), job.worlds.len()) {
        (0, _) => None,
        (nodes, _) if job.ranks().any(|rank| rank.record.group.is_some()) => {
            Some(count(nodes, "node"))
        }
        (_, 1) => Some(listed(&ranges(ranks.into_iter().map(|rank| rank..=rank)))),
        (ranks, _) => Some(count(ranks, "rank")),
    }
}

/// Where only nodes' sums are known, ranks can be counted but not named.
fn missing_nodes(job: &JobSummary) -> Option<String> {
    let summed = job
        .worlds
        .iter()
        .filter(|world| world.ranks.iter().any(|rank| rank.record.group.is_some()));
    let missing = summed.map(|world| {
        (world.record.size.unwrap_or(0) as usize)
            .saturating_sub(world.ranks.iter().map(RankSummary::count).sum())
    });
    let missing: usize = missing.sum();
    (missing > 0).then(|| {
        format!(
            "Not covered: {}, on nodes that Prometheus has no figures from.",
            count(missing, "rank")
        )
    })
}

fn gap(job: &JobSummary) -> Option<String> {
    let longest = job.ranks().map(|rank| rank.record.window.gap_ns).max()?;
    let ranks = which(job, |rank| rank.record.window.gap_ns != Nanos::ZERO)?;
    Some(format!(
        "There is a gap of {} in {ranks}, while the agent was not running.",
        time(longest)
    ))
}

fn parked(job: &JobSummary) -> Option<String> {
    let sum: Nanos = job.ranks().map(|rank| rank.record.parked()).sum();
    (!sum.is_zero()).then(|| {
        format!("Ranks were parked between tasks for {} in all, which is left out.", time(sum))
    })
}

fn unused_cpus(job: &JobSummary) -> Option<String> {
    let allocated: u64 = job.record.allocated_cpus.values().copied().map(u64::from).sum();
    let nodes = job.ranks().filter(|it| job.record.allocated_cpus.contains_key(&it.record.host));
    let (mut on_cpu, mut touched) = (Nanos::ZERO, 0);
    for ranks in nodes.into_group_map_by(|rank| &rank.record.host).into_values() {
        on_cpu += ranks.iter().flat_map(|it| &it.record.threads).map(|it| it.on_cpu.total()).sum();
        touched +=
            ranks.iter().flat_map(|it| it.cpus().iter().collect_vec()).collect::<CpuSet>().len()
                as u64;
    }
    let busy = on_cpu.share_of(job.record.elapsed_ns.min(job.figures.elapsed_ns));
    let never = allocated.saturating_sub(touched);
    let never = if touched > 0 && never > 0 {
        format!(", and never ran on {never}")
    } else {
        String::new()
    };
    (busy < 0.8 * allocated as f64).then(|| {
        format!(
            "Of the {allocated} CPUs that were allocated, the ranks kept {busy:.1} busy{never}."
        )
    })
}

fn unknown(job: &JobSummary) -> Option<String> {
    let split = job.figures.times.split;
    let share = split.unknown_ns.share_of(split.total());
    (share >= 0.01).then(|| {
        format!(
            "{} of the time is unknown: no sample fell in it, or the stack could not be read.",
            percent(share)
        )
    })
}

fn team_in_mpi(job: &JobSummary) -> Option<String> {
    let waited = job.figures.modules.get(OPEN_MP.name)?.totals.time("mpi_wait_ns");
    (job.figures.hybrid.is_some() && waited.share_of(job.figures.times.split.total()) >= 0.01).then(
        || {
            format!(
                "The MPI time includes {} in which OpenMP threads waited for a call to return.",
                time(waited)
            )
        },
    )
}

fn workers(job: &JobSummary) -> Option<String> {
    let workers = || {
        job.ranks()
            .flat_map(|it| &it.record.threads)
            .filter(|it| it.role == Role::Worker && !it.is_in_team)
    };
    let on_cpu: Nanos = workers().map(|thread| thread.on_cpu.total()).sum();
    let threads = workers().fold(0, |sum, it| u64::saturating_add(sum, it.count));
    let is_in_doubt = |it: &RankSummary| {
        it.record.probes.is_none()
            && it.record.threads.iter().skip(1).any(|it| it.role == Role::Caller)
    };
    let doubt = if job.ranks().any(is_in_doubt) {
        " Samples can miss that a thread calls MPI too; --exact does not."
    } else {
        ""
    };
    (on_cpu.share_of(job.figures.times.split.total()) >= 0.01).then(|| {
        format!(
            "The figures are those of the threads that call MPI, and of OpenMP teams with a CPU for each thread. Beside them, {} used {} of CPU time.{doubt}",
            count(usize::try_from(threads).unwrap_or(usize::MAX), "worker thread"),
            time(on_cpu),
        )
    })
}

fn probes(job: &JobSummary) -> Option<String> {
    let cost = job
        .ranks()
        .filter_map(|rank| rank.record.probes)
        .map(|it| it.cost_ns)
        .reduce(|a, b| a + b)?;
    let calls = job.ranks().filter_map(RankSummary::calls).fold(0, u64::saturating_add);
    let by_library = job.ranks().all(|it| it.record.probes.is_some_and(|it| it.by_library));
    let who = if by_library { "libdlb_mpi.so's timers" } else { "Probes" };
    Some(format!(
        "{who} on {calls} calls cost about {}, or {} of the time. That is counted as MPI time.",
        time(cost),
        percent(cost.share_of(job.figures.times.split.total())),
    ))
}
