/* Ranks that mostly sleep, so that hundreds fit on a small machine. They run until FILE exists.
 *
 *   idlers FILE EXTRA_THREADS
 */
#include <mpi.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *doze(void *unused) {
    while (sleep(2) == 0) {
    }
    return unused;
}

int main(int argc, char **argv) {
    int provided, found;
    pthread_t thread;
    if (argc != 3) return 2;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    for (int left = atoi(argv[2]); left > 0; left--) pthread_create(&thread, NULL, doze, NULL);
    while (access(argv[1], F_OK) != 0) {
        usleep(200000);
        for (int call = 0; call < 2000; call++)
            MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}
