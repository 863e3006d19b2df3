//! Which Slurm job a process is in, and how many CPUs that job has on this node.
//!
//! | cgroups | Path |
//! |---|---|
//! | v1 | `slurm/uid_U/job_J/step_S` |
//! | v2 | `slurmstepd.scope/job_J/step_S/user/task_T` |
//! | v2 from Slurm 26.05 | `slurmstepd.scope/SLUID/step_S/user/task_T` |
//!
//! Where Slurm uses no cgroups, the environment gives the same labels.

use super::{launcher::Environment, proc};
use crate::cpus::CpuSet;
use procfs::process::Process;
use std::{fs, path::Path};

const CGROUPS: &str = "/sys/fs/cgroup";

/// A Slurm job, as one node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The job's id. Array tasks have their own, and a requeued job keeps its.
    pub job: String,
    /// Its CPUs on this node.
    pub cpus: Option<u32>,
}

/// The part of a cgroup path that names a job.
#[derive(Debug, PartialEq, Eq)]
struct JobPath<'a> {
    /// Up to and including the job's directory.
    job: &'a str,
    /// `job_J` or the SLUID.
    name: &'a str,
    step: &'a str,
}

fn is_number(text: &str) -> bool {
    text.parse::<u32>().is_ok_and(|number| number.to_string() == text)
}

fn job_path(path: &str) -> Option<JobPath<'_>> {
    let (job, rest) = path.split_once("/step_")?;
    let (above, name) = job.rsplit_once('/')?;
    let is_sluid = name.len() == 14
        && name.starts_with('s')
        && name.bytes().all(|it| it.is_ascii_alphanumeric());
    let is_job = is_sluid || name.strip_prefix("job_").is_some_and(is_number);
    (is_job && above.contains("slurm")).then_some(JobPath {
        job,
        name,
        step: rest.split('/').next()?,
    })
}

/// Whether a cgroup is a Slurm job's, or below one.
pub fn is_within_job(cgroup: &Path) -> bool {
    job_path(&format!("{}/step_0", cgroup.display())).is_some()
}

/// A SLUID does not hold the job id. The step's slurmstepd calls itself `slurmstepd: [JOB.STEP]`.
fn id_from_stepd(path: &JobPath) -> Option<String> {
    let processes =
        fs::read_to_string(format!("{CGROUPS}{}/step_{}/slurm/cgroup.procs", path.job, path.step))
            .ok()?;
    processes.lines().find_map(|pid| {
        let title = Process::new(pid.parse().ok()?).ok()?.cmdline().ok()?.join(" ");
        let (id, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
        is_number(id).then(|| id.to_owned())
    })
}

/// The CPUs of the job's own cpuset. Without one, the controller would give all of the node's.
fn cpus_of(path: &JobPath) -> Option<u32> {
    let list = [CGROUPS.into(), Path::new(CGROUPS).join("cpuset")].iter().find_map(|root| {
        fs::read_to_string(format!("{}{}/cpuset.cpus", root.display(), path.job)).ok()
    })?;
    u32::try_from(CpuSet::try_from(list.trim().to_owned()).ok()?.len())
        .ok()
        .filter(|cpus| *cpus > 0)
}

impl Allocation {
    /// The job that `process` is in, if any.
    pub fn of(process: &Process, environment: &Environment) -> Option<Self> {
        let cgroups = proc::cgroups(process).map(|it| it.0).unwrap_or_default();
        let path = cgroups.iter().find_map(|cgroup| job_path(&cgroup.pathname));
        let stated = |name| environment.get(name).filter(|value| is_number(value));
        let known = path.as_ref().and_then(|it| {
            it.name.strip_prefix("job_").map(Into::into).or_else(|| id_from_stepd(it))
        });
        let job = known
            .or(stated("SLURM_JOB_ID").map(Into::into))
            .or(path.as_ref().map(|it| it.name.into()))?;
        let cpus =
            path.as_ref().and_then(cpus_of).or_else(|| stated("SLURM_CPUS_ON_NODE")?.parse().ok());
        Some(Self { job, cpus })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_names_its_job() {
        for (job, name, step) in [
            ("/slurm/uid_1000/job_42", "job_42", "0"),
            ("/slurm_n1/uid_1000/job_42", "job_42", "batch"),
            ("/system.slice/n1_slurmstepd.scope/job_42", "job_42", "extern"),
            ("/system.slice/slurmstepd.scope/s5K1KKYAYG5D00", "s5K1KKYAYG5D00", "3"),
        ] {
            for below in ["", "/user/task_special"] {
                assert_eq!(
                    job_path(&format!("{job}/step_{step}{below}")),
                    Some(JobPath { job, name, step })
                );
            }
        }
        for other in [
            "/",
            "/user.slice/job_42/step_0",
            "/slurm/job_x/step_0",
            "/system.slice/slurmd.service",
        ] {
            assert_eq!(job_path(other), None);
        }
    }
}
