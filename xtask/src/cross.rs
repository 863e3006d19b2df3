//! Compiles the workspace and the kernel programs for aarch64. Nothing of it is run.

use crate::apt;
use anyhow::Result;
use xshell::{Shell, cmd};

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";

/// Builds every library, since a mere check would not assemble their machine code. The `ballast`
/// binary is not linked, which would need aarch64's hwloc.
pub fn aarch64(shell: &Shell) -> Result<()> {
    apt::install(shell, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"], &[COMPILER])?;
    if !shell.path_exists(cmd!(shell, "rustc --print target-libdir --target {TRIPLE}").read()?) {
        cmd!(shell, "rustup target add {TRIPLE}").run()?;
    }
    // The agent's build script builds the kernel programs, for the same processor.
    let build = cmd!(shell, "cargo build --locked --target {TRIPLE} --workspace")
        .args(["--exclude=ballast-ebpf", "--lib", "--examples", "--config=profile.dev.debug=false"])
        .env("CARGO_TARGET_DIR", crate::target().join("cross"))
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER)
        .env("PKG_CONFIG_ALLOW_CROSS", "1");
    Ok(build.run()?)
}
