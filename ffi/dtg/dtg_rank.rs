//! One rank of a pool. `ballast tasks run` starts it with `libdtg.so` preloaded, which does the rest.

#![expect(unsafe_code, reason = "the library is found through the loader")]

use libloading::os::unix::Library;
use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: the function of that name has this type.
    let found = unsafe {
        Library::this().get::<extern "C" fn(*const std::ffi::c_char) -> u8>(c"dtg_rank_main")
    };
    let argument = std::env::args_os()
        .nth(1)
        .and_then(|it| std::ffi::CString::new(it.into_encoded_bytes()).ok());
    let Some((main, argument)) = found.ok().zip(argument) else {
        eprintln!("dtg_rank is started by `ballast tasks run`");
        return ExitCode::FAILURE;
    };
    main(argument.as_ptr()).into()
}
