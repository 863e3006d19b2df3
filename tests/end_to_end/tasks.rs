//! `ballast tasks`: simulating, running, serving and wrapping.

use crate::{
    harness::{NOBODY, Scratch, input, items, number, program},
    pages::{HOSTILE, assert_says, dom_of},
};
use serde_json::{Value, json};
use std::fs;
use xtask::mpi::Mpi;

pub(crate) fn write(scratch: &Scratch, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = scratch.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

pub(crate) fn task<'a>(report: &'a Value, name: &str) -> &'a Value {
    items(&report["tasks"]).find(|it| it["name"] == name).unwrap()
}

/// When a task first started, and when it last stopped.
pub(crate) fn span(report: &Value, name: &str) -> [f64; 2] {
    let stays = &task(report, name)["stays"];
    [number(&stays[0]["start_ns"]), number(&items(stays).last().unwrap()["end_ns"])]
}

fn events(scratch: &Scratch, file: &str, kind: &str) -> Vec<Value> {
    let all = scratch
        .read(file)
        .lines()
        .map(|it| serde_json::from_str(it).unwrap())
        .collect::<Vec<Value>>();
    all.into_iter().filter(|it| it["event"] == kind).collect()
}

/// Sched's files for one task, with the figures of its `heat` at size 2048 on a Xeon and a Tesla.
fn sched_files(more_config: &str) -> Scratch {
    let scratch = Scratch::new();
    let profile = |row| {
        format!("E_Total;T_Total;E_Task;T_Task;T_init;T_comp;T_fini\nmWs;s;mWs;s;s;s;s\n{row};\n")
    };
    let config = "resources:\n - name: IntelXeon\n - name: NvidiaTesla\nscheduler: TestMigration\ntaskloadermspath: ms\nresourceloaderms_idle: idle.json\n";
    let sim = r#"[{"type": "PARAMETERS"},
{"type": "TASKDEF", "id": 0, "name": "heat", "size": 2048, "checkpoints": 768, "dependencies": [], "resources": ["IntelXeon", "NvidiaTesla"]},
{"type": "TASKREG", "tasks": [0], "time": 1500000000}]"#;
    write(
        &scratch,
        &[
            ("config.yml", &format!("{config}{more_config}")),
            (
                "idle.json",
                r#"{"cpu_power_avg": [33534.494192, []], "gpu_power_avg": [17810.5, []]}"#,
            ),
            ("one.sim", sim),
            ("ms/ms_heat(2048)@IntelXeon_time.csv", &profile("0;0;0;0;2.92e-07;8.19921;2.36e-07")),
            (
                "ms/ms_heat(2048)@IntelXeon_energy.csv",
                &profile("0;0;201860;0;0;0;0;\n0;0;201862;0;0;0;0"),
            ),
            (
                "ms/ms_heat(2048)@NvidiaTesla_time.csv",
                &profile("0;0;0;0;0.171186;0.922564;0.0242918"),
            ),
            ("ms/ms_heat(2048)@NvidiaTesla_energy.csv", &profile("0;0;39945.8;0;0;0;0")),
        ],
    );
    scratch
}

