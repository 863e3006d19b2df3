//! The two MPIs, and building the programs of `tests/programs` against them.

use crate::{apt, root, shell, target};
use anyhow::Result;
use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{LazyLock, Mutex, PoisonError},
};

/// Lets root run MPI, keeps it on loopback, and keeps libraries from starting threads, and leaves the
/// machine's scheduler alone.
pub const ENVIRONMENT: [(&str, &str); 10] = [
    ("BALLAST_SCHEDULER", "stock"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("HYDRA_IFACE", "lo"),
    ("UCX_NET_DEVICES", "lo"),
    ("FI_TCP_IFACE", "lo"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
];

/// The flags that build `files.c` with PnetCDF and HDF5, which Debian has for Open MPI.
pub const IO_LIBRARIES: &str = "-DLIBRARIES -I/usr/include/hdf5/openmpi -lhdf5_openmpi -lpnetcdf";

/// An MPI implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Open MPI.
    OpenMpi,
    /// MPICH.
    Mpich,
}

impl Mpi {
    /// Both.
    pub const ALL: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    /// This implementation's `tool`. Debian adds a suffix; elsewhere there is only one MPI.
    pub fn tool(self, tool: &str) -> String {
        let suffixed = format!("{tool}.{}", if self == Self::Mpich { "mpich" } else { "openmpi" });
        if self == Self::Mpich || which::which(&suffixed).is_ok() { suffixed } else { tool.into() }
    }

    /// The start of a command that runs `ranks` ranks, each bound to a core.
    pub fn launcher(self, ranks: u32) -> String {
        format!("{} -np {ranks} --bind-to core", self.tool("mpirun"))
    }

    /// Builds `source`, once in each process, and gives the program's path. `-DCLANG` picks that
    /// compiler, and installs it if need be.
    pub fn build(self, source: &str, flags: &str) -> Result<PathBuf> {
        static BUILT: LazyLock<Mutex<HashSet<PathBuf>>> = LazyLock::new(Mutex::default);
        let name = source.rsplit('/').next().unwrap_or(source);
        let (stem, extension) = name.split_once('.').unwrap_or((name, ""));
        let variant: String = flags.chars().filter(char::is_ascii_alphanumeric).take(60).collect();
        let directory = target().join(format!("programs/{self:?}-{variant}"));
        let program = directory.join(stem);
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        if !built.contains(&program) {
            let shell = shell()?;
            shell.change_dir(shell.create_dir(directory)?);
            let compiler = self.tool(match extension {
                "c" => "mpicc",
                "cpp" => "mpicxx",
                _ => "mpifort",
            });
            let compile = shell.cmd(compiler).args(["-O2", "-Wall", "-Werror", "-o", stem]).quiet();
            let wants_clang = flags.contains("-DCLANG");
            if wants_clang {
                apt::install(&shell, &["clang", "libomp-dev"], &["clang"])?;
            }
            let clang = ["OMPI_CC", "MPICH_CC"].map(|name| (name, "clang"));
            compile
                .envs(clang.into_iter().filter(|_| wants_clang))
                .arg(root().join("tests/programs").join(source))
                .args(flags.split_whitespace())
                .run()?;
            built.insert(program.clone());
        }
        Ok(program)
    }

    /// Builds a malleable task's library, from a path below the root of the checkout.
    pub fn build_task(self, source: &str) -> Result<PathBuf> {
        let flags = format!("-shared -fPIC -I{}", root().join("ffi/include").display());
        self.build(&root().join(source).to_string_lossy(), &flags)
    }
}
