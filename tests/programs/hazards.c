/* Uneven steps, taken in ways that trip up probes and unwinders.
 *
 *   hazards NAME        (see the table at the end)
 */
#define _GNU_SOURCE
#include "truth.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

static struct truth truth;

static void steps(void) {
    for (int index = 0; index < 80; index++) step(&truth, MPI_COMM_WORLD);
}

static jmp_buf escape;

static void jump_out(MPI_Comm *communicator, int *code, ...) { longjmp(escape, 1); }

static void with_longjmp(void) {
    MPI_Errhandler handler;
    TIMED(&truth, MPI_Comm_create_errhandler(jump_out, &handler));
    TIMED(&truth, MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler));
    for (volatile int index = 0; index < 80; index++) {
        /* Each escape leaves the time up to the next sample unknown. */
        if (index % 8 == 0) {
            if (!setjmp(escape)) TIMED(&truth, MPI_Send(NULL, 0, MPI_INT, 9999, 0, MPI_COMM_WORLD));
        }
        step(&truth, MPI_COMM_WORLD);
    }
}

static ucontext_t home, away;

static void coroutine(void) {
    for (;;) {
        step(&truth, MPI_COMM_WORLD);
        swapcontext(&away, &home);
    }
}

static void on_another_stack(void) {
    static char stack[1 << 20];
    getcontext(&away);
    away.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&away, coroutine, 0);
    for (int index = 0; index < 40; index++) {
        swapcontext(&home, &away);
        step(&truth, MPI_COMM_WORLD);
    }
}

/* Kills the process on the system calls that kernels use for probes, as an allow-list would. */
static void under_seccomp(void) {
    enum { URETPROBE = 335, UPROBE = 336 };
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, URETPROBE, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, UPROBE, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) abort();
    steps();
}

/* One child runs into probed code that it inherited, and the next runs another program. */
static void with_children(void) {
    for (int index = 0; index < 80; index++) {
        if (index % 8 == 0) {
            int status = 0, started = 0;
            pid_t child = fork();
            if (child == 0 && index % 16 == 0) execl("/bin/sh", "sh", "-c", "exit 7", (char *)NULL);
            if (child == 0) _exit(MPI_Initialized(&started) + started);
            waitpid(child, &status, 0);
            truth.checksum += status;
        }
        step(&truth, MPI_COMM_WORLD);
    }
}

static void then_exec(void) {
    steps();
    tell(&truth);
    MPI_Finalize();
    execl("/bin/sleep", "sleep", "0.1", (char *)NULL);
}

/* Open MPI's MPI_Start leaves by a jump through a pointer. */
static void persistent(void) {
    MPI_Request request;
    TIMED(&truth, truth.rank == 0 ? MPI_Ssend_init(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, &request)
                                  : MPI_Recv_init(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, &request));
    for (int index = 0; index < 400; index++) {
        TIMED(&truth, MPI_Start(&request));
        work_until(now() + 0.002 * share(&truth));
        TIMED(&truth, MPI_Wait(&request, MPI_STATUS_IGNORE));
    }
}

static void slow_sum(void *in, void *out, int *count, MPI_Datatype *type) {
    work_until(now() + 0.005);
    *(long *)out += *(long *)in;
}

/* Time in the application's own code is MPI time while MPI has called it. */
static void with_callback(void) {
    MPI_Op operation;
    TIMED(&truth, MPI_Op_create(slow_sum, 1, &operation));
    for (int index = 0; index < 80; index++) {
        work_until(now() + 0.005);
        meet(&truth, MPI_COMM_WORLD, operation);
    }
}

static void sleepy_sum(void *in, void *out, int *count, MPI_Datatype *type) { usleep(8000); }

/* Sleeps through most of each call, in libc, which the application sleeps in too. */
static void blocked(void) {
    MPI_Op operation;
    long in = 0, out = 0;
    TIMED(&truth, MPI_Op_create(sleepy_sum, 1, &operation));
    for (int index = 0; index < 80; index++) {
        usleep(truth.rank == 0 ? 4000 : 100);
        TIMED(&truth, MPI_Reduce_local(&in, &out, 1, MPI_LONG, operation));
    }
    meet(&truth, MPI_COMM_WORLD, MPI_SUM);
}

static void step_in_handler(int signal) { step(&truth, MPI_COMM_WORLD); }

static void in_signal_handler(void) {
    signal(SIGUSR1, step_in_handler);
    for (int index = 0; index < 80; index++) raise(SIGUSR1);
}

/* Works in code that has no file and no unwind table. */
static void generated(void) {
    const unsigned char count_down[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3}; /* dec rdi; jnz; ret */
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void (*spin)(long) = memcpy(page, count_down, sizeof count_down);
    for (int index = 0; index < 80; index++) {
        for (double end = now() + 0.01 * share(&truth); now() < end;) spin(100000);
        meet(&truth, MPI_COMM_WORLD, MPI_SUM);
    }
}

static int recurse(volatile int depth) {
    if (depth == 0) steps();
    return depth ? recurse(depth - 1) + depth : 0;
}

static void deep(void) { truth.checksum += recurse(1000); }

static void aborts(void) {
    steps();
    tell(&truth);
    if (truth.rank == 0) MPI_Abort(MPI_COMM_WORLD, 42);
    pause();
}

static void killed(void) {
    steps();
    tell(&truth);
    meet(&truth, MPI_COMM_WORLD, MPI_SUM);
    raise(SIGKILL);
}

static const struct {
    const char *name;
    void (*run)(void);
} hazards[] = {
    {"longjmp", with_longjmp}, {"stack", on_another_stack}, {"seccomp", under_seccomp},
    {"fork", with_children},   {"exec", then_exec},         {"persistent", persistent},
    {"callback", with_callback}, {"signal", in_signal_handler}, {"generated", generated},
    {"deep", deep},            {"abort", aborts},           {"kill", killed},
    {"blocked", blocked},
};

int main(int argc, char **argv) {
    for (size_t index = 0; argc == 2 && index < sizeof hazards / sizeof *hazards; index++) {
        if (strcmp(argv[1], hazards[index].name) == 0) {
            MPI_Init(&argc, &argv);
            begin(&truth);
            hazards[index].run();
            tell(&truth);
            return MPI_Finalize();
        }
    }
    fprintf(stderr, "usage: hazards NAME\n");
    return 2;
}
