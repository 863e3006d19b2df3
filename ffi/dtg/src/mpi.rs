//! The MPI that the tasks are linked with, in Open MPI's ABI or in MPICH's.
//!
//! A handle is a pointer in one and an `int` in the other. Here it is a word, which both take as an
//! argument, and which starts as zero where they write one.

use crate::rank;
use anyhow::{Context, Result, anyhow, ensure};
use ballast_common::pool;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
};

pub(crate) type Handle = usize;

/// The names of the constants in Open MPI, and their values in MPICH.
const CONSTANTS: [(&CStr, Handle); 4] = [
    (c"ompi_mpi_comm_world", 0x4400_0000),
    (c"ompi_mpi_comm_null", 0x0400_0000),
    (c"ompi_mpi_group_empty", 0x4800_0000),
    (c"ompi_mpi_byte", 0x4c00_010d),
];
const THREAD_FUNNELED: c_int = 1;
/// More than `MPI_MAX_ERROR_STRING` of either.
const ERROR_BYTES: usize = 2048;

/// Calls the function of that name, with arguments of these types.
macro_rules! call {
    ($name:literal $(, $argument:expr => $kind:ty)*) => {{
        static FOUND: std::sync::OnceLock<Option<unsafe extern "C" fn($($kind),*) -> c_int>> = std::sync::OnceLock::new();
        // SAFETY: each use here states the function's own arguments.
        let function = FOUND.get_or_init(|| unsafe { Library::this().get($name) }.ok().map(|it| *it));
        let function = function.with_context(|| format!("MPI has no {}", $name))?;
        #[allow(clippy::macro_metavars_in_unsafe, reason = "the macro is private")]
        // SAFETY: as above, and buffers outlive the call.
        let code = unsafe { function($($argument),*) };
        ensure!(code == 0, "{} failed with code {code}", $name);
    }};
}

fn address(library: &Library, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: only the address is taken.
    unsafe { library.get::<*mut c_void>(name) }.ok().map(|it| *it)
}

/// The MPI that `library` depends on.
pub(crate) fn identify(library: &Library) -> Result<pool::Mpi> {
    let init = address(library, c"PMPI_Init")
        .context("its library is not linked with MPI: build it with mpicc")?;
    let is_open_mpi = address(library, CONSTANTS[0].0).is_some();
    let is_mpich =
        [c"MPIR_Dup_fn", c"MPIR_Err_create_code"].iter().any(|it| address(library, it).is_some());
    ensure!(is_open_mpi || is_mpich, "its MPI is of neither Open MPI's kind nor MPICH's");
    // SAFETY: all zeroes is a `Dl_info`, and the name that is found lasts as long as the library.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        ensure!(libc::dladdr(init, &raw mut found) != 0, "its MPI is in no file");
        CStr::from_ptr(found.dli_fname)
    };
    Ok(pool::Mpi {
        is_open_mpi,
        path: Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize()?,
    })
}

/// MPI's own handler would end every rank at once.
extern "C" fn on_error(_: *mut c_void, code: &c_int) {
    let describe = || {
        let (mut bytes, mut length) = ([0_u8; ERROR_BYTES], 0);
        call!("PMPI_Error_string", *code => c_int, bytes.as_mut_ptr() => *mut u8, &raw mut length => *mut c_int);
        Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().replace('\n', " "))
    };
    rank::fail(&anyhow!("MPI found an error: {}", describe().unwrap_or_else(|_| code.to_string())))
}

pub(crate) struct Mpi {
    /// Whether its handles are pointers.
    pub(crate) has_pointers: bool,
    world: Handle,
    pub(crate) no_communicator: Handle,
    pub(crate) empty_group: Handle,
    byte: Handle,
    everybody: Handle,
    handler: Handle,
    pub(crate) rank: u32,
    pub(crate) size: u32,
}

impl Mpi {
    /// Loads it for all to use, behind the wrappers that time it, and starts it.
    pub(crate) fn start(path: &Path) -> Result<Self> {
        // SAFETY: it is the library that the tasks would load anyway.
        let library =
            Box::leak(Box::new(unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }?));
        let [world, no_communicator, empty_group, byte] = CONSTANTS.map(|(name, value)| {
            address(library, name).map_or(value, <*mut c_void>::expose_provenance)
        });
        let (mut level, mut rank, mut size, mut everybody, mut handler) = (0, 0, 0, 0, 0);
        call!("MPI_Init_thread", ptr::null_mut() => *mut c_int, ptr::null_mut() => *mut c_void, THREAD_FUNNELED => c_int, &raw mut level => *mut c_int);
        call!("PMPI_Comm_rank", world => Handle, &raw mut rank => *mut u32);
        call!("PMPI_Comm_size", world => Handle, &raw mut size => *mut u32);
        call!("PMPI_Comm_group", world => Handle, &raw mut everybody => *mut Handle);
        call!("PMPI_Comm_create_errhandler", on_error => extern "C" fn(*mut c_void, &c_int), &raw mut handler => *mut Handle);
        let has_pointers = world != CONSTANTS[0].1;
        let mpi = Self {
            has_pointers,
            world,
            no_communicator,
            empty_group,
            byte,
            everybody,
            handler,
            rank,
            size,
        };
        mpi.guard(world).map(|()| mpi)
    }

    fn guard(&self, communicator: Handle) -> Result<()> {
        call!("PMPI_Comm_set_errhandler", communicator => Handle, self.handler => Handle);
        Ok(())
    }

    /// The group of these ranks of the pool.
    pub(crate) fn group(&self, ranks: &[u32]) -> Result<Handle> {
        let (mut group, count) = (0, ranks.len().try_into()?);
        if ranks.is_empty() {
            return Ok(self.empty_group);
        }
        call!("PMPI_Group_incl", self.everybody => Handle, count => c_int, ranks.as_ptr() => *const u32, &raw mut group => *mut Handle);
        Ok(group)
    }

    pub(crate) fn free_group(&self, group: &mut Handle) -> Result<()> {
        if *group != self.empty_group {
            call!("PMPI_Group_free", group => *mut Handle);
        }
        *group = self.empty_group;
        Ok(())
    }

    /// Their communicator, if this rank is one of them. Only they take part.
    pub(crate) fn communicator(&self, ranks: &[u32], tag: usize) -> Result<Handle> {
        if !ranks.contains(&self.rank) {
            return Ok(self.no_communicator);
        }
        // Every MPI has tags up to 32,767.
        let (mut group, mut made, tag) = (self.group(ranks)?, 0, (tag % 32_768).try_into()?);
        call!("MPI_Comm_create_group", self.world => Handle, group => Handle, tag => c_int, &raw mut made => *mut Handle);
        self.free_group(&mut group).and(self.guard(made)).map(|()| made)
    }

    pub(crate) fn free_communicator(&self, communicator: &mut Handle) -> Result<()> {
        if *communicator != self.no_communicator {
            call!("MPI_Comm_free", communicator => *mut Handle);
        }
        *communicator = self.no_communicator;
        Ok(())
    }

    /// Gives every rank of `communicator` the bytes of its first.
    #[inline]
    pub(crate) fn broadcast(&self, bytes: &mut [u8], communicator: Handle) -> Result<()> {
        let count = bytes.len().try_into()?;
        call!("MPI_Bcast", bytes.as_mut_ptr() => *mut u8, count => c_int, self.byte => Handle, 0 => c_int, communicator => Handle);
        Ok(())
    }

    pub(crate) fn end() -> Result<()> {
        call!("MPI_Finalize");
        Ok(())
    }
}
