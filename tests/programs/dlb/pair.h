/* What the tests of the DLB library share: two processes that take turns, each with half of the CPUs.
 * A check that fails is printed and counted, and the rest go on. */
#ifndef PAIR_H
#define PAIR_H
#define _GNU_SOURCE
#include <dlb.h>
#include <dlb_drom.h>
#include <dlb_sp.h>
#include <dlb_talp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
    pthread_barrier_t turn;
    _Atomic int checks, failures, rounds;
    int pids[2];
} *both;

/* Which of the two this is, how many CPUs each has, and those. */
static int me, half;
static cpu_set_t mine, theirs, all;

static inline void check(int line, const char *what, long got, long wanted) {
    both->checks++;
    if (got == wanted) return;
    both->failures++;
    dprintf(1, "line %d: %s is %ld, not %ld\n", line, what, got, wanted);
}

#define IS(wanted, got) check(__LINE__, #got, (long)(got), wanted)
#define OK(call) check(__LINE__, #call, call, DLB_SUCCESS)
#define TRUE(fact) check(__LINE__, #fact, !!(fact), 1)
#define SOON(fact)                                                  \
    for (int try = 0; try < 5000 && !(fact); try++) usleep(1000); \
    TRUE(fact)
/* The first process, or the second, does this while the other waits. */
#define A(...) TURN(0, __VA_ARGS__)
#define B(...) TURN(1, __VA_ARGS__)
#define TURN(who, ...)                     \
    do {                                   \
        pthread_barrier_wait(&both->turn); \
        if (me == who) {                   \
            __VA_ARGS__;                   \
        }                                  \
        pthread_barrier_wait(&both->turn); \
    } while (0)

static inline cpu_set_t range(int first, int count) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu = first; cpu < first + count; cpu++) CPU_SET(cpu, &cpus);
    return cpus;
}

static inline void split(void) {
    pthread_barrierattr_t shared;
    both = mmap(NULL, sizeof *both, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&both->turn, &shared, 2);
    half = sysconf(_SC_NPROCESSORS_ONLN) / 2;
    me = fork() == 0;
    both->pids[me] = getpid();
    mine = range(me * half, half), theirs = range(!me * half, half), all = range(0, 2 * half);
    alarm(100);
    A();
}

/* Waits for a process, and gives its status. */
static inline int status_of(int pid) {
    int status = -1;
    waitpid(pid, &status, 0);
    return status;
}

/* What main returns. */
static inline int join(void) {
    if (me) return 0;
    IS(0, status_of(both->pids[1]));
    printf("%d checks, %d failures\n", both->checks, both->failures);
    return both->failures != 0;
}
#endif
