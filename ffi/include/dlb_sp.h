/* Ballast's DLB library for a process that stands for several: each handle has its own CPUs, options and
 * callbacks. Each function does what its namesake in dlb.h does.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_SP_H
#define DLB_SP_H

#include "dlb_errors.h"
#include "dlb_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Null on failure. */
dlb_handler_t DLB_Init_sp(int threads, const_dlb_cpu_set_t mask, const char *options);
int DLB_Finalize_sp(dlb_handler_t handle);
int DLB_Disable_sp(dlb_handler_t handle);
int DLB_Enable_sp(dlb_handler_t handle);
int DLB_SetMaxParallelism_sp(dlb_handler_t handle, int most);
int DLB_UnsetMaxParallelism_sp(dlb_handler_t handle);
int DLB_CallbackSet_sp(dlb_handler_t handle, dlb_callbacks_t which, dlb_callback_t function, void *argument);
int DLB_CallbackGet_sp(dlb_handler_t handle, dlb_callbacks_t which, dlb_callback_t *function, void **argument);
int DLB_Lend_sp(dlb_handler_t handle);
int DLB_LendCpu_sp(dlb_handler_t handle, int cpu);
int DLB_LendCpus_sp(dlb_handler_t handle, int count);
int DLB_LendCpuMask_sp(dlb_handler_t handle, const_dlb_cpu_set_t mask);
int DLB_Reclaim_sp(dlb_handler_t handle);
int DLB_ReclaimCpu_sp(dlb_handler_t handle, int cpu);
int DLB_ReclaimCpus_sp(dlb_handler_t handle, int count);
int DLB_ReclaimCpuMask_sp(dlb_handler_t handle, const_dlb_cpu_set_t mask);
int DLB_Borrow_sp(dlb_handler_t handle);
int DLB_BorrowCpu_sp(dlb_handler_t handle, int cpu);
int DLB_BorrowCpus_sp(dlb_handler_t handle, int count);
int DLB_BorrowCpuMask_sp(dlb_handler_t handle, const_dlb_cpu_set_t mask);
int DLB_BorrowCpusInMask_sp(dlb_handler_t handle, int count, const_dlb_cpu_set_t mask);
int DLB_AcquireCpu_sp(dlb_handler_t handle, int cpu);
int DLB_AcquireCpus_sp(dlb_handler_t handle, int count);
int DLB_AcquireCpuMask_sp(dlb_handler_t handle, const_dlb_cpu_set_t mask);
int DLB_AcquireCpusInMask_sp(dlb_handler_t handle, int count, const_dlb_cpu_set_t mask);
int DLB_Return_sp(dlb_handler_t handle);
int DLB_ReturnCpu_sp(dlb_handler_t handle, int cpu);
int DLB_ReturnCpuMask_sp(dlb_handler_t handle, const_dlb_cpu_set_t mask);
int DLB_CheckCpuAvailability_sp(dlb_handler_t handle, int cpu);
int DLB_PollDROM_sp(dlb_handler_t handle, int *count, dlb_cpu_set_t mask);
int DLB_PollDROM_Update_sp(dlb_handler_t handle);
int DLB_GetVariable_sp(dlb_handler_t handle, const char *variable, char *value);
int DLB_SetVariable_sp(dlb_handler_t handle, const char *variable, const char *value);
int DLB_PrintVariables_sp(dlb_handler_t handle, int all);

#ifdef __cplusplus
}
#endif
#endif
