//! The modules that probe calls, against programs that know their own bytes and times.

use crate::harness::{Measured, Scratch, as_nobody, measure, number, program, quoted, site, steps};
use serde_json::{Value, json};
use xtask::{
    mpi::{IO_LIBRARIES, Mpi},
    truth,
};

const MIB: u64 = 1 << 20;

pub(crate) fn files(mpi: Mpi, arguments: &str) -> String {
    let flags = if mpi == Mpi::OpenMpi { IO_LIBRARIES } else { "" };
    format!("{} {} {arguments}", mpi.launcher(2), program(mpi, "files.c", flags))
}

fn module<'a>(record: &'a Value, name: &str) -> &'a Value {
    &record["summary"]["modules"][name]
}

/// The one row of `table` whose name ends in `end`.
fn row<'a>(table: &'a Value, end: &str) -> &'a Value {
    let rows: Vec<_> = table.as_object().unwrap().iter().filter(|it| it.0.ends_with(end)).collect();
    assert!(rows.len() == 1 && rows[0].0.starts_with(['/', '(']), "{end} in {table:#}");
    rows[0].1
}

fn assert_counts(row: &Value, expected: &Value) {
    for (name, count) in expected.as_object().unwrap() {
        assert_eq!(row.get(name).unwrap_or(&json!(0)), count, "{name} in {row:#}");
    }
}

/// A rank can lose its CPU between its own clock's reading and the probe's.
fn assert_time(reported_ns: &Value, measured: &Measured, field: &str) {
    let (reported, truth) = (number(reported_ns) / 1e9, truth::sum(&measured.stdout, field));
    assert!((reported - truth).abs() <= 0.02 * truth + 0.01, "{field}: {reported} for {truth}");
}

/// The counts of `files posix mpiio` on two ranks.
pub(crate) fn assert_both_phases_counted(record: &Value) {
    let own = json!({
        "opens": 1, "closes": 1, "syncs": 1, "seeks": 1,
        "writes": 8, "bytes_written": 32 * MIB, "writes_to_4m": 8, "write_extent": 32 * MIB,
        "sequential_writes": 7, "consecutive_writes": 7,
        "reads": 105, "bytes_read": 410_100, "reads_to_100": 5, "reads_to_10k": 100,
        "sequential_reads": 103, "consecutive_reads": 99,
    });
    for name in ["/own-0-0.dat", "/own-1-0.dat"] {
        assert_counts(row(&module(record, "posix")["files"], name), &own);
    }
    let shared = json!({
        "opens": 2, "closes": 2, "syncs": 2, "unsized_calls": 0,
        "writes": 16, "collective_writes": 16, "bytes_written": 64 * MIB, "writes_to_4m": 16,
        "reads": 10, "independent_reads": 6, "nonblocking_reads": 2, "split_reads": 2,
        "bytes_read": 2 * (6000 + 100 + 1024),
    });
    assert_counts(row(&module(record, "mpiio")["files"], "/shared.dat"), &shared);
    assert_eq!(row(&module(record, "posix")["files"], "/shared.dat")["bytes_written"], 64 * MIB);
}

#[test]
fn posix_and_mpi_io_are_counted_exactly_under_both_mpis() {
    for mpi in Mpi::ALL {
        let measured = measure("--module io", &files(mpi, "posix mpiio"));
        assert_both_phases_counted(&measured.record);
        let writing =
            [("posix", "/own-0-0.dat"), ("posix", "/own-1-0.dat"), ("mpiio", "/shared.dat")];
        let writing = writing.map(|(name, file)| {
            number(&row(&module(&measured.record, name)["files"], file)["write_ns"])
        });
        assert_time(&writing.iter().sum::<f64>().into(), &measured, "writing");
        let used: Vec<_> = measured.ranks()[0]["modules"].as_object().unwrap().keys().collect();
        assert_eq!(used, ["mpi", "mpiio", "posix"]);
        assert!(measured.says("32.0 MiB") && !measured.says("Note: In rank"));
    }
}

#[test]
fn pnetcdf_has_its_define_mode_and_the_layers_under_it() {
    let measured = measure("--module io", &files(Mpi::OpenMpi, "pnetcdf"));
    let [netcdf, mpi_io, posix] =
        ["pnetcdf", "mpiio", "posix"].map(|it| module(&measured.record, it));
    let file = row(&netcdf["files"], "/fields.nc");
    assert_counts(
        file,
        &json!({
            "creates": 2, "closes": 2, "redefs": 2, "enddefs": 4, "other_calls": 4,
            "collective_writes": 16, "nonblocking_reads": 4, "collective_waits": 2,
        }),
    );
    assert_eq!(
        (&netcdf["totals"]["calls"], &netcdf["categories"]["non-blocking I/O"]["calls"]),
        (&json!(36), &json!(6))
    );
    assert_time(&file["define_ns"], &measured, "defining");
    assert_time(&netcdf["categories"]["blocking I/O"]["time_ns"], &measured, "writing");

    let time = |row: &Value| row["time_ns"].as_u64().unwrap_or(0);
    let (below, kernel) = (&mpi_io["within"]["pnetcdf"], &posix["within"]);
    assert_eq!(mpi_io["totals"]["calls"], below["calls"]);
    assert_eq!(
        netcdf["totals"]["own_ns"],
        time(&netcdf["totals"]) - time(below) - time(&kernel["pnetcdf"])
    );
    assert!(time(&kernel["pnetcdf/mpiio"]) > 0);
    assert_eq!(below["own_ns"], time(below) - time(&kernel["pnetcdf/mpiio"]));
    assert!(measured.says("in define mode") && measured.stderr.contains("\n    POSIX "));
}

