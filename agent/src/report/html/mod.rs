//! The report as one page that stands alone: no script, and nothing to fetch. Its size is bounded,
//! however large the job. `maud` escapes all text, and users' text stands in no attribute.

mod calls;
mod files;
mod heat;
pub(crate) mod parts;
mod ranks;

use super::{
    advice::advice,
    caveats::caveats,
    efficiencies, steering,
    text::scope,
    words::{self, command, percent, plain, time},
};
use crate::record::{
    Estimate, Record,
    summary::{Figures, JobSummary, RankSummary, Times},
};
use ballast_common::{pop::Pop, units::Nanos};
use itertools::Itertools;
use maud::{Markup, html};
use parts::{ALL, bar, branch, digits, facts, key, length, name, page, section, sentences, table};
use std::cmp::Reverse;

const MAX_COMMAND_CHARACTERS: usize = 1000;
const MAX_WORLDS: usize = 20;
const MAX_REGIONS: usize = 40;

pub(super) fn render(job: &JobSummary) -> String {
    let (record, figures) = (job.record, &job.figures);
    let programs =
        programs(job.ranks()).or(record.command.first().cloned()).unwrap_or("Job".into());
    let notes = sentences("notes", "Notes", &caveats(job));
    let sections = if job.ranks().next().is_none() {
        vec![Some(without_ranks(record)), notes]
    } else {
        let mut advice = advice(job);
        if figures.times.shared.is_none() {
            advice.extend(steering::sentences(job));
        }
        let mut sections = vec![
            Some(tree(figures)),
            Some(time_spent(&figures.times)),
            sentences("advice", "Advice", &advice),
            notes,
            worlds(job),
            Some(heat::over_time(job)),
            Some(ranks::times(job)),
            ranks::lending(job),
            regions(job),
            calls::by_layer(figures),
        ];
        sections
            .extend(files::layers(&figures.modules).map(Some).chain([calls::by_function(figures)]));
        sections
    };
    let footer = "Times are summed over ranks. Errors are 99% intervals.";
    page(&programs, &heading(job, &programs), sections, footer)
}

fn programs<'a>(ranks: impl Iterator<Item = &'a RankSummary<'a>>) -> Option<String> {
    let names = ranks.map(|it| plain(&it.record.program, 60)).filter(|it| !it.is_empty());
    Some(names.unique().take(4).join(" + ")).filter(|it| !it.is_empty())
}

fn heading(job: &JobSummary, programs: &str) -> Markup {
    let record = job.record;
    let start = jiff::Timestamp::from_nanosecond(record.start_unix_ns.0.into()).ok();
    let about = [
        (job.rank_count() > 0).then(|| scope(job)),
        record.job.as_ref().map(|id| format!("job {id}")),
        record.user.as_ref().map(|user| format!("user {user}")),
        start.map(|it| it.strftime("%Y-%m-%d %H:%M UTC").to_string()),
    ];
    html! {
        h1 { (name(programs)) }
        p #command { code { (plain(&command(record), MAX_COMMAND_CHARACTERS)) } }
        p #scope {
            @for (index, part) in about.iter().flatten().enumerate() { @if index > 0 { " · " } (name(part)) }
        }
    }
}

fn without_ranks(record: &Record) -> Markup {
    let cpu =
        record.cpu.into_iter().flat_map(|it| [("User", it.user_ns), ("System", it.system_ns)]);
    let times = [("Elapsed", record.elapsed_ns)].into_iter().chain(cpu);
    let body = html! {
        (facts(times.map(|(name, it)| (name, time(it)))))
        p { "No MPI ranks were measured, so there are no efficiencies." }
    };
    section("command-time", "The command's time", &body)
}

fn grade(share: f64) -> &'static str {
    words::graded(share, ["good", "fair", "poor"])
}

/// A cell for an efficiency, with its error if that shows.
fn efficiency(estimate: Option<Estimate>) -> Markup {
    html! {
        td {
            @if let Some(Estimate { value, error }) = estimate {
                b class=(grade(value)) { (percent(value)) }
                @if let Some(error) = words::error(error) { " " small { (error) } }
            } @else { "?" }
        }
    }
}

fn tree(figures: &Figures) -> Markup {
    let nodes = efficiencies(figures);
    let body = if nodes.is_empty() {
        html! { p { "There are no efficiencies: too little of the time could be classified." } }
    } else {
        table(&[], nodes, ALL, |node| {
            let Estimate { value, error } = node.value;
            html! {
                (branch(node.depth, &html! { (node.label) }))
                td.wide {
                    div class={ "bar " (grade(value)) } {
                        i.estimate style={ "width:" (length(value)) } {}
                        i.error style={ "left:" (length(value - error)) ";right:" (length(1.0 - value - error)) } {}
                    }
                }
                (efficiency(Some(node.value)))
            }
        })
    };
    section("efficiency", "Efficiency", &body)
}

/// One thing that time goes to.
struct Kind {
    class: &'static str,
    label: &'static str,
    time: Nanos,
}

