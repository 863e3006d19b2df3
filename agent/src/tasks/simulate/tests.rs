//! What must hold of every algorithm's runs, and what sets the algorithms apart.

use super::*;
use crate::tasks::{
    model::{Application, Cost, Mode, Resource, Task},
    plan::Algorithm,
};
use proptest::{prelude::*, test_runner::RngSeed};

fn resources(units: &[u32]) -> Vec<Resource> {
    let resource = |(id, units): (usize, &u32)| Resource {
        name: format!("r{id}"),
        units: *units,
        idle_watts: 1.0,
    };
    units.iter().enumerate().map(resource).collect()
}

fn task(after: Vec<usize>, checkpoints: u32, modes: impl IntoIterator<Item = Mode>) -> Task {
    let modes = modes.into_iter().collect();
    Task {
        name: "t".into(),
        size: 0,
        checkpoints,
        after,
        arrival: Nanos::ZERO,
        modes,
        is_guess: false,
    }
}

fn random_workload(seed: u64) -> Workload {
    let mut random = fastrand::Rng::with_seed(seed);
    let units = (0..random.usize(1..5)).map(|_| random.u32(1..4)).collect_vec();
    // Tiny times show faults of rounding, and long ones let the default search.
    let scale = [10, 1000, 3_000_000][random.usize(..3)];
    let (mut applications, mut first, mut at) = (Vec::new(), 0, 0);
    for _ in 0..random.usize(1..4) {
        let count = random.usize(1..6);
        let tasks = (first..first + count).map(|id| {
            let usable = random.usize(1..1 << units.len());
            let after = (first..id).filter(|_| random.u8(..3) == 0).collect();
            let (checkpoints, arrival) =
                (random.u32(1..40), Nanos(random.u64(..scale) * random.u64(..2)));
            let modes = (0..units.len()).filter(|it| usable >> it & 1 == 1).map(|resource| {
                let [init, compute, fini] =
                    [scale / 8, scale, scale / 8].map(|it| Nanos(random.u64(..=it)));
                Mode {
                    resource,
                    width: random.u32(1..=units[resource]),
                    cost: Cost { init, compute, fini, joules: random.f64() },
                }
            });
            Task { arrival, ..task(after, checkpoints, modes) }
        });
        applications.push(Application { at: Nanos(at), tasks: tasks.collect() });
        (first, at) = (first + count, at + random.u64(..scale));
    }
    Workload { resources: resources(&units), applications }
}

fn run(workload: &Workload, algorithm: Algorithm, stops_by_timer: bool) -> History {
    let mut settings = Settings { algorithm, stops_by_timer, ..Settings::default() };
    settings.tuning.loops_factor = 1;
    simulate(workload, &settings, Log::default()).unwrap()
}

fn check(history: &History, bound: Nanos) {
    let name = history.algorithm;
    assert!(history.has_succeeded(), "{name} leaves a task undone");
    assert!(history.makespan() >= bound, "{name} beats the bound");
    for (id, task) in history.tasks.iter().enumerate() {
        let stays = history.stays.iter().filter(|it| it.task == id).collect_vec();
        let ends = task.after.iter().map(|it| history.fates[*it].ended.unwrap());
        assert!(
            ends.chain([task.arrival, history.fates[id].added]).all(|it| it <= stays[0].start),
            "{name} is early"
        );
        assert!(
            stays.windows(2).all(|it| it[0].end <= it[1].start),
            "{name} runs a task twice at once"
        );
        let done = stays.iter().map(|stay| {
            let mode =
                task.modes.iter().find(|it| (it.resource, it.width) == (stay.resource, stay.width));
            let cost = mode.expect("a resource that the task can use").cost;
            ((stay.end - stay.start - cost.init - cost.fini).0 as f64 + 1e-9)
                / cost.compute.0 as f64
        });
        assert!(done.sum::<f64>() >= 1.0 - 1e-9, "{name} leaves out some of task {id}");
    }
    for stay in &history.stays {
        let beside = history
            .stays
            .iter()
            .filter(|it| it.resource == stay.resource && (it.start..it.end).contains(&stay.start));
        assert!(
            beside.map(|it| it.width).sum::<u32>() <= history.resources[stay.resource].units,
            "{name} overfills"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: ProptestConfig::default().cases / 4, ..ProptestConfig::default() })]

    #[test]
    fn every_plan_is_feasible_and_none_beats_the_bound(seed: u64, by_timer: bool) {
        let workload = random_workload(seed);
        let bound = lower_bound(&workload, &Settings::default());
        let more = ["TestMigration", "HEFTEnergyMigDyn", "METEnergyDyn", "LinearMigDyn"].map(|it| it.parse().unwrap());
        for algorithm in Algorithm::all().into_iter().chain(more) {
            let history = run(&workload, algorithm, by_timer);
            check(&history, bound);
            if workload.applications.len() == 1 {
                prop_assert!(Some(history.makespan()) <= history.planned_makespan());
            }
        }
    }

    #[test]
    fn the_default_plans_no_worse_than_any_heuristic(seed: u64) {
        let mut workload = random_workload(seed);
        workload.applications.truncate(1);
        let planned = |algorithm| run(&workload, algorithm, false).planned_makespan();
        let best = planned(Algorithm::default());
        for name in ["HEFT", "HEFTMig", "MCT", "METMig", "OLB", "SA", "KPB", "MinMinMig", "MaxMin", "Sufferage", "ReMinMin"] {
            prop_assert!(best <= planned(name.parse().unwrap()), "{name}");
        }
    }
}

