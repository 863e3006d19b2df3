//! `libdlb_mpi.so`: exact times under every MPI and binding, alone, for the agent, and for `ballast run`.

use crate::{
    harness::{
        Measured, Scratch, as_nobody, checked, input, items, measure, number, program, quoted,
        site, steps,
    },
    library::{PREFIX, cpus_of_the_first_rank, linked},
};
use serde_json::Value;
use xtask::{
    agent::{eventually, sum},
    mpi::Mpi,
    truth,
};

fn preloaded(arguments: &str) -> String {
    format!("env DLB_ARGS='{arguments}' LD_PRELOAD={}", quoted(&PREFIX.join("lib/libdlb_mpi.so")))
}

/// Checks TALP's file against the program's own account. TALP counts Init and Finalize as calls.
fn assert_true(file: &Value, stdout: &str) {
    let global = &file["Application"]["Global"];
    let [mpi, useful, calls] =
        ["mpiTime", "usefulTime", "numMpiCalls"].map(|key| number(&global[key]));
    assert!((mpi / (mpi + useful) - truth::mpi_share(stdout)).abs() < 0.03, "{global}");
    let counted = truth::sum(stdout, "calls");
    assert!(counted == 0.0 || (calls - 4.0 - counted).abs() < 0.5, "{global}");
    assert_eq!(global["numMpiRanks"], 2);
}

#[test]
fn one_build_times_both_mpis_and_every_binding() {
    let (scratch, talp) = (Scratch::new(), preloaded("--talp --talp-output-file=out/talp.json"));
    let check = |mpi: Mpi, command: &str| {
        let stdout = scratch.succeed(&format!("rm -rf out; {} {talp} {command}", mpi.launcher(2)));
        assert_true(&scratch.json("out/talp.json"), &stdout);
    };
    for mpi in Mpi::ALL {
        check(mpi, &format!("{} 80 10000", program(mpi, "steps.c", "")));
        for binding in ["MPIF_H", "USE_MPI", "USE_MPI_F08"] {
            check(mpi, &program(mpi, "steps.F90", &format!("-D{binding} -Wno-unused-parameter")));
        }
        let hooks = program(mpi, "dlb/hooks.c", "-shared -fPIC");
        let first = format!("sh -c 'LD_PRELOAD=$0:$LD_PRELOAD exec \"$@\"' {hooks}");
        check(mpi, &format!("{first} {} 80 10000", program(mpi, "steps.c", "")));
    }
    check(Mpi::OpenMpi, &format!("/usr/bin/python3 {}", input("steps.py")));
    assert!(
        !scratch.succeed(&format!("ldd {}/lib/libdlb_mpi.so", quoted(&PREFIX))).contains("fortran")
    );
}

#[test]
fn the_summary_goes_where_the_options_say_and_an_exception_passes() {
    let (scratch, launcher) = (Scratch::new(), Mpi::OpenMpi.launcher(2));
    let run = |arguments: &str, command: &str| {
        let finished = scratch.run(&format!("{launcher} {} {command}", preloaded(arguments)));
        assert_eq!(finished.status, 0);
        finished.stderr
    };
    let steps = format!("{} 10 1000", program(Mpi::OpenMpi, "steps.c", ""));
    let said = run("--talp --talp-summary=all --lewi-warmup --tlap", &steps);
    assert_eq!(said.matches("Load Balance:").count(), 1);
    assert_eq!(said.matches("Not useful MPI:").count(), 2);
    assert!(
        said.contains("--lewi-warmup has no effect")
            && said.contains("--tlap in DLB_ARGS is no option")
    );
    for _ in 0..2 {
        assert_eq!(run("--talp --talp-output-file=runs.csv", &steps), "");
    }
    assert_eq!(scratch.read("runs.csv").lines().count(), 3);
    let said = run("--talp --talp-output-file=runs.csv/no.json", &steps);
    assert!(said.contains("cannot write runs.csv/no.json") && said.contains("Load Balance:"));
    assert!(
        run("--talp --lewi", &program(Mpi::OpenMpi, "throws.cpp", "")).contains("Load Balance:")
    );
}

