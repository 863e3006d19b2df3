//! Views of a run, real or simulated.

mod gantt;
mod page;
mod text;

use super::history::{Fate, History, State};
use crate::report::{Format, words::time};
use anyhow::{Result, bail};
use ballast_common::{pool::Times, units::Nanos};
use itertools::Itertools;
use nix::sys::signal::Signal;
use serde::Serialize;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// The time of one malleable task, summed over its ranks.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Account {
    pub(crate) name: String,
    /// Its sizes, one after the other.
    pub(crate) sizes: Vec<u32>,
    pub(crate) useful_ns: Nanos,
    pub(crate) mpi_ns: Nanos,
    /// Each resize, without its callbacks.
    pub(crate) resize_ns: Vec<Nanos>,
}

pub(crate) struct Outcome {
    /// The graph, or the socket that it came through.
    pub(crate) subject: PathBuf,
    pub(crate) history: History,
    /// A simulation has one.
    pub(crate) lower_bound: Option<Nanos>,
    pub(crate) measured_joules: Option<f64>,
    pub(crate) accounts: Vec<Account>,
    pub(crate) notes: Vec<String>,
    /// What went wrong beyond single tasks.
    pub(crate) trouble: Vec<anyhow::Error>,
    pub(crate) interrupt: Option<Signal>,
}

impl Account {
    pub(crate) fn add(&mut self, times: Times) {
        self.useful_ns += times.elapsed - times.mpi;
        self.mpi_ns += times.mpi;
    }

    fn efficiency(&self) -> f64 {
        self.useful_ns.share_of(self.useful_ns + self.mpi_ns)
    }
}

impl State {
    fn word(&self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Done => "done",
            Self::Failed(_) => "failed",
            Self::Skipped => "skipped",
            Self::Interrupted => "interrupted",
        }
    }

    fn cause(&self) -> Option<&str> {
        if let Self::Failed(why) = self { Some(why) } else { None }
    }
}

fn energy(joules: f64) -> String {
    match joules {
        ..1e4 => format!("{joules:.1} J"),
        ..1e7 => format!("{:.1} kJ", joules / 1e3),
        _ => format!("{:.1} MJ", joules / 1e6),
    }
}

/// By how much one time exceeds another.
fn excess(time: Nanos, over: Nanos) -> String {
    if over.is_zero() {
        String::new()
    } else {
        format!("{:+.1}%", (time.share_of(over) - 1.0) * 100.0)
    }
}

/// Fails for a format that only jobs have.
pub(crate) fn check(format: Format) -> Result<()> {
    match format {
        Format::Text | Format::Json | Format::Html => Ok(()),
        _ => bail!("a report of tasks is text, json or html"),
    }
}

impl Outcome {
    pub(crate) fn real(subject: &Path, history: History, measured_joules: Option<f64>) -> Self {
        let (accounts, notes, trouble) = Default::default();
        Self {
            subject: subject.into(),
            history,
            lower_bound: None,
            measured_joules,
            accounts,
            notes,
            trouble,
            interrupt: None,
        }
    }

    pub(crate) fn simulated(
        subject: &Path,
        history: History,
        lower_bound: Nanos,
        notes: Vec<String>,
    ) -> Self {
        Self { lower_bound: Some(lower_bound), notes, ..Self::real(subject, history, None) }
    }

    fn heading(&self) -> String {
        let History { tasks, resources, algorithm, fates, .. } = &self.history;
        let states = fates.iter().map(|it| it.state.word()).counts().into_iter().sorted();
        let how = if self.lower_bound.is_some() {
            "simulated".into()
        } else {
            states.map(|(word, count)| format!("{count} {word}")).join(", ")
        };
        let count = crate::report::words::count;
        format!(
            "{} on {}, planned by {algorithm}: {how}",
            count(tasks.len(), "task"),
            count(resources.len(), "resource")
        )
    }

    /// The headline figures, each with a remark.
    fn facts(&self) -> Vec<(&'static str, String, String)> {
        let (makespan, [busy, idle]) = (self.history.makespan(), self.history.joules());
        let planned = self.history.planned_makespan().filter(|_| self.lower_bound.is_none());
        let beside = |label, other: Nanos| {
            (label, time(other), format!("the makespan is {}", excess(makespan, other)))
        };
        let facts = [
            Some(("Makespan", time(makespan), String::new())),
            self.lower_bound.map(|it| beside("Lower bound", it)),
            planned.map(|it| beside("Planned", it)),
            self.measured_joules.map(|it| {
                ("Energy, measured", energy(it), "all of the node's processors and memory".into())
            }),
            (busy + idle > 0.0).then(|| {
                (
                    "Energy, modelled",
                    energy(busy + idle),
                    format!("{} in tasks, {} idle", energy(busy), energy(idle)),
                )
            }),
        ];
        facts.into_iter().flatten().collect()
    }

