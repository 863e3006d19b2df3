//! Time by layer and by function, summed over the ranks. Shares are of all the ranks' time.

use super::parts::{bar, branch, digits, key, name, section, table};
use crate::record::{
    FunctionTime, layers,
    modules::{Table, catalogue},
    summary::Figures,
};
use crate::report::words::{count, percent, time};
use ballast_common::units::Nanos;
use itertools::Itertools;
use maud::{Markup, html};
use std::cmp::Reverse;

const MAX_LAYERS: usize = 40;
const MAX_FUNCTIONS: usize = 8;
const MAX_MODULES: usize = 12;

pub(super) fn by_layer(figures: &Figures) -> Option<Markup> {
    let (layers, total) = (layers::tree(&figures.modules), figures.times.split.total());
    let longest = layers.iter().map(|it| it.time_ns).max()?;
    let headings = ["Layer", "", "Calls", "Time", "Share", "Own time"];
    let rows = table(&headings, layers, (MAX_LAYERS, "layer"), |it| {
        let parts = [("useful", it.own_ns), ("nested", it.time_ns - it.own_ns)];
        html! {
            (branch(it.depth, &name(catalogue::title(it.name))))
            td.wide { (bar(parts.map(|(class, part)| (class, part.share_of(longest))))) }
            td { (digits(it.calls)) }
            td { (time(it.time_ns)) }
            td { (percent(it.time_ns.share_of(total))) }
            td { (time(it.own_ns)) }
        }
    });
    let body = html! {
        (rows)
        p.legend { (key("useful", "own time")) (key("nested", "in the layers that it calls")) }
    };
    Some(section("layers", "Time by layer", &body))
}

/// Rows of one kind in one module.
struct Listing<'a> {
    module: &'a str,
    noun: &'static str,
    class: &'static str,
    rows: Vec<(&'a str, FunctionTime)>,
}

impl<'a> Listing<'a> {
    fn of(module: &'a str, noun: &'static str, table: &'a Table) -> Self {
        let rows = table.iter().map(|(name, row)| (name.as_str(), row.into()));
        let class = if module == catalogue::GPU.name { "offload" } else { "useful" };
        Self { module, noun, class, rows: rows.collect() }
    }

    fn draw(&self, total: Nanos) -> Option<Markup> {
        let longest = self.rows.iter().map(|(_, it)| it.time_ns).max()?;
        let has_calls = self.rows.iter().any(|(_, it)| it.calls.is_some());
        let by = format!("By {}", self.noun);
        let mut headings = vec![by.as_str(), "", "Time", "Share"];
        headings.extend(has_calls.then_some("Calls"));
        let rows = self.rows.iter().sorted_by_key(|(_, it)| Reverse(it.time_ns));
        let rows = table(&headings, rows, (MAX_FUNCTIONS, self.noun), |(function, it)| {
            html! {
                th { code { (name(function)) } }
                td.narrow { (bar([(self.class, it.time_ns.share_of(longest))])) }
                td { (time(it.time_ns)) }
                td { (percent(it.time_ns.share_of(total))) }
                @if has_calls { td { (it.calls.map_or("?".into(), digits)) } }
            }
        });
        Some(rows)
    }
}

pub(super) fn by_function(figures: &Figures) -> Option<Markup> {
    let rows = figures.functions.iter().map(|(name, it)| (*name, *it)).collect();
    let mpi = vec![Listing { module: catalogue::MPI.name, noun: "function", class: "mpi", rows }];
    let others = figures.modules.known().sorted_by_key(|(_, it)| Reverse(it.totals.get("time_ns")));
    let others = others.map(|(name, it)| {
        vec![
            Listing::of(name, "function", &it.functions),
            Listing::of(name, "kind", &it.categories),
        ]
    });
    let modules = [mpi].into_iter().chain(others);
    let modules = modules.filter(|it| it.iter().any(|it| !it.rows.is_empty())).collect_vec();
    let more = modules.len().saturating_sub(MAX_MODULES);
    let body = html! {
        .columns {
            @for listings in modules.iter().take(MAX_MODULES) {
                div {
                    h3 { (name(catalogue::title(listings[0].module))) }
                    @for rows in listings.iter().filter_map(|it| it.draw(figures.times.split.total())) { (rows) }
                }
            }
        }
        @if more > 0 { p.remark { "And " (count(more, "more module")) "." } }
    };
    (!modules.is_empty()).then(|| section("functions", "Time by function", &body))
}
