//! /metrics, the rules and the dashboards, against Debian's Prometheus; and one report from two agents.

use crate::{
    agent::{jobs, json, let_run, long_steps, record},
    harness::{
        MANY_SAMPLES, Scratch, assert_share, items, number, program, quoted, site,
        site_without_agent,
    },
};
use serde_json::Value;
use std::{
    fmt::Write,
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    process::Command,
};
use xtask::{
    agent::{Owned, eventually, get},
    apt,
    mpi::Mpi,
    setup, truth,
};

fn tool(name: &str) -> std::path::PathBuf {
    apt::unpacked("prometheus").unwrap().join("usr/bin").join(name)
}

fn dashboards() -> std::path::PathBuf {
    xtask::root().join("dashboards")
}

#[test]
fn the_page_passes_promtool_names_no_path_and_wants_its_token() {
    let (mut site, directory) = site("");
    site.start(&long_steps(Mpi::Mpich, 2)).unwrap();
    let_run(&mut site, 1.0);
    let page = site.metrics().unwrap();
    fs::write(directory.path().join("page"), &page).unwrap();
    assert_eq!(
        directory.succeed(&format!("{} check metrics <page 2>&1", quoted(&tool("promtool")))),
        ""
    );
    assert!(
        !page.contains("steps")
            && !page.contains("rank=")
            && page.contains("ballast_world_mpi_seconds_total")
    );
    assert_eq!(["/", "/other"].map(|path| get(&site.address, path, "").unwrap().0), [200, 404]);

    directory
        .succeed("echo secret >token; printf '[metrics]\\ntoken_file = \"token\"' >agent.toml");
    eventually("the token", || site.metrics().is_err().then_some(())).unwrap();
    let status = |token| {
        get(&site.address, "/metrics", &format!("Authorization: Bearer {token}\r\n")).unwrap().0
    };
    assert_eq!(["secret", "secre", ""].map(status), [200, 401, 401]);
}

#[test]
fn the_rules_and_alerts_pass_their_unit_tests() {
    let promtool = quoted(&tool("promtool"));
    let script = format!(
        "cd {}/prometheus; {promtool} check config prometheus.yml && {promtool} test rules tests.yml",
        quoted(&dashboards())
    );
    assert!(Scratch::new().succeed(&script).contains("SUCCESS"));
}

/// Node 0's ranks are 80% useful and the others' 40%. Node 999 is missing. A second job has ended
/// before its first scrape. promtool cannot hold so many series, so a real server gets them.
#[test]
fn the_rules_hold_on_a_thousand_nodes() {
    let mut page = String::from("ballast_agent_info 1\n");
    let mut world = |job, node, values: [f64; 6], running| {
        let labels = format!("job_id=\"{job}\",instance=\"n{node}\"");
        let names = [
            "useful_seconds_total",
            "mpi_seconds_total",
            "unknown_seconds_total",
            "busiest_rank_ratio",
            "ranks",
            "size_ranks",
        ];
        for (name, value) in names.iter().zip(values) {
            writeln!(page, "ballast_world_{name}{{{labels},world=\"w\"}} {value}").unwrap();
        }
        writeln!(page, "ballast_job_running{{{labels}}} {running}").unwrap();
    };
    for node in 0..999 {
        let useful = if node == 0 { 80.0 } else { 40.0 };
        world(
            "wide",
            node,
            [useful * 4.0, 400.0 - useful * 4.0, 0.0, useful / 100.0, 4.0, 4000.0],
            1,
        );
    }
    world("brief", 5, [3.0, 1.0, 0.0, 1.0, 2.0, 2.0], 0);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            drop(std::io::Write::write_all(
                &mut stream,
                format!("HTTP/1.0 200 OK\r\n\r\n{page}").as_bytes(),
            ));
        }
    });
    let prometheus = Prometheus::scraping(&[&address]);
    for (rule, expected) in [
        ("parallel_efficiency", [400.0, 750.0]),
        ("load_balance_out", [501.0, 1000.0]),
        ("load_balance_in", [1000.0, 750.0]),
        ("coverage", [999.0, 1000.0]),
    ] {
        for (job, expected) in ["wide", "brief"].into_iter().zip(expected) {
            let query = format!("1000 * job_id:ballast_{rule}:ratio{{job_id=\"{job}\"}}");
            let found = eventually(&query, || prometheus.query(&query)?.pop()).unwrap();
            assert!((found - expected).abs() < 1.0, "{query} is {found}");
        }
    }
}

