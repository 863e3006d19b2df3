//! `dlb_talp.h`.

use super::{
    Out, Text,
    basic::value,
    drom::cpu_count,
    put, put_all,
    types::{Monitor, NodeMetrics, NodeTimes, PopMetrics},
};
use crate::{
    code::Code,
    drom, instance,
    talp::{self, lane, outside, regions::Handle},
};
use ballast_common::{sheet::GLOBAL, units::Pid};
use std::ffi::c_int;

/// A `dlb_monitor_t *`, `DLB_GLOBAL_REGION` or `DLB_LAST_OPEN_REGION`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Region(*const Monitor);

impl Region {
    #[inline]
    fn handle(self) -> Handle {
        match self.0.addr() {
            0 => Handle::Global,
            1 => Handle::LastOpen,
            // SAFETY: any other is a monitor that was handed out, and none is ever freed.
            _ => Handle::Number(unsafe { &*self.0 }.number),
        }
    }
}

fn region_name(name: Text) -> String {
    name.get().map_or(GLOBAL.into(), Into::into)
}

export! {
    fn DLB_TALP_Attach() {
        // A third party's own calls are not to be timed.
        lane::with(|thread| thread.is_observer.set(thread.is_observer.get() || instance::main().is_err()));
        drom::attach()
    }

    fn DLB_TALP_Detach() {
        drom::detach()
    }

    fn DLB_TALP_GetNumCPUs(count: Out<c_int>) {
        cpu_count(count)
    }

    fn DLB_TALP_GetNumCpus(count: Out<c_int>) {
        cpu_count(count)
    }

    fn DLB_TALP_GetPidList(list: *mut Pid, count: Out<c_int>, most: c_int) {
        put_all(list, count, most, drom::processes())
    }

    fn DLB_TALP_GetTimes(pid: Pid, mpi: Out<f64>, useful: Out<f64>) {
        let load = outside::process(pid)?;
        put(mpi, load.mpi.seconds()).and(put(useful, load.useful.seconds()))
    }

    fn DLB_TALP_GetNodeTimes(name: Text, list: *mut NodeTimes, count: Out<c_int>, most: c_int) {
        let times = |(pid, load): outside::Part| NodeTimes { pid: pid.0, mpi: load.mpi, useful: load.useful };
        put_all(list, count, most, outside::region(&region_name(name), true).map(|it| it.into_iter().map(times).collect()))
    }

    fn DLB_TALP_QueryPOPNodeMetrics(name: Text, metrics: Out<NodeMetrics>) {
        let name = region_name(name);
        put(metrics, NodeMetrics::new(&name, &outside::region(&name, true)?)?)
    }

    fn DLB_MonitoringRegionReset(region: Region) {
        talp::regions()?.reset(region.handle())
    }

    fn DLB_MonitoringRegionStart(region: Region) {
        talp::regions()?.start(region.handle())
    }

    fn DLB_MonitoringRegionStop(region: Region) {
        talp::regions()?.stop(region.handle())
    }

    fn DLB_MonitoringRegionReport(region: Region) {
        talp::print(region.handle())
    }

    fn DLB_MonitoringRegionsUpdate() {
        talp::regions()?.update()
    }

    fn DLB_TALP_CollectPOPMetrics(region: Region, metrics: Out<PopMetrics>) {
        let (name, whole, cpus) = talp::collect(region.handle())?;
        put(metrics, PopMetrics::new(&name, &whole, cpus))
    }

    fn DLB_TALP_CollectPOPNodeMetrics(region: Region, metrics: Out<NodeMetrics>) {
        let (name, parts) = talp::collect_node(region.handle())?;
        put(metrics, NodeMetrics::new(&name, &parts)?)
    }

    fn DLB_TALP_CollectNodeMetrics(region: Region, metrics: Out<NodeMetrics>) {
        Ok(DLB_TALP_CollectPOPNodeMetrics(region, metrics))
    }
}

#[unsafe(no_mangle)]
extern "C" fn DLB_MonitoringRegionRegister(name: Text) -> Option<&'static Monitor> {
    // `DLB_LAST_OPEN_REGION` is no name.
    value(|| {
        talp::regions()?
            .register(Some(name).filter(|it| it.0.addr() != 1).ok_or(Code::UNKNOWN)?.bytes())
            .ok_or(Code::UNKNOWN)
    })
}

macro_rules! global_regions {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Option<&'static Monitor> {
            value(|| talp::regions()?.register(Some(GLOBAL.as_bytes())).ok_or(Code::UNKNOWN))
        }
    )*};
}
global_regions!(DLB_MonitoringRegionGetGlobal DLB_MonitoringRegionGetImplicit DLB_MonitoringRegionGetMPIRegion);
