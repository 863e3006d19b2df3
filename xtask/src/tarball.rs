//! A tarball that runs from any directory, on any system with glibc 2.28 or later.
//!
//! It is linked against that glibc, from conda-forge, and has hwloc inside.

use crate::{PRODUCT, cache, dist, target};
use anyhow::{Context, Result};
use std::path::PathBuf;
use xshell::{Shell, cmd};

const TRIPLE: &str = "x86_64-unknown-linux-gnu";
/// hwloc asks udev only about devices, and does without it if `udev_new` fails.
const NO_UDEV: &str = "void *udev_new(void) { return 0; }
void udev_unref(void) {}
void udev_device_new_from_subsystem_sysname(void) {}
void udev_device_get_property_value(void) {}
void udev_device_unref(void) {}
";

/// The directories that hold the old C library with its loader, and a `libgcc_s` that suits it.
pub fn old_system(shell: &Shell) -> Result<[PathBuf; 2]> {
    let prefix = cache()?.join("glibc-2.28");
    let parts = ["x86_64-conda-linux-gnu/sysroot/lib64", "lib"].map(|it| prefix.join(it));
    if !parts.iter().all(|it| it.exists()) {
        let micromamba = which::which("micromamba")
            .context("install micromamba, which fetches glibc 2.28 for the tarball")?;
        eprintln!("Installing glibc 2.28 in {}", prefix.display());
        cmd!(shell, "{micromamba} create -y -q --no-deps -p {prefix} -c conda-forge sysroot_linux-64=2.28 libgcc").run()?;
    }
    Ok(parts)
}

/// Builds it, and gives its path.
pub fn build(shell: &Shell) -> Result<PathBuf> {
    let [libc, libgcc] = old_system(shell)?;
    let (sysroot, extras) =
        (libc.with_file_name(""), shell.create_dir(target().join("static-hwloc"))?);
    let [directory, version] =
        ["--variable=libdir", "--modversion"].map(|it| cmd!(shell, "pkg-config {it} hwloc").read());
    shell.copy_file(PathBuf::from(directory?).join("libhwloc.a"), &extras)?;
    cmd!(shell, "cc -xc -c -fPIC -o {extras}/udev.o -").stdin(NO_UDEV).quiet().run()?;
    cmd!(shell, "ar rs {extras}/libhwloc.a {extras}/udev.o").quiet().run()?;
    let description =
        format!("Name: hwloc\nDescription: hwloc\nVersion: {}\nLibs: -lhwloc -lm\n", version?);
    shell.write_file(extras.join("hwloc.pc"), description)?;

    let start_files = sysroot.join("usr/lib64");
    let flags = [
        ("--sysroot=", &sysroot),
        ("-B", &start_files),
        ("-L", &extras),
        ("-L", &start_files),
        ("-L", &libc),
        ("-L", &libgcc),
    ];
    let flags = flags.map(|(flag, path)| format!("-Clink-arg={flag}{}", path.display()));
    cmd!(shell, "cargo build --target {TRIPLE} --config")
        .arg(format!("target.{TRIPLE}.rustflags={flags:?}"))
        .args(PRODUCT.split_whitespace())
        .env(format!("PKG_CONFIG_PATH_{TRIPLE}"), &extras)
        .run()?;

    let (scratch, name) = (shell.create_temp_dir()?, format!("ballast-{}", dist::VERSION));
    let (scratch, ballast) = (scratch.path(), target().join(TRIPLE).join("release/ballast"));
    dist::install(shell, &ballast, &scratch.join(&name))?;
    dist::document(shell, &ballast, &scratch.join(&name).join("share"))?;
    let tarball = shell.create_dir(target().join("dist"))?.join(format!("{name}-x86_64.tar.gz"));
    cmd!(shell, "tar --owner=0 --group=0 --mode=u=rwX,go=rX -C {scratch} -czf {tarball} {name}")
        .quiet()
        .run()?;
    Ok(tarball)
}
