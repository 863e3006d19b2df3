/* DROM, barriers and TALP between two processes without MPI. */
#include "pair.h"

static void drom(void) {
    int count, pids[4], other = both->pids[!me];
    cpu_set_t mask, first = range(0, 1);
    A(OK(DLB_Init(0, &all, "--drom")); IS(DLB_ERR_INIT, DLB_Init(0, &all, "--drom")));
    B(IS(DLB_ERR_PERM, DLB_Init(0, &mine, "--drom")));
    B(IS(DLB_ERR_NOSHMEM, DLB_DROM_GetPidList(pids, &count, 4)); OK(DLB_DROM_Attach()));
    B(OK(DLB_DROM_GetNumCpus(&count)); TRUE(count >= 2 * half));
    B(OK(DLB_DROM_GetPidList(pids, &count, 4)); TRUE(count == 1 && pids[0] == other));
    B(OK(DLB_DROM_GetProcessMask(other, &mask, 0)); TRUE(CPU_EQUAL(&mask, &all)));
    B(IS(DLB_ERR_NOPROC, DLB_DROM_GetProcessMask(getpid(), &mask, 0)));
    B(OK(DLB_DROM_SetProcessMaskStr(other, "0", 0)); IS(DLB_ERR_PDIRTY, DLB_DROM_SetProcessMask(other, &all, 0)));
    B(IS(DLB_ERR_TIMEOUT, DLB_DROM_GetProcessMask(other, &mask, DLB_SYNC_QUERY)));
    A(IS(DLB_NOTED, DLB_DROM_GetProcessMask(0, &mask, 0)); TRUE(CPU_EQUAL(&mask, &first)));
    A(OK(DLB_DROM_SetProcessMask(0, &all, 0)); IS(DLB_NOUPDT, DLB_PollDROM(&count, &mask)));

    /* CPUs are taken for a process that is to come, and come back unasked or when asked for. */
    for (int returns = 0; returns < 2; returns++) {
        char **environment = calloc(1, sizeof *environment);
        B(IS(DLB_ERR_PERM, DLB_DROM_PreInit(getpid(), &mine, 0, &environment)));
        B(OK(DLB_DROM_PreInit(getpid(), &mine, DLB_STEAL_CPUS, &environment));
          TRUE(environment[0] && strstr(environment[0], "--preinit-pid=")));
        A(OK(DLB_PollDROM(&count, &mask)); TRUE(CPU_EQUAL(&mask, &mine)));
        B(OK(DLB_DROM_PostFinalize(getpid(), returns ? DLB_RETURN_STOLEN : 0)));
        B(if (!returns) OK(DLB_DROM_RecoverStolenCpus(other)));
        A(OK(DLB_PollDROM(&count, &mask)); TRUE(CPU_EQUAL(&mask, &all)));
        free(environment);
    }
    A(OK(DLB_PrintShmem(2, 0)); OK(DLB_Finalize()); IS(DLB_NOUPDT, DLB_Finalize()));
    B(OK(DLB_DROM_Detach()));
}

static void barriers(void) {
    dlb_barrier_t *named = NULL;
    A(OK(DLB_Init(0, &mine, "--lewi")); TRUE(named = DLB_BarrierNamedRegister("größe", DLB_BARRIER_LEWI_OFF)));
    B(OK(DLB_Init(0, &mine, "--lewi")); TRUE(named = DLB_BarrierNamedGet("größe", DLB_BARRIER_LEWI_OFF)));
    for (int round = 0; round < 100; round++) {
        if (me) usleep(100), both->rounds++;
        OK(round % 2 ? DLB_Barrier() : DLB_BarrierNamed(named));
        TRUE(both->rounds > round);
    }
    B(IS(1, DLB_BarrierDetach()); IS(1, DLB_BarrierNamedDetach(named)));
    A(OK(DLB_Barrier()); OK(DLB_BarrierNamed(named)));
    B(IS(2, DLB_BarrierAttach()); IS(2, DLB_BarrierNamedAttach(named)));

    /* The one that waits lends. */
    int code = DLB_NOUPDT;
    sched_setaffinity(0, sizeof mine, &mine);
    if (me) {
        SOON(code == DLB_SUCCESS || (code = DLB_BorrowCpu(0)) == DLB_SUCCESS);
        OK(DLB_LendCpu(0));
    }
    OK(DLB_Barrier());
    B(IS(DLB_NOUPDT, DLB_BorrowCpu(0)));
    sched_setaffinity(0, sizeof all, &all);
    A(OK(DLB_Finalize()));
    B(OK(DLB_Finalize()));
}