#[test]
fn scheds_migration_is_reproduced_to_the_nanosecond_however_its_files_were_saved() {
    let scratch = sched_files("");
    let simulate = "SCHED_SIMFILE=one.sim SCHED_SIMLOG=simlog SCHED_EVENTLOG=log ballast tasks simulate -f json && cat log";
    let first = scratch.succeed(simulate);
    let plan = &events(&scratch, "simlog", "SCHEDULE")[0]["schedule"];
    assert_eq!(
        [&plan["duration"], &plan["tasks"][0][0]["duration_total"]],
        [4_756_365_328_u64, 4_099_605_528]
    );
    assert!(
        (number(&plan["static_energy"]) - 222_192.0).abs() < 2.0
            && (number(&plan["dynamic_energy"]) - 120_903.0).abs() < 1.0
    );
    assert_eq!(events(&scratch, "log", "TASK_SUSPENDED")[0]["progress"], 384);
    assert_eq!(events(&scratch, "log", "TASK_FINISHED")[0]["time"], "6.256365328");
    scratch.succeed(r"sed -i '1s/^/\xef\xbb\xbf/; s/$/ \r/' config.yml idle.json one.sim ms/*");
    assert_eq!(scratch.succeed(simulate), first);

    let all: Value =
        serde_json::from_str(&scratch.succeed("ballast tasks simulate one.sim --compare -f json"))
            .unwrap();
    let of = |name: &str| {
        number(&items(&all).find(|it| it["algorithm"] == name).unwrap()["makespan_ns"])
    };
    assert_eq!(
        [of("Best"), number(&all[0]["lower_bound_ns"]), of("Linear")].map(|it| it.to_string()),
        ["1118041800", "1118041800", "8199210528"]
    );
}

