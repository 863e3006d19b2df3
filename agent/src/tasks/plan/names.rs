//! The algorithms by name: a family, and then any of the suffixes `Energy`, `Mig`, `2` and `Dyn`.

use itertools::{Itertools, iproduct};
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Best,
    Linear,
    Olb,
    Met,
    Mct,
    Switching,
    Kpb,
    MinMin,
    MaxMin,
    Sufferage,
    Heft,
    ReMinMin,
    Genetic,
    Annealing,
    TestMigration,
}

/// A family's first name is the one that is shown.
const NAMES: [(&str, Family); 17] = [
    ("Best", Family::Best),
    ("Linear", Family::Linear),
    ("OLB", Family::Olb),
    ("MET", Family::Met),
    ("MCT", Family::Mct),
    ("SA", Family::Switching),
    ("KPB", Family::Kpb),
    ("MinMin", Family::MinMin),
    ("MaxMin", Family::MaxMin),
    ("Sufferage", Family::Sufferage),
    ("HEFT", Family::Heft),
    ("ReMinMin", Family::ReMinMin),
    ("Genetic", Family::Genetic),
    ("SimulatedAnnealing", Family::Annealing),
    ("TestMigration", Family::TestMigration),
    ("Switching", Family::Switching),
    ("Annealing", Family::Annealing),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variant {
    /// It keeps energy low, and not time.
    pub(crate) energy: bool,
    /// It may run a task in two parts, on two resources.
    pub(crate) migrating: bool,
    /// It plans running tasks anew, and may stop them.
    pub(crate) dynamic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Algorithm {
    pub(crate) family: Family,
    pub(crate) variant: Variant,
}

impl Default for Algorithm {
    fn default() -> Self {
        Self::new(Family::Best, Variant::default())
    }
}

impl Algorithm {
    fn new(family: Family, mut variant: Variant) -> Self {
        if family == Family::Best {
            (variant.migrating, variant.dynamic) = (true, true);
        }
        Self { family, variant }
    }

    /// Ours, and each of Sched's that differs from the others.
    pub(crate) fn all() -> Vec<Self> {
        use Family::{
            Annealing, Best, Genetic, Kpb, Linear, Mct, Met, Olb, Switching, TestMigration,
        };
        let both = [false, true];
        let all = iproduct!(NAMES.map(|it| it.1), both, both, both).filter(
            |(family, energy, migrating, dynamic)| match family {
                Best | Genetic | Annealing => true,
                TestMigration => false,
                Linear => !(*energy || *migrating || *dynamic),
                Olb | Met | Mct | Switching | Kpb => !(*energy || *dynamic),
                _ => !energy,
            },
        );
        all.map(|(family, energy, migrating, dynamic)| {
            Self::new(family, Variant { energy, migrating, dynamic })
        })
        .unique_by(Self::to_string)
        .collect()
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Variant { energy, migrating, dynamic }, is_ours) =
            (self.variant, self.family == Family::Best);
        let name = NAMES.iter().find(|it| it.1 == self.family).map(|it| it.0);
        let suffixes =
            [(energy, "Energy"), (migrating && !is_ours, "Mig"), (dynamic && !is_ours, "Dyn")];
        f.pad(&name.into_iter().chain(suffixes.iter().filter(|it| it.0).map(|it| it.1)).join(""))
    }
}

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase().replace(['-', '_'], "");
        let read = |(name, family): &(&str, Family)| {
            let mut rest = lower.strip_prefix(&name.to_lowercase())?;
            let [energy, migrating, _, dynamic] = ["energy", "mig", "2", "dyn"]
                .map(|suffix| rest.strip_prefix(suffix).map(|after| rest = after).is_some());
            rest.is_empty().then(|| Self::new(*family, Variant { energy, migrating, dynamic }))
        };
        NAMES.iter().find_map(read).ok_or_else(|| {
            let names = NAMES.iter().unique_by(|it| it.1 as u8).map(|it| it.0).join(", ");
            format!("there is no algorithm {text:?}: take one of {names}, with any of Energy, Mig and Dyn after it")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_sched_spells_them() {
        for (given, meant) in [
            ("SAMig2", "SAMig"),
            ("MinMin2Dyn", "MinMinDyn"),
            ("ReMinMinMig2Dyn", "ReMinMinMigDyn"),
            ("SimulatedAnnealingEnergyMigDyn", "SimulatedAnnealingEnergyMigDyn"),
            ("heft", "HEFT"),
            ("annealing-energy", "SimulatedAnnealingEnergy"),
        ] {
            assert_eq!(given.parse::<Algorithm>().unwrap().to_string(), meant);
        }
        assert!("HEFT3".parse::<Algorithm>().unwrap_err().contains("\"HEFT3\""));
        for algorithm in Algorithm::all() {
            assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
        }
    }
}
