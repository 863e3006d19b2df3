//! What one executable or library holds of MPI and of other runtimes, going by its symbols.

use super::{
    elf::{Elf, Geometry},
    meanings,
    names::{self, Functions},
    runtimes,
    source::Source,
};
use anyhow::{Result, ensure};
use ballast_common::activity::Activity;
use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
};

/// MPI 4.1 has about 500 functions, and a file holds a handful of bindings at most.
const MAX_FUNCTIONS: usize = 4096;

/// What a named function is to MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Applications call it.
    Entry(Activity),
    /// MPI calls it.
    Internal(Activity),
    /// It is MPI's if an entry point jumps to it.
    Body,
    /// It is somebody else's.
    Foreign,
}

/// A function in the symbol tables.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// The address after its last.
    pub end: u64,
    /// What it is for.
    pub purpose: Purpose,
}

/// How a file as a whole stands to MPI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// It defines `PMPI_Init`: a process that maps it may be a rank.
    Mpi,
    /// It is one Open MPI component, or its back end, and so MPI's code throughout.
    Component,
    /// It is a layer under MPI, such as UCX or PMIx.
    Transport,
    /// Anything else. Language bindings and PMPI tools are of this kind, and have entry points.
    #[default]
    Other,
}

/// The other runtime that a file holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    /// None.
    #[default]
    None,
    /// It is an OpenMP runtime, and these functions only answer questions.
    OpenMp(HashSet<u64>),
    /// This code in it is a GPU runtime's, in order of address.
    Gpu(Vec<Range<u64>>),
}

impl Runtime {
    /// `mark` is the first of the file's functions that marks a runtime.
    fn of(elf: &Elf, mark: Option<&str>) -> Self {
        let functions = || elf.symbols().filter(|it| it.defined && it.function);
        match (&elf.soname, mark) {
            (Some(name), _) if runtimes::is_gpu_library(name) => {
                Self::Gpu(std::iter::once(0..u64::MAX).collect())
            }
            // In a program, the runtime's code could not be told from the rest.
            (Some(_), Some(mark)) if runtimes::marks_open_mp(mark) => {
                let queries = functions().filter(|it| runtimes::is_open_mp_query(it.name));
                Self::OpenMp(queries.map(|it| it.addresses.start).collect())
            }
            (_, Some(mark)) if runtimes::marks_gpu(mark) => {
                let own = functions().filter(|it| runtimes::is_gpu_function(it.name));
                let own: BTreeMap<_, _> =
                    own.map(|it| (it.addresses.start, it.addresses)).collect();
                Self::Gpu(own.into_values().take(MAX_FUNCTIONS).collect())
            }
            _ => Self::None,
        }
    }
}

/// One file.
#[derive(Debug, Default)]
pub struct Image {
    /// How it stands to MPI.
    pub kind: Kind,
    /// What other runtime it holds.
    pub runtime: Runtime,
    /// A bit for each I/O layer that it holds.
    pub layers: u16,
    /// The name that other files need it by.
    pub soname: Option<String>,
    /// The libraries that it needs.
    pub needed: Vec<String>,
    /// Where things are in it.
    pub geometry: Geometry,
    /// Its named functions by address; empty unless it has entry points.
    pub functions: BTreeMap<u64, Function>,
}

