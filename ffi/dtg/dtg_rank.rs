//! One rank of a pool. `ballast tasks run` starts it with `libdtg.so` preloaded, which does the rest.
//!
//! It has C's `main`, since Rust's would change how the tasks' code meets SIGSEGV and SIGPIPE.

#![cfg(not(test))]
#![no_main]
#![expect(unsafe_code, reason = "the library is found through the loader")]

use libloading::os::unix::Library;
use std::ffi::{c_char, c_int};

#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, arguments: *const *const c_char) -> c_int {
    // SAFETY: the function of that name has this type.
    let found =
        unsafe { Library::this().get::<extern "C" fn(*const c_char) -> c_int>(c"dtg_rank_main") };
    let (Ok(main), 2) = (found, count) else {
        eprintln!("dtg_rank is started by `ballast tasks run`");
        return 1;
    };
    // SAFETY: there are two arguments.
    main(unsafe { arguments.add(1).read() })
}
