/* Forty large transforms with FFTW, whose fftw_execute leaves by a jump through a pointer. */
#include "truth.h"
#include <fftw3.h>
#include <string.h>

enum { POINTS = 1 << 19 };

int main(int argc, char **argv) {
    struct truth truth;
    double transforming = 0;
    MPI_Init(&argc, &argv);
    begin(&truth);
    fftw_complex *points = fftw_alloc_complex(POINTS);
    fftw_plan plan = fftw_plan_dft_1d(POINTS, points, points, FFTW_FORWARD, FFTW_ESTIMATE);
    memset(points, 0, POINTS * sizeof *points);
    for (int index = 0; index < 40; index++) {
        double before = now();
        fftw_execute(plan);
        transforming += now() - before;
        work_until(now() + 0.002);
    }
    fftw_destroy_plan(plan);
    printf("truth rank=%d transforming=%.6f\n", truth.rank, transforming);
    MPI_Finalize();
}
