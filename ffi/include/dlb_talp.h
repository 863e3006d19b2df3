/* Ballast's DLB library: time in MPI and outside it, for regions. It needs --talp in DLB_ARGS.
 * OpenMP, GPUs and hardware counters are not measured, so their fields are constant.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_TALP_H
#define DLB_TALP_H

#include "dlb_errors.h"
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

/* In the place of a region: the one from start to end, by each of its names, and the one opened last. */
#define DLB_GLOBAL_REGION NULL
#define DLB_IMPLICIT_REGION DLB_GLOBAL_REGION
#define DLB_MPI_REGION DLB_GLOBAL_REGION
#define DLB_LAST_OPEN_REGION ((dlb_monitor_t *)1)
#define DLB_GLOBAL_REGION_NAME "Global"

/* Longer names are cut, to this many bytes with their end. */
enum { DLB_MONITOR_NAME_MAX = 128 };

/* A region of this process. Times are in nanoseconds, and are brought up to date as a region stops. */
typedef struct dlb_monitor_t {
    const char *name;
    int num_cpus; /* the threads that are timed */
    float avg_cpus; /* the CPUs that the process started with */
    int64_t cycles, instructions; /* always 0 */
    int num_measurements, num_resets;
    int64_t num_mpi_calls;
    int64_t num_omp_parallels, num_omp_tasks, num_gpu_runtime_calls; /* always 0 */
    int64_t start_time, stop_time; /* on CLOCK_MONOTONIC; stop_time is 0 while it is open */
    int64_t elapsed_time, useful_time, mpi_time;
    int64_t omp_load_imbalance_time, omp_scheduling_time, omp_serialization_time; /* always 0 */
    int64_t gpu_runtime_time, gpu_useful_time, gpu_communication_time, gpu_inactive_time; /* always 0 */
    void *_data; /* the library's own */
} dlb_monitor_t;

/* A region over all ranks. */
typedef struct dlb_pop_metrics_t {
    char name[DLB_MONITOR_NAME_MAX];
    int num_cpus, num_mpi_ranks, num_nodes;
    float avg_cpus;
    int num_gpus; /* always 0 */
    double cycles, instructions; /* always 0 */
    int64_t num_measurements, num_mpi_calls;
    int64_t num_omp_parallels, num_omp_tasks, num_gpu_runtime_calls; /* always 0 */
    int64_t elapsed_time, useful_time, mpi_time;
    int64_t omp_load_imbalance_time, omp_scheduling_time, omp_serialization_time, gpu_runtime_time; /* always 0 */
    double min_mpi_normd_proc, min_mpi_normd_node;
    int64_t gpu_useful_time, gpu_communication_time, gpu_inactive_time; /* always 0 */
    int64_t max_gpu_useful_time, max_gpu_active_time; /* always 0 */
    float parallel_efficiency, mpi_parallel_efficiency, mpi_communication_efficiency;
    float mpi_load_balance, mpi_load_balance_in, mpi_load_balance_out;
    float omp_parallel_efficiency, omp_load_balance, omp_scheduling_efficiency; /* always 1 */
    float omp_serialization_efficiency, device_offload_efficiency; /* always 1 */
    float gpu_parallel_efficiency, gpu_load_balance, gpu_communication_efficiency; /* always 0 */
    float gpu_orchestration_efficiency; /* always 0 */
} dlb_pop_metrics_t;

/* A region over this node's processes. */
typedef struct dlb_node_metrics_t {
    char name[DLB_MONITOR_NAME_MAX];
    int node_id, processes_per_node;
    int64_t total_useful_time, total_mpi_time, max_useful_time, max_mpi_time;
    float parallel_efficiency, communication_efficiency, load_balance;
} dlb_node_metrics_t;

/* One process in a region. */
typedef struct dlb_node_times_t {
    pid_t pid;
    int64_t mpi_time, useful_time;
} dlb_node_times_t;

#ifdef __cplusplus
extern "C" {
#endif

/* From outside. These see the user's processes that have this library, and ranks that the agent measures. */
int DLB_TALP_Attach(void);
int DLB_TALP_Detach(void);
int DLB_TALP_GetNumCPUs(int *count);
int DLB_TALP_GetNumCpus(int *count);
int DLB_TALP_GetPidList(int *pids, int *count, int most);
/* In seconds. A pid of 0 is the caller's. */
int DLB_TALP_GetTimes(int pid, double *mpi, double *useful);
int DLB_TALP_GetNodeTimes(const char *region, dlb_node_times_t *times, int *count, int most);
int DLB_TALP_QueryPOPNodeMetrics(const char *region, dlb_node_metrics_t *metrics);

/* From inside. A name gives the same region each time, and null a new one. Regions may nest and overlap. */
dlb_monitor_t *DLB_MonitoringRegionRegister(const char *name);
dlb_monitor_t *DLB_MonitoringRegionGetGlobal(void);
int DLB_MonitoringRegionStart(dlb_monitor_t *region);
int DLB_MonitoringRegionStop(dlb_monitor_t *region);
int DLB_MonitoringRegionReset(dlb_monitor_t *region);
/* Prints to standard error. */
int DLB_MonitoringRegionReport(const dlb_monitor_t *region);
/* Brings the times of the open regions up to date. */
int DLB_MonitoringRegionsUpdate(void);

/* Every rank must call the first, and every process on the node the second. */
int DLB_TALP_CollectPOPMetrics(dlb_monitor_t *region, dlb_pop_metrics_t *metrics);
int DLB_TALP_CollectPOPNodeMetrics(dlb_monitor_t *region, dlb_node_metrics_t *metrics);

/* Other names for GetGlobal and CollectPOPNodeMetrics. */
dlb_monitor_t *DLB_MonitoringRegionGetImplicit(void);
const dlb_monitor_t *DLB_MonitoringRegionGetMPIRegion(void);
int DLB_TALP_CollectNodeMetrics(dlb_monitor_t *region, dlb_node_metrics_t *metrics);

#ifdef __cplusplus
}
#endif
#endif
