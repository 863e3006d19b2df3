//! What each module measured in a rank. All modules have one shape: named counters, in totals and
//! in tables. So a new one changes no format, and a reader keeps those that it does not know.

pub mod catalogue;
mod counters;
mod reading;

pub use counters::Counters;

use super::FunctionTime;
use catalogue::Module;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

/// The row of the files, or datasets, that a full table had no room for.
pub const OVERFLOW: &str = "(table full)";
/// The row of the calls on a handle that was not seen to be opened.
pub const UNNAMED: &str = "(opened unseen)";

impl From<&Counters> for FunctionTime {
    fn from(row: &Counters) -> Self {
        Self { time_ns: row.time("time_ns"), calls: row.find("calls") }
    }
}

/// Rows of counters, by name.
pub type Table = BTreeMap<String, Counters>;

/// One module's counters, of one rank or of several.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Section {
    /// The version of the module that wrote it.
    pub version: u32,
    /// What holds for the whole.
    pub totals: Counters,
    /// By function.
    #[serde(skip_serializing_if = "Table::is_empty")]
    pub functions: Table,
    /// By kind of function.
    #[serde(skip_serializing_if = "Table::is_empty")]
    pub categories: Table,
    /// By the modules whose calls were open meanwhile, outermost first, as in `pnetcdf/mpiio`.
    #[serde(skip_serializing_if = "Table::is_empty")]
    pub within: Table,
    /// By file.
    #[serde(skip_serializing_if = "Table::is_empty")]
    pub files: Table,
    /// By dataset, as in `/data/run.h5:/fields/p`.
    #[serde(skip_serializing_if = "Table::is_empty")]
    pub datasets: Table,
}

impl Section {
    /// Its tables, with their names.
    pub fn tables(&self) -> [(&'static str, &Table); 5] {
        [
            ("function", &self.functions),
            ("category", &self.categories),
            ("within", &self.within),
            ("file", &self.files),
            ("dataset", &self.datasets),
        ]
    }

    fn merge(&mut self, other: &Self, module: &Module) {
        self.totals.merge(&other.totals, module);
        let Self { functions, categories, within, files, datasets, .. } = self;
        let own = [functions, categories, within, files, datasets];
        for (table, (_, rows)) in own.into_iter().zip(other.tables()) {
            for (name, counters) in rows {
                match table.get_mut(name) {
                    Some(row) => row.merge(counters, module),
                    None => table.entry(name.clone()).or_default().merge(counters, module),
                }
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
enum Entry {
    Known(Section),
    /// Of another module, or of another version.
    Foreign(Value),
}

/// The modules that were used, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Modules(BTreeMap<String, Entry>);

impl Modules {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `section` to the module `name`, if it shows that the module was used.
    pub fn add(&mut self, name: &str, section: &Section) {
        let Some(module) = Module::named(name).filter(|it| (it.is_used)(section)) else { return };
        let new = || Entry::Known(Section { version: module.version, ..Section::default() });
        if let Entry::Known(own) = self.0.entry(name.to_owned()).or_insert_with(new) {
            own.merge(section, module);
        }
    }

    /// Adds a `later` part of the same rank. Of a foreign module, the first part is kept.
    pub fn append(&mut self, later: Self) {
        for (name, entry) in later.0 {
            match entry {
                Entry::Known(section) => self.add(&name, &section),
                Entry::Foreign(_) => drop(self.0.entry(name).or_insert(entry)),
            }
        }
    }

    /// The section of the module `name`.
    pub fn get(&self, name: &str) -> Option<&Section> {
        match self.0.get(name)? {
            Entry::Known(section) => Some(section),
            Entry::Foreign(_) => None,
        }
    }

    /// The sections that this Ballast can read.
    pub fn known(&self) -> impl Iterator<Item = (&str, &Section)> + Clone {
        self.0.keys().filter_map(|name| Some((name.as_str(), self.get(name)?)))
    }

    /// The names of the others.
    pub fn foreign(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| self.get(name).is_none())
    }

    /// The time in each MPI function.
    pub fn mpi_functions(&self) -> impl Iterator<Item = (&str, FunctionTime)> {
        let rows = self.get(catalogue::MPI.name).into_iter().flat_map(|it| &it.functions);
        rows.map(|(name, row)| (name.as_str(), row.into()))
    }

    /// Adds time in MPI functions.
    pub fn add_mpi_functions(
        &mut self,
        functions: impl IntoIterator<Item = (String, FunctionTime)>,
    ) {
        let mut section = Section::default();
        for (name, FunctionTime { time_ns, calls }) in functions {
            let calls = calls.map(|calls| ("calls", calls));
            let row = Counters::exactly([("time_ns", time_ns.0)].into_iter().chain(calls));
            section.totals.merge(&row, &catalogue::MPI);
            section.functions.entry(name).or_default().merge(&row, &catalogue::MPI);
        }
        self.add(catalogue::MPI.name, &section);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(value: &Value) -> Modules {
        serde_json::from_value(value.clone()).unwrap()
    }

    #[test]
    fn each_counter_is_merged_by_its_rule() {
        let part = |calls: u64, first: u64, mpi: Value| {
            let file = json!({"first_open_ns": first, "read_extent": first, "reads": calls});
            read(&json!({
                "posix": {"version": 1, "totals": {"calls": calls}, "files": {"/a": file}},
                "openmp": {"version": 1, "totals": {"threads": 2, "error_ns": calls}},
                "mpi": {"version": 1, "functions": {"MPI_Send": mpi}},
            }))
        };
        let mut whole = part(3, 70, json!({"time_ns": 5, "calls": 1}));
        whole.append(part(4, 50, json!({"time_ns": 6})));
        whole.append(part(12, 60, json!({"time_ns": 1, "calls": 1})));
        let whole = json!(whole);
        assert_eq!(
            whole["posix"]["files"]["/a"],
            json!({"first_open_ns": 50, "read_extent": 70, "reads": 19})
        );
        assert_eq!(whole["openmp"]["totals"]["error_ns"], 13);
        assert_eq!(whole["mpi"]["functions"]["MPI_Send"], json!({"time_ns": 12}));
    }

    #[test]
    fn unknown_modules_and_versions_are_skipped_and_kept() {
        let written = json!({
            "lustre": {"version": 1, "stripes": [1.5, "x"]},
            "posix": {"version": 2, "totals": "elsewhere"},
        });
        let modules = read(&written);
        assert_eq!(modules.known().count(), 0);
        assert_eq!(modules.foreign().collect::<Vec<_>>(), ["lustre", "posix"]);
        assert_eq!(json!(modules), written);
        let damaged = json!({"posix": {"version": 1, "totals": {"calls": -1}}});
        let error = serde_json::from_value::<Modules>(damaged).unwrap_err();
        assert!(error.to_string().starts_with("module posix: invalid value"), "{error}");
    }

    #[test]
    fn the_order_of_keys_does_not_matter() {
        let sorted = json!({"posix": {"version": 1, "totals": {"calls": 2, "reads": 1}}});
        let other = json!({"posix": {"totals": {"reads": 1, "calls": 2}, "version": 1}});
        assert_eq!(read(&other).get("posix").unwrap().totals.get("calls"), 2);
        assert_eq!(read(&other), read(&sorted));
    }

    #[test]
    fn a_module_that_was_not_used_is_absent() {
        let mut modules = Modules::default();
        modules.add("hdf5", &Section::default());
        modules.add_mpi_functions([]);
        assert!(modules.is_empty());
    }
}
