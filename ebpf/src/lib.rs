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
//! All of those must pass the verifier of Linux 5.10: no `bpf_loop`, task storage or cookies. So the
//! `sched_ext` scheduler is an object of its own, which the feature `scheduler` builds in their place.
//! The feature `layers` builds a third, for `--module`.

#![no_std]
#![cfg_attr(
    any(feature = "scheduler", feature = "layers"),
    feature(core_intrinsics),
    expect(internal_features, reason = "BPF has no other atomics"),
    allow(dead_code, reason = "it uses a part of what is shared")
)]
#![expect(unsafe_code, reason = "kernel helpers and map values are raw")]
#![expect(clippy::inline_always, reason = "a BPF call passes five words at most, and returns one")]
#![allow(missing_docs, unreachable_pub, reason = "aya's macros make undocumented public items")]
#![allow(clippy::needless_pass_by_value, reason = "aya passes contexts by value")]

mod maps;
mod registers;
mod task;

cfg_select! {
    feature = "scheduler" => {
        mod scheduler;
        mod stack;
    }
    feature = "layers" => {
        mod layers;
        mod process;
    }
    _ => {
        mod clock;
        mod code;
        mod lending;
        mod life;
        mod measured;
        mod probes;
        mod process;
        mod stack;
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
