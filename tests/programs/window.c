/* Preloaded, this prints the time from the return of MPI_Init to the call of MPI_Finalize.
 * It passes both on by name, so that a second tool still sees them.
 */
#define _GNU_SOURCE
#include "truth.h"
#include <dlfcn.h>

static double start;

int MPI_Init(int *argc, char ***argv) {
    int result = ((int (*)(int *, char ***))dlsym(RTLD_NEXT, "MPI_Init"))(argc, argv);
    start = now();
    return result;
}

int MPI_Finalize(void) {
    printf("window seconds=%.6f\n", now() - start);
    return ((int (*)(void))dlsym(RTLD_NEXT, "MPI_Finalize"))();
}
