//! What a job says of its own time, to set beside what Ballast says.

use serde_json::Value;
use std::collections::BTreeMap;

/// The `name=value` words of each line of `output` that starts with `heading`.
pub fn lines<'a>(output: &'a str, heading: &str) -> Vec<BTreeMap<&'a str, &'a str>> {
    let lines = output.lines().filter_map(|line| line.strip_prefix(heading));
    lines.map(|line| line.split(' ').filter_map(|word| word.split_once('=')).collect()).collect()
}

/// The sum of one field over the ranks' `truth` lines.
pub fn sum(output: &str, field: &str) -> f64 {
    lines(output, "truth ").iter().filter_map(|line| line.get(field)?.parse::<f64>().ok()).sum()
}

/// The MPI share of all ranks' time, by their own timers.
pub fn mpi_share(output: &str) -> f64 {
    sum(output, "mpi") / sum(output, "elapsed")
}

/// The share of `Comm` in LAMMPS's timing table. It includes packing, which is no MPI time.
pub fn lammps_comm_share(output: &str) -> Option<f64> {
    let row = output.lines().find(|line| line.starts_with("Comm "))?;
    row.rsplit('|').next()?.trim().parse::<f64>().ok().map(|percent| percent / 100.0)
}

/// The MPI share in the summary of a job or a world, and the error that is stated for it.
pub fn reported_share(summary: &Value) -> Option<(f64, f64)> {
    let hybrid = summary["hybrid"].get("mpi_parallel_efficiency");
    let efficiency = hybrid.unwrap_or(&summary["efficiency"]["parallel_efficiency"]);
    Some((1.0 - efficiency["value"].as_f64()?, efficiency["error"].as_f64()?))
}

/// The number of MPI calls in a summary.
pub fn reported_calls(summary: &Value) -> f64 {
    let functions = summary["functions"].as_object().into_iter().flatten();
    functions.filter_map(|(_, function)| function["calls"].as_f64()).sum()
}
