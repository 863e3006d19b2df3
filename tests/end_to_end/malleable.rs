//! Malleable tasks, under both MPIs.

use crate::{
    harness::{Scratch, items, number, quoted, site},
    tasks::{span, task, write},
};
use serde_json::{Value, json};
use xtask::{agent::eventually, mpi::Mpi};

const PROBE: &str = "tests/programs/malleable.c";

/// A node with every callback of `malleable.c`, and with `more` keys.
fn node(mpi: Mpi, id: &str, args: &str, more: &Value) -> Value {
    let mut node = json!({
        "id": id, "title": "A title", "lib": mpi.build_task(PROBE).unwrap(), "args": args,
        "func": "task_func", "init": "init_func", "finalize": "finalize_func",
        "expand_send": "expand_send", "expand_recv": "expand_recv", "shrink_send": "shrink_send", "shrink_recv": "shrink_recv",
    });
    node.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    node
}

fn sized(least: u32, most: u32) -> Value {
    json!({ "hints": { "num_min": least, "num_max": most } })
}

fn with_graph(graph: &Value) -> Scratch {
    let scratch = Scratch::new();
    write(&scratch, &[("g.json", &json!({ "graph": graph }).to_string())]);
    scratch
}

fn sizes(report: &Value, name: &str) -> Value {
    items(&report["malleable"]).find(|it| it["name"] == name).unwrap()["sizes"].clone()
}

#[test]
fn the_stencil_keeps_its_checksum_from_one_rank_to_four_to_two() {
    let example =
        std::fs::read_to_string(xtask::root().join("ffi/dtg/example/stencil.json")).unwrap();
    let mut sums = Vec::new();
    for mpi in Mpi::ALL {
        let (scratch, mut graph) =
            (Scratch::new(), serde_json::from_str::<Value>(&example).unwrap());
        for (index, args) in
            ["stencil 61 30 0:1", "stencil 61 30 10:4 20:2"].into_iter().enumerate()
        {
            let node = &mut graph["graph"]["nodes"][index];
            (node["args"], node["hints"]) = (args.into(), json!({ "num_max": 1 }));
        }
        graph["graph"]["edges"] = json!([["small", "large"]]);
        write(&scratch, &[("g.json", &graph.to_string())]);
        let library = quoted(&mpi.build_task("ffi/dtg/example/stencil.c").unwrap());
        let printed = scratch.succeed(&format!(
            "cp {library} libstencil.so; ballast tasks run g.json -n 4 -o report.json"
        ));
        sums.extend(printed.lines().map(|it| it.rsplit(' ').next().unwrap().to_owned()));
        let report = scratch.json("report.json");
        assert_eq!(
            [sizes(&report, "small"), sizes(&report, "large")],
            [json!([1]), json!([1, 4, 2])]
        );
    }
    assert!(
        sums.len() == 4 && sums.iter().all(|it| *it == sums[0] && it != "0000000000000000"),
        "{sums:?}"
    );
}

#[test]
fn callbacks_come_in_the_documented_order_on_every_host() {
    let expected = [
        "init 0/1 dynamic=0 +0 -0, func 0/1 dynamic=0 +0 -0, expand_send 0/3 dynamic=0 +2 -0, shrink_recv 0/3 dynamic=0 +0 -1, finalize 0/2 dynamic=0 +0 -0",
        "init 1/3 dynamic=1 +2 -0, expand_recv 1/3 dynamic=1 +2 -0, func 1/3 dynamic=1 +0 -0, shrink_recv 1/3 dynamic=1 +0 -1, finalize 1/2 dynamic=1 +0 -0",
        "init 2/3 dynamic=1 +2 -0, expand_recv 2/3 dynamic=1 +2 -0, func 2/3 dynamic=1 +0 -0, shrink_send 2/3 dynamic=1 +0 -1, finalize -1/0 dynamic=1 +0 -0",
    ];
    // To Hydra these are two nodes, each with a proxy of its own.
    let hosts = format!(
        "--launcher '{} -launcher fork -hosts localhost,127.0.0.1' --listen 127.0.0.1",
        Mpi::Mpich.tool("mpiexec")
    );
    for (mpi, flags) in [(Mpi::OpenMpi, ""), (Mpi::Mpich, &hosts)] {
        let scratch = with_graph(
            &json!({ "nodes": [node(mpi, "t", "sizes 1 3 2", &json!({ "user_data": "trace", "hints": { "num_max": 1 } }))] }),
        );
        let printed = scratch.succeed(&format!("ballast tasks run g.json -n 3 {flags}"));
        let calls = |seat| {
            printed
                .lines()
                .filter_map(|it| it.strip_prefix(&format!("t {seat} ")))
                .collect::<Vec<_>>()
                .join(", ")
        };
        assert_eq!([0, 1, 2].map(calls), expected);
    }
}

