//! Known plans from MVAPICH's guide and rules and from hwloc-distrib, and what holds for any plan.

use super::*;

const TWO_SOCKETS: &str = "pack:2 core:4 pu:1";
/// Siblings are 8 apart.
const WITH_SMT: &str = "pack:2 core:4 pu:2(indexes=2*8:1*2)";
const ALL: &str = "0-2047";
const DISJOINT: [&str; 8] =
    ["scatter", "bunch", "linear", "compact", "spread", "numa", "alternate", "distrib"];
const WIDE: [&str; 4] = ["scatter:numanode", "bunch:numanode", "scatter:socket", "bunch:socket"];

/// The masks with spaces between them, or the error.
fn plan(topology: &str, allowed: &str, policy: &str, ranks: u32) -> String {
    let (topology, allowed) = (Topology::load(topology).unwrap(), allowed.parse().unwrap());
    let masks = place(&topology, &allowed, &policy.parse().unwrap(), ranks, 1);
    masks.map_or_else(|error| error.to_string(), |masks| masks.iter().join(" "))
}

#[track_caller]
fn expect(topology: &str, allowed: &str, plans: &[(&str, &str)]) {
    for (policy, masks) in plans {
        let ranks = masks.split(' ').count().try_into().unwrap();
        assert_eq!(plan(topology, allowed, policy, ranks), *masks, "{policy}");
    }
}

#[test]
fn scatter_and_bunch_follow_the_tree_and_not_the_numbers() {
    let in_order = "0 1 2 3 4 5 6 7";
    for (topology, scatter, bunch) in [
        (TWO_SOCKETS, "0 4 1 5 2 6 3 7", in_order),
        ("pack:2 core:4 pu:1(indexes=0,2,4,6,1,3,5,7)", in_order, "0 2 4 6 1 3 5 7"),
        ("pack:2 l2:2 core:2 pu:1", "0 4 2 6 1 5 3 7", in_order),
        ("pack:2 l2:2 core:2 pu:1(indexes=0,1,4,5,2,3,6,7)", "0 2 4 6 1 3 5 7", "0 1 4 5 2 3 6 7"),
        (WITH_SMT, "0 4 1 5 2 6 3 7 8 12 9 13 10 14 11 15", &(0..16).join(" ")),
    ] {
        expect(topology, ALL, &[("scatter", scatter), ("bunch", bunch)]);
    }
}

#[test]
fn bunch_starts_at_the_closest_pair() {
    expect("pack:2 l2:2 core:2 pu:1", "0,2-4", &[("bunch", "2 3 0 4")]);
}

#[test]
fn a_map_is_taken_as_written() {
    let (sparse, listed) = ("0,2-4:1:5:6", "0,2,3,4:1:5:6");
    let plans = [("0:1:4:5", "0 1 4 5"), (sparse, "0,2-4 1 5 6"), (listed, "0,2-4 1 5 6")];
    expect(TWO_SOCKETS, ALL, &plans);
    expect(TWO_SOCKETS, "0-1", &[("0:0:7/8", "0 0")]);
}

#[test]
fn levels_give_whole_domains() {
    let plans = [
        ("bunch:socket", "0-3 0-3 0-3 0-3 4-7"),
        ("bunch:socket/2", "0-3 0-3 4-7"),
        ("scatter:socket", "0-3 4-7 0-3"),
        ("scatter:socket/6", "0-7"),
        ("scatter:numanode", "0-7 0-7"),
    ];
    expect(TWO_SOCKETS, ALL, &plans);
    expect(TWO_SOCKETS, "3-7", &[("scatter:socket", "3 4-7 4-7 4-7 4-7")]);
    expect(WITH_SMT, "0-1,4,8-9,12", &[("bunch:socket", "0-1,8-9 0-1,8-9 4,12 0-1,8-9")]);
    expect("pack:2 core:64 pu:1", ALL, &[("scatter:socket", "0-63 64-127")]);
    // Two kinds of memory beside the same CPUs are one domain.
    expect(
        "pack:2 [numa] group:2 [numa] [numa] core:2 pu:1",
        ALL,
        &[("scatter:numanode", "0-1 2-3 4-5 6-7 0-1")],
    );
}

#[test]
fn hybrid_plans_on_knights_landing_and_epyc() {
    let each = |mask: fn(u32) -> String| (0..8).map(mask).join(" ");
    let linear = each(|r| format!("{}-{}", 4 * r, 4 * r + 3));
    let compact = each(|r| [r, r + 68, r + 136, r + 204].iter().join(","));
    let spread =
        each(|r| (0..4).map(|t| 68 * t + 8 * r).map(|it| format!("{it}-{}", it + 7)).join(","));
    let plans = [("linear/4", &*linear), ("compact/4", &compact), ("spread/4", &spread)];
    expect("pack:1 l2:34 core:2 pu:4(indexes=4*68:1*4)", ALL, &plans);
    let plans = [
        ("numa", "0 8 16 24 32 40 48 56 1 9 17 25 33 41 49 57"),
        ("numa", "0 1"),
        ("numa/2", "0-1 8-9 16-17"),
    ];
    expect("pack:2 numa:4 l3:2 core:4 pu:2(indexes=2*64:1*2)", ALL, &plans);
}

