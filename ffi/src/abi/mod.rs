//! The C functions. `ffi/include` says what each does.
//!
//! A pointer that may be null arrives as an `Option` of a reference, so the caller vouches only for
//! what one that is not null points to. A null pointer where one is needed is `DLB_ERR_UNKNOWN`.

#![expect(unsafe_code, reason = "the callers are in C")]

/// Exports functions that give a code, whatever happens in them.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $crate::code::Code {
            $crate::code::guarded(|| $body)
        }
    )*};
}

/// Exports each function twice: for the process's own instance, and with `_sp` for a handle.
macro_rules! export_both {
    ($(fn $name:ident / $handled:ident($instance:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        export! {
            fn $name($($argument: $type),*) {
                let $instance = $crate::instance::main()?;
                $body
            }

            fn $handled(handle: $crate::abi::Handle $(, $argument: $type)*) {
                let $instance = handle.ok_or($crate::code::Code::NO_INIT)?.live()?;
                $body
            }
        }
    )*};
}

mod basic;
mod drom;
mod environment;
mod lewi;
mod talp;
pub(crate) mod types;

use crate::{
    code::{Answer, Code, guarded},
    instance::{self, Instance},
    system::{self, Mask},
};
use ballast_common::cpus::CpuSet;
use std::{
    borrow::Cow,
    ffi::{CStr, c_char, c_int},
    mem::MaybeUninit,
};

type Handle = Option<&'static Instance>;
/// Where a result goes.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A string from C, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn bytes<'a>(self) -> Option<&'a [u8]> {
        // SAFETY: the caller passes null or a terminated string, which lasts for the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    fn get<'a>(self) -> Result<Cow<'a, str>, Code> {
        self.bytes().map(String::from_utf8_lossy).ok_or(Code::UNKNOWN)
    }
}

fn cpus(mask: Option<&Mask>) -> Result<CpuSet, Code> {
    mask.map(system::from_mask).ok_or(Code::UNKNOWN)
}

fn put<T>(place: Out<T>, value: T) -> Answer {
    place.ok_or(Code::UNKNOWN)?.write(value);
    Ok(Code::SUCCESS)
}

/// Writes at most `most` of `items` to `list`, and how many those are to `count`.
fn put_all<T>(list: *mut T, count: Out<c_int>, most: c_int, items: Result<Vec<T>, Code>) -> Answer {
    let count = count.filter(|_| !list.is_null()).ok_or(Code::UNKNOWN)?.write(0);
    for (at, item) in items?.into_iter().take(most.try_into().unwrap_or(0)).enumerate() {
        // SAFETY: the caller has room for `most`.
        unsafe { list.add(at).write(item) };
        *count += 1;
    }
    Ok(Code::SUCCESS)
}

pub(crate) extern "C" fn finalize_at_exit() {
    guarded(|| Ok(instance::end_main()));
}
