//! What the page's sections are built from: tables, bars and charts, with the classes of `style.css`.

use crate::report::words::{count, plain, time};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// A longer name is cut.
const MAX_NAME_CHARACTERS: usize = 240;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
const MAX_TICKS: u64 = 9;

/// A page that stands alone.
pub(crate) fn page(
    title: &str,
    header: &Markup,
    sections: impl IntoIterator<Item = Option<Markup>>,
    footer: &str,
) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (plain(title, 80)) " · Ballast" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header { p.brand { "Ballast" } (header) }
                main { @for section in sections.into_iter().flatten() { (section) } }
                footer { (footer) " Made by Ballast " (env!("CARGO_PKG_VERSION")) "." }
            }
        }
    };
    page.into_string() + "\n"
}

/// A card with a list, unless that is empty.
pub(crate) fn sentences(id: &str, title: &str, sentences: &[String]) -> Option<Markup> {
    let list = html! { ul { @for sentence in sentences { li { (sentence) } } } };
    (!sentences.is_empty()).then(|| section(id, title, &list))
}

/// One card of the page.
pub(crate) fn section(id: &str, title: &str, body: &Markup) -> Markup {
    html! { section id=(id) { h2 { (title) } (body) } }
}

/// A user's text. It cannot turn the direction of the text around it.
pub(crate) fn name(text: &str) -> Markup {
    html! { bdi { (plain(text, MAX_NAME_CHARACTERS)) } }
}

/// "1,234,567".
pub(crate) fn digits(number: u64) -> String {
    let text = number.to_string();
    text.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}

/// The first `most` of `rows`, each drawn by `cells`, and how many of that `noun` are left out.
pub(crate) fn table<Row>(
    headings: &[&str],
    rows: impl IntoIterator<Item = Row>,
    (most, noun): (usize, &str),
    cells: impl Fn(Row) -> Markup,
) -> Markup {
    let mut rows = rows.into_iter();
    html! {
        .table {
            table {
                @if !headings.is_empty() {
                    thead { tr { @for heading in headings { th { (heading) } } } }
                }
                tbody { @for row in rows.by_ref().take(most) { tr { (cells(row)) } } }
            }
            @let more = rows.count();
            @if more > 0 { p.remark { "And " (count(more, &format!("more {noun}"))) "." } }
        }
    }
}

/// For a [`table`] whose rows are few by nature.
pub(crate) const ALL: (usize, &str) = (usize::MAX, "");

/// The first cell of a row in a tree.
pub(crate) fn branch(depth: usize, label: &Markup) -> Markup {
    html! { th style={ "--depth:" (depth) } { (label) } }
}

/// A share as a length in CSS.
pub(crate) fn length(share: f64) -> String {
    format!("{:.2}%", share.clamp(0.0, 1.0) * 100.0)
}

/// Shares end to end, each with its class.
pub(crate) fn bar<'a>(parts: impl IntoIterator<Item = (&'a str, f64)>) -> Markup {
    html! {
        .bar {
            @for (class, share) in parts.into_iter().filter(|(_, share)| *share > 0.0) {
                i class=(class) style={ "width:" (length(share)) } {}
            }
        }
    }
}

/// What a class's colour stands for.
pub(crate) fn key(class: &str, meaning: &str) -> Markup {
    html! { span { i class={ "key " (class) } {} (meaning) } }
}

/// Figures in large print, under their names.
pub(crate) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { dl { @for (name, value) in facts { div { dt { (name) } dd { (value) } } } } }
}

/// A drawing of so many `units`, stretched to the page's width and to `pixels` in height. `labels`
/// stand to its left, each at a share of the height.
pub(crate) fn plot(
    description: &str,
    (units, pixels): ([usize; 2], usize),
    labels: impl IntoIterator<Item = (f64, String)>,
    paths: &Markup,
) -> Markup {
    html! {
        .plot {
            svg role="img" aria-label=(description) height=(pixels) preserveAspectRatio="none"
                viewBox={ "0 0 " (units[0]) " " (units[1]) } { (paths) }
            @for (at, label) in labels { span style={ "top:" (length(at)) } { (label) } }
        }
    }
}

/// Round times under a [`plot`] of that `span`, each with room for its label before the end.
pub(crate) fn axis(span: Nanos) -> Markup {
    // Long times are told in hours.
    let unit = if span.seconds() < 20_000.0 { 1000 } else { 3_600_000_000_000_u64 };
    let round =
        (0..10).flat_map(|it| [1, 2, 5].map(|lead| unit.saturating_mul(lead * 10_u64.pow(it))));
    let step = round.into_iter().find(|it| span.0 / it < MAX_TICKS).unwrap_or(u64::MAX);
    let ticks = (0..MAX_TICKS)
        .map(|it| Nanos(step.saturating_mul(it)))
        .filter(|it| *it < span.scaled(0.95));
    html! { .axis { @for tick in ticks { span style={ "left:" (length(tick.share_of(span))) } { (time(tick)) } } } }
}

/// A rectangle, as part of a path.
pub(crate) fn rectangle([x, y]: [usize; 2], [width, height]: [usize; 2]) -> String {
    format!("M{x} {y}h{width}v{height}H{x}z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_come_in_threes() {
        assert_eq!([0, 999, 1000, 12_345_678].map(digits), ["0", "999", "1,000", "12,345,678"]);
    }

    #[test]
    fn a_table_says_what_it_leaves_out() {
        let page = table(&[], 0..5, (3, "file"), |row| html! { td { (row) } }).into_string();
        assert!(page.contains("<td>2</td></tr></tbody>") && page.contains("And 2 more files."));
    }
}
