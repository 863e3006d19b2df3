/* A program that waits for a GPU, and a stand-in for CUDA's runtime that spins and then sleeps.
 * -DRUNTIME builds the one, -DPROGRAM the other, and both link the runtime in as nvcc does. */
#include "truth.h"

int cudaGetDeviceCount(int *count);
int cudaDeviceSynchronize(void);

#ifdef RUNTIME
int cudaGetDeviceCount(int *count) { return (*count = 1) - 1; }

__attribute__((noipa)) int cudaDeviceSynchronize(void) {
    struct timespec nap = {0, 3000000};
    work_until(now() + 0.003);
    return nanosleep(&nap, NULL);
}
#endif

#ifdef PROGRAM
int main(int argc, char **argv) {
    struct truth truth;
    double offload = 0;
    MPI_Init(&argc, &argv);
    begin(&truth);
    for (int index = 0; index < 100; index++) {
        work_until(now() + 0.004 * share(&truth));
        double before = now();
        cudaDeviceSynchronize();
        offload += now() - before;
        meet(&truth, MPI_COMM_WORLD, MPI_SUM);
    }
    printf("truth rank=%d elapsed=%.6f mpi=%.6f offload=%.6f\n", truth.rank, now() - truth.start, truth.mpi, offload);
    MPI_Finalize();
}
#endif
