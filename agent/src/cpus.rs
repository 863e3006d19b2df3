//! Sets of CPUs, written as the kernel writes them: `0-3,8`.

use ballast_common::{thread::MAX_CPUS, units::Cpu};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt, ops::RangeInclusive};

/// A set of CPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet(BTreeSet<Cpu>);

/// Ascending ranges of numbers as a list, with neighbours joined.
pub fn ranges(ranges: impl IntoIterator<Item = RangeInclusive<u32>>) -> String {
    let joined = ranges.into_iter().coalesce(|a, b| {
        if a.end().checked_add(1) == Some(*b.start()) {
            Ok(*a.start()..=*b.end())
        } else {
            Err((a, b))
        }
    });
    let text =
        |(first, last)| if first == last { format!("{first}") } else { format!("{first}-{last}") };
    joined.map(RangeInclusive::into_inner).map(text).join(",")
}

impl CpuSet {
    /// The CPUs in order.
    pub fn iter(&self) -> impl Iterator<Item = Cpu> {
        self.0.iter().copied()
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl Extend<Cpu> for CpuSet {
    fn extend<I: IntoIterator<Item = Cpu>>(&mut self, cpus: I) {
        self.0.extend(cpus);
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ranges(self.iter().map(|cpu| cpu.0..=cpu.0)))
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = String;

    fn try_from(list: String) -> Result<Self, String> {
        let mut cpus = Self::default();
        for item in list.split_terminator(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = first.trim().parse().ok().zip(last.trim().parse::<u32>().ok());
            let (first, last) =
                range.filter(|(first, last)| first <= last && *last < MAX_CPUS).ok_or_else(
                    || format!("{item:?} is not a CPU or a range of CPUs below {MAX_CPUS}"),
                )?;
            cpus.extend((first..=last).map(Cpu));
        }
        Ok(cpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_and_written() {
        let read = |list: &str| CpuSet::try_from(list.to_owned()).map(String::from);
        assert_eq!(read("8,0-2,3").unwrap(), "0-3,8");
        assert_eq!(read("").unwrap(), "");
        for bad in ["3-1", "x", "0-4000000000"] {
            assert!(read(bad).unwrap_err().contains(bad));
        }
    }
}
