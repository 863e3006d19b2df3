//! The functions by which a program hears that it has more CPUs, or fewer.

#![expect(unsafe_code, reason = "the program's functions are called as their types say")]

use crate::{
    code::Code,
    system::{self, Mask},
};
use ballast_common::{cpus::CpuSet, units::Cpu};
use std::{
    ffi::c_int,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

// `dlb_callbacks_t`, less one. DLB never calls the fifth.
const SET_THREADS: usize = 0;
const SET_ACTIVE: usize = 1;
const SET_PROCESS_MASK: usize = 2;
const ADD_ACTIVE: usize = 3;
const ENABLE: usize = 5;
const DISABLE: usize = 6;
const ENABLE_SET: usize = 7;
const DISABLE_SET: usize = 8;

/// Each function's address and its argument.
#[derive(Default)]
pub(crate) struct Callbacks([[AtomicUsize; 2]; 9]);

impl Callbacks {
    fn entry(&self, which: c_int) -> Result<&[AtomicUsize; 2], Code> {
        usize::try_from(which)
            .ok()
            .and_then(|it| self.0.get(it.checked_sub(1)?))
            .ok_or(Code::NO_CALLBACK)
    }

    /// # Safety
    /// `function` must be zero, or the address of a function of the type that `which` stands for.
    pub(crate) unsafe fn set(
        &self,
        which: c_int,
        function: usize,
        argument: usize,
    ) -> Result<(), Code> {
        let [known, its] = self.entry(which)?;
        its.store(argument, Relaxed);
        known.store(function, Release);
        Ok(())
    }

    pub(crate) fn get(&self, which: c_int) -> Result<[usize; 2], Code> {
        self.entry(which).map(|entry| entry.each_ref().map(|it| it.load(Acquire)))
    }

    pub(crate) fn clear(&self) {
        self.0.iter().for_each(|[function, _]| function.store(0, Release));
    }

    /// Whether the program looks after its threads itself.
    pub(crate) fn steer_threads(&self) -> bool {
        [SET_THREADS, SET_ACTIVE, ADD_ACTIVE, ENABLE, DISABLE, ENABLE_SET, DISABLE_SET]
            .into_iter()
            .any(|it| self.has(it))
    }

    #[inline]
    fn has(&self, which: usize) -> bool {
        self.0[which][0].load(Acquire) != 0
    }

    /// Says whether there was a function to call.
    #[inline]
    fn call<T>(&self, which: usize, value: impl FnOnce() -> T) -> bool {
        let [function, argument] = self.0[which].each_ref().map(|it| it.load(Acquire));
        // SAFETY: by the contract of `set`, and each caller here passes what its kind takes.
        let function = unsafe {
            std::mem::transmute_copy::<usize, Option<unsafe extern "C" fn(T, usize)>>(&function)
        };
        // SAFETY: likewise.
        function.map(|function| unsafe { function(value(), argument) }).is_some()
    }

    fn call_with(&self, which: usize, cpus: impl FnOnce() -> CpuSet) -> bool {
        self.has(which) && {
            let mask: Mask = system::to_mask(&cpus());
            self.call(which, || mask.as_ptr())
        }
    }

    pub(crate) fn set_threads(&self, count: u32) -> bool {
        self.call(SET_THREADS, || count)
    }

    pub(crate) fn set_process_mask(&self, cpus: &CpuSet) {
        self.call_with(SET_PROCESS_MASK, || cpus.clone());
    }

    /// Tells of one CPU, by the most fitting function that there is.
    #[inline]
    pub(crate) fn tell_one(&self, cpu: Cpu, is_gained: bool) {
        let (one, set) = if is_gained { (ENABLE, ENABLE_SET) } else { (DISABLE, DISABLE_SET) };
        if !self.call(one, || cpu.0)
            && (self.has(set) || self.has(ADD_ACTIVE) || self.has(SET_ACTIVE))
        {
            self.tell_all(&cpu.into(), is_gained);
        }
    }

    /// Tells of any number of CPUs.
    pub(crate) fn tell(&self, cpus: &CpuSet, is_gained: bool) {
        match cpus.len() {
            0 => {}
            1 => cpus.iter().for_each(|cpu| self.tell_one(cpu, is_gained)),
            _ => self.tell_all(cpus, is_gained),
        }
    }

    fn tell_all(&self, cpus: &CpuSet, is_gained: bool) {
        let (one, set) = if is_gained { (ENABLE, ENABLE_SET) } else { (DISABLE, DISABLE_SET) };
        if self.call_with(set, || cpus.clone()) || cpus.iter().all(|cpu| self.call(one, || cpu.0)) {
            return;
        }
        if is_gained {
            self.call_with(ADD_ACTIVE, || cpus.clone());
        } else {
            self.call_with(SET_ACTIVE, || &system::affinity() - cpus);
        }
    }
}
