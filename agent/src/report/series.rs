//! Every Prometheus series that the agent exports, described once. `docs/metrics.md` lists them.
//!
//! A name that ends in `_total` is a counter's, and any other a gauge's.

/// A family of series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    /// Its name.
    pub name: &'static str,
    /// What it means.
    pub help: &'static str,
}

macro_rules! series {
    ($($constant:ident $name:literal $help:literal)*) => {
        $(#[doc = $help] pub const $constant: Series = Series { name: concat!("ballast_", $name), help: $help };)*
        #[cfg(test)]
        const ALL: &[Series] = &[$($constant),*];
    };
}

series! {
    USEFUL "world_useful_seconds_total" "Useful time, over the threads that call MPI and their OpenMP teams."
    MPI "world_mpi_seconds_total" "Time inside MPI."
    SERIAL "world_omp_serial_seconds_total" "Time in which OpenMP threads idled while serial code ran."
    IMBALANCE "world_omp_imbalance_seconds_total" "Time in which they waited for one another."
    SCHEDULING "world_omp_scheduling_seconds_total" "Time in the OpenMP runtime's own work."
    OFFLOAD "world_offload_seconds_total" "Time inside CUDA, HIP or Level Zero."
    UNKNOWN "world_unknown_seconds_total" "Time that could not be classified."
    PREEMPTED "world_preempted_seconds_total" "Of all that time, the part spent waiting for a CPU."
    ASLEEP "world_asleep_seconds_total" "Of the useful time, the part spent asleep."
    LENT "world_lent_seconds_total" "Under lending, the time that other ranks and jobs ran on these ranks' CPUs."
    BORROWED "world_borrowed_seconds_total" "Under lending, the time that these ranks ran on others' CPUs."
    ERROR "world_error_seconds" "The sampling error of the useful and the MPI time, at 99% confidence."
    BUSIEST "world_busiest_rank_ratio" "The share outside MPI of the busiest rank on this node."
    RANKS "world_ranks" "Ranks that are measured on this node."
    OWNED "world_owned_cpus" "Under lending, the CPUs that those ranks own."
    SIZE "world_size_ranks" "Ranks on all nodes, if the launcher says."
    FINALIZED "world_finalize_time_seconds" "When the last rank on this node reached Finalize, in Unix time."
    RUNNING "job_running" "1 until every rank on this node has reached Finalize or ended."
    START "job_start_time_seconds" "When the first window on this node opened, in Unix time."
    PARTIAL "job_partial" "1 if a part of a rank's life was missed, as when the agent started after it."
    ALLOCATED "job_allocated_cpus" "CPUs that Slurm gave the job on this node."
    CPU "job_cpu_seconds_total" "CPU time of all threads of the ranks."
    BY_KIND "job_mpi_seconds_total" "MPI time by the kind of call."
    REGION_USEFUL "job_region_useful_seconds_total" "Time outside MPI, in a region that the program names through the DLB library."
    REGION_MPI "job_region_mpi_seconds_total" "Time inside MPI, in such a region."
    RANK_USEFUL "rank_useful_seconds_total" "One rank's time outside MPI."
    RANK_MPI "rank_mpi_seconds_total" "One rank's time inside MPI."
    AGENT "agent_info" "The agent's version."
    AGENT_CPU "agent_cpu_seconds_total" "CPU time of the agent's own process."
    AGENT_MEMORY "agent_resident_bytes" "Memory of the agent's own process."
    AGENT_FDS "agent_open_descriptors" "File descriptors that the agent holds."
    AGENT_PROCESSES "agent_processes" "Processes that are being measured."
    AGENT_THREADS "agent_threads" "Threads that are being measured."
    AGENT_ENTRIES "agent_map_entries" "Entries that the kernel holds for them."
    AGENT_DROPPED "agent_dropped_total" "What the agent had no room for, or failed at."
}

/// The `world` label of the worlds that a job has beyond those with series of their own.
pub const REST: &str = "rest";

/// The values of the `kind` label: how a function's name begins, after `MPI_` and any `I`.
const KINDS: [(&str, &[&str]); 4] = [
    (
        "collective",
        &["all", "barrier", "bcast", "exscan", "gather", "neighbor", "reduce", "scan", "scatter"],
    ),
    (
        "point_to_point",
        &[
            "bsend", "mprobe", "mrecv", "parrived", "pready", "precv", "probe", "psend", "recv",
            "rsend", "send", "ssend", "start", "test", "wait",
        ],
    ),
    (
        "one_sided",
        &[
            "accumulate",
            "compare_and",
            "fetch_and",
            "get_accumulate",
            "put",
            "raccumulate",
            "rget",
            "rput",
            "win_",
        ],
    ),
    ("io", &["file_"]),
];

/// The kind of call that an MPI function is.
pub fn kind_of(function: &str) -> &'static str {
    let name = function.split_once('_').map_or("", |(_, name)| name).to_ascii_lowercase();
    let name = if name == "get" { "put" } else { name.strip_prefix('i').unwrap_or(&name) };
    let is_of = |starts: &[&str]| {
        starts.iter().any(|start| name.starts_with(start))
            && !["alloc_mem", "reduce_local"].contains(&name)
    };
    KINDS.iter().find(|(_, starts)| is_of(starts)).map_or("other", |(kind, _)| kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_fall_into_kinds() {
        let functions = [
            "MPI_Iallreduce",
            "MPI_Waitall",
            "MPI_Get",
            "MPI_File_read",
            "MPI_Alloc_mem",
            "MPI_Get_count",
            "(x)",
        ];
        assert_eq!(
            functions.map(kind_of),
            ["collective", "point_to_point", "one_sided", "io", "other", "other", "other"]
        );
    }

    #[test]
    fn partitions_are_point_to_point_and_a_local_reduction_is_no_collective() {
        let functions = ["MPI_Pready_range", "MPI_Parrived", "MPI_Reduce_local"];
        assert_eq!(functions.map(kind_of), ["point_to_point", "point_to_point", "other"]);
    }

    #[test]
    fn the_manual_lists_every_series_with_its_help() {
        let manual = include_str!("../../../docs/metrics.md");
        for Series { name, help } in ALL {
            assert!(manual.contains(&format!("| `{name}` | {help} |")), "{name}");
        }
    }
}
