//! `libdlb.so`: the API, without MPI.

#![expect(unsafe_code, reason = "a constructor is a pointer in a section")]

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = loaded;

extern "C" fn loaded() {
    ballast_ffi::loaded(false);
}
