//! A process's place in the library from Init to Finalize, or that of one of its handles.

use crate::{
    IS_SILENT, agent, barrier,
    callbacks::Callbacks,
    code::{Answer, Code},
    drom, lewi, lock,
    options::Options,
    segment::Segment,
    system::{self, PerProcess},
    talp, team, warn,
};
use ballast_common::{
    calls::Kind,
    cpus::CpuSet,
    ownership,
    segment::{Pool, Slot, name_of},
    units::Pid,
};
use std::sync::{
    Mutex,
    atomic::{
        AtomicBool, AtomicU8, AtomicU32,
        Ordering::{AcqRel, Acquire, Relaxed},
    },
};

static MAIN: PerProcess<&'static Instance> = PerProcess::new();
/// Held while the main instance starts or ends.
static CHANGING: PerProcess<Mutex<()>> = PerProcess::new();
/// The main instance's, which may be set before it starts.
static CALLBACKS: PerProcess<Callbacks> = PerProcess::new();

/// What is lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy {
    None,
    /// Numbers of threads, for programs that give no mask.
    Counts,
    /// Particular CPUs.
    Masks,
}

/// The options that may change, in the form in which hot calls read them.
#[derive(Default)]
pub(crate) struct Tuning {
    pub(crate) keeps_one: AtomicBool,
    pub(crate) is_greedy: AtomicBool,
    /// Whether CPUs that nobody owns may be borrowed.
    pub(crate) takes_any: AtomicBool,
    /// MPI calls up to this [`Kind`] lend.
    pub(crate) lending_calls: AtomicU8,
    /// Whether to borrow before a parallel region, and to lend after it.
    pub(crate) around_regions: [AtomicBool; 2],
}

/// One instance. Like its memory, it is never freed, so a call that races its end comes to no harm.
#[expect(clippy::struct_excessive_bools, reason = "each is an option of its own")]
pub struct Instance {
    generation: u32,
    is_live: AtomicBool,
    pub(crate) options: Mutex<Options>,
    pub(crate) tuning: Tuning,
    pub(crate) policy: Policy,
    pub(crate) is_async: bool,
    pub(crate) has_drom: bool,
    pub(crate) has_barriers: bool,
    /// Whether its OpenMP team follows its CPUs, unless callbacks do that.
    pub(crate) leads_team: bool,
    /// How many more threads it started with than CPUs.
    pub(crate) surplus_threads: isize,
    pub(crate) callbacks: &'static Callbacks,
    pub(crate) segment: Segment,
    pub(crate) index: usize,
    pub(crate) slot: &'static Slot,
    pub(crate) pool: &'static Pool,
    pub(crate) words: ownership::Segment<'static>,
    /// What it goes by in those.
    pub(crate) name: Pid,
    pub(crate) lending: lewi::State,
    pub(crate) link: agent::Link,
}

/// The process's own instance.
#[inline]
pub fn main() -> Result<&'static Instance, Code> {
    MAIN.get().copied().ok_or(Code::NO_INIT)
}

pub(crate) fn main_callbacks() -> &'static Callbacks {
    CALLBACKS.get_or_default()
}

/// The process's options, whether or not it has started.
pub(crate) fn options() -> Options {
    main().map_or_else(|_| Options::read("").0, |it| lock(&it.options).clone())
}

/// Starts the process's own instance, with `threads` or on `mask`.
pub(crate) fn start_main(threads: u32, mask: Option<CpuSet>, arguments: &str) -> Answer {
    let _changing = lock(CHANGING.get_or_default());
    if main().is_ok() {
        return Err(Code::INIT);
    }
    let instance = Instance::start(system::pid(), main_callbacks(), threads, mask, arguments)?;
    MAIN.set(Some(instance));
    talp::start(instance);
    agent::announce(instance);
    Ok(Code::SUCCESS)
}

/// Ends it, or else gives up the CPUs that were reserved for the process.
pub(crate) fn end_main() -> Code {
    let _changing = lock(CHANGING.get_or_default());
    let Ok(instance) = main() else { return Code::done(drom::cancel_own_reservation()) };
    talp::end(instance);
    MAIN.set(None);
    instance.end()
}

