//! One build serves every MPI, language, way of linking and transport.

use crate::harness::{Scratch, assert_true_in_both_modes, input, program, steps};
use xtask::mpi::Mpi;

#[test]
fn c_under_both_mpis() {
    for mpi in Mpi::ALL {
        assert_true_in_both_modes(&steps(mpi));
    }
}

#[test]
fn each_fortran_binding_counts_a_call_once() {
    for mpi in Mpi::ALL {
        for binding in ["MPIF_H", "USE_MPI", "USE_MPI_F08"] {
            let steps = program(mpi, "steps.F90", &format!("-D{binding} -Wno-unused-parameter"));
            assert_true_in_both_modes(&format!("{} {steps}", mpi.launcher(2)));
        }
    }
}

#[test]
fn mpi4py_loads_mpi_late() {
    assert_true_in_both_modes(&format!(
        "{} /usr/bin/python3 {}",
        Mpi::OpenMpi.launcher(2),
        input("steps.py")
    ));
}

#[test]
fn mpi_linked_statically() {
    let flags = "-Wl,--as-needed -l:libmpich.a -lucp -lucs -lhwloc -lm";
    let steps = program(Mpi::Mpich, "steps.c", flags);
    assert!(!Scratch::new().succeed(&format!("ldd {steps}")).contains("libmpi"));
    assert_true_in_both_modes(&format!("{} {steps} 80 10000", Mpi::Mpich.launcher(2)));
}

#[test]
fn a_stripped_program_at_a_fixed_address_without_unwind_tables() {
    for flags in ["-s", "-s -no-pie -fno-asynchronous-unwind-tables -fno-plt"] {
        let steps = program(Mpi::OpenMpi, "steps.c", flags);
        assert_true_in_both_modes(&format!("{} {steps} 80 10000", Mpi::OpenMpi.launcher(2)));
    }
}

#[test]
fn mpi_is_found_by_its_symbols_whatever_its_file_is_called() {
    let scratch = Scratch::new();
    scratch.succeed("cp /usr/lib/x86_64-linux-gnu/libmpich.so.12 renamed.bin");
    let steps = program(Mpi::Mpich, "steps.c", "");
    let preload = format!("env LD_PRELOAD={}/renamed.bin", scratch.path().display());
    assert_true_in_both_modes(&format!("{} {preload} {steps} 80 10000", Mpi::Mpich.launcher(2)));
}

#[test]
fn under_another_pmpi_tool() {
    for mpi in Mpi::ALL {
        let (tool, steps) = (program(mpi, "tool.c", "-shared -fPIC"), program(mpi, "steps.c", ""));
        for measured in assert_true_in_both_modes(&format!(
            "{} env LD_PRELOAD={tool} {steps} 80 10000",
            mpi.launcher(2)
        )) {
            assert_eq!(measured.stdout.matches("tool saw 81 calls").count(), 2);
        }
    }
}

#[test]
fn over_tcp_ucx_and_libfabric() {
    for transport in [
        "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp",
        "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any",
        "OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_btl=self OMPI_MCA_mtl_ofi_provider_include='tcp;ofi_rxm'",
    ] {
        assert_true_in_both_modes(&format!("env {transport} {}", steps(Mpi::OpenMpi)));
    }
}
