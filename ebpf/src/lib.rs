//! Ballast's kernel programs. They find processes that map MPI, and for those that the agent
//! adopts they keep each thread's clock and classify its stacks. All sums stay in maps.
//!
//! | Module | Hooks |
//! |---|---|
//! | `code` | `uprobe_mmap`, or else `page_fault_user` |
//! | `life` | the fork, exec and exit tracepoints |
//! | `clock` | `sched_switch`, `sched_wakeup`, and a cpu-clock event on each CPU |
//! | `lending` | none: `clock` calls it on CPUs that are lent |
//! | `probes` | uprobes on MPI's entry points and exits |
//!
//! Everything here must pass the verifier of Linux 5.10: no `bpf_loop`, task storage or cookies.

#![no_std]
#![expect(unsafe_code, reason = "kernel helpers and map values are raw")]
#![expect(clippy::inline_always, reason = "a BPF call passes five words at most, and returns one")]
#![allow(missing_docs, unreachable_pub, reason = "aya's macros make undocumented public items")]
#![expect(clippy::needless_pass_by_value, reason = "aya passes contexts by value")]

mod clock;
mod code;
mod lending;
mod life;
mod maps;
mod measured;
mod probes;
mod stack;
mod task;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
