//! Lists the symbols of every MPI function, and names the library as DLB's is named.

use ballast_common::calls;
use std::{env, error::Error, fmt::Write, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let (mut names, mut wrappers, mut hooks) = (String::new(), String::new(), String::new());
    let mut symbols = 0_u32..;
    for (call, (name, _)) in calls::all().enumerate() {
        // C, C for large counts, and what Fortran compilers make of mpif.h, `use mpi` and `use mpi_f08`.
        let fortran =
            ["_", "__", "_f08_", "_f08ts_"].map(|end| format!("mpi_{}{end}", name.to_lowercase()));
        for (symbol, number) in [format!("MPI_{name}"), format!("MPI_{name}_c")]
            .into_iter()
            .chain(fortran)
            .zip(&mut symbols)
        {
            writeln!(names, "(c\"{symbol}\", {call}),")?;
            writeln!(wrappers, "{symbol} = {number};")?;
        }
        for binding in ["", "_F", "_cdesc"] {
            for (end, enters) in [("enter", 1), ("leave", 0)] {
                writeln!(hooks, "DLB_MPI_{name}{binding}_{end} = {};", 2 * call + enters)?;
            }
        }
    }
    let table = format!("static SYMBOLS: [(&CStr, u16); {}] = [{names}];", symbols.start);
    let code =
        format!("{table}\nstubs! {{ to_wrapper: {wrappers} }}\nstubs! {{ to_hook: {hooks} }}\n");
    fs::write(format!("{}/symbols.rs", env::var("OUT_DIR")?), code)?;
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdlb_mpi.so,-z,nodelete");
    Ok(())
}
