//! What the record says beyond the MPI share: states, threads, windows, and the advice.

use crate::harness::{
    MODES, Measured, Scratch, input, items, measure, number, program, steps, total,
};
use xtask::{mpi::Mpi, truth};

fn share(measured: &Measured, key: &str) -> f64 {
    number(&measured.summary()[key]) / total(measured.summary())
}

fn roles(rank: &serde_json::Value, role: &str) -> usize {
    items(&rank["threads"]).filter(|thread| thread["role"] == role).count()
}

#[test]
fn the_window_is_init_to_finalize_and_the_three_states_fill_it() {
    let measured = measure("", &steps(Mpi::OpenMpi));
    let mut windows = 0.0;
    for rank in measured.ranks() {
        let (window, main) = (&rank["window"], &rank["threads"][0]);
        assert_eq!((&window["start"], &window["end"]), (&"exact".into(), &"exact".into()));
        let states: f64 =
            ["on_cpu", "runnable", "sleeping"].iter().map(|state| total(&main[state])).sum();
        assert!((states / number(&window["elapsed_ns"]) - 1.0).abs() < 0.001);
        windows += states / 1e9;
    }
    assert!((windows / truth::sum(&measured.stdout, "elapsed") - 1.0).abs() < 0.05);
}

#[test]
fn sleep_outside_mpi_is_useful_and_shown() {
    for flags in MODES {
        let measured = measure(flags, &format!("{} sleep", steps(Mpi::OpenMpi)));
        measured.assert_true();
        assert!(share(&measured, "asleep_ns") > 0.5 * share(&measured, "useful_ns"));
    }
}

#[test]
fn sleep_inside_mpi_is_mpi_time() {
    for flags in MODES {
        let measured = measure(
            flags,
            &format!(
                "{} {} blocked",
                Mpi::OpenMpi.launcher(2),
                program(Mpi::OpenMpi, "hazards.c", "")
            ),
        );
        measured.assert_true();
        let waiter = &measured.ranks()[1]["threads"][0];
        assert!(number(&waiter["sleeping"]["mpi_ns"]) > 0.9 * total(&waiter["sleeping"]));
        assert!(
            total(&waiter["sleeping"]) > 0.4 * number(&measured.ranks()[1]["window"]["elapsed_ns"])
        );
    }
}

#[test]
fn threads_that_call_mpi_count_and_others_do_not() {
    for (mpi, flags) in Mpi::ALL.into_iter().flat_map(|mpi| MODES.map(|flags| (mpi, flags))) {
        let measured = measure(
            flags,
            &format!("{} {}", mpi.launcher(2), program(mpi, "threads.c", "-pthread")),
        );
        measured.assert_true();
        for rank in measured.ranks() {
            assert_eq!((roles(rank, "caller"), roles(rank, "worker")), (2, 1));
        }
        assert!(
            measured.says("busy threads are piled on 1 CPU") && measured.says("2 worker threads")
        );
    }
}

#[test]
fn a_spinning_progress_thread_is_no_worker() {
    for flags in MODES {
        let measured =
            measure(flags, &format!("env MPIR_CVAR_ASYNC_PROGRESS=1 {}", steps(Mpi::Mpich)));
        measured.assert_true();
        for rank in measured.ranks() {
            assert_eq!((roles(rank, "caller"), roles(rank, "worker")), (1, 0));
            let busy = |thread: &&serde_json::Value| {
                total(&thread["on_cpu"]) > 0.1 * number(&rank["window"]["elapsed_ns"])
            };
            assert!(
                items(&rank["threads"]).filter(busy).any(|thread| thread["role"] == "progress")
            );
        }
    }
}

#[test]
fn ranks_that_share_a_cpu_are_preempted_and_told_so() {
    let cpu = nix::sched::sched_getcpu().unwrap();
    let steps = program(Mpi::Mpich, "steps.c", "");
    let measured = measure(
        "",
        &format!("taskset -c {cpu} {} -np 2 {steps} 20 50000", Mpi::Mpich.tool("mpirun")),
    );
    measured.assert_true();
    assert!(share(&measured, "preempted_ns") > 0.4);
    assert!(measured.says("is oversubscribed: 2 busy threads share 1 CPU"));
}

#[test]
fn observing_changes_nothing_that_a_rank_can_see_of_itself() {
    let look = "sh -c 'grep -E \"^(Cpus_allowed|SigBlk|SigIgn)\" /proc/self/status; nice; ulimit -a; ls /proc/self/fd; env | grep -v ^_= | sort'";
    let scratch = Scratch::new();
    let run = |prefix| {
        scratch.succeed(&format!("ulimit -Sn 512; trap '' HUP PIPE; {prefix} {look}; true"))
    };
    assert_eq!(run("ballast run --exact --"), run(""));
}

#[test]
fn lammps_agrees_with_its_own_timing_table() {
    let measured = measure(
        "",
        &format!("{} lmp -in {} -log none", Mpi::OpenMpi.launcher(2), input("slab.lammps")),
    );
    let (share, error) = truth::reported_share(measured.summary()).unwrap();
    let table = truth::lammps_comm_share(&measured.stdout).unwrap();
    assert!((share - table).abs() < error + 0.05, "{share} ± {error} against {table}");
    assert!(number(&measured.summary()["efficiency"]["load_balance"]["value"]) < 0.8);
}

#[test]
fn hand_written_blas_kernels_are_useful_and_not_unknown() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("cp {} .", input("hpccinf.txt")));
    let measured = scratch.measure("", &format!("{} hpcc", Mpi::OpenMpi.launcher(2)));
    assert!(scratch.read("hpccoutf.txt").contains("Success=1"));
    assert!(share(&measured, "unknown_ns") < 0.05 && share(&measured, "mpi_ns") > 0.1);
}
