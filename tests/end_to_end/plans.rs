//! `ballast place --ranks`: against hwloc-distrib, on saved topologies, and on a terminal.

use crate::harness::{Scratch, as_nobody};

const SMALL: &str = "--topology 'package:2 [numa] l3:1 l2:2 core:2 pu:2'";

/// A synthetic topology with its CPUs numbered at random, and those numbers.
fn generate(random: &mut fastrand::Rng) -> (String, Vec<u32>) {
    let levels = ["package", "numa", "l3", "l2", "core", "pu"].map(|it| (it, random.u32(1..4)));
    let mut cpus: Vec<_> = (0..levels.iter().map(|(_, count)| count).product()).collect();
    random.shuffle(&mut cpus);
    let levels = levels.map(|(level, count)| format!("{level}:{count}")).join(" ");
    (format!("'{levels}(indexes={})'", list(&cpus)), cpus)
}

fn list(cpus: &[u32]) -> String {
    cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// The CPUs in `0x0000000f,,0x00000001`, where each word has 32 bits.
fn from_mask(mask: &str) -> Vec<u32> {
    let word = |text: &str| u32::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0);
    let bits = mask.rsplit(',').map(word).flat_map(|word| (0..32).map(move |bit| word >> bit & 1));
    (0..).zip(bits).filter(|(_, bit)| *bit == 1).map(|(cpu, _)| cpu).collect()
}

/// The CPUs in `RANK 0-3,8`.
fn from_line(line: &str) -> Vec<u32> {
    let ranges = line.split_once(' ').unwrap().1.split(',');
    let ends = ranges.map(|it| it.split_once('-').unwrap_or((it, it)));
    ends.flat_map(|(first, last)| first.parse().unwrap()..=last.parse().unwrap()).collect()
}

fn assert_same_as_hwloc(scratch: &Scratch, ours: &str, theirs: &str, ranks: usize) {
    let ours = scratch.succeed(&format!("ballast place --policy distrib --ranks {ranks} {ours}"));
    let theirs = scratch.succeed(&format!("hwloc-distrib {theirs} {ranks}"));
    let ours: Vec<_> = ours.lines().map(from_line).collect();
    assert_eq!(ours.len(), ranks);
    assert_eq!(ours, theirs.lines().map(from_mask).collect::<Vec<_>>());
}

#[test]
fn distrib_equals_hwloc_distrib() {
    let (scratch, mut random) = (Scratch::new(), fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        let (machine, cpus) = generate(&mut random);
        let (ours, theirs) = (format!("--topology {machine}"), format!("-i {machine}"));
        assert_same_as_hwloc(&scratch, &ours, &theirs, random.usize(1..=cpus.len()));

        let count = random.usize(1..=cpus.len());
        let some = random.choose_multiple(cpus, count);
        let mask = scratch.succeed(&format!(
            "hwloc-calc -i {machine} --pi pu:{}",
            list(&some).replace(',', " pu:")
        ));
        let (mask, ranks) = (mask.trim(), random.usize(1..=count));
        let restricted =
            [format!("{ours} --cpus {}", list(&some)), format!("{theirs} --restrict {mask}")];
        assert_same_as_hwloc(&scratch, &restricted[0], &restricted[1], ranks);
        // The second leaves gaps in the tree, as offline CPUs do.
        for how in ["--restrict", "--disallowed --allow"] {
            scratch.succeed(&format!("lstopo-no-graphics -f -i {machine} {how} {mask} uneven.xml"));
            assert_same_as_hwloc(&scratch, "--topology uneven.xml", "-i uneven.xml", ranks);
        }
    }
    let large = "'package:4 numa:4 l3:4 core:8 pu:2'";
    for ranks in [333, 1024] {
        assert_same_as_hwloc(
            &scratch,
            &format!("--topology {large}"),
            &format!("-i {large}"),
            ranks,
        );
    }
}

#[test]
fn a_file_saved_on_windows_or_by_hwloc_1_gives_the_same_plan() {
    let scratch = Scratch::new();
    scratch.succeed(
        r"lstopo-no-graphics -i 'numa:2 package:1 core:2 pu:2' plain.xml
          lstopo-no-graphics -i plain.xml --export-xml-flags v1 old.xml
          (printf '\xef\xbb\xbf'; sed 's/$/\r/' plain.xml) > windows.XML
          iconv -t UTF-16 plain.xml > wide.xml",
    );
    for file in ["plain.xml", "old.xml", "windows.XML", "wide.xml", "<(cat plain.xml)"] {
        let plan =
            scratch.succeed(&format!("ballast place --policy numa --ranks 3 --topology {file}"));
        assert_eq!(plan, "0 0\n1 4\n2 2\n");
    }
}

