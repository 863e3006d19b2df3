/* MPI_THREAD_MULTIPLE: in each rank two threads take uneven steps at once, and a third only works. */
#include "truth.h"
#include <pthread.h>

struct lane {
    struct truth truth;
    MPI_Comm communicator;
};

static void *take_steps(void *argument) {
    struct lane *lane = argument;
    /* The ranks take turns to wait, so that samples find every one of these threads in MPI. */
    for (int index = 0; index < 60; index++) {
        work_until(now() + ((index + lane->truth.rank) % 2 ? 0.012 : 0.001));
        meet(&lane->truth, lane->communicator, MPI_SUM);
    }
    return NULL;
}

static void *only_work(void *unused) {
    work_until(now() + 0.3);
    return unused;
}

int main(int argc, char **argv) {
    int provided;
    struct lane own = {.communicator = MPI_COMM_WORLD}, other;
    pthread_t caller, worker;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    if (provided != MPI_THREAD_MULTIPLE) MPI_Abort(MPI_COMM_WORLD, 3);
    begin(&own.truth);
    TIMED(&own.truth, MPI_Comm_dup(MPI_COMM_WORLD, &other.communicator));
    other.truth = (struct truth){.rank = own.truth.rank, .start = now()};
    pthread_create(&caller, NULL, take_steps, &other);
    pthread_create(&worker, NULL, only_work, NULL);
    take_steps(&own);
    pthread_join(caller, NULL);
    pthread_join(worker, NULL);
    /* A rank's time is the sum over its threads that call MPI. */
    own.truth.start -= now() - other.truth.start;
    own.truth.mpi += other.truth.mpi;
    own.truth.calls += other.truth.calls;
    own.truth.checksum += other.truth.checksum;
    tell(&own.truth);
    MPI_Finalize();
}
