//! The desks of lent CPUs, in memory that is shared with the kernel programs, and their bells.

use super::maps::map_data;
use crate::lock;
use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::{MapData, PerfEventArray, perf::PerfEventArrayBuffer},
};
use ballast_common::{
    desk::{Bell, Desk},
    thread::MAX_CPUS,
    units::{Cpu, KernelPid, Pid},
};
use memmap2::{MmapOptions, MmapRaw};
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex},
};

/// A desk for each CPU.
pub struct Desks {
    memory: MmapRaw,
    bells: Mutex<PerfEventArray<MapData>>,
}

/// One CPU's desk, which the kernel keeps until this is dropped.
pub struct KeptDesk {
    desks: Arc<Desks>,
    cpu: Cpu,
}

/// That, with its bell.
pub struct OpenDesk {
    desk: KeptDesk,
    bell: PerfEventArrayBuffer<MapData>,
}

impl Desks {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let length = MAX_CPUS as usize * size_of::<Desk>();
        let memory = MmapOptions::new().len(length).map_raw(&map_data(ebpf, "DESKS")?.fd().as_fd());
        let bells = ebpf.take_map("BELLS").context("no map BELLS")?.try_into()?;
        Ok(Self {
            memory: memory.context("cannot map DESKS into memory")?,
            bells: Mutex::new(bells),
        })
    }

    #[expect(clippy::cast_ptr_alignment, reason = "a mapping starts at a page")]
    fn slot(&self, cpu: Cpu) -> *mut Desk {
        self.memory.as_mut_ptr().cast::<Desk>().wrapping_add((cpu.0 % MAX_CPUS) as usize)
    }

    /// A CPU's desk as it is now. Read from another CPU, its fields may be of different moments.
    pub fn read(&self, cpu: Cpu) -> Desk {
        // SAFETY: the slot is within the mapping, and any bytes make a `Desk`.
        unsafe { self.slot(cpu).read_volatile() }
    }

    /// Has the kernel keep a CPU's desk, for `owner` and the thread `usher`. Without an usher, it
    /// only counts the time that is lent.
    pub fn keep(self: &Arc<Self>, cpu: Cpu, owner: KernelPid, usher: Pid) -> Result<KeptDesk> {
        ensure!(self.read(cpu).owner == KernelPid(0), "CPU {cpu} is lent already");
        let mut desk = Desk::default();
        (desk.owner, desk.usher) = (owner, usher);
        // SAFETY: the slot is within the mapping, and the kernel writes only to desks with an owner.
        unsafe { self.slot(cpu).write_volatile(desk) };
        Ok(KeptDesk { desks: Arc::clone(self), cpu })
    }

    /// The same, with the bell.
    pub fn open(self: &Arc<Self>, cpu: Cpu, owner: KernelPid, usher: Pid) -> Result<OpenDesk> {
        let desk = self.keep(cpu, owner, usher)?;
        let bell = lock(&self.bells).open(cpu.0, Some(1));
        Ok(OpenDesk { desk, bell: bell.with_context(|| format!("cannot watch CPU {cpu}"))? })
    }
}

impl KeptDesk {
    /// The desk as it is now.
    pub fn read(&self) -> Desk {
        self.desks.read(self.cpu)
    }
}

impl OpenDesk {
    /// The desk as it is now.
    pub fn read(&self) -> Desk {
        self.desk.read()
    }

    /// Says what the bell is to ring for, and forgets that it has rung.
    pub fn set_bell(&mut self, bell: Bell) {
        self.bell.for_each(|_| ());
        // SAFETY: the slot is within the mapping, and the field is one aligned word.
        unsafe { (&raw mut (*self.desk.desks.slot(self.desk.cpu)).bell).write_volatile(bell) };
    }

    /// Readable when the bell has rung.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Drop for KeptDesk {
    fn drop(&mut self) {
        // SAFETY: as in `set_bell`.
        unsafe { (&raw mut (*self.desks.slot(self.cpu)).owner).write_volatile(KernelPid(0)) };
    }
}
