//! Policies and their text, `NAME[:OPTION][/THREADS]`, which is how they travel between nodes.

use crate::{control::topology::Topology, cpus::CpuSet};
use anyhow::{Result, ensure};
use ballast_common::words::count;
use itertools::Itertools;
use std::{fmt, num::NonZero, str::FromStr};

/// How to give ranks their CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub(super) rule: Rule,
    pub(super) threads: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Scatter(Level),
    Bunch(Level),
    Linear,
    /// Starts at this position in topology order.
    Compact(usize),
    Spread,
    Numa,
    /// MVAPICH's hybrid scatter.
    Alternate,
    Distrib,
    Map(Vec<CpuSet>),
}

/// What a rank is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Core,
    NumaNode,
    Socket,
}

const LEVELS: [(&str, Level); 3] =
    [("core", Level::Core), ("numanode", Level::NumaNode), ("socket", Level::Socket)];

/// Each rule by its name alone.
const RULES: [(&str, Rule); 8] = [
    ("scatter", Rule::Scatter(Level::Core)),
    ("bunch", Rule::Bunch(Level::Core)),
    ("linear", Rule::Linear),
    ("compact", Rule::Compact(0)),
    ("spread", Rule::Spread),
    ("numa", Rule::Numa),
    ("alternate", Rule::Alternate),
    ("distrib", Rule::Distrib),
];

/// What `word` stands for in `table`.
pub(super) fn one_of<T: Clone>(table: &[(&str, T)], word: &str) -> Result<T, String> {
    let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    let names = || table.iter().map(|(name, _)| name).join(", ");
    found.map(|(_, it)| it.clone()).ok_or_else(|| format!("{word:?} is not one of {}", names()))
}

pub(super) fn level(word: &str) -> Result<Level, String> {
    one_of(&LEVELS, word)
}

pub(super) fn threads(text: &str) -> Result<u32, String> {
    text.trim()
        .parse()
        .map(NonZero::get)
        .map_err(|_| format!("{text:?} is not a number of threads"))
}

pub(super) fn pivot(text: &str) -> Result<usize, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a position to start at, such as 4"))
}

pub(super) fn map(text: &str) -> Result<Rule, String> {
    let field = |(rank, field): (_, &str)| {
        field.parse().map_err(|why| format!("rank {rank} of the map: {why}"))
    };
    text.strip_suffix(':')
        .unwrap_or(text)
        .split(':')
        .enumerate()
        .map(field)
        .try_collect()
        .map(Rule::Map)
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with(|c: char| !c.is_alphabetic()) {
            return map(text);
        }
        let (name, option) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        match (one_of(&RULES, name).map_err(|why| why + ", or a map such as 0,2-4:1:5")?, option) {
            (rule, None) => Ok(rule),
            (Self::Scatter(_), Some(option)) => level(option).map(Self::Scatter),
            (Self::Bunch(_), Some(option)) => level(option).map(Self::Bunch),
            (Self::Compact(_), Some(option)) => pivot(option).map(Self::Compact),
            (_, Some(option)) => Err(format!("{name} takes no option, and was given {option:?}")),
        }
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (rule, each) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        Ok(Self { rule: rule.trim().parse()?, threads: each.map(threads).transpose()? })
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use std::mem::discriminant;
        for (name, _) in RULES.iter().filter(|(_, it)| discriminant(it) == discriminant(&self.rule))
        {
            f.write_str(name)?;
        }
        match &self.rule {
            Rule::Scatter(level) | Rule::Bunch(level) => {
                write!(f, ":{}", LEVELS[*level as usize].0)?;
            }
            Rule::Compact(pivot @ 1..) => write!(f, ":{pivot}")?,
            Rule::Map(masks) => write!(f, "{}", masks.iter().format(":"))?,
            _ => {}
        }
        self.threads.map_or(Ok(()), |threads| write!(f, "/{threads}"))
    }
}

impl Policy {
    /// The same policy for so many threads a rank, if a number is given.
    #[must_use]
    pub fn with_threads(self, threads: Option<u32>) -> Self {
        Self { threads: threads.or(self.threads), ..self }
    }

    /// Checks what does not depend on the number of ranks.
    pub fn check(&self, topology: &Topology) -> Result<()> {
        let cpus = topology.cpus();
        let has = count(cpus.len(), "CPU");
        if let Rule::Map(masks) = &self.rule {
            let absent = &masks.iter().collect::<CpuSet>() - &cpus;
            ensure!(
                absent.is_empty(),
                "the map names {}, and the machine has only {} online",
                absent.named(),
                cpus.named()
            );
        } else if let Some(threads) = self.threads {
            ensure!(threads as usize <= cpus.len(), "{threads} threads are too many for {has}");
        }
        if let Rule::Compact(pivot) = self.rule {
            ensure!(pivot < cpus.len(), "compact cannot start at position {pivot} of {has}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_survives_its_text() {
        let plain = "bunch:core scatter:numanode/2 bunch:socket linear/4 compact compact:4/2 spread \
                     numa alternate distrib 3 0,2-4:1:5:6";
        let respelt = [(" SCATTER ", "scatter:core"), ("0,2,3,4:0x2:", "0,2-4:1")];
        for (given, shown) in plain.split(' ').map(|it| (it, it)).chain(respelt) {
            let policy: Policy = given.parse().unwrap();
            assert_eq!(policy.to_string(), shown);
            assert_eq!(shown.parse(), Ok(policy));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, expected) in [
            ("scater", "\"scater\" is not one of scatter, bunch"),
            ("", "is not one of"),
            ("bunch:die", "\"die\" is not one of core, numanode, socket"),
            ("linear:core", "linear takes no option"),
            ("compact:x", "\"x\" is not a position"),
            ("linear/0", "\"0\" is not a number of threads"),
            ("0:4-2", "rank 1 of the map: the range 4-2 is reversed"),
            ("0::1", "rank 1 of the map: \"\" holds no CPU"),
            ("0;1", "\"0;1\" is not a CPU"),
        ] {
            assert!(text.parse::<Policy>().unwrap_err().contains(expected), "{text}");
        }
    }
}
