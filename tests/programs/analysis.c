/* Stands for an analysis step: threads that compute all the time, with no MPI.
 *
 *   analysis THREADS FILE
 *
 * FILE is a lender's mark. The threads work while it exists, and then their CPU time is printed.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static void *work(void *file) {
    while (access(file, F_OK) != 0) usleep(2000);
    while (access(file, F_OK) == 0)
        for (volatile int step = 0; step < 100000; step++) continue;
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    alarm(120);
    pthread_t threads[64];
    int count = atoi(argv[1]) % 64;
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, work, argv[2]);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    printf("analysis cpu=%.6f\n", (double)clock() / CLOCKS_PER_SEC);
}
