/* Malleable MPI tasks, which `ballast tasks run` starts, grows and shrinks. See docs/malleable.md.
 *
 * Build a task with:  mpicc -shared -fPIC task.c -o libtask.so
 * It does not call MPI_Init or MPI_Finalize, and uses task_comm in the place of MPI_COMM_WORLD.
 * Functions and callbacks return 0 on success. Call the functions on the callback's own thread. */
#ifndef DTG_H
#define DTG_H

#include <mpi.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    char task_id[256];
    char **argv; /* The words of `args`, from argv[0] on. */
    int argc;
    MPI_Group task_group;
    MPI_Comm task_comm; /* MPI_COMM_NULL once this rank has been told to leave. */
    int task_rank;      /* Then -1. */
    int task_size;
    int dynamic_process;      /* Whether this rank joined the task while it ran. */
    MPI_Group task_group_add; /* During a resize, the ranks that come; else MPI_GROUP_EMPTY. */
    MPI_Group task_group_sub; /* Likewise those that go. Both are the task's last ranks. */
    void *user_data;          /* The task's own. It starts as NULL. */
    void *library_data;
} dtg_task_t;

/* It stays at its address, and a resize updates it. */
typedef struct {
    char *name;
    char **tasks;
    size_t n_tasks;
    size_t *sizes;
    MPI_Comm comm;        /* All ranks of the tasks, in the order of `tasks`. */
    MPI_Comm master_comm; /* Rank 0 of each task. MPI_COMM_NULL on the other ranks. */
} dtg_task_coupling_t;

typedef int (*dtg_user_init_func_t)(dtg_task_t *task);
typedef int (*dtg_user_fini_func_t)(dtg_task_t *task);
typedef int (*dtg_user_task_func_t)(dtg_task_t *task);
typedef int (*dtg_user_expand_send_func_t)(dtg_task_t *task);
typedef int (*dtg_user_expand_recv_func_t)(dtg_task_t *task);
typedef int (*dtg_user_shrink_send_func_t)(dtg_task_t *task);
typedef int (*dtg_user_shrink_recv_func_t)(dtg_task_t *task);

/* Sets a hint for the whole task, such as num_max, or keeps any other value on this rank. */
int dtg_task_set_col(dtg_task_t *task, const char *key, const char *value);

/* Sets *flag to whether there is a value, and copies it into the `size` bytes of buf. */
int dtg_task_get_val(dtg_task_t *task, const char *key, char *buf, int size, int *flag);

/* Resizes the task, if that is wanted. Every rank of task_comm calls it. A rank that gets *term
 * returns from its function. */
int dtg_task_adapt(dtg_task_t *task, int *term, int *resized);

/* NULL unless the task is in a coupling of that name. */
dtg_task_coupling_t *dtg_task_get_coupling(dtg_task_t *task, const char *coupling_name);

/* The layouts above depend on the MPI. This keeps the library linked with it, so that can be told. */
__attribute__((used)) static int (*const dtg_linked_with_mpi)(int *) = MPI_Initialized;

#ifdef __cplusplus
}
#endif
#endif
