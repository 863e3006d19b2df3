//! `dlb_drom.h`, and the two functions for masks that DLB's Python module uses.

use super::{
    Out, Text, cpus,
    environment::{self, Environment},
    put, put_all,
};
use crate::{
    code::{Answer, Code},
    drom,
    system::{self, Mask},
    warn,
};
use ballast_common::{cpus::CpuSet, units::Pid};
use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
};

fn parse(mask: Text) -> Result<CpuSet, Code> {
    let text = mask.get()?;
    // DLB prints masks in brackets, and reads them so.
    text.trim().trim_start_matches('[').trim_end_matches(']').parse().map_err(|error| {
        warn(error);
        Code::UNKNOWN
    })
}

pub(super) fn cpu_count(count: Out<c_int>) -> Answer {
    put(count, system::cpus().len().try_into().unwrap_or(0))
}

export! {
    fn DLB_DROM_Attach() {
        drom::attach()
    }

    fn DLB_DROM_Detach() {
        drom::detach()
    }

    fn DLB_DROM_GetNumCpus(count: Out<c_int>) {
        cpu_count(count)
    }

    fn DLB_DROM_GetPidList(list: *mut Pid, count: Out<c_int>, most: c_int) {
        put_all(list, count, most, drom::processes())
    }

    fn DLB_DROM_GetProcessMask(pid: Pid, mask: Out<Mask>, flags: u32) {
        let (cpus, code) = drom::mask_of(pid, flags)?;
        put(mask, system::to_mask(&cpus)).and(Ok(code))
    }

    fn DLB_DROM_SetProcessMask(pid: Pid, mask: Option<&Mask>, flags: u32) {
        drom::set_mask(pid, &cpus(mask)?, flags)
    }

    fn DLB_DROM_SetProcessMaskStr(pid: Pid, mask: Text, flags: u32) {
        drom::set_mask(pid, &parse(mask)?, flags)
    }

    fn DLB_DROM_PreInit(pid: Pid, mask: Option<&Mask>, flags: u32, environment: Environment) {
        let (cpus, mut environment) = (cpus(mask)?, environment);
        let reserved = drom::reserve(pid, &cpus, flags)?;
        environment::add_arguments(&mut environment, &drom::reservation_arguments(pid, Some(flags)))?;
        let threads = |old: Option<&str>| (old.is_some() && !cpus.is_empty()).then(|| cpus.len().to_string());
        environment::update(&mut environment, "OMP_NUM_THREADS", threads).and(Ok(reserved))
    }

    fn DLB_DROM_PostFinalize(pid: Pid, flags: u32) {
        drom::cancel(pid, flags)
    }

    fn DLB_DROM_RecoverStolenCpus(pid: Pid) {
        drom::recover(pid)
    }

    fn mu_parse_mask(text: Text, mask: Out<Mask>) {
        let cpus = if text.bytes().is_some_and(<[u8]>::is_empty) { Ok(CpuSet::default()) } else { parse(text) };
        put(mask, system::to_mask(&cpus.clone().unwrap_or_default())).and(cpus.map(|_| Code::SUCCESS))
    }
}

/// The text lasts until this thread's next call.
#[unsafe(no_mangle)]
extern "C" fn mu_to_str(mask: Option<&Mask>) -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    let text = CString::new(format!("[{}]", cpus(mask).unwrap_or_default())).unwrap_or_default();
    let keep = |kept: &RefCell<CString>| {
        kept.replace(text);
        kept.borrow().as_ptr()
    };
    TEXT.try_with(keep).unwrap_or(c"".as_ptr())
}
