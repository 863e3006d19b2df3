//! Every format, from `run` and again from `report`.

use crate::harness::{MODES, Scratch, input, number, quoted, steps};
use std::collections::HashMap;
use xtask::{mpi::Mpi, setup};

#[test]
fn a_record_is_shown_again_in_every_format() {
    let scratch = Scratch::new();
    let measured = scratch.measure("--exact", &steps(Mpi::Mpich));
    assert!(measured.says("Probes on 164 calls cost about"));
    assert_eq!(scratch.succeed("ballast report record.json"), measured.stderr);
    assert_eq!(
        scratch.succeed("ballast report --format json record.json"),
        scratch.read("record.json")
    );

    scratch.succeed("ballast report record.json --output table.csv");
    let mut table = csv::Reader::from_path(scratch.path().join("table.csv")).unwrap();
    let rows: Vec<HashMap<String, String>> = table.deserialize().map(Result::unwrap).collect();
    let efficiency = number(&measured.summary()["efficiency"]["load_balance"]["value"]);
    assert_eq!(rows[0]["load_balance"], format!("{efficiency:.4}"));
    let calls: Vec<_> =
        rows.iter().filter(|row| row["name"] == "MPI_Allreduce").map(|row| &row["calls"]).collect();
    assert_eq!(calls, ["81", "81"]);
}

#[test]
fn talp_pages_makes_its_site_from_the_talp_format() {
    let scratch = Scratch::new();
    scratch.succeed("mkdir -p runs/steps");
    for (flags, ranks) in MODES.into_iter().zip(["-np 2", "-np 1"]) {
        let job = steps(Mpi::OpenMpi).replace("-np 2", ranks);
        scratch.succeed(&format!(
            "ballast run {flags} --format talp -o 'runs/steps/{ranks}.json' -- {job}"
        ));
    }
    let python = quoted(&setup::python_tools().unwrap().join("python"));
    scratch.succeed(&format!("{python} {} ci-report -i runs -o site", input("offline_talp.py")));
    let efficiency = number(
        &scratch.json("runs/steps/-np 2.json")["Application"]["Global"]["parallelEfficiency"],
    );
    scratch.succeed(&format!("grep -rq 2xMPI site && grep -rqF {efficiency:.2} site"));
}

#[test]
fn a_file_that_is_no_record_is_refused_by_name() {
    let scratch = Scratch::new();
    scratch.succeed(
        "echo '{\"format\": \"ballast-job\", \"version\": 9}' >new.json; truncate -s 2G large.json",
    );
    for (file, cause) in [
        ("absent.json", "No such file"),
        ("new.json", "version 9"),
        ("large.json", "limit of 512 MiB"),
    ] {
        let finished = scratch.run(&format!("ballast report {file}"));
        assert_eq!((finished.status, finished.stderr.lines().count()), (1, 1));
        assert!(finished.stderr.contains(file) && finished.stderr.contains(cause));
    }
}
