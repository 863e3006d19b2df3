//! What can be told of a launch from its command line and environment, before it starts.

use crate::{
    discover::scout,
    kernel::child::{self, Credentials},
};
use std::{
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// Only the first so many words of a command are looked up as programs.
const MAX_WORDS: usize = 64;

/// Reads a variable.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A command that is about to run.
pub(super) struct Launch<'a> {
    pub(super) words: Vec<&'a str>,
    pub(super) variable: Variables<'a>,
}

/// What an MPI program is linked with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Traits {
    pub(super) open_mp: bool,
    pub(super) pthreads: bool,
    pub(super) open_mpi: bool,
}

impl<'a> Launch<'a> {
    pub(super) fn new(command: &'a [OsString], variable: Variables<'a>) -> Self {
        Self { words: command.iter().filter_map(|word| word.to_str()).collect(), variable }
    }

    /// The launcher's own words: from its name up to the first program after it.
    fn options(&self) -> impl Iterator<Item = &'a str> + Clone {
        let is_launcher = |word: &str| {
            let name = word.rsplit('/').next().unwrap_or_default();
            ["mpirun", "mpiexec", "orterun", "srun"].iter().any(|it| name.starts_with(it))
        };
        let words = self.words.iter().copied().skip_while(move |word| !is_launcher(word)).skip(1);
        words.take_while(|word| !word.contains(char::is_alphabetic) || which::which(word).is_err())
    }

    /// The value of the first of `flags` that the launcher is given, as `-n 4`, `-n4` or `--n=4`.
    fn option(&self, flags: &[&str]) -> Option<u32> {
        let words = self.options().zip(self.options().skip(1).chain([""]));
        words.into_iter().find_map(|(word, next)| {
            let mut rests = flags.iter().filter_map(|flag| word.strip_prefix(flag));
            rests.find_map(|rest| {
                if rest.is_empty() { next } else { rest.trim_start_matches('=') }.parse().ok()
            })
        })
    }

    /// The leading number of a variable, as in `4,2` or `4(x2)`.
    pub(super) fn number(&self, name: &str) -> Option<u32> {
        (self.variable)(name)?.split([',', '(']).next()?.trim().parse().ok().filter(|it| *it > 0)
    }

    /// Whether all ranks will be on this node.
    pub(super) fn is_local(&self) -> bool {
        let names_hosts = |word: &str| {
            let flag = word.trim_start_matches('-');
            word.starts_with('-')
                && (["H", "f"].contains(&flag)
                    || flag.starts_with("host")
                    || flag.starts_with("machine"))
        };
        let in_batch = ["SLURM_JOB_ID", "PBS_NODEFILE", "LSB_JOBID"]
            .iter()
            .any(|it| (self.variable)(it).is_some());
        !in_batch && !self.has_srun() && !self.options().any(names_hosts)
    }

    /// How many ranks a node will get, if that is said anywhere.
    pub(super) fn local_ranks(&self) -> Option<u32> {
        let all =
            self.option(&["-np", "--np", "-n", "--ntasks"]).filter(|_| !self.words.contains(&":"));
        let nodes = self.number("SLURM_JOB_NUM_NODES").or(self.is_local().then_some(1));
        self.option(&["--ntasks-per-node", "-ppn", "-npernode", "--npernode"])
            .or(all.zip(nodes).map(|(all, nodes)| all.div_ceil(nodes)))
            .or_else(|| self.number("SLURM_TASKS_PER_NODE"))
            .filter(|ranks| *ranks > 0)
    }

    /// How many CPUs each rank is given, if that is said anywhere.
    pub(super) fn cpus_each(&self) -> Option<u32> {
        let mapped = self.options().find_map(|word| {
            word.to_lowercase().split_once(":pe=")?.1.split(':').next()?.parse().ok()
        });
        let by_srun = self.has_srun().then(|| self.option(&["-c", "--cpus-per-task"]));
        mapped
            .or(by_srun.flatten())
            .or_else(|| self.number("SLURM_CPUS_PER_TASK"))
            .filter(|cpus| *cpus > 0)
    }

    /// Whether its ranks will share out the node's CPUs, and not get one core each.
    pub(super) fn spreads_ranks(&self, open_mpi: bool) -> bool {
        let after = |flag: &str| {
            self.options().skip_while(|word| word.trim_start_matches('-') != flag).nth(1)
        };
        let binding =
            after("bind-to").or(self.options().find_map(|word| word.strip_prefix("--bind-to=")));
        // Open MPI binds one or two ranks to cores, and more to sockets.
        let by_default =
            !self.has_srun() && (!open_mpi || self.local_ranks().is_some_and(|ranks| ranks > 2));
        binding.map_or(by_default, |it| !it.starts_with("core") && !it.starts_with("hwthread"))
    }

    fn has_srun(&self) -> bool {
        self.words.iter().any(|it| it.ends_with("srun"))
    }

    /// Whether Open MPI may start ranks over ssh, which passes on only the variables that it is told to.
    pub(super) fn may_use_ssh(&self) -> bool {
        !self.is_local() && !self.has_srun() && (self.variable)("SLURM_JOB_ID").is_none()
    }

    /// Whether the command itself gives the ranks this variable.
    pub(super) fn overrides(&self, name: &str) -> bool {
        let is_pair =
            self.words.windows(3).any(|it| ["-genv", "-env"].contains(&it[0]) && it[1] == name);
        is_pair || self.words.iter().any(|word| word.contains(&format!("{name}=")))
    }

    /// What the MPI programs among its words are linked with. `None` if there are none, as with a script.
    pub(super) fn traits(&self, user: Option<&Credentials>) -> Option<Traits> {
        let programs = self.words.iter().take(MAX_WORDS).filter_map(|word| which::which(word).ok());
        let traits = programs.filter(|path| is_elf(path)).filter_map(|path| traits_of(&path, user));
        traits.reduce(|a, b| Traits {
            open_mp: a.open_mp || b.open_mp,
            pthreads: a.pthreads || b.pthreads,
            open_mpi: a.open_mpi || b.open_mpi,
        })
    }
}

