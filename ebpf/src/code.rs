//! Processes that get new code. The agent attaches one of the two programs.

use crate::{
    maps::{self, HARMLESS, setting},
    process::{process, tell},
    stack,
    task::{self, Task, kernel},
};
use aya_ebpf::{
    btf_maps::PerCpuArray,
    helpers::bpf_get_current_uid_gid,
    macros::{btf_map, kprobe, raw_tracepoint},
    programs::{ProbeContext, RawTracePointContext},
};
use ballast_common::event::{FileKey, Kind};

/// `VM_EXEC`, include/linux/mm.h.
const EXECUTABLE: u64 = 4;
/// `X86_PF_INSTR`, `arch/x86/include/asm/trap_pf.h`.
const INSTRUCTION_FETCH: u64 = 1 << 4;
/// A tree of this height holds more mappings than a process may have.
const MAPLE_HEIGHT: u32 = 9;

#[repr(C)]
struct Faulted {
    tgid: u64,
    start: u64,
    end: u64,
}

/// The mapping of each CPU's last instruction fault. The next is most often in the same one.
#[btf_map]
static LAST_FAULTED: PerCpuArray<Faulted, 1> = PerCpuArray::new();

/// The kernel calls `uprobe_mmap` for every new mapping of a file, exec's too (mm/vma.c), and has
/// no tracepoint there.
#[kprobe]
fn mapped(context: ProbeContext) -> u32 {
    consider(context.arg(0).unwrap_or(0));
    0
}

/// Where the kernel has no kprobes, new code shows itself by the fault that its first
/// instruction takes.
#[raw_tracepoint(tracepoint = "page_fault_user")]
fn faulted(context: RawTracePointContext) -> i32 {
    if context.arg::<u64>(2) & INSTRUCTION_FETCH == 0 {
        return 0;
    }
    let (address, tgid) = (context.arg(0), task::current_tgid());
    let Some(last) = maps::local(&LAST_FAULTED, 0) else { return 0 };
    if last.tgid == u64::from(tgid.0) && (last.start..last.end).contains(&address) {
        return 0;
    }
    let mut entry: u64 =
        kernel(kernel(Task::current().0, setting!(offsets.task_mm)), setting!(maple_root));
    for _ in 0..MAPLE_HEIGHT {
        // Slots that lead to nodes have low bits set, and those that hold mappings do not.
        if entry.is_multiple_of(8) {
            let [start, end] = [
                kernel(entry, setting!(offsets.vma_start)),
                kernel(entry, setting!(offsets.vma_end)),
            ];
            *last = Faulted { tgid: tgid.0.into(), start, end };
            consider(entry);
            break;
        }
        entry = descend(entry, address);
    }
    0
}

/// One step down the maple tree of a process's mappings (`include/linux/maple_tree.h`).
///
/// `bpf_find_vma` is of no use here: with interrupts off, it fails for all but the first program
/// that calls it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn descend(entry: u64, address: u64) -> u64 {
    const ARANGE_64: u64 = 3;
    // A node is its parent, its pivots, and then one more slot than pivots.
    let (node, pivots) = (entry & !0xff, if entry >> 3 & 0xf == ARANGE_64 { 9 } else { 15 });
    let ends: [u64; 15] = kernel(node, 8);
    let mut slot = 0;
    while slot < pivots && (1..address).contains(&ends[slot as usize]) {
        slot += 1;
    }
    kernel(node, 8 + 8 * pivots + 8 * slot)
}

/// Tells the agent of a mapping of code, if it may be news.
#[inline(always)]
fn consider(vma: u64) {
    if kernel::<u64>(vma, setting!(offsets.vma_flags)) & EXECUTABLE == 0 {
        return;
    }
    let file: u64 = kernel(vma, setting!(offsets.vma_file));
    if file == 0 {
        return;
    }
    let (inode, start) =
        (kernel(file, setting!(offsets.file_inode)), kernel(vma, setting!(offsets.vma_start)));
    #[expect(clippy::cast_possible_truncation, reason = "the low half is the user")]
    let key = FileKey {
        inode: kernel(inode, setting!(offsets.inode_number)),
        bytes: kernel(inode, setting!(offsets.inode_size)),
        changed_seconds: kernel(inode, setting!(offsets.inode_ctime)),
        device: kernel(kernel(inode, setting!(offsets.inode_sb)), setting!(offsets.sb_dev)),
        uid: bpf_get_current_uid_gid() as u32,
    };
    let (task, tgid) = (Task::current(), task::current_tgid());
    let is_news = if process(tgid).is_some() {
        let span = stack::layout(tgid).and_then(|layout| stack::find_span(&layout, start));
        span.is_none_or(|span| (span.start, span.inode) != (start, key.inode))
    } else {
        HARMLESS.get_ptr(key).is_none() && task.in_scope()
    };
    if is_news {
        tell(Kind::MAPPED, task, start, key);
    }
}
