//! The HTML page as Chromium loads it, and the Darshan log as `PyDarshan` reads it.

use crate::{
    harness::{Scratch, number, quoted},
    modules::files,
};
use serde_json::{Value, json};
use xtask::{mpi::Mpi, setup};

/// Text that would end any element or attribute that it stood in unescaped.
pub(crate) const HOSTILE: &str =
    r#"</title></style>"'><img src=x><script>document.write(6*7)</script>&amp;"#;
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
const START: u64 = 1_800_000_000 * SECOND;

fn calls(calls: u64, millis: u64, own_millis: u64) -> Value {
    json!({"calls": calls, "time_ns": millis * MILLISECOND, "own_ns": own_millis * MILLISECOND})
}

fn both(mut first: Value, second: &Value) -> Value {
    first.as_object_mut().unwrap().extend(second.as_object().unwrap().clone());
    first
}

/// Every module, as a rank that wrote 100 MiB through each layer would have it.
fn modules(rank: u64, text: &str) -> Value {
    let file = json!({
        "opens": 1, "creates": 2, "syncs": 3, "seeks": 4, "stats": 5, "views": 6, "redefs": 7,
        "reads": 8, "independent_reads": 8, "reads_to_1k": 8, "bytes_read": 4096, "read_extent": 4096,
        "writes": 100, "collective_writes": 100, "writes_to_1m": 100, "bytes_written": 100 << 20,
        "sequential_writes": 99, "consecutive_writes": 98, "collective_waits": 9,
        "write_ns": 2 * SECOND, "open_ns": SECOND / 4, "meta_ns": SECOND / 4, "define_ns": SECOND / 2,
        "first_write_ns": START + SECOND, "last_write_ns": START + 9 * SECOND,
    });
    let layer = |function: &str, within: Value, millis, own| {
        json!({
            "version": 1, "totals": both(calls(120, millis, own), &file), "within": within,
            "functions": {function: calls(100, millis, own)}, "categories": {"write": calls(100, millis, own)},
            "files": {format!("/scratch/{text}.nc"): file},
        })
    };
    let mut posix = layer("pwrite64", json!({"pnetcdf/mpiio": calls(100, 2000, 2000)}), 2500, 2500);
    posix["files"][format!("/scratch/rank{rank}.log")] =
        json!({"writes": 1, "write_ns": MILLISECOND});
    posix["files"]["(table full)"] = json!({"opens": 1});
    let dataset = both(file.clone(), &json!({"meta_ns": 0}));
    let datasets = json!({"datasets": {format!("/scratch/{text}.nc:/{text}"): dataset}});
    json!({
        "posix": posix,
        "mpiio": layer("MPI_File_write_all", json!({"pnetcdf": calls(120, 2600, 600)}), 2600, 600),
        "pnetcdf": layer("ncmpi_put_vara_all", json!({}), 3000, 400),
        "hdf5": both(layer("H5Dwrite", json!({}), 2500, 2500), &datasets),
        format!("library:{text}"): {"version": 1, "totals": calls(5, 900, 900), "functions": {text: calls(5, 900, 900)}},
        "mpi": {"version": 1, "functions": {"MPI_Allreduce": {"time_ns": 9 * SECOND}}},
        format!("foreign{text}"): {"version": 1},
    })
}

/// A rank that ran for 64 s, with a noisy timeline. Rank 1 is half as busy as rank 0.
fn rank(rank: u64, text: &str) -> Value {
    let mut random = fastrand::Rng::with_seed(rank);
    let busy =
        [80, 40].get(usize::try_from(rank).unwrap()).map_or(50 + rank / 128 % 5 * 7, |it| *it);
    let split =
        |useful: u64, mpi: u64| json!({"useful_ns": useful, "mpi_ns": mpi, "unknown_ns": 0});
    let (useful, mpi) = (busy * 640 * MILLISECOND, (100 - busy) * 640 * MILLISECOND);
    let spell = |second| {
        let percent = if second % 16 < 14 { busy + random.u64(..20) } else { random.u64(..20) };
        json!({"length_ns": SECOND, "useful_percent": (second != 40).then_some(percent)})
    };
    let lending = json!({
        "cpus": 1, "lent_ns": mpi / 8, "lent_to_jobs_ns": 0, "lasted_ns": 64 * SECOND, "stock_ns": 64 * SECOND,
        "sched_ext": {"lasted_ns": 0, "loans": 0, "reclaims": 0, "polls": 0},
    });
    json!({
        "rank": rank, "host": format!("{text}{}", rank / 128), "pid": 100 + rank, "program": text,
        "window": {"start_unix_ns": START, "elapsed_ns": 64 * SECOND, "gap_ns": 0, "start": "exact", "end": "exact", "error_ns": 0},
        "modules": modules(rank, text), "timeline": (0..64).map(spell).collect::<Vec<_>>(), "problems": [text],
        "steering": {"lending": lending, "notes": [text]},
        "regions": [{"name": text, "elapsed_ns": 64 * SECOND, "useful_ns": useful, "mpi_ns": mpi, "calls": 1, "count": 1}],
        "threads": [{
            "count": 1, "name": text, "role": "caller", "cpus": (rank % 128).to_string(), "mpi_error_ns": SECOND / 2,
            "on_cpu": split(useful, mpi), "runnable": split(0, 0), "sleeping": split(0, 0), "borrowed_ns": useful / 16,
        }],
    })
}