fn is_elf(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

/// The dynamic linker knows where libraries are. It runs with the job's rights, and runs none of them.
fn traits_of(program: &PathBuf, user: Option<&Credentials>) -> Option<Traits> {
    let mut linker = Command::new(cfg_select! {
        target_arch = "aarch64" => { "/lib/ld-linux-aarch64.so.1" }
        _ => { "/lib64/ld-linux-x86-64.so.2" }
    });
    child::inherit_present_state(&mut linker, user.cloned()).ok()?;
    let listed = linker.arg("--list").arg(program).stdin(Stdio::null()).output().ok()?.stdout;
    let listed = String::from_utf8_lossy(&listed);
    let has = |name| listed.lines().any(|line| line.trim_start().starts_with(name));
    has("libmpi").then(|| Traits {
        open_mp: listed.lines().map(str::trim_start).any(scout::is_open_mp),
        pthreads: scout::starts_threads(program),
        open_mpi: has("libopen-pal"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_says_how_many_ranks_and_cpus() {
        for (line, nodes, expected) in [
            ("mpirun -np 4 --map-by slot:PE=2 true -n 9", None, (Some(4), Some(2), true)),
            ("env A=1 /opt/mpiexec.hydra -n 6 -hosts a,b true", None, (None, None, false)),
            ("mpiexec -n 6 -ppn 3 -f nodes true", None, (Some(3), None, false)),
            ("srun -n8 -c4 true", Some("2"), (Some(4), Some(4), false)),
            (
                "srun --ntasks-per-node=3 --cpus-per-task 2 true",
                Some("2"),
                (Some(3), Some(2), false),
            ),
            ("mpirun -n 1 true : -n 2 true", None, (None, None, true)),
            ("sh -c true -n 5", None, (None, None, true)),
        ] {
            let variable =
                |name: &str| nodes.filter(|_| name == "SLURM_JOB_NUM_NODES").map(Into::into);
            let launch = Launch { words: line.split(' ').collect(), variable: &variable };
            assert_eq!(
                (launch.local_ranks(), launch.cpus_each(), launch.is_local()),
                expected,
                "{line}"
            );
        }
    }
}
