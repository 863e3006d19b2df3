/* Every lending call, and what the callbacks then tell. With -DHANDLES, through dlb_sp.h. */
#include "pair.h"

#ifdef HANDLES
static dlb_handler_t handle;
#define DO(name, ...) DLB_##name##_sp(handle, ##__VA_ARGS__)
#define START(...) TRUE(handle = DLB_Init_sp(__VA_ARGS__))
#else
#define DO(name, ...) DLB_##name(__VA_ARGS__)
#define START(...) OK(DLB_Init(__VA_ARGS__))
#endif

/* What the callbacks have told. A call that lends tells nothing. */
static _Atomic int has[CPU_SETSIZE], threads, owned;
static void enable(int cpu, void *flags) { ((_Atomic int *)flags)[cpu] = 1; }
static void disable(int cpu, void *flags) { ((_Atomic int *)flags)[cpu] = 0; }
static void set_threads(int count, void *unused) { threads = count; }
static void set_mask(const_dlb_cpu_set_t mask, void *unused) { owned = CPU_COUNT((const cpu_set_t *)mask); }

static void note(const cpu_set_t *cpus, int flag) {
    for (int cpu = 0; cpu < 2 * half; cpu++)
        if (CPU_ISSET(cpu, cpus)) has[cpu] = flag;
}

static int held(void) {
    int count = 0;
    for (int cpu = 0; cpu < 2 * half; cpu++) count += has[cpu];
    return count;
}

static void start(const char *options) {
    A(START(0, &mine, options));
    B(START(0, &mine, options));
    OK(DO(CallbackSet, dlb_callback_enable_cpu, (dlb_callback_t)enable, has));
    OK(DO(CallbackSet, dlb_callback_disable_cpu, (dlb_callback_t)disable, has));
    note(&theirs, 0), note(&mine, 1);
}

static void end(void) {
    A(OK(DO(Finalize)));
    B(OK(DO(Finalize)));
}

#define LEND_ALL OK(DO(Lend)), note(&all, 0)

static void polling(void) {
    start("--lewi");
    B(IS(DLB_NOUPDT, DO(Borrow)); IS(DLB_NOUPDT, DO(BorrowCpu, 0)); IS(DLB_NOUPDT, DO(AcquireCpu, 0)));
    B(IS(DLB_ERR_PERM, DO(ReclaimCpu, 0)); IS(DLB_ERR_PERM, DO(CheckCpuAvailability, 0)));
    A(IS(DLB_NOUPDT, DO(ReclaimCpu, 0)); OK(DO(LendCpu, 0)); has[0] = 0);
    A(OK(DO(ReclaimCpu, 0)); TRUE(has[0]); OK(DO(LendCpu, 0)); has[0] = 0);
    B(OK(DO(BorrowCpu, 0)); TRUE(has[0]); OK(DO(CheckCpuAvailability, 0)); IS(DLB_NOUPDT, DO(ReturnCpu, 0)));
    A(IS(DLB_NOTED, DO(ReclaimCpu, 0)); TRUE(has[0]); IS(DLB_NOTED, DO(CheckCpuAvailability, 0)));
    B(IS(DLB_ERR_PERM, DO(CheckCpuAvailability, 0)); OK(DO(ReturnCpu, 0)); TRUE(!has[0]));
    A(OK(DO(CheckCpuAvailability, 0)));

    /* Each way to take all of the other's CPUs, with each way to get them back. */
    for (int way = 0; way < 8; way++) {
        A(OK(way % 2 ? DO(Lend) : DO(LendCpuMask, &mine)); note(&mine, 0));
        B(OK(way == 0   ? DO(Borrow)
             : way == 1 ? DO(BorrowCpus, half)
             : way == 2 ? DO(BorrowCpuMask, &theirs)
             : way == 3 ? DO(BorrowCpusInMask, half, &all)
             : way == 4 ? DO(AcquireCpus, half)
             : way == 5 ? DO(AcquireCpuMask, &theirs)
             : way == 6 ? DO(AcquireCpusInMask, half, &theirs)
                        : DO(AcquireCpus, DLB_MAX_CPUS));
          IS(2 * half, held()));
        A(IS(DLB_NOTED, way % 4 == 0   ? DO(Reclaim)
                        : way % 4 == 1 ? DO(ReclaimCpus, half)
                        : way % 4 == 2 ? DO(ReclaimCpuMask, &mine)
                                       : DO(AcquireCpuMask, &mine));
          IS(half, held()));
        B(OK(way % 2 ? DO(Return) : DO(ReturnCpuMask, &theirs)); IS(half, held()));
    }

    A(LEND_ALL);
    B(OK(DO(BorrowCpus, 1)); IS(half + 1, held()); OK(DO(SetMaxParallelism, half)); IS(half, held()));
    B(IS(DLB_NOUPDT, DO(Borrow)); OK(DO(UnsetMaxParallelism)); OK(DO(Borrow)); IS(2 * half, held()));
    B(OK(DO(Disable)); IS(half, held()); IS(DLB_ERR_DISBLD, DO(Borrow)); IS(DLB_NOUPDT, DO(Disable)));
    A(OK(DO(Reclaim)); IS(half, held()));
    B(OK(DO(Enable)); IS(DLB_NOUPDT, DO(Enable)); IS(DLB_ERR_NOPOL, DO(LendCpus, 1)));
    end();
}