#[test]
fn anyone_can_plan_within_their_own_cpus() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    let plan = |prefix| {
        scratch.succeed(&format!("{nobody} {prefix} ballast place --policy spread --ranks 1"))
    };
    assert_eq!(plan("taskset -c 1"), "0 1\n");
    assert_eq!(plan("taskset -c 0,1"), "0 0-1\n");
}

#[test]
fn the_variables_of_mvapich_are_honoured() {
    let scratch = Scratch::new();
    for (variables, flags, expected) in [
        (
            "MV2_CPU_BINDING_POLICY=scatter MV2_CPU_BINDING_LEVEL=socket",
            "mvapich",
            "0 0-7\n1 8-15\n",
        ),
        ("OMP_NUM_THREADS=2,4", "linear", "0 0,2\n1 4,6\n"),
        ("OMP_NUM_THREADS=2", "linear --threads 1", "0 0\n1 2\n"),
        ("MVP_CPU_MAPPING=0,2-4:1:5:6", "scatter", "0 0,2-4\n1 1\n"),
    ] {
        let plan = scratch
            .succeed(&format!("{variables} ballast place {SMALL} --ranks 2 --policy {flags}"));
        assert_eq!(plan, expected);
    }
}

#[test]
fn a_plan_that_cannot_be_made_says_why_and_prints_nothing() {
    let scratch = Scratch::new();
    scratch.succeed("lstopo-no-graphics -i 'core:8 pu:2' --of xml | head -c 2000 > cut.xml; truncate -s 1G huge.xml");
    let small = |flags| format!("ballast place {SMALL} --ranks {flags}");
    let on = |machine| format!("ballast place --policy bunch --ranks 1 --topology {machine}");
    for (command, expected) in [
        (small("2 --policy 0:16"), "the map names CPU 16"),
        (small("2 --policy 0:5-3"), "the range 5-3 is reversed"),
        (small("3 --policy 0:1"), "the map has 2 fields for 3 ranks"),
        (small("17 --policy scatter"), "17 ranks are too many for 16 CPUs"),
        (small("4294967295 --policy scatter"), "4294967295 ranks are too many"),
        (small("6 --threads 3 --policy spread"), "6 ranks of 3 threads would need 18 CPUs"),
        (small("1 --policy bunch --cpus 15-16"), "--cpus names CPU 16"),
        (small("1 --policy far"), "\"far\" is not one of scatter"),
        (format!("MV2_ENABLE_AFFINITY=0 {}", small("1 --policy mvapich")), "turns binding off"),
        (on("cut.xml"), "it is not XML"),
        (on("huge.xml"), "the limit of 32 MiB"),
        (on("'package:1000 core:1000 pu:1000'"), "the limit is 2048"),
        ("HWLOC_SYNTHETIC=pu:64 ballast place --policy bunch --ranks 1".into(), "another machine"),
    ] {
        let finished = scratch.run(&command);
        assert_eq!((finished.status, &*finished.stdout), (1, ""));
        assert!(finished.stderr.contains(expected));
    }
}

#[test]
fn a_terminal_gets_a_drawing_that_fits() {
    let scratch = Scratch::new();
    let drawn = |flags: &str| {
        let command = format!("stty cols 72 rows 24; NO_COLOR=1 ballast place {flags}");
        scratch.succeed(&format!("script -qec \"{command}\" /dev/null")).replace('\r', "")
    };
    let expected = "0 0,2\n1 2-3\n2 8

Machine
  Package 0, NUMA node 0, L3 16 MiB
    CPU  L2([ 0  1] [ 2  3]) L2([ 4  5] [ 6  7])
    rank      0  .    *  1        .  .    .  .
    *    0-1
  Package 1, NUMA node 1, L3 16 MiB
    CPU  L2([ 8  9] [10 11]) L2([12 13] [14 15])
    rank      2  .    .  .        x  x    x  x
";
    assert!(
        drawn(&format!("--policy 0,2:2-3:8 --ranks 3 --cpus 0-11 {SMALL}")).starts_with(expected)
    );
    for policy in ["scatter", "scatter:socket"] {
        let large = drawn(&format!(
            "--policy {policy} --ranks 1024 --topology 'package:4 numa:4 core:32 pu:2'"
        ));
        assert!(large.contains("NUMA node 15") && large.contains("[1022 1023]"));
        assert!(large.lines().all(|line| line.len() <= 72));
    }
}