    /// For each resource: how many stays it had, and the share of it that they took.
    fn loads(&self) -> Vec<(usize, f64)> {
        let History { resources, stays, .. } = &self.history;
        let (mut loads, makespan) = (vec![(0, 0.0); resources.len()], self.history.makespan());
        for stay in stays {
            let share = (stay.end - stay.start).share_of(makespan) * f64::from(stay.width)
                / f64::from(resources[stay.resource].units);
            loads[stay.resource] = (loads[stay.resource].0 + 1, loads[stay.resource].1 + share);
        }
        loads
    }

    fn figures(&self) -> Value {
        let [busy, idle] = self.history.joules();
        json!({
            "algorithm": self.history.algorithm.to_string(),
            "makespan_ns": self.history.makespan(),
            "lower_bound_ns": self.lower_bound,
            "planned_ns": self.history.planned_makespan(),
            "measured_joules": self.measured_joules,
            "modelled_joules": { "tasks": busy, "idle": idle },
        })
    }

    fn json(&self) -> Value {
        let (history, origin) = (&self.history, self.history.origin());
        let mut stays = history.stays.iter().into_group_map_by(|it| it.task);
        let task = |(id, Fate { state, planned, .. }): (usize, &Fate)| {
            let stays = stays.remove(&id).into_iter().flatten().map(|it| {
                json!({ "resource": history.resources[it.resource].name, "units": it.width, "start_ns": it.start - origin, "end_ns": it.end - origin })
            });
            let planned = planned
                .map(|[start, end]| json!({ "start_ns": start - origin, "end_ns": end - origin }));
            json!({ "name": history.tasks[id].name, "state": state.word(), "cause": state.cause(), "planned": planned, "stays": stays.collect_vec() })
        };
        let mut all = self.figures();
        all["tasks"] = history.fates.iter().enumerate().map(task).collect();
        (all["malleable"], all["notes"]) = (json!(self.accounts), json!(self.notes));
        all
    }

    pub(crate) fn render(&self, format: Format) -> String {
        match format {
            Format::Json => format!("{:#}\n", self.json()),
            Format::Html => page::render(self),
            _ => text::render(self),
        }
    }
}

/// Several simulations of one workload, the shortest first.
pub(crate) fn compare(outcomes: &[Outcome], format: Format) -> String {
    let sorted = outcomes.iter().sorted_by_key(|it| it.history.makespan()).collect_vec();
    match format {
        Format::Json => format!("{:#}\n", sorted.iter().map(|it| it.figures()).collect::<Value>()),
        Format::Html => page::comparison(&sorted),
        _ => text::comparison(&sorted),
    }
}

const COMPARED: [&str; 4] = ["Algorithm", "Makespan", "Above the bound", "Energy, modelled"];

/// The cells under [`COMPARED`], with the bound first.
fn compared(sorted: &[&Outcome]) -> Vec<[String; 4]> {
    let bound = sorted.first().and_then(|it| it.lower_bound).unwrap_or_default();
    let seconds = |it: Nanos| format!("{:.3} s", it.seconds());
    let row = |it: &&Outcome| {
        let (history, joules) = (&it.history, it.history.joules().iter().sum());
        let joules = if joules > 0.0 { energy(joules) } else { String::new() };
        [
            history.algorithm.to_string(),
            seconds(history.makespan()),
            excess(history.makespan(), bound),
            joules,
        ]
    };
    [["Lower bound".into(), seconds(bound), String::new(), String::new()]]
        .into_iter()
        .chain(sorted.iter().map(row))
        .collect()
}

const ACCOUNTED: [&str; 5] = ["Malleable task", "Ranks", "Useful", "MPI", "Efficiency"];

/// The cells under [`ACCOUNTED`].
fn accounted(account: &Account) -> [String; 5] {
    let sizes = account
        .sizes
        .iter()
        .take(12)
        .map(u32::to_string)
        .chain((account.sizes.len() > 12).then(|| "…".into()))
        .join(" → ");
    [
        account.name.clone(),
        sizes,
        time(account.useful_ns),
        time(account.mpi_ns),
        crate::report::words::percent(account.efficiency()),
    ]
}
