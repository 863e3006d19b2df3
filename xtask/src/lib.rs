//! What `cargo xtask` and the end-to-end tests share: set-up, the test programs, and guests.

pub mod agent;
pub mod apt;
pub mod cross;
pub mod dist;
pub mod guest;
pub mod kernels;
pub mod mpi;
pub mod setup;
pub mod tarball;
pub mod truth;

use anyhow::{Context, Result};
use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
};
use xshell::{Cmd, Shell, cmd};

/// The root of the checkout.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// Where cargo puts what it builds.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where downloads are kept, from one checkout to the next.
pub fn cache() -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    Ok(base.context("there is no home directory to keep downloads in")?.join("ballast"))
}

/// A shell at the root of the checkout.
pub fn shell() -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    Ok(shell)
}

/// Whether this process is root.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// `program`, through sudo unless this is root.
pub fn as_root(shell: &Shell, program: impl AsRef<OsStr>) -> Cmd<'_> {
    if is_root() {
        shell.cmd(program.as_ref())
    } else {
        cmd!(shell, "sudo --preserve-env {program}")
    }
}

/// The arguments of `cargo build` for all that is installed.
const PRODUCT: &str = "--release --locked --package ballast --package ballast-ffi --package ballast-dlb \
                       --package ballast-dlb-mpi --package ballast-dtg --lib --bins \
                       --example dlb_run --example dlb_taskset --example dtg_rank";

/// Builds the release binary, with the DLB library beside it, and gives the binary's path.
pub fn build_ballast() -> Result<PathBuf> {
    let shell = shell()?;
    cmd!(shell, "cargo build").args(PRODUCT.split_whitespace()).run()?;
    Ok(target().join("release/ballast"))
}