#[test]
fn hybrid_plans_when_cores_run_short() {
    let plans = [
        ("linear/3", "0-2 3-5 6-8 9-11"),
        ("compact", "0 1 2 3 4 5 6 7 8"),
        ("compact/4", "0-1,8-9 2-3,10-11"),
        ("compact:14/2", "7,15 0,8"),
        ("spread", "0,8 1,9 2,10 4,12 5,13"),
        ("spread/3", "0-1,8 2,9-10 3-4,11 5,12-13 6-7,14-15"),
    ];
    expect(WITH_SMT, ALL, &plans);
    expect("pack:3 l2:2 core:2 pu:1", ALL, &[("alternate", "0 4 8 1 5 9")]);
    expect("pack:1 core:4 pu:1", ALL, &[("alternate", "0 1 2")]);
}

#[test]
fn a_ranks_threads_stay_together() {
    expect(WITH_SMT, ALL, &[("scatter/2", "0-1 4-5 2-3 6-7 8-9"), ("bunch/2", "0-1 2-3 4-5")]);
    let apart_last = "0-3 6-9 4-5,10-11";
    expect("pack:2 core:6 pu:1", ALL, &[("scatter/4", apart_last), ("bunch/4", apart_last)]);
    expect("pack:2 core:8 pu:1", "5-15", &[("scatter/4", "8-11 12-15")]);
}

#[test]
fn sparse_cpusets_and_unequal_cores() {
    let plans = [
        ("scatter", "1 6 2 13 9 14"),
        ("bunch", "1 2 6 13 9 14"),
        ("linear", "1 2 6 13 9 14"),
        ("compact/2", "1,9 2,6 13-14"),
        ("spread", "1-2,9 6,13-14"),
    ];
    expect(WITH_SMT, "1-2,6,9,13-14,100", &plans);
}

#[test]
fn distrib_divides_by_weight() {
    let plans = [
        ("distrib", "0-7 8-15"),
        ("distrib", "0-3 4-7 8-15"),
        ("distrib", "0-1 2-3 4-7 8-9 10-11 12-15"),
    ];
    expect("package:2 core:4 pu:2", ALL, &plans);
}

#[test]
fn each_impossible_plan_is_named() {
    for (allowed, policy, ranks, expected) in [
        (ALL, "0:1:9", 2, "the map names CPU 9, and the machine has only CPUs 0-7 online"),
        ("1-3", "1:2-5", 2, "the map gives rank 1 CPUs 4-5, outside the allowed CPUs 1-3"),
        (ALL, "0:1", 3, "the map has 2 fields for 3 ranks"),
        ("2-3", "distrib", 3, "3 ranks are too many for 2 CPUs (2-3)"),
        (ALL, "linear/3", 3, "3 ranks of 3 threads would need 9 CPUs, and can have 8"),
        (ALL, "linear/9", 1, "9 threads are too many for 8 CPUs"),
        ("4-7", "compact:4", 1, "cannot start at position 4 of 4 CPUs"),
        ("8-9", "bunch", 1, "none of the machine's CPUs 0-7 is allowed"),
    ] {
        let error = plan(TWO_SOCKETS, allowed, policy, ranks);
        assert!(error.contains(expected), "{error}");
    }
}

fn assert_sound(topology: &Topology, allowed: &CpuSet, ranks: u32, threads: u32) {
    for name in DISJOINT.iter().chain(&WIDE) {
        let masks = place(topology, allowed, &name.parse().unwrap(), ranks, threads).unwrap();
        let least = if *name == "distrib" { 1 } else { threads as usize };
        let (all, sum) =
            (masks.iter().collect::<CpuSet>(), masks.iter().map(CpuSet::len).sum::<usize>());
        let is_sound = masks.len() == ranks as usize
            && masks.iter().all(|mask| mask.len() >= least)
            && all.is_subset(allowed)
            && (all.len() == sum || WIDE.contains(name));
        assert!(is_sound, "{name}, {ranks} x {threads} on {allowed}: {masks:?}");
    }
}

#[test]
fn any_plan_that_fits_is_made_and_is_sound() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let levels = ["pack", "numa", "l2", "core", "pu"].map(|level| (level, random.u32(1..4)));
        let mut numbers = (0..levels.iter().map(|(_, count)| count).product()).collect_vec();
        random.shuffle(&mut numbers);
        let levels = levels.iter().map(|(level, count)| format!("{level}:{count}")).join(" ");
        let topology =
            Topology::load(&format!("{levels}(indexes={})", numbers.iter().join(","))).unwrap();
        let count = random.u32(1..=numbers.len().try_into().unwrap());
        let allowed =
            random.choose_multiple(topology.cpus().iter(), count as usize).into_iter().collect();
        let threads = random.u32(1..=count.min(6));
        for ranks in [0, random.u32(1..=count / threads), count / threads] {
            assert_sound(&topology, &allowed, ranks, threads);
        }
    }
}

#[test]
fn a_thousand_cpus_are_filled() {
    let topology = Topology::load("pack:4 numa:4 l3:4 l2:8 core:1 pu:2").unwrap();
    assert_sound(&topology, &topology.cpus(), 1024, 1);
    assert_sound(&topology, &topology.cpus(), 146, 7);
}
