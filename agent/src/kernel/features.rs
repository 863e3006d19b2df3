//! What the kernel and this process's privileges allow.

use super::btf;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;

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
    std::fs::read(btf::PATH).with_context(|| {
        format!(
            "cannot read {}: the kernel needs CONFIG_DEBUG_INFO_BTF, and /sys mounted",
            btf::PATH
        )
    })
}
