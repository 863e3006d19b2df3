//! Who a process is: its user, its place in a world and a job, and the `ballast run` that it is under.
//!
//! Only the user id carries authority. It comes from the kernel; the rest are labels.

use super::{
    launcher::{Environment, Seat, ancestors, digest},
    slurm::Allocation,
};
use crate::cpus::CpuSet;
use anyhow::Result;
use ballast_common::units::{Cpu, KernelPid, Pid};
use nix::unistd::User;
use procfs::process::Process;
use std::io::Read;

const MAX_COMMAND_BYTES: u64 = 1024;

/// Marks the processes of one `ballast run`, on whichever node they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunTag {
    /// Names the run.
    pub id: String,
    /// Whether it asks for call probes.
    pub exact: bool,
}

impl RunTag {
    /// The variable that carries the tag to the ranks.
    pub const VARIABLE: &str = "BALLAST_RUN";

    /// A new tag.
    pub fn new(exact: bool) -> Self {
        Self { id: digest(fastrand::u64(..)), exact }
    }

    /// The value of the variable.
    pub fn value(&self) -> String {
        format!("{}{}", self.id, if self.exact { ",exact" } else { "" })
    }

    fn from_environment(environment: &Environment) -> Option<Self> {
        let value = environment.get(Self::VARIABLE)?;
        let id = value.strip_suffix(",exact").unwrap_or(value);
        let plain = (1..=32).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        plain.then(|| Self { id: id.to_owned(), exact: id != value })
    }
}

/// Who a measured process is.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Its key in the kernel's maps.
    pub tgid: KernelPid,
    /// Its id.
    pub pid: Pid,
    /// Its real user.
    pub uid: u32,
    /// That user's name, or else the number.
    pub user: String,
    /// The file name of its program.
    pub program: String,
    /// The start of its command line.
    pub command: Vec<String>,
    /// Its place among its peers.
    pub seat: Seat,
    /// Its Slurm job.
    pub allocation: Option<Allocation>,
    /// The run that it belongs to.
    pub run: Option<RunTag>,
    /// The CPUs that its threads were on when it was found.
    pub first_cpus: CpuSet,
}

impl Identity {
    /// Reads it from /proc.
    pub fn read(process: &Process, tgid: KernelPid) -> Result<Self> {
        let environment = Environment::of(process);
        let uid = process.status()?.ruid;
        let program = process.exe()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut command = Vec::new();
        process.open_relative("cmdline")?.take(MAX_COMMAND_BYTES).read_to_end(&mut command)?;
        let cpus = process.tasks()?.filter_map(|task| task.ok()?.stat().ok()?.processor);
        // A launcher may give its ranks a clean environment.
        let inherited = || {
            let own =
                ancestors(process).take_while(|it| it.status().is_ok_and(|it| it.ruid == uid));
            own.map(|it| Environment::of(&it)).find_map(|it| RunTag::from_environment(&it))
        };
        Ok(Self {
            tgid,
            pid: Pid(process.pid.cast_unsigned()),
            uid,
            user: User::from_uid(uid.into())
                .ok()
                .flatten()
                .map_or(uid.to_string(), |user| user.name),
            program: program.trim_end_matches(" (deleted)").to_owned(),
            command: String::from_utf8_lossy(&command)
                .split_terminator('\0')
                .map(Into::into)
                .collect(),
            seat: Seat::of(process, &environment),
            allocation: Allocation::of(process, &environment),
            run: RunTag::from_environment(&environment).or_else(inherited),
            first_cpus: cpus.map(|cpu| Cpu(cpu.cast_unsigned())).collect(),
        })
    }

    /// The id of its job: Slurm's, or else one made from its world, the same on every node.
    pub fn job(&self) -> String {
        self.allocation
            .as_ref()
            .map_or_else(|| format!("mpi-{}", self.seat.world), |it| it.job.clone())
    }
}
