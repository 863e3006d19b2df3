//! The library's own use of MPI, in the standard's ABI, Open MPI's, or that of MPICH and its kin.

#![expect(unsafe_code, reason = "MPI is called through the loader")]

use crate::system::{self, Scope};
use itertools::Itertools;
use serde::{Serialize, de::DeserializeOwned};
use std::{
    ffi::{CStr, c_int},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

/// `MPI_COMM_WORLD` and `MPI_BYTE` in MPICH's ABI. Open MPI's are the addresses of symbols.
const MPICH: [usize; 2] = [0x4400_0000, 0x4c00_010d];
/// The same in the ABI of MPI 5.0, chapter 20.
const STANDARD: [usize; 2] = [0x101, 0x247];

/// A world, as one rank sees it.
#[derive(Clone, Copy)]
pub(crate) struct World {
    library: Scope,
    communicator: usize,
    byte: usize,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// Its node's number, once it has a communicator of its own.
    pub(crate) node: u32,
}

fn address<T>(place: &mut T) -> usize {
    std::ptr::from_mut(place).expose_provenance()
}

/// Whether `library` has the standard's ABI. It then has its maker's own symbols too, but not its handles.
fn is_standard(library: Scope) -> bool {
    type Version = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;
    // SAFETY: that is the function's type, in every ABI.
    let Some(version) = (unsafe { library.function::<Version>(c"PMPI_Abi_get_version") }) else {
        // MPICH 4.3 has the ABI, and not yet that function.
        let rank = |it: Scope| it.address(c"PMPI_Comm_rank");
        return Scope::of(c"libmpi_abi.so.1", false).is_some_and(|it| rank(it) == rank(library));
    };
    let (mut major, mut minor) = (-1, -1);
    // SAFETY: it writes the two integers, which are -1 in any other ABI.
    unsafe { version(&mut major, &mut minor) == 0 && major > 0 }
}

impl World {
    /// That of the MPI in `library`, which has started.
    pub(super) fn find(library: Scope) -> Option<Self> {
        let open_mpi = library
            .address(c"ompi_mpi_comm_world")
            .map(|_| [c"ompi_mpi_comm_world", c"ompi_mpi_byte"]);
        // A program may have its own copy of a library's data, and that is then the one in use.
        let data = |name| Scope::ALL.address(name).or(library.address(name));
        let [communicator, byte] = match open_mpi {
            _ if is_standard(library) => STANDARD,
            Some([world, byte]) => [data(world)?, data(byte)?],
            None => [c"MPIR_Dup_fn", c"MPIR_Err_create_code"]
                .iter()
                .any(|it| library.address(it).is_some())
                .then_some(MPICH)?,
        };
        let (mut world, mut numbers) =
            (Self { library, communicator, byte, rank: 0, size: 0, node: 0 }, [0_u32; 2]);
        world.call(c"PMPI_Comm_rank", &[communicator, address(&mut numbers[0])])?;
        world.call(c"PMPI_Comm_size", &[communicator, address(&mut numbers[1])])?;
        [world.rank, world.size] = numbers;
        Some(world)
    }

    /// Every argument of these functions is an integer or a pointer, and spare ones do no harm.
    fn call(&self, name: &CStr, arguments: &[usize]) -> Option<()> {
        type Function = unsafe extern "C" fn(
            usize,
            usize,
            usize,
            usize,
            usize,
            usize,
            usize,
            usize,
            usize,
        ) -> c_int;
        let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
        // SAFETY: each caller here passes what the function takes, and keeps its buffers alive.
        let code = unsafe {
            self.library.function::<Function>(name)?(
                at(0),
                at(1),
                at(2),
                at(3),
                at(4),
                at(5),
                at(6),
                at(7),
                at(8),
            )
        };
        (code == 0).then_some(())
    }

    /// With a communicator of its own, so that no message of the program's is disturbed. Every rank
    /// must call this, and there is none unless it is `wanted` by all.
    pub(super) fn apart(mut self, wanted: bool) -> Option<Self> {
        let (mut own, mut hosts) = (0_usize, vec![0_u64; self.size as usize]);
        self.call(c"PMPI_Comm_dup", &[self.communicator, address(&mut own)])?;
        self.communicator = own;
        let mut host = BuildHasherDefault::<DefaultHasher>::default().hash_one(system::host()) << 1
            | u64::from(wanted);
        self.call(
            c"PMPI_Allgather",
            &[
                address(&mut host),
                8,
                self.byte,
                hosts.as_mut_ptr().expose_provenance(),
                8,
                self.byte,
                own,
            ],
        )?;
        if hosts.iter().any(|it| it & 1 == 0) {
            if wanted {
                crate::warn("some ranks lack --talp, so each of the others reports for itself");
            }
            return None;
        }
        self.node = hosts.iter().unique().position(|it| *it == host)?.try_into().ok()?;
        Some(self)
    }

    pub(super) fn barrier(&self) {
        self.call(c"PMPI_Barrier", &[self.communicator]);
    }

    /// Gives the first rank each rank's `item`, and the others nothing.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, item: &T) -> Option<Vec<T>> {
        let mut bytes = serde_json::to_vec(item).unwrap_or_default();
        let (mut length, mut lengths) = (
            u32::try_from(bytes.len()).ok()?,
            vec![0_u32; if self.rank == 0 { self.size as usize } else { 0 }],
        );
        let (byte, communicator) = (self.byte, self.communicator);
        self.call(
            c"PMPI_Gather",
            &[
                address(&mut length),
                4,
                byte,
                lengths.as_mut_ptr().expose_provenance(),
                4,
                byte,
                0,
                communicator,
            ],
        )?;
        let mut starts = lengths
            .iter()
            .scan(0_u32, |end, length| Some(std::mem::replace(end, end.saturating_add(*length))))
            .collect_vec();
        let mut all = vec![0_u8; lengths.iter().map(|it| *it as usize).sum()];
        let [from, to] = [&mut bytes, &mut all].map(|it| it.as_mut_ptr().expose_provenance());
        let [counts, places] =
            [&mut lengths, &mut starts].map(|it| it.as_mut_ptr().expose_provenance());
        self.call(
            c"PMPI_Gatherv",
            &[from, length as usize, byte, to, counts, places, byte, 0, communicator],
        )?;
        let items = starts.iter().zip(&lengths).map(|(start, length)| {
            serde_json::from_slice(all.get(*start as usize..)?.get(..*length as usize)?).ok()
        });
        (self.rank == 0).then(|| items.collect())?
    }

    /// Gives every rank the first one's `item`, which must be small.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(&self, item: Option<&T>) -> Option<T> {
        const BYTES: usize = 1024;
        let mut bytes = serde_json::to_vec(&item).unwrap_or_default();
        bytes.resize(BYTES, b' ');
        self.call(
            c"PMPI_Bcast",
            &[bytes.as_mut_ptr().expose_provenance(), BYTES, self.byte, 0, self.communicator],
        )?;
        serde_json::from_slice(&bytes).ok()?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{ffi::CString, fs, process::Command};

    /// A library with MPICH's marks, whose rank is the handle that it was asked about.
    const STAND_IN: &str = "
        int MPIR_Err_create_code(void) { return 0; }
        int PMPI_Comm_rank(long world, int *rank) { *rank = world; return 0; }
        int PMPI_Comm_size(long world, int *size) { *size = 1; return 0; }
        #ifdef MAJOR
        int PMPI_Abi_get_version(int *major, int *minor) { *major = MAJOR; *minor = 0; return 0; }
        #endif";

    #[test]
    fn the_standard_abi_gets_its_own_handles() {
        let directory = std::env::temp_dir().join(format!("ballast-abi-{}", std::process::id()));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("mpi.c"), STAND_IN).unwrap();
        let builds = ["-DMAJOR=1", "-DMAJOR=-1", "-Wl,-soname,libmpi_abi.so.1", "-DOLD"];
        let handles = builds.map(|flag| {
            let path = directory.join(format!("lib{flag}.so"));
            let mut compiler = Command::new("cc");
            compiler.args(["-shared", "-fPIC", flag, "mpi.c", "-o"]).arg(&path);
            assert!(compiler.current_dir(&directory).status().unwrap().success());
            let name = CString::new(path.as_os_str().as_encoded_bytes()).unwrap();
            World::find(Scope::of(&name, true).unwrap()).unwrap().rank
        });
        fs::remove_dir_all(directory).unwrap();
        assert_eq!(handles, [0x101, 0x4400_0000, 0x101, 0x4400_0000]);
    }
}
