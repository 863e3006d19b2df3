/* Uneven steps inside a region: regions STEPS [FILE]. It goes on for as long as FILE exists. */
#include "../truth.h"
#include <dlb_talp.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct truth truth;
    dlb_pop_metrics_t pop;
    MPI_Init(&argc, &argv);
    begin(&truth);
    dlb_monitor_t *region = DLB_MonitoringRegionRegister("solver \"=1\"");
    for (int done = 0, goes_on = 1; goes_on;) {
        DLB_MonitoringRegionStart(region);
        step(&truth, MPI_COMM_WORLD);
        DLB_MonitoringRegionStop(region);
        goes_on = ++done < atoi(argv[1]) || (argc > 2 && !access(argv[2], F_OK));
        TIMED(&truth, MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD));
    }
    tell(&truth);
    if (DLB_TALP_CollectPOPMetrics(region, &pop)) return 1;
    printf("region ranks=%d calls=%ld mpi=%f balance=%f\n", pop.num_mpi_ranks, pop.num_mpi_calls,
           pop.mpi_time / 1e9, pop.mpi_load_balance);
    MPI_Finalize();
}
