//! Reads a rank's modules. A section's version says whether this Ballast knows its shape. Ballast
//! writes that first, so the rest can be read straight into place; any other section is buffered.

use super::{Entry, Modules, Section, catalogue::Module};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, MapAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::{Map, Value};
use std::fmt;

impl<'de> Deserialize<'de> for Modules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Sections)
    }
}

struct Sections;

impl<'de> Visitor<'de> for Sections {
    type Value = Modules;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("modules by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Modules, A::Error> {
        let mut modules = Modules::default();
        while let Some(name) = map.next_key::<String>()? {
            let entry = match Module::named(&name) {
                Some(module) => map.next_value_seed(Expected(module.version)),
                None => map.next_value().map(Entry::Foreign),
            };
            let entry = entry.map_err(|error| Error::custom(format!("module {name}: {error}")))?;
            modules.0.insert(name, entry);
        }
        Ok(modules)
    }
}

/// A section of a module of which this version is known.
struct Expected(u32);

impl<'de> DeserializeSeed<'de> for Expected {
    type Value = Entry;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Entry, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Expected {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a module's version and tables")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entry, A::Error> {
        let (Self(version), first) = (self, map.next_entry::<String, Value>()?);
        let rest = MapAccessDeserializer::new(map);
        let whole = match first {
            Some((key, value)) if key == "version" && value == version => {
                return Ok(Entry::Known(Section { version, ..Section::deserialize(rest)? }));
            }
            Some(first) => [first].into_iter().chain(Map::deserialize(rest)?).collect(),
            None => Value::Object(Map::new()),
        };
        if whole["version"] == version {
            Section::deserialize(whole).map(Entry::Known).map_err(Error::custom)
        } else {
            Ok(Entry::Foreign(whole))
        }
    }
}
