// Uneven steps, between which an error handler throws an exception through MPI.
#include "truth.h"
#include <stdexcept>

static void fail(MPI_Comm *, int *, ...) { throw std::runtime_error("no such rank"); }

int main(int argc, char **argv) {
    struct truth truth;
    MPI_Errhandler handler;
    MPI_Init(&argc, &argv);
    begin(&truth);
    TIMED(&truth, MPI_Comm_create_errhandler(fail, &handler));
    TIMED(&truth, MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler));
    for (int index = 0; index < 80; index++) {
        try {
            TIMED(&truth, MPI_Send(&index, 1, MPI_INT, 9999, 0, MPI_COMM_WORLD));
        } catch (const std::runtime_error &) {
            truth.checksum += 1000000;
        }
        step(&truth, MPI_COMM_WORLD);
    }
    tell(&truth);
    MPI_Finalize();
}
