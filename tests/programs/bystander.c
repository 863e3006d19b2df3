/* Work that has nothing to do with MPI, and pays for the agent's hooks all the same.
 * Prints the time of one context switch, or of one fork and exec, in the median batch.
 *
 *   bystander switch|exec
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 51 };
static int there[2], back[2];

static int pass(int from, int to) {
    char byte;
    return read(from, &byte, 1) == 1 && write(to, &byte, 1) == 1;
}

static void switch_twice(void) {
    if (!pass(back[0], there[1])) exit(1);
}

static void run_a_program(void) {
    if (fork() == 0) _exit(execl("/bin/true", "true", (char *)NULL));
    wait(NULL);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    int switching = argc > 1 && strcmp(argv[1], "switch") == 0, rounds = switching ? 2000 : 20;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back) || write(back[1], "", 1) != 1) return 1;
    if (switching && fork() == 0) {
        close(there[1]);
        while (pass(there[0], back[1])) {
        }
        _exit(0);
    }
    double ns[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int round = 0; round < rounds; round++) (switching ? switch_twice : run_a_program)();
        clock_gettime(CLOCK_MONOTONIC, &end);
        ns[batch] = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / rounds / (1 + switching);
    }
    qsort(ns, BATCHES, sizeof *ns, ascending);
    printf("each ns=%.1f\n", ns[BATCHES / 2]);
}
