/* Uneven steps that keep time with the clock, so that they can be made to resonate with a sampler.
 *
 *   steps COUNT STEP_US [sleep]
 *
 * With `sleep` the ranks sleep through their work.
 */
#include "truth.h"
#include <stdlib.h>

static void sleep_until(double deadline) {
    struct timespec time = {(time_t)deadline, (long)((deadline - (time_t)deadline) * 1e9)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: steps COUNT STEP_US [sleep]\n");
        return 2;
    }
    struct truth truth;
    MPI_Init(&argc, &argv);
    begin(&truth);
    long count = atol(argv[1]);
    double length = atof(argv[2]) / 1e6;
    meet(&truth, MPI_COMM_WORLD, MPI_SUM);
    double origin = now();
    for (long index = 0; index < count; index++) {
        double deadline = origin + (index + 0.9 * share(&truth)) * length;
        (argc > 3 ? sleep_until : work_until)(deadline);
        meet(&truth, MPI_COMM_WORLD, MPI_SUM);
    }
    tell(&truth);
    MPI_Finalize();
}
