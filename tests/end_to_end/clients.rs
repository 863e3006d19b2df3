//! What users can do through the agent's socket, and what the operator decides.

use crate::{
    agent::{jobs, let_run, long_steps},
    harness::{MANY_SAMPLES, Measured, NOBODY, Scratch, as_nobody, program, site, steps},
};
use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
};
use xtask::{agent::eventually, mpi::Mpi};

#[test]
fn a_user_without_privilege_measures_and_sees_only_their_own_jobs() {
    let (mut site, directory) = site("");
    let nobody = as_nobody(&directory);
    site.run(&format!("cp {} .; {}", program(Mpi::OpenMpi, "steps.c", ""), steps(Mpi::Mpich)))
        .unwrap();
    let roots = jobs(&mut site)[0]["job"].clone();

    let job = format!("{} ./steps 80 10000", Mpi::OpenMpi.launcher(2));
    let stdout = site.run(&format!("{nobody} ballast run -o own.json -- {job}")).unwrap();
    let own =
        Measured { status: 0, stdout, stderr: String::new(), record: directory.json("own.json") };
    own.assert_true();
    let listed = site.run(&format!("{nobody} ballast jobs")).unwrap();
    assert!(listed.contains("nobody") && !listed.contains("root"), "{listed}");
    assert!(
        site.run(&format!("{nobody} ballast report {}", own.record["job"]))
            .unwrap()
            .contains("MPI_Allreduce")
    );
    for id in [roots.to_string(), format!("root:{roots}")] {
        let refusal = site.run(&format!("{nobody} ballast report {id}")).unwrap_err().to_string();
        assert!(refusal.contains("no such job of yours"), "{refusal}");
    }
    assert!(site.run(&format!("{nobody} ls state")).is_err());
    assert_eq!(jobs(&mut site).len(), 2);
}

#[test]
fn a_claim_to_anothers_slurm_job_does_not_mix_with_it() {
    let (mut site, directory) = site("");
    let job = "env SLURM_JOB_ID=77 ./steps 10 10000";
    site.run(&format!(
        "cp {} .; {job}; {} {job}",
        program(Mpi::Mpich, "steps.c", ""),
        as_nobody(&directory)
    ))
    .unwrap();
    assert!(site.run("ballast report 77").unwrap_err().to_string().contains("ask for USER:77"));
    assert!(site.run("ballast report root:77").unwrap().contains("1 rank on 1 node"));
}

#[test]
fn runs_that_follow_each_other_in_one_task_get_their_own_reports() {
    let (mut site, directory) = site("");
    let run = |name| {
        format!("ballast run -o {name}.json -- {} 20 10000", program(Mpi::Mpich, "steps.c", ""))
    };
    site.run(&format!("export SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0; {}; {}", run("a"), run("b")))
        .unwrap();
    let [a, b] = ["a.json", "b.json"].map(|name| directory.json(name)["worlds"].clone());
    assert!(
        a[1].is_null()
            && b[1].is_null()
            && a[0]["ranks"][0]["pid"].as_u64() < b[0]["ranks"][0]["pid"].as_u64()
    );
}

#[test]
fn call_probes_are_for_the_groups_that_the_operator_lists() {
    let (mut site, directory) = site("");
    let nobody = as_nobody(&directory);
    let job = format!("{} ./steps 80 10000", Mpi::Mpich.launcher(2));
    site.run(&format!("cp {} .", program(Mpi::Mpich, "steps.c", ""))).unwrap();
    let exact = format!("{nobody} ballast run --exact -o record.json -- {job}");
    assert!(
        site.run(&exact)
            .unwrap_err()
            .to_string()
            .contains("the operator does not allow you call probes")
    );
    // The variable that asks for probes is the user's to set, and grants nothing.
    site.run(&format!("{nobody} BALLAST_RUN=1,exact {job}")).unwrap();
    assert!(
        jobs(&mut site)[0]["problems"][0].as_str().unwrap().contains("does not allow this user")
    );

    for (config, logged) in [
        ("[allow]\nprobe = []", "line 2: unknown field `probe`"),
        ("[allow]\nprobes = ['nogroup']", "reloaded"),
    ] {
        fs::write(directory.path().join("agent.toml"), config).unwrap();
        eventually(logged, || site.log().contains(logged).then_some(())).unwrap();
    }
    let stdout = site.run(&exact).unwrap();
    let measured = Measured {
        status: 0,
        stdout,
        stderr: String::new(),
        record: directory.json("record.json"),
    };
    measured.assert_true();
    assert!(measured.ranks()[0]["probes"].is_object());
    for allowed in [false, true] {
        assert!(
            site.log().contains(&format!("uid={NOBODY} permission=Probes allowed={allowed}")),
            "{}",
            site.log()
        );
    }
}

