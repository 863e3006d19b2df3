//! An agent that is killed, replaced, or of another version than its client.

use crate::{
    cluster::installed,
    harness::{BALLAST, Scratch, as_nobody, items, number, program, quoted, site},
    library::{PREFIX, linked},
};
use nix::sys::signal::Signal;
use std::{
    env,
    io::{Read, Write},
    os::unix::net::UnixListener,
    process::Command,
    thread,
};
use xtask::{agent::eventually, kernels::Kernel, mpi::Mpi};

fn survives_chaos(kernel: &str, seed: u32, kills: u32) {
    let (logs, built) = (Scratch::new(), env::var_os("XTASK"));
    let mut xtask = Command::new(built.as_deref().unwrap_or("cargo".as_ref()));
    xtask.args(built.is_none().then_some("xtask")).current_dir(xtask::root());
    xtask.args(format!("chaos --kernel {kernel} --seed {seed} --kills {kills}").split(' '));
    let output =
        xtask.arg("--ballast").arg(&*BALLAST).arg("--logs").arg(logs.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let said = String::from_utf8_lossy(&output.stdout);
    println!("{said}");
    assert!(said.starts_with(&format!("{kills} kills")) && !said.contains("(0 amid loans"));
}

#[test]
fn a_little_chaos_harms_no_job_and_no_record() {
    survives_chaos("6.12", 1, 3);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn nor_does_more_on_the_oldest_kernel_or_under_sched_ext() {
    survives_chaos("5.10", 3, 20);
    survives_chaos("newest", 4, 20);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn jobs_run_on_through_an_upgrade_of_the_package() {
    let neighbour = linked(Mpi::OpenMpi, "dlb/neighbour.c", " -Wl,--as-needed", "dlb");
    let script = format!("upgrade.sh {} {neighbour}", quoted(&PREFIX));
    let scratch = installed(Kernel::V6_12, &script);
    assert_eq!(scratch.read("lent.txt").matches("wrong=0").count(), 2);
    let [lent, stored] = ["lent.json", "stored.json"].map(|name| scratch.json(name));
    assert_eq!(lent["worlds"], stored["worlds"]);
    let ranks: Vec<_> = items(&lent["worlds"]).flat_map(|world| items(&world["ranks"])).collect();
    assert_eq!(ranks.len(), 2);
    for rank in ranks {
        assert_ne!(rank["window"]["start"], "missed");
        assert!(number(&rank["window"]["gap_ns"]) > 0.0);
        assert!(number(&rank["steering"]["lending"]["lasted_ns"]) > 0.0);
    }
}

#[test]
fn a_run_that_ends_between_two_agents_gets_its_report_from_the_second() {
    let (mut site, scratch) = site("");
    let job =
        format!("{} {} stop", Mpi::Mpich.launcher(2), program(Mpi::Mpich, "steady.c", "-fopenmp"));
    let run = site.start(&format!("ballast run -o run.json -- {job} 2>run.log")).unwrap();
    crate::agent::let_run(&mut site, 0.2);
    site.agent = None;
    scratch.succeed("touch stop");
    let waits = || scratch.read("run.log").contains("waiting for the agent").then_some(());
    eventually("the job to end", waits).unwrap();
    site.start_agent().unwrap();
    assert_eq!(site.wait(run).unwrap().0, 0);
    let record = scratch.json("run.json");
    let ends: Vec<_> =
        items(&record["worlds"][0]["ranks"]).map(|it| &it["window"]["end"]).collect();
    assert_eq!(ends, ["missed", "missed"]);
}

#[test]
fn an_order_that_was_given_up_on_is_not_carried_out_when_the_agent_thaws() {
    let (mut site, _scratch) = site("");
    site.agent.as_ref().unwrap().signal(Signal::SIGSTOP).unwrap();
    let given_up = site.run("timeout 0.5 ballast lend on 7");
    site.agent.as_ref().unwrap().signal(Signal::SIGCONT).unwrap();
    assert!(given_up.is_err() && site.run("ballast lend on 8").is_err());
    assert!(
        site.log().contains("job: \"8\"") && !site.log().contains("job: \"7\""),
        "{}",
        site.log()
    );
}

/// A directory with a stand-in for an agent, which gives these `answers` in turn. An empty one hangs up.
fn answering(answers: &'static [&'static str]) -> Scratch {
    let scratch = Scratch::new();
    let listener = UnixListener::bind(scratch.path().join("no-agent")).unwrap();
    scratch.succeed("chmod 666 no-agent");
    thread::spawn(move || {
        for (answer, stream) in answers.iter().zip(listener.incoming()) {
            let (mut stream, length) = (stream.unwrap(), u32::try_from(answer.len()).unwrap());
            assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
            if length > 0 {
                stream.write_all(&[&length.to_be_bytes(), answer.as_bytes()].concat()).unwrap();
            }
        }
    });
    scratch
}

#[test]
fn a_client_asks_again_if_the_agent_dies_on_it_and_names_a_version_that_differs() {
    assert_eq!(answering(&["", r#"{"done":[]}"#]).succeed("ballast jobs --json"), "[]\n");
    let scratch = answering(&[r#"{"done":{"lines":[],"notes":[],"news":1}}"#, r#"{"done":7}"#]);
    assert_eq!(scratch.succeed("ballast mask list --json"), "[]\n");
    assert!(scratch.run("ballast jobs").stderr.contains("use the version that the agent has"));

    let scratch = answering(&[r#"{"refused":"use the same version"}"#]);
    let nobody = as_nobody(&scratch);
    let finished = scratch.run(&format!("{nobody} ballast run --place 0 -- echo ran"));
    assert!(finished.stderr.contains("without the agent: use the same version"));
    assert_eq!((finished.status, &*finished.stdout), (0, "ran\n"));
}
