//! `ballast doctor`: tries each thing that Ballast needs, and says how to get what is missing.
//!
//! A line begins with `ok`, with `no`, or with `--` where Ballast has another way, which the line names.

use super::preload;
use crate::{
    control::{fence::Fence, target::Target},
    discover::survey::Surveyor,
    kernel::{
        features,
        hold::Hold,
        probe_cost,
        programs::Programs,
        sched::{Class, SELF},
        sched_ext,
    },
};
use anstyle::AnsiColor;
use anyhow::{Context, Result, ensure};
use ballast_common::{
    client,
    units::{KernelPid, Pid},
    wire::{Request, Welcome},
};
use std::{
    fmt::Display,
    process::{Command, ExitCode, Stdio},
    sync::Arc,
    thread,
};

#[derive(Default)]
struct Findings {
    failed: bool,
}

impl Findings {
    /// Prints one line. `result` is what was found, or the error; `fix` says what follows from that.
    fn show(&mut self, what: &str, result: Result<String>, fix: &str) -> bool {
        let works = result.is_ok();
        let (mark, colour, text) = match result {
            Ok(found) => ("ok", AnsiColor::Green, found),
            Err(error) => ("no", AnsiColor::Red, format!("{error:#}\n{:24}{fix}", "")),
        };
        let style = colour.on_default();
        anstream::println!("{style}{mark}{style:#}  {what:<20}{text}");
        self.failed |= !works;
        works
    }
}

/// Prints what Ballast does in place of something that is missing.
fn fallback(what: &str, text: impl Display) {
    anstream::println!("--  {what:<20}{text}");
}

