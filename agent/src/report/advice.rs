//! What to do about the figures: the two largest causes of lost time, a sentence each.

use super::words::{bytes, count, percent, plain, who};
use crate::cpus::CpuSet;
use crate::record::{
    Role, layers,
    modules::catalogue::{IO_LAYERS, MPI_IO},
    summary::{JobSummary, RankSummary, WorldSummary},
};
use ballast_common::units::Nanos;
use itertools::Itertools;

/// A cause that costs less than this share of the time is not worth a sentence.
const NOTABLE: f64 = 0.1;
/// A thread is busy if it wants a CPU for this share of the window.
const BUSY: f64 = 0.25;

/// Below this many bytes, a call costs more than its data.
const SMALL_ACCESS: u64 = 64 << 10;

/// The share of time that a cause costs, and what to say.
type Cause = (f64, String);

/// One or two sentences; none if the figures are too uncertain to support any.
pub(super) fn advice(job: &JobSummary) -> Vec<String> {
    let Some(world) = job.worlds.iter().max_by_key(|it| it.figures.times.split.total()) else {
        return vec![];
    };
    // Under lending, threads wait for CPUs by design.
    if world.figures.times.shared.is_some() {
        return vec![];
    }
    // Threads that wait for CPUs make every other figure look bad, so that cause comes alone.
    if let Some((_, sentence)) = crowding(world).filter(|(loss, _)| *loss > NOTABLE) {
        return vec![sentence];
    }
    let causes = [imbalance(world), communication(world), files(world).or_else(|| sleep(world))];
    let causes = causes.into_iter().flatten().chain(hybrid(world));
    let causes = causes.filter(|(loss, _)| *loss > NOTABLE).sorted_by(|a, b| b.0.total_cmp(&a.0));
    let mut sentences: Vec<_> = causes.map(|(_, sentence)| sentence).take(2).collect();
    let whole = world.figures.efficiency.map(|pop| pop.parallel_efficiency);
    if sentences.is_empty() && whole.is_some_and(|it| it.value - it.error > 1.0 - 2.0 * NOTABLE) {
        sentences.push(
            "Little time goes to waiting: any gain has to come from the computation itself.".into(),
        );
    }
    sentences
}

fn busy_threads(rank: &RankSummary) -> usize {
    let wanted = rank.record.threads.iter().map(|it| it.on_cpu.total() + it.runnable.total());
    wanted.filter(|time| time.share_of(rank.record.window.elapsed_ns) > BUSY).count()
}

fn crowding(world: &WorldSummary) -> Option<Cause> {
    let nodes = world.ranks.iter().into_group_map_by(|rank| &rank.record.host);
    let loss = |ranks: &[&RankSummary]| {
        let threads = || {
            ranks.iter().flat_map(|it| &it.record.threads).filter(|it| it.role != Role::Progress)
        };
        let waiting = threads().map(|it| it.runnable.total()).sum::<Nanos>();
        waiting.share_of(waiting + threads().map(|it| it.on_cpu.total()).sum())
    };
    let (host, ranks) =
        nodes.iter().max_by(|a, b| loss(a.1).total_cmp(&loss(b.1)).then(b.0.cmp(a.0)))?;
    let (loss, host) = (loss(ranks), plain(host, 40));
    let lost = format!("wait for a CPU {} of the time", percent(loss));
    let threads: usize = ranks.iter().map(|rank| busy_threads(rank)).sum();
    let cpus: CpuSet = ranks.iter().flat_map(|rank| rank.cpus().iter()).collect();
    let piled = ranks.iter().find(|rank| busy_threads(rank) > rank.cpus().len().max(1));
    let sentence = if cpus.is_empty() {
        format!("Threads on {host} {lost}: look for more threads than CPUs, or for other work.")
    } else if let Some(rank) = piled {
        let (threads, cpus) = (busy_threads(rank), rank.cpus());
        format!(
            "Rank {}'s {threads} busy threads are piled on {} ({cpus}), and {lost}: give each rank as many \
             CPUs as threads (mpirun --map-by slot:PE={threads}, or srun -c {threads}), or start fewer threads.",
            rank.rank,
            count(cpus.len(), "CPU"),
        )
    } else if threads > cpus.len() {
        format!(
            "{host} is oversubscribed: {threads} busy threads share {}, and {lost}. Start fewer ranks there, \
             or give them more CPUs.",
            count(cpus.len(), "CPU")
        )
    } else {
        format!(
            "Threads on {host} {lost}: look for other work on CPUs {cpus}, a CPU quota, or ranks bound to one CPU."
        )
    };
    Some((loss, sentence))
}

fn imbalance(world: &WorldSummary) -> Option<Cause> {
    let pop = world.figures.efficiency?;
    let shares = world
        .ranks
        .iter()
        .filter_map(|rank| Some((rank.times.efficiency()?.value, who(rank.record))));
    let (idlest, busiest) = shares.minmax_by(|a, b| a.0.total_cmp(&b.0)).into_option()?;
    let between =
        if pop.load_balance_out.value < pop.load_balance_in.value { "nodes" } else { "ranks" };
    let sentence = format!(
        "The load is uneven: {} works {} of the time and {} only {}, so sharing the work \
         evenly between {between} could shorten the run by up to {:.0}%.",
        busiest.1,
        percent(busiest.0),
        idlest.1,
        percent(idlest.0),
        (1.0 - pop.load_balance.value) * pop.communication_efficiency.value * 100.0,
    );
    Some((1.0 - pop.load_balance.value - pop.load_balance.error, sentence))
}

