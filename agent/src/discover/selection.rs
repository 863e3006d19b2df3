//! The modules that a run asks for, and the TOML file in which a user defines one.
//!
//! The agent gets a selection from the ranks' environment, so it never opens the file.

use crate::{
    record::modules::catalogue::{HDF5, LIBRARY_PREFIX, MPI_IO, PNETCDF, POSIX},
    text_of,
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::layer::Layer;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

const BUILT_IN: [(&str, Layer); 4] = [
    (POSIX.name, Layer::POSIX),
    (MPI_IO.name, Layer::MPI_IO),
    (PNETCDF.name, Layer::PNETCDF),
    (HDF5.name, Layer::HDF5),
];
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_DEFINITIONS: usize = 8;
const MAX_PATTERNS: usize = 1024;
const MAX_NAME_CHARACTERS: usize = 40;
/// Half of what one variable may hold: `MAX_ARG_STRLEN`, execve(2).
const MAX_VALUE_BYTES: usize = 64 << 10;

/// A user's module.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    /// What reports call it.
    pub name: String,
    /// Patterns for the names of the files that hold its functions.
    pub libraries: Vec<String>,
    /// Patterns for those functions' symbols, by category.
    pub categories: BTreeMap<String, Vec<String>>,
}

impl Definition {
    /// Each pattern for symbols, with its category.
    pub fn patterns(&self) -> impl Iterator<Item = (&str, &str)> {
        let categories = self.categories.iter();
        categories
            .flat_map(|(name, patterns)| patterns.iter().map(|it| (it.as_str(), name.as_str())))
    }

    fn read(path: &Path) -> Result<Self> {
        let mut read: Self = toml::from_str(&text_of(path, MAX_FILE_BYTES)?)?;
        let words = read.categories.values_mut().flatten().chain(&mut read.libraries);
        words.chain([&mut read.name]).for_each(|word| *word = word.trim().into());
        read.check().map(|()| read)
    }

    fn check(&self) -> Result<()> {
        let is_name = |name: &str| (1..=MAX_NAME_CHARACTERS).contains(&name.chars().count());
        ensure!(
            is_name(&self.name) && !self.name.contains('/'),
            "its `name` must have 1 to {MAX_NAME_CHARACTERS} characters, and no `/`"
        );
        ensure!(!self.libraries.is_empty(), "`libraries` is empty");
        if let Some(path) = self.libraries.iter().find(|it| it.is_empty() || it.contains('/')) {
            bail!(
                "`libraries` holds {path:?}, and takes only file names, such as \"libfftw3.so*\""
            );
        }
        ensure!(!self.categories.is_empty(), "`categories` is empty");
        for (name, patterns) in &self.categories {
            ensure!(
                is_name(name),
                "a category's name must have 1 to {MAX_NAME_CHARACTERS} characters"
            );
            ensure!(!patterns.is_empty(), "the category {name:?} has no symbols");
            ensure!(
                patterns.iter().all(|it| !it.is_empty()),
                "the category {name:?} has an empty symbol"
            );
        }
        let count = self.patterns().count() + self.libraries.len();
        ensure!(
            count <= MAX_PATTERNS,
            "it has {count} symbols and libraries; the limit is {MAX_PATTERNS}"
        );
        let mut pairs = self.patterns().sorted().dedup().tuple_windows();
        if let Some(((symbol, one), (_, other))) = pairs.find(|(a, b)| a.0 == b.0) {
            bail!("{symbol:?} is in both {one:?} and {other:?}");
        }
        Ok(())
    }
}

/// The modules of one run, beyond those that are always on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    built_in: BTreeSet<String>,
    definitions: Vec<Definition>,
}

/// One of them.
#[derive(Clone, Copy, Debug)]
pub struct Selected<'a> {
    /// Its number in the kernel.
    pub layer: Layer,
    /// What the user calls it.
    pub name: &'a str,
    /// Present unless it is built in.
    pub definition: Option<&'a Definition>,
}

impl Selected<'_> {
    /// Its name in a record.
    pub fn key(&self) -> String {
        [self.definition.map_or("", |_| LIBRARY_PREFIX), self.name].concat()
    }
}

impl Selection {
    /// The variable that carries it to the ranks.
    pub const VARIABLE: &str = "BALLAST_MODULES";

