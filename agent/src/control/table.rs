//! The ownership table: which process has which CPUs. It has no effects.
//!
//! A process has the mask that it started with, until somebody wishes it another. A wish owns its
//! CPUs. So does a starting mask that is narrower than its job's CPUs, where it overlaps no other.
//! Whatever else is in a mask is shared, and belongs to nobody.

use crate::cpus::CpuSet;
use ballast_common::{
    ownership::{Step, Word},
    units::{Cpu, Pid},
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::{cmp::Reverse, collections::BTreeMap, fmt};

/// One process in the table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    /// Its mask before anything was done to it.
    pub start: CpuSet,
    /// The CPUs that its job has now. Never empty.
    pub bound: CpuSet,
    /// The mask that was set on purpose.
    pub wish: Option<CpuSet>,
    /// Later wishes have greater turns. Zero without one.
    turn: u64,
    /// What later wishes have stolen from it.
    pub lost: CpuSet,
    /// While it lends, the CPUs that it holds for that.
    pub lent: Option<CpuSet>,
}

impl Tenant {
    /// One that nothing has been done to.
    pub fn new(start: CpuSet, bound: CpuSet) -> Self {
        Self { start, bound, ..Self::default() }
    }

    /// Where it runs. If CPUs go away, it shares what was stolen, or at last all of its job's.
    pub fn mask(&self) -> CpuSet {
        let wanted = self.wish.as_ref().unwrap_or(&self.start) & &self.bound;
        [&wanted - &self.lost, wanted]
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or(self.bound.clone())
    }

    /// Whether the table has a say in its mask.
    pub fn is_steered(&self) -> bool {
        self.wish.is_some() || !self.lost.is_empty()
    }

    fn is_bound_by_launcher(&self) -> bool {
        self.wish.is_none() && !self.bound.is_subset(&self.start)
    }
}

/// What a wish does about CPUs that another process owns.
#[derive(Clone, Copy)]
pub enum Conflict<'a> {
    /// It fails.
    Refuse,
    /// It takes them, from owners for which this holds.
    Steal(&'a dyn Fn(Pid) -> bool),
    /// Both run there. A placement's masks may overlap.
    Share,
}

/// Why a wish is not granted.
#[derive(Debug, PartialEq)]
pub enum Denial {
    /// These CPUs are outside the job's, which are those.
    Outside(Box<[CpuSet; 2]>),
    /// This process owns them.
    Owned(Pid, Box<CpuSet>),
    /// This process owns them, and may not be stolen from.
    Protected(Pid, Box<CpuSet>),
    /// This process would have no CPU left.
    Starved(Pid),
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outside(sets) => {
                write!(f, "its job was given {}, and not {}", sets[1].named(), sets[0].named())
            }
            Self::Owned(pid, cpus) => {
                write!(f, "process {pid} owns {}: choose others, or use --steal", cpus.named())
            }
            Self::Protected(pid, cpus) => {
                write!(f, "process {pid} owns {}, and is not yours to steal from", cpus.named())
            }
            Self::Starved(pid) => write!(f, "process {pid} would be left with no CPU"),
        }
    }
}

impl std::error::Error for Denial {}

/// The processes whose masks matter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// By process id.
    pub tenants: BTreeMap<Pid, Tenant>,
}

impl Table {
    /// The CPUs that each process has a claim to, the latest wish first.
    fn claims(&self) -> Vec<(Pid, CpuSet)> {
        let (mut seen, mut shared) = (CpuSet::default(), CpuSet::default());
        for tenant in self.tenants.values().filter(|it| it.is_bound_by_launcher()) {
            shared = &shared | &(&seen & &tenant.mask());
            seen = &seen | &tenant.mask();
        }
        let by_turn = self.tenants.iter().sorted_by_key(|(_, tenant)| Reverse(tenant.turn));
        let claim = |tenant: &Tenant| match (&tenant.lent, &tenant.wish) {
            (Some(lent), _) => Some(&(lent & &tenant.bound) - &tenant.lost),
            (_, Some(wish)) => Some(wish & &tenant.mask()),
            _ => tenant.is_bound_by_launcher().then(|| &(&tenant.start & &tenant.mask()) - &shared),
        };
        by_turn.filter_map(|(pid, tenant)| Some((*pid, claim(tenant)?))).collect()
    }

