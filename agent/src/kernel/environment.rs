//! A variable that a C library must see, and that the job must not inherit.

use std::{
    env,
    ffi::CStr,
    os::unix::ffi::OsStringExt,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// Runs `call` with `assignment` ahead of the environment. setenv(3) could free what another
/// thread is reading, so this swaps in a copy, and leaks it: it is for use once.
pub fn with(assignment: &'static CStr, call: impl FnOnce()) {
    let present = env::vars_os().map(|(name, value)| {
        [name.into_vec(), b"=".into(), value.into_vec(), vec![0]].concat().leak().as_ptr().cast()
    });
    let copy: Vec<_> =
        [assignment.as_ptr()].into_iter().chain(present).chain([ptr::null()]).collect();
    // SAFETY: `environ` is an aligned pointer that nothing else in this program writes. A thread
    // that reads it meanwhile gets either array, and both are terminated and never freed. environ(7)
    let environ = unsafe { AtomicPtr::from_ptr(&raw mut libc::environ) };
    let original = environ.swap(copy.leak().as_mut_ptr().cast(), Ordering::SeqCst);
    call();
    environ.store(original, Ordering::SeqCst);
}
