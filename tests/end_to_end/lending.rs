//! Lending: that it takes place, changes no result, and leaves nothing behind.

use crate::{
    cluster::installed,
    harness::{
        Measured, Scratch, as_nobody, checked, items, measure, number, program, site, total,
    },
};
use serde_json::Value;
use xtask::{
    agent::{eventually, sum},
    kernels::Kernel,
    mpi::Mpi,
    truth,
};

const SPINS: &str = "--mca mpi_yield_when_idle 0";

fn skew(mpi: Mpi, flags: &str, arguments: &str) -> String {
    format!("{} {flags} {} {arguments}", mpi.launcher(2), program(mpi, "skew.c", "-fopenmp"))
}

/// Checks that ranks ran on one another's CPUs for a good part of their work, on every node.
pub(crate) fn assert_lent(record: &Value) {
    let (summary, ranks) = (&record["summary"], &record["worlds"][0]["ranks"]);
    for rank in items(ranks) {
        assert_eq!(rank["steering"]["notes"], serde_json::json!([]));
        assert!(rank["steering"]["lending"].is_object(), "{}", rank["steering"]);
    }
    let [borrowed, lent, useful] =
        ["borrowed_ns", "lent_ns", "useful_ns"].map(|it| number(&summary[it]));
    assert!(
        borrowed > 0.15 * useful && (lent / borrowed - 1.0).abs() < 0.15,
        "{borrowed} and {lent} of {useful}"
    );
    let owned: f64 = items(ranks).map(|it| number(&it["steering"]["lending"]["cpus"])).sum();
    assert!((total(summary) / (owned * number(&summary["elapsed_ns"])) - 1.0).abs() < 0.1);
}

/// Checks that rank 1 left its CPU to others for most of its wait. Sharing would give them half.
fn assert_gave_way(measured: &Measured) {
    let waiter = &measured.ranks()[1]["threads"][0];
    let [off, on] = ["runnable", "on_cpu"].map(|state| number(&waiter[state]["mpi_ns"]));
    assert!(off > 2.0 * on, "{off} ns off the CPU, and {on} on it");
}

#[test]
fn lending_pauses_beside_idle_work_that_would_keep_a_spinning_job_off_its_cpus() {
    let job = skew(Mpi::Mpich, "", "20 150000 90 2 fixed");
    let finished = Scratch::new().check(&format!(
        "for cpu in 0 1; do taskset -c $cpu chrt --idle 0 sh -c 'while :; do :; done' & started+=($!); done
         ballast run --lend --spare-threads 1 -- {job}"
    ));
    assert!(finished.stderr.contains("Lending paused"));
}

#[test]
fn each_mpi_and_each_runtime_lends_and_gives_the_same_results() {
    let arguments = "30 150000 90 2 fixed";
    let plain = measure("", &skew(Mpi::OpenMpi, "", arguments));
    assert!(plain.says("--lend could shorten this run by up to"));
    let llvm = program(Mpi::OpenMpi, "skew.c", "-fopenmp -Wl,--as-needed -l:libomp.so.5");
    for job in [
        skew(Mpi::OpenMpi, "", arguments),
        skew(Mpi::OpenMpi, SPINS, arguments),
        skew(Mpi::Mpich, "", arguments),
        format!("{} {llvm} {arguments}", Mpi::OpenMpi.launcher(2)),
        format!(
            "taskset -c 0-1 mpirun.mpich -np 2 {} {arguments}",
            program(Mpi::Mpich, "skew.c", "-fopenmp")
        ),
        format!("env OMP_PLACES=cores OMP_PROC_BIND=close {}", skew(Mpi::OpenMpi, "", arguments)),
    ] {
        let lent = measure("--lend --spare-threads 1", &job);
        assert_eq!(Measured::results(&lent.stdout), Measured::results(&plain.stdout));
        assert!(
            lent.says("OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive")
                && lent.says("change rounding")
                && lent.says("Of all, lent")
        );
        assert_lent(&lent.record);
        assert_gave_way(&lent);
    }
}

