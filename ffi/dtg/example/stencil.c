/* A malleable solver: heat spreads over a square plate, whose rows are shared between the ranks.
 *
 *   mpicc -O2 -shared -fPIC stencil.c -o libstencil.so
 *   ballast tasks run stencil.json
 *
 * Its arguments are ROWS STEPS [STEP:RANKS]... At each such STEP it asks for so many ranks, and waits
 * for them. The checksum is the same whatever the sizes were. */
#include <dtg.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int n, step;
    int first, rows; /* This rank's part. The arrays have a further row above and below. */
    double *now, *next;
} plate_t;

/* Where a rank's rows begin. A rank past the last has none. */
static int first_row(int n, int rank, int size) {
    return rank < size ? (int)((long)n * rank / size) : n;
}

static int take_part(plate_t *plate, int rank, int size) {
    plate->first = first_row(plate->n, rank, size);
    plate->rows = first_row(plate->n, rank + 1, size) - plate->first;
    plate->now = calloc((size_t)(plate->rows + 2) * plate->n, sizeof(double));
    plate->next = calloc((size_t)(plate->rows + 2) * plate->n, sizeof(double));
    return !plate->now || !plate->next;
}

/* The rows of `part` that `rank` of `size` has: how many, and from which row of the arrays on. */
static void overlap(const plate_t *part, int rank, int size, int *count, int *offset) {
    int from = first_row(part->n, rank, size), to = first_row(part->n, rank + 1, size);
    if (from < part->first) from = part->first;
    if (to > part->first + part->rows) to = part->first + part->rows;
    *count = to > from ? to - from : 0;
    *offset = to > from ? from - part->first + 1 : 0;
}

/* All four resize callbacks. Ranks come and go at the end, and task_comm then holds them all. */
int redistribute(dtg_task_t *task) {
    plate_t *plate = task->user_data, old = *plate;
    int all = task->task_size, added, removed;
    MPI_Group_size(task->task_group_add, &added);
    MPI_Group_size(task->task_group_sub, &removed);
    if (take_part(plate, task->task_rank, all - removed)) return 1;

    int sent[all], from[all], received[all], to[all];
    for (int rank = 0; rank < all; rank++) {
        overlap(&old, rank, all - removed, &sent[rank], &from[rank]);
        overlap(plate, rank, all - added, &received[rank], &to[rank]);
    }
    MPI_Datatype row;
    MPI_Type_contiguous(plate->n, MPI_DOUBLE, &row);
    MPI_Type_commit(&row);
    MPI_Alltoallv(old.now, sent, from, row, plate->now, received, to, row, task->task_comm);
    MPI_Type_free(&row);
    MPI_Bcast(&plate->step, 1, MPI_INT, 0, task->task_comm);
    free(old.now);
    free(old.next);
    return 0;
}

int start(dtg_task_t *task) {
    if (task->argc < 3 || atoi(task->argv[1]) < 1) return 2;
    plate_t *plate = task->user_data = calloc(1, sizeof *plate);
    if (!plate) return 1;
    plate->n = atoi(task->argv[1]);
    /* A rank that joins has no rows until `redistribute`. */
    if (task->dynamic_process) return 0;
    if (task->task_size > plate->n || take_part(plate, task->task_rank, task->task_size)) return 1;
    for (long cell = 0; cell < (long)plate->rows * plate->n; cell++)
        plate->now[plate->n + cell] = (double)(((long)plate->first * plate->n + cell) % 97);
    return dtg_task_set_col(task, "num_max", task->argc > 3 ? "1" : task->argv[1]);
}

static void advance(dtg_task_t *task, plate_t *plate) {
    int n = plate->n, rank = task->task_rank;
    int above = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int below = rank + 1 < task->task_size ? rank + 1 : MPI_PROC_NULL;
    double *now = plate->now, *last = now + (size_t)plate->rows * n;
    MPI_Sendrecv(now + n, n, MPI_DOUBLE, above, 0, last + n, n, MPI_DOUBLE, below, 0, task->task_comm, MPI_STATUS_IGNORE);
    MPI_Sendrecv(last, n, MPI_DOUBLE, below, 1, now, n, MPI_DOUBLE, above, 1, task->task_comm, MPI_STATUS_IGNORE);
    for (size_t row = n; row <= (size_t)plate->rows * n; row += n) {
        plate->next[row] = plate->next[row + n - 1] = 0;
        for (size_t at = row + 1; at < row + n - 1; at++)
            plate->next[at] = (now[at - n] + now[at + n] + now[at - 1] + now[at + 1]) / 4;
    }
    plate->now = plate->next;
    plate->next = now;
    plate->step++;
}

/* The ranks that the arguments want for this step, or null. */
static const char *wanted(const dtg_task_t *task, int step) {
    for (int i = 3; i < task->argc; i++)
        if (atoi(task->argv[i]) == step && strchr(task->argv[i], ':')) return strchr(task->argv[i], ':') + 1;
    return NULL;
}

int solve(dtg_task_t *task) {
    plate_t *plate = task->user_data;
    while (plate->step < atoi(task->argv[2])) {
        const char *ranks = wanted(task, plate->step);
        if (!ranks || atoi(ranks) == task->task_size) {
            advance(task, plate);
        } else if (task->task_rank == 0) {
            char had[16];
            int has;
            if (dtg_task_get_val(task, "pool_size", had, sizeof had, &has) || atoi(ranks) > atoi(had)) return 2;
            dtg_task_get_val(task, "num_max", had, sizeof had, &has);
            if ((!has || strcmp(had, ranks)) && dtg_task_set_col(task, "num_max", ranks)) return 2;
        }
        /* Last in the loop, so that a rank that joins begins where the others go on. */
        int term, resized;
        if (dtg_task_adapt(task, &term, &resized)) return 1;
        if (term) return 0;
    }
    uint64_t own = 0, sum;
    for (long cell = 0; cell < (long)plate->rows * plate->n; cell++) {
        uint64_t bits;
        memcpy(&bits, &plate->now[plate->n + cell], sizeof bits);
        own += bits * (2 * ((uint64_t)plate->first * plate->n + cell) + 1);
    }
    MPI_Reduce(&own, &sum, 1, MPI_UINT64_T, MPI_SUM, 0, task->task_comm);
    if (task->task_rank == 0) printf("%s checksum %016" PRIx64 "\n", task->task_id, sum);
    return 0;
}

int finish(dtg_task_t *task) {
    plate_t *plate = task->user_data;
    free(plate->now);
    free(plate->next);
    free(plate);
    return 0;
}
