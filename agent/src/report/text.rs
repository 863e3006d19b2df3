//! The report for people: one screen, 80 columns wide, however large the job. Modules add to it.

use super::{
    Efficiency,
    advice::advice,
    caveats::caveats,
    efficiencies, layers, steering,
    words::{self, count, percent, plain, time},
};
use crate::record::{
    Edge, Estimate, Record,
    summary::{Figures, JobSummary, RankSummary, Times},
};
use anstyle::{AnsiColor, Style};
use ballast_common::{activity::Split, units::Nanos};
use itertools::Itertools;
use std::cmp::Reverse;

const WIDTH: usize = 80;
const BAR_WIDTH: usize = 24;
const MAX_RANK_ROWS: usize = 12;
const MAX_WORLD_ROWS: usize = 6;
const MAX_FUNCTION_ROWS: usize = 5;
const MAX_REGION_ROWS: usize = 8;

const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
const GREEN: Style = AnsiColor::Green.on_default();
const YELLOW: Style = AnsiColor::Yellow.on_default();
const RED: Style = AnsiColor::Red.on_default();

pub(super) fn render(job: &JobSummary) -> String {
    let quoted = words::command(job.record);
    let name = job.record.job.as_ref().map(|id| format!(", job {id}")).unwrap_or_default();
    let title = format!("Ballast{name}{}{quoted}", if quoted.is_empty() { "" } else { ": " });
    let mut heading = vec![format!("{BOLD}{}{BOLD:#}", plain(&title, WIDTH))];
    let notes = paragraphs("Note: ", caveats(job));
    let blocks = if job.worlds.is_empty() {
        heading.extend(without_mpi(job.record));
        vec![heading, notes]
    } else {
        heading.push(scope(job));
        let mut advice = paragraphs("Advice: ", advice(job));
        advice.extend(paragraphs("CPUs: ", steering::sentences(job)));
        let figures = &job.figures;
        let tables = [heading, tree(figures), worlds(job), ranks(job), functions(figures)];
        tables
            .into_iter()
            .chain(layers::blocks(figures))
            .chain([regions(job), advice, notes])
            .collect()
    };
    blocks
        .into_iter()
        .filter(|block| !block.is_empty())
        .map(|block| block.join("\n") + "\n")
        .join("\n")
}

/// A table under its header, or nothing if it has no rows.
pub(super) fn headed(header: &str, rows: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut rows = rows.into_iter().peekable();
    rows.peek().map(|_| format!("{BOLD}{header}{BOLD:#}")).into_iter().chain(rows).collect()
}

fn paragraphs(label: &str, sentences: Vec<String>) -> Vec<String> {
    let indent = " ".repeat(label.len());
    let options = textwrap::Options::new(WIDTH).initial_indent(label).subsequent_indent(&indent);
    let options = options.word_splitter(textwrap::WordSplitter::NoHyphenation);
    sentences.into_iter().map(|sentence| textwrap::fill(&sentence, &options)).collect()
}

fn without_mpi(record: &Record) -> Vec<String> {
    let times = record.cpu.map(|cpu| {
        format!(
            "{} elapsed, {} user, {} system: {:.2} CPUs busy on average",
            time(record.elapsed_ns),
            time(cpu.user_ns),
            time(cpu.system_ns),
            (cpu.user_ns + cpu.system_ns).share_of(record.elapsed_ns),
        )
    });
    if record.problems.iter().any(|it| it == Record::UNMEASURED) {
        return times.into_iter().collect();
    }
    let why = "No MPI ran under this command on this node, so there are no efficiencies. (MPI that is \
               linked statically cannot be found once its symbols are stripped.)";
    times.into_iter().chain(paragraphs("", vec![why.into()])).collect()
}