#[test]
fn every_kind_of_wait_gives_way_to_plain_threads() {
    for kind in ["barrier", "recv", "wait", "probe", "test", "fence"] {
        let lent = measure(
            "--lend",
            &format!(
                "{} {} {kind} 10 150",
                Mpi::Mpich.launcher(2),
                program(Mpi::Mpich, "waits.c", "-pthread")
            ),
        );
        assert!(!lent.says("OMP_NUM_THREADS"));
        assert_lent(&lent.record);
        assert_gave_way(&lent);
    }
}

#[test]
fn a_program_without_threads_gets_nothing_set_and_is_told_so() {
    let steps =
        format!("{} {} 20 10000", Mpi::OpenMpi.launcher(2), program(Mpi::OpenMpi, "steps.c", ""));
    let lent = measure(
        "--lend",
        &format!("sh -c 'env | grep -i -e yield -e WAIT_POLICY; \"$@\"' - {steps}"),
    );
    assert!(lent.says("--lend sets nothing, since the program has no threads that could borrow"));
    assert!(lent.stdout.lines().all(|line| line.starts_with("truth")));
    assert_eq!(lent.summary()["borrowed_ns"], 0);
    assert!(measure("", &steps).says("it has no threads that could borrow"));
}

/// Starts a job that spins, waits until it lends, and gives the ranks' ids as `heavy` and `light`.
fn lending(prefix: &str) -> String {
    format!(
        r#"{prefix} {} >job.txt &
        run=$!
        heavy=$(rank 0 skew) light=$(rank 1 skew)
        started=($run $heavy $light)
        is_lent() {{ becomes "0 1" masks $heavy; becomes IDL has_class $light IDL; }}
        is_undone() {{ becomes "0 TS 1 TS" eval 'echo $(masks $heavy) $(classes $heavy) $(masks $light) $(classes $light)'; }}
        "#,
        skew(Mpi::OpenMpi, SPINS, "400 200000 90 1 fixed")
    )
}

#[test]
fn loans_are_undone_when_run_freezes_or_is_killed() {
    Scratch::new().check(
        &(lending("ballast run --lend --")
            + r#"is_lent
        kill -STOP $run; is_undone
        kill -CONT $run; is_lent
        kill -KILL $run; is_undone
        kill -0 $heavy $light
        room=$(grep -o 'ballast-lend-.*' /proc/$heavy/cgroup)
        becomes "" eval "ballast mask list | grep lends"
        kill $heavy $light
        becomes "" find /sys/fs/cgroup -name $room"#),
    );
}

#[test]
fn no_cgroup_stays_when_the_journal_is_deleted_or_the_guard_is_killed() {
    let start = lending("ballast run --lend --")
        + r#"is_lent
        room=$(find /sys/fs/cgroup -name "$(grep -o 'ballast-lend-.*' /proc/$heavy/cgroup)")
        "#;
    Scratch::new().check(&format!(
        r#"{start} kill -KILL $run $(pgrep ballast-guard) $heavy $light
        becomes "" cat $room/cgroup.procs
        touch -d '2 minutes ago' $room; abandoned=$room
        rm -r no-agent.journal
        {start} [ ! -e $abandoned ]
        kill -KILL $run; is_undone
        rm -r no-agent.journal
        becomes "" ls -d $room"#
    ));
}

#[test]
fn the_agent_lends_for_a_running_job_until_it_is_told_not_to_or_dies() {
    let (mut site, scratch) = site("");
    let agent = site.agent.as_ref().unwrap().0.id();
    let script = lending("OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive")
        + &format!(
            r#"is_undone
            ballast lend on $(job skew); is_lent
            ballast lend off $(job skew); is_undone
            ballast lend on $(job skew); is_lent
            touch lending; becomes seen cat seen
            tmux -S tmux new-session -d -x 100 -y 30 'ballast top'
            becomes 1 eval "tmux -S tmux capture-pane -p | grep -c 'Borrowed  *Lent'"
            tmux -S tmux kill-server
            kill -KILL {agent}; is_undone
            kill -0 $heavy $light"#
        );
    let script = site.start(&checked(&script)).unwrap();
    let is_shown = |page: &String| {
        ["lent", "borrowed"]
            .iter()
            .all(|it| sum(page, &format!("ballast_world_{it}_seconds_total")) > 0.2)
    };
    let page = eventually("lent time", || {
        site.metrics().ok().filter(|page| scratch.path().join("lending").exists() && is_shown(page))
    });
    std::fs::write(scratch.path().join("seen"), "seen").unwrap();
    let (status, stdout, stderr) = site.wait(script).unwrap();
    assert_eq!(status, 0, "{stdout}{stderr}");
    assert!(page.unwrap().contains("ballast_world_owned_cpus"));
}

#[test]
fn a_user_without_privilege_gets_guests_where_mpi_yields_and_is_told_where_not() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    let built = Mpi::ALL.map(|mpi| program(mpi, "skew.c", "-fopenmp"));
    let finished = scratch.check(
        &(format!(
            r#"cp {} skew; cp {} spinner
        {nobody} ballast run --lend -- mpirun.mpich -np 2 ./spinner 1 1000 90 1 fixed
        {nobody} ballast run --lend -- {} ./skew 20 200000 90 1 fixed &
        becomes "0 1" masks $(rank 0 skew)
        wait $!"#,
            built[0],
            built[1],
            Mpi::OpenMpi.launcher(2)
        )),
    );
    assert!(finished.stderr.contains("--lend sets nothing, since without the agent or root"));
}

