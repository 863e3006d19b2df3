//! The lending calls of `dlb.h` and `dlb_sp.h`.

use super::cpus;
use crate::{
    lewi::{
        Action::{Acquire, Borrow, Check, Lend, Reclaim, Return},
        Which,
    },
    system::Mask,
};
use std::ffi::c_int;

macro_rules! on_all {
    ($($action:ident $name:ident $handled:ident)*) => {
        export_both! {$(fn $name / $handled(instance) { instance.act($action, Which::All) })*}
    };
}

macro_rules! on_one {
    ($($action:ident $name:ident $handled:ident)*) => {
        export_both! {$(fn $name / $handled(instance, cpu: c_int) { instance.act_on($action, cpu) })*}
    };
}

macro_rules! on_some {
    ($($action:ident $name:ident $handled:ident)*) => {
        export_both! {$(fn $name / $handled(instance, count: c_int) { instance.act($action, Which::Some(count, None)) })*}
    };
}

macro_rules! on_mask {
    ($($action:ident $name:ident $handled:ident)*) => {
        export_both! {$(
            fn $name / $handled(instance, mask: Option<&Mask>) {
                instance.lender()?.act($action, Which::Mask(&cpus(mask)?))
            }
        )*}
    };
}

macro_rules! on_some_in_mask {
    ($($action:ident $name:ident $handled:ident)*) => {
        export_both! {$(
            fn $name / $handled(instance, count: c_int, mask: Option<&Mask>) {
                instance.act($action, Which::Some(count, cpus(mask).ok().as_ref()))
            }
        )*}
    };
}

on_all! {
    Lend DLB_Lend DLB_Lend_sp
    Reclaim DLB_Reclaim DLB_Reclaim_sp
    Borrow DLB_Borrow DLB_Borrow_sp
    Return DLB_Return DLB_Return_sp
}

on_one! {
    Lend DLB_LendCpu DLB_LendCpu_sp
    Reclaim DLB_ReclaimCpu DLB_ReclaimCpu_sp
    Acquire DLB_AcquireCpu DLB_AcquireCpu_sp
    Borrow DLB_BorrowCpu DLB_BorrowCpu_sp
    Return DLB_ReturnCpu DLB_ReturnCpu_sp
    Check DLB_CheckCpuAvailability DLB_CheckCpuAvailability_sp
}

on_some! {
    Lend DLB_LendCpus DLB_LendCpus_sp
    Reclaim DLB_ReclaimCpus DLB_ReclaimCpus_sp
    Acquire DLB_AcquireCpus DLB_AcquireCpus_sp
    Borrow DLB_BorrowCpus DLB_BorrowCpus_sp
}

on_mask! {
    Lend DLB_LendCpuMask DLB_LendCpuMask_sp
    Reclaim DLB_ReclaimCpuMask DLB_ReclaimCpuMask_sp
    Acquire DLB_AcquireCpuMask DLB_AcquireCpuMask_sp
    Borrow DLB_BorrowCpuMask DLB_BorrowCpuMask_sp
    Return DLB_ReturnCpuMask DLB_ReturnCpuMask_sp
}

on_some_in_mask! {
    Acquire DLB_AcquireCpusInMask DLB_AcquireCpusInMask_sp
    Borrow DLB_BorrowCpusInMask DLB_BorrowCpusInMask_sp
}

export_both! {
    fn DLB_Enable / DLB_Enable_sp(instance) {
        Ok(instance.set_enabled(true))
    }

    fn DLB_Disable / DLB_Disable_sp(instance) {
        Ok(instance.set_enabled(false))
    }

    fn DLB_SetMaxParallelism / DLB_SetMaxParallelism_sp(instance, most: c_int) {
        Ok(instance.lender()?.limit(most.try_into().unwrap_or(0)))
    }

    fn DLB_UnsetMaxParallelism / DLB_UnsetMaxParallelism_sp(instance) {
        Ok(instance.lender()?.limit(0))
    }
}
