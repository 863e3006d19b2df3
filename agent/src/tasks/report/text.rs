//! A run on one screen.

use super::{ACCOUNTED, COMPARED, Outcome, accounted, compared};
use crate::report::words::{count, percent, plain};
use itertools::Itertools;

const MAX_ROWS: usize = 16;

/// Columns as wide as their cells, the first to the left. At most `most` rows follow the headings.
fn table<const N: usize>(
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    most: usize,
) -> String {
    let more = rows.len().saturating_sub(most);
    let rows = [headings.map(String::from)]
        .into_iter()
        .chain(rows.take(most).map(|it| it.map(|it| plain(&it, 70))))
        .collect_vec();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|it| it[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cell = |(column, (text, width))| {
            if column == 0 { format!("{text:width$}") } else { format!("{text:>width$}") }
        };
        row.iter().zip(widths).enumerate().map(cell).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter()
        .map(line)
        .chain((more > 0).then(|| format!("And {}.\n", count(more, "more row"))))
        .collect()
}

fn notes(outcome: &Outcome) -> String {
    outcome
        .notes
        .iter()
        .map(|it| textwrap::fill(&format!("Note: {}", plain(it, 400)), 100) + "\n")
        .collect()
}

pub(super) fn render(outcome: &Outcome) -> String {
    let history = &outcome.history;
    let facts = outcome.facts().into_iter().map(|(label, value, remark)| {
        format!("{label:<17} {value:>9}  {remark}").trim_end().to_owned() + "\n"
    });
    let loads = history.resources.iter().zip(outcome.loads());
    let loads = loads.map(|(it, (stays, share))| {
        [it.name.clone(), it.units.to_string(), stays.to_string(), percent(share)]
    });
    let failures = history
        .tasks
        .iter()
        .zip(&history.fates)
        .filter_map(|(task, fate)| Some((&task.name, fate.state.cause()?)));
    let failures = failures
        .take(MAX_ROWS)
        .map(|(name, why)| format!("Failed: {}: {}\n", plain(name, 80), plain(why, 400)));
    let parts = [
        format!(
            "Ballast: {}\n{}\n",
            plain(&outcome.subject.to_string_lossy(), 200),
            outcome.heading()
        ),
        facts.collect(),
        table(["Resource", "Units", "Stays", "Busy"], loads, MAX_ROWS),
        if outcome.accounts.is_empty() {
            String::new()
        } else {
            table(ACCOUNTED, outcome.accounts.iter().map(accounted), MAX_ROWS)
        },
        failures.collect::<String>() + &notes(outcome),
    ];
    parts.iter().filter(|it| !it.is_empty()).join("\n")
}

pub(super) fn comparison(sorted: &[&Outcome]) -> String {
    table(COMPARED, compared(sorted).into_iter(), usize::MAX)
        + &sorted.first().map(|it| notes(it)).unwrap_or_default()
}
