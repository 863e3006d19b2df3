//! Times a rank's part in a task, as a region of the DLB library, which wraps MPI's calls. So the
//! agent and `ballast run` see each task too.

use anyhow::{Context, Result};
use ballast_common::units::Nanos;
use libloading::os::unix::Library;
use std::ffi::{CString, c_char, c_int};

/// `dlb_monitor_t`, as far as it is needed.
#[repr(C)]
struct Monitor {
    before: [u64; 12],
    useful: Nanos,
    mpi: Nanos,
}

type Switch = unsafe extern "C" fn(*const Monitor) -> c_int;

/// A region that is open until this is dropped.
pub(crate) struct Watch {
    monitor: *const Monitor,
    update: unsafe extern "C" fn() -> c_int,
    stop: Switch,
    /// The rank may have been in the same task before.
    earlier: [Nanos; 2],
}

impl Watch {
    pub(crate) fn start(name: &str) -> Result<Self> {
        let (library, name) = (Library::this(), CString::new(name)?);
        // SAFETY: the types are those of `dlb_talp.h`.
        unsafe {
            let monitor = library.get::<unsafe extern "C" fn(*const c_char) -> *const Monitor>(
                c"DLB_MonitoringRegionRegister",
            )?(name.as_ptr());
            let known = monitor
                .as_ref()
                .context("the DLB library does not time this rank: is TALP off in DLB_ARGS?")?;
            let (update, stop) = (
                *library.get(c"DLB_MonitoringRegionsUpdate")?,
                *library.get(c"DLB_MonitoringRegionStop")?,
            );
            let watch = Self { monitor, update, stop, earlier: [known.useful, known.mpi] };
            library.get::<Switch>(c"DLB_MonitoringRegionStart")?(monitor);
            Ok(watch)
        }
    }

    /// The time since the start, and how much of that was in MPI.
    pub(crate) fn read(&self) -> [Nanos; 2] {
        // SAFETY: a monitor is never freed.
        let Monitor { useful, mpi, .. } = unsafe {
            (self.update)();
            self.monitor.read()
        };
        let mpi = mpi - self.earlier[1];
        [useful - self.earlier[0] + mpi, mpi]
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // SAFETY: it is the monitor that was started.
        unsafe { (self.stop)(self.monitor) };
    }
}
