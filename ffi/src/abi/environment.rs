//! Changes this process's environment, or one that the caller is making for another.

use crate::code::Code;
use std::{
    ffi::{CStr, CString, c_char},
    slice,
};

/// A pointer to a list that is like `environ`, but from `malloc` with all its strings. Null stands for
/// the process's own.
pub(super) type Environment<'a> = Option<&'a mut *mut *mut c_char>;

/// Gives the variable `name` the value that `change` makes of its present one, if it makes any.
pub(super) fn update(
    environment: &mut Environment,
    name: &str,
    change: impl FnOnce(Option<&str>) -> Option<String>,
) -> Result<(), Code> {
    let Some(list) = environment else {
        if let Some(value) = change(std::env::var(name).ok().as_deref()) {
            // SAFETY: this is the `setenv` that the caller has asked for.
            unsafe { std::env::set_var(name, value) };
        }
        return Ok(());
    };
    // SAFETY: the list ends with a null pointer, and it and its strings are from malloc.
    unsafe {
        let count =
            (0..usize::MAX).take_while(|at| !list.is_null() && !(*list.add(*at)).is_null()).count();
        let entries = if count == 0 { &[] } else { slice::from_raw_parts(**list, count) };
        let value_of = |entry: &*mut c_char| {
            CStr::from_ptr(*entry).to_str().ok()?.strip_prefix(name)?.strip_prefix('=')
        };
        let at = entries.iter().position(|it| value_of(it).is_some());
        let Some(value) = change(at.and_then(|at| value_of(&entries[at]))) else { return Ok(()) };
        let entry = libc::strdup(
            CString::new(format!("{name}={value}")).map_err(|_| Code::UNKNOWN)?.as_ptr(),
        );
        if at.is_none() {
            let longer = libc::realloc(list.cast(), (count + 2) * size_of::<usize>())
                .cast::<[*mut c_char; 2]>();
            **list = std::ptr::NonNull::new(longer).ok_or(Code::NO_ROOM)?.as_ptr().cast();
            list.add(count).cast::<[*mut c_char; 2]>().write([std::ptr::null_mut(); 2]);
        }
        libc::free(list.add(at.unwrap_or(count)).replace(entry).cast());
    }
    Ok(())
}

/// Adds words to `DLB_ARGS`.
pub(super) fn add_arguments(environment: &mut Environment, words: &str) -> Result<(), Code> {
    update(environment, "DLB_ARGS", |old| {
        Some(old.map_or(words.into(), |old| format!("{old} {words}")))
    })
}
