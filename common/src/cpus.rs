//! Sets of CPUs. They are written as the kernel writes them, `0-3,8`, and read in the other ways
//! that users of taskset and DLB know too: `0-15:4`, `0xf0` and `0b1100`.

use crate::{
    thread::{CpuBits, MAX_CPUS, cpus_in},
    units::Cpu,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::{
    array, fmt,
    ops::{BitAnd, BitOr, RangeInclusive, Sub},
    str::FromStr,
};

/// A set of CPUs, laid out as the kernel's masks are. Numbers from [`MAX_CPUS`] on are left out.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet(pub CpuBits);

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
    /// Every CPU that there can be.
    pub const ALL: Self = Self([u64::MAX; _]);

    /// The CPUs in order.
    pub fn iter(&self) -> impl Iterator<Item = Cpu> + Clone + use<> {
        cpus_in(self.0)
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: Cpu) -> bool {
        self.0.get(cpu.0 as usize / 64).is_some_and(|word| word >> (cpu.0 % 64) & 1 == 1)
    }

    /// Whether all of them are in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        (self - other).is_empty()
    }

    /// "CPU 3" or "CPUs 0-2", for a sentence.
    pub fn named(&self) -> String {
        format!("CPU{} {self}", if self.len() == 1 { "" } else { "s" })
    }
}

macro_rules! operator {
    ($($name:ident $method:ident $words:expr),*) => {$(
        impl $name for &CpuSet {
            type Output = CpuSet;
            fn $method(self, other: Self) -> CpuSet {
                CpuSet(array::from_fn(|index| $words(self.0[index], other.0[index])))
            }
        }
    )*};
}
operator!(BitAnd bitand u64::bitand, BitOr bitor u64::bitor, Sub sub |a: u64, b: u64| a & !b);

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), |all, set| &all | set)
    }
}

impl Extend<Cpu> for CpuSet {
    fn extend<I: IntoIterator<Item = Cpu>>(&mut self, cpus: I) {
        for cpu in cpus.into_iter().filter(|cpu| cpu.0 < MAX_CPUS) {
            self.0[cpu.0 as usize / 64] |= 1 << (cpu.0 % 64);
        }
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ranges(self.iter().map(|cpu| cpu.0..=cpu.0)))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl From<Cpu> for CpuSet {
    fn from(cpu: Cpu) -> Self {
        Self::from_iter([cpu])
    }
}

impl From<CpuSet> for String {
    fn from(cpus: CpuSet) -> Self {
        cpus.to_string()
    }
}

/// The kernel's and the records' lists may be empty.
impl TryFrom<String> for CpuSet {
    type Error = String;

    fn try_from(list: String) -> Result<Self, String> {
        if list.trim().is_empty() { Ok(Self::default()) } else { list.parse() }
    }
}

/// A mask as a user writes it, which holds at least one CPU.
impl FromStr for CpuSet {
    type Err = String;

    fn from_str(mask: &str) -> Result<Self, String> {
        let text = mask.trim().to_ascii_lowercase();
        let cpus = match text.split_at_checked(2) {
            Some(("0x", digits)) => from_digits(digits, 4)?,
            Some(("0b", digits)) => from_digits(digits, 1)?,
            _ => text.split_terminator(',').map(from_item).flatten_ok().try_collect()?,
        };
        if cpus.is_empty() { Err(format!("{mask:?} holds no CPU")) } else { Ok(cpus) }
    }
}

fn checked(number: Option<u32>, text: impl fmt::Display) -> Result<u32, String> {
    number
        .filter(|number| *number < MAX_CPUS)
        .ok_or_else(|| format!("CPU {text} does not exist: numbers end at {}", MAX_CPUS - 1))
}

/// `3`, `0-7` or `0-7:2`.
fn from_item(item: &str) -> Result<impl Iterator<Item = Cpu>, String> {
    let (range, stride) = item.split_once(':').unwrap_or((item, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let [first, last, stride] = [first, last, stride].map(str::trim);
    if [first, last, stride]
        .iter()
        .any(|it| it.is_empty() || it.contains(|c: char| !c.is_ascii_digit()))
    {
        return Err(format!("{item:?} is not a CPU or a range such as 0-7 or 0-7:2"));
    }
    let (first, last) = (checked(first.parse().ok(), first)?, checked(last.parse().ok(), last)?);
    match stride.parse() {
        _ if first > last => Err(format!("the range {} is reversed", item.trim())),
        _ if item.contains(':') && !range.contains('-') => {
            Err(format!("{item:?} has a stride and no range"))
        }
        Ok(0) => Err(format!("the stride in {item:?} is zero")),
        stride => Ok((first..=last).step_by(stride.unwrap_or(usize::MAX)).map(Cpu)),
    }
}

/// Digits of so many `bits` each, the last one for CPU 0. Commas part them as in `/proc/PID/status`.
fn from_digits(digits: &str, bits: u32) -> Result<CpuSet, String> {
    let mut cpus = CpuSet::default();
    for (base, digit) in
        (0..).step_by(bits as usize).zip(digits.chars().rev().filter(|c| *c != ','))
    {
        let value = digit.to_digit(1 << bits);
        let value =
            value.ok_or_else(|| format!("{digit:?} is not a digit in base {}", 1 << bits))?;
        for number in (0..bits).filter(|bit| value >> bit & 1 == 1).map(|bit| base + bit) {
            cpus.extend([Cpu(checked(Some(number), number)?)]);
        }
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_mask_is_read() {
        for (mask, list) in [
            ("8,0-2,3", "0-3,8"),
            (" 1, 4 - 5,\n", "1,4-5"),
            ("0-10:4,3", "0,3-4,8"),
            ("0XF0", "4-7"),
            ("0x1,00000002", "1,32"),
            ("0b1101", "0,2-3"),
        ] {
            assert_eq!(mask.parse::<CpuSet>().unwrap().to_string(), list);
        }
        assert!(CpuSet::try_from("\n".to_owned()).unwrap().is_empty());
    }

    #[test]
    fn each_mistake_is_named() {
        for (mask, expected) in [
            ("3-1", "the range 3-1 is reversed"),
            ("0,x", "\"x\" is not a CPU"),
            ("0,,1", "\"\" is not a CPU"),
            ("-1", "\"-1\" is not a CPU"),
            ("0-40000000000", "CPU 40000000000 does not exist"),
            ("0-3:0", "the stride in \"0-3:0\" is zero"),
            ("0:1", "has a stride and no range"),
            ("0b12", "'2' is not a digit in base 2"),
            ("0x0", "holds no CPU"),
            ("", "holds no CPU"),
        ] {
            assert!(mask.parse::<CpuSet>().unwrap_err().contains(expected), "{mask}");
        }
    }
}
