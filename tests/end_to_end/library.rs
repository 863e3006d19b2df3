//! `libdlb.so`, its headers and its tools, as they are installed.

use crate::{
    cluster::installed,
    harness::{
        BALLAST, Measured, Scratch, as_nobody, checked, input, items, program, quoted, site, steps,
    },
};
use serde_json::Value;
use std::{path::PathBuf, sync::LazyLock};
use xtask::{dist, kernels::Kernel, mpi::Mpi, tarball};

/// Where the library is installed.
pub(crate) static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let (shell, prefix) = (xtask::shell().unwrap(), xtask::target().join("prefix"));
    shell.remove_path(&prefix).unwrap();
    dist::install(&shell, &BALLAST, &prefix).unwrap();
    prefix
});

/// Builds a program that is linked with `library`, and gives its path for use in a command.
pub(crate) fn linked(mpi: Mpi, source: &str, flags: &str, library: &str) -> String {
    let prefix = PREFIX.display();
    let flags =
        format!("{flags} -l{library} -I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib");
    program(mpi, source, &flags)
}

/// Where each of its threads ran, by the last CPU in its list.
pub(crate) fn cpus_of_the_first_rank(record: &Value) -> Vec<&str> {
    let threads = items(&record["worlds"][0]["ranks"][0]["threads"]);
    threads.filter_map(|it| it["cpus"].as_str()?.rsplit([',', '-']).next()).collect()
}

fn plain(source: &str, flags: &str) -> String {
    linked(Mpi::OpenMpi, &format!("dlb/{source}"), &format!("{flags} -Wl,--as-needed"), "dlb")
}

fn checkers() -> [String; 5] {
    let fortran = plain("api.F90", "-Wno-unused-parameter");
    [
        plain("lewi.c", ""),
        plain("lewi.c", "-DHANDLES"),
        plain("node.c", ""),
        plain("rough.c", ""),
        fortran,
    ]
}

#[test]
fn every_function_has_its_effect_for_a_user_with_no_agent() {
    let scratch = Scratch::new();
    let nobody = as_nobody(&scratch);
    for checker in checkers() {
        let library = quoted(&PREFIX.join("lib/libdlb.so"));
        let said = scratch.succeed(&format!(
            "cp {library} .; cp {checker} checker; {nobody} LD_LIBRARY_PATH=. DLB_ARGS=--shm-key=test$$ ./checker && ! ls /dev/shm/*-test$$"
        ));
        assert!(said.ends_with(" 0 failures\n") || said == "0 failures\n");
    }
    let names =
        |flag: &str, files: &str| format!("<(nm -D {flag} {files} | grep -o 'DLB_.*' | sort -u)");
    let (exported, called) =
        (names("--defined-only", "libdlb.so"), names("-u", &checkers().join(" ")));
    assert_eq!(scratch.succeed(&format!("comm -3 {exported} {called}")), "");
}

#[test]
#[ignore = "CI has time for only some guests: `cargo xtask test --long`"]
fn on_eight_cpus_from_the_package() {
    let skew = linked(Mpi::OpenMpi, "skew.c", "-fopenmp -DBY_THREAD_CLOCK -DWITH_DLB", "dlb_mpi");
    let scratch = installed(
        Kernel::V6_1,
        &format!("library.sh {} {skew} {}", quoted(&PREFIX), checkers().join(" ")),
    );
    assert_eq!(scratch.read("checkers.txt").matches("0 failures").count(), 5);
    assert!(cpus_of_the_first_rank(&scratch.json("lent.json")).contains(&"7"));
    let [alone, lent] = ["alone.txt", "lent.txt"].map(|name| scratch.read(name));
    assert_eq!(Measured::results(&alone), Measured::results(&lent));
}

#[test]
fn cmake_and_pkg_config_find_it_wherever_it_is_moved() {
    Scratch::new().succeed(&checked(&format!(
        r#"cp -r {} moved; export LD_LIBRARY_PATH=$PWD/moved/lib
        printf '#include <dlb%s.h>\n' "" _drom _sp _talp >main.c
        echo 'int main(void) {{ return DLB_Lend() != DLB_ERR_NOINIT; }}' >>main.c
        flags=$(PKG_CONFIG_PATH=moved/lib/pkgconfig pkg-config --cflags --libs 'dlb >= 3.6')
        for compiler in 'gcc -std=c99' 'g++ -xc++'; do $compiler -Wall -Wextra -pedantic -Werror main.c $flags; ./a.out; done
        printf "      %s\n" 'use iso_c_binding' "include 'dlbf"{{,_drom,_talp}}".h'" 'if (dlb_lend() /= DLB_ERR_NOINIT) stop 1' end >fixed.f
        gfortran -std=f2018 fixed.f $flags; ./a.out
        echo 'cmake_minimum_required(VERSION 3.10)
        project(user C)
        find_package(DLB 3.6 REQUIRED)
        add_executable(user main.c)
        target_link_libraries(user DLB::DLB)' >CMakeLists.txt
        cmake -B built -DCMAKE_PREFIX_PATH=$PWD/moved; cmake --build built; built/user"#,
        quoted(&PREFIX)
    )));
}

