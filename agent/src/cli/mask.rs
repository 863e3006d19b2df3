//! `ballast mask`, and the giving of orders for every command that steers.

use super::output;
use crate::{
    control::{
        journal::Journal,
        order::{Rank, Setting},
        target::Target,
    },
    cpus::CpuSet,
    discover::{identity::Identity, scout},
    kernel::sched,
    report::words::plain,
};
use anyhow::Result;
use ballast_common::{
    client,
    order::{Enforcer, Line, Order, Outcome},
    units::{KernelPid, Pid},
    wire::Request,
};
use clap::{Subcommand, value_parser};
use itertools::Itertools;
use nix::unistd::Uid;
use procfs::process::Process;
use std::io::{self, Write};

fn pid_parser() -> impl clap::builder::TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(i32::MAX))
}

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is one, once")]
pub(super) enum MaskCommand {
    /// List your ranks and steered processes, with the CPUs that they run on and own
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the CPUs that a process runs on
    Get {
        #[arg(value_parser = pid_parser())]
        pid: u32,
    },
    /// Move every thread of a process to CPUS, which it then owns
    Set {
        #[arg(value_parser = pid_parser())]
        pid: u32,
        /// A list such as 0-3,8 or 0-15:2, or bits such as 0xf0 or 0b1100
        #[arg(allow_negative_numbers = true)]
        cpus: CpuSet,
        /// Take CPUs from their owners, who get them back when this process ends or is reset
        #[arg(long)]
        steal: bool,
        /// What holds the process to its mask
        #[arg(long, value_enum, default_value_t)]
        enforcer: Enforcer,
    },
    /// Give a process the masks that it started with
    Reset {
        #[arg(value_parser = pid_parser())]
        pid: u32,
    },
}

/// The rank that `process` is, if it is one.
pub(super) fn scouted(process: &Process) -> Option<Rank> {
    let pid = process.pid.cast_unsigned();
    let identity =
        scout::is_rank(process).then(|| Identity::read(process, KernelPid(pid)).ok())??;
    let target = Target::open(Pid(pid)).ok()?;
    target.origin();
    Some(Rank { identity: identity.into(), target: target.into() })
}

/// Carries an order out with no agent.
pub(super) fn carry_out(order: &Order) -> Result<Outcome> {
    let online = crate::control::cgroup::online()?;
    let matters = |process: &Process| match order {
        Order::List | Order::Place { .. } => true,
        // A rank that may run anywhere owns nothing.
        Order::Set { .. } => {
            sched::affinity(Pid(process.pid.cast_unsigned())).is_ok_and(|it| it != online)
        }
        _ => false,
    };
    let processes = procfs::process::all_processes()?.flatten().filter(matters);
    let ranks = processes.filter_map(|process| scouted(&process)).collect_vec();
    let uid = Uid::effective().as_raw();
    Setting { journal: &Journal::beside(&client::socket())?, uid, ranks: &ranks }.carry_out(order)
}

/// Has the agent carry an order out, or does it without one. Its notes go to standard error.
pub(super) fn give(order: &Order) -> Result<Vec<Line>> {
    let answer = client::ask_if_there(&Request::Steer(order.clone()))?;
    let Outcome { lines, notes } = answer.map_or_else(|| carry_out(order), Ok)?;
    for note in notes {
        let _ = writeln!(io::stderr(), "ballast: {}", plain(&note, 400));
    }
    Ok(lines)
}

pub(super) fn mask(command: MaskCommand) -> Result<()> {
    let order = match command {
        MaskCommand::List { json } => {
            let lines = give(&Order::List)?;
            let text =
                if json { serde_json::to_string_pretty(&lines)? + "\n" } else { table(&lines) };
            return output::print(text.as_bytes(), io::stdout().lock());
        }
        MaskCommand::Get { pid } => Order::Get(Pid(pid)),
        MaskCommand::Reset { pid } => Order::Reset(Pid(pid)),
        MaskCommand::Set { pid, cpus, steal, enforcer } => {
            Order::Set { pid: Pid(pid), cpus: cpus.into(), steal, enforcer }
        }
    };
    let text = give(&order)?.iter().map(|line| format!("{}\n", line.mask)).join("");
    output::print(text.as_bytes(), io::stdout().lock())
}

fn table(lines: &[Line]) -> String {
    let row = |[pid, job, rank, mask, owns, program, state]: [&str; 7]| {
        format!("{pid:>7} {job:<14} {rank:>4} {mask:<12} {owns:<12} {program:<15} {state}")
            .trim_end()
            .to_owned()
            + "\n"
    };
    let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
    let rows = lines.iter().sorted_by_key(|it| (&it.job, it.rank, it.pid)).map(|line| {
        let held = line.enforcer.map(|it| format!("{it:?}, was {}", line.start).to_lowercase());
        let lost = (!line.lost.is_empty()).then(|| format!("{} stolen", line.lost));
        let flags = [
            (line.lends, if line.in_kernel { "lends by sched_ext" } else { "lends" }),
            (line.borrows, "borrows"),
            (line.cooperates, "cooperates"),
        ]
        .into_iter()
        .filter(|it| it.0);
        row([
            &line.pid.to_string(),
            &or_dash(plain(line.job.as_deref().unwrap_or_default(), 40)),
            &or_dash(line.rank.iter().join("")),
            &line.mask.to_string(),
            &or_dash(line.owns.to_string()),
            &plain(&line.program, 32),
            &held.into_iter().chain(lost).chain(flags.map(|it| it.1.into())).join("; "),
        ])
    });
    row(["PID", "JOB", "RANK", "MASK", "OWNS", "PROGRAM", "STEERING"]) + &rows.collect::<String>()
}