/// A directory with `job.json`, a record that has `text` wherever a user's text can be.
fn recorded(ranks: u64, text: &str) -> Scratch {
    let all: Vec<_> = (0..ranks).map(|it| rank(it, text)).collect();
    let record = json!({
        "format": "ballast-job", "version": 1, "job": "4711", "user": text, "command": ["./app", text],
        "start_unix_ns": START, "elapsed_ns": 65 * SECOND, "allocated_cpus": {}, "problems": [],
        "drops": {"events": 0, "threads": 0, "functions": 0},
        "worlds": [{"id": text, "launcher": text, "size": ranks, "ranks": all}],
    });
    let scratch = Scratch::new();
    std::fs::write(scratch.path().join("job.json"), record.to_string()).unwrap();
    scratch
}

/// The page of `job.json` as Chromium has parsed it, without its style sheet.
fn loaded(scratch: &Scratch) -> String {
    scratch.succeed("ballast report job.json -o job.html");
    dom_of(scratch, "job.html")
}

/// What Chromium makes of a page, without its style.
pub(crate) fn dom_of(scratch: &Scratch, page: &str) -> String {
    let sandbox = if xtask::is_root() { "--no-sandbox" } else { "" };
    scratch.succeed(&format!(
        "HOME=$PWD chromium --headless {sandbox} --disable-gpu \
         --disable-background-networking --disable-component-update --no-first-run --no-proxy-server \
         --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=profile --enable-logging=stderr \
         --dump-dom file://$PWD/{page} >dom.html 2>browser.log"
    ));
    assert!(!scratch.read("browser.log").contains("CONSOLE"), "{}", scratch.read("browser.log"));
    let dom = scratch.read("dom.html");
    let (head, rest) = dom.split_once("<style>").unwrap();
    [head, rest.split_once("</style>").unwrap().1].concat()
}

/// The markup from the element `id` to the end of its section.
fn markup<'a>(dom: &'a str, id: &str) -> &'a str {
    let rest = dom.split_once(&format!(" id=\"{id}\">")).unwrap_or_else(|| panic!("no #{id}")).1;
    rest.split("</section>").next().unwrap()
}

/// Checks that the text in each section has its words, with a space for each run of tags.
pub(crate) fn assert_says(dom: &str, expected: &[(&str, &str)]) {
    for (id, words) in expected {
        let pieces = markup(dom, id).split('<').filter_map(|it| Some(it.split_once('>')?.1));
        let text = pieces.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
        let text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
        assert!(text.contains(words), "no {words:?} in #{id}: {text}");
    }
}