pub(super) fn scope(job: &JobSummary) -> String {
    let worlds = if job.worlds.len() > 1 {
        format!(" in {} worlds", job.worlds.len())
    } else {
        String::new()
    };
    let windows = || job.ranks().map(|rank| rank.record.window);
    let span = if windows().all(|it| (it.start, it.end) == (Edge::Exact, Edge::Exact)) {
        "from Init to Finalize"
    } else {
        "in an estimated window"
    };
    let method =
        match job.ranks().map(|rank| rank.record.probes.map(|it| it.by_library)).min().flatten() {
            None => "sampled",
            Some(false) => "probed",
            Some(true) => "timed by the library",
        };
    let (ranks, nodes) = (count(job.rank_count(), "rank"), count(job.hosts().len(), "node"));
    format!("{ranks}{worlds} on {nodes}, {} {span}, {method}", time(job.figures.elapsed_ns))
}

fn efficiency(estimate: Estimate) -> String {
    let style = words::graded(estimate.value, [GREEN, YELLOW, RED]);
    let error = words::error(estimate.error).unwrap_or_default();
    format!("{style}{:>6}{style:#} {DIM}{error:<5}{DIM:#}", percent(estimate.value))
}

/// What `part` is of all the `times`, if it is known.
fn share(part: Option<Nanos>, times: &Times) -> String {
    part.map_or("?".into(), |it| percent(it.share_of(times.split.total())))
}

fn tree(figures: &Figures) -> Vec<String> {
    let nodes = efficiencies(figures);
    if nodes.is_empty() {
        return vec!["No efficiencies: too little of the time could be classified.".into()];
    }
    let Figures { times, .. } = figures;
    let [part, rest, last] = match times.shared {
        Some(shared) => [
            ("  of it borrowed", Some(shared.borrowed_ns)),
            ("Waiting", Some(times.split.mpi_ns)),
            ("Of all, lent", Some(shared.lent_ns)),
        ],
        None => [
            ("  of it asleep", times.off_cpu.map(|it| it.asleep_ns)),
            ("MPI", Some(times.split.mpi_ns)),
            ("Of all, preempted", times.off_cpu.map(|it| it.preempted_ns)),
        ],
    };
    let idle = times.idle.into_iter().flat_map(|it| {
        [
            ("OpenMP", times.split.open_mp_ns),
            ("  serial code", it.serial_ns),
            ("  imbalance", it.imbalance_ns),
            ("  scheduling", it.scheduling_ns),
        ]
    });
    let offload =
        [("GPU runtimes", times.split.offload_ns)].into_iter().filter(|it| !it.1.is_zero());
    let sums = [("Useful", Some(times.split.useful_ns)), part, rest].into_iter();
    let sums = sums.chain(idle.chain(offload).map(|(name, sum)| (name, Some(sum))));
    let mut sums = sums.chain([("Unknown", Some(times.split.unknown_ns)), last]);
    let width = if figures.hybrid.is_some() { 31 } else { 28 };
    let line = |(index, node): (usize, &Efficiency)| {
        let sum = sums.next().map(|(name, sum)| {
            format!("   {name:<18}{:>9} {:>7}", sum.map_or("?".into(), time), share(sum, times))
        });
        let label = branches(node.depth, &nodes[index + 1..]) + node.label;
        format!("{label:<width$}{}{}", efficiency(node.value), sum.unwrap_or_default())
    };
    nodes.iter().enumerate().map(line).collect()
}

/// The lines that lead to a node at `depth`, before the nodes `below`.
fn branches(depth: usize, below: &[Efficiency]) -> String {
    let branch = |level| {
        let goes_on = below.iter().find(|it| it.depth <= level).is_some_and(|it| it.depth == level);
        [["   ", "│  "], ["└─ ", "├─ "]][usize::from(level == depth)][usize::from(goes_on)]
    };
    (1..=depth).map(branch).collect()
}

