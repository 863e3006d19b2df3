//! Names the library, so that a task that is linked with it finds the one that is loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdtg.so");
}
