//! `cargo xtask dist`: a .deb and an .rpm, from one tree of files.

use crate::{apt, root, target};
use anyhow::Result;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Shows how much of each MPI job's CPU time goes to waiting";
const DESCRIPTION: &str =
    "Measures unmodified MPI jobs with eBPF, and serves the figures to Prometheus.";
const CONFIG: &str = "/etc/ballast/agent.toml";

// The service starts at installation, restarts at an upgrade, and stops at removal. Records stay.
const START: &str = "systemctl enable ballast.service || true
if [ -d /run/systemd/system ]; then systemctl daemon-reload; systemctl start ballast.service || true; fi";
const RESTART: &str = "if [ -d /run/systemd/system ]; then systemctl daemon-reload; systemctl try-restart ballast.service || true; fi";
const STOP: &str = "if [ -d /run/systemd/system ]; then systemctl stop ballast.service || true; fi
systemctl disable ballast.service || true";

/// The tools that packing needs.
pub fn tools(shell: &Shell) -> Result<()> {
    apt::install(shell, &["rpm", "dpkg-dev"], &["rpmbuild", "dpkg-deb"])
}

/// Packs `ballast`, and gives the paths of the .deb and the .rpm.
pub fn build(shell: &Shell, ballast: &Path) -> Result<[PathBuf; 2]> {
    let scratch = shell.create_temp_dir()?;
    let (tree, out) = (scratch.path().join("tree"), shell.create_dir(target().join("dist"))?);
    let _inside = shell.push_dir(scratch.path());
    stage(shell, ballast, &tree)?;
    let packages =
        [format!("ballast_{VERSION}_amd64.deb"), format!("ballast-{VERSION}-1.x86_64.rpm")]
            .map(|it| out.join(it));
    rpm(shell, &tree, &packages[1])?;
    deb(shell, &tree, &packages[0])?;
    Ok(packages)
}

/// Puts the programs, the libraries and their headers under `prefix`.
pub fn install(shell: &Shell, ballast: &Path, prefix: &Path) -> Result<()> {
    let (ffi, built) = (root().join("ffi"), |name: &str| ballast.with_file_name(name));
    let package = |name: &str| ffi.join("package").join(name);
    for (mode, directory, files) in [
        (
            "-s",
            "bin",
            ["ballast", "examples/dlb_run", "examples/dlb_taskset", "examples/dtg_rank"]
                .map(built)
                .to_vec(),
        ),
        ("-s", "lib", ["libdlb.so", "libdlb_mpi.so", "libdtg.so"].map(built).to_vec()),
        ("-m644", "include", shell.read_dir(ffi.join("include"))?),
        ("-m644", "lib/pkgconfig", vec![package("dlb.pc")]),
        (
            "-m644",
            "lib/cmake/DLB",
            ["DLBConfig.cmake", "DLBConfigVersion.cmake"].map(package).to_vec(),
        ),
    ] {
        cmd!(shell, "install -D {mode} {files...} -t {prefix}/{directory}").quiet().run()?;
    }
    // Programs may be linked with DLB's builds for debugging and tracing.
    for library in ["libdlb", "libdlb_mpi"] {
        for build in ["dbg", "instr", "instr_dbg"] {
            cmd!(shell, "ln -sf {library}.so {prefix}/lib/{library}_{build}.so").quiet().run()?;
        }
    }
    Ok(())
}

/// Puts the manual, the manual pages and the shells' completions under `share`.
pub(crate) fn document(shell: &Shell, ballast: &Path, share: &Path) -> Result<()> {
    let manual = ["README.md", "CHANGELOG.md", "LICENSE-MIT", "LICENSE-APACHE", "docs"]
        .map(|it| root().join(it));
    cmd!(shell, "cp -r {manual...}")
        .arg(shell.create_dir(share.join("doc/ballast"))?)
        .quiet()
        .run()?;
    let example = shell.read_dir(root().join("ffi/dtg/example"))?;
    cmd!(shell, "install -D -m644 {example...} -t {share}/doc/ballast/examples").quiet().run()?;
    cmd!(shell, "{ballast} manual {share}").quiet().run()?;
    Ok(cmd!(shell, "gzip -9 --no-name --recursive {share}/man").quiet().run()?)
}