impl Instance {
    /// Starts one for a handle. DROM knows it by the calling thread's id, unless that is taken.
    pub(crate) fn start_handle(
        threads: u32,
        mask: Option<CpuSet>,
        arguments: &str,
    ) -> Result<&'static Self, Code> {
        // Real ids are below 2^22.
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let own = nix::unistd::gettid().as_raw().cast_unsigned();
        let is_taken = Segment::any().is_some_and(|it| it.find(Pid(own)).is_some());
        let id = if is_taken { own | (1 + NEXT.fetch_add(1, Relaxed) % 511) << 22 } else { own };
        Self::start(Pid(id), Box::leak(Box::default()), threads, mask, arguments)
    }

    fn start(
        id: Pid,
        callbacks: &'static Callbacks,
        threads: u32,
        mask: Option<CpuSet>,
        arguments: &str,
    ) -> Result<&'static Self, Code> {
        let (options, complaints) = Options::read(arguments);
        IS_SILENT.store(options.is_on("silent"), Relaxed);
        complaints.into_iter().for_each(warn);
        let (is_reserved, has_drom) = (options.number("preinit-pid") != 0, options.is_on("drom"));
        let policy = match options.text("lewi-affinity") {
            _ if !options.is_on("lewi") => Policy::None,
            "none" => Policy::Counts,
            "auto" if mask.is_none() && !is_reserved && !(has_drom && team::is_watched()) => {
                Policy::Counts
            }
            _ => Policy::Masks,
        };
        if policy == Policy::Counts && (has_drom || is_reserved) {
            warn(
                "lending without a mask cannot be used with DROM: give DLB_Init a mask, or use dlb_run",
            );
            return Err(Code::INCOMPATIBLE);
        }
        let is_guessed = mask.is_none();
        let (leads_team, cpus) =
            (is_guessed || team::is_watched(), mask.unwrap_or_else(system::affinity));
        let segment = Segment::attach(&options)?;
        let entry = drom::Entry {
            id,
            cpus: &cpus,
            is_guessed,
            options: &options,
            counts: policy == Policy::Counts,
        };
        let threads = if threads == 0 { team::size() } else { threads };
        let index =
            entry.register(segment, policy == Policy::Masks || has_drom || is_reserved, threads);
        let index = index.inspect_err(|code| {
            warn(format_args!("cannot start on {}: {code}", cpus.named()));
            segment.detach();
        })?;
        let (pool, tuning, link) = (segment.pool(index), Tuning::default(), agent::Link::default());
        let owned = if policy == Policy::Counts {
            threads as usize
        } else {
            segment.slot(index).mask.get().len()
        };
        let instance = Box::leak(Box::new(Self {
            generation: system::generation(),
            is_live: true.into(),
            tuning,
            policy,
            is_async: options.text("mode") == "async",
            has_drom,
            has_barriers: options.is_on("barrier"),
            leads_team,
            surplus_threads: (threads as usize).cast_signed() - owned.cast_signed(),
            callbacks,
            segment,
            index,
            slot: segment.slot(index),
            pool,
            words: pool.words(),
            name: name_of(index),
            lending: lewi::State::new(policy, &options),
            link,
            options: Mutex::new(options),
        }));
        instance.tune();
        let mask = instance.slot.mask.get();
        if mask != cpus {
            callbacks.set_process_mask(&mask);
        }
        let started = barrier::join_default(instance).and_then(|()| instance.start_lending());
        started.inspect_err(|_| _ = instance.end()).map(|()| &*instance)
    }

    /// Itself, unless it has ended or belongs to the process that forked this one.
    #[inline]
    pub(crate) fn live(&'static self) -> Result<&'static Self, Code> {
        (self.is_live.load(Acquire) && self.generation == system::generation())
            .then_some(self)
            .ok_or(Code::NO_INIT)
    }

    pub(crate) fn end(&'static self) -> Code {
        if self.generation != system::generation() || !self.is_live.swap(false, AcqRel) {
            return Code::NO_UPDATE;
        }
        self.callbacks.clear();
        self.end_lending();
        let returns_stolen = lock(&self.options).lists("debug-opts", "return-stolen");
        let locked = self.segment.lock();
        drom::release(&locked, self.index, &self.slot.future.get(), returns_stolen);
        barrier::leave_all(&locked, self.index);
        locked.vacate(self.index);
        drop(locked);
        self.segment.detach();
        Code::SUCCESS
    }

    pub(crate) fn set_variable(&self, variable: &str, value: &str) -> Answer {
        lock(&self.options).set(variable, value)?;
        self.tune();
        Ok(Code::SUCCESS)
    }

    fn tune(&self) {
        let (options, tuning) = (lock(&self.options).clone(), &self.tuning);
        tuning.keeps_one.store(options.is_on("lewi-keep-one-cpu"), Relaxed);
        tuning.is_greedy.store(options.is_on("lewi-greedy"), Relaxed);
        tuning
            .takes_any
            .store(!options.is_on("lewi-respect-cpuset") && self.policy == Policy::Masks, Relaxed);
        let last = match options.text("lewi-mpi-calls") {
            _ if self.policy == Policy::None => Kind::Init,
            "all" => Kind::Blocking,
            "collectives" => Kind::Collective,
            "barrier" => Kind::Barrier,
            _ => Kind::Init,
        };
        tuning.lending_calls.store(last as u8, Relaxed);
        for (flag, word) in tuning.around_regions.iter().zip(["borrow", "lend"]) {
            flag.store(options.lists("lewi-ompt", word), Relaxed);
        }
        self.sort_cpus(&options);
    }
}