impl Image {
    /// Reads a file. One that is no program for this machine gives an empty image.
    pub fn read(source: &Source, numbers: &Functions) -> Result<Self> {
        let Some(elf) = Elf::read(source)? else { return Ok(Self::default()) };
        let (mut kind, mut twins, mut components) = (Kind::Other, HashSet::new(), HashSet::new());
        let (mut layers, mut runtime, mut is_back_end) = (0, None, false);
        for symbol in elf.symbols() {
            let is_mark = runtimes::marks_open_mp(symbol.name) || runtimes::marks_gpu(symbol.name);
            runtime =
                runtime.or((is_mark && symbol.defined && symbol.function).then_some(symbol.name));
            is_back_end |= symbol.defined && names::marks_back_end(symbol.name);
            let marks = meanings::MARKS.iter().filter(|it| symbol.defined && it.0 == symbol.name);
            layers = marks.fold(layers, |bits, it| bits | it.1.bit());
            if let Some(name) = names::entry_name(symbol.name).filter(|name| name.profiling) {
                twins.insert(name.function);
                ensure!(
                    twins.len() <= MAX_FUNCTIONS,
                    "it names over {MAX_FUNCTIONS} MPI functions"
                );
                if symbol.defined && matches!(symbol.name, "PMPI_Init" | "PMPI_Init_thread") {
                    kind = Kind::Mpi;
                }
            } else if symbol.defined && !symbol.function && names::is_component(symbol.name) {
                components.insert(symbol.name);
            } else if symbol.defined && kind == Kind::Other && names::marks_transport(symbol.name) {
                kind = Kind::Transport;
            }
        }
        // Open MPI's base libraries hold several components, and hooks on the application's munmap.
        if kind == Kind::Other && (components.len() == 1 || is_back_end) {
            kind = Kind::Component;
        }

        let mut functions = BTreeMap::new();
        for symbol in elf.symbols().take_while(|_| !twins.is_empty()) {
            if !symbol.defined || !symbol.function {
                continue;
            }
            let entry =
                names::entry_name(symbol.name).filter(|name| twins.contains(&name.function));
            let internal = || names::internal_activity(symbol.name).filter(|_| kind == Kind::Mpi);
            let purpose = match entry {
                Some(name) => Purpose::Entry(numbers.activity(&name.function)),
                None if names::may_be_entry_body(symbol.name) => Purpose::Body,
                None => internal().map_or(Purpose::Foreign, Purpose::Internal),
            };
            let function = Function { end: symbol.addresses.end, purpose };
            let known = functions.entry(symbol.addresses.start).or_insert(function);
            if matches!(purpose, Purpose::Entry(_)) {
                *known = function;
            }
        }
        let runtime = Runtime::of(&elf, runtime);
        let Elf { geometry, soname, needed, .. } = elf;
        let mut image = Self { kind, runtime, layers, soname, needed, geometry, functions };
        if image.entries().next().is_none() {
            image.functions.clear();
        }
        Ok(image)
    }

    /// Whether it is an OpenMP runtime.
    pub fn is_open_mp(&self) -> bool {
        matches!(self.runtime, Runtime::OpenMp(_))
    }

    /// The address and the function of each entry point.
    pub fn entries(&self) -> impl Iterator<Item = (u64, Activity)> {
        self.functions.iter().filter_map(|(&address, function)| match function.purpose {
            Purpose::Entry(activity) => Some((address, activity)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    fn read(bytes: &[u8]) -> Result<Image> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        Image::read(&Source::whole(file), &Functions::default())
    }

    #[test]
    fn an_ordinary_program_holds_no_mpi() {
        let image = read(&std::fs::read("/bin/sh").unwrap()).unwrap();
        assert_eq!((image.kind, image.functions.len()), (Kind::Other, 0));
        assert!(image.needed.iter().any(|name| name.starts_with("libc.")));
        assert!(image.geometry.eh_frame_hdr.is_some());
    }

    #[test]
    fn open_mpis_back_end_is_mpi_with_or_without_the_entry_points() {
        let directory = tempfile::tempdir().unwrap();
        let kind = |source: &str| {
            std::fs::write(directory.path().join("it.c"), source).unwrap();
            let mut compiler = std::process::Command::new("cc");
            compiler.args(["-shared", "-fPIC", "-o", "it.so", "it.c"]).current_dir(&directory);
            assert!(compiler.status().unwrap().success());
            read(&std::fs::read(directory.path().join("it.so")).unwrap()).unwrap().kind
        };
        let base = "int mca_pml_ob1_component = 1, mca_coll_basic_component = 1;";
        let back_end = format!("{base} void ompi_mpi_finalize(void) {{}}");
        let whole = format!("{back_end} void PMPI_Init(void) {{}}");
        assert_eq!([base, &back_end, &whole].map(kind), [Kind::Other, Kind::Component, Kind::Mpi]);
    }

    #[test]
    fn a_file_that_is_cut_short_is_refused() {
        assert!(read(&std::fs::read("/bin/true").unwrap()[..100]).is_err());
    }
}
