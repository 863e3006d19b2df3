/* An OpenMP team that loses time in known ways, and says how much.
 *
 *   team STEPS SERIAL_US MPI_US FIRST_US OTHERS_US [CHUNKS]
 *
 * Each step runs serial code, stays in one MPI call, and then has a region in which the first thread
 * and the others work for different times. With CHUNKS, that region also hands out empty chunks.
 */
#include "truth.h"
#include <omp.h>
#include <stdlib.h>

static double in_mpi;

static void dawdle(void *in, void *out, int *length, MPI_Datatype *type) { work_until(now() + in_mpi); }

static double work(double seconds) {
    double start = now();
    work_until(start + seconds);
    return now() - start;
}

int main(int argc, char **argv) {
    if (argc < 6) {
        fprintf(stderr, "usage: team STEPS SERIAL_US MPI_US FIRST_US OTHERS_US [CHUNKS]\n");
        return 2;
    }
    struct truth truth;
    int provided, word = 0, other = 0;
    MPI_Op slow;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    begin(&truth);
    MPI_Op_create(dawdle, 1, &slow);
    double alone = atof(argv[2]) / 1e6, first = atof(argv[4]) / 1e6, others = atof(argv[5]) / 1e6;
    double serial = 0, parallel = 0;
    long chunks = argc > 6 ? atol(argv[6]) : 0;
    in_mpi = atof(argv[3]) / 1e6;
    for (long steps = atol(argv[1]); steps > 0; steps--) {
        serial += work(alone);
        TIMED(&truth, MPI_Reduce_local(&word, &other, 1, MPI_INT, slow));
#pragma omp parallel reduction(+ : parallel)
        {
            parallel += work(omp_get_thread_num() == 0 ? first : others);
#pragma omp for schedule(dynamic) nowait
            for (long chunk = 0; chunk < chunks; chunk++)
                __asm__ volatile("");
        }
    }
    printf("truth rank=%d elapsed=%.6f mpi=%.6f serial=%.6f parallel=%.6f\n", truth.rank, now() - truth.start, truth.mpi, serial, parallel);
    MPI_Finalize();
}
