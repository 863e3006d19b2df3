//! Where each rank's time went, and what it lent and borrowed. Of many ranks, the tables list the extremes.

use super::{
    kinds,
    parts::{ALL, bar, facts, key, name, plot, rectangle, section, table},
    split_bar,
};
use crate::record::{
    lent::Shared,
    summary::{JobSummary, RankSummary, Times},
};
use crate::report::{
    steering,
    words::{count, percent, plain, steps, time},
};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{Markup, html};
use std::cmp::Reverse;

/// More ranks than this are drawn, and not listed.
const MAX_LISTED: usize = 16;
const EXTREMES: usize = 5;
const MAX_COLUMNS: usize = 256;
const HEIGHT: usize = 160;

/// A rank in its world.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    /// The index of its world.
    pub(super) world: usize,
    pub(super) rank: &'a RankSummary<'a>,
    has_other_worlds: bool,
}

pub(super) fn seats<'a>(job: &'a JobSummary) -> impl Iterator<Item = Seat<'a>> {
    let has_other_worlds = job.worlds.len() > 1;
    job.worlds.iter().enumerate().flat_map(move |(world, it)| {
        it.ranks.iter().map(move |rank| Seat { world, rank, has_other_worlds })
    })
}

impl Seat<'_> {
    /// "3", or "2:3" in the second of several worlds.
    pub(super) fn label(self) -> String {
        let world = self.has_other_worlds.then(|| (self.world + 1).to_string());
        let own = self
            .rank
            .record
            .group
            .map_or(self.rank.rank.to_string(), |it| count(it.ranks as usize, "rank"));
        world.into_iter().chain([own]).join(":")
    }

    fn share(self, part: Nanos) -> f64 {
        part.share_of(self.rank.times.split.total())
    }

    fn heading(self) -> Markup {
        html! { th { (self.label()) " " small { "on " (name(&self.rank.record.host)) } } }
    }
}

fn listed(job: &JobSummary, title: &str, seats: &[Seat]) -> Markup {
    let whole = &job.figures.times;
    let mut headings = vec![title, ""];
    headings.extend(kinds(whole, whole).map(|it| it.label));
    headings.extend(whole.off_cpu.iter().flat_map(|_| ["Preempted", "Asleep"]));
    headings.extend(["Elapsed", "CPUs"]);
    table(&headings, seats, ALL, |seat| {
        let times = &seat.rank.times;
        let off_cpu =
            [times.off_cpu.map(|it| it.preempted_ns), times.off_cpu.map(|it| it.asleep_ns)];
        html! {
            (seat.heading())
            td.wide { (split_bar(whole, times)) }
            @for kind in kinds(whole, times) { td { (percent(seat.share(kind.time))) } }
            @for part in off_cpu.into_iter().filter(|_| whole.off_cpu.is_some()) {
                td { (part.map_or("?".into(), |it| percent(seat.share(it)))) }
            }
            td { (time(seat.rank.elapsed_ns)) }
            td { (plain(&seat.rank.cpus().to_string(), 16)) }
        }
    })
}

/// One stacked column for every few of `seats`.
fn drawn(whole: &Times, seats: &[Seat], noun: &str) -> Markup {
    let each = seats.len().div_ceil(MAX_COLUMNS);
    let mut outlines = kinds(whole, whole).map(|it| (it.class, String::new())).collect_vec();
    for (column, seats) in seats.chunks(each).enumerate() {
        let times: Times = seats.iter().map(|it| it.rank.times).sum();
        let level = |time: Nanos| steps(time.share_of(times.split.total()), HEIGHT);
        let mut below = Nanos::ZERO;
        for (kind, (_, outline)) in kinds(whole, &times).zip(&mut outlines) {
            let (bottom, top) = (level(below), level(below + kind.time));
            outline
                .push_str(&rectangle([column * each, HEIGHT - top], [seats.len(), top - bottom]));
            below += kind.time;
        }
    }
    let paths = html! { @for (class, outline) in outlines { path class=(class) d=(outline) {} } };
    let labels = [100, 50, 0].map(|it| (1.0 - f64::from(it) / 100.0, format!("{it}%")));
    html! {
        (plot("Shares of the time, from the busiest to the idlest", ([seats.len(), HEIGHT], HEIGHT), labels, &paths))
        .ends {
            span { "busiest" }
            span { "all " (count(seats.len(), noun)) @if each > 1 { ", " (each) " to a column" } }
            span { "idlest" }
        }
        p.legend { @for kind in kinds(whole, whole) { (key(kind.class, kind.label)) } }
    }
}

pub(super) fn times(job: &JobSummary) -> Markup {
    let mut seats = seats(job).collect_vec();
    let noun = if job.ranks().any(|it| it.record.group.is_some()) { "node" } else { "rank" };
    let body = if seats.len() <= MAX_LISTED {
        listed(job, "Rank", &seats)
    } else {
        let useful = |it: &Seat| it.share(it.rank.times.split.useful_ns);
        seats.sort_by(|a, b| useful(b).total_cmp(&useful(a)));
        html! {
            (drawn(&job.figures.times, &seats, noun))
            (listed(job, "Busiest", &seats[..EXTREMES]))
            (listed(job, "Idlest", &seats[seats.len() - EXTREMES..]))
        }
    };
    section("ranks", &format!("Where each {noun}'s time went"), &body)
}

pub(super) fn lending(job: &JobSummary) -> Option<Markup> {
    let whole = job.figures.times.shared?;
    let sums = [("Lent", whole.lent_ns), ("Borrowed", whole.borrowed_ns)];
    let to_jobs = Some(("Lent to other jobs", whole.lent_to_jobs_ns)).filter(|it| !it.1.is_zero());
    let parts = seats(job).filter_map(|it| Some((it, it.rank.times.shared?))).collect_vec();
    let most = parts.iter().map(|(_, it)| it.lent_ns.max(it.borrowed_ns)).max()?;
    let leaders = |title, class, time_of: fn(&Shared) -> Nanos| {
        let rows = parts.iter().map(|(seat, it)| (seat, time_of(it))).filter(|it| !it.1.is_zero());
        let rows = rows.sorted_by_key(|it| Reverse(it.1));
        table(&[title, "", "CPU time"], rows, (EXTREMES, "rank"), |(seat, part)| {
            html! { (seat.heading()) td.wide { (bar([(class, part.share_of(most))])) } td { (time(part)) } }
        })
    };
    let body = html! {
        (facts(sums.into_iter().chain(to_jobs).map(|(name, sum)| (name, time(sum)))))
        .columns {
            (leaders("Lender", "mpi", |it| it.lent_ns))
            (leaders("Borrower", "useful", |it| it.borrowed_ns))
        }
        @for sentence in steering::sentences(job) { p { (sentence) } }
    };
    Some(section("lending", "Lending", &body))
}
