/* Ballast's DLB library: moving CPUs from one process to another for good.
 * A process that has this library takes a new mask over when it polls. The agent moves other ranks at once.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_DROM_H
#define DLB_DROM_H

#include "dlb_errors.h"
#include "dlb_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For a process that has not called DLB_Init. */
int DLB_DROM_Attach(void);
int DLB_DROM_Detach(void);

/* The node's CPUs, and the user's processes. */
int DLB_DROM_GetNumCpus(int *count);
int DLB_DROM_GetPidList(int *pids, int *count, int most);

/* A pid of 0 is the caller's. Reading its own mask is a poll, and gives DLB_NOTED if the mask is new. */
int DLB_DROM_GetProcessMask(int pid, dlb_cpu_set_t mask, dlb_drom_flags_t flags);
/* Takes the CPUs from whoever has them. The text is like 0,4-7 or 0xf1 or 0b11110001. */
int DLB_DROM_SetProcessMask(int pid, const_dlb_cpu_set_t mask, dlb_drom_flags_t flags);
int DLB_DROM_SetProcessMaskStr(int pid, const char *mask, dlb_drom_flags_t flags);

/* Keeps CPUs for a process that is to start, until PostFinalize. `environment` is as for DLB_PreInit. */
int DLB_DROM_PreInit(int pid, const_dlb_cpu_set_t mask, dlb_drom_flags_t flags, char ***environment);
int DLB_DROM_PostFinalize(int pid, dlb_drom_flags_t flags);
/* Gives a process back those of the CPUs taken from it that nobody has. */
int DLB_DROM_RecoverStolenCpus(int pid);

#ifdef __cplusplus
}
#endif
#endif