fn worlds(job: &JobSummary) -> Vec<String> {
    if job.worlds.len() == 1 {
        return Vec::new();
    }
    let header = format!(
        "{:<5} {:<16}{:>6}{:>10}  {:<13} {:<13} Load balance",
        "World", "Program", "Ranks", "Elapsed", "Parallel", "Communication"
    );
    let longest =
        job.worlds.iter().zip(1..).sorted_by_key(|(it, _)| Reverse(it.figures.times.split.total()));
    let rows =
        longest.take(MAX_WORLD_ROWS).sorted_by_key(|(_, number)| *number).map(|(world, number)| {
            let programs = world.ranks.iter().map(|rank| &rank.record.program).unique().join("+");
            let shares = world.figures.efficiency.map_or("unknown".into(), |pop| {
                [pop.parallel_efficiency, pop.communication_efficiency, pop.load_balance]
                    .map(efficiency)
                    .join("  ")
            });
            let elapsed = time(world.figures.elapsed_ns);
            format!(
                "{number:>5} {:<16}{:>6}{elapsed:>10}  {shares}",
                plain(&programs, 16),
                world.ranks.iter().map(RankSummary::count).sum::<usize>()
            )
        });
    let more = job.worlds.len().saturating_sub(MAX_WORLD_ROWS);
    let more = (more > 0).then(|| format!("      and {}", count(more, "shorter world")));
    headed(&header, rows.chain(more))
}

fn bar(split: Split) -> String {
    let [useful, runtime, mpi, unknown] = words::bar(split, BAR_WIDTH);
    format!(
        "{GREEN}{useful}{GREEN:#}{YELLOW}{runtime}{YELLOW:#}{RED}{mpi}{RED:#}{DIM}{unknown}{DIM:#}"
    )
}

fn ranks(job: &JobSummary) -> Vec<String> {
    let numbered =
        job.worlds.iter().zip(1..).flat_map(|(world, n)| world.ranks.iter().map(move |it| (n, it)));
    let mut ranks: Vec<(usize, &RankSummary)> = numbered.collect();
    let by_node = job.ranks().any(|rank| rank.record.group.is_some());
    let (noun, column, width, last) =
        if by_node { ("nodes", "Node", 16, "") } else { ("ranks", "Rank", 7, "  CPUs") };
    let (all, mut title) = (ranks.len(), None);
    let rows = if job.worlds.len() == 1 { MAX_RANK_ROWS } else { MAX_RANK_ROWS / 2 };
    if all > rows {
        let share =
            |rank: &RankSummary| rank.times.split.useful_ns.share_of(rank.times.split.total());
        ranks.sort_by(|a, b| share(b.1).total_cmp(&share(a.1)));
        let shown = rows - 1;
        ranks = (0..shown).map(|row| ranks[row * (all - 1) / (shown - 1)]).collect();
        title =
            Some(format!("{shown} of {all} {noun}, evenly spaced from the busiest to the idlest:"));
    }
    let lends = job.figures.times.shared.is_some();
    let [rest, third, fourth] =
        if lends { ["Waiting", "Borrowed", "Lent"] } else { ["MPI", "Preempted", "Asleep"] };
    let header = format!(
        "{:>width$}  {:<BAR_WIDTH$} {:>9}{:>8}{:>10}{:>8}{last}",
        column,
        match job.figures.hybrid {
            _ if lends => "█ useful  ░ waiting",
            Some(_) => "█ useful ▒ runtime ░ MPI",
            None => "█ useful  ░ MPI",
        },
        "Useful",
        rest,
        third,
        fourth
    );
    let row = |(world, rank): (usize, &RankSummary)| {
        let name = if job.worlds.len() > 1 {
            format!("{world}:{}", rank.rank)
        } else {
            rank.rank.to_string()
        };
        let (times, cpus) = (rank.times, plain(&rank.cpus().to_string(), 9));
        let name = if by_node { plain(&rank.record.host, width) } else { name };
        let shared = times.shared.unwrap_or_default();
        let [third, fourth] = if lends {
            [shared.borrowed_ns, shared.lent_ns].map(Some)
        } else {
            [times.off_cpu.map(|it| it.preempted_ns), times.off_cpu.map(|it| it.asleep_ns)]
        };
        let [mpi, third, fourth] =
            [Some(times.split.mpi_ns), third, fourth].map(|it| share(it, &times));
        format!(
            "{name:>width$}  {} {:>9}{mpi:>8}{third:>10}{fourth:>8}  {cpus}",
            bar(times.split),
            time(times.split.useful_ns)
        )
    };
    title.into_iter().chain(headed(&header, ranks.into_iter().map(row))).collect()
}

