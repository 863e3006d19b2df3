//! No mode may crash a job or change its result, and odd control flow must not bend the figures.

use crate::harness::{
    MODES, Measured, Scratch, assert_share, items, measure, number, program, total,
};
use xtask::mpi::Mpi;

fn hazard(mpi: Mpi, name: &str) -> String {
    format!("{} {} {name}", mpi.launcher(2), program(mpi, "hazards.c", ""))
}

fn assert_unharmed(job: &str) -> [Measured; 2] {
    let bare = Scratch::new().succeed(job);
    MODES.map(|flags| {
        let measured = measure(flags, job);
        measured.assert_true();
        assert_eq!(Measured::results(&measured.stdout), Measured::results(&bare));
        measured
    })
}

fn assert_unharmed_under_both_mpis(name: &str) {
    for mpi in Mpi::ALL {
        assert_unharmed(&hazard(mpi, name));
    }
}

#[test]
fn an_error_handler_throws_through_mpi() {
    for mpi in Mpi::ALL {
        assert_unharmed(&format!(
            "{} {}",
            mpi.launcher(2),
            program(mpi, "throws.cpp", "-DOMPI_SKIP_MPICXX")
        ));
    }
}

#[test]
fn an_error_handler_longjmps() {
    assert_unharmed_under_both_mpis("longjmp");
}

#[test]
fn mpi_is_called_on_a_switched_stack() {
    assert_unharmed_under_both_mpis("stack");
}

#[test]
fn a_seccomp_filter_kills_on_the_probes_system_calls() {
    assert_unharmed_under_both_mpis("seccomp");
}

#[test]
fn a_rank_forks_and_its_children_are_no_ranks() {
    assert_unharmed_under_both_mpis("fork");
}

#[test]
fn a_rank_execs() {
    assert_unharmed_under_both_mpis("exec");
}

#[test]
fn signal_handlers_callbacks_generated_code_and_deep_stacks_are_classified() {
    for name in ["signal", "callback", "generated", "deep"] {
        assert_unharmed(&hazard(Mpi::OpenMpi, name));
    }
}

#[test]
fn an_exit_through_a_pointer_is_learnt() {
    let [_, exact] = assert_unharmed(&hazard(Mpi::OpenMpi, "persistent"));
    assert!(number(&exact.summary()["unknown_ns"]) < 0.1 * total(exact.summary()));
}

#[test]
fn a_job_that_aborts_or_is_killed_gets_its_report() {
    for (mpi, name) in Mpi::ALL.into_iter().flat_map(|mpi| [(mpi, "abort"), (mpi, "kill")]) {
        let job = hazard(mpi, name);
        let measured = measure("", &job);
        assert_eq!(measured.status, Scratch::new().run(&job).status);
        assert!(
            measured.says("MPI_Finalize was not seen in ranks 0-1")
                && measured.says("exited with status")
        );
        assert!(number(&measured.summary()["functions"]["MPI_Allreduce"]["time_ns"]) > 0.0);
        assert_eq!(items(&measured.summary()["worlds"][0]["ranks"]).count(), 2);
        if name == "kill" {
            assert_share(measured.summary(), &measured.stdout);
        }
    }
}

#[test]
fn the_job_runs_on_when_ballast_is_killed() {
    let job = hazard(Mpi::OpenMpi, "stack");
    let bare = Scratch::new().succeed(&job);
    // The delays fall while ranks are held for their probes, and while the probes fire.
    for delay in ["0.15", "0.2", "0.7"] {
        let script =
            format!("{{ ballast run --exact -- {job} & sleep {delay}; kill -KILL $!; }} | cat");
        assert_eq!(Measured::results(&Scratch::new().succeed(&script)), Measured::results(&bare));
    }
}