#[test]
fn a_blocking_call_lends_its_cpu_to_a_team_under_either_runtime() {
    let launcher = Mpi::OpenMpi.launcher(2);
    let job = "8 100000 90 8 fixed";
    let expected = Scratch::new()
        .succeed(&format!("{launcher} {} {job}", program(Mpi::OpenMpi, "skew.c", "-fopenmp")));
    let skew = linked(Mpi::OpenMpi, "skew.c", "-fopenmp -DWITH_DLB", "dlb_mpi");
    let dlb_run = quoted(&PREFIX.join("bin/dlb_run"));
    for (runtime, start) in [("", ""), ("", &*dlb_run), ("libomp.so.5", &dlb_run)] {
        let settings =
            format!("DLB_ARGS=--lewi OMP_WAIT_POLICY=passive {start} env LD_PRELOAD={runtime}");
        let measured = measure("", &format!("{launcher} env {settings} {skew} {job}"));
        assert!(cpus_of_the_first_rank(&measured.record).contains(&"1"));
        assert_eq!(Measured::results(&measured.stdout), Measured::results(&expected));
    }
}

fn regions(mpi: Mpi) -> String {
    format!(
        "{} env DLB_ARGS='--talp --talp-summary=none' {}",
        mpi.launcher(2),
        linked(mpi, "dlb/regions.c", "", "dlb_mpi")
    )
}

#[test]
fn a_record_takes_the_exact_times_and_the_regions_and_counts_nothing_twice() {
    for (mpi, flags) in [(Mpi::OpenMpi, ""), (Mpi::Mpich, "--exact")] {
        let measured = measure(flags, &format!("{} 80", regions(mpi)));
        measured.assert_true();
        assert!(measured.ranks().iter().all(|rank| rank["probes"]["by_library"] == true));
        let collected = &truth::lines(&measured.stdout, "region ")[0];
        assert_eq!((collected["ranks"], collected["calls"]), ("2", "160"));
        let region = items(&measured.summary()["worlds"][0]["regions"]).next().unwrap();
        assert_eq!(region["name"], "solver \"=1\"");
        let balance = number(&region["efficiency"]["load_balance"]);
        assert!((balance - collected["balance"].parse::<f64>().unwrap()).abs() < 1e-4);
        assert!((0.55..0.75).contains(&balance) && measured.says("solver \"=1\""));
    }
}

