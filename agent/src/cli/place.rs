//! `ballast place`: shows where a policy puts ranks, and moves a running job's there.

use super::{drawing, mask, output};
use crate::{
    control::{placement, topology::Topology},
    cpus::CpuSet,
    kernel::sched,
};
use anyhow::{Context, Result, ensure};
use ballast_common::{order::Order, units::RankId};
use clap::{Args, value_parser};
use std::{
    fmt::Write,
    io::{self, IsTerminal},
};

#[derive(Args)]
pub(super) struct PlaceArgs {
    /// scatter or bunch, either with :core, :numanode or :socket; linear, compact, spread, numa,
    /// alternate or distrib; a map such as 0,2-4:1:5; or mvapich, for what the MV2_ and MVP_
    /// variables say
    #[arg(long)]
    policy: String,
    /// Show the plan for N ranks on one node
    #[arg(long, short = 'n', value_name = "N", value_parser = value_parser!(u32).range(1..), required_unless_present = "job")]
    ranks: Option<u32>,
    /// Move the ranks that this running job has on this node
    #[arg(long, conflicts_with_all = ["ranks", "topology", "cpus"])]
    job: Option<String>,
    /// Threads in each rank [default: by MVAPICH's or OpenMP's variable, or 1]
    #[arg(long, value_name = "T", value_parser = value_parser!(u32).range(1..))]
    threads: Option<u32>,
    /// Plan for another machine: "package:2 core:4 pu:2", or a file from lstopo
    #[arg(long, value_name = "SYNTHETIC|FILE.xml")]
    topology: Option<String>,
    /// Use only these CPUs [default: the caller's own, or all those of --topology]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuSet>,
}

pub(super) fn place(args: &PlaceArgs) -> Result<()> {
    let choice = placement::resolve(&args.policy, &|name| std::env::var(name).ok())?;
    let policy = choice.context(
        "MVAPICH's ENABLE_AFFINITY or SUPPORT_DPM turns binding off: unset it, or name a policy",
    )?;
    let policy = policy.with_threads(args.threads);
    let Some(job) = args.job.clone() else {
        return show_plan(args, &policy, args.ranks.unwrap_or(1));
    };
    let lines = mask::give(&Order::Place { job, policy: policy.to_string() })?;
    let plan: Vec<_> =
        lines.into_iter().map(|line| (line.rank.unwrap_or_default(), line.mask)).collect();
    let topology = Topology::here()?;
    print(&topology, &topology.cpus(), &plan)
}

fn show_plan(args: &PlaceArgs, policy: &placement::Policy, ranks: u32) -> Result<()> {
    let topology = args.topology.as_deref().map_or_else(Topology::here, Topology::load)?;
    let online = topology.cpus();
    let allowed = match &args.cpus {
        Some(cpus) => {
            let absent = cpus - &online;
            ensure!(
                absent.is_empty(),
                "--cpus names {}, and the machine has only {} online",
                absent.named(),
                online.named()
            );
            cpus.clone()
        }
        None if args.topology.is_some() => online,
        None => sched::affinity(sched::SELF)
            .context("cannot read this process's affinity: give --cpus")?,
    };
    let masks = placement::place(&topology, &allowed, policy, ranks, 1)?;
    print(&topology, &allowed, &(0..).map(RankId).zip(masks).collect::<Vec<_>>())
}

/// Prints a line for each rank, and on a terminal the drawing too.
fn print(topology: &Topology, allowed: &CpuSet, plan: &[(RankId, CpuSet)]) -> Result<()> {
    let mut text = String::new();
    plan.iter().try_for_each(|(rank, mask)| writeln!(text, "{rank} {mask}"))?;
    if !io::stdout().is_terminal() {
        return output::print(text.as_bytes(), io::stdout().lock());
    }
    let columns = ratatui::crossterm::terminal::size().ok().filter(|(columns, _)| *columns > 0);
    let width = columns.map_or(80, |(columns, _)| columns.into());
    write!(text, "\n{}", drawing::draw(topology, allowed, plan, width))?;
    output::print(text.as_bytes(), anstream::stdout().lock())
}
