//! Installs what is missing, and says so.

use crate::{apt, cache};
use anyhow::{Context, Result, ensure};
use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use xshell::{Shell, cmd};

const BPF_LINKER: &str = "bpf-linker@0.13.0";
const PYTHON_TOOLS: [&str; 5] = [
    "darshan==3.5.0",
    "talp-pages==3.8.0",
    "grafana-foundation-sdk==1769699998!10.1.0",
    "ruff==0.17.8",
    "mypy==2.5.0",
];

/// What building Ballast and running the demo need.
pub fn basics(shell: &Shell) -> Result<()> {
    apt::install(
        shell,
        &[
            "build-essential",
            "openmpi-bin",
            "libopenmpi-dev",
            "libhwloc-dev",
            "libudev-dev",
            "pkgconf",
        ],
        &["cc", "mpicc", "mpirun", "pkg-config"],
    )?;
    let sysroot = PathBuf::from(cmd!(shell, "rustc --print sysroot").read()?);
    rust_sources(shell, &sysroot)?;
    bpf_linker(shell, &sysroot)
}

/// What the tests and the benchmarks need besides.
pub fn test_tools(shell: &Shell) -> Result<()> {
    let packages = "mpich libmpich-dev gfortran python3-mpi4py python3-venv lammps hpcc libopenblas0-pthread \
                    libomp5-14 cppcheck shellcheck procps util-linux bsdutils curl tmux systemd iproute2 hwloc-nox cmake \
                    libpnetcdf-dev libhdf5-openmpi-dev libfftw3-dev chromium";
    let witnesses = [
        "mpicc.mpich",
        "mpicc.openmpi",
        "gfortran",
        "lmp",
        "hpcc",
        "cppcheck",
        "shellcheck",
        "hwloc-distrib",
        "cmake",
        "chromium",
    ];
    apt::install(shell, &packages.split_whitespace().collect::<Vec<_>>(), &witnesses)?;
    crate::dist::tools(shell)?;
    apt::unpack(shell, "prometheus", &["prometheus"])?;
    apt::unpack(
        shell,
        "guest",
        &["slurmctld", "slurmd", "slurm-client", "munge", "bindfs", "sudo"],
    )?;
    for tool in ["fmt", "clippy"] {
        if cmd!(shell, "cargo {tool} --version").ignore_stderr().read().is_err() {
            cmd!(shell, "rustup component add rustfmt clippy").run()?;
        }
    }
    let (tools, done) = (python_tools()?, cache()?.join("python/installed"));
    if shell.read_file(&done).ok() != Some(PYTHON_TOOLS.join(" ")) {
        eprintln!("Installing Python packages: {}", PYTHON_TOOLS.join(" "));
        cmd!(shell, "/usr/bin/python3 -m venv").arg(cache()?.join("python")).run()?;
        cmd!(shell, "{tools}/pip install --quiet {PYTHON_TOOLS...}").run()?;
        shell.write_file(done, PYTHON_TOOLS.join(" "))?;
    }
    Ok(())
}

/// The directory that holds `talp`, `ruff` and `mypy`.
pub fn python_tools() -> Result<PathBuf> {
    Ok(cache()?.join("python/bin"))
}

/// The BPF target has no prebuilt `core`.
fn rust_sources(shell: &Shell, sysroot: &Path) -> Result<()> {
    let sources = sysroot.join("lib/rustlib/src");
    if sources.join("rust").exists() {
        return Ok(());
    }
    eprintln!("Installing rust-src");
    if cmd!(shell, "rustup component add rust-src").run().is_err() {
        ensure!(
            which::which("micromamba").is_ok(),
            "install rust-src for the Rust in {}",
            sysroot.display()
        );
        let release = compiler_fact(shell, "release")?;
        let prefix = cache()?.join(format!("rust-src-{release}"));
        cmd!(
            shell,
            "micromamba create -y -q --no-deps -p {prefix} -c conda-forge rust-src={release}"
        )
        .run()?;
        shell.create_dir(&sources)?;
        drop(std::fs::remove_file(sources.join("rust")));
        symlink(prefix.join("lib/rustlib/src/rust"), sources.join("rust"))?;
    }
    Ok(())
}

/// The linker has to read what rustc writes, so it is built against rustc's own LLVM.
fn bpf_linker(shell: &Shell, sysroot: &Path) -> Result<()> {
    if cmd!(shell, "bpf-linker --version").ignore_stderr().read().is_ok() {
        return Ok(());
    }
    eprintln!("Installing {BPF_LINKER}");
    let version = compiler_fact(shell, "LLVM version")?;
    let major = version.split('.').next().unwrap_or_default();
    let is_llvm = |path: &PathBuf| {
        path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("libLLVM.so."))
    };
    let library = shell.read_dir(sysroot.join("lib"))?.into_iter().find(is_llvm);
    let library = library.with_context(|| {
        format!("this Rust brings no LLVM: install {BPF_LINKER} for LLVM {major}")
    })?;
    // The directory becomes the linker's rpath, and has to stay.
    let prefix = cache()?.join("llvm");
    shell.remove_path(&prefix)?;
    let links = shell.create_dir(prefix.join("lib"))?;
    symlink(&library, links.join(library.file_name().unwrap_or_default()))?;
    symlink(&library, links.join("libLLVM.so"))?;
    let install =
        cmd!(shell, "cargo install {BPF_LINKER} --force --locked --debug --no-default-features");
    Ok(install.arg(format!("--features=llvm-{major}")).env("LLVM_PREFIX", prefix).run()?)
}

fn compiler_fact(shell: &Shell, name: &str) -> Result<String> {
    let facts = cmd!(shell, "rustc -vV").read()?;
    let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("rustc states no {name}"))?.to_owned())
}
