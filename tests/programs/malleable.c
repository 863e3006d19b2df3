/* A malleable task for tests and benchmarks. Its first argument says what it does:
 *
 *   sizes N...               asks for each size in turn, and waits for it
 *   until FILE               adapts until FILE exists; with `serial` after it, only rank 0 works
 *   work STEPS MS [sleep]    shares so many milliseconds of each step between its ranks
 *   fail HOW                 its last rank fails, returns early, crashes, exits, aborts or misuses MPI
 *   values                   prints what dtg_task_get_val gives
 *   cost                     times an idle dtg_task_adapt beside two broadcasts
 *
 * In a coupling named "pair" it checks the communicators at every step. If user_data is "trace",
 * each callback prints a line. */
#include <dtg.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) if (!(condition)) return __LINE__

static const char *value(dtg_task_t *task, const char *key) {
    static char text[64];
    int flag;
    return dtg_task_get_val(task, key, text, sizeof text, &flag) || !flag ? "none" : text;
}

static int trace(dtg_task_t *task, const char *callback) {
    int added, removed, size = 0, members;
    MPI_Group_size(task->task_group_add, &added);
    MPI_Group_size(task->task_group_sub, &removed);
    MPI_Group_size(task->task_group, &members);
    if (task->task_comm != MPI_COMM_NULL) MPI_Comm_size(task->task_comm, &size);
    CHECK(size == task->task_size && members == size);
    if (!strcmp(value(task, "user_data"), "trace")) {
        int seat;
        MPI_Comm_rank(MPI_COMM_WORLD, &seat);
        printf("%s %d %s %d/%d dynamic=%d +%d -%d\n", task->task_id, seat, callback, task->task_rank, size,
               task->dynamic_process, added, removed);
        fflush(stdout);
    }
    return 0;
}

int init_func(dtg_task_t *task) {
    task->user_data = calloc(1, sizeof(int));
    return trace(task, "init");
}

int finalize_func(dtg_task_t *task) {
    free(task->user_data);
    return trace(task, "finalize");
}

static int share_step(dtg_task_t *task, const char *callback) {
    MPI_Bcast(task->user_data, 1, MPI_INT, 0, task->task_comm);
    return trace(task, callback);
}

int expand_send(dtg_task_t *task) { return share_step(task, "expand_send"); }
int expand_recv(dtg_task_t *task) { return share_step(task, "expand_recv"); }
int shrink_send(dtg_task_t *task) { return share_step(task, "shrink_send"); }
int shrink_recv(dtg_task_t *task) { return share_step(task, "shrink_recv"); }

static void spend(double seconds, int asleep) {
    if (asleep) {
        usleep((useconds_t)(seconds * 1e6));
    } else {
        for (double end = PMPI_Wtime() + seconds; PMPI_Wtime() < end;) continue;
    }
}

/* Every task of the coupling ends once all of them want to. */
static int agree(dtg_task_t *task, int *is_done) {
    dtg_task_coupling_t *pair = dtg_task_get_coupling(task, "pair");
    MPI_Allreduce(MPI_IN_PLACE, is_done, 1, MPI_INT, MPI_MIN, pair ? pair->comm : task->task_comm);
    if (!pair) return 0;
    int rank, size, before = 0, all = 0, place = -1;
    for (size_t i = 0; i < pair->n_tasks; i++) {
        if (!strcmp(pair->tasks[i], task->task_id)) before = all, place = (int)i;
        all += (int)pair->sizes[i];
    }
    MPI_Comm_rank(pair->comm, &rank);
    MPI_Comm_size(pair->comm, &size);
    CHECK(!strcmp(pair->name, "pair") && size == all && rank == before + task->task_rank);
    CHECK((pair->master_comm != MPI_COMM_NULL) == (task->task_rank == 0));
    if (task->task_rank == 0) {
        MPI_Allreduce(&task->task_size, &size, 1, MPI_INT, MPI_SUM, pair->master_comm);
        MPI_Comm_rank(pair->master_comm, &rank);
        CHECK(size == all && rank == place);
    }
    return 0;
}

