//! The Gantt chart: a band for each resource, with a row for each unit. Its size is bounded.

use crate::{
    report::{
        html::parts::{axis, plot, rectangle},
        words::{plain, steps, time},
    },
    tasks::history::{History, State, Stay},
};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{Markup, html};
use std::collections::{BTreeMap, BTreeSet};

const COLUMNS: usize = 2000;
const MAX_ROWS: usize = 128;
const MAX_LABELS: usize = 24;
/// With more stays than this, they have no titles, and share their paths.
const MAX_TITLES: usize = 2000;
const HUES: usize = 12;
/// A row's height in the drawing, of which one is the gap.
const ROW: usize = 8;

/// Each stay with its units. It keeps those that its task has just had.
fn seated(history: &History) -> Vec<(&Stay, Vec<usize>)> {
    let mut units = history
        .resources
        .iter()
        .map(|it| vec![(Nanos::ZERO, usize::MAX); it.units as usize])
        .collect_vec();
    let seat = |stay: &'_ Stay| {
        let units = &mut units[stay.resource];
        let free = units.iter().positions(|it| it.0 <= stay.start);
        let taken = free
            .sorted_by_key(|it| units[*it].1 != stay.task)
            .take(stay.width as usize)
            .collect_vec();
        for it in &taken {
            units[*it] = (stay.end, stay.task);
        }
        taken
    };
    let stays = history.stays.iter().sorted_by_key(|it| it.start).collect_vec();
    stays.iter().copied().zip(stays.iter().copied().map(seat)).collect()
}

pub(super) fn chart(history: &History) -> Markup {
    let (origin, length) = (history.origin(), history.makespan());
    let units = history.resources.iter().map(|it| it.units as usize);
    let (all, firsts) = (
        units.clone().sum::<usize>(),
        units.scan(0, |next, it| Some(std::mem::replace(next, *next + it))).collect_vec(),
    );
    let (each, has_titles) = (all.div_ceil(MAX_ROWS), history.stays.len() <= MAX_TITLES);
    let rows = all.div_ceil(each);
    // Without titles, a stay that is narrower than this is drawn as wide, and one is drawn in each place.
    let grain = if has_titles { 1 } else { 8 };
    let (mut paths, mut drawn) = (BTreeMap::<_, String>::new(), BTreeSet::new());
    for (stay, units) in seated(history) {
        let [from, to] = [stay.start, stay.end]
            .map(|it| steps((it - origin).share_of(length), COLUMNS / grain) * grain);
        let (task, state) = (&history.tasks[stay.task], &history.fates[stay.task].state);
        let site = &history.resources[stay.resource].name;
        let title = has_titles.then(|| {
            format!(
                "{} on {}: {} from {}",
                plain(&task.name, 80),
                plain(site, 40),
                time(stay.end - stay.start),
                time(stay.start - origin)
            )
        });
        let colour = if *state == State::Done {
            format!("hsl({} 45% 55%)", 70 + stay.task * 5 % HUES * 20)
        } else {
            "var(--poor)".into()
        };
        let places = units
            .iter()
            .map(|it| (firsts[stay.resource] + it) / each)
            .filter(|row| drawn.insert((*row, from, to)));
        let outline = places
            .map(|row| rectangle([from, row * ROW], [(to - from).max(grain + 1) - 1, ROW - 1]))
            .join("");
        paths.entry((colour, title)).or_default().push_str(&outline);
    }
    let labels = history.resources.iter().zip(&firsts).step_by(firsts.len().div_ceil(MAX_LABELS));
    let labels = labels.map(|(it, first)| {
        ((*first as f64 + f64::from(it.units) / 2.0) / all as f64, plain(&it.name, 20))
    });
    let paths = html! {
        @for ((colour, title), outline) in paths {
            path style={ "fill:" (colour) } d=(outline) { @if let Some(text) = title { title { (text) } } }
        }
    };
    html! {
        (plot("Which task ran where and when", ([COLUMNS, rows * ROW], rows * (512 / rows).min(32)), labels, &paths))
        (axis(length))
        p.remark {
            @if each > 1 { "A row stands for " (each) " units. " } @else { "A row is one CPU, rank or device. " }
            "Red did not finish." @if has_titles { " Point at a bar for its task." }
        }
    }
}