#[test]
fn a_diamond_with_a_coupling_and_a_command_runs_in_order() {
    for mpi in Mpi::ALL {
        let nodes = [
            node(mpi, "top", "work 3 1", &Value::Null),
            node(mpi, "left", "sizes 1 2 1", &sized(1, 1)),
            node(mpi, "right", "sizes 1", &sized(1, 1)),
            json!({ "id": "aside", "run": "true" }),
            node(
                mpi,
                "bottom",
                "values 'two words'",
                &json!({ "user_data": "ours", "hints": { "num_min": 2, "num_max": 2 } }),
            ),
        ];
        let edges = json!([["top", "left"], { "source": "top", "target": "aside" }, { "from": "right", "to": "bottom" }, ["aside", "bottom"]]);
        let scratch = with_graph(
            &json!({ "nodes": nodes, "edges": edges, "couplings": { "pair": ["right", "left"] } }),
        );
        let printed = scratch.succeed("ballast tasks run g.json -n 3 -o report.json && ballast tasks simulate g.json -n 3 >&2");
        let report = scratch.json("report.json");
        let [top, pair, aside, bottom] =
            ["top", "left + right", "aside", "bottom"].map(|it| span(&report, it));
        assert!([pair, aside].iter().all(|it| top[1] <= it[0] && it[1] <= bottom[0]));
        assert_eq!(
            [sizes(&report, "top"), sizes(&report, "left"), sizes(&report, "right")],
            [json!([3]), json!([1, 2, 1]), json!([1])]
        );
        assert!(
            printed
                .starts_with("title=A title\nuser_data=ours\nmine=kept\nnum_max=2\npool_size=3\n")
                && printed.ends_with("argv=values\nargv=two words\n")
        );
        // The second rank sleeps a tenth as long as the first, and waits for it.
        let value = |key: &str| {
            printed.lines().find_map(|it| it.strip_prefix(key)).unwrap().parse::<f64>().unwrap()
        };
        assert!(
            value("efficiency=") < 0.75 && value("mpi_seconds=") > 0.5 * value("elapsed_seconds=")
        );
    }
}

#[test]
fn ranks_follow_efficiency_the_users_wish_and_the_ends_of_tasks() {
    let mpi = Mpi::OpenMpi;
    let scratch = with_graph(&json!({
        "nodes": [node(mpi, "good", "until end-good", &Value::Null), node(mpi, "poor", "until end-poor serial", &sized(1, 3)), node(mpi, "next", "until end-poor", &Value::Null)],
        "edges": [["good", "next"]],
    }));
    scratch.check(
        r#"ballast tasks run g.json -n 4 -o report.json 2>progress & run=$!
        size() { sed -n "s/.*] $1 now has \([0-9]*\).*/\1/p" progress | tail -n1; }
        becomes 3 size good; is 1 size poor
        refuses 'its hints allow the sizes 1, 2, 3' ballast tasks resize poor 4
        refuses 'the other tasks need 1' ballast tasks resize good 4
        refuses 'it is not running' ballast tasks resize next 1
        ballast tasks resize poor 3; is 3 size poor; is 1 size good
        ballast tasks resize poor auto; becomes 3 size good
        touch end-good; becomes 1 grep -c 'next starts' progress; touch end-poor; wait $run"#,
    );
    let report = scratch.json("report.json");
    assert_eq!(
        [&sizes(&report, "good")[0], &sizes(&report, "poor")[0], &sizes(&report, "next")[0]],
        [2, 2, 3]
    );
}

