/* Ballast's DLB library: lending, polling for masks, and barriers. Link with -ldlb or -ldlb_mpi.
 * Each int is a code of dlb_errors.h, unless its comment says otherwise.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_H
#define DLB_H

#include "dlb_errors.h"
#include "dlb_types.h"
#include <stdbool.h>
#include <stddef.h>

/* The release of DLB whose API this is. */
#define DLB_VERSION 0x030700

#ifdef __cplusplus
extern "C" {
#endif

/* With a mask, the process owns those CPUs and lends them by number. Without one it lends by count, and
 * has `threads`, or as many as OpenMP would start if that is 0. DLB_ARGS overrides `options`. */
int DLB_Init(int threads, const_dlb_cpu_set_t mask, const char *options);
int DLB_Finalize(void);
/* Keeps CPUs for this process or its descendants, and notes that in an environment: the process's own if
 * `environment` is null, and else a list from malloc, with its strings. */
int DLB_PreInit(const_dlb_cpu_set_t mask, char ***environment);

/* Disabling takes the process's own CPUs back, and leaves all others. */
int DLB_Disable(void);
int DLB_Enable(void);
/* CPUs beyond the limit are given up, borrowed ones first. */
int DLB_SetMaxParallelism(int most);
int DLB_UnsetMaxParallelism(void);

int DLB_CallbackSet(dlb_callbacks_t which, dlb_callback_t function, void *argument);
int DLB_CallbackGet(dlb_callbacks_t which, dlb_callback_t *function, void **argument);

/* Lend: others may use these CPUs, own or borrowed. No callback tells the caller. */
int DLB_Lend(void);
int DLB_LendCpu(int cpu);
int DLB_LendCpus(int count);
int DLB_LendCpuMask(const_dlb_cpu_set_t mask);

/* Reclaim: takes own CPUs back. DLB_NOTED says that a guest has yet to leave. */
int DLB_Reclaim(void);
int DLB_ReclaimCpu(int cpu);
int DLB_ReclaimCpus(int count);
int DLB_ReclaimCpuMask(const_dlb_cpu_set_t mask);

/* Borrow: takes CPUs that are idle now. */
int DLB_Borrow(void);
int DLB_BorrowCpu(int cpu);
int DLB_BorrowCpus(int count);
int DLB_BorrowCpuMask(const_dlb_cpu_set_t mask);
int DLB_BorrowCpusInMask(int count, const_dlb_cpu_set_t mask);

/* Acquire: reclaims, then borrows. With --mode=async, a request for the rest stands. */
int DLB_AcquireCpu(int cpu);
int DLB_AcquireCpus(int count);
int DLB_AcquireCpuMask(const_dlb_cpu_set_t mask);
int DLB_AcquireCpusInMask(int count, const_dlb_cpu_set_t mask);

/* Return: leaves borrowed CPUs that their owners have reclaimed. With --mode=async that happens unasked. */
int DLB_Return(void);
int DLB_ReturnCpu(int cpu);
int DLB_ReturnCpuMask(const_dlb_cpu_set_t mask);

/* DLB_SUCCESS: the caller may run there. DLB_NOTED: not yet. DLB_ERR_PERM: it must leave. */
int DLB_CheckCpuAvailability(int cpu);

/* Takes a new mask over, if DROM has left one. The second tells of it through the callback. */
int DLB_PollDROM(int *count, dlb_cpu_set_t mask);
int DLB_PollDROM_Update(void);

/* Barriers among the node's processes. Attach and Detach give how many then take part. */
int DLB_Barrier(void);
int DLB_BarrierAttach(void);
int DLB_BarrierDetach(void);
/* Both join the barrier, make it if need be, and give null on failure. */
dlb_barrier_t *DLB_BarrierNamedRegister(const char *name, dlb_barrier_flags_t flags);
dlb_barrier_t *DLB_BarrierNamedGet(const char *name, dlb_barrier_flags_t flags);
int DLB_BarrierNamed(dlb_barrier_t *barrier);
int DLB_BarrierNamedAttach(dlb_barrier_t *barrier);
int DLB_BarrierNamedDetach(dlb_barrier_t *barrier);

/* A variable is an option with its dashes. A value that is read takes up to 64 bytes. */
int DLB_GetVariable(const char *variable, char *value);
int DLB_SetVariable(const char *variable, const char *value);
/* Both print to standard error. */
int DLB_PrintVariables(int all);
int DLB_PrintShmem(int columns, dlb_printshmem_flags_t flags);

/* An observing thread neither lends nor is timed. */
int DLB_SetObserverRole(bool observes);
int DLB_GetVersion(int *major, int *minor, int *patch);
const char *DLB_Strerror(int code);

/* These warn, and return DLB_ERR_NOCOMP. */
int DLB_GetGPUAffinity(char *buffer, size_t size, bool whole_ids);
int DLB_AutoSizerStart(void);
int DLB_AutoSizerEnd(void);

#ifdef __cplusplus
}
#endif
#endif