#[test]
fn a_fault_in_scheds_files_is_named_with_its_place() {
    for (file, edit, expected) in [
        (
            "one.sim",
            "s/NvidiaTesla/Tesla/",
            r#"one.sim:2: the configuration has no resource "Tesla""#,
        ),
        (
            "one.sim",
            "s/2048/4096/",
            "one.sim:2: there is no profile of \"heat\" at size 4096 on IntelXeon: ms/ms_heat(4096)",
        ),
        ("one.sim", r"s/\[\]/[0]/", "one.sim:2: task 0 depends on task 0"),
        ("one.sim", r"s/\[0\]/[1]/", "one.sim:3: task 1 is not defined"),
        ("one.sim", "s/768/-1/", "one.sim:2: invalid value"),
        ("ms/*Xeon_time.csv", "s/8.19921/8,2/", r#"@IntelXeon_time.csv:3: "8,2" is not a number"#),
        ("config.yml", "s/TestMigration/Quick/", r#"there is no algorithm "Quick""#),
        ("idle.json", "s/gpu/npu/", "idle.json: gpu_power_avg must be"),
    ] {
        let finished =
            sched_files("").run(&format!("sed -i '{edit}' {file}; ballast tasks simulate one.sim"));
        assert!(finished.status == 1 && finished.stderr.contains(expected), "{expected}");
    }
}

#[test]
fn a_graph_runs_in_order_and_its_times_become_the_next_plan() {
    let (scratch, mpirun) = (Scratch::new(), Mpi::OpenMpi.tool("mpirun"));
    let graph = format!(
        r#"[device.card]
env = {{ CARD = "7" }}
[[task]]
name = '''{HOSTILE}'''
run = "{mpirun} -np 2 grep Cpus_allowed_list /proc/self/status >ranks"
cpus = 2
after = ["left", "right", "offload"]
[[task]]
name = "left"
run = "echo $BALLAST_CPUS $(taskset -cp $$ | cut -d: -f2) >left; sleep 0.2; echo 3500000 >../zones/intel-rapl:0/energy_uj"
[[task]]
name = "right"
run = ["sh", "-c", "echo $BALLAST_CPUS $(taskset -cp $$ | cut -d: -f2) >right; sleep 0.2"]
[[task]]
name = "offload"
run = "echo $CARD $WORD >card"
env = {{ WORD = "é" }}
on = "card"
at = 0.1
"#
    );
    let zone =
        ["name", "energy_uj", "max_energy_range_uj"].map(|it| format!("zones/intel-rapl:0/{it}"));
    write(
        &scratch,
        &[
            ("work/g.toml", &graph),
            (&zone[0], "package-0"),
            (&zone[1], "1000000"),
            (&zone[2], "9000000"),
        ],
    );
    scratch.check(
        "refuses 'g.toml:8: task \"left\" has no profile' ballast tasks simulate work/g.toml
        refuses 'would be overwritten' ballast tasks run work/g.toml --events work/./g.toml
        BALLAST_POWERCAP=zones ballast tasks run work/g.toml --cpus 0-1 -o first.json --events log 2>progress
        ballast tasks simulate work/g.toml --cpus 0-1 -o simulated.json
        BALLAST_POWERCAP=none ballast tasks run work/g.toml --cpus 0-1 -o second.html
        is $'0 0\\n1 1' sort work/left work/right; is '7 é' cat work/card; is 0-1 eval 'cut -f2 work/ranks | uniq'",
    );
    let (first, simulated) = (scratch.json("first.json"), scratch.json("simulated.json"));
    let [left, right, offload, last] =
        ["left", "right", "offload", HOSTILE].map(|it| span(&first, it));
    assert!(
        left[0] < right[1]
            && right[0] < left[1]
            && offload[0] >= 1e8
            && [left, right, offload].iter().all(|it| it[1] <= last[0])
    );
    assert_eq!([&first["planned_ns"], &first["measured_joules"]], [&Value::Null, &json!(2.5)]);
    let planned = span(&simulated, "left");
    assert!((planned[1] - planned[0] - (left[1] - left[0])).abs() <= 1.0);
    assert!(scratch.read("progress").contains("[4/4] "));
    assert_eq!(events(&scratch, "log", "TASK_FINISHED").len(), 4);
    let dom = dom_of(&scratch, "second.html");
    assert_says(
        &dom,
        &[
            ("summary", "Planned"),
            ("summary", "Energy, modelled"),
            ("gantt", "left on cpu"),
            ("tasks", HOSTILE),
        ],
    );
    assert!(!dom.contains("<img") && !dom.contains("<script") && !dom.contains("Energy, measured"));
}

#[test]
fn a_failed_task_stops_only_those_after_it_and_sudo_runs_none_as_root() {
    let scratch = Scratch::new();
    let tasks = [
        ("bad", "'exit 3'", ""),
        ("next", "'touch next'", "'bad'"),
        ("absent", "['./absent']", ""),
        ("fine", "'sleep 0.1; id -u >fine'", ""),
    ];
    let graph = tasks.map(|(name, run, after)| {
        format!("[[task]]\nname = '{name}'\nrun = {run}\nafter = [{after}]\n")
    });
    write(&scratch, &[("g.toml", &graph.concat())]);
    let run = format!(
        "cp $(which ballast) .; SUDO_UID={NOBODY} SUDO_GID={NOBODY} ./ballast tasks run g.toml -o report.json"
    );
    assert_eq!(scratch.run(&run).status, 1);
    let report = scratch.json("report.json");
    assert_eq!(
        tasks.map(|it| task(&report, it.0)["state"].as_str().unwrap()),
        ["failed", "skipped", "failed", "done"]
    );
    assert_eq!(task(&report, "bad")["cause"], "exit status 3");
    assert_eq!(scratch.read("fine").trim(), NOBODY.to_string());
    assert!(!scratch.path().join("next").exists());
}

#[test]
fn tasks_are_suspended_and_moved_whole_and_an_interrupt_leaves_nothing() {
    let scratch = Scratch::new();
    let graph = format!(
        r#"[resource.near]
cpus = "0"
[resource.far]
cpus = "1"
[[task]]
name = "job"
on = "near"
run = "echo $$ >job; mkfifo pipe; (setsid cat pipe &); trap '' TERM; {} -np 2 --oversubscribe --bind-to core:overload-allowed sleep 1002"
[[task]]
name = "later"
on = "near"
run = "touch later; exec sleep 1003"
"#,
        Mpi::OpenMpi.tool("mpirun")
    );
    write(&scratch, &[("g.toml", &graph)]);
    scratch.check(
        r#"ballast tasks run g.toml -o report.json & run=$!
        all() { for pid in $(pgrep -xf 'sleep 1002|cat pipe'); do $1 $pid; done | xargs; }
        state() { ps -o state= -p $1; }
        owned() { ballast mask list | awk -v pid=$(cat job) '$1 == pid { print $5 }'; }
        becomes '0 0 0' all masks; becomes 0 owned; [ ! -e later ]
        refuses 'no such task' ballast tasks suspend jab; refuses 'no resource "gpu"' ballast tasks move job gpu
        ballast tasks suspend job; becomes 'T T T' all state; becomes later ls later
        ballast tasks move job far; is 'T T T' all state
        ballast tasks resume job; becomes 'S S S' all state; is '1 1 1' all masks; becomes 1 owned
        ballast tasks suspend later
        kill -TSTP $run; becomes 'T T T' all state; becomes T state $run; kill -CONT $run; becomes 'S S S' all state
        kill -TERM $run; wait $run || is 143 echo $?
        is '' pgrep --runstates D,R,S,T -f 'sleep 100|mpirun|cat pipe'; refuses 'is running here' ballast tasks resume job --run $run"#,
    );
    let report = scratch.json("report.json");
    let job = task(&report, "job");
    assert_eq!(
        [&job["state"], &job["stays"][0]["resource"], &job["stays"][1]["resource"]],
        ["interrupted", "near", "far"]
    );
}

#[test]
fn a_job_within_a_task_can_be_placed_on_the_tasks_cpus() {
    let scratch = Scratch::new();
    let job = format!(
        "{} -np 2 {} 20 10000",
        Mpi::OpenMpi.tool("mpirun"),
        program(Mpi::OpenMpi, "steps.c", "")
    );
    let run = format!(
        "until ballast mask list | grep -q affinity; do sleep 0.02; done; ballast run --place spread -o job.json -- {job}"
    );
    write(
        &scratch,
        &[("g.toml", &format!("[[task]]\nname = 'a'\ncpus = 2\nrun = {}", json!(run)))],
    );
    scratch.check("ballast tasks run g.toml --cpus 0-1");
    let ranks = &scratch.json("job.json")["worlds"][0]["ranks"];
    assert_eq!([&ranks[0]["steering"]["cpus"], &ranks[1]["steering"]["cpus"]], ["0", "1"]);
}

#[test]
fn the_planner_moves_a_command_from_one_set_of_cpus_to_another() {
    let scratch = Scratch::new();
    let graph = "[resource.near]\ncpus = '0'\n[resource.far]\ncpus = '1'\n[[task]]\nname = 'a'\nseconds = 0.2\n\
                 run = 'until grep -q \"list:.1$\" /proc/self/status; do sleep 0.01; done'";
    write(&scratch, &[("g.toml", graph)]);
    scratch.check("ballast tasks run g.toml -a TestMigration -o report.json");
    let stays = &scratch.json("report.json")["tasks"][0]["stays"];
    assert_eq!([&stays[0]["resource"], &stays[1]["resource"]], ["near", "far"]);
}

/// A script's first lines, which start a server. `stop` ends it.
fn serving() -> String {
    format!(
        "export SCHED_SOCKET=$PWD/socket; client() {{ {} \"$@\"; }}
        SCHED_LOG=server.log SCHED_LOG_PRIORITY=WARN ballast tasks serve --events log -o report.json & server=$!
        stop() {{ kill $server; wait $server; }}; becomes socket ls socket",
        input("sched_client.py")
    )
}

#[test]
fn a_client_is_migrated_at_its_checkpoint_and_others_cannot_harm_it() {
    let scratch = sched_files("computer_interrupt: get_progress\nresource_taskendhook: ./hook\n");
    write(&scratch, &[("hook", "#!/bin/sh\necho $1 $2 $3 >>hooked\n")]);
    scratch.check(&format!(
        r#"chmod +x hook; {}
        is $'IntelXeon 0 5\nNvidiaTesla 5 10\nfinished' client heat honest
        becomes $'IntelXeon heat 2048\nNvidiaTesla heat 2048' cat hooked
        refuses 'cannot listen' ballast tasks serve --events log
        stop; grep -q TASK_SUSPENDED log; [ ! -e socket ]
        sed -i 's/TestMigration/MCT/; /taskloadermspath/d' config.yml; {0}
        client first slow >first & first=$!
        becomes 1 grep -c . first
        for habit in vanishing babbling meddling; do client $habit $habit >$habit; done
        is QUIT tail -n1 babbling; is QUIT tail -n1 meddling
        python3 -c "import socket; s = socket.socket(socket.AF_UNIX); s.connect('socket'); s.sendall(b'x' * 9999999)" 2>/dev/null || true
        is finished eval 'client second honest | tail -n1'
        touch go; wait $first; is finished tail -n1 first; stop"#,
        serving()
    ));
    let report = scratch.json("report.json");
    let states = ["first", "vanishing", "babbling", "meddling", "second"]
        .map(|it| task(&report, it)["state"].as_str().unwrap());
    assert_eq!(states, ["done", "failed", "failed", "failed", "done"]);
    assert!(!events(&scratch, "log", "TASK_GOTPROGRESS").is_empty());
    assert!(
        ["task 0, which is not its own", "malformed", "past the limit"]
            .iter()
            .all(|it| scratch.read("server.log").contains(it))
    );
}

#[test]
fn wrap_joins_programs_and_one_that_vanishes_takes_only_its_dependants() {
    let scratch = sched_files("");
    let client = xtask::root().join("tests/programs/sched_client.py");
    let definition = |habit| json!({ "wd": ".", "arg": [client, "heat", habit], "env": ["A=b"] });
    let entry = |name, id, after: &[u32]| json!({ "name": name, "size": 2048, "exec": true, "tasks": [id], "dependencies": [after] });
    write(
        &scratch,
        &[
            (
                "tasks.def",
                &json!({ "good": definition("honest"), "bad": definition("vanishing"), "hasty": definition("hasty") })
                    .to_string(),
            ),
            ("chain", &json!([entry("good", 0, &[]), entry("good", 1, &[0])]).to_string()),
            (
                "broken",
                &json!([entry("bad", 0, &[]), entry("good", 1, &[0]), entry("good", 2, &[])])
                    .to_string(),
            ),
            ("hurried", &json!([entry("good", 0, &[]), entry("hasty", 1, &[0])]).to_string()),
("unknown", &json!([entry("other", 0, &[])]).to_string()),
        ],
    );
    scratch.check(&format!(
        r#"{}
        export SCHED_TASKDEF=tasks.def WRAP_SOCKET=$PWD/wrap WRAP_LOGPREFIX=out
        WRAP_FILE=chain SCHED_EVENTLOG=wrap.log ballast tasks wrap
        is $'IntelXeon 0 5\nNvidiaTesla 5 10\nfinished' cat out_1.out; is 2 grep -c WRAPAPP wrap.log
        refuses 'program 0 (bad)' ballast tasks wrap broken
        is $'TASK_ABORT\nQUIT' cat out_1.out; is finished tail -n1 out_2.out
        SCHED_EVENTLOG=log refuses 'not told to start' ballast tasks wrap hurried; is finished tail -n1 out_0.out
        refuses 'unknown:1: program "other": tasks.def does not define it' ballast tasks wrap unknown
        stop; refuses 'no server answers' ballast tasks wrap chain"#,
        serving()
    ));
    let tasks = &scratch.json("report.json")["tasks"];
    assert_eq!(
        items(tasks).map(|it| &it["state"]).collect::<Vec<_>>(),
        ["done", "done", "failed", "skipped", "done", "done", "failed"]
    );
    assert!(number(&tasks[0]["stays"][1]["end_ns"]) <= number(&tasks[1]["stays"][0]["start_ns"]));
    assert_eq!(events(&scratch, "log", "NEWTASK")[1]["dep"], json!([0]));
}
