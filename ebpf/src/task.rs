//! Reading the kernel's tasks, at the offsets that the agent found in BTF.

use crate::{
    maps::setting,
    registers::{self, saved},
};
use aya_ebpf::{bindings::pt_regs, helpers};
use ballast_common::{
    thread::ThreadKey,
    units::{KernelPid, Nanos, Pid},
    unwind::Registers,
};
use bytemuck::Pod;

/// `PF_EXITING`, include/linux/sched.h.
const EXITING: u32 = 4;
/// `THREAD_SIZE`, `arch/x86/include/asm/page_64_types.h`.
const KERNEL_STACK_BYTES: u64 = 16 << 10;
/// `sizeof(struct upid)`, include/linux/pid.h.
const UPID_BYTES: u64 = 16;
/// The agent may be this many pid namespaces deep.
const MAX_NAMESPACE_LEVEL: u32 = 7;
/// A process this far below the root of the tree is still seen to be in it.
const MAX_TREE_DEPTH: u32 = 64;

/// The monotonic clock.
#[inline(always)]
pub fn now() -> Nanos {
    // SAFETY: the helper has no preconditions.
    Nanos(unsafe { helpers::bpf_ktime_get_ns() })
}

/// A value in kernel memory, or zeroes if it cannot be read.
#[inline(always)]
pub fn kernel<T: Pod>(base: u64, offset: u32) -> T {
    let address = base.wrapping_add(u64::from(offset));
    // SAFETY: the helper checks the address, and any bytes make a `Pod`.
    unsafe { helpers::bpf_probe_read_kernel(address as *const T) }.unwrap_or_else(|_| T::zeroed())
}

/// A word in the current process's memory, if its page is resident.
#[inline(always)]
pub fn user_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { helpers::bpf_probe_read_user(address as *const u64) }.ok()
}

/// The process that this CPU is running.
#[inline(always)]
pub fn current_tgid() -> KernelPid {
    KernelPid((helpers::bpf_get_current_pid_tgid() >> 32) as u32)
}

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helpers::generated::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn tgid(self) -> KernelPid {
        kernel(self.0, setting!(offsets.task_tgid))
    }

    #[inline(always)]
    pub fn key(self, tgid: KernelPid) -> ThreadKey {
        let born = kernel(self.0, setting!(offsets.task_start_time));
        ThreadKey { born, tid: kernel(self.0, setting!(offsets.task_pid)), tgid }
    }

    #[inline(always)]
    pub fn name(self) -> [u8; 16] {
        bytemuck::cast(kernel::<[u64; 2]>(self.0, setting!(offsets.task_comm)))
    }

    /// How long the task has run. While it runs, this lags by up to a tick.
    #[inline(always)]
    pub fn runtime(self) -> Nanos {
        kernel(self.0, setting!(offsets.task_se) + setting!(offsets.se_runtime))
    }

    /// Whether the task is in `TASK_RUNNING`, which is zero.
    #[inline(always)]
    pub fn wants_cpu(self) -> bool {
        kernel::<u32>(self.0, setting!(offsets.task_state)) == 0
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        kernel::<u32>(self.0, setting!(offsets.task_flags)) & EXITING != 0
    }

    /// Whether no thread of the process is left. `do_exit` counts down before its tracepoint.
    #[inline(always)]
    pub fn is_last(self) -> bool {
        let signal = kernel(self.0, setting!(offsets.task_signal));
        kernel::<u32>(signal, setting!(offsets.signal_live)) == 0
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(kernel(self.0, setting!(offsets.task_group_leader)))
    }

    /// The task's id in the agent's pid namespace, or zero if it has none there.
    #[inline(always)]
    pub fn pid(self) -> Pid {
        number(kernel(self.0, setting!(offsets.task_thread_pid)))
    }

    /// Whether the agent is to look at this task.
    #[inline(always)]
    pub fn in_scope(self) -> bool {
        let root = setting!(tree_root);
        let mut task = self;
        for depth in 0..MAX_TREE_DEPTH {
            let pid = task.leader().pid();
            if pid == Pid(0) || depth == 0 && pid == setting!(agent) {
                return false;
            } else if pid == root || root == Pid(0) {
                return true;
            }
            task = Self(kernel(task.0, setting!(offsets.task_real_parent)));
        }
        false
    }
}

/// The number of a `struct pid` in the agent's pid namespace, or zero if it has none there.
#[inline(always)]
pub fn number(pid: u64) -> Pid {
    Pid(number_of_pid(pid))
}

/// The verifier checks an exported function once, not at each call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn number_of_pid(pid: u64) -> u32 {
    let deepest = kernel::<u32>(pid, setting!(offsets.pid_level));
    let mut upid = pid.wrapping_add(u64::from(setting!(offsets.pid_numbers)));
    for level in 0..=MAX_NAMESPACE_LEVEL {
        if level > deepest {
            break;
        }
        let namespace = kernel(upid, setting!(offsets.upid_ns));
        let inum = setting!(offsets.pid_namespace_ns) + setting!(offsets.ns_inum);
        if kernel::<u32>(namespace, inum) == setting!(pid_namespace) {
            return kernel(upid, 0);
        }
        upid = upid.wrapping_add(UPID_BYTES);
    }
    0
}

/// Where the current thread's registers were saved when it last left user mode.
#[inline(always)]
fn saved_registers() -> u64 {
    if setting!(has_task_regs) == 0 {
        // `task_pt_regs`, arch/x86/include/asm/processor.h.
        let stack = kernel::<u64>(Task::current().0, setting!(offsets.task_stack));
        stack.wrapping_add(KERNEL_STACK_BYTES - size_of::<pt_regs>() as u64)
    } else {
        // SAFETY: the argument is the typed pointer that the helper asks for.
        unsafe {
            helpers::generated::bpf_task_pt_regs(helpers::generated::bpf_get_current_task_btf())
                .cast_unsigned()
        }
    }
}

/// The number of the system call that the current thread is in. After an interrupt it is negative.
#[inline(always)]
pub fn system_call() -> u64 {
    saved(saved_registers(), registers::SYSTEM_CALL)
}

/// The current thread's registers as they were when it last left user mode.
#[inline(always)]
pub fn user_registers() -> Registers {
    let at = saved_registers();
    Registers {
        ip: saved(at, registers::IP),
        sp: saved(at, registers::SP),
        fp: saved(at, registers::FP),
    }
}
