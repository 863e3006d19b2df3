/* An uneven MPI+OpenMP program that checks its own sums, and runs for as long as it is wanted.
 *
 *   steady FILE
 *
 * It ends after the first iteration in which FILE exists. The heavy rank changes every fourth
 * iteration, and in each a worker forks a child that exits at once.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHUNKS = 32, LIGHT = 100000, HEAVY = 1000000 };

int main(int argc, char **argv) {
    int provided, rank, size, wrong = 0, stop = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 2) MPI_Abort(MPI_COMM_WORLD, 2);
    long it = 0;
    for (; !stop; it++) {
        uint64_t terms = rank == it / 4 % size ? HEAVY : LIGHT, mine = 0, all;
#pragma omp parallel for schedule(static) reduction(+ : mine, wrong)
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            for (volatile uint64_t term = 1; term <= terms; term++) mine += term;
            if (chunk == CHUNKS - 1) {
                int status = -1;
                pid_t child = fork();
                if (child == 0) _exit(7);
                wrong += waitpid(child, &status, 0) != child || WEXITSTATUS(status) != 7;
            }
        }
        MPI_Allreduce(&mine, &all, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        uint64_t heavy = HEAVY * (HEAVY + 1ull) / 2, light = LIGHT * (LIGHT + 1ull) / 2;
        wrong += all != CHUNKS * (heavy + (size - 1) * light);
        stop = rank == 0 && access(argv[1], F_OK) == 0;
        MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    printf("steady rank=%d iterations=%ld wrong=%d\n", rank, it, wrong);
    MPI_Finalize();
    return wrong != 0;
}
