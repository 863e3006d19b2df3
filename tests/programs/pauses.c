/* Spins for SECONDS, and prints the share of that time which short interruptions took.
 * That shows a cost of a tenth of a percent, which a comparison of run times on a noisy machine cannot.
 *
 *   pauses SECONDS
 */
#include "truth.h"
#include <stdlib.h>

int main(int argc, char **argv) {
    const double shortest = 0.5e-6, longest = 200e-6;
    MPI_Init(&argc, &argv);
    struct timespec unix_time;
    clock_gettime(CLOCK_REALTIME, &unix_time);
    printf("began at=%ld.%09ld\n", unix_time.tv_sec, unix_time.tv_nsec);
    fflush(stdout);
    double length = argc > 1 ? atof(argv[1]) : 1, start = now(), last = start, lost = 0;
    while (last - start < length) {
        double time = now();
        if (time - last > shortest && time - last < longest) lost += time - last;
        last = time;
    }
    printf("truth lost=%.6f\n", lost / length);
    return MPI_Finalize();
}
