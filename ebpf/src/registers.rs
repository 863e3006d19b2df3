//! Where the kernel keeps a thread's user registers, as offsets in bytes into `struct pt_regs`.
//!
//! These programs compile for aarch64, and the agent refuses to load them there: they also take a
//! return address to be on the stack, and know x86-64's instructions and system calls.

#![expect(unexpected_cfgs, reason = "the agent's build script names the processor")]
#![allow(dead_code, reason = "each object reads some of them")]

use aya_ebpf::{bindings::pt_regs, programs::ProbeContext};
use core::mem::offset_of;

cfg_select! {
    bpf_target_arch = "aarch64" => {
        // arch/arm64/include/asm/ptrace.h
        pub const IP: usize = offset_of!(pt_regs, pc);
        pub const SP: usize = offset_of!(pt_regs, sp);
        pub const FP: usize = 29 * 8;
        pub const RESULT: usize = 0;
        pub const ARGUMENTS: [usize; 6] = [0, 8, 16, 24, 32, 40];
        pub const FOURTH_OF_SYSTEM_CALL: usize = ARGUMENTS[3];
        /// `syscallno`, which follows the user's registers and `orig_x0`.
        pub const SYSTEM_CALL: usize = size_of::<pt_regs>() + 8;
    }
    _ => {
        // arch/x86/include/asm/ptrace.h
        pub const IP: usize = offset_of!(pt_regs, rip);
        pub const SP: usize = offset_of!(pt_regs, rsp);
        pub const FP: usize = offset_of!(pt_regs, rbp);
        pub const RESULT: usize = offset_of!(pt_regs, rax);
        pub const ARGUMENTS: [usize; 6] = [
            offset_of!(pt_regs, rdi),
            offset_of!(pt_regs, rsi),
            offset_of!(pt_regs, rdx),
            offset_of!(pt_regs, rcx),
            offset_of!(pt_regs, r8),
            offset_of!(pt_regs, r9),
        ];
        pub const FOURTH_OF_SYSTEM_CALL: usize = offset_of!(pt_regs, r10);
        pub const SYSTEM_CALL: usize = offset_of!(pt_regs, orig_rax);
    }
}

/// A register of the thread that has hit a uprobe. The verifier wants a constant offset.
#[inline(always)]
pub fn probed<const OFFSET: usize>(context: &ProbeContext) -> u64 {
    const { assert!(OFFSET < size_of::<pt_regs>()) };
    // SAFETY: the context of a uprobe is the thread's registers, and the offset lies within them.
    unsafe { context.regs.byte_add(OFFSET).cast::<u64>().read() }
}

/// A register among those that the kernel saved at the address `registers`.
#[inline(always)]
pub fn saved(registers: u64, offset: usize) -> u64 {
    crate::task::kernel(registers.wrapping_add(offset as u64), 0)
}