    /// The selection that the values of `--module` make.
    pub fn of(arguments: &[impl AsRef<Path>]) -> Result<Self> {
        let mut selection = Self::default();
        for path in arguments.iter().map(AsRef::as_ref) {
            let named =
                BUILT_IN.iter().filter(|(name, _)| ["io", name].map(Path::new).contains(&path));
            let named = named.map(|(name, _)| (*name).to_owned()).collect_vec();
            let shown = path.display();
            if named.is_empty() {
                ensure!(
                    !["mpi", "openmp", "gpu"].map(Path::new).contains(&path),
                    "the module {shown} is always on, and needs no --module"
                );
                ensure!(
                    path.symlink_metadata().is_ok(),
                    "there is no module {shown}: give posix, mpiio, pnetcdf, hdf5, io, or a TOML file"
                );
                let read = Definition::read(path)
                    .with_context(|| format!("cannot use the module {shown}"))?;
                if !selection.definitions.contains(&read) {
                    selection.definitions.push(read);
                }
            }
            selection.built_in.extend(named);
        }
        selection.check().map(|()| selection)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.definitions.len() <= MAX_DEFINITIONS,
            "a run can have {MAX_DEFINITIONS} module files at most"
        );
        self.definitions.iter().try_for_each(Definition::check)?;
        if let Some(name) = self.definitions.iter().map(|it| &it.name).duplicates().next() {
            bail!("two module files have the name {name:?}");
        }
        ensure!(
            self.value().len() <= MAX_VALUE_BYTES,
            "the module files name more than {} KiB of symbols: use patterns with `*`",
            MAX_VALUE_BYTES >> 10
        );
        Ok(())
    }

    /// The value of the variable.
    pub fn value(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// The selection that a variable holds, if it is one that [`Self::of`] could have made.
    pub(crate) fn from_value(value: &str) -> Option<Self> {
        serde_json::from_str::<Self>(value).ok().filter(|it| it.check().is_ok())
    }

    /// Whether it asks for nothing.
    pub fn is_empty(&self) -> bool {
        self.modules().next().is_none()
    }

    /// Its modules.
    pub fn modules(&self) -> impl Iterator<Item = Selected<'_>> {
        let built_in = BUILT_IN.into_iter().filter(|(name, _)| self.built_in.contains(*name));
        let own = self.definitions.iter().zip(Layer::FIRST_LIBRARY..).map(|(it, number)| {
            Selected { layer: Layer(number), name: &it.name, definition: Some(it) }
        });
        built_in.map(|(name, layer)| Selected { layer, name, definition: None }).chain(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: &str =
        "name = \"fft\"\nlibraries = [\"libfftw3.so*\"]\n[categories]\nrun = [\"fftw_execute*\"]\n";

    fn select(text: &str) -> Result<Selection> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Selection::of(&[file.path(), Path::new("io"), file.path()])
    }

    #[test]
    fn a_file_reaches_the_agent_whole_however_it_was_saved() {
        let selection = select(SOUND).unwrap();
        let names = selection.modules().map(|it| it.key()).collect_vec();
        assert_eq!(names, ["posix", "mpiio", "pnetcdf", "hdf5", "library:fft"]);
        let saved = format!("\u{feff}{}", SOUND.replace('\n', " \r\n").replace("*\"", "* \""));
        assert_eq!(select(&saved).unwrap(), selection);
        assert_eq!(Selection::from_value(&selection.value()), Some(selection));
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        let many = format!("run = [{}]", (0..2000).map(|it| format!("\"f{it}\"")).join(","));
        for (from, to, cause) in [
            ("libraries", "library", "unknown field `library`"),
            ("\"libfftw3", "\"/usr/lib/libfftw3", "only file names"),
            ("[\"fftw_execute*\"]", "[]", "\"run\" has no symbols"),
            ("run =", "a = [\"fftw_execute*\"]\nb =", "is in both \"a\" and \"b\""),
            ("run = [\"fftw_execute*\"]", &many, "the limit is 1024"),
            ("\"fft\"", "\"a/b\"", "no `/`"),
        ] {
            let error = format!("{:#}", select(&SOUND.replace(from, to)).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
        assert!(
            Selection::of(&["hdf"]).unwrap_err().to_string().starts_with("there is no module hdf")
        );
    }
}
