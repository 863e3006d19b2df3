//! Debian's kernels for guests, each with the few modules that a guest needs to find its root.
//!
//! They are chosen by series, since exact versions leave the archive.

use crate::{
    apt::{self, Lists},
    cache,
};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

const MODULES: [&str; 5] = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "fuse"];

/// A kernel series.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Kernel {
    /// Debian 11's
    #[value(name = "5.10")]
    V5_10,
    /// Debian 12's
    #[value(name = "6.1")]
    V6_1,
    /// Debian 13's
    #[value(name = "6.12")]
    V6_12,
    /// The oldest in Debian 13's backports, where `sched_ext` is first turned on
    OldestBackport,
    /// The newest in Debian 13's backports
    Newest,
}

impl Kernel {
    fn suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::OldestBackport | Self::Newest => "trixie-backports",
        }
    }

    /// The directory that holds `vmlinuz`, and `modules/` named in the order in which they load.
    pub fn directory(self) -> Result<PathBuf> {
        let which = if matches!(self, Self::OldestBackport) { "-oldest" } else { "" };
        Ok(cache()?.join("kernels").join(format!("{}{which}", self.suite())))
    }

    /// Installs QEMU and downloads the kernel, unless they are there.
    pub fn fetch(self, shell: &Shell) -> Result<()> {
        let tools = ["busybox-static", "cpio", "kmod", "xz-utils", "debian-archive-keyring"];
        apt::install(shell, &tools, &["apt-get"])?;
        apt::install(shell, &["qemu-system-x86"], &[])?;
        let directory = self.directory()?;
        if directory.join("vmlinuz").exists()
            && shell.read_file(directory.join("wanted")).ok() == Some(MODULES.join(" "))
        {
            return Ok(());
        }
        eprintln!("Downloading the kernel of Debian {}", self.suite());
        let scratch = shell.create_temp_dir()?;
        let _inside = shell.push_dir(scratch.path());
        let lists = Lists::update(shell, &[self.suite()])?;
        let apt = |tool: &str| {
            shell.cmd(tool).args(lists.options()).arg("-oDir::State::status=/dev/null").quiet()
        };
        // `linux-image-amd64` names the current image, which newer suites split into two packages.
        let mut image = "linux-image-amd64".to_owned();
        if matches!(self, Self::OldestBackport) {
            let all = apt("apt-cache").args(["pkgnames", "linux-image-"]).read()?;
            all.lines()
                .filter_map(|it| Some((version(it)?, it)))
                .min()
                .context("there are no kernels")?
                .1
                .clone_into(&mut image);
        }
        let depends =
            apt("apt-cache").args(["depends", "--important", "--recurse", &image]).read()?;
        let is_part = |name: &&str| {
            let mut versions = ["image", "binary", "modules"]
                .iter()
                .filter_map(|it| name.strip_prefix(&format!("linux-{it}-")));
            versions.any(|version| version.starts_with(char::is_numeric))
        };
        apt("apt-get").args(["download", "--quiet"]).args(depends.lines().filter(is_part)).run()?;
        for package in shell.read_dir(".")? {
            cmd!(shell, "dpkg-deb --extract {package} tree").quiet().run()?;
        }

        shell.remove_path(&directory)?;
        let modules = shell.create_dir(directory.join("modules"))?;
        let mut done = Vec::new();
        for name in MODULES {
            copy_module(shell, name, &modules, &mut done)?;
        }
        let image = find(shell, "vmlinuz*")?.context("the kernel's packages hold no vmlinuz")?;
        shell.write_file(directory.join("wanted"), MODULES.join(" "))?;
        Ok(shell.copy_file(image, directory.join("vmlinuz"))?)
    }
}

/// The version of a plain image, such as `linux-image-6.16.3+deb13-amd64`.
fn version(package: &str) -> Option<Vec<u32>> {
    let release = package
        .strip_prefix("linux-image-")?
        .strip_suffix("-amd64")
        .filter(|it| !it.contains('-'))?;
    release.split('+').next()?.split('.').map(|number| number.parse().ok()).collect()
}

fn find(shell: &Shell, pattern: &str) -> Result<Option<String>> {
    Ok(cmd!(shell, "find tree -type f -name {pattern}").read()?.lines().next().map(str::to_owned))
}

/// Copies a module, after those that it depends on. One that has no file is built in.
fn copy_module(shell: &Shell, name: &str, into: &Path, done: &mut Vec<String>) -> Result<()> {
    let Some(file) = find(shell, &format!("{name}.ko*"))?.filter(|file| !done.contains(file))
    else {
        return Ok(());
    };
    for other in cmd!(shell, "/sbin/modinfo --field depends {file}").read()?.split_terminator(',') {
        copy_module(shell, other, into, done)?;
    }
    let plain = cmd!(shell, "xz --decompress --stdout --force {file}").output()?.stdout;
    shell.write_file(into.join(format!("{:02}-{name}.ko", done.len())), plain)?;
    done.push(file);
    Ok(())
}