#[test]
fn the_page_shows_a_small_job_and_its_names_stay_text() {
    let dom = loaded(&recorded(2, HOSTILE));
    for tag in ["<img", "<script", "<link", "<a ", "<iframe"] {
        assert!(!dom.contains(tag), "{tag}");
    }
    assert!(dom.contains("content=\"default-src 'none';"));
    let named =
        ["scope", "notes", "ranks", "lending", "regions", "layers", "posix", "hdf5", "functions"];
    assert_says(&dom, &named.map(|id| (id, HOSTILE)));
    assert_says(
        &dom,
        &[
            ("scope", "2 ranks on 1 node, 64.00 s"),
            ("efficiency", "Parallel efficiency 60.0% ±0.6"),
            ("time", "Useful 76.80 s 60.0% Waiting 51.20 s 40.0%"),
            ("lending", "Lent 6.40 s Borrowed 4.80 s"),
            ("regions", "64.00 s 2 60.0% 80.0% 75.0%"),
            (
                "layers",
                "PnetCDF 240 6.00 s 4.7% 800.0 ms MPI-IO 240 5.20 s 4.1% 1.20 s POSIX 200 4.00 s",
            ),
            ("pnetcdf", "In define mode 1.00 s"),
            ("posix", "16 ≤ 1 KiB ≤ 10 KiB ≤ 100 KiB 200 ≤ 1 MiB"),
            ("posix", "(table full) all that had no room"),
            ("mpiio", ".nc 5.00 s 16 200 8.0 KiB 200.0 MiB"),
            ("functions", "MPI_Allreduce 18.00 s 14.1%"),
        ],
    );
    let map = markup(&dom, "heat-map");
    assert!(map.contains("viewBox=\"0 0 160 2\""));
    assert!(map.contains("class=\"unknown\" d=\"M100 0h2v1H100zM100 1h2v1H100z\""), "{map}");
}

#[test]
fn the_page_of_4096_ranks_is_small_and_says_what_it_sums() {
    let scratch = recorded(4096, "ocean");
    let dom = loaded(&scratch);
    assert!(scratch.read("job.html").len() < 400_000);
    assert!(markup(&dom, "heat-map").contains("viewBox=\"0 0 160 128\""));
    assert_says(
        &dom,
        &[
            ("scope", "4096 ranks on 32 nodes"),
            ("timeline", "Each row is the mean of 32 consecutive ranks."),
            ("ranks", "all 4096 ranks, 16 to a column"),
            ("posix", "Written 400.0 GiB"),
            ("posix", "And 4088 more files."),
        ],
    );
}

/// What `PyDarshan` reads in `job.darshan`.
fn read_log(scratch: &Scratch) -> Value {
    let reader = quoted(&xtask::root().join("tests/read_darshan.py"));
    scratch.succeed(&format!("{} {reader} job.darshan >log.json", python()));
    scratch.json("log.json")
}

fn python() -> String {
    quoted(&setup::python_tools().unwrap().join("python"))
}

/// Checks a record against `NAME=VALUE` pairs, whose names lack the prefix of its `module`.
fn assert_counters(record: &Value, module: &str, expected: &str) {
    for (name, value) in expected.split_whitespace().map(|it| it.split_once('=').unwrap()) {
        let name = format!("{}_{name}", module.replace('-', ""));
        assert_eq!(record[&name].as_f64(), value.parse().ok(), "{name} in {record}");
    }
}

#[test]
fn pydarshan_finds_each_counter_under_its_name() {
    let scratch = recorded(2, HOSTILE);
    scratch.succeed("ballast report job.json -f darshan -o /dev/stdout | cat >job.darshan");
    let (log, file) = (read_log(&scratch), format!("/scratch/{HOSTILE}.nc"));
    let about = ["nprocs", "jobid", "uid", "run_time"].map(|it| &log["job"][it]);
    assert_eq!(json!(about), json!([2, 4711, -1, 65.0]));
    assert_eq!(log["job"]["metadata"]["user"].as_str().unwrap()[..20], HOSTILE[..20]);
    assert!(log["exe"].as_str().unwrap().starts_with("./app "));
    assert_eq!(log["partial"], json!(["POSIX"]));
    let times = "F_WRITE_START_TIMESTAMP=1 F_WRITE_END_TIMESTAMP=9 F_READ_START_TIMESTAMP=0 \
                 F_READ_TIME=0 F_WRITE_TIME=2 F_MAX_READ_TIME=-1 SLOWEST_RANK_BYTES=-1";
    let dataset = format!("{file}:/{HOSTILE}");
    for (module, name, counters) in [
        ("POSIX", &file, "OPENS=1 DUPS=-1 READS=8 WRITES=100 SEEKS=4 STATS=5 FSYNCS=3 MODE=-1"),
        ("POSIX", &file, "BYTES_READ=4096 MAX_BYTE_READ=4095 CONSEC_WRITES=98 SEQ_WRITES=99"),
        (
            "POSIX",
            &file,
            "SIZE_READ_0_100=0 SIZE_READ_100_1K=8 SIZE_WRITE_100K_1M=100 F_META_TIME=0.5",
        ),
        ("POSIX", &file, times),
        (
            "MPI-IO",
            &file,
            "COLL_OPENS=-1 INDEP_READS=8 COLL_WRITES=100 NB_WRITES=0 SYNCS=3 VIEWS=6",
        ),
        (
            "MPI-IO",
            &file,
            "BYTES_WRITTEN=104857600 SIZE_READ_AGG_100_1K=8 SIZE_WRITE_AGG_100K_1M=100",
        ),
        ("MPI-IO", &file, times),
        ("H5F", &file, "OPENS=3 FLUSHES=3 USE_MPIIO=-1 F_META_TIME=0.25"),
        ("H5D", &dataset, "OPENS=3 READS=8 WRITES=100 FLUSHES=3 BYTES_WRITTEN=-1 F_META_TIME=0.25"),
        ("H5D", &dataset, times),
        (
            "PNETCDF_FILE",
            &file,
            "CREATES=2 OPENS=1 REDEFS=7 COLL_WAITS=9 BYTES_READ=-1 F_META_TIME=0.5",
        ),
    ] {
        assert_counters(&log[module][format!("1 {name}")], module, counters);
    }
    assert_eq!(log["H5D"][format!("0 {dataset}")]["file"], file);
}

