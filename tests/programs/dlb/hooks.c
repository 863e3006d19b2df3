/* A tool that wraps MPI itself, and tells the DLB library through its hooks. */
#include <mpi.h>

void DLB_MPI_Allreduce_enter(const void *, void *, int, MPI_Datatype, MPI_Op, MPI_Comm);
void DLB_MPI_Allreduce_leave(void);

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op operation, MPI_Comm world) {
    DLB_MPI_Allreduce_enter(from, to, count, type, operation, world);
    int code = PMPI_Allreduce(from, to, count, type, operation, world);
    DLB_MPI_Allreduce_leave();
    return code;
}
