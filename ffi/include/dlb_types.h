/* The handles, flags and callbacks of Ballast's DLB library.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_TYPES_H
#define DLB_TYPES_H

/* Both point to a cpu_set_t. */
typedef void *dlb_cpu_set_t;
typedef const void *const_dlb_cpu_set_t;

typedef void *dlb_handler_t;
typedef struct dlb_barrier_t dlb_barrier_t;

/* Counts for DLB_AcquireCpus: withdraw what was asked for, and as many as there are. */
enum { DLB_DELETE_REQUESTS = 0, DLB_MAX_CPUS = 32767 };

typedef enum dlb_drom_flags_e {
    DLB_DROM_FLAGS_NONE = 0,
    DLB_STEAL_CPUS = 1,     /* take CPUs that others own */
    DLB_RETURN_STOLEN = 2,  /* give released CPUs back to those they were taken from */
    DLB_SYNC_QUERY = 4,     /* wait until the processes concerned have polled */
    DLB_SYNC_NOW = 8,       /* apply the caller's own mask at once, which is the default */
    DLB_NO_SYNC = 16,       /* leave the caller's own mask for its next poll */
    DLB_FREE_CPUS_SLURM = 32 /* refused with DLB_ERR_NOCOMP */
} dlb_drom_flags_t;

typedef enum dlb_printshmem_flags_e { DLB_COLOR_AUTO = 1, DLB_COLOR_ALWAYS = 2 } dlb_printshmem_flags_t;

/* Whether a process lends while it waits. With RUNTIME, --lewi-barrier-select decides. */
typedef enum dlb_barrier_flags_e {
    DLB_BARRIER_LEWI_OFF,
    DLB_BARRIER_LEWI_ON,
    DLB_BARRIER_LEWI_RUNTIME
} dlb_barrier_flags_t;

/* A change of CPUs is told through one callback: the first that is set of those for a CPU,
 * for a set, and for the active mask. For several CPUs, the one for a set comes first. */
typedef enum dlb_callbacks_e {
    dlb_callback_set_num_threads = 1, /* for a process that lends by count */
    dlb_callback_set_active_mask,
    dlb_callback_set_process_mask, /* DROM has changed what the process owns */
    dlb_callback_add_active_mask,
    dlb_callback_add_process_mask, /* never called */
    dlb_callback_enable_cpu,
    dlb_callback_disable_cpu,
    dlb_callback_enable_cpu_set,
    dlb_callback_disable_cpu_set
} dlb_callbacks_t;

/* Each of the types below is cast to this one to be set. The last argument is the one given then. */
typedef void (*dlb_callback_t)(void);
typedef void (*dlb_callback_set_num_threads_t)(int, void *);
typedef void (*dlb_callback_enable_cpu_t)(int, void *);
typedef dlb_callback_enable_cpu_t dlb_callback_disable_cpu_t;
typedef void (*dlb_callback_set_active_mask_t)(const_dlb_cpu_set_t, void *);
typedef dlb_callback_set_active_mask_t dlb_callback_set_process_mask_t, dlb_callback_add_active_mask_t,
    dlb_callback_add_process_mask_t, dlb_callback_enable_cpu_set_t, dlb_callback_disable_cpu_set_t;

#endif