#[test]
fn the_dashboards_fit_grafanas_schema() {
    let (python, checker) = (
        setup::python_tools().unwrap().join("python"),
        xtask::root().join("tests/check_dashboard.py"),
    );
    let (check, scratch) = (format!("{} {}", quoted(&python), quoted(&checker)), Scratch::new());
    scratch.succeed(&format!(
        "cp {}/grafana/*.json . && {check} cluster.json job.json node.json",
        quoted(&dashboards())
    ));
    for (from, to) in
        [("gridPos", "gridPoss"), ("\"w\": 24", "\"w\": \"24\""), ("absolute", "relative")]
    {
        fs::write(scratch.path().join("bad.json"), scratch.read("job.json").replace(from, to))
            .unwrap();
        assert_eq!(scratch.run(&format!("{check} bad.json")).status, 1, "{to}");
    }
}

struct Prometheus {
    address: String,
    scratch: Scratch,
    _server: Owned,
}

impl Prometheus {
    fn scraping(agents: &[&str]) -> Self {
        let (scratch, address) = (
            Scratch::new(),
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string(),
        );
        scratch.succeed(&format!("cp {}/prometheus/* .", quoted(&dashboards())));
        let targets = agents.join("\", \"");
        let config = scratch
            .read("prometheus.yml")
            .replace("30s", "1s")
            .replace("    static_configs", "    honor_labels: true\n    static_configs")
            .replace("127.0.0.1:9756", &targets);
        fs::write(scratch.path().join("prometheus.yml"), config).unwrap();
        let mut server = Command::new(tool("prometheus"));
        server.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=error",
            "--web.listen-address",
            &address,
        ]);
        let prometheus = Self {
            _server: Owned::spawn(server.current_dir(scratch.path())).unwrap(),
            scratch,
            address,
        };
        eventually("the first scrapes", || {
            (prometheus.query("ballast_agent_info")?.len() == agents.len()).then_some(())
        })
        .unwrap();
        prometheus
    }

    fn query(&self, query: &str) -> Option<Vec<f64>> {
        let mut curl = self.scratch.command(&format!(
            "curl -s --noproxy '*' --data-urlencode \"query=$QUERY\" {}/api/v1/query",
            self.address
        ));
        let answer: Value =
            serde_json::from_slice(&curl.env("QUERY", query).output().unwrap().stdout).ok()?;
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        Some(
            items(&answer["data"]["result"])
                .map(|it| it["value"][1].as_str().unwrap().parse().unwrap())
                .collect(),
        )
    }

    /// The values of each query of each panel, under "dashboard/panel/legend".
    fn panels(&self, job: &str, node: &str) -> Vec<(String, Vec<f64>)> {
        let variables = [
            ("$job_id", job),
            ("$job", ".+"),
            ("$user", ".+"),
            ("$instance", node),
            ("$__rate_interval", "5s"),
        ];
        let mut values = Vec::new();
        for name in ["cluster", "job", "node"] {
            let dashboard: Value = serde_json::from_slice(
                &fs::read(dashboards().join(format!("grafana/{name}.json"))).unwrap(),
            )
            .unwrap();
            for (panel, target) in items(&dashboard["panels"])
                .flat_map(|panel| items(&panel["targets"]).map(move |it| (panel, it)))
            {
                let query = variables
                    .iter()
                    .fold(target["expr"].as_str().unwrap().to_owned(), |query, (from, to)| {
                        query.replace(from, to)
                    });
                let key = format!(
                    "{name}/{}/{}",
                    panel["title"].as_str().unwrap(),
                    target["refId"].as_str().unwrap()
                );
                values.push((key, self.query(&query).unwrap()));
            }
        }
        values
    }
}