/// The kinds of time that the `whole` job has, and how much of each is in `part` of it.
fn kinds(whole: &Times, part: &Times) -> impl Iterator<Item = Kind> + use<> {
    let mpi = if whole.shared.is_some() { "Waiting" } else { "MPI" };
    let (all, own) = (whole.split, part.split);
    [
        (true, "useful", "Useful", own.useful_ns),
        (true, "mpi", mpi, own.mpi_ns),
        (!all.open_mp_ns.is_zero(), "open-mp", "OpenMP", own.open_mp_ns),
        (!all.offload_ns.is_zero(), "offload", "Offload", own.offload_ns),
        (!all.unknown_ns.is_zero(), "unknown", "Unknown", own.unknown_ns),
    ]
    .into_iter()
    .filter_map(|(is_shown, class, label, time)| is_shown.then_some(Kind { class, label, time }))
}

fn split_bar(whole: &Times, part: &Times) -> Markup {
    bar(kinds(whole, part).map(|it| (it.class, it.time.share_of(part.split.total()))))
}

fn time_spent(times: &Times) -> Markup {
    let off_cpu = times.off_cpu.into_iter().flat_map(|it| {
        [("Of the useful, asleep", it.asleep_ns), ("Of all, preempted", it.preempted_ns)]
    });
    let rows = kinds(times, times).map(|it| (key(it.class, it.label), it.time));
    let rows = rows.chain(off_cpu.map(|(label, sum)| (html! { small { (label) } }, sum)));
    let rows = table(&[], rows, ALL, |(label, sum)| {
        html! { th { (label) } td { (time(sum)) } td { (percent(sum.share_of(times.split.total()))) } }
    });
    section("time", "Where the time went", &html! { (split_bar(times, times)) (rows) })
}

const SHARES: [&str; 3] = ["Parallel efficiency", "Communication", "Load balance"];

/// The cells under [`SHARES`].
fn shares<T: Copy>(pop: Option<Pop<T>>, estimate: impl Fn(T) -> Estimate) -> Markup {
    let values =
        pop.map(|it| [it.parallel_efficiency, it.communication_efficiency, it.load_balance]);
    html! { @for index in 0..SHARES.len() { (efficiency(values.map(|it| estimate(it[index])))) } }
}

fn worlds(job: &JobSummary) -> Option<Markup> {
    let all =
        job.worlds.iter().zip(1..).sorted_by_key(|(it, _)| Reverse(it.figures.times.split.total()));
    let headings = [&["World", "", "Ranks", "Elapsed"][..], &SHARES].concat();
    let rows = table(&headings, all, (MAX_WORLDS, "world"), |(world, number): (_, usize)| {
        html! {
            th { (number) " " small { (name(&programs(world.ranks.iter()).unwrap_or_default())) } }
            td.wide { (split_bar(&job.figures.times, &world.figures.times)) }
            td { (world.ranks.iter().map(RankSummary::count).sum::<usize>()) }
            td { (time(world.figures.elapsed_ns)) }
            (shares(world.figures.efficiency, |it| it))
        }
    });
    (job.worlds.len() > 1).then(|| section("worlds", "Worlds", &rows))
}

fn regions(job: &JobSummary) -> Option<Markup> {
    let all = job
        .worlds
        .iter()
        .zip(1..)
        .flat_map(|(world, n)| world.regions.iter().map(move |it| (n, it)));
    let all = all.sorted_by_key(|(_, it)| Reverse(it.whole.times.elapsed_ns));
    let longest = all.as_slice().first()?.1.whole.times.elapsed_ns;
    let headings = [&["Region", "", "Time", "Ranks"][..], &SHARES].concat();
    let rows = table(&headings, all, (MAX_REGIONS, "region"), |(world, region): (usize, _)| {
        let (whole, long) = (region.whole, region.whole.times.elapsed_ns.share_of(longest));
        let useful = whole.times.load().efficiency();
        html! {
            th { (name(region.name)) @if job.worlds.len() > 1 { " " small { "in world " (world) } } }
            td.wide { (bar(useful.into_iter().flat_map(|it| [("useful", long * it), ("mpi", long * (1.0 - it))]))) }
            td { (time(whole.times.elapsed_ns)) }
            td { (digits(whole.ranks)) }
            (shares(whole.efficiency, |value| Estimate { value, error: 0.0 }))
        }
    });
    Some(section("regions", "Regions", &rows))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{World, examples::job};

    fn sections(record: &Record) -> Vec<String> {
        let page = render(&JobSummary::of(record));
        page.split("<section id=\"")
            .skip(1)
            .map(|it| it.split('"').next().unwrap().into())
            .collect()
    }

    #[test]
    fn sections_with_nothing_to_show_are_left_out() {
        let all = ["efficiency", "time", "advice", "timeline", "ranks", "functions"];
        assert_eq!(sections(&job(&[&[100, 25]])), all);
        assert_eq!(sections(&Record::default()), ["command-time"]);
        let empty = Record { worlds: vec![World::default()], ..Record::default() };
        assert_eq!(sections(&empty), ["command-time"]);
    }

    #[test]
    fn many_worlds_make_no_larger_a_page() {
        let mut record = job(&[&[90, 10]]);
        record.worlds = vec![record.worlds[0].clone(); 500];
        let page = render(&JobSummary::of(&record));
        assert!(page.contains("And 480 more worlds.") && page.len() < 60_000, "{}", page.len());
    }
}
