/* Rank 0 computes on two plain threads, while rank 1 waits for it in one of the ways that MPI has.
 *
 *   waits barrier|recv|wait|probe|test|fence ROUNDS WORK_MS
 *
 * Rank 1 prints how late it noticed the end of each wait, in the median and at the 99th centile.
 */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void work(double length) {
    double end = seconds(CLOCK_THREAD_CPUTIME_ID) + length;
    while (seconds(CLOCK_THREAD_CPUTIME_ID) < end)
        for (volatile int step = 0; step < 20000; step++) continue;
}

static void *work_for_ever(void *unused) {
    for (;;) work(1);
    return unused;
}

static void meet(const char *how, int rank, MPI_Win window) {
    MPI_Request request;
    int done = 0;
    if (strcmp(how, "barrier") == 0) {
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (strcmp(how, "fence") == 0) {
        MPI_Win_fence(0, window);
    } else if (rank == 0) {
        MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    } else if (strcmp(how, "wait") == 0 || strcmp(how, "test") == 0) {
        MPI_Irecv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        while (how[0] == 't' && !done) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        if (strcmp(how, "probe") == 0) MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    enum { MOST = 4096 };
    static double sent[MOST], ended[MOST];
    int provided, rank, *base;
    if (argc != 4) return 2;
    int rounds = atoi(argv[2]) % MOST;
    MPI_Win window;
    pthread_t second;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate(sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    if (rank == 0) pthread_create(&second, NULL, work_for_ever, NULL);
    for (int round = 0; round < rounds; round++) {
        if (rank == 0) work(atof(argv[3]) / 1e3 * (0.9 + 0.2 * drand48()));
        sent[round] = seconds(CLOCK_MONOTONIC);
        meet(argv[1], rank, window);
        ended[round] = seconds(CLOCK_MONOTONIC);
    }
    MPI_Bcast(sent, rounds, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    for (int round = 0; round < rounds; round++) ended[round] -= sent[round];
    qsort(ended, rounds, sizeof *ended, ascending);
    if (rank == 1) printf("late median=%.6f worst=%.6f\n", ended[rounds / 2], ended[rounds * 99 / 100]);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