static void asynchronous(void) {
    start("--lewi --mode=async");
    B(IS(DLB_NOTED, DO(AcquireCpu, 0)); TRUE(!has[0]));
    A(OK(DO(LendCpu, 0)); has[0] = 0);
    B(SOON(has[0]));
    A(IS(DLB_NOTED, DO(ReclaimCpu, 0)); SOON(has[0]));
    B(SOON(!has[0]); IS(DLB_ERR_NOCOMP, DO(Return)); OK(DO(AcquireCpus, DLB_DELETE_REQUESTS)));
    B(IS(DLB_NOTED, DO(AcquireCpus, half)));
    A(LEND_ALL);
    B(SOON(held() == 2 * half));
    A(IS(DLB_NOTED, DO(Reclaim)));
    B(SOON(held() == half); OK(DO(AcquireCpus, DLB_DELETE_REQUESTS)));
    A(LEND_ALL; OK(DO(Reclaim)));
    end();
}

static void by_count(void) {
    A(START(4, NULL, "--lewi --mode=async"));
    B(START(4, NULL, "--lewi --mode=async"));
    OK(DO(CallbackSet, dlb_callback_set_num_threads, (dlb_callback_t)set_threads, NULL));
    B(IS(DLB_NOTED, DO(AcquireCpus, 2)); IS(DLB_ERR_NOPOL, DO(LendCpu, 0)));
    A(OK(DO(LendCpus, 3)); IS(1, threads));
    B(SOON(threads == 6); OK(DO(Borrow)); IS(7, threads));
    A(OK(DO(Reclaim)); IS(4, threads));
    B(SOON(threads == 4));
    end();
}

static void settings(void) {
    char value[64];
    dlb_callback_t function;
    void *argument;
    int count;
    cpu_set_t mask;
    start("--drom");
    IS(DLB_ERR_NOLEWI, DO(Lend));
    OK(DO(CallbackGet, dlb_callback_enable_cpu, &function, &argument));
    TRUE(function == (dlb_callback_t)enable && argument == has);
    IS(DLB_ERR_NOCBK, DO(CallbackSet, 99, NULL, NULL));
    OK(DO(SetVariable, "--lewi-mpi-calls", "barrier"));
    OK(DO(GetVariable, "--lewi-mpi-calls", value));
    IS(0, strcmp(value, "barrier"));
    IS(DLB_ERR_PERM, DO(SetVariable, "--drom", "no"));
    IS(DLB_ERR_NOENT, DO(GetVariable, "--none", value));
    OK(DO(CallbackSet, dlb_callback_set_process_mask, (dlb_callback_t)set_mask, NULL));
    A(OK(DO(PrintVariables, 0)); IS(DLB_NOUPDT, DO(PollDROM, &count, &mask)));
    B(OK(DO(Finalize)); OK(DLB_DROM_Attach()); OK(DLB_DROM_SetProcessMask(both->pids[0], &all, 0)));
    A(OK(DO(PollDROM_Update)); IS(2 * half, owned));
    B(OK(DLB_DROM_SetProcessMask(both->pids[0], &mine, 0)); OK(DLB_DROM_Detach()));
    A(OK(DO(PollDROM, &count, &mask)); TRUE(count == half && CPU_EQUAL(&mask, &theirs)); OK(DO(Finalize)));
}

int main(void) {
    split();
    polling();
    asynchronous();
    by_count();
    settings();
    return join();
}
