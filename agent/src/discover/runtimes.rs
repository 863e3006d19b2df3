//! What names say about OpenMP and GPU runtimes.

/// Libraries that hold nothing but a GPU's runtime or driver.
const GPU_LIBRARIES: [&str; 6] = [
    "libcuda.so",
    "libcudart",
    "libamdhip64",
    "libhsa-runtime64",
    "libze_loader",
    "libze_intel_gpu",
];

/// Whether a library that defines `symbol` is an OpenMP runtime. LLVM's and Intel's have it too.
pub fn marks_open_mp(symbol: &str) -> bool {
    symbol == "GOMP_barrier"
}

/// Whether `symbol` is a function of OpenMP's that answers at once.
pub fn is_open_mp_query(symbol: &str) -> bool {
    ["omp_get_", "omp_in_"].iter().any(|it| symbol.starts_with(it))
}

/// Whether all code of the library `soname` is a GPU runtime's.
pub fn is_gpu_library(soname: &str) -> bool {
    GPU_LIBRARIES.iter().any(|it| soname.starts_with(it))
}

/// Whether a file that defines `symbol` has a GPU runtime linked in, as `nvcc` does by default.
pub fn marks_gpu(symbol: &str) -> bool {
    ["cudaGetDeviceCount", "cuInit", "hipInit", "zeInit"].contains(&symbol)
}

/// Whether `symbol`, in such a file, is one of the runtime's functions.
pub fn is_gpu_function(symbol: &str) -> bool {
    let mut rests =
        ["cuda", "cu", "hip", "ze"].into_iter().filter_map(|it| symbol.strip_prefix(it));
    rests.any(|rest| rest.starts_with(|first: char| first.is_ascii_uppercase()))
}
