/* Times the calls that programs make most often, in nanoseconds. An MPI call is one that does nothing. */
#define _GNU_SOURCE
#include "../truth.h"
#include <dlb.h>
#include <dlb_talp.h>
#include <sched.h>

enum { ROUNDS = 1000000 };

#define TIME(name, calls)                                         \
    do {                                                          \
        double start = now();                                     \
        for (int round = 0; round < ROUNDS; round++) bad |= (calls); \
        printf(" " name "=%f", (now() - start) * 1e9 / ROUNDS);   \
    } while (0)

int main(int argc, char **argv) {
    int bad = 0, cpu = sched_getcpu();
    cpu_set_t own;
    MPI_Request none = MPI_REQUEST_NULL;
    MPI_Init(&argc, &argv);
    printf("hot");
    TIME("bare", PMPI_Wait(&none, MPI_STATUS_IGNORE));
    TIME("wrapped", MPI_Wait(&none, MPI_STATUS_IGNORE));
    dlb_monitor_t *region = DLB_MonitoringRegionRegister("hot");
    TIME("region", DLB_MonitoringRegionStart(region) || DLB_MonitoringRegionStop(region));
    MPI_Finalize();

    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    bad |= DLB_Init(0, &own, "--lewi");
    TIME("loan", DLB_LendCpu(cpu) || DLB_ReclaimCpu(cpu));
    printf("\n");
    return bad | DLB_Finalize();
}
