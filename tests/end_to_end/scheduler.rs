//! Lending by `sched_ext`, in guests. The scripts check what they can see as it happens.

use crate::{
    cluster::{installed, installed_for},
    harness::{Measured, Scratch, items, number},
    lending::assert_lent,
};
use serde_json::Value;
use std::time::Duration;
use xtask::kernels::Kernel;

fn steering(record: &Value) -> impl Iterator<Item = &Value> {
    items(&record["worlds"][0]["ranks"]).map(|rank| &rank["steering"])
}

fn counted(record: &Value, counter: &str) -> f64 {
    steering(record).map(|it| number(&it["lending"]["sched_ext"][counter])).sum()
}

fn assert_lent_in_the_kernel(scratch: &Scratch) {
    for name in ["open-mpi", "hydra"] {
        let record = scratch.json(&format!("{name}.json"));
        assert!(steering(&record).all(|it| it["lending"]["stock_ns"] == 0), "{name}");
        for counter in ["loans", "reclaims", "polls"] {
            assert!(counted(&record, counter) > 5.0, "{name}: {counter}");
        }
        let threads = items(&record["worlds"][0]["ranks"][0]["threads"]);
        let (callers, workers): (Vec<_>, _) = threads.partition(|it| it["role"] == "caller");
        assert!(workers.iter().any(|it| it["cpus"].as_str().unwrap().ends_with('7')));
        assert_eq!(callers.len(), 1);
        assert!(
            number(&record["summary"]["borrowed_ns"])
                > 0.15 * number(&record["summary"]["useful_ns"])
        );
    }
    assert_lent(&scratch.json("hydra.json"));
    assert!(number(&scratch.json("open-mpi.json")["summary"]["lent_to_jobs_ns"]) > 1e8);
    let [one, other] = ["open-mpi.txt", "hydra.txt"].map(|name| scratch.read(name));
    assert_eq!(Measured::results(&one), Measured::results(&other));
    assert!(scratch.read("open-mpi.log").contains("sched_ext:"));
}

fn lends_and_survives(kernel: Kernel) {
    let scratch = installed(kernel, "sched-ext.sh");
    assert_lent_in_the_kernel(&scratch);
    for (name, why) in [
        ("not-allowed", None),
        ("rival", Some("another process has loaded the sched_ext scheduler \"ballast")),
        ("quota", Some("it would not enforce the CPU quota of /sys/fs/cgroup/capped")),
    ] {
        let record = scratch.json(&format!("{name}.json"));
        assert!(counted(&record, "lasted_ns") == 0.0, "{name}");
        let first = steering(&record).next().unwrap();
        assert!(number(&first["lending"]["stock_ns"]) > 0.0, "{first}");
        assert!(why.is_none_or(|why| first["notes"][0].as_str().unwrap().contains(why)), "{first}");
    }
}

#[test]
fn on_the_oldest_kernel_that_has_it() {
    assert_lent_in_the_kernel(&installed(Kernel::OldestBackport, "sched-ext.sh brief"));
}

#[test]
#[ignore = "it takes two minutes: `cargo xtask test --long`"]
fn jobs_survive_on_the_oldest_kernel_too() {
    lends_and_survives(Kernel::OldestBackport);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn on_the_newest_kernel() {
    lends_and_survives(Kernel::Newest);
}

#[test]
fn a_name_that_is_no_scheduler_is_refused() {
    let finished =
        Scratch::new().run("ballast run --lend --scheduler eevdf -- touch ran; [ ! -e ran ]");
    assert!(finished.status == 0 && finished.stderr.contains("auto, stock, sched_ext"));
}

fn churns(kernel: Kernel) {
    let scratch = installed_for(kernel, "sched-ext-churn.sh 600", Duration::from_mins(15));
    println!("{}", scratch.read("churn.txt"));
}

#[test]
#[ignore = "it takes ten minutes: `cargo xtask test --long`"]
fn churn_never_trips_the_watchdog_of_the_oldest_kernel() {
    churns(Kernel::OldestBackport);
}

#[test]
#[ignore = "it takes ten minutes: `cargo xtask test --long`"]
fn churn_never_trips_the_watchdog_of_the_newest_kernel() {
    churns(Kernel::Newest);
}
