//! `ballast run` as a wrapper: streams, signals, statuses, privilege and errors.

use crate::harness::{NOBODY, Scratch, as_nobody, steps};
use std::os::unix::{fs::MetadataExt, process::ExitStatusExt};
use xtask::mpi::Mpi;

#[test]
fn streams_and_the_exit_status_pass_through() {
    let finished =
        Scratch::new().run("echo in | ballast run -- sh -c 'cat; echo err >&2; exit 17'");
    assert_eq!((finished.status, &*finished.stdout), (17, "in\n"));
    assert!(finished.stderr.starts_with("err\nBallast: sh -c"));
}

#[test]
fn death_by_a_signal_passes_through() {
    for signal in [11, 13, 40] {
        let output = Scratch::new()
            .command(&format!("exec ballast run -- bash -c 'kill -{signal} $$'"))
            .output()
            .unwrap();
        assert_eq!(output.status.signal(), Some(signal));
        assert!(String::from_utf8_lossy(&output.stderr).contains("The command was killed by"));
    }
}

#[test]
fn a_signal_to_ballast_reaches_the_job_which_still_gets_its_report() {
    let scratch = Scratch::new();
    let job = steps(Mpi::Mpich).replace("80 10000", "10000 10000");
    let finished = scratch
        .run(&format!("ballast run -o record.json -- {job} & sleep 2; kill -TERM $!; wait $!"));
    assert!(finished.stderr.contains("MPI_Finalize was not seen"));
    assert!(scratch.json("record.json")["summary"]["efficiency"].is_object());
}

#[test]
fn an_interrupt_from_the_terminal_reaches_the_job_once() {
    let scratch = Scratch::new();
    let job = "trap 'echo interrupted' INT; touch ready; sleep 5; sleep 0.5";
    std::fs::write(scratch.path().join("job.sh"), job).unwrap();
    let typist = r"until [ -e ready ]; do sleep 0.1; done; sleep 0.2; printf '\003'; sleep 1";
    let shown = scratch
        .succeed(&format!("({typist}) | script -qec 'exec ballast run -- bash job.sh' /dev/null"));
    assert_eq!(shown.matches("interrupted").count(), 1);
}

#[test]
fn a_signal_to_the_whole_group_reaches_the_job_once() {
    let scratch = Scratch::new();
    let job = "import os, signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: print('got it'))\nopen('ready', 'w')\ntime.sleep(2)";
    std::fs::write(scratch.path().join("job.py"), job).unwrap();
    let send =
        "until [ -e ready ]; do sleep 0.1; done; kill -USR1 -- -$!; sleep 0.5; kill -USR1 $!; wait";
    assert_eq!(
        scratch.succeed(&format!("set -m; ballast run /usr/bin/python3 job.py & {send}")),
        "got it\ngot it\n"
    );
}

#[test]
fn a_log_on_a_full_disk_does_not_change_the_status() {
    assert_eq!(Scratch::new().run("ballast run -- sh -c 'exit 3' 2>/dev/full").status, 3);
}

#[test]
fn colour_comes_only_on_a_terminal() {
    let scratch = Scratch::new();
    let plain =
        scratch.run("ballast run -o report.txt -- true").stderr + &scratch.read("report.txt");
    assert!(plain.contains("Ballast: true") && !plain.contains('\x1b'));
    let on_terminal = |setting| {
        scratch.succeed(&format!("{setting} TERM=xterm script -qec 'ballast run true' /dev/null"))
    };
    assert!(on_terminal("NO_COLOR=").contains("\x1b[1mBallast"));
    assert!(!on_terminal("NO_COLOR=1").contains('\x1b'));
}

#[test]
fn each_obstacle_gets_one_line_before_the_job_starts() {
    let scratch = Scratch::new();
    scratch.succeed("echo precious >old.json; touch plain");
    for (command, status, cause) in [
        (
            format!("{} ballast run -- touch started", as_nobody(&scratch)),
            125,
            "measuring needs root",
        ),
        (
            "ballast run -o no/where.json -- touch started".into(),
            125,
            "cannot write the report to no/where.json: No such file",
        ),
        (
            "ballast run -o . -- touch started".into(),
            125,
            "cannot write the report to .: Is a directory",
        ),
        (
            "ballast run -o old.json -- no-such-thing".into(),
            127,
            "cannot run no-such-thing: No such file",
        ),
        ("ballast run -o new.json -- ./plain".into(), 126, "cannot run ./plain: Permission denied"),
    ] {
        let finished = scratch.run(&command);
        assert_eq!((finished.status, finished.stderr.lines().count()), (status, 1));
        assert!(finished.stderr.contains(cause));
    }
    assert_eq!(scratch.succeed("ls -A; cat old.json"), "ballast\nold.json\nplain\nprecious\n");
}

#[test]
fn a_full_disk_is_an_error_and_the_text_report_still_comes() {
    let finished = Scratch::new().run("ballast run -o /dev/full -- true");
    assert_eq!(finished.status, 125);
    assert!(finished.stderr.contains("No MPI ran") && finished.stderr.contains("No space left"));
}

#[test]
fn under_sudo_the_job_and_its_report_are_the_callers() {
    let scratch = Scratch::new();
    let sudo = format!("SUDO_UID={NOBODY} SUDO_GID={NOBODY} ballast run");
    let seen = scratch.succeed(&format!(
        "{sudo} -o record.json -- sh -c 'id -u; id -G; echo $USER; grep CapEff /proc/self/status'"
    ));
    assert_eq!(seen, format!("{NOBODY}\n{NOBODY}\nnobody\nCapEff:\t0000000000000000\n"));
    assert_eq!(scratch.path().join("record.json").metadata().unwrap().uid(), NOBODY);
    let refused = scratch.run(&format!(
        "mkdir root; echo mine >root/file; ln -s root/file link; {sudo} -o link -- true"
    ));
    assert!(refused.stderr.contains("Permission denied"));
    assert_eq!(scratch.read("root/file"), "mine\n");
}

#[test]
fn doctor_says_what_works_and_how_to_fix_the_rest() {
    let scratch = Scratch::new();
    assert_eq!(
        scratch.succeed("ballast doctor").lines().filter(|line| line.starts_with("ok ")).count(),
        8
    );
    let finished = scratch.run(&format!("{} ballast doctor", as_nobody(&scratch)));
    assert_eq!(finished.status, 1);
    assert!(finished.stdout.contains("lacks CAP_BPF") && finished.stdout.contains("use sudo"));
}