#[test]
fn a_graph_that_cannot_run_is_refused_by_name_before_anything_starts() {
    let [open, mpich] = Mpi::ALL;
    for (second, expected) in [
        (
            node(open, "b", "", &json!({ "lib": "./libgone.so" })),
            "g.json:1: task \"b\": its library cannot be loaded",
        ),
        (node(open, "b", "", &json!({ "shrink_recv": "shrunk" })), "has no function \"shrunk\""),
        (node(open, "b", "", &sized(3, 3)), "task \"b\": it needs 3 ranks, and the pool has 2"),
        (node(mpich, "b", "", &Value::Null), "task \"b\": it is linked with"),
        (node(open, "a", "", &Value::Null), "there is already a task \"a\""),
    ] {
        let scratch = with_graph(
            &json!({ "nodes": [{ "id": "c", "run": "touch ran" }, node(open, "a", "work 1 1", &Value::Null), second] }),
        );
        let finished = scratch.run("ballast tasks run g.json -n 2");
        assert!(
            finished.status == 1
                && finished.stderr.contains(expected)
                && !scratch.path().join("ran").exists(),
            "{expected}"
        );
    }
}

#[test]
fn a_task_that_fails_in_any_way_ends_the_run_with_its_name() {
    let ways = [
        ("return", "task_func returned 7"),
        ("early", "it has returned from its function"),
        ("crash", "it crashed"),
        ("exit", "it crashed, exited"),
        ("abort", "it called MPI_Abort with code 9"),
        ("misuse", "MPI found an error"),
    ];
    for (mpi, (how, expected)) in Mpi::ALL.into_iter().flat_map(|mpi| ways.map(|it| (mpi, it))) {
        let scratch = with_graph(
            &json!({ "nodes": [node(mpi, "endless", "until never", &sized(1, 1)), node(mpi, "bad", &format!("fail {how}"), &sized(2, 2))] }),
        );
        scratch.check(&format!(
            "refuses 'in \"bad\", on its rank 1: {expected}' ballast tasks run g.json -n 3 -o report.json; is '' pgrep --runstates D,R,S,T dtg_rank"
        ));
        assert_eq!(task(&scratch.json("report.json"), "endless")["state"], "interrupted");
    }
}

#[test]
fn a_parked_rank_sleeps_owns_nothing_and_is_left_out_of_the_jobs_figures() {
    let (mut site, scratch) = site("");
    write(
        &scratch,
        &[(
            "g.json",
            &json!({ "graph": { "nodes": [node(Mpi::OpenMpi, "t", "until end", &sized(1, 1))] } })
                .to_string(),
        )],
    );
    let job =
        site.start("ballast run -o record.json -- ballast tasks run g.json --cpus 0-1").unwrap();
    let is_shown = |page: &String| {
        page.lines().any(|it| {
            it.starts_with("ballast_job_region_useful") && it.contains("region=\"task t\"")
        })
    };
    eventually("the task's series", || site.metrics().ok().filter(is_shown)).unwrap();
    let checked = site.run(&crate::harness::checked(
        r#"owned() { ballast mask list | awk '$6 == "dtg_rank" { print $3, $5 }' | xargs; }
        becomes '0 0 1 -' owned; parked=$(rank 1 dtg_rank)
        switches() { grep ctxt_switches /proc/$parked/status; }
        before=$(switches); sleep 0.5; is "$before" switches"#,
    ));
    write(&scratch, &[("end", "")]);
    checked.unwrap();
    let (status, _, printed) = site.wait(job).unwrap();
    assert!(status == 0 && printed.contains("Ranks were parked between tasks"), "{printed}");
    let world = &scratch.json("record.json")["summary"]["worlds"][0];
    let useful = [0, 1].map(|it| number(&world["ranks"][it]["useful_ns"]));
    assert!(useful[1] < 0.1 * useful[0], "{useful:?}");
    assert_eq!(items(&world["regions"]).map(|it| &it["name"]).collect::<Vec<_>>(), ["task t"]);
}
