//! Measures what a call probe costs on this node, by probing a function of the agent's own.

use super::uprobes::{Attachment, Probe, Prober};
use anyhow::{Context, Result};
use ballast_common::units::{Nanos, Pid};
use procfs::process::Process;
use std::{fs::File, os::fd::AsFd, time::Instant};

/// The time that one probe adds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeCost {
    /// On a `push`, which the kernel emulates.
    pub entry: Nanos,
    /// On a `ret`, which it has to step.
    pub exit: Nanos,
}

const RET_OFFSET: u64 = if cfg!(target_arch = "x86_64") { 2 } else { 4 };

#[unsafe(naked)]
extern "C" fn specimen() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!("push rbp", "pop rbp", "ret");
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!("nop", "ret");
}

fn time_per_call() -> Nanos {
    const CALLS: u32 = 16;
    let mut times = [(); 15].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| specimen());
        start.elapsed() / CALLS
    });
    times.sort_unstable();
    times[times.len() / 2].into()
}

/// The cost, and the probes that it was measured with.
pub fn measure(prober: &Prober) -> Result<(ProbeCost, Vec<Attachment>)> {
    let address = specimen as *const () as u64;
    let maps = Process::myself()?.maps()?;
    let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address));
    let offset = map.map(|map| address - map.address.0 + map.offset).context("no such code")?;
    let (file, pid) = (File::open("/proc/self/exe")?, Pid(std::process::id()));
    let entry_probe =
        prober.attach(prober.prepare(Probe::CallBegins)?, file.as_fd(), &[offset], pid)?;
    let entry = time_per_call();
    let exit_probe = prober.attach(
        prober.prepare(Probe::CallEnds)?,
        file.as_fd(),
        &[offset + RET_OFFSET],
        pid,
    )?;
    Ok((ProbeCost { entry, exit: time_per_call() - entry }, vec![entry_probe, exit_probe]))
}