static int fail(dtg_task_t *task, const char *how) {
    if (task->task_rank == task->task_size - 1) {
        if (!strcmp(how, "crash")) raise(SIGSEGV);
        if (!strcmp(how, "exit")) exit(0);
        if (!strcmp(how, "abort")) MPI_Abort(task->task_comm, 9);
        if (!strcmp(how, "misuse")) MPI_Send(NULL, 0, MPI_INT, 999, 0, task->task_comm);
        return strcmp(how, "early") ? 7 : 0;
    }
    int term, resized;
    if (!strcmp(how, "early")) dtg_task_adapt(task, &term, &resized);
    return MPI_Barrier(task->task_comm);
}

static int values(dtg_task_t *task) {
    int term, resized, flag;
    char small[4];
    CHECK(!dtg_task_set_col(task, "mine", "kept") && dtg_task_set_col(task, "num_max", "exec('x')"));
    CHECK(dtg_task_get_val(task, "mine", small, sizeof small, &flag) && flag && !strcmp(small, "kep"));
    CHECK(!dtg_task_get_coupling(task, "nowhere") && dtg_task_adapt(NULL, &term, &resized));
    while (!strcmp(value(task, "efficiency"), "none")) {
        spend(task->task_rank ? 0.002 : 0.02, 1);
        MPI_Barrier(task->task_comm);
        CHECK(!dtg_task_adapt(task, &term, &resized) && !term && !resized);
    }
    const char *keys[] = {"title", "user_data", "mine", "num_max", "pool_size", "efficiency", "mpi_seconds", "elapsed_seconds"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys && task->task_rank == 1; i++) printf("%s=%s\n", keys[i], value(task, keys[i]));
    for (int i = 0; i < task->argc && task->task_rank == 1; i++) printf("argv=%s\n", task->argv[i]);
    return task->argv[task->argc] != NULL;
}

static int cost(dtg_task_t *task) {
    enum { CALLS = 200000 };
    int term, resized, word = 0;
    for (int round = 0; round < 15; round++) {
        double start = MPI_Wtime();
        for (int i = 0; i < 2 * CALLS; i++) PMPI_Bcast(&word, 1, MPI_INT, 0, task->task_comm);
        MPI_Barrier(task->task_comm);
        double middle = MPI_Wtime();
        for (int i = 0; i < CALLS; i++) dtg_task_adapt(task, &term, &resized);
        MPI_Barrier(task->task_comm);
        if (!task->task_rank) printf("cost two=%g adapt=%g\n", (middle - start) / CALLS, (MPI_Wtime() - middle) / CALLS);
    }
    return 0;
}

/* Does one step, and gives whether it wants no more. */
static int take_step(dtg_task_t *task, int *step) {
    char **argv = task->argv;
    if (!strcmp(argv[0], "work")) {
        spend(atof(argv[2]) / 1e3 / task->task_size, task->argc > 3);
        return ++*step >= atoi(argv[1]);
    }
    if (!strcmp(argv[0], "until")) {
        spend(task->argc > 2 ? 0.02 * !task->task_rank : 0.02 / task->task_size, 1);
        return !access(argv[1], F_OK);
    }
    while (*step + 1 < task->argc && atoi(argv[*step + 1]) == task->task_size) ++*step;
    if (*step + 1 >= task->argc) return 1;
    if (!task->task_rank && strcmp(value(task, "num_max"), argv[*step + 1])) dtg_task_set_col(task, "num_max", argv[*step + 1]);
    spend(0.0005, 1);
    return 0;
}

int task_func(dtg_task_t *task) {
    CHECK(!trace(task, "func"));
    if (!strcmp(task->argv[0], "fail")) return fail(task, task->argv[1]);
    if (!strcmp(task->argv[0], "values")) return values(task);
    if (!strcmp(task->argv[0], "cost")) return cost(task);
    for (;;) {
        int is_done = take_step(task, task->user_data), term, resized, size = task->task_size, line = agree(task, &is_done);
        if (line || is_done) return line;
        CHECK(!dtg_task_adapt(task, &term, &resized));
        CHECK(resized || size == task->task_size);
        if (term) return !resized || task->task_rank != -1;
    }
}
