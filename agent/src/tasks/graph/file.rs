//! A graph as users write it: our TOML, or DTG's JSON. Both have the same kind of node.

use crate::{cpus::CpuSet, tasks::source::Source};
use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use std::{collections::BTreeMap, path::PathBuf};
use toml::Spanned;

/// Something, and where in the text it begins.
pub(super) type Placed<T> = (T, usize);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a line for the shell, or a list of words")]
pub(super) enum Run {
    Line(String),
    Words(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name, or a list of names")]
pub(super) enum Names {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or a table with one for each resource")]
pub(super) enum Figure {
    Everywhere(f64),
    ByResource(BTreeMap<String, f64>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    #[serde(alias = "id")]
    pub(super) name: String,
    pub(super) title: Option<String>,
    pub(super) after: Option<Names>,
    pub(super) at: Option<f64>,
    pub(super) seconds: Option<Figure>,
    pub(super) watts: Option<Figure>,

    pub(super) run: Option<Run>,
    pub(super) dir: Option<PathBuf>,
    pub(super) env: Option<BTreeMap<String, String>>,
    pub(super) cpus: Option<u32>,
    pub(super) on: Option<Names>,

    pub(super) lib: Option<PathBuf>,
    pub(super) args: Option<String>,
    pub(super) func: Option<String>,
    pub(super) init: Option<String>,
    pub(super) finalize: Option<String>,
    pub(super) expand_send: Option<String>,
    pub(super) expand_recv: Option<String>,
    pub(super) shrink_send: Option<String>,
    pub(super) shrink_recv: Option<String>,
    pub(super) user_data: Option<String>,
    pub(super) hints: Option<Map<String, Value>>,
}

/// A set of CPUs, or a device.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Site {
    pub(super) cpus: Option<CpuSet>,
    pub(super) env: Option<BTreeMap<String, String>>,
    pub(super) idle_watts: Option<f64>,
}

#[derive(Default)]
pub(super) struct File {
    pub(super) sets: Vec<Placed<(String, Site)>>,
    pub(super) devices: Vec<Placed<(String, Site)>>,
    pub(super) nodes: Vec<Placed<Node>>,
    /// The second waits for the first.
    pub(super) edges: Vec<Placed<[String; 2]>>,
    pub(super) couplings: Vec<Placed<(String, Vec<String>)>>,
}

impl Names {
    pub(super) fn list(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }
}

fn placed<T>(it: Spanned<T>) -> Placed<T> {
    let offset = it.span().start;
    (it.into_inner(), offset)
}

fn in_text_order<T>(table: BTreeMap<Spanned<String>, T>) -> Vec<Placed<(String, T)>> {
    let mut all: Vec<_> = table
        .into_iter()
        .map(|(name, it)| (placed(name), it))
        .map(|((name, at), it)| ((name, it), at))
        .collect();
    all.sort_by_key(|it| it.1);
    all
}

impl File {
    pub(super) fn of_toml(source: &Source) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct Whole {
            resource: BTreeMap<Spanned<String>, Site>,
            device: BTreeMap<Spanned<String>, Site>,
            task: Vec<Spanned<Node>>,
            couplings: BTreeMap<Spanned<String>, Vec<String>>,
        }
        let Whole { resource, device, task, couplings } = source.toml()?;
        let (sets, devices, couplings) =
            (in_text_order(resource), in_text_order(device), in_text_order(couplings));
        Ok(Self {
            sets,
            devices,
            nodes: task.into_iter().map(placed).collect(),
            edges: Vec::new(),
            couplings,
        })
    }

    pub(super) fn of_json(source: &Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Outer<'a> {
            #[serde(borrow)]
            graph: Whole<'a>,
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Whole<'a> {
            #[serde(borrow)]
            nodes: Vec<&'a RawValue>,
            #[serde(default)]
            edges: Vec<&'a RawValue>,
            #[serde(default)]
            couplings: BTreeMap<String, &'a RawValue>,
        }
        /// A list of two names is read as this too.
        #[derive(Deserialize)]
        struct Edge {
            #[serde(alias = "from")]
            source: String,
            #[serde(alias = "to")]
            target: String,
        }
        fn read<T: for<'a> Deserialize<'a>>(source: &Source, part: &RawValue) -> Result<Placed<T>> {
            Ok((source.json(part.get())?, source.offset(part.get())))
        }
        ensure!(
            !source.text.trim_start().starts_with('['),
            source.error(0, "this is a list, as Sched's files are: those must be named *.sim")
        );
        let Whole { nodes, edges, couplings } = source.json::<Outer>(&source.text)?.graph;
        let edge =
            |it| read(source, it).map(|(Edge { source, target }, at)| ([source, target], at));
        let coupling = |(name, it)| read(source, it).map(|(tasks, at)| ((name, tasks), at));
        Ok(Self {
            nodes: nodes.into_iter().map(|it| read(source, it)).collect::<Result<_>>()?,
            edges: edges.into_iter().map(edge).collect::<Result<_>>()?,
            couplings: couplings.into_iter().map(coupling).collect::<Result<_>>()?,
            ..Self::default()
        })
    }
}