pub(super) fn doctor() -> ExitCode {
    let mut findings = Findings::default();
    if let Err(error) = features::require_processor() {
        let fix = "`ballast run` measures through libdlb_mpi.so here. There is no agent, --module or --borrow.";
        findings.show("Processor", Err(error), fix);
        return ExitCode::FAILURE;
    }
    match client::ask_if_there::<Welcome>(&Request::Hello).transpose() {
        None => fallback("Agent", "none is running, so `ballast run` needs all that follows"),
        Some(answer) => {
            let found = answer.and_then(|Welcome { version, watches_caller, permissions }| {
                ensure!(watches_caller, "it does not watch this process");
                Ok(format!("version {version}; it allows you {}", serde_json::json!(permissions)))
            });
            let fix = "Without it, `ballast run` needs all that follows.";
            if findings.show("Agent", found, fix) && features::require_privilege().is_err() {
                return ExitCode::SUCCESS;
            }
        }
    }
    let privilege =
        features::require_privilege().map(|()| "may load programs and read other processes".into());
    let privileged = findings.show(
        "Privilege",
        privilege,
        "In a container, the capabilities must be granted to it.",
    );
    if !privileged {
        explain_preloading();
    }
    let btf = features::read_btf().map(|_| "the kernel describes its types".into());
    let described = findings.show(
        "BTF",
        btf,
        "Debian 11, Ubuntu 20.10, RHEL 8.2, SLES 15 SP4 and later have it.",
    );
    if privileged && described {
        let own = Pid(std::process::id());
        let loaded = Programs::load(Some(own), 1)
            .and_then(|mut it| it.watch_scheduler([KernelPid(0)].into_iter()).map(|()| it));
        let fix = "Ballast needs Linux 5.10 or later with CONFIG_BPF_EVENTS, and no lockdown or seccomp filter on bpf(2).";
        match loaded {
            Ok(programs) => {
                findings.show(
                    "Kernel programs",
                    Ok(format!("attached; new code is seen {}", programs.code_hook)),
                    fix,
                );
                try_features(&mut findings, &programs, own);
            }
            Err(error) => drop(findings.show("Kernel programs", Err(error), fix)),
        }
    } else {
        anstream::println!(
            "    The kernel programs, sampling and probes cannot be tried until that is fixed."
        );
    }
    if findings.failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn try_features(findings: &mut Findings, programs: &Programs, own: Pid) {
    let sampling = programs
        .samplers
        .cost()
        .map(|cost| format!("a sample costs about {:.1} µs here", cost.seconds() * 1e6));
    let fix = "Allow perf_event_open(2): see kernel.perf_event_paranoid and seccomp. Until then, use --exact.";
    findings.show("Sampling", sampling, fix);

    let files = Surveyor::new(own)
        .and_then(|mut it| it.survey(&Arc::default(), |_| true))
        .and_then(|found| {
            ensure!(
                found.iter().any(|it| it.distance.is_some()),
                "cannot read files through /proc/{own}/map_files"
            );
            Ok("mapped files can be read through /proc".into())
        });
    findings.show("Finding MPI", files, "Mount /proc for this pid namespace.");

    let probes = probe_cost::measure(&programs.prober).map(|(cost, _)| {
        let micros = (cost.entry + cost.exit).seconds() * 1e6;
        format!("by {}; --exact costs about {micros:.1} µs a call here", programs.prober.method())
    });
    let fix = "The kernel needs CONFIG_UPROBE_EVENTS. Until then, windows are estimated and --exact is refused.";
    if findings.show("Probes", probes, fix) && programs.prober.method() != "uprobe_multi" {
        fallback(
            "Sets of probes",
            "this kernel has no uprobe_multi that covers all of a process's threads, so they are defined in tracefs",
        );
    }

    let fix = "See kernel.yama.ptrace_scope. Until then, --exact may miss a rank's first calls, and says so.";
    findings.show("Holding a rank", try_hold(), fix);

    let fix = "See RLIMIT_RTPRIO and cpu.rt_runtime_us. Until then, --lend declines.";
    findings.show("Lending", try_lending(), fix);
    explain_scheduler();
    // A rank's cgroup can differ from this one, and `mask set` speaks for each.
    if let Err(error) = Target::open(own).and_then(|it| Fence::plan(&it)) {
        fallback(
            "Cpusets",
            format!(
                "{error:#}, so `mask set` holds a process of this cgroup by affinity, which it can undo"
            ),
        );
    }

    // Most kernels lack it, and lending works without it.
    if let Err(absence) = sched_ext::require() {
        return fallback("sched_ext", format!("{absence}, so --lend uses the stock scheduler"));
    }
    let accepted = programs.sched_ext.prepare().map(|()| match sched_ext::require_vacancy() {
        Ok(()) => "the kernel accepts Ballast's scheduler".into(),
        Err(rival) => format!("the kernel accepts Ballast's scheduler, but {rival}"),
    });
    findings.show(
        "sched_ext",
        accepted,
        "Ballast's scheduler needs Linux 6.16 or later. Until then, --lend uses the stock one.",
    );
}

fn try_lending() -> Result<String> {
    let urgent = thread::scope(|scope| crate::join(scope.spawn(|| Class::URGENT.give(SELF, 1))));
    urgent.context("a thread cannot have real-time priority")?;
    Ok("waits can be made to give way".into())
}

fn explain_scheduler() {
    let found = features::fair_scheduler();
    if !found.yielding_gives_way {
        fallback(
            "Yielding",
            "this scheduler is not EEVDF, so --lend puts every waiter in SCHED_IDLE, which needs the agent or root and gains less from short steps",
        );
    } else if !found.has_short_slices {
        fallback(
            "Short slices",
            "this scheduler has none, so under --lend a waiter that yields may notice its message later",
        );
    }
}

fn explain_preloading() {
    let text = if preload::library().is_some() {
        "`ballast run` preloads libdlb_mpi.so instead, which costs time in each MPI call. There is no --module, --rebalance or --borrow"
    } else {
        "`ballast run` would preload libdlb_mpi.so instead, but that is not installed beside ballast"
    };
    fallback("Without privilege", text);
}

fn try_hold() -> Result<String> {
    let mut child =
        Command::new("cat").stdin(Stdio::piped()).spawn().context("cannot start cat")?;
    let held = Hold::new(Pid(child.id())).map(drop);
    child.wait()?;
    held.map(|()| "ptrace can pause a starting rank for --exact".into())
}