static void *observe(void *region) {
    OK(DLB_SetObserverRole(true));
    IS(DLB_ERR_PERM, DLB_MonitoringRegionStart(region));
    return NULL;
}

static void regions(void) {
    OK(DLB_Init(0, &mine, "--talp --talp-external-profiler --talp-summary=none"));
    dlb_monitor_t *outer = DLB_MonitoringRegionRegister("outer"), *inner = DLB_MonitoringRegionRegister("inner");
    dlb_monitor_t *global = DLB_MonitoringRegionGetGlobal();
    TRUE(outer == DLB_MonitoringRegionRegister("outer") && !strcmp(outer->name, "outer"));
    TRUE(DLB_MonitoringRegionRegister(NULL) != DLB_MonitoringRegionRegister(NULL));
    TRUE(global == DLB_MonitoringRegionGetImplicit() && global == DLB_MonitoringRegionGetMPIRegion());
    OK(DLB_MonitoringRegionStart(outer));
    IS(DLB_NOUPDT, DLB_MonitoringRegionStart(outer));
    for (int round = 0; round < 3; round++) {
        OK(DLB_MonitoringRegionStart(inner));
        usleep(10000);
        OK(DLB_MonitoringRegionStop(DLB_LAST_OPEN_REGION));
    }
    TRUE(inner->num_measurements == 3 && inner->elapsed_time >= 29900000 && inner->mpi_time == 0);
    /* They overlap too. */
    OK(DLB_MonitoringRegionStart(inner));
    OK(DLB_MonitoringRegionStop(outer));
    TRUE(outer->start_time < inner->start_time && inner->start_time <= outer->stop_time);
    TRUE(outer->elapsed_time >= inner->elapsed_time && outer->useful_time > 0);
    OK(DLB_MonitoringRegionStop(inner));
    IS(DLB_NOUPDT, DLB_MonitoringRegionStop(inner));
    OK(DLB_MonitoringRegionsUpdate());
    TRUE(global->useful_time >= outer->useful_time);
    OK(DLB_MonitoringRegionReset(inner));
    TRUE(inner->num_resets == 1 && inner->num_measurements == 0 && inner->elapsed_time == 0);
    pthread_t observer;
    pthread_create(&observer, NULL, observe, inner);
    pthread_join(observer, NULL);

    dlb_node_metrics_t node;
    dlb_node_times_t times[4];
    int count, pids[4];
    double mpi, useful;
    A(OK(DLB_MonitoringRegionReport(outer)));
    OK(DLB_TALP_CollectPOPNodeMetrics(outer, &node));
    TRUE(node.processes_per_node == 2 && node.total_useful_time > outer->useful_time);
    OK(DLB_TALP_CollectNodeMetrics(outer, &node));
    B(OK(DLB_Finalize()); OK(DLB_TALP_Attach()); OK(DLB_TALP_GetNumCPUs(&count)); TRUE(count >= 2 * half));
#ifndef DLB_API_TALP_H
    B(OK(DLB_TALP_GetNumCpus(&count)); TRUE(count >= 2 * half));
#endif
    B(OK(DLB_TALP_GetPidList(pids, &count, 4)); TRUE(count == 1 && pids[0] == both->pids[0]));
    B(OK(DLB_TALP_GetTimes(pids[0], &mpi, &useful)); TRUE(useful > 0.029));
    B(OK(DLB_TALP_GetNodeTimes("outer", times, &count, 4)); TRUE(count == 1 && times[0].useful_time > 29000000));
    B(OK(DLB_TALP_QueryPOPNodeMetrics("outer", &node)); TRUE(node.parallel_efficiency == 1));
    B(IS(DLB_ERR_NOENT, DLB_TALP_QueryPOPNodeMetrics("none", &node)); OK(DLB_TALP_Detach()));
    A(OK(DLB_Finalize()));
}

/* Last, since it changes the environment. */
static void reservation(void) {
    cpu_set_t mask;
    A(OK(DLB_PreInit(&all, NULL)));
    B(IS(DLB_ERR_PERM, DLB_Init(0, &mine, "--drom")));
    A(OK(DLB_Init(0, &all, "--drom")); OK(DLB_DROM_GetProcessMask(0, &mask, 0)); TRUE(CPU_EQUAL(&mask, &all)));
    A(OK(DLB_Finalize()));
}

int main(void) {
    int version[3];
    split();
    OK(DLB_GetVersion(version, version + 1, version + 2));
    IS(DLB_VERSION, version[0] << 16 | version[1] << 8 | version[2]);
    TRUE(strstr(DLB_Strerror(DLB_ERR_PERM), "DLB_ERR_PERM"));
    drom();
    barriers();
    regions();
    reservation();
    return join();
}
