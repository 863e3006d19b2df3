//! Runs shell commands in a scratch directory, with `ballast` on the PATH, and checks records
//! against what the job says of itself.

use serde_json::Value;
use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};
use xtask::{
    agent::Site,
    mpi::{self, Mpi},
    truth,
};

/// The flags of the two ways to measure.
pub(crate) const MODES: [&str; 2] = ["", "--exact"];
pub(crate) const NOBODY: u32 = 65534;
/// A configuration under which a job of seconds gets as many samples as a long one would.
pub(crate) const MANY_SAMPLES: &str = "sampling_percent = 1\n";
/// The stated error is a 99% interval, and the tests make hundreds of comparisons.
const MARGIN: f64 = 0.03;
/// An emulated CPU can stand still for milliseconds in a probe's trap, outside any time stamp.
pub(crate) const GUEST_MARGIN: f64 = 0.12;

pub(crate) static BALLAST: LazyLock<PathBuf> = LazyLock::new(|| {
    assert!(
        xtask::is_root(),
        "these tests load BPF programs, which needs root: use `cargo xtask test`"
    );
    env::var_os("BALLAST").map_or_else(|| xtask::build_ballast().unwrap(), PathBuf::from)
});

pub(crate) fn quoted(path: &Path) -> String {
    format!("'{}'", path.display())
}

/// Builds a test program, and gives its path for use in a command.
pub(crate) fn program(mpi: Mpi, source: &str, flags: &str) -> String {
    quoted(&mpi.build(source, flags).unwrap())
}

/// The path of a test input, for use in a command.
pub(crate) fn input(name: &str) -> String {
    quoted(&xtask::root().join("tests/programs").join(name))
}

/// A command that runs `steps` for most of a second on two ranks.
pub(crate) fn steps(mpi: Mpi) -> String {
    format!("{} {} 80 10000", mpi.launcher(2), program(mpi, "steps.c", ""))
}

/// A script that may use the checks in `tests/guests/checks.sh`, and ends at its first failure.
pub(crate) fn checked(script: &str) -> String {
    format!("set -e; . {}\n{script}", quoted(&xtask::root().join("tests/guests/checks.sh")))
}

/// A directory that any user may write to.
pub(crate) struct Scratch(tempfile::TempDir);

/// A finished command.
pub(crate) struct Finished {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        Self(directory)
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn command(&self, script: &str) -> Command {
        let path =
            format!("{}:{}", BALLAST.with_file_name("").display(), env::var("PATH").unwrap());
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", "120", "bash", "-c", script]).current_dir(self.path());
        command
            .envs(mpi::ENVIRONMENT)
            .env("PATH", path)
            .env("BALLAST_SOCKET", "no-agent")
            .env_remove("SUDO_UID")
            .stdin(Stdio::null());
        command
    }

