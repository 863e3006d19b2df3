//! A plan drawn on its topology. Packages, NUMA nodes and the larger caches are indented headings.
//! Under the lowest of them come its cores, with each CPU's number above its rank.

use crate::{
    control::topology::{Kind, Object, Topology},
    cpus::{CpuSet, ranges},
};
use anstyle::{AnsiColor, Style};
use ballast_common::units::{Cpu, RankId};
use itertools::Itertools;
use std::collections::BTreeMap;

const LEGEND: &str = "[ ] a core   * several ranks   . no rank   x not allowed";
const COLOURS: [AnsiColor; 5] =
    [AnsiColor::Green, AnsiColor::Yellow, AnsiColor::Cyan, AnsiColor::Magenta, AnsiColor::Blue];

struct Drawing<'a> {
    allowed: &'a CpuSet,
    ranks: BTreeMap<Cpu, Vec<RankId>>,
    /// Columns for one CPU, and for a line.
    cell: usize,
    width: usize,
    lines: Vec<String>,
}

/// Two pieces of text of one width, one above the other. Only the lower has colours.
type Piece = [String; 2];

pub(super) fn draw(
    topology: &Topology,
    allowed: &CpuSet,
    plan: &[(RankId, CpuSet)],
    width: usize,
) -> String {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (rank, mask) in plan {
        mask.iter().for_each(|cpu| ranks.entry(cpu).or_default().push(*rank));
    }
    let numbers =
        topology.cpus().iter().map(u32::from).chain(plan.iter().map(|(rank, _)| rank.0)).max();
    let cell = numbers.unwrap_or(0).to_string().len();
    let mut drawing = Drawing { allowed, ranks, cell, width, lines: Vec::new() };
    drawing.section(topology.root(), 0);
    format!("{}\n\n{LEGEND}\n", drawing.lines.join("\n"))
}

/// An object, and those below it that have the same CPUs.
fn chain(object: &Object) -> impl Iterator<Item = &Object> {
    std::iter::successors(Some(object), |it| it.children.iter().exactly_one().ok())
}

fn is_one_core(object: &Object) -> bool {
    chain(object).any(|it| matches!(it.kind, Kind::Core | Kind::Cpu(_)))
}

fn is_heading(object: &Object) -> bool {
    matches!(object.kind, Kind::Package(_) | Kind::Cache { level: 3.., .. })
        || !object.numa_nodes.is_empty()
        || object.children.iter().any(is_heading)
}

fn names(object: &Object) -> impl Iterator<Item = String> {
    let own = match object.kind {
        Kind::Machine => Some("Machine".into()),
        Kind::Package(number) => Some(format!("Package {number}")),
        Kind::Cache { level, bytes } if bytes % (1 << 20) == 0 && bytes > 0 => {
            Some(format!("L{level} {} MiB", bytes >> 20))
        }
        Kind::Cache { level, bytes } => Some(format!("L{level} {} KiB", bytes >> 10)),
        Kind::Group | Kind::Core | Kind::Cpu(_) => None,
    };
    own.into_iter().chain(object.numa_nodes.iter().map(|number| format!("NUMA node {number}")))
}

impl Drawing<'_> {
    fn section(&mut self, object: &Object, indent: usize) {
        let last = chain(object).last().unwrap_or(object);
        let names = chain(object).flat_map(names).join(", ");
        let (bold, names) = (Style::new().bold(), if names.is_empty() { "Group" } else { &names });
        self.lines.push(format!("{:indent$}{bold}{names}{bold:#}", ""));
        if last.children.iter().any(is_heading) {
            return last.children.iter().for_each(|child| self.section(child, indent + 2));
        }
        let parts = if is_one_core(object) { std::slice::from_ref(object) } else { &last.children };
        self.rows(parts.iter().flat_map(|it| self.pieces(it)).collect(), indent + 2);

        // The cells have no room for the ranks that share a CPU.
        let cpus = object.cpus();
        let shared = cpus.iter().filter_map(|cpu| self.ranks.get(cpu)).filter(|it| it.len() > 1);
        let list = ranges(shared.dedup().flatten().sorted().dedup().map(|it| it.0..=it.0));
        if !list.is_empty() {
            let start = format!("{:indent$}  *    ", "");
            let rest = " ".repeat(start.len());
            let options =
                textwrap::Options::new(self.width).initial_indent(&start).subsequent_indent(&rest);
            self.lines.push(textwrap::fill(&list.replace(',', ", "), options));
        }
    }

    fn rows(&mut self, pieces: Vec<Piece>, indent: usize) {
        let mut pieces = pieces.into_iter().peekable();
        while let Some(first) = pieces.next() {
            let mut row = [
                format!("{:indent$}CPU  {}", "", first[0]),
                format!("{:indent$}rank {}", "", first[1]),
            ];
            while let Some([top, bottom]) =
                pieces.next_if(|[top, _]| row[0].len() + top.len() < self.width)
            {
                row = [format!("{} {top}", row[0]), format!("{} {bottom}", row[1])];
            }
            self.lines.extend(row.map(|line| line.trim_end().to_owned()));
        }
    }

    /// A piece for each core, with brackets around those that share a cache or a cluster.
    fn pieces(&self, object: &Object) -> Vec<Piece> {
        if is_one_core(object) {
            let cpus = object.cpus();
            let top = cpus.iter().map(|cpu| format!("{cpu:>0$}", self.cell)).join(" ");
            return vec![[
                format!("[{top}]"),
                format!(" {} ", cpus.iter().map(|cpu| self.cell(*cpu)).join(" ")),
            ]];
        }
        let below = chain(object).last().into_iter().flat_map(|it| &it.children);
        let mut pieces = below.flat_map(|it| self.pieces(it)).collect_vec();
        let opening = chain(object).find_map(|it| match it.kind {
            Kind::Cache { level, .. } => Some(format!("L{level}(")),
            _ => None,
        });
        let opening = opening.unwrap_or("(".into());
        if let [[top, bottom], .., [last_top, last_bottom]] = &mut pieces[..] {
            top.insert_str(0, &opening);
            bottom.insert_str(0, &" ".repeat(opening.len()));
            last_top.push(')');
            last_bottom.push(' ');
        }
        pieces
    }

    fn cell(&self, cpu: Cpu) -> String {
        let (text, style) = match self.ranks.get(&cpu).map(Vec::as_slice) {
            Some([rank]) => {
                (rank.to_string(), COLOURS[rank.0 as usize % COLOURS.len()].on_default())
            }
            Some(_) => ("*".into(), Style::new()),
            None => {
                (if self.allowed.contains(cpu) { "." } else { "x" }.into(), Style::new().dimmed())
            }
        };
        format!("{style}{text:>0$}{style:#}", self.cell)
    }
}