/// Checks the panels of a job of two ranks on two nodes, the second of which is shown, against its `output`.
fn assert_panels(panels: &[(String, Vec<f64>)], output: &str) {
    let own = |rank| {
        let line =
            truth::lines(output, "truth ").into_iter().find(|line| line["rank"] == rank).unwrap();
        1.0 - line["mpi"].parse::<f64>().unwrap() / line["elapsed"].parse::<f64>().unwrap()
    };
    let (busy, idle) = (own("0"), own("1"));
    let mean = f64::midpoint(busy, idle);
    assert!(
        panels
            .iter()
            .all(|(_, values)| !values.is_empty() && values.iter().all(|it| it.is_finite())),
        "{panels:#?}"
    );
    for (panel, truth) in [
        ("cluster/Running jobs/A", 1.0),
        ("cluster/Agents/A", 2.0),
        ("cluster/Useful share/A", mean),
        ("cluster/Jobs/A", mean),
        ("cluster/Jobs/D", mean / busy),
        ("cluster/Jobs/F", 2.0),
        ("job/Parallel efficiency/A", mean),
        ("job/Communication efficiency/A", busy),
        ("job/Load balance/A", mean / busy),
        ("job/Balance within nodes/A", 1.0),
        ("job/Balance across nodes/A", mean / busy),
        ("job/Coverage/A", 1.0),
        ("job/Allocated and used/A", 8.0),
        ("job/MPI time by kind of call/A", 2.0 - 2.0 * mean),
        ("job/Where the time goes/A", 2.0 * mean),
        ("node/Jobs on this node/A", idle),
        ("node/Useful share by job/A", idle),
        ("node/Where the time goes/B", 1.0 - idle),
        ("node/Measured/A", 1.0),
        ("node/Dropped/A", 0.0),
    ] {
        let shown: f64 = panels.iter().find(|(key, _)| key == panel).unwrap().1.iter().sum();
        assert!(
            (shown - truth).abs() < 0.1 * truth.max(0.7),
            "{panel} shows {shown}, and the truth is {truth}"
        );
    }
}

/// One job of two ranks. Two agents each watch one rank, and a third watches both.
#[test]
fn two_agents_give_the_whole_job_through_records_and_through_prometheus() {
    let config = format!("{MANY_SAMPLES}[metrics]\nranks = true");
    let (mut whole, directory) = site(&config);
    let rank = format!(
        "echo $$ >pid$OMPI_COMM_WORLD_RANK\nuntil [ -e go ]; do sleep 0.1; done\n{} 1400 10000\ntrue",
        program(Mpi::OpenMpi, "steps.c", "")
    );
    fs::write(directory.path().join("rank.sh"), rank).unwrap();
    let job = whole
        .start(&format!(
            "SLURM_JOB_ID=9 SLURM_CPUS_ON_NODE=4 {} sh rank.sh",
            Mpi::OpenMpi.launcher(2)
        ))
        .unwrap();
    let mut halves = [0, 1].map(|rank| {
        let (mut half, own) = site_without_agent(&config);
        let pid = || {
            fs::read_to_string(directory.path().join(format!("pid{rank}")))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        half.start_agent_for(eventually("a rank's shell", pid).unwrap()).unwrap();
        (half, own)
    });
    let prometheus = Prometheus::scraping(&[&halves[0].0.address, &halves[1].0.address]);
    directory.succeed("touch go");
    eventually("the job to run", || {
        prometheus.query("count(ballast_job_cpu_seconds_total > 7) == 2")?.pop()
    })
    .unwrap();
    let panels = prometheus.panels("9", &halves[1].0.address);
    let output = whole.wait(job).unwrap().1;

    assert_panels(&panels, &output);

    for (index, (half, _)) in halves.iter_mut().enumerate() {
        let part = half.run("ballast report 9 --format json").unwrap();
        fs::write(directory.path().join(format!("half{index}.json")), part).unwrap();
    }
    eventually("the last scrape", || {
        prometheus.query("count(ballast_job_running == 0) == 2")?.pop()
    })
    .unwrap();
    let one = jobs(&mut whole).remove(0);
    let one = record(&mut whole, &one);
    let scraped = format!("NO_PROXY=* ballast report --prometheus http://{}", prometheus.address);
    for command in ["ballast report half0.json half1.json".into(), format!("{scraped} 9")] {
        let two = json(&mut whole, &format!("{command} --format json"));
        assert_share(&two["summary"], &output);
        for share in ["parallel_efficiency", "communication_efficiency", "load_balance"] {
            let [a, b] = [&one, &two].map(|it| &it["summary"]["efficiency"][share]);
            assert!(
                (number(&a["value"]) - number(&b["value"])).abs()
                    < number(&a["error"]) + number(&b["error"]),
                "{share}: {a} {b}"
            );
        }
        assert!(
            (number(&two["summary"]["elapsed_ns"]) / number(&one["summary"]["elapsed_ns"]) - 1.0)
                .abs()
                < 0.01
        );
        let text = whole.run(&command).unwrap();
        println!("{text}");
        assert!(
            text.contains("2 ranks on")
                && text.contains("CPUs that were allocated")
                && !text.contains("Not covered")
        );
    }
    assert!(
        whole
            .run(&format!("{scraped} 'no\"}}job'"))
            .unwrap_err()
            .to_string()
            .contains("has nothing on job")
    );
}