#[test]
fn pydarshan_reads_a_real_run_and_builds_its_summary() {
    let (scratch, job) = (Scratch::new(), files(Mpi::OpenMpi, "posix mpiio pnetcdf hdf5"));
    scratch.succeed(&format!("ballast run --module io -o job.darshan -- {job}"));
    let (log, here) = (read_log(&scratch), scratch.path().canonicalize().unwrap());
    assert_eq!((&log["job"]["nprocs"], &log["partial"]), (&json!(2), &json!([])));
    for rank in 0..2 {
        let own = format!("own-{rank}-0.dat");
        for (module, name, counters) in [
            (
                "POSIX",
                &*own,
                "OPENS=1 SEEKS=1 FSYNCS=1 WRITES=8 SIZE_WRITE_1M_4M=8 CONSEC_WRITES=7",
            ),
            ("POSIX", &own, "READS=105 BYTES_READ=410100 MAX_BYTE_WRITTEN=33554431"),
            ("MPI-IO", "shared.dat", "COLL_WRITES=8 INDEP_READS=3 NB_READS=1 SPLIT_READS=1"),
            ("MPI-IO", "shared.dat", "BYTES_READ=7124 BYTES_WRITTEN=33554432"),
            ("PNETCDF_FILE", "fields.nc", "CREATES=1 OPENS=0 REDEFS=1 COLL_WAITS=1"),
            ("H5F", "fields.h5", "OPENS=1 FLUSHES=1"),
            ("H5D", "fields.h5:/step/p", "OPENS=2 READS=3 WRITES=8"),
        ] {
            let record = &log[module][format!("{rank} {}/{name}", here.display())];
            assert_counters(record, module, counters);
        }
        let record = &log["POSIX"][format!("{rank} {}/{own}", here.display())];
        let instants = ["OPEN_START", "WRITE_START", "WRITE_END", "READ_START", "CLOSE_END"];
        let instants = instants.map(|it| number(&record[format!("POSIX_F_{it}_TIMESTAMP")]));
        assert!([&[1e-9][..], &instants, &[number(&log["job"]["run_time"])]].concat().is_sorted());
    }
    scratch.succeed(&format!("{} -m darshan summary job.darshan --output page.html", python()));
    let page = scratch.read("page.html");
    for module in ["POSIX", "MPI-IO", "HDF5", "PNETCDF"] {
        assert!(page.contains(&format!("Per-Module Statistics: {module}")), "{module}");
    }
}

#[test]
fn a_darshan_log_needs_io_and_never_goes_to_a_terminal() {
    let scratch = Scratch::new();
    scratch.succeed("ballast run -o job.json -- true");
    for (command, cause) in [
        ("ballast report job.json -o job.darshan", "--module io"),
        ("ballast run -f darshan -- touch started", "needs --output FILE"),
        (
            "script -qec 'ballast run -f darshan -o /dev/tty -- touch started' /dev/null",
            "a terminal",
        ),
    ] {
        let finished = scratch.run(&format!("{command} 2>&1"));
        assert!(finished.status != 0 && finished.stdout.contains(cause));
    }
    assert_eq!(scratch.succeed("ls"), "job.json\n");
}
