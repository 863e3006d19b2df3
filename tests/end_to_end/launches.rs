//! Ranks and worlds, however they are launched.

use crate::harness::{
    Scratch, assert_share, assert_true_in_both_modes, items, measure, number, program, steps,
};
use xtask::mpi::Mpi;

#[test]
fn two_programs_in_one_world() {
    for mpi in Mpi::ALL {
        let scratch = Scratch::new();
        scratch.succeed(&format!("cp {} other", program(mpi, "steps.c", "")));
        let other = scratch.path().join("other");
        let job = format!(
            "{} {} 80 10000 : -np 1 {} 80 10000",
            mpi.launcher(1),
            program(mpi, "steps.c", ""),
            other.display()
        );
        for measured in assert_true_in_both_modes(&job) {
            assert_eq!(items(&measured.record["worlds"]).count(), 1);
            assert_eq!(
                measured.ranks().iter().map(|rank| &rank["program"]).collect::<Vec<_>>(),
                ["steps", "other"]
            );
        }
    }
}

#[test]
fn scripts_around_the_launcher_and_around_each_rank() {
    for mpi in Mpi::ALL {
        let scratch = Scratch::new();
        let rank = format!("{} 80 10000\ntrue\n", program(mpi, "steps.c", ""));
        std::fs::write(scratch.path().join("rank.sh"), rank).unwrap();
        std::fs::write(
            scratch.path().join("job.sh"),
            format!("{} sh rank.sh | cat\n", mpi.launcher(2)),
        )
        .unwrap();
        let measured = scratch.measure("", "sh job.sh");
        measured.assert_true();
        assert_eq!(items(&measured.record["worlds"]).count(), 1);
    }
}

#[test]
fn each_mpirun_is_a_world_with_its_own_efficiency() {
    let scratch = Scratch::new();
    let alone = format!("{} 50 10000", program(Mpi::Mpich, "steps.c", ""));
    let jobs = [
        steps(Mpi::OpenMpi),
        format!("{} {alone}", Mpi::Mpich.launcher(1)),
        steps(Mpi::Mpich),
        alone,
    ];
    let script: Vec<_> =
        jobs.iter().enumerate().map(|(index, job)| format!("{job} >{index}.txt\n")).collect();
    std::fs::write(scratch.path().join("job.sh"), script.concat()).unwrap();
    let measured = scratch.measure("", "sh -e job.sh");
    let launchers: Vec<_> =
        items(&measured.record["worlds"]).map(|world| &world["launcher"]).collect();
    assert_eq!(launchers, ["Open MPI", "Hydra", "Hydra", "none"]);
    for (index, world) in items(&measured.summary()["worlds"]).enumerate() {
        assert_share(world, &scratch.read(&format!("{index}.txt")));
    }
    assert!(
        (number(&measured.summary()["worlds"][1]["efficiency"]["load_balance"]["value"]) - 1.0)
            .abs()
            < 1e-9
    );
    assert!(measured.says("6 ranks in 4 worlds"));
}

#[test]
fn two_launches_at_once_stay_apart() {
    let job = steps(Mpi::Mpich).replace("80 10000", "10 50000");
    let measured = measure("", &format!("sh -c \"{job} & {job}; wait\""));
    let sizes: Vec<_> =
        items(&measured.record["worlds"]).map(|world| items(&world["ranks"]).count()).collect();
    assert_eq!(sizes, [2, 2]);
}

#[test]
fn ranks_outside_the_command_are_named_and_left_alone() {
    let scratch = Scratch::new();
    let steps = format!("{} 50 10000", program(Mpi::OpenMpi, "steps.c", ""));
    let job = format!(
        "{} --oversubscribe -np 1 ballast run -o record.json {steps} : -np 2 {steps}",
        Mpi::OpenMpi.tool("mpirun")
    );
    assert!(scratch.run(&job).stderr.contains("Not covered: ranks 1-2"));
    let record = scratch.json("record.json");
    assert_eq!(record["summary"]["worlds"][0]["ranks_not_covered"], "1-2");
    assert_eq!(items(&record["worlds"][0]["ranks"]).count(), 1);
}

#[test]
fn a_ballast_for_each_rank_gives_one_report() {
    let scratch = Scratch::new();
    let finished =
        scratch.run(&steps(Mpi::Mpich).replace(" core ", " core ballast run -o record.json "));
    assert_eq!(finished.stderr.matches("2 ranks on 1 node").count(), 1);
    assert_share(&scratch.json("record.json")["summary"], &finished.stdout);
    assert_eq!(scratch.succeed("ls -A"), "record.json\n");
}

#[test]
fn in_a_pid_namespace_of_its_own() {
    let scratch = Scratch::new();
    let stdout = scratch.succeed(&format!(
        "unshare --pid --fork --mount-proc ballast run -o inside.json -- {}",
        steps(Mpi::OpenMpi)
    ));
    assert_share(&scratch.json("inside.json")["summary"], &stdout);
    scratch
        .measure("", &format!("unshare --pid --fork --mount-proc {}", steps(Mpi::Mpich)))
        .assert_true();
}

#[test]
fn a_command_without_mpi_gets_its_cpu_times() {
    // `steps` links to MPI, and stops at its usage line.
    let job = format!(
        "sh -c \"{}; head -c 100M /dev/zero | sha256sum\"",
        program(Mpi::OpenMpi, "steps.c", "")
    );
    let measured = measure("", &job);
    assert!(measured.says("No MPI ran under this command") && measured.says("CPUs busy"));
    assert!(measured.ranks().is_empty() && number(&measured.record["cpu"]["user_ns"]) > 0.0);
    assert!(measured.summary()["efficiency"].is_null());
}
