//! `ballast mask` and placement, by what /proc says and by where threads run. This machine has two
//! CPUs to work with, and its cgroups are left alone: the rest is in guests.

use crate::{
    cluster::installed,
    harness::{Scratch, as_nobody, checked, items, program, site},
    lending::assert_lent,
};
use serde_json::Value;
use xtask::{agent::eventually, kernels::Kernel, mpi::Mpi};

/// A script in which `./crowd` runs, and `set_mask` sets a mask by affinity.
fn with_crowds(script: &str) -> String {
    let crowd = program(Mpi::OpenMpi, "crowd.c", "-pthread");
    format!(
        "cp {crowd} .; set_mask() {{ ${{as-}} ballast mask set --enforcer affinity \"$@\"; }}\n{script}"
    )
}

fn for_site(script: &str) -> String {
    checked(&with_crowds(script))
}

const ROUND_TRIP: &str = r#"
    crowd a ${as-} taskset -c 0-1 ./crowd 64 nap
    crowd b ${as-} taskset -c 0-1 ./crowd 2 pin
    for mask in 0b10 0x2 1-1:3; do is 1 set_mask $a $mask; done
    is 1 masks $a
    becomes 1 ran $a
    refuses "process $a owns CPU 1" set_mask $b 1
    refuses "process $a would be left with no CPU" set_mask $b 1 --steal
    is "0 1" pins $b
    is 0-1 set_mask $a 0,1
    is 1 set_mask $b 1 --steal
    is 0 ${as-} ballast mask get $a
    ${as-} ballast mask list | grep -E "^ *$a .* 0 +0 .*affinity, was 0-1; 1 stolen"
    is 0-1 ${as-} ballast mask reset $b
    is "0 1" pins $b
    is 0-1 masks $a
    set_mask $b 0 --steal
    kill $b
    becomes 0-1 masks $a
    crowd c ${as-} ./crowd 8 breed
    ${as-} ballast mask reset $a
    for cpu in 0 1 0 1; do set_mask $c $cpu; becomes $cpu masks $c; done
    taskset -pc 0 $c
    becomes 1 masks $c"#;

#[test]
fn masks_are_set_stolen_given_back_and_kept_with_no_agent() {
    let scratch = Scratch::new();
    scratch.check(&with_crowds(ROUND_TRIP));
    scratch.check(&with_crowds(&format!("as='{}'\n{ROUND_TRIP}", as_nobody(&scratch))));
}

#[test]
fn the_agent_does_the_same_for_those_whom_the_operator_allows() {
    let (mut site, scratch) = site("[allow]\nsteering = ['nogroup']");
    let nobody = as_nobody(&scratch);
    site.run(&for_site(&format!(
        r#"as='{nobody}'
        {ROUND_TRIP}
        crowd roots ./crowd 1 nap
        refuses "process $roots is not yours" set_mask $roots 0
        refuses "outside the tree" ballast mask get {}
        as=setpriv\ --reuid=1\ --regid=1\ --clear-groups\ env\ PATH=$PWD:/usr/bin
        crowd others $as ./crowd 1 nap
        refuses allow.steering set_mask $others 0
        refuses allow.steering $as ballast run --lend -- true
        is 1 eval "$as ballast mask list | wc -l"
        ballast mask reset $c
        is 1 unshare --pid --fork --mount-proc bash -ec 'ballast mask set $$ 1 --enforcer affinity >/dev/null; taskset -pc $$ | cut -d" " -f6'"#,
        std::process::id()
    )))
    .unwrap();
    assert!(site.log().contains("uid=1 permission=Steering allowed=false"), "{}", site.log());
}

#[test]
fn a_mask_outlives_the_agent_and_the_next_one_resets_it() {
    let (mut site, scratch) = site("");
    site.start(&for_site(
        "crowd a taskset -c 0-1 ./crowd 2 pin; set_mask $a 1; echo $a >set; wait",
    ))
    .unwrap();
    let pid = eventually("the mask", || {
        std::fs::read_to_string(scratch.path().join("set")).ok().filter(|it| it.ends_with('\n'))
    })
    .unwrap();
    site.agent.take().unwrap().signal(nix::sys::signal::SIGKILL).unwrap();
    site.start_agent().unwrap();
    site.run(&checked(&format!(
        "a={pid}started=($a); is 1 masks $a; ballast mask reset $a; is '0 1' pins $a"
    )))
    .unwrap();
}