    pub(crate) fn run(&self, script: &str) -> Finished {
        let output = self.command(script).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        println!("$ {script}\n{stdout}{stderr}");
        Finished { status: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    /// Runs a script that must succeed, and gives its standard output.
    pub(crate) fn succeed(&self, script: &str) -> String {
        let finished = self.run(script);
        assert_eq!(finished.status, 0, "{script}");
        finished.stdout
    }

    /// Runs a [`checked`] script where it sees no process but its own, until no guard is left.
    pub(crate) fn check(&self, script: &str) -> Finished {
        let ending = "end_started; becomes '' pgrep --runstates D,R,S,T ballast-guard";
        fs::write(self.path().join("check.sh"), checked(&format!("{script}\n{ending}"))).unwrap();
        let finished = self.run("unshare --pid --fork --kill-child --mount-proc bash check.sh");
        assert_eq!(finished.status, 0);
        finished
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap()
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Runs `job` under `ballast run`.
    pub(crate) fn measure(&self, flags: &str, job: &str) -> Measured {
        let Finished { status, stdout, stderr } =
            self.run(&format!("ballast run {flags} -o record.json -- {job}"));
        Measured { status, stdout, stderr, record: self.json("record.json") }
    }
}

/// A watched shell and its agent, which has `config`, in a directory of their own.
pub(crate) fn site(config: &str) -> (Site, Scratch) {
    let (mut site, scratch) = site_without_agent(config);
    site.start_agent().unwrap();
    (site, scratch)
}

pub(crate) fn site_without_agent(config: &str) -> (Site, Scratch) {
    let scratch = Scratch::new();
    let site = Site::new(&BALLAST, scratch.path()).unwrap();
    fs::write(scratch.path().join("agent.toml"), config).unwrap();
    (site, scratch)
}

/// A prefix that runs a command as a user without privilege, with a copy of Ballast on its PATH.
pub(crate) fn as_nobody(scratch: &Scratch) -> String {
    as_user(scratch, NOBODY)
}

/// The same, for the user and the group with this id.
pub(crate) fn as_user(scratch: &Scratch, uid: u32) -> String {
    scratch.succeed(&format!("cp -n {} .", quoted(&BALLAST)));
    let here = scratch.path().display();
    format!(
        "setpriv --reuid {uid} --regid {uid} --clear-groups env HOME={here} PATH={here}:/usr/bin"
    )
}

/// Runs `job` under `ballast run`, in a directory of its own.
pub(crate) fn measure(flags: &str, job: &str) -> Measured {
    Scratch::new().measure(flags, job)
}

/// A measured job.
pub(crate) struct Measured {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) record: Value,
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

pub(crate) fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The sum of all kinds of time in `split`.
pub(crate) fn total(split: &Value) -> f64 {
    let always: f64 =
        ["useful_ns", "mpi_ns", "unknown_ns"].iter().map(|kind| number(&split[kind])).sum();
    always
        + ["open_mp_ns", "offload_ns"].iter().filter_map(|kind| split[kind].as_f64()).sum::<f64>()
}

/// Checks the MPI share in the summary of a job or a world against the `truth` lines of `stdout`.
pub(crate) fn assert_share(summary: &Value, stdout: &str) {
    assert_share_within(MARGIN, summary, stdout);
}

pub(crate) fn assert_share_within(margin: f64, summary: &Value, stdout: &str) {
    let ((share, error), truth) =
        (truth::reported_share(summary).unwrap(), truth::mpi_share(stdout));
    assert!(
        (share - truth).abs() <= error + margin,
        "reported {share:.3} ± {error:.3}, truly {truth:.3}"
    );
    assert!(error < 0.3, "an error of {error:.3} would cover anything");
}

impl Measured {
    pub(crate) fn summary(&self) -> &Value {
        &self.record["summary"]
    }

    pub(crate) fn ranks(&self) -> Vec<&Value> {
        items(&self.record["worlds"]).flat_map(|world| items(&world["ranks"])).collect()
    }

    /// Whether the report says `words`, wherever its lines break.
    pub(crate) fn says(&self, words: &str) -> bool {
        self.stderr.split_whitespace().collect::<Vec<_>>().join(" ").contains(words)
    }

    /// The ranks' checksums.
    pub(crate) fn results(stdout: &str) -> Vec<(&str, &str)> {
        let mut results: Vec<_> =
            truth::lines(stdout, "truth ").iter().map(|it| (it["rank"], it["checksum"])).collect();
        results.sort_unstable();
        results
    }

    /// Checks that the job succeeded, that its ranks were found, and that the record agrees with
    /// their own timers and, under `--exact`, their counts.
    pub(crate) fn assert_true(&self) {
        self.assert_true_within(MARGIN);
    }

    pub(crate) fn assert_true_within(&self, margin: f64) {
        assert_eq!(self.status, 0);
        assert_eq!(self.ranks().len(), truth::lines(&self.stdout, "truth ").len());
        assert_share_within(margin, self.summary(), &self.stdout);
        let calls = truth::sum(&self.stdout, "calls");
        for rank in self.ranks() {
            assert_eq!(rank["window"]["end"], "exact");
            assert_eq!(rank["problems"], serde_json::json!([]));
            if !rank["probes"].is_null() {
                assert_eq!(rank["window"]["start"], "exact");
                assert!(
                    calls == 0.0 || (truth::reported_calls(self.summary()) - calls).abs() < 0.5,
                    "{calls} calls"
                );
            }
        }
    }

    /// The function with the most time.
    pub(crate) fn top_function(&self) -> &str {
        let functions = self.summary()["functions"].as_object().unwrap();
        functions.iter().max_by_key(|(_, it)| it["time_ns"].as_u64()).unwrap().0
    }
}

/// Measures `job` in both modes, and checks each record. The job must wait in `MPI_Allreduce`.
pub(crate) fn assert_true_in_both_modes(job: &str) -> [Measured; 2] {
    MODES.map(|flags| {
        let measured = measure(flags, job);
        measured.assert_true();
        assert_eq!(measured.top_function(), "MPI_Allreduce");
        assert_eq!(measured.ranks()[0]["probes"].is_null(), flags.is_empty());
        measured
    })
}
