//! `libdlb_mpi.so`: the API, and a wrapper around every function of MPI.
//!
//! One wrapper serves them all, under any MPI and from any language: every argument of theirs is an
//! integer or a pointer, so it passes on as many words as the longest has, unread. Each symbol is a
//! stub that says which function is meant.

#![expect(
    unsafe_code,
    reason = "the wrappers are machine code, and call what the loader gives them"
)]

use ballast_ffi::mpi;
use std::{
    arch::naked_asm,
    ffi::CStr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

macro_rules! stubs {
    ($next:ident: $($name:ident = $number:literal;)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(concat!("mov r11d, ", $number), "jmp {}", sym $next);
            #[cfg(target_arch = "aarch64")]
            naked_asm!(concat!("mov w9, ", $number), "b {}", sym $next);
        }
    )*};
}

include!(concat!(env!("OUT_DIR"), "/symbols.rs"));

/// Where each symbol's real function is, once it has been called.
static TARGETS: [AtomicUsize; SYMBOLS.len()] = [const { AtomicUsize::new(0) }; _];

/// Makes the symbol's number and the return address the first two arguments on the stack.
#[unsafe(naked)]
extern "C" fn to_wrapper() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push r11",
        ".cfi_adjust_cfa_offset 8",
        "call {}",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
        sym wrapper,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x9, x30, [sp, -16]!",
        ".cfi_adjust_cfa_offset 16",
        ".cfi_offset x30, -8",
        "bl {}",
        "ldp x9, x30, [sp], 16",
        ".cfi_adjust_cfa_offset -16",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        sym wrapper,
    );
}

#[unsafe(naked)]
extern "C" fn to_hook() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov edi, r11d", "jmp {}", sym hook);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov w0, w9", "b {}", sym hook);
}

/// Defines the wrapper, from names for the arguments in registers and for those on the stack.
/// Fortran's `MPI_Rget_accumulate` has fourteen in all.
macro_rules! wrapper {
    ($($register:ident)*; $($stacked:ident)*) => {
        /// An exception that an error handler throws passes through.
        extern "C-unwind" fn wrapper(
            $($register: usize,)*
            symbol: usize,
            caller: usize,
            $($stacked: usize,)*
        ) -> usize {
            type Function = unsafe extern "C-unwind" fn($($register: usize,)* $($stacked: usize,)*) -> usize;
            let (call, target) = resolve(symbol, caller);
            let _call = mpi::Call::begin(call.into(), (&raw const call).addr(), target);
            // SAFETY: this is the function that the caller meant, with the caller's arguments.
            unsafe { std::mem::transmute::<usize, Function>(target)($($register,)* $($stacked,)*) }
        }
    };
}

#[cfg(target_arch = "x86_64")]
wrapper!(rdi rsi rdx rcx r8 r9; s0 s1 s2 s3 s4 s5 s6 s7 s8 s9);
#[cfg(target_arch = "aarch64")]
wrapper!(x0 x1 x2 x3 x4 x5 x6 x7; s0 s1 s2 s3 s4 s5 s6 s7);

/// The number of a symbol's function, and the address of the real one.
#[inline]
fn resolve(symbol: usize, caller: usize) -> (u16, usize) {
    let ((name, call), known) = (SYMBOLS[symbol], &TARGETS[symbol]);
    let mut target = known.load(Relaxed);
    if target == 0 {
        let is_final;
        (target, is_final) = mpi::real(name, caller);
        known.store(if is_final { target } else { 0 }, Relaxed);
    }
    (call, target)
}

extern "C" fn hook(number: u16) {
    mpi::hook((number / 2).into(), number % 2 == 1);
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = loaded;

extern "C" fn loaded() {
    ballast_ffi::loaded(true);
}