#[test]
fn bad_orders_are_named_and_change_nothing() {
    Scratch::new().check(&with_crowds(
        r#"crowd a taskset -c 0-1 ./crowd 2 pin
        refuses "no CPU 2000 online" set_mask $a 0,2000
        refuses "CPU 99999 does not exist" set_mask $a 99999
        refuses "the range 1-0 is reversed" set_mask $a 1-0
        refuses "holds no CPU" set_mask $a 0x0
        refuses "is a thread of process $a" set_mask $(tids $a | grep -vx $a) 0
        refuses "there is no process 4194304" set_mask 4194304 0
        refuses "no job nothing of yours" ballast place --job nothing --policy bunch
        is "0 1" pins $a
        crowd b taskset -c 0 sh -c './crowd 1 nap; true'
        refuses "its job was given CPU 0, and not CPU 1" set_mask $b 1"#,
    ));
}

#[test]
fn a_reused_id_is_not_steered() {
    // The guard is stopped, so the journal still holds the first process when the second has its id.
    let script = with_crowds(
        r#"crowd first taskset -c 0-1 ./crowd 1 nap
        set_mask $first 1
        pkill -STOP ballast-guard
        kill $first; wait $first || true
        sleep 0.05
        echo $((first - 1)) >/proc/sys/kernel/ns_last_pid
        taskset -c 0 sleep 60 &
        is $first echo $!
        pkill -CONT ballast-guard
        becomes "" pgrep --runstates R,S,T ballast-guard
        is 0 ballast mask reset $first"#,
    );
    Scratch::new().check(&script);
}

fn placed(record: &Value) -> Vec<[&str; 2]> {
    let ranks = items(&record["worlds"][0]["ranks"]);
    ranks
        .map(|it| {
            [&it["steering"]["cpus"], &it["threads"][0]["cpus"]].map(|it| it.as_str().unwrap())
        })
        .collect()
}

#[test]
fn the_ranks_of_either_mpi_are_bound_before_their_windows_open() {
    for (mpi, how) in [
        (Mpi::OpenMpi, "ballast run --place 1:0"),
        (Mpi::Mpich, "MVP_CPU_MAPPING=1:0 ballast run --place scatter"),
    ] {
        let (scratch, job) = (
            Scratch::new(),
            format!("{} -np 2 {} 20 10000", mpi.tool("mpirun"), program(mpi, "steps.c", "")),
        );
        let finished = scratch.run(&format!("{how} -o record.json -- {job}"));
        assert!(
            finished.status == 0 && finished.stderr.contains("Ranks were put: 0 on 1; 1 on 0.")
        );
        assert_eq!(placed(&scratch.json("record.json")), [["1", "1"], ["0", "0"]]);
    }
}

#[test]
fn a_placement_that_cannot_be_is_refused_before_the_job_starts() {
    Scratch::new().check(
        r#"run() { taskset -c 0-1 ballast run --place "$1" -- mpirun.mpich -np "$2" touch started; }
        refuses "CPU 2000" run 0:2000 2
        refuses "1-0 is reversed" run 1-0:1 2
        refuses "2 ranks" run 0 2
        refuses "3 ranks" run bunch 3
        [ ! -e started ]"#,
    );
}

#[test]
fn without_privilege_a_job_is_placed_and_moved() {
    let scratch = Scratch::new();
    let (nobody, idlers) = (as_nobody(&scratch), program(Mpi::Mpich, "idlers.c", "-pthread"));
    let finished = scratch.check(
        &(format!(
            r#"cp {idlers} .; ballast() {{ {nobody} ballast "$@"; }}
        ballast run --place 1:0 -- mpirun.mpich -np 2 ./idlers done 2 &
        trap 'touch done' EXIT
        first=$(rank 0 idlers)
        becomes 1 masks $first
        becomes 0 masks $(rank 1 idlers)
        is "0 0 1 1" eval "ballast place --job $(job idlers) --policy 0:1 | xargs"
        is 0 masks $first
        touch done; wait"#
        )),
    );
    assert!(finished.stderr.contains("Nothing was measured"));
}

fn are_enforced(kernel: Kernel, version: u32) {
    let scratch = installed(kernel, &format!("cpusets.sh {version}"));
    assert_eq!(placed(&scratch.json("beside.json")), [["2", "2"], ["5", "5"]]);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn cpusets_of_version_1() {
    are_enforced(Kernel::V5_10, 1);
}

#[test]
fn cpusets_of_version_2() {
    are_enforced(Kernel::V6_12, 2);
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn slurm_keeps_its_hold_on_jobs_that_are_steered() {
    let scratch = installed(Kernel::V6_12, "slurm-steering.sh");
    assert_lent(&scratch.json("srun.json"));
    let summary = &scratch.json("lender.json")["summary"];
    assert!(summary["lent_to_jobs_ns"].as_f64().unwrap() > 5e8, "{summary}");
}