fn communication(world: &WorldSummary) -> Option<Cause> {
    let busiest = world.figures.efficiency?.communication_efficiency;
    let (function, _) = world.figures.functions.iter().max_by_key(|(_, it)| it.time_ns)?;
    if function.starts_with("MPI_File_") && world.figures.modules.get(MPI_IO.name).is_some() {
        return None;
    }
    let sentence = format!(
        "Even the busiest rank spends {} of its time in MPI, and {} leads: communicate less often, \
         give each rank more work, or look for an imbalance that moves from step to step.",
        percent(1.0 - busiest.value),
        plain(function, 40),
    );
    Some((1.0 - busiest.value - busiest.error, sentence))
}

fn hybrid(world: &WorldSummary) -> Vec<Cause> {
    let times = world.figures.times;
    let idle = times.idle.unwrap_or_default();
    let causes = [
        (
            idle.serial_ns,
            "OpenMP threads idle for {} of the time while serial code runs: put more of it in parallel regions, or use more ranks with fewer threads.",
        ),
        (
            idle.imbalance_ns,
            "OpenMP threads wait for one another for {} of the time: share the loops more evenly, as with schedule(dynamic), or synchronise less often.",
        ),
        (
            idle.scheduling_ns,
            "OpenMP's runtime takes {} of the time: use larger chunks, tasks or regions.",
        ),
        (
            times.split.offload_ns,
            "Ranks spend {} of the time in a GPU runtime. That is no loss if the GPUs are busy meanwhile, which their own profiler shows.",
        ),
    ];
    let cause = |(time, sentence): (Nanos, &str)| {
        let share = |time: Nanos| time.share_of(times.split.total());
        (share(time - times.runtime_error_ns), sentence.replace("{}", &percent(share(time))))
    };
    causes.map(cause).into()
}

fn files(world: &WorldSummary) -> Option<Cause> {
    let (modules, whole) = (&world.figures.modules, world.figures.times.split.total());
    let is_io = |name| IO_LAYERS.iter().any(|it| it.name == name);
    let layers = layers::tree(modules).into_iter().filter(|it| is_io(it.name));
    let share = layers.map(|it| it.own_ns).sum::<Nanos>().share_of(whole);
    let lowest = &layers::lowest_io(modules)?.1.totals;
    let moved = lowest.get("bytes_read").saturating_add(lowest.get("bytes_written"));
    let mean = moved.checked_div(lowest.get("reads").saturating_add(lowest.get("writes")));
    let remedy = match mean {
        Some(mean @ 1..SMALL_ACCESS) => {
            format!(
                "a read or write moves {} on average, so gather the data into larger ones",
                bytes(mean)
            )
        }
        _ => "write less or less often, or overlap it with the computation".into(),
    };
    Some((share, format!("File I/O takes {} of the time: {remedy}.", percent(share))))
}

fn sleep(world: &WorldSummary) -> Option<Cause> {
    let times = world.figures.times;
    let share = times.off_cpu?.asleep_ns.share_of(times.split.total());
    let sentence = format!(
        "Ranks sleep outside MPI for {} of the time, which counts as useful above: look at file I/O \
         with --module io, and at locks and waits for other threads.",
        percent(share)
    );
    (share > 0.0).then_some((share, sentence))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Record, examples::job};

    fn said(record: &Record) -> String {
        advice(&JobSummary::of(record)).join(" ")
    }

    /// Two ranks that wait for a CPU half of the time.
    fn crowded() -> Record {
        let mut record = job(&[&[100, 100]]);
        for thread in record.worlds[0].ranks.iter_mut().flat_map(|rank| &mut rank.threads) {
            thread.on_cpu.useful_ns = Nanos::millis(50_000);
            thread.runnable = thread.on_cpu;
        }
        record
    }

    #[test]
    fn each_kind_of_waiting_gets_its_own_advice() {
        assert!(
            said(&job(&[&[100, 20]]))
                .ends_with("between ranks could shorten the run by up to 40%.")
        );
        assert!(said(&job(&[&[100, 100], &[20, 20]])).contains("between nodes"));
        assert!(said(&job(&[&[50, 50]])).contains("50.0% of its time in MPI, and MPI_Wait leads"));
        assert!(said(&job(&[&[99, 98]])).starts_with("Little time"));
    }

    #[test]
    fn piled_threads_shared_cpus_and_other_work_are_told_apart() {
        assert!(said(&crowded()).contains("look for other work on CPUs 0-1"));
        let mut record = crowded();
        let ranks = &mut record.worlds[0].ranks;
        ranks[1].threads[0].cpus = ranks[0].threads[0].cpus.clone();
        assert!(said(&record).starts_with("node0 is oversubscribed: 2 busy threads share 1 CPU,"));
        let mut record = crowded();
        record.worlds[0].ranks[1].threads.extend_from_within(..);
        assert!(said(&record).starts_with("Rank 1's 2 busy threads are piled on 1 CPU (1)"));
    }

    #[test]
    fn noise_is_not_called_imbalance() {
        let mut record = job(&[&[100, 60]]);
        record.worlds[0].ranks[1].threads[0].mpi_error_ns = Nanos::millis(40_000);
        assert_eq!(said(&record), "");
    }
}
