//! Debian packages, from the mirror that apt is already set up with.

use crate::{as_root, cache};
use anyhow::{Context, Result, bail};
use std::path::PathBuf;
use xshell::{Shell, cmd};

const INSTALL: [&str; 5] =
    ["install", "--yes", "--quiet", "--no-install-recommends", "--no-remove"];

fn missing<'a>(shell: &Shell, packages: &[&'a str]) -> Vec<&'a str> {
    let installed = |package: &str| {
        let query =
            cmd!(shell, "dpkg-query --show --showformat").args(["${db:Status-Status}", package]);
        query.ignore_stderr().read().is_ok_and(|status| status.starts_with("installed"))
    };
    packages.iter().copied().filter(|package| !installed(package)).collect()
}

/// Installs those of `packages` that are missing. Without apt, `witnesses` are the programs whose
/// presence shows that their like is installed.
pub fn install(shell: &Shell, packages: &[&str], witnesses: &[&str]) -> Result<()> {
    if which::which("apt-get").is_err() {
        let absent: Vec<_> =
            witnesses.iter().copied().filter(|it| which::which(it).is_err()).collect();
        if absent.is_empty() {
            return Ok(());
        }
        bail!(
            "cannot find {}: install what Debian calls {}",
            absent.join(", "),
            packages.join(", ")
        );
    }
    let missing = missing(shell, packages);
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing Debian packages: {}", missing.join(" "));
    let apt = || as_root(shell, "apt-get").env("DEBIAN_FRONTEND", "noninteractive");
    apt().args(["update", "--quiet"]).run()?;
    if apt().args(INSTALL).args(&missing).run().is_err() {
        // A package from backports, such as qemu-utils, wants its siblings from there too.
        let own = cmd!(shell, "sh -c").arg(". /etc/os-release; echo $VERSION_CODENAME").read()?;
        let backports = format!("{own}-backports");
        eprintln!("Trying again with {backports}");
        let lists = Lists::update(shell, &[&own, &backports])?;
        apt()
            .args(lists.options())
            .args(INSTALL)
            .args(["--target-release", &backports])
            .args(missing)
            .run()?;
    }
    Ok(())
}

/// Private package lists, which leave the machine's own alone.
pub struct Lists(PathBuf);

impl Lists {
    /// Fetches the lists of `suites`.
    pub fn update(shell: &Shell, suites: &[&str]) -> Result<Self> {
        let known = cmd!(shell, "apt-get indextargets --no-release-info --format")
            .arg("$(REPO_URI)")
            .read()?;
        let mirror = known.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
        let mirror = mirror.context("apt has no Debian mirror among its sources")?;
        let lists = Self(cache()?.join("apt").join(suites.join("+")));
        let keys = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
        let sources: Vec<_> =
            suites.iter().map(|suite| format!("deb {keys} {mirror} {suite} main\n")).collect();
        shell.write_file(lists.0.join("sources.list"), sources.concat())?;
        shell.create_dir(lists.0.join("lists/partial"))?;
        shell.create_dir(lists.0.join("archives/partial"))?;
        cmd!(shell, "apt-get update --quiet").args(lists.options()).quiet().run()?;
        Ok(lists)
    }

    /// The options that make apt use these lists.
    pub fn options(&self) -> [String; 5] {
        let dir = self.0.display();
        [
            format!("-oDir::Etc::SourceList={dir}/sources.list"),
            "-oDir::Etc::SourceParts=/dev/null".into(),
            format!("-oDir::State::Lists={dir}/lists"),
            format!("-oDir::Cache={dir}"),
            "-oAPT::Sandbox::User=root".into(),
        ]
    }
}

/// Unpacks `packages`, and what they need that this machine lacks, into a directory, and gives its
/// path. That is for servers, which an installation would start.
pub fn unpack(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let (tree, done) = (unpacked(name)?, unpacked(name)?.with_extension("done"));
    if shell.read_file(&done).ok() != Some(packages.join(" ")) {
        eprintln!("Unpacking Debian packages: {}", packages.join(" "));
        as_root(shell, "apt-get").args(["update", "--quiet"]).run()?;
        let plan = cmd!(
            shell,
            "apt-get install --simulate --reinstall --no-install-recommends {packages...}"
        )
        .read()?;
        let wanted = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let scratch = shell.create_temp_dir()?;
        let _inside = shell.push_dir(scratch.path());
        cmd!(shell, "apt-get download --quiet -oAPT::Sandbox::User=root")
            .args(wanted)
            .quiet()
            .run()?;
        shell.remove_path(&tree)?;
        shell.create_dir(&tree)?;
        for package in shell.read_dir(".")? {
            cmd!(shell, "dpkg-deb --extract {package} {tree}").quiet().run()?;
        }
        shell.write_file(done, packages.join(" "))?;
    }
    Ok(tree)
}

/// Where [`unpack`] puts the packages that it was given under `name`.
pub fn unpacked(name: &str) -> Result<PathBuf> {
    Ok(cache()?.join("unpacked").join(name))
}
