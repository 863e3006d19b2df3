//! What the kernel and this process's privileges allow.

use super::btf;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::{fs, sync::LazyLock};

const SYS_ADMIN: u32 = 21;

/// Each capability's name, its number, and another that does as well. capabilities(7)
const NEEDED: [(&str, u32, u32); 4] = [
    ("CAP_BPF", 39, SYS_ADMIN),
    ("CAP_PERFMON", 38, SYS_ADMIN),
    ("CAP_SYS_PTRACE", 19, 19),
    ("CAP_CHECKPOINT_RESTORE", 40, SYS_ADMIN),
];

/// Fails on a processor whose code and stacks the kernel programs cannot read.
pub fn require_processor() -> Result<()> {
    let processor = std::env::consts::ARCH;
    ensure!(
        processor == "x86_64",
        "measuring from the kernel needs x86-64, and this node is {processor}"
    );
    Ok(())
}

/// Fails, naming what is missing, unless this process may load programs and read others' code.
pub fn require_privilege() -> Result<()> {
    require_processor()?;
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    let held = status.context("cannot read /proc: is it mounted?")?.capeff;
    let lacks = |capability: u32| held >> capability & 1 == 0;
    let missing = NEEDED.iter().filter(|(_, one, other)| lacks(*one) && lacks(*other));
    let missing = missing.map(|(name, ..)| name).join(", ");
    ensure!(missing.is_empty(), "measuring needs root, and this process lacks {missing}: use sudo");
    Ok(())
}

/// The kernel's description of its own types.
pub fn read_btf() -> Result<Vec<u8>> {
    fs::read(btf::PATH).with_context(|| {
        format!(
            "cannot read {}: the kernel needs CONFIG_DEBUG_INFO_BTF, and /sys mounted",
            btf::PATH
        )
    })
}

/// What the stock scheduler does for lending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FairScheduler {
    /// `sched_yield` lets another thread of the same group run for long, as under EEVDF.
    pub yielding_gives_way: bool,
    /// A thread can ask for short slices, and is then picked sooner.
    pub has_short_slices: bool,
}

/// Tells by the members of `sched_entity`, in `include/linux/sched.h`, since vendors bring newer
/// schedulers to older releases. Without BTF, a thread's own slice is the only sign.
pub fn fair_scheduler() -> FairScheduler {
    static FOUND: LazyLock<Option<FairScheduler>> = LazyLock::new(|| {
        let data = read_btf().ok()?;
        let types = btf::Types::parse(&data).ok()?;
        let has = |member| types.offset("sched_entity", &[member]).is_ok();
        Some(FairScheduler {
            yielding_gives_way: has("vlag"),
            has_short_slices: has("custom_slice"),
        })
    });
    FOUND.unwrap_or_else(|| {
        let has_slice = fs::read("/proc/self/sched").is_ok_and(|it| {
            it.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"se.slice "))
        });
        FairScheduler { yielding_gives_way: has_slice, has_short_slices: has_slice }
    })
}
