//! Loads the kernel programs, attaches their hooks, and receives their events.
//!
//! Nothing is pinned: when the agent dies, the kernel removes all of it.

use super::{
    btf,
    desks::Desks,
    features,
    layers::{self, Recipe},
    loader,
    maps::Maps,
    sampler::Samplers,
    sched_ext::SchedExt,
    uprobes::Prober,
};
use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{MapData, RingBuf},
    programs::{KProbe, PerfEvent, Program, RawTracePoint, raw_trace_point::RawTracePointLink},
};
use aya_log::EbpfLogger;
use ballast_common::{
    event::Event,
    settings::{Offsets, Settings},
    thread::MAX_CPUS,
    units::{KernelPid, Pid},
    unwind::MAX_ROWS,
    window::filter_slot,
};
use nix::sys::{
    resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
    wait::{Id, WaitPidFlag, waitid},
};
use std::{
    collections::BTreeSet,
    fs,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    sync::Arc,
    thread,
};

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("BALLAST_EBPF"));

/// Hooks that cost little, and stay attached.
const LIFE: [(&str, &str); 3] = [
    ("forked", "sched_process_fork"),
    ("executed", "sched_process_exec"),
    ("exited", "sched_process_exit"),
];
/// Hooks that every context switch on the node pays for.
const SCHEDULER: [(&str, &str); 2] = [("switched", "sched_switch"), ("woken", "sched_wakeup")];

/// How many processes the maps hold: `least`, or four for each CPU if that is more.
pub fn room_for(least: u32) -> u32 {
    least.max(4 * aya::util::nr_cpus().ok().and_then(|cpus| u32::try_from(cpus).ok()).unwrap_or(0))
}

/// The size of each map that grows with the node. They are allocated whole, which takes time.
fn map_sizes(processes: u32) -> [(&'static str, u32); 6] {
    [
        ("PROCESSES", processes),
        ("LAYOUTS", processes),
        ("THREADS", 12 * processes),
        ("FUNCTIONS", 32 * processes),
        ("SPANS", 128 * processes),
        ("TABLES", (2032 * processes).clamp(MAX_ROWS / 2, MAX_ROWS)),
    ]
}

/// The loaded programs.
pub struct Programs {
    ebpf: Ebpf,
    events: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    scheduler: Vec<RawTracePointLink>,
    /// The slots of the kernel's filter that are set.
    filter: BTreeSet<u32>,
    /// How new code is noticed, for people.
    pub code_hook: &'static str,
    /// Their maps.
    pub maps: Arc<Maps>,
    /// What they note of CPUs that are lent.
    pub desks: Arc<Desks>,
    /// The scheduler, which is loaded only if it is needed.
    pub sched_ext: Arc<SchedExt>,
    /// The programs of the modules, likewise.
    pub layers: Arc<Recipe>,
    /// Attaches the uprobe programs.
    pub prober: Arc<Prober>,
    /// Attaches the sampling program.
    pub samplers: Samplers,
}

impl Programs {
    /// Loads everything and starts to look for MPI: in `tree_root` and its descendants, or in every
    /// process of this pid namespace. See [`room_for`] about `processes`.
    pub fn load(tree_root: Option<Pid>, processes: u32) -> Result<Self> {
        features::require_privilege()?;
        raise_limits();
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count CPUs")?;
        ensure!(
            cpus <= MAX_CPUS as usize,
            "this node has {cpus} CPUs; Ballast's limit is {MAX_CPUS}"
        );

        let (settings, loader) = both(|| settings(tree_root), EbpfLoader::new);
        let settings = settings?;
        let mut ebpf = create_maps(loader, &settings, room_for(processes))?;
        let (maps, prober) = (Arc::new(Maps::new(&ebpf)?), Arc::new(Prober::new(&ebpf)?));
        verify(&mut ebpf)?;
        let sampled = program::<PerfEvent>(&mut ebpf, "sampled")?;
        let samplers =
            Samplers::new(sampled.fd()?.as_fd().try_clone_to_owned()?, Arc::clone(&maps));
        for (name, tracepoint) in LIFE {
            program::<RawTracePoint>(&mut ebpf, name)?
                .attach(tracepoint)
                .with_context(|| refused(name))?;
        }
        let code_hook = watch_code(&mut ebpf, &settings)?;

        let layers = Arc::new(Recipe {
            settings,
            shared: loader::share(&ebpf, &layers::SHARED)?,
            processes: room_for(processes),
            has_multi: prober.tracefs().is_none(),
        });
        let events = RingBuf::try_from(ebpf.take_map("EVENTS").context("no map EVENTS")?)?;
        let logger = EbpfLogger::init(&mut ebpf)?;
        Ok(Self {
            desks: Arc::new(Desks::new(&mut ebpf)?),
            sched_ext: Arc::new(SchedExt::new(&ebpf, settings)?),
            layers,
            ebpf,
            events,
            logger,
            scheduler: Vec::new(),
            filter: BTreeSet::new(),
            code_hook,
            maps,
            prober,
            samplers,
        })
    }

    /// Has the scheduler's hooks follow these processes. With none, the hooks are detached.
    pub fn watch_scheduler(&mut self, processes: impl Iterator<Item = KernelPid>) -> Result<()> {
        let slots: BTreeSet<_> = processes.map(filter_slot).collect();
        for slot in slots.symmetric_difference(&self.filter) {
            self.maps.filter.insert(slot, &slots.contains(slot).into())?;
        }
        self.filter = slots;
        if self.filter.is_empty() {
            self.scheduler.clear();
        } else if self.scheduler.is_empty() {
            for (name, tracepoint) in SCHEDULER {
                let program = program::<RawTracePoint>(&mut self.ebpf, name)?;
                let link = program.attach(tracepoint).with_context(|| refused(name))?;
                self.scheduler.push(program.take_link(link)?);
            }
        }
        Ok(())
    }

    /// Raises an event for each of `processes`, which were there before the hooks.
    pub fn ask_about(&mut self, processes: &[Pid]) -> Result<Vec<Event>> {
        let hook = program::<RawTracePoint>(&mut self.ebpf, "asked_about")?;
        let link = hook
            .load()
            .and_then(|()| hook.attach("sched_process_wait"))
            .with_context(|| refused("asked_about"))?;
        let _link = hook.take_link(link)?;
        let mut events = Vec::new();
        for pid in processes {
            let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
            let _ = waitid(Id::Pid(nix::unistd::Pid::from_raw(pid.raw())), flags);
            events.extend(self.take_events());
        }
        Ok(events)
    }

    /// Readable when there are events.
    pub fn events_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Takes the events that have come, and passes the programs' diagnostics to the log.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.logger.flush();
        std::iter::from_fn(|| self.events.next().map(|bytes| bytemuck::pod_read_unaligned(&bytes)))
            .collect()
    }
}

