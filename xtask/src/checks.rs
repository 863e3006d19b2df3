//! `cargo xtask test`: every formatter, linter and test.

use anyhow::Result;
use clap::ValueEnum;
use xshell::{Shell, cmd};
use xtask::{kernels::Kernel, setup};

pub(crate) fn all(shell: &Shell, filters: &[String], long: bool) -> Result<()> {
    setup::basics(shell)?;
    setup::test_tools(shell)?;
    Kernel::value_variants().iter().try_for_each(|kernel| kernel.fetch(shell))?;
    if filters.is_empty() && !long {
        lint(shell)?;
    } else if filters.is_empty() {
        xtask::cross::aarch64(shell)?;
    }
    cmd!(shell, "cargo test --locked --lib --examples -- {filters...}").run()?;
    // The jobs take both cores, so one runs at a time.
    let tests = cmd!(shell, "cargo test --locked --package ballast-tests");
    let sudo =
        (!xtask::is_root()).then_some("--config=target.'cfg(all())'.runner='sudo --preserve-env'");
    let tests = tests.args(sudo).args(["--", "--test-threads=1"]).args(filters);
    let tests = tests.args(["--ignored", "--show-output"].into_iter().filter(|_| long));
    Ok(tests
        .env("RUST_BACKTRACE", "0")
        .env("BALLAST", xtask::build_ballast()?)
        .env("XTASK", std::env::current_exe()?)
        .env("XDG_CACHE_HOME", xtask::cache()?.join(".."))
        .run()?)
}

fn lint(shell: &Shell) -> Result<()> {
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(
        shell,
        "cargo clippy --locked --workspace --exclude ballast-ebpf --all-targets -- -D warnings"
    )
    .run()?;
    let bpf = [
        "--package=ballast-ebpf",
        "--profile=bpf",
        "--target=bpfel-unknown-none",
        "-Zbuild-std=core",
    ];
    let own_target = xtask::target().join("bpf-lint");
    for features in ["", "scheduler", "layers"] {
        cmd!(shell, "cargo clippy --locked {bpf...} --features {features} --target-dir {own_target} -- -D warnings")
            .env("RUSTC_BOOTSTRAP", "1")
            .run()?;
    }

    // The C, C++ and Fortran programs are also compiled with warnings denied.
    let python = setup::python_tools()?;
    cmd!(shell, "cppcheck --quiet --error-exitcode=1 --enable=warning,portability --inline-suppr tests/programs ffi/dtg/example").run()?;
    cmd!(shell, "shellcheck --external-sources --source-path=SCRIPTDIR .ci/run xtask/src/guest-init.sh tests/programs/water.sh agent/package/slurm-epilog")
        .args(shell.read_dir("tests/guests")?)
        .run()?;
    cmd!(shell, "{python}/ruff check --no-cache tests").run()?;
    cmd!(shell, "{python}/ruff format --no-cache --check tests").run()?;
    Ok(cmd!(shell, "{python}/mypy --strict --ignore-missing-imports --cache-dir=/dev/null tests")
        .run()?)
}
