//! Two ordinary users of one agent, both of whom may steer and probe. Neither gets anything that is
//! the other's or root's. `docs/threat-model.md` lists the promises.

use crate::harness::{Scratch, as_user, checked, program, site};
use xtask::{agent::Site, mpi::Mpi};

/// Runs a script in which `ann` and `bob` run a command as that user, beside their agent.
fn with_two_users(script: &str) -> (Site, Scratch) {
    let (mut site, scratch) =
        site("[allow]\nsteering = ['daemon', 'bin']\nprobes = ['daemon', 'bin']");
    let [ann, bob] = [1, 2].map(|uid| as_user(&scratch, uid));
    let programs = [("steps.c", ""), ("crowd.c", "-pthread")];
    let [steps, crowd] = programs.map(|(source, flags)| program(Mpi::Mpich, source, flags));
    site.run(&checked(&format!(
        r#"cp {steps} {crowd} .; ann() {{ {ann} "$@"; }}; bob() {{ {bob} "$@"; }}
        {script}"#
    )))
    .unwrap();
    (site, scratch)
}

#[test]
fn neither_reads_or_steers_the_others_job() {
    with_two_users(
        r#"bob SLURM_JOB_ID=7 BALLAST_RUN=abc taskset -c 0 ./steps 2 10000
        bob SLURM_JOB_ID=8 BALLAST_RUN=abc taskset -c 0-1 ./steps 600 100000 sleep &
        his=$(rank 0 steps); started+=($his)
        becomes 2 eval "bob ballast jobs | grep -c steps"

        is '[]' ann ballast jobs --json
        is '[]' ann ballast mask list --json
        for id in 7 8 bin:7 2:8; do refuses "no such job of yours" ann ballast report $id; done
        is 1 eval "bob ballast part abc | tr -d '|\n' | grep -c steps"
        is 0 eval "ann ballast part abc | tr -d '|\n' | grep -c steps"

        for order in "get $his" "set $his 0" "reset $his"; do refuses "is not yours" ann ballast mask $order; done
        for id in 8 bin:8; do
            refuses "of yours runs" ann ballast lend on $id
            refuses "of yours runs" ann ballast place --job $id --policy bunch
        done
        # A job of her own under his id brings her no nearer to his.
        ann SLURM_JOB_ID=8 ./steps 600 100000 sleep &
        becomes 1 eval "ann ballast mask list | grep -c steps"
        started+=($(ann ballast mask list | awk '/steps/ { print $1 }'))
        is "Lending is off for 1 rank on this node." ann ballast lend off 8
        is 1 eval "ann ballast place --job 8 --policy 1 | wc -l"
        for directory in state agent.journal; do refuses denied ann ls $directory; done
        is "0-1 TS" eval 'echo $(masks $his) $(classes $his)'"#,
    );
}

#[test]
fn neither_gains_a_cpu() {
    with_two_users(
        r#"crowd his bob taskset -c 0-1 ./crowd 1 nap
        crowd hers ann taskset -c 0-1 ./crowd 1 nap
        crowd confined ann taskset -c 0 sh -c './crowd 1 nap; true'
        set_mask() { $1 ballast mask set --enforcer affinity "${@:2}"; }
        is 0-1 set_mask bob $his 0-1
        refuses "process $his owns CPU 1" set_mask ann $hers 1
        refuses "not yours to steal from" set_mask ann $hers 1 --steal
        is 0-1 masks $his
        bob ballast mask reset $his
        refuses "its job was given CPU 0, and not CPU 1" set_mask ann $confined 1 --steal
        is 0 masks $confined"#,
    );
}

#[test]
fn the_agent_reads_and_writes_no_file_for_them() {
    let (site, scratch) = with_two_users(
        r#"mkdir -m700 private; echo 'name = "classified"' >private/secret.toml
        ann ./steps 2 10000 >/dev/null
        becomes 1 eval "ls state/jobs/1 | wc -l"
        cp state/jobs/1/* private/record.json

        refuses denied ann ballast report -o private/new.json $(ann ballast jobs | awk '/steps/ { print $1 }')
        refuses denied ann ballast run -o private/new.json -- true
        refuses "no module" ann ballast run --module private/secret.toml -- true
        refuses denied ann ballast report private/record.json
        # What the agent takes from a job's environment never becomes a path.
        for path in ../../../private/new $PWD/private/secret.toml; do
            ann SLURM_JOB_ID=$path SLURM_STEP_ID=$path PMIX_NAMESPACE=$path BALLAST_RUN=$path ./steps 2 10000
            ann BALLAST_RUN=1,modules BALLAST_MODULES=$path ./steps 2 10000
        done
        becomes 5 eval "ls state/jobs/1 | wc -l"
        is "record.json secret.toml" eval "ls private | xargs"
        is 5 eval "find state -type f | wc -l""#,
    );
    let stored = scratch.succeed("cat state/jobs/1/*");
    assert!(!(stored + &site.log()).contains("classified"));
}

#[test]
fn one_who_floods_the_agent_fills_neither_its_log_nor_the_others_turn() {
    let (site, _scratch) = with_two_users(
        r"long=$(printf 'x%.0s' $(seq 15000))
        for client in $(seq 40); do ann ballast lend on $long 2>/dev/null & done
        bob ballast run -o his.json -- ./steps 5 10000
        wait",
    );
    let log = site.log();
    assert_eq!(log.matches("uid=1 permission=Steering").count(), 40);
    assert!(log.lines().all(|line| line.len() < 500), "{log}");
}
