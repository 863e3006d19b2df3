//! An agent on this machine that is confined to one shell's descendants, for tests and benchmarks.

use crate::mpi;
use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

/// Polls until `probe` gives something. `what` names it if that takes more than a minute.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match probe() {
            Some(found) => return Ok(found),
            None if start.elapsed() > Duration::from_mins(1) => bail!("gave up waiting for {what}"),
            None => thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// The status and the body of a GET request to a server on loopback.
pub fn get(address: &str, path: &str, headers: &str) -> Result<(u16, String)> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    stream.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").context("no HTTP answer")?;
    Ok((head.split(' ').nth(1).context("no HTTP status")?.parse()?, body.into()))
}

/// The sum of the series on `page` whose lines start with `start`.
pub fn sum(page: &str, start: &str) -> f64 {
    page.lines()
        .filter(|line| line.starts_with(start))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}

/// A process group that is killed when this is dropped.
pub struct Owned(pub Child);

impl Owned {
    /// Starts `command` in a group of its own.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.process_group(0).spawn()?))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }

    /// Sends a signal to the first process.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Launchers take their ranks with them, if they are given the time.
        let _ = killpg(self.pid(), Signal::SIGTERM);
        drop(eventually("a process to end", || self.0.try_wait().transpose()));
    }
}

/// A shell that starts jobs, and the agent that watches it. Their files are in one directory.
pub struct Site {
    ballast: PathBuf,
    /// The directory.
    pub directory: PathBuf,
    /// The agent, while it runs.
    pub agent: Option<Owned>,
    /// Where it serves HTTP. That stays the same over a restart.
    pub address: String,
    shell: Owned,
    started: usize,
}

impl Site {
    /// Starts the shell, in which `ballast` finds this site's agent.
    pub fn new(ballast: &Path, directory: &Path) -> Result<Self> {
        let path = format!("{}:{}", ballast.with_file_name("").display(), std::env::var("PATH")?);
        let mut shell = Command::new("bash");
        shell
            .current_dir(directory)
            .envs(mpi::ENVIRONMENT)
            .env("PATH", path)
            .env_remove("SUDO_UID");
        let shell = Owned::spawn(
            shell.env("BALLAST_SOCKET", directory.join("agent.sock")).stdin(Stdio::piped()),
        )?;
        fs::write(directory.join("agent.toml"), "")?;
        Ok(Self {
            ballast: ballast.into(),
            directory: directory.into(),
            agent: None,
            address: "127.0.0.1:0".into(),
            shell,
            started: 0,
        })
    }

    /// Starts the agent with the configuration in `agent.toml`, and waits until it serves.
    pub fn start_agent(&mut self) -> Result<()> {
        self.start_agent_for(self.shell.0.id())
    }

    /// The same, for the descendants of `root` in place of the shell's.
    pub fn start_agent_for(&mut self, root: u32) -> Result<()> {
        let mut command = Command::new(&self.ballast);
        command.args([
            "agent",
            "--config=agent.toml",
            "--socket=agent.sock",
            "--state-dir=state",
            "--listen",
            &self.address,
        ]);
        command.args(["--only-tree", &root.to_string()]).current_dir(&self.directory);
        let mut agent =
            Owned::spawn(command.stderr(File::create(self.directory.join("agent.log"))?))?;
        let address = |log: String| {
            Some(log.split_once("serving http://")?.1.split_once("/metrics")?.0.to_owned())
        };
        let found = eventually("the agent", || {
            address(self.log()).map(Some).or(agent.0.try_wait().ok()?.map(|_| None))
        })?;
        self.address = found.with_context(|| format!("the agent did not start: {}", self.log()))?;
        self.agent = Some(agent);
        Ok(())
    }

    /// What the agent has logged since it was last started.
    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.join("agent.log")).unwrap_or_default()
    }

    /// The agent's /metrics.
    pub fn metrics(&self) -> Result<String> {
        let (status, page) = get(&self.address, "/metrics", "")?;
        ensure!(status == 200, "/metrics answered {status}");
        Ok(page)
    }

    /// Starts a script in the watched tree, and gives the number to wait for.
    pub fn start(&mut self, script: &str) -> Result<usize> {
        self.started += 1;
        let n = self.started;
        fs::write(self.directory.join(format!("{n}.sh")), script)?;
        let line = format!("(bash {n}.sh </dev/null >{n}.out 2>{n}.err; echo $? >{n}.status) &\n");
        self.shell
            .0
            .stdin
            .as_ref()
            .context("the shell has no input")?
            .write_all(line.as_bytes())?;
        Ok(n)
    }

    /// Waits for a script, and gives its status, standard output and standard error.
    pub fn wait(&self, number: usize) -> Result<(i32, String, String)> {
        let read =
            |extension| fs::read_to_string(self.directory.join(format!("{number}.{extension}")));
        let status = eventually("a script to end", || read("status").ok()?.trim().parse().ok())?;
        Ok((status, read("out")?, read("err")?))
    }

    /// Runs a script that must succeed, and gives its standard output.
    pub fn run(&mut self, script: &str) -> Result<String> {
        let number = self.start(script)?;
        let (status, stdout, stderr) = self.wait(number)?;
        ensure!(status == 0, "{script} exited with {status}:\n{stdout}{stderr}");
        Ok(stdout)
    }
}
