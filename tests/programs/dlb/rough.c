/* Bad arguments, forks, processes that are killed in any call, and calls that may not enter the kernel. */
#include "pair.h"
#include <linux/seccomp.h>
#include <linux/filter.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void misuse(void) {
    char value[64];
    int count;
    IS(DLB_ERR_NOINIT, DLB_Lend());
    IS(DLB_ERR_NOINIT, DLB_Lend_sp(NULL));
    IS(DLB_ERR_NOINIT, DLB_PollDROM(NULL, NULL));
    IS(DLB_ERR_NOTALP, DLB_MonitoringRegionStart(NULL));
    IS(DLB_ERR_NOSHMEM, DLB_DROM_Detach());
    OK(DLB_Init(0, &mine, "--lewi --drom --talp --talp-summary=none"));
    for (int cpu = -1; cpu < 100000; cpu += 1025) {
        IS(DLB_ERR_PERM, DLB_LendCpu(cpu));
        IS(DLB_ERR_PERM, DLB_AcquireCpu(cpu));
    }
    IS(DLB_ERR_UNKNOWN, DLB_LendCpuMask(NULL));
    IS(DLB_ERR_UNKNOWN, DLB_GetVariable(NULL, value));
    IS(DLB_ERR_UNKNOWN, DLB_GetVariable("--lewi", NULL));
    IS(DLB_ERR_UNKNOWN, DLB_DROM_GetPidList(NULL, &count, 9));
    IS(DLB_ERR_UNKNOWN, DLB_DROM_SetProcessMaskStr(0, "1-x", 0));
    IS(DLB_ERR_PERM, DLB_DROM_SetProcessMaskStr(0, "1023", 0));
    IS(DLB_ERR_UNKNOWN, DLB_TALP_CollectPOPMetrics(NULL, NULL));
    IS(DLB_ERR_NOCOMP, DLB_GetGPUAffinity(value, sizeof value, false));
    IS(DLB_ERR_NOCOMP, DLB_AutoSizerStart());
    IS(DLB_ERR_NOCOMP, DLB_AutoSizerEnd());
    TRUE(DLB_Strerror(-99));

    /* A child starts with nothing, and its end is not its parent's. */
    int child = fork();
    if (!child) {
        IS(DLB_ERR_NOINIT, DLB_Lend());
        IS(DLB_NOUPDT, DLB_Finalize());
        IS(DLB_ERR_PERM, DLB_Init(0, &mine, "--lewi"));
        exit(0);
    }
    IS(0, status_of(child));
    OK(DLB_Lend());
    OK(DLB_Reclaim());
    OK(DLB_Finalize());
}

static void rampage(unsigned seed) {
    for (;;) {
        DLB_Init(0, &theirs, seed % 2 ? "--lewi --drom" : "--lewi --drom --mode=async");
        for (int call = 0; call < 20; call++) {
            DLB_AcquireCpuMask(&mine);
            DLB_Lend();
            DLB_Borrow();
            DLB_DROM_SetProcessMask(0, &theirs, 0);
            DLB_BarrierNamedRegister("killed", 0);
        }
        if (rand_r(&seed) % 2) DLB_Finalize();
    }
}

static void kills(void) {
    int count, pids[4];
    OK(DLB_Init(0, &mine, "--lewi --drom"));
    for (unsigned round = 0; round < 40; round++) {
        OK(DLB_Lend());
        int child = fork();
        if (!child) rampage(round);
        usleep(500 + 371 * round);
        kill(child, SIGKILL);
        IS(SIGKILL, status_of(child));
        /* It waits for no dead process, and has its CPUs again. */
        if (round % 8 == 0) OK(DLB_Barrier());
        TRUE(DLB_Reclaim() >= 0);
        for (int cpu = 0; cpu < half; cpu++) {
            SOON(DLB_CheckCpuAvailability(cpu) == DLB_SUCCESS);
        }
        OK(DLB_DROM_GetPidList(pids, &count, 4));
        IS(1, count);
    }
    OK(DLB_DROM_SetProcessMask(0, &all, 0));
    OK(DLB_Finalize());
}

/* The kernel kills a process that makes any system call but its last, or reads a clock that has no other way. */
static void hot_calls(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    int child = fork();
    if (!child) {
        OK(DLB_Init(0, &mine, "--lewi --drom --talp"));
        dlb_monitor_t *region = DLB_MonitoringRegionRegister("hot");
        OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules}));
        for (int round = 0; round < 100; round++) {
            OK(DLB_MonitoringRegionStart(region));
            OK(DLB_LendCpu(0));
            OK(DLB_ReclaimCpu(0));
            OK(DLB_Lend());
            OK(DLB_Borrow());
            IS(DLB_NOUPDT, DLB_PollDROM(NULL, NULL));
            OK(DLB_MonitoringRegionStop(region));
        }
        _exit(0);
    }
    IS(0, status_of(child));
}

int main(void) {
    split();
    A(misuse(); hot_calls(); kills());
    return join();
}