/// Does two things at once: the job waits for all of this.
fn both<A: Send, B>(one: impl FnOnce() -> A + Send, other: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (one, other) = (scope.spawn(one), other());
        (crate::join(one), other)
    })
}

fn create_maps<'a>(
    mut loader: EbpfLoader<'a>,
    settings: &'a Settings,
    processes: u32,
) -> Result<Ebpf> {
    for (name, entries) in map_sizes(processes) {
        loader.map_max_entries(name, entries);
    }
    loader.btf(None).override_global("SETTINGS", bytemuck::bytes_of(settings), true);
    loader.load(OBJECT).context("cannot create the kernel programs' maps")
}

/// Has the verifier check the programs that are always needed. `switched` is half of the work.
fn verify(ebpf: &mut Ebpf) -> Result<()> {
    let load = |programs: Vec<(&str, &mut Program)>| {
        programs.into_iter().try_for_each(|(name, program)| {
            match program {
                Program::RawTracePoint(program) if !["faulted", "asked_about"].contains(&name) => {
                    program.load()
                }
                Program::PerfEvent(program) => program.load(),
                _ => Ok(()),
            }
            .with_context(|| refused(name))
        })
    };
    let (largest, rest) = ebpf.programs_mut().partition(|(name, _)| *name == "switched");
    let (largest, rest) = both(|| load(largest), || load(rest));
    largest.and(rest)
}

fn watch_code(ebpf: &mut Ebpf, settings: &Settings) -> Result<&'static str> {
    let mapped = program::<KProbe>(ebpf, "mapped")?;
    let Err(no_kprobe) = mapped.load().and_then(|()| mapped.attach("uprobe_mmap", 0)) else {
        return Ok("as it is mapped");
    };
    let no_kprobe = anyhow::Error::new(no_kprobe);
    ensure!(
        settings.maple_root != 0,
        "cannot watch for MPI, which needs kprobes before Linux 6.1: {no_kprobe:#}"
    );
    let faulted = program::<RawTracePoint>(ebpf, "faulted")?;
    let attached = faulted.load().and_then(|()| faulted.attach("page_fault_user"));
    attached
        .with_context(|| format!("{} ({no_kprobe:#}), and `faulted` too", refused("mapped")))?;
    Ok("at its first page fault, since this kernel has no kprobes")
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no kernel program {name}"))?.try_into()?)
}

pub(super) fn refused(program: &str) -> String {
    format!("the kernel refused the program `{program}`")
}

fn settings(tree_root: Option<Pid>) -> Result<Settings> {
    let data = features::read_btf()?;
    let types = btf::Types::parse(&data)?;
    let namespace =
        fs::metadata("/proc/self/ns/pid").context("cannot read /proc: is it mounted?")?;
    let maple_root = types
        .offset("mm_struct", &["mm_mt"])
        .and_then(|tree| Ok(tree + types.offset("maple_tree", &["ma_root"])?));
    Ok(Settings {
        offsets: Offsets::resolve(|structure, members| types.offset(structure, members))?,
        pid_namespace: u32::try_from(namespace.ino())?,
        tree_root: tree_root.unwrap_or_default(),
        has_task_regs: types.has_constant("bpf_func_id", "BPF_FUNC_task_pt_regs").into(),
        agent: Pid(std::process::id()),
        maple_root: maple_root.unwrap_or(0),
    })
}

/// Before 5.11 maps count against locked memory, and each probed rank takes a few descriptors.
/// If a limit cannot be raised, the call that meets it says so.
pub fn raise_limits() {
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}