    /// The word of each CPU that has an owner.
    pub fn grants(&self) -> BTreeMap<Cpu, Word> {
        let mut words = BTreeMap::new();
        for (pid, cpus) in self.claims() {
            let lending =
                if self.tenants[&pid].lent.is_some() { Step::Lend } else { Step::Reclaim };
            for cpu in cpus.iter() {
                let word: &mut Word = words.entry(cpu).or_insert(Word::FREE);
                let claimed = word.after(pid, Step::Claim).and_then(|it| it.after(pid, lending));
                *word = claimed.unwrap_or(*word);
            }
        }
        words
    }

    /// What is left of `cpus` beside the processes that are not `ours`. One that may run on all of
    /// them, and was not put there on purpose, holds none.
    pub fn free(&self, cpus: &CpuSet, ours: impl Fn(Pid) -> bool) -> CpuSet {
        let others = self.tenants.iter().filter(|(pid, _)| !ours(**pid)).map(|(_, it)| it);
        let holders = others
            .filter(|it| it.wish.is_some() || it.lent.is_some() || !cpus.is_subset(&it.mask()));
        holders.fold(cpus.clone(), |free, tenant| &free - &tenant.mask())
    }

    /// Gives a tenant a mask that is not empty. After a denial the table is as it was.
    pub fn wish(&mut self, pid: Pid, cpus: &CpuSet, conflict: Conflict) -> Result<(), Denial> {
        let bound = &self.tenants[&pid].bound;
        if !cpus.is_subset(bound) {
            return Err(Denial::Outside(Box::new([cpus - bound, bound.clone()])));
        }
        // What it has already, it may go on sharing.
        let tenant = &self.tenants[&pid];
        let kept = tenant.wish.as_ref().filter(|_| matches!(conflict, Conflict::Refuse));
        let new = kept.map_or(cpus.clone(), |kept| cpus - &(kept - &tenant.lost));
        let mut victims = if let Conflict::Share = conflict { Vec::new() } else { self.claims() };
        victims.retain_mut(|(other, claim)| {
            *claim = &*claim & &new;
            *other != pid && !claim.is_empty()
        });
        for (other, claim) in &victims {
            let (other, claim) = (*other, Box::new(claim.clone()));
            match conflict {
                Conflict::Steal(may) if !may(other) => return Err(Denial::Protected(other, claim)),
                Conflict::Steal(_) if self.tenants[&other].mask() == *claim => {
                    return Err(Denial::Starved(other));
                }
                Conflict::Steal(_) => {}
                _ => return Err(Denial::Owned(other, claim)),
            }
        }
        let turn = self.tenants.values().map(|it| it.turn).max().unwrap_or(0) + 1;
        for (other, claim) in victims {
            self.tenants.entry(other).and_modify(|it| it.lost = &it.lost | &claim);
        }
        self.tenants.entry(pid).and_modify(|it| {
            (it.wish, it.turn, it.lost) = (Some(cpus.clone()), turn, CpuSet::default());
        });
        self.give_back();
        Ok(())
    }

    /// Withdraws a tenant's wish. What was stolen from its starting mask stays with the taker.
    pub fn reset(&mut self, pid: Pid) {
        self.tenants.entry(pid).and_modify(|it| {
            (it.wish, it.turn, it.lost) = (None, 0, &it.lost & &it.start);
        });
        self.give_back();
    }

    /// Forgets a process.
    pub fn remove(&mut self, pid: Pid) {
        if self.tenants.remove(&pid).is_some_and(|it| it.wish.is_some()) {
            self.give_back();
        }
    }