fn stage(shell: &Shell, ballast: &Path, tree: &Path) -> Result<()> {
    let (root, share) = (root(), tree.join("usr/share"));
    install(shell, ballast, &tree.join("usr"))?;
    cmd!(shell, "install -D {root}/agent/package/slurm-epilog -t {share}/ballast").quiet().run()?;
    cmd!(shell, "install -D -m644 {root}/agent/package/agent.toml {tree}{CONFIG}").quiet().run()?;
    cmd!(
        shell,
        "install -D -m644 {root}/agent/package/ballast.service -t {tree}/usr/lib/systemd/system"
    )
    .quiet()
    .run()?;
    cmd!(shell, "cp -r {root}/dashboards {root}/agent/package/modules {share}/ballast")
        .quiet()
        .run()?;
    document(shell, ballast, &share)?;
    Ok(cmd!(shell, "chmod -R u=rwX,go=rX {tree}").quiet().run()?)
}

fn deb(shell: &Shell, tree: &Path, package: &Path) -> Result<()> {
    shell.write_file("debian/control", "")?;
    let libraries =
        cmd!(shell, "dpkg-shlibdeps -O {tree}/usr/bin/ballast").ignore_stderr().read()?;
    let control = format!(
        "Package: ballast\nVersion: {VERSION}\nArchitecture: amd64\nMaintainer: The Ballast project\n\
         Section: science\nPriority: optional\nDepends: {}\nDescription: {SUMMARY}\n {DESCRIPTION}\n",
        libraries.trim_start_matches("shlibs:Depends="),
    );
    let meta = tree.join("DEBIAN");
    shell.write_file(meta.join("control"), control)?;
    shell.write_file(meta.join("triggers"), "activate-noawait ldconfig\n")?;
    shell.write_file(meta.join("conffiles"), format!("{CONFIG}\n"))?;
    // dpkg names the earlier version after a removal too, when the service is disabled.
    let is_upgrade = "[ -n \"$2\" ] && [ ! -e /var/lib/ballast/removed ]";
    let installed = format!(
        "if {is_upgrade}; then\n{RESTART}\nelse\nrm -f /var/lib/ballast/removed\n{START}\nfi"
    );
    let removed = format!(
        "if [ \"$1\" = remove ]; then\n{STOP}\ninstall -d -m700 /var/lib/ballast\ntouch /var/lib/ballast/removed\nfi"
    );
    shell.write_file(
        meta.join("postinst"),
        format!("#!/bin/sh\n[ \"$1\" = configure ] || exit 0\n{installed}\n"),
    )?;
    shell.write_file(meta.join("prerm"), format!("#!/bin/sh\n{removed}\n"))?;
    cmd!(shell, "chmod 755 {meta} {meta}/postinst {meta}/prerm").quiet().run()?;
    Ok(cmd!(shell, "dpkg-deb --root-owner-group -Zgzip --build {tree} {package}")
        .quiet()
        .ignore_stdout()
        .run()?)
}

fn rpm(shell: &Shell, tree: &Path, package: &Path) -> Result<()> {
    let spec = format!(
        "Name: ballast\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: {}\n\
         %define _build_id_links none\n%global __os_install_post %{{nil}}\n%description\n{DESCRIPTION}\n\
         %install\ncp -a '{}'/. %{{buildroot}}\n\
         mv %{{buildroot}}/usr/share/zsh/vendor-completions %{{buildroot}}/usr/share/zsh/site-functions\n\
         %post\nldconfig\nif [ $1 = 1 ]; then\n{START}\nelse\n{RESTART}\nfi\n%postun\nldconfig\n%preun\nif [ $1 = 0 ]; then\n{STOP}\nfi\n\
         %files\n%dir /etc/ballast\n%config(noreplace) {CONFIG}\n/usr/bin/*\n/usr/lib/systemd/system/*\n\
         /usr/lib/*.so\n/usr/lib/pkgconfig/*\n/usr/lib/cmake/DLB\n/usr/include/*\n\
         /usr/share/ballast\n%doc /usr/share/doc/ballast\n/usr/share/man/man1/*\n\
         /usr/share/bash-completion/completions/*\n/usr/share/zsh/*/*\n/usr/share/fish/*/*\n",
        env!("CARGO_PKG_LICENSE"),
        tree.display(),
    );
    shell.write_file("ballast.spec", spec)?;
    let top = format!("_topdir {}/rpm", shell.current_dir().display());
    cmd!(shell, "rpmbuild --quiet -bb --define {top} ballast.spec").quiet().run()?;
    Ok(shell.copy_file(
        Path::new("rpm/RPMS/x86_64").join(package.file_name().unwrap_or_default()),
        package,
    )?)
}
