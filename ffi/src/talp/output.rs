//! The summary at the end of a run: text on standard error, or the file that `--talp-output-file` names.

use crate::{options::Options, say, system, warn};
use ballast_common::talp::{self, Process, Region};
use itertools::Itertools;
use serde_json::Value;
use std::{
    error::Error,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

const JOB_IDS: [&str; 6] =
    ["SLURM_JOB_ID", "SLURM_JOBID", "FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID"];

/// Scripts read these lines, so their labels are DLB's.
fn block(title: &str, rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let rows = rows.into_iter().map(|(label, value)| format!("### {label:<42}{value}"));
    [format!("{:#^58}", format!(" {title} "))].into_iter().chain(rows).join("\n")
}

/// A name must not end its line, or steer a terminal.
fn plain(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}

pub(super) fn process(
    name: &str,
    Process { rank, pid, host, cpuset, times, .. }: &Process,
) -> String {
    block(
        "Monitoring Region Summary",
        [
            ("Name:", plain(name)),
            ("Process:", format!("{pid} ({})", plain(host))),
            ("Rank:", rank.to_string()),
            ("CpuSet:", cpuset.clone()),
            ("Elapsed Time:", format!("{} ns", times.elapsed_ns)),
            ("Useful time:", format!("{} ns", times.useful_ns)),
            ("Not useful MPI:", format!("{} ns", times.mpi_ns)),
            ("Number of MPI calls:", times.calls.to_string()),
        ],
    )
}

fn efficiencies(Region { name, whole, .. }: &Region) -> String {
    let figures = whole.efficiency.into_iter().flat_map(|pop| {
        [
            ("Parallel efficiency:", pop.parallel_efficiency),
            (" - MPI Parallel efficiency:", pop.parallel_efficiency),
            ("    - Communication efficiency:", pop.communication_efficiency),
            ("    - Load Balance:", pop.load_balance),
            ("       - In:", pop.load_balance_in),
            ("       - Out:", pop.load_balance_out),
        ]
    });
    let heading = [
        ("Name:", plain(name)),
        ("Elapsed Time:", format!("{:.6} s", whole.times.elapsed_ns.seconds())),
    ];
    block(
        "Monitoring Region POP Metrics",
        heading.into_iter().chain(figures.map(|(label, it)| (label, format!("{it:.2}")))),
    )
}

/// Which parts are wanted: the efficiencies, and each process's times.
type Parts = [bool; 2];

fn text(regions: &[Region], [pop, each]: Parts) -> String {
    let processes = regions
        .iter()
        .filter(|_| each)
        .flat_map(|region| region.processes.iter().map(|it| process(&region.name, it)));
    regions.iter().filter(|_| pop).map(efficiencies).chain(processes).join("\n")
}

/// `pattern` with the host, the process and the job in the place of `%h`, `%p` and `%j`.
fn expand(pattern: &str) -> PathBuf {
    let job = JOB_IDS.iter().find_map(|name| std::env::var(name).ok()).unwrap_or("%j".into());
    let pid = system::pid().to_string();
    pattern
        .split("%%")
        .map(|it| it.replace("%h", &system::host()).replace("%p", &pid).replace("%j", &job))
        .join("%")
        .into()
}

/// Adds rows to a table. `rows` have each region's name, and its keys.
fn append<'a>(
    path: &Path,
    rows: impl Iterator<Item = (&'a String, &'a Value)>,
) -> Result<(), Box<dyn Error>> {
    let mut file = File::options().append(true).create(true).open(path)?;
    let mut table = csv::Writer::from_writer(Vec::new());
    for (index, (name, keys)) in
        rows.filter_map(|(name, keys)| Some((name, keys.as_object()?))).enumerate()
    {
        if index == 0 && file.metadata()?.len() == 0 {
            table.write_record(["name"].into_iter().chain(keys.keys().map(String::as_str)))?;
        }
        let cells = keys
            .values()
            .map(|it| it.as_str().map_or_else(|| it.as_number().iter().join(""), talp::cell));
        table.write_record([talp::cell(name)].into_iter().chain(cells))?;
    }
    Ok(file.write_all(&table.into_inner()?)?)
}

fn write(path: &Path, regions: &[Region], parts: Parts) -> Result<(), Box<dyn Error>> {
    fs::create_dir_all(path.with_file_name(""))?;
    let timestamp = &jiff::Zoned::now().strftime("%Y-%m-%dT%H:%M:%S").to_string();
    let mut file = serde_json::to_value(talp::File { regions, timestamp })?;
    let all = |key: &str| file[key].as_object().into_iter().flatten();
    match path.extension().and_then(|it| it.to_str()).map(str::to_ascii_lowercase).as_deref() {
        Some("json") => {
            file.as_object_mut()
                .into_iter()
                .for_each(|it| it.retain(|key, _| key != "Process" || parts[1]));
            Ok(fs::write(path, format!("{file:#}\n"))?)
        }
        Some("csv") => {
            let stem = path.with_extension("");
            let named = |part| {
                if parts == [true; 2] {
                    format!("{}-{part}.csv", stem.display()).into()
                } else {
                    path.to_owned()
                }
            };
            let processes = all("Process").flat_map(|(name, list)| {
                list.as_array().into_iter().flatten().map(move |it| (name, it))
            });
            parts[0].then(|| append(&named("pop"), all("Application"))).transpose()?;
            parts[1].then(|| append(&named("process"), processes)).transpose().map(drop)
        }
        _ => Ok(fs::write(path, text(regions, parts) + "\n")?),
    }
}

pub(super) fn deliver(regions: &[Region], options: &Options) {
    let parts = ["pop-metrics", "process"]
        .map(|part| ["all", part].iter().any(|it| options.lists("talp-summary", it)));
    let pattern = options.text("talp-output-file");
    if parts == [false; 2] {
        return;
    } else if pattern.is_empty() {
        return say(text(regions, parts));
    }
    let partial = options
        .is_on("talp-partial-output")
        .then(|| format!("{}_%h_%p.partial.json", Path::new(pattern).with_extension("").display()));
    let path = expand(partial.as_deref().unwrap_or(pattern));
    if let Err(error) = write(&path, regions, parts) {
        warn(format_args!("cannot write {}: {error}", path.display()));
        say(text(regions, parts));
    }
}
