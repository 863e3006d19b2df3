//! The agent finds jobs by itself, keeps their records, and lets go of them. Here it is confined
//! to a tree of processes; `cluster` has it on a whole node.

use crate::harness::{
    MANY_SAMPLES, Scratch, assert_share, items, number, program, site, site_without_agent, steps,
};
use nix::sys::signal::Signal;
use serde_json::Value;
use xtask::{
    agent::{Site, eventually, sum},
    mpi::Mpi,
    truth,
};

pub(crate) fn json(site: &mut Site, command: &str) -> Value {
    serde_json::from_str(&site.run(command).unwrap()).unwrap()
}

pub(crate) fn jobs(site: &mut Site) -> Vec<Value> {
    items(&json(site, "ballast jobs --json")).cloned().collect()
}

pub(crate) fn record(site: &mut Site, job: &Value) -> Value {
    json(site, &format!("ballast report --format json {}", job["job"]))
}

/// The record of the only job, once it has ended.
fn only_record(site: &mut Site) -> Value {
    let ended = || {
        Some(jobs(site))
            .filter(|jobs| !jobs.is_empty() && jobs.iter().all(|job| job["running"] == false))
    };
    let jobs = eventually("the job to end", ended).unwrap();
    assert_eq!(jobs.len(), 1, "{jobs:?}");
    record(site, &jobs[0])
}

/// Waits until the only job has run for `seconds`.
pub(crate) fn let_run(site: &mut Site, seconds: f64) {
    let has_run =
        || jobs(site).first().filter(|job| number(&job["elapsed_ns"]) > seconds * 1e9).map(drop);
    eventually("the job to run", has_run).unwrap();
}

/// `steps` on two ranks, for about `seconds`.
pub(crate) fn long_steps(mpi: Mpi, seconds: u32) -> String {
    steps(mpi).replace("80 10000", &format!("{} 10000", 100 * seconds))
}

#[test]
fn two_mpis_at_once_are_two_jobs_and_one_outside_the_tree_is_none() {
    let (mut site, _directory) = site(MANY_SAMPLES);
    Scratch::new().succeed(&steps(Mpi::Mpich));
    let started = Mpi::ALL.map(|mpi| site.start(&long_steps(mpi, 2)).unwrap());
    let outputs = started.map(|number| site.wait(number).unwrap().1);
    let jobs = jobs(&mut site);
    assert_eq!(jobs.len(), 2);
    for job in jobs {
        let record = record(&mut site, &job);
        assert_eq!((&job["ranks"], &job["user"]), (&2.into(), &"root".into()));
        assert_share(
            &record["summary"],
            &outputs[usize::from(record["worlds"][0]["launcher"] == "Hydra")],
        );
    }
}

#[test]
fn a_job_older_than_the_agent_is_found_and_marked() {
    let (mut site, directory) = site_without_agent(MANY_SAMPLES);
    let job = site
        .start(&format!("{} & sleep 1; touch begun; wait", long_steps(Mpi::OpenMpi, 4)))
        .unwrap();
    eventually("the job to begin", || directory.path().join("begun").exists().then_some(()))
        .unwrap();
    site.start_agent().unwrap();
    let (output, record) = (site.wait(job).unwrap().1, only_record(&mut site));
    assert_share(&record["summary"], &output);
    for rank in items(&record["worlds"][0]["ranks"]) {
        assert_eq!(
            (&rank["window"]["start"], &rank["window"]["end"]),
            (&"missed".into(), &"exact".into())
        );
    }
}

#[test]
fn a_killed_agent_loses_seconds_and_the_record_shows_the_gap() {
    let (mut site, directory) = site(MANY_SAMPLES);
    let job =
        site.start(&format!("ballast run -o run.json -- {}", long_steps(Mpi::Mpich, 9))).unwrap();
    eventually("a checkpoint", || directory.path().join("state/running").read_dir().ok()?.next())
        .unwrap()
        .unwrap();
    site.agent.as_ref().unwrap().signal(Signal::SIGKILL).unwrap();
    site.agent = None;
    site.start_agent().unwrap();
    let (status, output, report) = site.wait(job).unwrap();
    assert!(status == 0 && report.contains("There is a gap of"), "{report}");
    for record in [only_record(&mut site), directory.json("run.json")] {
        assert_share(&record["summary"], &output);
        let window = &record["worlds"][0]["ranks"][0]["window"];
        let span = (number(&window["elapsed_ns"]) + number(&window["gap_ns"])) / 1e9;
        assert!(
            number(&window["gap_ns"]) > 0.0
                && (2.0 * span / truth::sum(&output, "elapsed") - 1.0).abs() < 0.05
        );
    }
}

#[test]
fn a_job_that_ends_while_the_agent_is_stopped_keeps_what_was_measured() {
    let (mut site, _directory) = site("");
    let job = site.start(&long_steps(Mpi::Mpich, 3)).unwrap();
    let_run(&mut site, 1.0);
    site.agent = None;
    site.wait(job).unwrap();
    site.start_agent().unwrap();
    let record = only_record(&mut site);
    assert!(number(&record["elapsed_ns"]) > 1e9);
    assert_eq!(
        record["worlds"][0]["ranks"][0]["problems"][0],
        "the end came while the agent was not running"
    );
}

#[test]
fn a_library_that_was_deleted_in_a_mount_of_the_jobs_own() {
    let (mut site, _directory) = site_without_agent(MANY_SAMPLES);
    let job =
        format!("{} {} 400 10000", Mpi::Mpich.launcher(2), program(Mpi::Mpich, "steps.c", ""));
    let inside = format!(
        "mount -t tmpfs none lib; cp /usr/lib/x86_64-linux-gnu/libmpich.so.12 lib
         LD_LIBRARY_PATH=lib {job} & sleep 1; rm lib/*; echo junk >lib/libmpich.so.12; touch begun; wait"
    );
    let job = site
        .start(&format!("mkdir lib; unshare --mount --pid --fork --mount-proc sh -c \"{inside}\""))
        .unwrap();
    eventually("the job to begin", || site.directory.join("begun").exists().then_some(())).unwrap();
    site.start_agent().unwrap();
    let output = site.wait(job).unwrap().1;
    assert_share(&only_record(&mut site)["summary"], &output);
}

#[test]
fn nothing_is_left_of_finished_jobs_but_their_records() {
    let (mut site, _directory) = site("[metrics]\nkeep_finished_seconds = 1");
    let held = |site: &Site| {
        let page = site.metrics().unwrap();
        let sizes = ["open_descriptors", "map_entries", "processes", "dropped_total"];
        let jobs = page.matches("job_id").count() as f64;
        (sizes.map(|name| sum(&page, &format!("ballast_agent_{name}"))), jobs)
    };
    // The agent may still be looking at the shell, and hold descriptors for that.
    let ([descriptors, ..], _) = held(&site);
    site.run(&format!(
        "for job in $(seq 20); do {} -np 2 {} 5 10000; done",
        Mpi::Mpich.tool("mpirun"),
        program(Mpi::Mpich, "steps.c", "")
    ))
    .unwrap();
    let has_let_go = |([open, rest @ ..], jobs): ([f64; 4], f64)| {
        open <= descriptors && rest.iter().sum::<f64>() + jobs == 0.0
    };
    let waited = eventually("the agent to let go", || has_let_go(held(&site)).then_some(()));
    assert!(waited.is_ok(), "{:?}, from {descriptors} descriptors\n{}", held(&site), site.log());
    assert_eq!(jobs(&mut site).len(), 20);
    assert_eq!(site.run("ballast jobs --last 3 | grep -c 'root.*finished.*steps'").unwrap(), "3\n");
}
