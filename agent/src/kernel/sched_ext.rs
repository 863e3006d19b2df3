//! Loads the `sched_ext` scheduler, and has it schedule the node for as long as anybody holds it.
//!
//! Nothing is pinned: when this process dies, the kernel goes back to its own scheduler.

use super::{
    btf::Types,
    features,
    loader::{self, kfuncs, links::StructOps},
    maps::{MapSet, Table},
};
use crate::{cpus::CpuSet, lock};
use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::Ebpf;
use aya_obj::Object;
use ballast_common::{
    scheduler::{Exit, Lease, Party, RINGS, Tally, WATCHDOG},
    settings::{SchedulerOffsets, SchedulerSettings, Settings},
    thread::CpuBits,
    units::{Cpu, Nanos, Pid},
};
use bytemuck::Zeroable;
use std::{
    ffi::CStr,
    fs,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::{Arc, Mutex, OnceLock, Weak},
};

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("BALLAST_SCHEDULER"));

const STATE: &str = "/sys/kernel/sched_ext";
/// The other programs' maps that the scheduler reads stacks with.
const SHARED: [&str; 3] = ["LAYOUTS", "SPANS", "TABLES"];
/// `SCX_ECODE_ACT_RESTART`, kernel/sched/ext/internal.h.
const RESTART: u64 = 1 << 48;

/// Whether any process is loading a scheduler now.
pub fn is_loading() -> bool {
    std::fs::read(format!("{STATE}/state")).is_ok_and(|it| it == b"enabling\n")
}

/// Fails unless the kernel has `sched_ext`.
pub fn require() -> Result<()> {
    ensure!(Path::new(STATE).exists(), "this kernel has no sched_ext");
    Ok(())
}

/// Fails, naming it, if a scheduler is loaded.
pub fn require_vacancy() -> Result<()> {
    let read = |file| fs::read_to_string(Path::new(STATE).join(file)).unwrap_or_default();
    if read("state").trim() != "disabled" {
        bail!("another process has loaded the sched_ext scheduler {:?}", read("root/ops").trim());
    }
    Ok(())
}

/// The scheduler, whether or not it has been loaded yet.
pub struct SchedExt {
    settings: Settings,
    shared: MapSet,
    loaded: OnceLock<Result<Arc<Loaded>, String>>,
    reign: Mutex<Weak<Reign>>,
    /// When the kernel last ejected it for a fault.
    pub ejected: Mutex<Option<Nanos>>,
}

struct Loaded {
    callbacks: StructOps,
    cpus: u32,
    rings: Table<u32, CpuBits>,
    exit: Table<u32, Exit>,
    leases: Table<Cpu, Lease>,
    parties: Table<Pid, Party>,
    tallies: Table<Cpu, Tally>,
    /// The kernel cancels the timers of a map that nobody has open.
    _maps: MapSet,
}

/// One spell of scheduling the node. It ends when this is dropped, or the kernel ejects the scheduler.
pub struct Reign {
    loaded: Arc<Loaded>,
    /// The link, until an ejection has been seen.
    state: Mutex<Result<OwnedFd, Ejection>>,
}

/// Why the kernel took the node back.
#[derive(Clone, Debug)]
pub struct Ejection {
    /// In its own words.
    pub reason: String,
    /// Whether it asks for the scheduler to be loaded again, as it does when a CPU comes or goes.
    pub is_routine: bool,
}

impl SchedExt {
    pub(super) fn new(ebpf: &Ebpf, settings: Settings) -> Result<Self> {
        let shared = loader::share(ebpf, &SHARED)?;
        let (loaded, reign, ejected) = Default::default();
        Ok(Self { settings, shared, loaded, reign, ejected })
    }

    /// Has the verifier check it, unless that was done. A refusal carries the end of its log.
    pub fn prepare(&self) -> Result<()> {
        self.loaded().map(drop)
    }

    fn loaded(&self) -> Result<&Arc<Loaded>> {
        require()?;
        let load = || self.load().map(Arc::new).map_err(|error| format!("{error:#}"));
        self.loaded.get_or_init(load).as_ref().map_err(|error| anyhow!("{error}"))
    }

