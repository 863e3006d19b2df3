/* Prints what a program sees of its team and of the DLB library: habits team|barrier|poll */
#include <dlb.h>
#include <dlb_drom.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    int threads = 0;
    MPI_Init(&argc, &argv);
    if (!strcmp(argv[1], "barrier")) {
        printf("%d\n", DLB_Barrier());
    } else if (!strcmp(argv[1], "poll")) {
        DLB_Init(0, NULL, "--drom");
        DLB_DROM_SetProcessMaskStr(0, "1", DLB_NO_SYNC);
        MPI_Barrier(MPI_COMM_WORLD);
        printf("%d\n", DLB_PollDROM(NULL, NULL));
        DLB_Finalize();
    } else {
        MPI_Barrier(MPI_COMM_WORLD);
#pragma omp parallel reduction(+ : threads)
        threads++;
        printf("%d\n", threads);
    }
    MPI_Finalize();
}
