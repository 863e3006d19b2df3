//! `ballast doctor`: tries each thing that Ballast needs, and says how to get what is missing.

use crate::{
    control::lending::terms::yielding_gives_way,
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

pub(super) fn doctor() -> ExitCode {
    let mut findings = Findings::default();
    if let Err(error) = features::require_processor() {
        let fix = "`ballast run` measures through libdlb_mpi.so here. There is no agent, --module or --borrow.";
        findings.show("Processor", Err(error), fix);
        return ExitCode::FAILURE;
    }
    match client::ask_if_there::<Welcome>(&Request::Hello).transpose() {
        None => anstream::println!(
            "--  {:<20}none is running, so `ballast run` needs all that follows",
            "Agent"
        ),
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
    findings.show("Probes", probes, fix);

    let fix = "See kernel.yama.ptrace_scope. Until then, --exact may miss a rank's first calls, and says so.";
    findings.show("Holding a rank", try_hold(), fix);

    let fix = "See RLIMIT_RTPRIO and cpu.rt_runtime_us. Until then, --lend declines.";
    findings.show("Lending", try_lending(), fix);

    // Most kernels lack it, and lending works without it.
    if let Err(absence) = sched_ext::require() {
        return anstream::println!(
            "--  {:<20}{absence}, so --lend uses the stock scheduler",
            "sched_ext"
        );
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
    let yielding =
        if yielding_gives_way() { "gives way" } else { "does not give way before Linux 6.6" };
    Ok(format!("waits can be made to give way; yielding {yielding}"))
}

fn try_hold() -> Result<String> {
    let mut child =
        Command::new("cat").stdin(Stdio::piped()).spawn().context("cannot start cat")?;
    let held = Hold::new(Pid(child.id())).map(drop);
    child.wait()?;
    held.map(|()| "ptrace can pause a starting rank for --exact".into())
}
