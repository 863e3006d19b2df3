/* The codes that Ballast's DLB library returns. Errors are negative.
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DLB_ERRORS_H
#define DLB_ERRORS_H

enum DLBErrorCodes {
    _DLB_ERROR_LOWER_BOUND = -18,
    DLB_ERR_NOLEWI,  /* --lewi is off */
    DLB_ERR_NOTALP,  /* --talp is off */
    DLB_ERR_NOPOL,   /* the call is for masks and the process lends by count, or the reverse */
    DLB_ERR_NOMEM,   /* the shared memory is full */
    DLB_ERR_REQST,   /* too many requests */
    DLB_ERR_NOCOMP,  /* not with these options, or not in this library */
    DLB_ERR_NOENT,   /* no such variable or region */
    DLB_ERR_NOCBK,   /* no such callback */
    DLB_ERR_TIMEOUT, /* the other process did not poll within a second */
    DLB_ERR_PERM,    /* not the caller's to have or to do */
    DLB_ERR_PDIRTY,  /* the process has yet to poll for an earlier mask */
    DLB_ERR_NOPROC,  /* no such process */
    DLB_ERR_NOSHMEM, /* not attached */
    DLB_ERR_DISBLD,  /* after DLB_Disable */
    DLB_ERR_INIT,    /* started before */
    DLB_ERR_NOINIT,  /* not started */
    DLB_ERR_UNKNOWN, /* a null pointer, an unreadable mask, or a failure with no code of its own */
    DLB_SUCCESS,
    DLB_NOTED,  /* it will happen later */
    DLB_NOUPDT, /* there was nothing to do */
    _DLB_ERROR_UPPER_BOUND
};

#endif
