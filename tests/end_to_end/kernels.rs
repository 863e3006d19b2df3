//! The same binary on old and new kernels, in emulated guests of 8 CPUs.

use crate::{
    harness::{BALLAST, GUEST_MARGIN, Measured, Scratch, program, quoted},
    modules::assert_both_phases_counted,
};
use std::time::Duration;
use xtask::{guest::Guest, kernels::Kernel, mpi::Mpi};

pub(crate) const LIMIT: Duration = Duration::from_mins(5);

/// Runs `script` for at most `limit` in a guest that has `ballast` on its PATH, and gives the
/// directory that it ran in.
pub(crate) fn in_guest(kernel: Kernel, script: &str, limit: Duration) -> Scratch {
    let scratch = Scratch::new();
    let guest = Guest { kernel, exchange: scratch.path(), limit: Some(limit) };
    guest.run(&format!("install {} /usr/bin/\nset -x\n{script}", quoted(&BALLAST))).unwrap();
    scratch
}

fn measures_in_both_modes(kernel: Kernel, probes: &str) {
    let jobs = [
        ("", Mpi::OpenMpi, 8, "steps.c", "40 100000"),
        ("--exact", Mpi::Mpich, 2, "hazards.c", "longjmp"),
        ("--exact", Mpi::OpenMpi, 2, "hazards.c", "seccomp"),
    ];
    let runs = jobs.iter().enumerate().map(|(index, (flags, mpi, ranks, source, arguments))| {
        let launcher = format!("{} -np {ranks} --bind-to hwthread", mpi.tool("mpirun"));
        let job = format!("{launcher} {} {arguments}", program(*mpi, source, ""));
        format!("OMPI_MCA_hwloc_base_use_hwthreads_as_cpus=1 ballast run {flags} -o {index}.json -- {job} >{index}.txt\n")
    });
    let files =
        format!("{} -np 2 {}", Mpi::Mpich.tool("mpirun"), program(Mpi::Mpich, "files.c", ""));
    let files = format!(
        "(cd /tmp; ballast run --module io --exact -o /exchange/io.json -- {files} posix mpiio)\n"
    );
    let nothing_is_left = "mount -t tracefs none /sys/kernel/tracing
        while pgrep -x ballast; do sleep 1; done
        cp /sys/kernel/tracing/uprobe_events left.txt";
    let scratch = in_guest(
        kernel,
        &format!(
            "ballast doctor >doctor.txt\n{}{files}{nothing_is_left}",
            runs.collect::<String>()
        ),
        LIMIT / 2,
    );
    assert!(scratch.read("doctor.txt").contains(probes));
    for index in 0..jobs.len() {
        let (stdout, record) =
            (scratch.read(&format!("{index}.txt")), scratch.json(&format!("{index}.json")));
        Measured { status: 0, stdout, stderr: String::new(), record }
            .assert_true_within(GUEST_MARGIN);
    }
    assert_both_phases_counted(&scratch.json("io.json"));
    assert_eq!(scratch.read("left.txt"), "");
}

#[test]
fn linux_5_10() {
    measures_in_both_modes(Kernel::V5_10, "by trace events");
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn linux_6_1() {
    measures_in_both_modes(Kernel::V6_1, "by trace events");
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn linux_6_12() {
    measures_in_both_modes(Kernel::V6_12, "by uprobe_multi");
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn the_newest_linux() {
    measures_in_both_modes(Kernel::Newest, "by uprobe_multi");
}