    fn load(&self) -> Result<Loaded> {
        let data = features::read_btf()?;
        let kernel = Types::parse(&data)?;
        let cpus = u32::try_from(aya::util::nr_cpus().map_err(|(_, error)| error)?)?;
        let options = SchedulerSettings {
            offsets: SchedulerOffsets::resolve(|structure, members| {
                kernel.offset(structure, members)
            })?,
            cpus,
            has_server: kernel.offset("rq", &["ext_server"]).is_ok().into(),
        };
        let mut object = Object::parse(&kfuncs::link(OBJECT, &kernel)?)?;
        let globals = [
            ("SETTINGS", bytemuck::bytes_of(&self.settings)),
            ("OPTIONS", bytemuck::bytes_of(&options)),
        ];
        let size = |name: &str| match name {
            "SEATS" | "ALARMS" | "TALLIES" | "LEASES" => Some(cpus),
            "RINGS" => Some(cpus * RINGS),
            _ => None,
        };
        let (types, maps) = loader::instantiate(&mut object, globals, &self.shared, size)?;
        let watchdog = u32::try_from(WATCHDOG.0 / Nanos::millis(1).0)?.to_ne_bytes();
        let callbacks = StructOps::load(
            (&object, types.as_fd()),
            (&kernel, "sched_ext_ops"),
            &["init", "init_task"],
            &[("name", b"ballast"), ("timeout_ms", &watchdog)],
        )?;
        Ok(Loaded {
            callbacks,
            cpus,
            rings: Table::among(&maps, "RINGS")?,
            exit: Table::among(&maps, "EXIT")?,
            leases: Table::among(&maps, "LEASES")?,
            parties: Table::among(&maps, "PARTIES")?,
            tallies: Table::among(&maps, "TALLIES")?,
            _maps: maps,
        })
    }

    /// The reign that is under way, if there is one.
    pub fn reign(&self) -> Option<Arc<Reign>> {
        lock(&self.reign).upgrade().filter(|it| it.ejection().is_none())
    }

    /// That, or else a new one. `rings` gives the other CPUs by their distance from one.
    pub fn start(&self, rings: impl Fn(Cpu) -> [CpuSet; RINGS as usize]) -> Result<Arc<Reign>> {
        if let Some(reign) = self.reign() {
            return Ok(reign);
        }
        let loaded = Arc::clone(self.loaded()?);
        require_vacancy()?;
        for (index, ring) in (0..).zip((0..loaded.cpus).map(Cpu).flat_map(rings)) {
            loaded.rings.insert(&index, &ring.0)?;
        }
        loaded.exit.insert(&0, &Exit::zeroed())?;
        let link = loaded.callbacks.link().context("the kernel refused to start the scheduler")?;
        let reign = Arc::new(Reign { loaded, state: Mutex::new(Ok(link)) });
        *lock(&self.reign) = Arc::downgrade(&reign);
        Ok(reign)
    }
}

impl Reign {
    /// Why it is over, if it is.
    pub fn ejection(&self) -> Option<Ejection> {
        let state = &mut *lock(&self.state);
        let exit = state.is_ok().then(|| self.loaded.exit.get(&0).ok()).flatten();
        if let Some(Exit { code, reason, message, .. }) = exit.filter(|it| it.kind != 0) {
            let text =
                |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
            let reason =
                [text(&reason), text(&message)].join(": ").trim_end_matches(": ").to_owned();
            *state = Err(Ejection { reason, is_routine: code & RESTART != 0 });
        }
        state.as_ref().err().cloned()
    }

    /// Says who lends a CPU.
    pub fn lease(&self, cpu: Cpu, lease: Lease) -> Result<()> {
        self.loaded.leases.insert(&cpu, &lease)
    }

    /// Says which CPUs a process that lends or borrows owns.
    pub fn enter(&self, process: Pid, party: &Party) -> Result<()> {
        self.loaded.parties.insert(&process, party)
    }

    /// Makes a process an ordinary one.
    pub fn leave(&self, process: Pid) {
        self.loaded.parties.remove(&process);
    }

    /// What has happened on a CPU since the scheduler was loaded.
    pub fn tally(&self, cpu: Cpu) -> Tally {
        self.loaded.tallies.get(&cpu).unwrap_or_default()
    }
}