#[test]
fn hdf5_names_a_dataset_however_it_is_reached() {
    let measured = measure("--module hdf5", &files(Mpi::OpenMpi, "hdf5"));
    let hdf5 = module(&measured.record, "hdf5");
    let transfers = json!({"creates": 2, "writes": 16, "reads": 6});
    for (table, name) in [("files", "/fields.h5"), ("datasets", "/fields.h5:/step/p")] {
        assert_counts(row(&hdf5[table], name), &transfers);
        assert_eq!(hdf5[table].as_object().unwrap().len(), 1);
    }
    assert_counts(&hdf5["totals"], &json!({"opens": 0, "closes": 2, "syncs": 2}));
    assert_time(&hdf5["functions"]["H5Dwrite"]["time_ns"], &measured, "writing");
    assert!(module(&measured.record, "posix").is_null());
}

#[test]
fn a_killed_job_keeps_its_record_and_a_full_table_is_added_up() {
    let measured = measure("--module posix --exact", &files(Mpi::Mpich, "many killed"));
    let posix = module(&measured.record, "posix");
    assert_ne!(measured.status, 0);
    assert_counts(&posix["totals"], &json!({"writes": 2202, "bytes_written": 22_000 + 2 * MIB}));
    assert_eq!(posix["files"].as_object().unwrap().len(), 2 * 1024 + 1);
    assert_eq!(row(&posix["files"], "(table full)")["writes"], 2 * 77);
    assert!(measured.says("table of files was full"));
}

#[test]
fn tiny_calls_shed_detail_and_say_so_unless_every_call_is_asked_for() {
    let job = files(Mpi::OpenMpi, "loop mpiio 30000 8 20");
    let [shed, whole] =
        ["", "--exact"].map(|flag| measure(&format!("--module mpiio {flag}"), &job));
    let totals = &module(&shed.record, "mpiio")["totals"];
    assert!(number(&totals["writes"]) < 60_000.0 && number(&totals["shed_ns"]) > 0.0);
    assert!(shed.says("MPI-IO was called too often"));
    assert_counts(
        &module(&whole.record, "mpiio")["totals"],
        &json!({"writes": 60_000, "shed_ns": 0}),
    );
}

#[test]
fn the_example_profiles_fftw_and_what_matches_nothing_is_reported() {
    let scratch = Scratch::new();
    let example = quoted(&xtask::root().join("agent/package/modules/fftw.toml"));
    scratch.succeed(&format!(
        "cp {example} .; echo 'misspelt = [\"fftw_exekute\"]' >>fftw.toml
         sed 's/FFTW/=other/; s/libfftw3/libnowhere/' {example} >other.toml"
    ));
    let job = format!(
        "{} {}",
        Mpi::OpenMpi.launcher(2),
        program(Mpi::OpenMpi, "transforms.c", "-lfftw3")
    );
    let measured = scratch.measure("--module fftw.toml --module other.toml", &job);
    let fftw = module(&measured.record, "library:FFTW");
    let transforms = &fftw["categories"]["transforms"];
    assert_eq!(
        (&transforms["calls"], &fftw["categories"]["planning"]["calls"]),
        (&json!(80), &json!(4))
    );
    // The first calls may return before their return site has its probe.
    let timed = 80.0 - transforms["untimed_calls"].as_f64().unwrap_or(0.0);
    let truth = truth::sum(&measured.stdout, "transforming") * timed / 80.0;
    assert!(timed >= 60.0 && (number(&transforms["time_ns"]) / 1e9 / truth - 1.0).abs() < 0.15);
    assert!(measured.says("module FFTW found no function fftw_exekute."));
    assert!(measured.says("module =other found no library libnowhere*"));
}

#[test]
fn probes_on_every_function_of_a_program_that_throws_or_jumps_change_nothing() {
    let scratch = Scratch::new();
    let all = "name = 'all'\nlibraries = ['hazards', 'throws']\n[categories]\nall = ['*']\n";
    std::fs::write(scratch.path().join("all.toml"), all).unwrap();
    for (source, arguments) in
        [("throws.cpp", ""), ("hazards.c", "longjmp"), ("hazards.c", "stack")]
    {
        let job =
            format!("{} {} {arguments}", Mpi::Mpich.launcher(2), program(Mpi::Mpich, source, ""));
        let measured = scratch.measure("--module all.toml --module io", &job);
        assert_eq!(measured.status, 0);
        assert_eq!(Measured::results(&measured.stdout), Measured::results(&scratch.succeed(&job)));
        assert!(number(&module(&measured.record, "library:all")["totals"]["calls"]) > 0.0);
    }
}

#[test]
fn a_module_that_cannot_be_used_stops_the_run_before_it_starts() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    for (prefix, module, cause) in [
        ("", "hdf", "there is no module hdf"),
        ("echo 'name = ' >bad.toml;", "bad.toml", "line 1"),
        (&nobody, "io", "--module needs the agent, or root"),
    ] {
        let finished = scratch.run(&format!("{prefix} ballast run --module {module} -- touch ran"));
        assert!(finished.status == 125 && finished.stderr.contains(cause));
        assert!(!scratch.path().join("ran").exists());
    }
}

#[test]
fn the_agent_counts_for_a_run_and_leaves_other_jobs_alone() {
    let (mut site, scratch) = site("");
    let job = files(Mpi::OpenMpi, "posix mpiio");
    site.run(&format!(
        "ballast run --module io -o asked.json -- {job}; ballast run -o plain.json -- {}",
        steps(Mpi::OpenMpi)
    ))
    .unwrap();
    let asked = scratch.json("asked.json");
    assert!(asked["job"].is_string() && scratch.json("plain.json")["summary"]["modules"].is_null());
    assert_both_phases_counted(&asked);
}
