/* A PMPI tool to preload. Like real ones, it makes MPI calls of its own inside the program's. */
#include <mpi.h>
#include <stdio.h>

static long seen;

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op operation, MPI_Comm communicator) {
    int size;
    PMPI_Type_size(type, &size);
    seen++;
    return PMPI_Allreduce(in, out, count, type, operation, communicator);
}

int MPI_Finalize(void) {
    PMPI_Barrier(MPI_COMM_WORLD);
    printf("tool saw %ld calls\n", seen);
    return PMPI_Finalize();
}