/// Shell functions: `meet ARGUMENT` starts a `neighbour` as `$near`, and `ask WORDS` gives its answer.
fn neighbour() -> String {
    format!(
        r#"PATH=$PATH:{}/bin
        meet() {{ rm -f in out; mkfifo in out; "${{@:2}}" {} $1 <in >out & near=$!; started+=($near); exec 7>in 8<out; ask count >/dev/null; }}
        ask() {{ echo "$*" >&7; read -r line <&8; echo $line; }}
        part() {{ exec 7>&- 8<&-; wait $near; }}
        "#,
        quoted(&PREFIX),
        plain("neighbour.c", "")
    )
}

#[test]
fn the_tools_list_move_and_reserve() {
    Scratch::new().check(
        &(neighbour()
            + r#"meet 0
        is "PID $near's current affinity list: [0]" dlb_taskset --list
        dlb_taskset --set 0x3 --pid $near; is 3 ask poll
        dlb_taskset --remove 0; is 2 ask poll
        refuses "no CPU left" dlb_taskset --remove 1
        refuses "No such process" dlb_taskset -s 0 -p 1
        dlb_taskset -c 0-1 -p $near; is 3 ask poll
        is 1 dlb_taskset --cpus 1 --borrow awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status
        dlb_taskset -l; is 3 ask poll
        refuses "cannot reserve" dlb_run true
        part
        is 7 eval "dlb_run sh -c 'exit 7'; echo \$?"
        refuses "cannot run missing" dlb_run missing
        meet none taskset -c 1 dlb_run; is 2 ask mask 0; part"#),
    );
}

/// Runs `script` beside an agent, with the functions of [`neighbour`].
fn beside_an_agent(script: &str) {
    let (mut site, _scratch) = site("");
    let started = site.start(&checked(&(neighbour() + script))).unwrap();
    let (status, stdout, stderr) = site.wait(started).unwrap();
    assert_eq!(status, 0, "{stdout}{stderr}{}", site.log());
}

fn endless() -> String {
    steps(Mpi::OpenMpi).replace(" 80 10000", " 200 500000")
}

#[test]
fn drom_and_talp_reach_unmodified_ranks_and_the_agent_reaches_the_library() {
    beside_an_agent(&format!(
        r#"{} & started+=($!)
        heavy=$(rank 0 steps) light=$(rank 1 steps); started+=($heavy $light)
        meet ""
        is 2 ask count; becomes 3 ask mask $light
        becomes 1 ask waits $light; becomes 0 ask waits $heavy
        is 0 ask set $light 1; is 1 masks $light; is 2 ask mask $light
        is -8 ask set $heavy 0-1
        part; kill $heavy $light; becomes "" listed 0 steps 1
        meet 0; becomes 1 eval "ballast mask list | grep -c neighbour"
        ballast mask set $near 1; becomes 2 ask poll; part"#,
        endless().replace("--bind-to core", "--bind-to none")
    ));
}

#[test]
fn a_process_with_the_library_borrows_from_an_unmodified_job_and_returns_it() {
    beside_an_agent(&format!(
        r"ballast run --lend -- {} & started+=($!)
        heavy=$(rank 0 steps) light=$(rank 1 steps); started+=($heavy $light)
        meet none
        becomes 0 ask borrow 1; becomes 0 ask return 1
        kill $heavy $light; wait ${{started[0]}} || true
        becomes -8 ask borrow 1; part",
        endless()
    ));
}

#[test]
fn an_unmodified_program_borrows_what_the_library_lends() {
    beside_an_agent(&format!(
        r#"touch mark; trap 'rm -f mark; end_started' EXIT
        ballast run --borrow -- taskset -c 0 {} 2 mark & run=$!
        becomes 1 eval "ballast mask list | grep -c analysis"
        borrower=$(ballast mask list | awk '/analysis/ {{ print $1 }}'); is 0 masks $borrower
        meet 1 taskset -c 1
        is 0 ask lend 1; becomes "0 1" masks $borrower
        is 0 ask reclaim 1; becomes 0 masks $borrower
        ask lend 1; becomes "0 1" masks $borrower
        kill -KILL $near; becomes 0 masks $borrower"#,
        program(Mpi::OpenMpi, "analysis.c", "-pthread")
    ));
}

#[test]
#[ignore = "it builds everything again"]
fn the_tarball_runs_on_the_old_c_library_from_any_directory() {
    let (shell, scratch) = (xtask::shell().unwrap(), Scratch::new());
    let (tarball, [libc, libgcc]) = (
        quoted(&tarball::build(&shell).unwrap()),
        tarball::old_system(&shell).unwrap().map(|it| quoted(&it)),
    );
    let (nobody, steps) = (as_nobody(&scratch), input("steps.py"));
    let said = scratch.succeed(&checked(&format!(
        r#"mkdir home; tar -xf {tarball} -C home --strip-components 1; cp {steps} .
        old="{libc}/ld-linux-x86-64.so.2 --inhibit-cache --library-path {libc}:{libgcc}"
        eval $old --preload home/lib/libdlb_mpi.so:home/lib/libdlb.so home/bin/dlb_taskset --list
        eval $old home/bin/ballast place --policy spread --ranks 2
        {nobody} home/bin/ballast run -- {} /usr/bin/python3 steps.py 2>&1"#,
        Mpi::OpenMpi.launcher(2)
    )));
    assert!(said.contains("0 0\n1 1\n") && said.contains("Load balance"));
}
