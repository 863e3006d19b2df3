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
            naked_asm!(concat!("mov r11d, ", $number), "jmp {}", sym $next)
        }
    )*};
}

include!(concat!(env!("OUT_DIR"), "/symbols.rs"));

/// Where each symbol's real function is, once it has been called.
static TARGETS: [AtomicUsize; SYMBOLS.len()] = [const { AtomicUsize::new(0) }; _];

/// Makes the symbol's number and the return address the seventh and eighth arguments.
#[unsafe(naked)]
extern "C" fn to_wrapper() {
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
    )
}

#[unsafe(naked)]
extern "C" fn to_hook() {
    naked_asm!("mov edi, r11d", "jmp {}", sym hook)
}

/// The arguments that are passed on the stack. Fortran's `MPI_Rget_accumulate` has eight of them.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rest([usize; 10]);

type Function =
    unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, Rest) -> usize;

/// An exception that an error handler throws passes through.
#[expect(clippy::many_single_char_names, reason = "they are the six registers")]
extern "C-unwind" fn wrapper(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    symbol: usize,
    caller: usize,
    rest: Rest,
) -> usize {
    let ((name, call), known) = (SYMBOLS[symbol], &TARGETS[symbol]);
    let mut target = known.load(Relaxed);
    if target == 0 {
        let is_final;
        (target, is_final) = mpi::real(name, caller);
        known.store(if is_final { target } else { 0 }, Relaxed);
    }
    let _call = mpi::Call::begin(call.into(), (&raw const rest).addr(), target);
    // SAFETY: this is the function that the caller meant, with the caller's arguments.
    unsafe { std::mem::transmute::<usize, Function>(target)(a, b, c, d, e, f, rest) }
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
