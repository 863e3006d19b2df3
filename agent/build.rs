//! Builds the kernel programs with the toolchain that builds the agent.
//!
//! `aya-build` would need nightly Rust or `RUSTC_BOOTSTRAP` in the user's environment, and either
//! breaks a plain `cargo install`. Here the variable is set for the inner build alone.

use std::{env, fs, path::Path, process::Command};

fn main() {
    for input in ["../ebpf", "../common", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if let Err(problem) = build() {
        println!("cargo::error={problem}");
    }
}

fn build() -> Result<(), String> {
    let variable = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let sysroot = Command::new(variable("RUSTC")?).args(["--print", "sysroot"]).output();
    let sysroot = sysroot.map_err(|error| format!("cannot run rustc: {error}"))?.stdout;
    let sources = Path::new(String::from_utf8_lossy(&sysroot).trim()).join("lib/rustlib/src/rust");
    let linker = which::which("bpf-linker").and_then(|linker| {
        let runs = Command::new(linker).arg("--version").output().is_ok_and(|o| o.status.success());
        if runs { Ok(()) } else { Err(which::Error::CannotFindBinaryPath) }
    });
    if !sources.exists() || linker.is_err() {
        return Err(
            "rust-src or bpf-linker is missing: run `cargo xtask setup` in a checkout".into()
        );
    }

    let target_dir = format!("{}/ebpf", variable("OUT_DIR")?);
    let arch = format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH")?);
    // Without the last flag, every copy of a structure becomes a loop over its bytes.
    let link = ["-Clink-arg=--btf", "-Clink-arg=--disable-expand-memcpy-in-order"];
    let flags = [&arch, "-Cdebuginfo=2", "-Ctarget-cpu=v3", link[0], link[1]];
    for (object, features) in
        [("BALLAST_EBPF", ""), ("BALLAST_SCHEDULER", "scheduler"), ("BALLAST_LAYERS", "layers")]
    {
        let built = Command::new(variable("CARGO")?)
            .args(["build", "--package=ballast-ebpf", "--profile=bpf", "-Zbuild-std=core"])
            .args(["--target=bpfel-unknown-none", "--target-dir", &target_dir])
            .args(["--features", features])
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .output()
            .map_err(|error| format!("cannot run cargo: {error}"))?;
        // Cargo shows this only when a build script exits with a failure.
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let copy = format!("{target_dir}/{object}");
        fs::copy(format!("{target_dir}/bpfel-unknown-none/bpf/libballast_ebpf.so"), &copy)
            .map_err(|error| format!("cannot write {copy}: {error}"))?;
        println!("cargo::rustc-env={object}={copy}");
    }
    Ok(())
}
