//! Names the library as DLB's is named, with no version. Its threads and handlers outlive a `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdlb.so,-z,nodelete");
}
