//! `libdtg.so`: the functions of `dtg.h`, and the life of one rank of a pool.
//!
//! A rank sleeps on its [`line`] to the runner until it gets a [`post`] in a task. It then loads the
//! task's [`library`], shows it the structures of [`layout`], and calls its functions.

#![expect(
    unsafe_code,
    reason = "it is called from C, and calls MPI and the tasks through the loader"
)]

mod layout;
mod library;
mod line;
mod mpi;
mod post;
mod rank;
mod watch;

use anyhow::{Context, Result};
use std::ffi::{CStr, c_char, c_int, c_void};

const FAILURE: c_int = 1;

/// Runs `work` for a function of the API, and prints why it failed if it did.
fn answer(function: &str, work: impl FnOnce() -> Result<()>) -> c_int {
    work()
        .map_err(|error| rank::complain(&error.context(function.to_owned())))
        .map_or(FAILURE, |()| 0)
}

/// # Safety
/// It is null, or a C string that outlives `'a`.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    anyhow::ensure!(!pointer.is_null(), "a string is null");
    // SAFETY: as the caller promises.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_str()?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dtg_task_set_col(
    task: *mut c_void,
    key: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: `dtg.h` asks for C strings.
    let (key, value) = unsafe { (text(key), text(value)) };
    answer("dtg_task_set_col", || post::of(task)?.set(key?, value?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dtg_task_get_val(
    task: *mut c_void,
    key: *const c_char,
    buffer: *mut u8,
    size: c_int,
    flag: Option<&mut c_int>,
) -> c_int {
    answer("dtg_task_get_val", || {
        // SAFETY: `dtg.h` asks for a C string.
        let value = post::of(task)?.get(unsafe { text(key) }?);
        *flag.context("the flag is null")? = value.is_some().into();
        let Some(value) = value else { return Ok(()) };
        let room = usize::try_from(size)
            .ok()
            .filter(|it| *it > 0 && !buffer.is_null())
            .context("there is no buffer")?;
        let length = value.len().min(room - 1);
        // SAFETY: the buffer has `size` bytes.
        unsafe {
            buffer.copy_from_nonoverlapping(value.as_ptr(), length);
            buffer.add(length).write(0);
        }
        anyhow::ensure!(
            length == value.len(),
            "the value needs {} bytes, and was cut to {size}",
            value.len() + 1
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn dtg_task_adapt(
    task: *mut c_void,
    term: Option<&mut c_int>,
    resized: Option<&mut c_int>,
) -> c_int {
    answer("dtg_task_adapt", || {
        let ((term, resized), post) =
            (term.zip(resized).context("a flag is null")?, post::of(task)?);
        *resized = post.adapt()?.into();
        *term = post.has_left().into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dtg_task_get_coupling(task: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `dtg.h` asks for a C string.
    let name = unsafe { text(name) };
    post::of(task)
        .ok()
        .zip(name.ok())
        .and_then(|(post, name)| post.coupling(name))
        .unwrap_or_default()
}

/// MPI's own would end every rank at once, and nobody could tell whose doing that was.
#[unsafe(no_mangle)]
extern "C" fn MPI_Abort(_: usize, code: c_int) -> c_int {
    rank::fail(&anyhow::anyhow!("it called MPI_Abort with code {code}"))
}

/// The whole life of `dtg_rank`, whose argument is `--try` or the library of its MPI.
#[unsafe(no_mangle)]
unsafe extern "C" fn dtg_rank_main(argument: *const c_char) -> c_int {
    // SAFETY: `dtg_rank` gives a C string.
    let result = unsafe { text(argument) }
        .and_then(|it| if it == "--try" { library::try_all() } else { rank::serve(it.as_ref()) });
    result.map_or_else(|error| rank::fail(&error), |()| 0)
}