    /// A stolen CPU goes back once no later wish holds it, so a chain of takers unwinds in any order.
    fn give_back(&mut self) {
        let mut wished = CpuSet::default();
        for tenant in self.tenants.values_mut().sorted_by_key(|it| Reverse(it.turn)) {
            tenant.lost = &tenant.lost & &wished;
            wished.extend(tenant.wish.iter().flat_map(CpuSet::iter));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*};

    const STEAL: Conflict = Conflict::Steal(&|_| true);

    fn cpus(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    fn table(starts: impl IntoIterator<Item = CpuSet>, bound: &CpuSet) -> Table {
        let tenants = starts.into_iter().map(|start| Tenant::new(start, bound.clone()));
        Table { tenants: (1..).map(Pid).zip(tenants).collect() }
    }

    fn masks(table: &Table) -> String {
        table.tenants.values().map(Tenant::mask).join(" ")
    }

    #[test]
    fn a_chain_of_takers_unwinds_in_either_order() {
        for (first, between) in [(2, "0 1,5"), (3, "0 1-2")] {
            let mut table = table(["0-1", "2", "5"].map(cpus), &cpus("0-7"));
            table.wish(Pid(2), &cpus("1-2"), STEAL).unwrap();
            table.wish(Pid(3), &cpus("1,5"), STEAL).unwrap();
            assert_eq!(masks(&table), "0 2 1,5");
            table.remove(Pid(first));
            assert_eq!(masks(&table), between);
            table.remove(Pid(5 - first));
            assert_eq!(masks(&table), "0-1");
        }
    }

    #[test]
    fn unbound_and_overlapping_masks_own_nothing_and_lose_nothing() {
        let mut table = table(["0-7", "0-3", "0-4", "0-7"].map(cpus), &cpus("0-7"));
        assert_eq!(table.grants().keys().collect_vec(), [&Cpu(4)]);
        table.wish(Pid(4), &cpus("0,7"), Conflict::Refuse).unwrap();
        assert_eq!(masks(&table), "0-7 0-3 0-4 0,7");
        assert_eq!(table.free(&cpus("0-7"), |_| false), cpus("5-6"));
    }

    #[test]
    fn each_denial_names_its_cause() {
        let mut table = table(["0", "1-2"].map(cpus), &cpus("0-3"));
        for (mask, conflict, expected) in [
            ("3-5", STEAL, "its job was given CPUs 0-3, and not CPUs 4-5"),
            ("0-1", Conflict::Refuse, "process 2 owns CPU 1: choose"),
            ("0-1", Conflict::Steal(&|_| false), "is not yours to steal from"),
            ("1-2", STEAL, "process 2 would be left with no CPU"),
        ] {
            let denial = table.wish(Pid(1), &cpus(mask), conflict).unwrap_err().to_string();
            assert!(denial.contains(expected), "{denial}");
        }
    }

    /// A few ranges of a machine of 256 CPUs.
    fn mask() -> impl Strategy<Value = CpuSet> {
        let range =
            (0..256_u32, 0..96_u32).prop_map(|(first, more)| first..=(first + more).min(255));
        vec(range, 1..3).prop_map(|ranges| ranges.into_iter().flatten().map(Cpu).collect())
    }

    proptest! {
        #[test]
        fn the_rules_hold_through_any_history(
            starts in vec(prop_oneof![mask(), Just(cpus("0-255"))], 6),
            history in vec((1..7_u32, 0..5, mask()), 0..40),
            order in Just((1..7).collect_vec()).prop_shuffle(),
        ) {
            let all = cpus("0-255");
            let start = table(starts, &all);
            let (mut table, mut bound) = (start.clone(), all.clone());
            for (pid, action, mask) in history {
                let (pid, before) = (Pid(pid), table.clone());
                match action {
                    0 => table.reset(pid),
                    1 => bound = if mask.len() % 2 == 0 { all.clone() } else { mask },
                    _ => {
                        if table.wish(pid, &mask, if action == 2 { Conflict::Refuse } else { STEAL }).is_ok() {
                            prop_assert_eq!(&table.tenants[&pid].mask(), &mask);
                            let (old, new) = (before.grants(), table.grants());
                            for cpu in mask.iter() {
                                prop_assert_eq!(new[&cpu].owner(), Some(pid));
                                let loser = old.get(&cpu).and_then(|it| it.owner()).filter(|it| *it != pid);
                                prop_assert!(action == 2 || loser.is_none_or(|it| table.tenants[&it].lost.contains(cpu)));
                            }
                        } else {
                            prop_assert_eq!(&table, &before);
                        }
                    }
                }
                table.tenants.values_mut().for_each(|it| it.bound = bound.clone());
                for tenant in table.tenants.values() {
                    prop_assert!(!tenant.mask().is_empty() && tenant.mask().is_subset(&bound));
                }
                for (cpu, word) in table.grants() {
                    prop_assert!(table.tenants[&word.owner().unwrap()].mask().contains(cpu));
                }
            }
            for pid in order {
                table.reset(Pid(pid));
            }
            table.tenants.values_mut().for_each(|it| it.bound = all.clone());
            prop_assert_eq!(table, start);
        }
    }
}