/// Tasks that wait for nothing, with their milliseconds on each resource. Zero is none.
fn table<const N: usize>(rows: &[[u64; N]], checkpoints: u32) -> Workload {
    let row = |times: &[u64; N]| {
        let cost = |it| Cost { compute: Nanos::millis(it), joules: 1.0, ..Cost::default() };
        let usable = times.iter().enumerate().filter(|it| *it.1 > 0);
        task(
            Vec::new(),
            checkpoints,
            usable.map(|(resource, it)| Mode { resource, width: 1, cost: cost(*it) }),
        )
    };
    let tasks = rows.iter().map(row).collect();
    Workload {
        resources: resources(&[1; N]),
        applications: vec![Application { at: Nanos::ZERO, tasks }],
    }
}

/// Each task's resources, as digits.
fn placed(workload: &Workload, name: &str) -> String {
    let history = run(workload, name.parse().unwrap(), false);
    let of = |id| history.stays.iter().filter(|it| it.task == id).map(|it| it.resource).join("");
    (0..history.tasks.len()).map(of).join(" ")
}

#[test]
fn each_family_follows_its_own_rule() {
    let workload = table(&[[4, 5, 20], [3, 9, 20], [6, 7, 8], [2, 30, 30]], 1);
    for (name, expected) in [
        ("Linear", "0 1 2 0"),
        ("OLB", "0 1 2 0"),
        ("MET", "0 0 0 0"),
        ("MCT", "0 0 1 0"),
        ("KPB", "0 0 1 0"),
        ("MinMin", "1 0 2 0"),
        ("MaxMin", "1 0 0 0"),
        ("Sufferage", "1 0 2 0"),
        ("HEFT", "1 0 2 0"),
        ("Best", "1 0 2 0"),
    ] {
        assert_eq!(placed(&workload, name), expected, "{name}");
    }
    // Once the loads are level, switching takes the fastest resource where MCT would not.
    let level = table(&[[20, 0], [0, 21], [12, 11], [12, 11]], 1);
    assert_eq!([placed(&level, "MCT"), placed(&level, "SA")], ["0 1 0 1", "0 1 1 1"]);
}

#[test]
fn a_task_need_not_be_able_to_use_the_first_resource() {
    for name in ["Linear", "MCT2", "METMig2"] {
        assert_eq!(placed(&table(&[[0, 5], [0, 5]], 10), name), "1 1");
    }
}

#[test]
fn a_task_is_split_only_if_it_ends_sooner_as_a_whole() {
    let mut workload = table(&[[10, 0], [10, 40]], 100);
    assert_eq!([placed(&workload, "MET"), placed(&workload, "METMig2")], ["0 0", "0 10"]);
    // Here the first part would be shorter than the task, and do nothing but pay for its start.
    let second = &mut workload.applications[0].tasks[1];
    let mut modes = second.modes.to_vec();
    modes[1].cost.init = Nanos::millis(10);
    second.modes = modes.into();
    assert_eq!(placed(&workload, "METMig2"), "0 0");
}

#[test]
fn a_dynamic_plan_moves_a_running_task_out_of_the_way() {
    let mut workload = table(&[[100, 110], [500, 0]], 100);
    let tasks = workload.applications[0].tasks.split_off(1);
    workload.applications.push(Application { at: Nanos::millis(10), tasks });
    assert_eq!([placed(&workload, "HEFT"), placed(&workload, "HEFTDyn")], ["0 0", "01 0"]);
    assert_eq!(run(&workload, Algorithm::default(), false).makespan(), Nanos::millis(510));
}

#[test]
fn the_energy_variants_trade_time_for_energy() {
    let mut workload = table(&[[10, 20]], 1);
    let only = &mut workload.applications[0].tasks[0];
    let mut modes = only.modes.to_vec();
    modes[0].cost.joules = 5.0;
    only.modes = modes.into();
    for name in ["ReMinMin", "GeneticEnergy", "SimulatedAnnealingEnergy", "BestEnergy", "MCTEnergy"]
    {
        assert_eq!([placed(&workload, name), placed(&workload, "Genetic")], ["1", "0"], "{name}");
    }
}