#[test]
fn clients_that_misbehave_are_cut_off_and_others_are_served() {
    let (mut site, directory) = site("");
    let connect = || UnixStream::connect(directory.path().join("agent.sock")).unwrap();
    let reply = |mut stream: UnixStream, bytes: &[u8]| {
        let mut reply = Vec::new();
        drop(stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut reply)));
        String::from_utf8_lossy(&reply).into_owned()
    };
    assert!(reply(connect(), b"\xff\xff\xff\xff").contains("past the limit of 16384"));
    assert!(reply(connect(), b"\0\0\0\x02{]").contains("refused"));
    assert!(
        reply(connect(), b"\0\0\0\x1a{\"protocol\":9,\"request\":0}")
            .contains("use the same version")
    );
    let unknown = reply(connect(), b"\0\0\0\x1c{\"protocol\":1,\"request\":\"x\"}");
    assert!(unknown.contains("does not know this request: use the same version"), "{unknown}");

    let mut silent: Vec<_> = (0..32).map(|_| connect()).collect();
    assert!(reply(connect(), b"").contains("busy"));
    assert!(
        site.run(&format!("{} ballast jobs", as_nobody(&directory))).unwrap().starts_with("JOB")
    );
    assert_eq!(reply(silent.remove(0), b""), "", "the agent hangs up");
    assert!(jobs(&mut site).is_empty());
}

#[test]
fn an_agent_that_cannot_start_says_why() {
    let (site, directory) = site("");
    fs::write(directory.path().join("bad.toml"), "\u{feff}# é\r\n[store]\r\nmax_days = 'many'\r\n")
        .unwrap();
    let free = "--socket other.sock --state-dir other --listen 127.0.0.1:0 --only-tree $$";
    for (arguments, cause) in [
        (format!("--config bad.toml {free}"), "bad.toml: line 3: invalid type"),
        (format!("--config absent.toml {free}"), "absent.toml: No such file"),
        (free.replace("other.sock", "agent.sock"), "another agent is listening there"),
        (free.replace("dir other", "dir state"), "another agent is using the state directory"),
        (free.replace("127.0.0.1:0", &site.address), "Address already in use"),
        (free.replace("$$", "4000000"), "there is no process 4000000"),
    ] {
        let finished = directory.run(&format!("ballast agent {arguments}"));
        assert!(
            finished.status == 1
                && finished.stderr.contains(cause)
                && finished.stderr.lines().count() == 1
        );
    }
    assert!(
        Scratch::new().run("ballast jobs").stderr.contains("no agent is listening at no-agent")
    );
}

#[test]
fn top_shows_a_running_job_in_a_real_terminal() {
    let (mut site, _directory) = site(MANY_SAMPLES);
    let job = site.start(&long_steps(Mpi::OpenMpi, 6)).unwrap();
    let_run(&mut site, 0.5);
    let tmux = "tmux -u -S tmux.sock -f /dev/null";
    site.run(&format!("{tmux} new-session -d -x 80 -y 24 'ballast top; echo $? >top.status'"))
        .unwrap();
    let mut shows = |keys: &str, parts: &[&str]| {
        site.run(&format!("{tmux} send-keys {keys}")).unwrap();
        let screen = || {
            site.run(&format!("{tmux} capture-pane -p"))
                .ok()
                .filter(|it| parts.iter().all(|part| it.contains(part)))
        };
        eventually(&parts.join(", "), screen).unwrap()
    };
    println!(
        "{}",
        shows(
            "Up",
            &[
                "›mpi-",
                "steps",
                "›0 ",
                "█░",
                "MPI_Allreduce",
                "caller",
                "Efficiency over time",
                "100%"
            ]
        )
    );
    shows("Tab Down", &["›1 "]);
    shows("Up", &["No MPI job is running"]);
    site.wait(job).unwrap();
    assert_eq!(
        site.run(&format!(
            "{tmux} send-keys q; until [ -s top.status ]; do sleep 0.1; done; cat top.status"
        ))
        .unwrap(),
        "0\n"
    );
    assert!(site.run("ballast top").unwrap_err().to_string().contains("needs a terminal"));
}