#[test]
fn regions_show_in_prometheus_and_top_and_outlast_the_agent() {
    let (mut site, scratch) = site("");
    let job = site.start(&format!("touch mark; {} 1 mark", regions(Mpi::OpenMpi))).unwrap();
    let is_shown = |page: &String| sum(page, "ballast_job_region_mpi_seconds_total") > 0.1;
    for _ in 0..2 {
        let page = eventually("a region", || site.metrics().ok().filter(is_shown)).unwrap();
        assert!(page.contains(r#"region="solver \"=1\"""#), "{page}");
        site.agent = None;
        site.start_agent().unwrap();
    }
    let shown = site.run(&checked(
        r#"tmux -S tmux new-session -d -x 100 -y 30 'ballast top'; trap 'tmux -S tmux kill-server' EXIT
        becomes 1 eval "tmux -S tmux capture-pane -p | grep -c solver""#,
    ));
    std::fs::remove_file(scratch.path().join("mark")).unwrap();
    shown.unwrap();
    assert_eq!(site.wait(job).unwrap().0, 0);
}

#[test]
fn run_measures_through_it_for_a_user_with_no_agent() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    scratch.succeed(&format!("cp {}/lib/libdlb_mpi.so .", quoted(&PREFIX)));
    for mpi in Mpi::ALL {
        let built = program(mpi, "steps.c", "");
        let job = steps(mpi).replace(&built, "./steps");
        let finished =
            scratch.run(&format!("cp {built} steps; {nobody} ballast run -o record.json -- {job}"));
        let (status, stdout, stderr) = (finished.status, finished.stdout, finished.stderr);
        let measured = Measured { status, stdout, stderr, record: scratch.json("record.json") };
        measured.assert_true();
        assert_eq!(measured.top_function(), "MPI_Allreduce");
        assert!(measured.says("libdlb_mpi.so") && measured.summary()["preempted_ns"].is_null());
    }
    assert_eq!(
        scratch.succeed("find /dev/shm -maxdepth 1 -user nobody -name 'ballast-sheets-*'"),
        ""
    );
}

fn habits(library: &str) -> String {
    linked(Mpi::OpenMpi, "dlb/habits.c", "-fopenmp -Wl,--no-as-needed", library)
}

#[test]
fn a_team_that_has_borrowed_nothing_keeps_its_size() {
    let (scratch, dlb_run) = (Scratch::new(), quoted(&PREFIX.join("bin/dlb_run")));
    for (settings, size) in [
        ("OMP_NUM_THREADS=1", "1\n"),
        ("OMP_NUM_THREADS=2 OMP_PROC_BIND=true", "2\n"),
        ("OMP_NUM_THREADS=5", "5\n"),
    ] {
        let command =
            format!("env {settings} DLB_ARGS=--lewi {dlb_run} {} team", habits("dlb_mpi"));
        assert_eq!(
            scratch.succeed(&format!("mpirun.openmpi -np 1 --bind-to none {command}")),
            size
        );
    }
}

#[test]
fn a_job_ends_if_only_some_ranks_have_talp() {
    let steps = format!("{} 2 1000", program(Mpi::OpenMpi, "steps.c", ""));
    let finished = Scratch::new().run(&format!(
        "mpirun.openmpi -np 1 {} {steps} : -np 1 {} {steps}",
        preloaded("--talp"),
        preloaded("")
    ));
    assert!(finished.status == 0 && finished.stderr.contains("some ranks lack --talp"));
}

#[test]
fn run_changes_nothing_for_the_programs_that_it_preloads_into() {
    let scratch = Scratch::new();
    let run = format!("{} LD_LIBRARY_PATH=. ballast run --", as_nobody(&scratch));
    scratch.succeed(&checked(&format!(
        r"cp {}/lib/libdlb{{,_mpi}}.so .; cp {} wrapped; cp {} plain
        is 0 {run} mpirun.openmpi -np 1 ./wrapped barrier
        is 0 {run} mpirun.openmpi -np 1 --bind-to none ./plain poll
        echo 'int MPI_Initialized(int *) __attribute__((weak));
        int serial(void) {{ int has = 0; if (MPI_Initialized) MPI_Initialized(&has); return has; }}' | gcc -xc -shared -fPIC -o libserial.so -
        echo 'int serial(void); int main(void) {{ return serial(); }}' | gcc -xc -fsanitize=address - -L. -lserial
        export ASAN_OPTIONS=detect_leaks=0; SLURM_JOB_ID=1 {} ./a.out",
        quoted(&PREFIX),
        habits("dlb_mpi"),
        habits("dlb"),
        run.replace("ballast run", "HOME=/nonexistent ballast run")
    )));
}

#[test]
fn the_clock_of_a_killed_rank_stops_with_it() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    scratch.succeed(&format!(
        "cp {}/lib/libdlb_mpi.so {} .; {nobody} ballast run -o record.json -- sh -c 'timeout --signal=KILL 1.5 ./steps 900 10000; sleep 2'",
        quoted(&PREFIX),
        program(Mpi::Mpich, "steps.c", "")
    ));
    let record = scratch.json("record.json");
    assert!(number(&record["elapsed_ns"]) - number(&record["summary"]["elapsed_ns"]) > 1.5e9);
}
