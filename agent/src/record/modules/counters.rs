//! One row of a module's table. A large job has millions, so a row is one sorted list, and the names
//! that the catalogue knows take no memory of their own.

use super::catalogue::{self, Module, Rule};
use crate::record::combined_error;
use ballast_common::units::Nanos;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, MapAccess, Visitor},
};
use std::{borrow::Cow, fmt};

/// A sum takes in no further names. The modules have under a hundred.
const MAX_NAMES: usize = 1024;

/// A counter's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Name(Cow<'static, str>);

impl From<&str> for Name {
    fn from(name: &str) -> Self {
        Self(catalogue::counter(name).map_or_else(|| name.to_owned().into(), Cow::Borrowed))
    }
}

/// Whole numbers by name. One that is absent is zero, unless its [`Rule`] says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters(Vec<(Name, u64)>);

impl Counters {
    /// These counters, zeroes and all. Of a name that comes twice, the first value holds.
    pub(super) fn exactly<'a>(counters: impl IntoIterator<Item = (&'a str, u64)>) -> Self {
        Self::sorted(counters.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    fn sorted(mut counters: Vec<(Name, u64)>) -> Self {
        if !counters.is_sorted_by(|a, b| a.0 < b.0) {
            counters.sort_by(|a, b| a.0.cmp(&b.0));
            counters.dedup_by(|a, b| a.0 == b.0);
        }
        Self(counters)
    }

    /// Those that are present, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, value)| (&*name.0, *value))
    }

    /// A counter's value, if it is present.
    pub fn find(&self, name: &str) -> Option<u64> {
        self.iter().find(|it| it.0 == name).map(|it| it.1)
    }

    /// A counter's value.
    pub fn get(&self, name: &str) -> u64 {
        self.find(name).unwrap_or(0)
    }

    /// The same, for a name that ends in `_ns`.
    pub fn time(&self, name: &str) -> Nanos {
        Nanos(self.get(name))
    }

    /// The time of all calls on a file.
    pub fn file_time(&self) -> Nanos {
        catalogue::SPANS[0].iter().map(|name| self.time(name)).sum()
    }

    /// Adds `other`'s, each by the rule that `module` has for it.
    pub fn merge(&mut self, other: &Self, module: &Module) {
        if self.0.is_empty() {
            self.0 = other.0[..other.0.len().min(MAX_NAMES)].to_vec();
            return;
        }
        for lacking in module.ruled_by(Rule::Whole).filter(|it| other.find(it).is_none()) {
            self.0.retain(|(name, _)| name.0 != lacking);
        }
        let mut at = 0;
        for (name, new) in &other.0 {
            at += self.0[at..].iter().take_while(|it| it.0 != *name && it.0 < *name).count();
            let (rule, has_room) = (module.rule(&name.0), self.0.len() < MAX_NAMES);
            match self.0.get_mut(at).filter(|it| it.0 == *name) {
                Some((_, old)) => {
                    *old = match rule {
                        Rule::Sum | Rule::Whole => old.saturating_add(*new),
                        Rule::Least => *new.min(old),
                        Rule::Most => *new.max(old),
                        Rule::Error => combined_error([Nanos(*old), Nanos(*new)]).0,
                    };
                }
                None if rule != Rule::Whole && has_room => self.0.insert(at, (name.clone(), *new)),
                None => continue,
            }
            at += 1;
        }
    }
}

impl<Text: AsRef<str>> FromIterator<(Text, u64)> for Counters {
    /// Leaves out the zeroes.
    fn from_iter<I: IntoIterator<Item = (Text, u64)>>(counters: I) -> Self {
        let counters = counters.into_iter().filter(|(_, value)| *value != 0);
        Self::sorted(counters.map(|(name, value)| (name.as_ref().into(), value)).collect())
    }
}

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;
        impl Visitor<'_> for Text {
            type Value = Name;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a counter's name")
            }
            fn visit_str<E: de::Error>(self, name: &str) -> Result<Name, E> {
                Ok(name.into())
            }
        }
        deserializer.deserialize_str(Text)
    }
}

impl<'de> Deserialize<'de> for Counters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Row;
        impl<'de> Visitor<'de> for Row {
            type Value = Counters;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("counters by name")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Counters, A::Error> {
                let mut counters = Vec::new();
                while let Some(counter) = map.next_entry()? {
                    counters.push(counter);
                }
                Ok(Counters::sorted(counters))
            }
        }
        deserializer.deserialize_map(Row)
    }
}
