//! Tells what processes and programs are from names alone, where no kernel program has seen them run.

use super::{
    launcher::{Environment, Seat},
    proc,
};
use object::{Endianness, Object, ObjectSymbol, ReadCache, read::elf::ElfFile64};
use procfs::process::{MMapPath, Process};
use std::{fs::File, path::Path};

/// Whether the process has loaded a library whose name starts with `name`.
pub fn has_mapped(process: &Process, name: &str) -> bool {
    let is_it = |path: &MMapPath| matches!(path, MMapPath::Path(it) if it.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(name.as_bytes())));
    proc::maps(process).is_ok_and(|maps| maps.iter().any(|it| is_it(&it.pathname)))
}

/// Whether a library's name is that of GCC's, LLVM's or Intel's OpenMP runtime.
pub fn is_open_mp(library: &str) -> bool {
    ["libgomp", "libomp", "libiomp"].iter().any(|name| library.starts_with(name))
}

/// Whether a launcher started the process, and it has loaded a library that is named like an MPI.
pub fn is_rank(process: &Process) -> bool {
    Seat::is_given(&Environment::of(process)) && has_mapped(process, "libmpi")
}

/// Whether a program's own code can start threads, from C or from C++.
pub fn starts_threads(program: &Path) -> bool {
    let Ok(file) = File::open(program).map(ReadCache::new) else { return false };
    ElfFile64::<Endianness, _>::parse(&file).is_ok_and(|elf| {
        let mut names = elf.dynamic_symbols().filter_map(|symbol| symbol.name().ok());
        names.any(|name| {
            ["pthread_create", "thrd_create"].contains(&name) || name.contains("_M_start_thread")
        })
    })
}
