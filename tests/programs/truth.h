/* What the test programs share: work of a known length, and their own account of their time. */
#ifndef TRUTH_H
#define TRUTH_H
#include <mpi.h>
#include <stdio.h>
#include <time.h>

struct truth {
    int rank;
    double start, mpi;
    long calls, checksum;
};

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void work_until(double deadline) {
    while (now() < deadline) {
    }
}

/* Rank 0 has a whole step to do, and the others 30% of one. */
static inline double share(const struct truth *truth) { return truth->rank == 0 ? 1.0 : 0.3; }

/* Times and counts one MPI call. */
#define TIMED(truth, call)              \
    do {                                \
        double before = now();          \
        (truth)->calls++;               \
        call;                           \
        (truth)->mpi += now() - before; \
    } while (0)

/* To be called as soon as MPI_Init has returned. */
static inline void begin(struct truth *truth) {
    truth->start = now();
    truth->mpi = 0;
    truth->calls = truth->checksum = 0;
    TIMED(truth, MPI_Comm_rank(MPI_COMM_WORLD, &truth->rank));
}

/* Meets the other ranks. */
static inline void meet(struct truth *truth, MPI_Comm communicator, MPI_Op operation) {
    long mine = truth->calls, all = 0;
    TIMED(truth, MPI_Allreduce(&mine, &all, 1, MPI_LONG, operation, communicator));
    truth->checksum += all;
}

/* One uneven step of 10 ms. */
static inline void step(struct truth *truth, MPI_Comm communicator) {
    work_until(now() + 0.01 * share(truth));
    meet(truth, communicator, MPI_SUM);
}

static inline void tell(const struct truth *truth) {
    printf("truth rank=%d elapsed=%.6f mpi=%.6f calls=%ld checksum=%ld\n", truth->rank,
           now() - truth->start, truth->mpi, truth->calls, truth->checksum);
    fflush(stdout);
}
#endif
