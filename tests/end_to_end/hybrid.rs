//! Time in OpenMP and GPU runtimes, against programs that know where they lose it.

use crate::harness::{MODES, Measured, Scratch, input, items, measure, number, program, total};
use serde_json::Value;
use xtask::{mpi::Mpi, truth};

/// LLVM's runtime has GCC's entry points too.
const RUNTIMES: [&str; 2] = ["-fopenmp", "-fopenmp -Wl,--as-needed -l:libomp.so.5"];
const MARGIN: f64 = 0.04;

fn team(runtime: &str, flags: &str, settings: &str, arguments: &str) -> Measured {
    let team = program(Mpi::Mpich, "team.c", runtime);
    let launch =
        format!("{} -np 1 env OMP_NUM_THREADS=2 OMP_PROC_BIND=true", Mpi::Mpich.tool("mpirun"));
    measure(flags, &format!("{launch} {settings} {team} {arguments}"))
}

fn assert_near(estimate: &Value, truth: f64) {
    let (value, error) = (number(&estimate["value"]), number(&estimate["error"]));
    assert!((value - truth).abs() <= error + MARGIN && error < 0.25, "{estimate} for {truth:.3}");
}

#[test]
fn idle_threads_are_not_useful_in_either_runtime_whether_they_spin_or_sleep() {
    let policies = [("", "active"), ("", "passive"), ("--exact", "passive")];
    for (runtime, (flags, policy)) in
        RUNTIMES.into_iter().flat_map(|it| policies.map(|policy| (it, policy)))
    {
        let measured =
            team(runtime, flags, &format!("OMP_WAIT_POLICY={policy}"), "120 3000 2000 7000 1000");
        let [elapsed, mpi, serial, parallel] =
            ["elapsed", "mpi", "serial", "parallel"].map(|it| truth::sum(&measured.stdout, it));
        let (all, busy) = (2.0 * elapsed, serial + parallel + 2.0 * mpi);
        let (summary, hybrid) = (measured.summary(), &measured.summary()["hybrid"]);
        assert!((total(summary) / 1e9 / all - 1.0).abs() < MARGIN);
        assert_near(&summary["efficiency"]["parallel_efficiency"], (serial + parallel) / all);
        assert_near(&hybrid["mpi_parallel_efficiency"], 1.0 - mpi / elapsed);
        assert_near(&hybrid["open_mp"]["serialisation_efficiency"], busy / (busy + serial));
        assert_near(&hybrid["open_mp"]["load_balance"], (busy + serial) / all);
        assert_near(&hybrid["open_mp"]["scheduling_efficiency"], 1.0);
        assert!(measured.says("OpenMP threads wait for one another"));
    }
}

#[test]
fn handing_out_empty_chunks_is_scheduling() {
    let measured = team(RUNTIMES[0], "", "", "100 0 0 2000 2000 500000");
    let lost = 1.0
        - truth::sum(&measured.stdout, "parallel") / 2.0 / truth::sum(&measured.stdout, "elapsed");
    let open_mp = &measured.summary()["hybrid"]["open_mp"];
    assert!(1.0 - number(&open_mp["scheduling_efficiency"]["value"]) > 0.5 * lost, "{lost}");
}

#[test]
fn threads_without_cpus_of_their_own_waste_none() {
    let cpu = nix::sched::sched_getcpu().unwrap();
    let measured = team(
        RUNTIMES[0],
        "",
        &format!("OMP_WAIT_POLICY=passive taskset -c {cpu}"),
        "60 5000 0 2000 0",
    );
    assert!(
        measured.summary()["hybrid"].is_null()
            && measured.ranks()[0]["modules"]["openmp"].is_null()
    );
    assert_near(&measured.summary()["efficiency"]["parallel_efficiency"], 1.0);
}

#[test]
fn unbound_ranks_with_a_thread_for_every_cpu_waste_none_either() {
    let team = program(Mpi::Mpich, "team.c", RUNTIMES[0]);
    let launch = format!("taskset -c 0-1 {} -np 2", Mpi::Mpich.tool("mpirun"));
    let measured = measure(
        "",
        &format!(
            "{launch} env OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive {team} 100 8000 0 1000 1000"
        ),
    );
    assert!(number(&measured.summary()["efficiency"]["parallel_efficiency"]["value"]) > 0.75);
}

#[test]
fn time_in_a_gpu_runtime_is_offload_however_that_is_linked() {
    let scratch = Scratch::new();
    let compile = format!("{} -O2 {}", Mpi::Mpich.tool("mpicc"), input("offload.c"));
    scratch.succeed(&format!(
        "{compile} -DRUNTIME -shared -fPIC -Wl,-soname,libcudart.so.12 -o libcudart.so.12
         {compile} -DPROGRAM ./libcudart.so.12 -Wl,-rpath,$PWD -o dynamic
         {compile} -DPROGRAM -DRUNTIME -o static"
    ));
    for (flags, name) in MODES.into_iter().zip(["dynamic", "static"]) {
        let measured = scratch.measure(flags, &format!("{} ./{name}", Mpi::Mpich.launcher(2)));
        let [elapsed, mpi, offload] =
            ["elapsed", "mpi", "offload"].map(|it| truth::sum(&measured.stdout, it));
        assert_near(
            &measured.summary()["hybrid"]["offload_efficiency"],
            1.0 - offload / (elapsed - mpi),
        );
        assert_near(
            &measured.summary()["efficiency"]["parallel_efficiency"],
            1.0 - (offload + mpi) / elapsed,
        );
        scratch.succeed("ballast report record.json -o run.talp.json");
        let talp = &scratch.json("run.talp.json")["Application"]["Global"];
        assert_near(
            &measured.summary()["hybrid"]["offload_efficiency"],
            number(&talp["deviceOffloadEfficiency"]),
        );
    }
}

#[test]
fn the_timeline_shows_when_a_rank_worked() {
    let measured = team(RUNTIMES[0], "", "", "1 0 1000000 1000000 1000000");
    let spells: Vec<_> = items(&measured.ranks()[0]["timeline"]).collect();
    let lengths: f64 = spells.iter().map(|it| number(&it["length_ns"])).sum();
    assert!((lengths - number(&measured.ranks()[0]["window"]["elapsed_ns"])).abs() < 1.0);
    let useful = |index: usize| number(&spells[index]["useful_percent"]);
    assert!(useful(0) < 20.0 && useful(spells.len() - 1) > 70.0, "{spells:?}");
}
