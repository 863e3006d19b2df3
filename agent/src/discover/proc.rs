//! Reads those files of /proc that hold names which a user has chosen.
//!
//! The kernel gives names as bytes, and cuts a program's at the 15th, even within a character:
//! `TASK_COMM_LEN`, `proc_pid_comm(5)`. procfs's own readers refuse a whole file for one such name.

use procfs::{
    FromBufRead, ProcResult, ProcessCGroups,
    process::{MemoryMaps, Process, Status},
};
use std::io::Read;

fn text(process: &Process, file: &str, most_bytes: u64) -> ProcResult<String> {
    let mut bytes = Vec::new();
    process.open_relative(file)?.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
}

fn parse<T: FromBufRead>(process: &Process, file: &str) -> ProcResult<T> {
    T::from_buf_read(text(process, file, u64::MAX)?.as_bytes())
}

/// Its ids, signals and capabilities.
pub fn status(process: &Process) -> ProcResult<Status> {
    parse(process, "status")
}

/// Its mappings. A path here is for show: files are opened through `map_files`.
pub fn maps(process: &Process) -> ProcResult<MemoryMaps> {
    parse(process, "maps")
}

/// Its cgroup in each hierarchy.
pub fn cgroups(process: &Process) -> ProcResult<ProcessCGroups> {
    parse(process, "cgroup")
}

/// The words in the first `most_bytes` of its command line.
pub fn command(process: &Process, most_bytes: u64) -> ProcResult<Vec<String>> {
    Ok(text(process, "cmdline", most_bytes)?.split_terminator('\0').map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use crate::discover::{identity::Identity, survey::Surveyor};
    use ballast_common::units::{KernelPid, Pid};
    use std::{
        ffi::OsStr,
        io::{Read, Write},
        os::unix::ffi::OsStrExt,
        process::{Command, Stdio},
        sync::Arc,
    };

    #[test]
    fn a_program_is_read_whatever_bytes_its_name_has() {
        let directory = tempfile::tempdir().unwrap();
        // The first is cut within its eighth letter, and the second is Latin-1.
        for name in ["симуляция".as_bytes(), b"d\xe9bit"] {
            let program = directory.path().join(OsStr::from_bytes(name));
            // A copy that this process wrote could still be open in another test's fork.
            assert!(Command::new("cp").arg("/bin/cat").arg(&program).status().unwrap().success());
            let mut child =
                Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

            let mut surveyor = Surveyor::new(Pid(child.id())).unwrap();
            let identity = Identity::read(&surveyor.process, KernelPid(0));
            let mappings = surveyor.survey(&Arc::default(), |_| true);
            child.wait().unwrap();
            let shown = String::from_utf8_lossy(name);
            assert_eq!(identity.unwrap().program, shown);
            assert!(mappings.unwrap().iter().any(|it| it.file_name.as_deref() == Some(&shown)));
        }
    }
}