#[test]
fn a_job_that_asks_borrows_from_pure_mpi_and_is_left_as_it_was() {
    let (scratch, analysis) = (Scratch::new(), program(Mpi::OpenMpi, "analysis.c", "-pthread"));
    let lender =
        format!("{} {} 10 200000", Mpi::Mpich.launcher(2), program(Mpi::Mpich, "steps.c", ""));
    let output = scratch.check(
        &(format!(
            r#"touch mark; trap 'rm -f mark' EXIT
        ballast run --borrow -- taskset -c 0-1 sh -c "{analysis} 2 mark; true" &
        becomes 1 eval "ballast mask list | grep -c borrows"
        ballast run --lend -o lender.json -- {lender}
        borrower=$(pgrep -x analysis)
        is "0-1 TS" eval 'echo $(masks $borrower) $(classes $borrower)'
        rm mark; wait $!"#
        )),
    );
    let lent = number(&scratch.json("lender.json")["summary"]["lent_to_jobs_ns"]) / 1e9;
    assert!(lent > 0.4 * truth::sum(&output.stdout, "mpi"), "{lent} s");
}

fn lends_on_eight_cpus(kernel: Kernel) {
    let scratch = installed(kernel, "lending.sh");
    for name in ["open-mpi", "hydra"] {
        let record = scratch.json(&format!("{name}.json"));
        assert_lent(&record);
        let cpus = items(&record["worlds"][0]["ranks"][0]["threads"])
            .map(|it| it["cpus"].as_str().unwrap());
        assert!(
            cpus.filter(|cpus| cpus.ends_with('7')).count() > 0,
            "no guest reached the far node"
        );
    }
    let record = scratch.json("rebalanced.json");
    let masks: Vec<_> = items(&record["worlds"][0]["ranks"])
        .map(|it| it["steering"]["cpus"].as_str().unwrap())
        .collect();
    assert!(masks[0].starts_with("0-") && masks[1].len() <= 3 && masks[1] != "4-7", "{masks:?}");
    assert!(
        scratch
            .read("declined.txt")
            .replace("\n      ", " ")
            .contains("set kernel.sched_autogroup_enabled=0")
    );
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn on_eight_cpus_where_yielding_does_not_give_way() {
    lends_on_eight_cpus(Kernel::V6_1);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn on_eight_cpus_of_the_newest_kernel() {
    lends_on_eight_cpus(Kernel::Newest);
}
