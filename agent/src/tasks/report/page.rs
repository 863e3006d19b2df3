//! A run as one page, from the parts of the job report.

use super::{ACCOUNTED, COMPARED, Outcome, accounted, compared, excess, gantt};
use crate::{
    report::{
        html::parts::{ALL, bar, facts, key, length, name, page, section, sentences, table},
        words::{percent, time},
    },
    tasks::history::History,
};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{Markup, html};
use std::cmp::Reverse;

const MAX_TASKS: usize = 200;
const MAX_RESOURCES: usize = 64;

fn whole(outcome: &Outcome, about: &str, sections: Vec<Option<Markup>>) -> String {
    let title = outcome.subject.file_name().unwrap_or_default().to_string_lossy();
    let header = html! { h1 { (name(&title)) } p #scope { (about) } };
    let sections = sections.into_iter().chain([sentences("notes", "Notes", &outcome.notes)]);
    page(&title, &header, sections, "Times count from when the first task was known.")
}

fn cells<const N: usize>(row: [String; N]) -> Markup {
    html! { @for (column, cell) in row.into_iter().enumerate() { @if column == 0 { th { (name(&cell)) } } @else { td { (cell) } } } }
}

/// Each task's planned time above its real one. If they are too many, the failed and the longest.
fn tasks(history: &History, label: &str) -> Markup {
    let (origin, mut stays) =
        (history.origin(), history.stays.iter().into_group_map_by(|it| it.task));
    let end = history
        .fates
        .iter()
        .filter_map(|it| Some(it.planned?[1] - origin))
        .fold(history.makespan(), Nanos::max);
    let all = (0..history.tasks.len()).map(|id| {
        let stays = stays.remove(&id).unwrap_or_default();
        (id, stays.iter().map(|it| it.end - it.start).sum::<Nanos>(), stays)
    });
    let mut all = all
        .sorted_by_key(|it| (history.fates[it.0].state.cause().is_none(), Reverse(it.1)))
        .collect_vec();
    let shown = all.len().min(MAX_TASKS);
    all[..shown].sort_by_key(|it| (it.2.is_empty(), it.2.first().map(|it| it.start)));
    let span = |class: &str, span: Option<[Nanos; 2]>| {
        html! { .bar { @if let Some([from, to]) = span {
            i class=(class) style={ "margin-left:" (length((from - origin).share_of(end))) ";min-width:1px;width:" (length((to - from).share_of(end))) } {}
        } } }
    };
    let rows = table(
        &["Task", "", "Resource", "Start", "Planned", label, "Off by", "State"],
        all,
        (MAX_TASKS, "task"),
        |(id, spent, stays)| {
            let fate = &history.fates[id];
            let (real, planned) = (
                stays.first().zip(stays.last()).map(|(first, last)| [first.start, last.end]),
                fate.planned.map(|[from, to]| to - from),
            );
            html! {
                th { (name(&history.tasks[id].name)) @if let Some(why) = fate.state.cause() { " " small { (name(why)) } } }
                td.wide { (span("nested", fate.planned)) (span("useful", real)) }
                td { (name(&stays.iter().map(|it| &history.resources[it.resource].name).dedup().take(4).join(" → "))) }
                td { @if let Some([start, _]) = real { (time(start - origin)) } }
                td { (planned.map(time).unwrap_or_default()) }
                td { @if real.is_some() { (time(spent)) } }
                td { @if let Some(planned) = planned.filter(|_| real.is_some()) { (excess(spent, planned)) } }
                td { (fate.state.word()) }
            }
        },
    );
    html! { p.legend { (key("nested", "first planned")) (key("useful", &label.to_lowercase())) } (rows) }
}

pub(super) fn render(outcome: &Outcome) -> String {
    let (history, figures) = (&outcome.history, outcome.facts());
    let summary = html! {
        (facts(figures.iter().map(|it| (it.0, it.1.clone()))))
        p.remark { @for (label, _, remark) in figures.iter().filter(|it| !it.2.is_empty()) { (label) ": " (remark) ". " } }
    };
    let loads = history.resources.iter().zip(outcome.loads());
    let loads = table(
        &["Resource", "", "Units", "Stays", "Busy"],
        loads,
        (MAX_RESOURCES, "resource"),
        |(it, (stays, share))| {
            html! { th { (name(&it.name)) } td.wide { (bar([("useful", share)])) } td { (it.units) } td { (stays) } td { (percent(share)) } }
        },
    );
    let accounts =
        table(&ACCOUNTED, outcome.accounts.iter().map(accounted), (MAX_TASKS, "task"), cells);
    let label = if outcome.lower_bound.is_some() { "Simulated" } else { "Real" };
    let sections = vec![
        Some(section("summary", "Time and energy", &summary)),
        (!history.stays.is_empty())
            .then(|| section("gantt", "Gantt chart", &gantt::chart(history))),
        Some(section("resources", "Resources", &loads)),
        (!outcome.accounts.is_empty()).then(|| section("malleable", "Malleable tasks", &accounts)),
        Some(section(
            "tasks",
            &format!("Planned and {} times", label.to_lowercase()),
            &tasks(history, label),
        )),
    ];
    whole(outcome, &outcome.heading(), sections)
}

pub(super) fn comparison(sorted: &[&Outcome]) -> String {
    let Some(best) = sorted.first() else { return String::new() };
    let sections = vec![
        Some(section("algorithms", "Algorithms", &table(&COMPARED, compared(sorted), ALL, cells))),
        Some(section(
            "gantt",
            &format!("The shortest run, by {}", best.history.algorithm),
            &gantt::chart(&best.history),
        )),
    ];
    whole(best, "Every algorithm, simulated", sections)
}
