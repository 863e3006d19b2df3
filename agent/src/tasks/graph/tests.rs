//! Graphs as users write them, and as they miswrite them.

use super::*;
use crate::tasks::{conductor::Settings, events::Log, simulate::simulate};
use proptest::{prelude::*, test_runner::RngSeed};

const TOML: &str = r#"[resource.big]
cpus = "0-3"
[device.gpu]
env = { CUDA_VISIBLE_DEVICES = "0" }
[[task]]
name = "last"
run = ["true"]
after = ["first"]
seconds = 1
[[task]]
name = "first"
run = "true"
cpus = 2
on = ["big", "gpu"]
seconds = { big = 4, gpu = 2 }
"#;
const JSON: &str = r#"{"graph": {"nodes": [
{"id": "a", "lib": "x.so", "func": "f", "seconds": 1, "hints": {"num_min": 2}},
{"id": "b", "lib": "x.so", "func": "f", "args": "b 'two words'"},
{"id": "c", "lib": "x.so", "func": "f", "seconds": 1},
{"id": "d", "run": "true", "seconds": 1}],
"edges": [["c", "a"], {"from": "b", "to": "d"},
{"source": "c", "target": "d"}],
"couplings": {"ab": ["b", "a"]}}}"#;

fn read(name: &str, text: &str) -> Result<Graph> {
    let cpus = "0-7".parse::<crate::cpus::CpuSet>().unwrap();
    let machine = Machine { limit: Some(cpus.clone()), cpus, ranks: 8, is_local: true };
    Graph::of(
        Source { path: name.into(), text: text.into() },
        &machine,
        &Profile::read("/nonexistent".as_ref())?,
    )
}

fn outline(graph: &Graph) -> Vec<String> {
    let modes = |task: &Task| {
        task.modes
            .iter()
            .map(|it| format!("{}×{}", graph.resources[it.resource].name, it.width))
            .join(" ")
    };
    graph.tasks.iter().map(|it| format!("{} {:?} {}", it.name, it.after, modes(it))).collect()
}

#[test]
fn both_formats_become_tasks_in_an_order_that_can_run() {
    assert_eq!(outline(&read("g.toml", TOML).unwrap()), ["first [] big×2 gpu×1", "last [0] big×1"]);
    let graph = read("g.json", JSON).unwrap();
    assert_eq!(outline(&graph), ["c [] cpu×1", "a + b [0] cpu×3", "d [1, 0] cpu×1"]);
    let Work::Gang { members, couplings } = &graph.works[1] else { panic!() };
    assert_eq!(
        (&couplings[0].members, &members[1].spec.argv[1]),
        (&vec![1, 0], &"two words".into())
    );
}

#[test]
fn a_fault_is_named_with_its_line() {
    for (from, to, expected) in [
        (
            "cpus = 2",
            "after = 'last'",
            r#"g.toml:5: there is a cycle: "last" waits for "first" waits for "last""#,
        ),
        (r#"["first"]"#, "'frist'", r#"g.toml:5: there is no task "frist""#),
        (r#""gpu"]"#, r#""fpga"]"#, r#"g.toml:10: task "first": there is no resource "fpga""#),
        ("cpus = 2", "cpus = 5", r#"resource "big" has fewer than its 5 CPUs"#),
        ("cpus = 2", "cpu = 2", "g.toml:13: unknown field `cpu`"),
        ("seconds = 1", "seconds = -1", "-1 is not a time"),
        ("seconds = 1", "", r#"g.toml:5: task "last" has no profile"#),
        (
            "0-3",
            "0-8",
            r#"g.toml:1: resource "big": it has CPU 8, and this run may use only CPUs 0-7"#,
        ),
        ("\"last\"", "\"first\"", r#"g.toml:10: there is already a task "first""#),
        (
            r#"["c", "a"]"#,
            r#"["b", "a"]"#,
            r#"g.json:6: "a" cannot wait for "b": they are coupled"#,
        ),
        (
            r#""target": "d""#,
            r#""target": "c""#,
            r#"g.json:4: there is a cycle: "c" waits for "c""#,
        ),
        (r#""from": "b", "to": "d""#, r#""from": "b", "to": "c""#, "there is a cycle"),
        (r#""num_min": 2"#, r#""num_min": 8"#, "it needs 9 ranks, and the pool has 8"),
        (
            r#""num_min": 2"#,
            r#""num_min": "1+1""#,
            r#"g.json:2: task "a": hint num_min cannot be "1+1""#,
        ),
        (
            r#"["b", "a"]}"#,
            r#"["b", "d"]}"#,
            r#"g.json:8: coupling "ab" must list tasks that have a `lib`"#,
        ),
        (r#""args""#, r#""arguments""#, "g.json:3: unknown field `arguments`"),
    ] {
        let (name, text) = if TOML.contains(from) { ("g.toml", TOML) } else { ("g.json", JSON) };
        let error = read(name, &text.replacen(from, to, 1))
            .and_then(|it| it.workload())
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_mangled_graph_is_refused_by_name_or_runs_to_its_end(is_json: bool, edits in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index)>(), 1..3)) {
        let (name, text) = if is_json { ("g.json", JSON) } else { ("g.toml", TOML) };
        let runs = text.chars().chunk_by(|it| it.is_alphanumeric());
        let mut words = runs.into_iter().map(|it| it.1.collect::<String>()).collect_vec();
        let odd = ["", "0", "4294967295", "1e400", "nan", "é\u{0}"].map(String::from);
        let pool = words.iter().filter(|it| it.starts_with(char::is_alphanumeric)).cloned().chain(odd).collect_vec();
        for (place, word) in edits {
            *place.get_mut(&mut words) = word.get(&pool).clone();
        }
        match read(name, &words.concat()).and_then(|it| it.workload()) {
            Ok(workload) => prop_assert!(simulate(&workload, &Settings::default(), Log::default()).unwrap().has_succeeded()),
            Err(error) => prop_assert!(error.to_string().starts_with(name), "{error}"),
        }
    }
}
