//! The packaged agent on whole nodes, in guests: under systemd, beside Slurm, and on file systems
//! that refuse root or hang. The scripts are in `tests/guests`.

use crate::{
    harness::{
        BALLAST, GUEST_MARGIN, Scratch, assert_share_within, items, number, program, quoted, total,
    },
    kernels::{LIMIT, in_guest},
    lending::assert_lent,
};
use serde_json::Value;
use std::{path::PathBuf, sync::LazyLock, time::Duration};
use xtask::{apt, dist, kernels::Kernel, mpi::Mpi};

static PACKAGES: LazyLock<[PathBuf; 2]> =
    LazyLock::new(|| dist::build(&xtask::shell().unwrap(), &BALLAST).unwrap());

/// Installs Ballast and the test programs in a guest, and runs a script there.
pub(crate) fn installed(kernel: Kernel, script: &str) -> Scratch {
    installed_for(kernel, script, LIMIT)
}

/// The same, for a script that may take as long as `limit`.
pub(crate) fn installed_for(kernel: Kernel, script: &str, limit: Duration) -> Scratch {
    let (scripts, extras) =
        (quoted(&xtask::root().join("tests/guests")), quoted(&apt::unpacked("guest").unwrap()));
    let programs = [("steps", ""), ("steady", "-fopenmp"), ("skew", "-fopenmp -DBY_THREAD_CLOCK")]
        .into_iter()
        .flat_map(|(name, flags)| {
            let built = |mpi| program(mpi, &format!("{name}.c"), flags);
            [
                (built(Mpi::OpenMpi), format!("{name}.openmpi")),
                (built(Mpi::Mpich), format!("{name}.mpich")),
            ]
        });
    let others = ["crowd", "analysis", "idlers"]
        .map(|name| (program(Mpi::OpenMpi, &format!("{name}.c"), "-pthread"), name.into()));
    let copies =
        programs.chain(others).map(|(built, name)| format!("cp {built} /usr/bin/{name}; "));
    let files = copies.collect::<String>() + &format!("cp {scripts}/* .");
    in_guest(
        kernel,
        &format!(
            "{files}\nbash -ex prepare.sh {extras} {} {script}\nbash -ex {script}",
            quoted(&PACKAGES[0])
        ),
        limit,
    )
}

fn hosts(record: &Value) -> Vec<Vec<&str>> {
    items(&record["worlds"])
        .map(|world| items(&world["ranks"]).map(|rank| rank["host"].as_str().unwrap()).collect())
        .collect()
}

#[test]
fn both_packages_hold_the_binary_the_unit_the_manual_and_the_completions() {
    let [deb, rpm] = PACKAGES.each_ref().map(|path| quoted(path));
    for listing in
        [format!("dpkg-deb --contents {deb}"), format!("rpm --query --list --package {rpm}")]
    {
        let files = Scratch::new().succeed(&listing);
        for file in [
            "bin/ballast",
            "system/ballast.service",
            "man1/ballast-run.1.gz",
            "completions/ballast",
            "_ballast",
            "ballast.fish",
            "agent.toml",
            "grafana/job.json",
            "slurm-epilog",
            "modules/fftw.toml",
        ] {
            assert!(files.lines().any(|line| line.ends_with(file)), "no {file}");
        }
    }
}

fn serves_a_user_under_systemd(kernel: Kernel) {
    let scratch = installed(kernel, "systemd.sh");
    for (name, probed) in [("sampled", false), ("exact", true), ("private", false)] {
        let record = scratch.json(&format!("{name}.json"));
        assert_share_within(
            GUEST_MARGIN,
            &record["summary"],
            &scratch.read(&format!("{name}.txt")),
        );
        let rank = &record["worlds"][0]["ranks"][0];
        assert_eq!((&record["user"], &rank["window"]["end"]), (&"ann".into(), &"exact".into()));
        assert_eq!(rank["probes"].is_object(), probed);
    }
    assert!(scratch.read("metrics.txt").contains("user=\"ann\""));
    assert_lent(&scratch.json("lent.json"));
    assert!(scratch.read("fenced.txt").contains("/jobs.service/ballast-"));
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn the_hardened_unit_works_on_the_oldest_kernel() {
    serves_a_user_under_systemd(Kernel::V5_10);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn the_hardened_unit_works_on_the_newest_kernel() {
    serves_a_user_under_systemd(Kernel::Newest);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn file_systems_that_refuse_root_or_hang_and_each_cgroup_layout() {
    let scratch = installed(Kernel::V6_12, "node.sh");
    for name in ["fuse", "beside", "sudo"] {
        let record = scratch.json(&format!("{name}.json"));
        assert_share_within(
            GUEST_MARGIN,
            &record["summary"],
            &scratch.read(&format!("{name}.txt")),
        );
        assert_eq!(record["worlds"][0]["ranks"][0]["window"]["end"], "exact", "{name}");
    }
    let hung = scratch.json("hung.json");
    assert!(hung["summary"]["efficiency"].is_null() && total(&hung["summary"]) > 0.0);
    assert!(scratch.read("hung.txt").contains("its file system does not answer"));
    for (job, cpus) in [("v1", 3), ("sluid", 4)] {
        assert!(
            (number(&scratch.json(&format!("{job}.json"))["allocated_cpus"]["guest"])
                - f64::from(cpus))
            .abs()
                < 0.5
        );
    }
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn slurm_jobs_on_two_nodes_get_one_report_however_they_are_launched() {
    let scratch = installed(Kernel::V6_1, "slurm.sh");
    for name in ["around", "inside", "mpirun"] {
        let record = scratch.json(&format!("job/{name}.json"));
        assert_eq!(
            (hosts(&record), &record["job"]),
            (vec![vec!["n1", "n1", "n2", "n2"]], &"1".into()),
            "{name}"
        );
        assert_share_within(
            GUEST_MARGIN,
            &record["summary"],
            &scratch.read(&format!("job/{name}.txt")),
        );
        assert_eq!(
            scratch.read(&format!("job/{name}.err")).matches("4 ranks on 2 nodes").count(),
            1,
            "{name}"
        );
    }
    assert_lent(&scratch.json("job/lent.json"));
    assert!(scratch.read("job/around.err").contains("Of the 8 CPUs that were allocated"));
    assert!(
        scratch.read("jobs.txt").lines().any(|line| line.starts_with("1 ") && line.contains("ann"))
    );
    assert!(scratch.read("job/ballast-1.txt").contains("16 ranks in 4 worlds on 2 nodes"));
    assert!(!scratch.succeed("ls job").contains("parts"));
    assert_eq!(scratch.read("nodes.txt"), "idle\n");
}
