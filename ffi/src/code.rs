//! DLB's return codes.

use std::{
    ffi::{CStr, c_int},
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// A return code. The errors are negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(pub c_int);

/// A code, with the errors set apart so that `?` works.
pub type Answer = Result<Code, Code>;

macro_rules! codes {
    ($($name:ident $symbol:literal $number:literal $text:literal)*) => {
        impl Code {
            $(#[doc = $text] pub const $name: Self = Self($number);)*

            /// What it means.
            pub fn text(self) -> &'static CStr {
                let text = match self.0 {
                    $($number => concat!($symbol, " (", $number, "): ", $text, "\0"),)*
                    _ => "unknown errnum\0",
                };
                CStr::from_bytes_with_nul(text.as_bytes()).unwrap_or_default()
            }
        }
    };
}

codes! {
    NO_UPDATE "DLB_NOUPDT" 2 "There was nothing to do"
    NOTED "DLB_NOTED" 1 "The request stands, and will be met later"
    SUCCESS "DLB_SUCCESS" 0 "Success"
    UNKNOWN "DLB_ERR_UNKNOWN" -1 "A bad argument, or a failure with no code of its own"
    NO_INIT "DLB_ERR_NOINIT" -2 "The library has not been initialised"
    INIT "DLB_ERR_INIT" -3 "The library has been initialised before"
    DISABLED "DLB_ERR_DISBLD" -4 "Lending is disabled"
    NO_SEGMENT "DLB_ERR_NOSHMEM" -5 "The shared memory is not attached"
    NO_PROCESS "DLB_ERR_NOPROC" -6 "No such process is known"
    DIRTY "DLB_ERR_PDIRTY" -7 "The process has yet to poll for an earlier mask"
    DENIED "DLB_ERR_PERM" -8 "That is not the caller's to have or to do"
    TIMEOUT "DLB_ERR_TIMEOUT" -9 "The other process did not poll in time"
    NO_CALLBACK "DLB_ERR_NOCBK" -10 "There is no such callback"
    NO_ENTRY "DLB_ERR_NOENT" -11 "There is no such entry"
    INCOMPATIBLE "DLB_ERR_NOCOMP" -12 "That cannot be done with these options"
    TOO_MANY "DLB_ERR_REQST" -13 "There are too many requests"
    NO_ROOM "DLB_ERR_NOMEM" -14 "The shared memory is full"
    NO_POLICY "DLB_ERR_NOPOL" -15 "The lending policy has no such operation"
    NO_TALP "DLB_ERR_NOTALP" -16 "TALP is off"
    NO_LEWI "DLB_ERR_NOLEWI" -17 "Lending is off"
}

impl Code {
    /// [`Self::SUCCESS`] if something `happened`, and else [`Self::NO_UPDATE`].
    pub fn done(happened: bool) -> Self {
        if happened { Self::SUCCESS } else { Self::NO_UPDATE }
    }

    /// The code of two parts of one request: an error, or else the part that has the most to tell.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let weight = |code: &Self| match *code {
            Self::NO_UPDATE => 0,
            Self::SUCCESS => 1,
            Self::NOTED => 2,
            _ => 3,
        };
        std::cmp::max_by_key(other, self, weight)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().to_string_lossy().fmt(f)
    }
}

impl std::error::Error for Code {}

/// Does `work` for a caller in C, whom no panic may reach.
#[inline]
pub(crate) fn guarded(work: impl FnOnce() -> Answer) -> Code {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(code) | Err(code)) => code,
        Err(_) => Code::UNKNOWN,
    }
}
