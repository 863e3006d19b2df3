/* A process of many threads, for masks to be set on. It prints its id once they all run.
 *
 *   crowd THREADS nap|pin|stray|breed
 *
 * Each thread works for a moment every 20 ms, and shows the CPU that it did so on in its name.
 * With `pin`, thread N first pins itself to the Nth of the process's CPUs. With `stray` it pins
 * itself to CPU 0 again and again. With `breed` it keeps handing over to a new thread.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *mode;
static cpu_set_t start;
static pthread_barrier_t started;

static void pin(int cpu) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}

static void spawn(void *(*body)(void *), long number) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, (void *)number) != 0) exit(3);
    pthread_detach(thread);
}

static void *breed(void *unused) {
    usleep(2000);
    spawn(breed, 0);
    return unused;
}

static void *live(void *argument) {
    long number = (long)argument, skip = number % CPU_COUNT(&start);
    for (int cpu = 0; strcmp(mode, "pin") == 0 && skip >= 0; cpu++)
        if (CPU_ISSET(cpu, &start) && skip-- == 0) pin(cpu);
    pthread_barrier_wait(&started);
    if (number == 0) {
        printf("%d\n", getpid());
        fflush(stdout);
    } else if (strcmp(mode, "breed") == 0) {
        return breed(NULL);
    }
    for (;;) {
        char name[16];
        if (strcmp(mode, "stray") == 0) pin(0);
        snprintf(name, sizeof name, "on%d", sched_getcpu());
        pthread_setname_np(pthread_self(), name);
        usleep(20000);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    mode = argv[2];
    /* It ends by itself if a test forgets it. */
    alarm(300);
    sched_getaffinity(0, sizeof start, &start);
    pthread_barrier_init(&started, NULL, atoi(argv[1]));
    for (long number = 1; number < atoi(argv[1]); number++) spawn(live, number);
    live(NULL);
}