fn functions(figures: &Figures) -> Vec<String> {
    let total = figures.times.split.total();
    let top = figures
        .functions
        .iter()
        .sorted_by_key(|(_, it)| Reverse(it.time_ns))
        .take(MAX_FUNCTION_ROWS);
    let top = top
        .filter(|(_, it)| it.calls.is_some() || it.time_ns.share_of(total) >= 0.0005)
        .collect_vec();
    let calls = if top.iter().any(|(_, it)| it.calls.is_some()) {
        format!("{:>14}", "Calls")
    } else {
        String::new()
    };
    let header = format!("{:<34}{:>9}{:>8}{calls}", "MPI function", "Time", "Share");
    let rows = top.iter().map(|(name, it)| {
        let calls = it.calls.map(|calls| format!("{calls:>14}")).unwrap_or_default();
        format!(
            "{:<34}{:>9}{:>8}{calls}",
            plain(name, 33),
            time(it.time_ns),
            percent(it.time_ns.share_of(total))
        )
    });
    headed(&header, rows)
}

fn regions(job: &JobSummary) -> Vec<String> {
    let all = job
        .worlds
        .iter()
        .flat_map(|it| &it.regions)
        .sorted_by_key(|it| Reverse(it.whole.times.elapsed_ns));
    let more = all
        .len()
        .checked_sub(MAX_REGION_ROWS + 1)
        .map(|it| format!("{DIM}and {} more{DIM:#}", it + 1));
    let header = format!(
        "{:<34}{:>9}{:>12}{:>15}{:>9}",
        "Region", "Time", "Efficiency", "Communication", "Balance"
    );
    let rows = all.take(MAX_REGION_ROWS).map(|it| {
        let figures = it.whole.efficiency.map(|it| {
            [it.parallel_efficiency, it.communication_efficiency, it.load_balance].map(percent)
        });
        let [whole, communication, balance] = figures.unwrap_or_default();
        format!(
            "{:<34}{:>9}{whole:>12}{communication:>15}{balance:>9}",
            plain(it.name, 33),
            time(it.whole.times.elapsed_ns)
        )
    });
    headed(&header, rows.chain(more))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;

    fn shown(record: &Record) -> String {
        anstream::adapter::strip_str(&render(&JobSummary::of(record))).to_string()
    }

    #[test]
    fn a_small_job_lists_its_ranks() {
        let text = shown(&job(&[&[100, 25]]));
        for part in [
            "2 ranks on 1 node, 100 s",
            "Parallel efficiency          62.5%",
            "1  ██████░░░░░░░░░░░░░░░░░░ ",
            "MPI_Wait",
            "Advice: The load",
        ] {
            assert!(text.contains(part), "no {part:?} in\n{text}");
        }
    }

    #[test]
    fn any_job_fits_one_screen() {
        let node: Vec<_> = (0..128).map(|rank| 100 - rank % 90).collect();
        let large = job(&[node.as_slice(); 32]);
        let mut many = job(&[&[90, 10]]);
        many.worlds = vec![many.worlds[0].clone(); 500];
        many.command = vec!["\x1b[2J".repeat(100)];
        for (record, part) in [(large, "11 of 4096 ranks"), (many, "and 494 shorter worlds")] {
            let text = shown(&record);
            assert!(text.contains(part) && text.lines().count() <= 36, "{text}");
            assert!(text.lines().all(|line| line.chars().count() <= WIDTH), "{text}");
        }
    }
}
