//! Has an OpenMP team follow its process's CPUs, where the program does not do that itself.
//!
//! The team's size is set, and each guest thread is pinned to its CPU in a parallel region of its
//! own. Under a runtime with OMPT, CPUs are also borrowed as each outermost region begins.

#![expect(unsafe_code, reason = "the runtime is called through the loader, and calls back")]

use crate::{
    code::{Code, guarded},
    instance::{self, Instance, Policy},
    lewi::{Action, Which},
    lock, mpi,
    options::Options,
    system::{self, MASK_CPUS, PerProcess, Scope},
};
use ballast_common::cpus::CpuSet;
use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Whether the runtime tells of its regions.
static IS_WATCHED: AtomicBool = AtomicBool::new(false);
/// Where each thread of the team is to run. It is empty if they are left alone.
static PLACES: PerProcess<Mutex<Vec<CpuSet>>> = PerProcess::new();

thread_local! {
    static PINNED: RefCell<CpuSet> = RefCell::default();
    /// How many parallel regions this thread has begun and not ended.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

struct Runtime {
    set_threads: unsafe extern "C" fn(c_int),
    max_threads: unsafe extern "C" fn() -> c_int,
    thread_number: unsafe extern "C" fn() -> c_int,
    level: unsafe extern "C" fn() -> c_int,
    /// GCC's entry point, which LLVM's runtime has too.
    parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
}

fn runtime() -> Option<&'static Runtime> {
    static FOUND: OnceLock<Option<Runtime>> = OnceLock::new();
    // SAFETY: the types are those of the OpenMP standard, and of libgomp's ABI.
    let find = || unsafe {
        Some(Runtime {
            set_threads: Scope::ALL.function(c"omp_set_num_threads")?,
            max_threads: Scope::ALL.function(c"omp_get_max_threads")?,
            thread_number: Scope::ALL.function(c"omp_get_thread_num")?,
            level: Scope::ALL.function(c"omp_get_level")?,
            parallel: Scope::ALL.function(c"GOMP_parallel")?,
        })
    };
    FOUND.get_or_init(find).as_ref()
}

/// How many threads the next parallel region would have.
pub(crate) fn size() -> u32 {
    // SAFETY: it takes nothing.
    runtime().map_or(1, |it| unsafe { (it.max_threads)() }.max(1).cast_unsigned())
}

pub(crate) fn is_watched() -> bool {
    IS_WATCHED.load(Relaxed)
}

/// Whether the library looks after this instance's threads.
#[inline]
pub(crate) fn is_led(instance: &Instance) -> bool {
    instance.leads_team && !instance.callbacks.steer_threads() && runtime().is_some()
}

/// Makes the calling thread's next team grow or shrink as the instance's CPUs have.
pub(crate) fn follow(instance: &'static Instance) {
    let Some(runtime) =
        runtime().filter(|_| is_led(instance) && (instance.policy != Policy::None || is_watched()))
    else {
        return;
    };
    // SAFETY: it takes nothing.
    if unsafe { (runtime.level)() } > 0 || std::thread::current().name() == Some("dlb-helper") {
        return;
    }
    let (own, cpus): (_, Vec<_>) = (instance.owned(), instance.own_first().collect());
    let size = cpus.len().saturating_add_signed(instance.surplus_threads).max(1);
    // SAFETY: it takes only an integer.
    unsafe { (runtime.set_threads)(size.try_into().unwrap_or(1)) };
    let are_real =
        cpus.iter().all(|cpu| cpu.0 < MASK_CPUS) && cpus.iter().any(|cpu| own.contains(*cpu));
    let guests = cpus.iter().filter(|cpu| !own.contains(**cpu)).map(|cpu| CpuSet::from(*cpu));
    let at_home =
        std::iter::repeat_n(own.clone(), size.saturating_sub(guests.clone().count()).max(1));
    let places: Vec<_> = at_home.chain(guests).take(size).filter(|_| are_real).collect();
    {
        let known = &mut *lock(PLACES.get_or_default());
        // A team of one leaves the runtime's other threads as they are. One that has never had a guest keeps its own pins.
        let is_home = places.iter().chain(&*known).all(|it| *it == own);
        if *known == places || is_home || places.len() <= 1 && !is_watched() {
            return;
        }
        *known = places;
    }
    if !is_watched() {
        // SAFETY: `pin` ignores its argument. Zero threads means the size that was just set.
        unsafe { (runtime.parallel)(pin, std::ptr::null_mut(), 0, 0) };
    }
}

extern "C" fn pin(_: *mut c_void) {
    // SAFETY: it takes nothing.
    if let Some(number) = runtime().map(|it| unsafe { (it.thread_number)() }) {
        take_place(number.cast_unsigned());
    }
}

fn take_place(thread: u32) {
    let Some(places) = PLACES.get() else { return };
    let _ = PINNED.try_with(|pinned| {
        let place =
            lock(places).get(thread as usize).filter(|it| **it != *pinned.borrow()).cloned();
        if let Some(place) = place.filter(system::set_affinity) {
            pinned.replace(place);
        }
    });
}

/// `ompt_start_tool_result_t`.
#[repr(C)]
struct Tool {
    initialize: unsafe extern "C" fn(Lookup, c_int, *mut c_void) -> c_int,
    finalize: extern "C" fn(*mut c_void),
    data: u64,
}

type Lookup =
    unsafe extern "C" fn(*const c_char) -> Option<unsafe extern "C" fn(c_int, usize) -> c_int>;

/// The runtime calls this as it starts. Unless the library has a use for it, the next tool is asked.
#[unsafe(no_mangle)]
extern "C" fn ompt_start_tool(version: c_uint, runtime: *const c_char) -> *mut Tool {
    let options = Options::read("").0;
    let is_wanted = !mpi::is_only_to_time() || system::is_linked_with("libdlb");
    if is_wanted && options.is_on("ompt") && (options.is_on("lewi") || options.is_on("drom")) {
        return Box::into_raw(Box::new(Tool { initialize, finalize, data: 0 }));
    }
    // SAFETY: the type is the OpenMP standard's.
    unsafe {
        let next = Scope::NEXT
            .function::<unsafe extern "C" fn(c_uint, *const c_char) -> *mut Tool>(
                c"ompt_start_tool",
            );
        next.map_or(std::ptr::null_mut(), |next| next(version, runtime))
    }
}

unsafe extern "C" fn initialize(lookup: Lookup, _device: c_int, _data: *mut c_void) -> c_int {
    const SET: &CStr = c"ompt_set_callback";
    // The numbers are those of `ompt_callbacks_t`. Each callback ignores the arguments that it lacks.
    let callbacks = [
        (3, region_begins as *const ()),
        (4, region_ends as *const ()),
        (7, task_changes as *const ()),
    ];
    let set = |set: unsafe extern "C" fn(c_int, usize) -> c_int| {
        // SAFETY: the types are the OpenMP standard's.
        callbacks.map(|(which, it)| unsafe { set(which, it.expose_provenance()) })
    };
    // SAFETY: likewise.
    IS_WATCHED.store(unsafe { lookup(SET.as_ptr()) }.map(set).is_some(), Relaxed);
    is_watched().into()
}

/// Whether a parallel region has started the library.
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

extern "C" fn finalize(_: *mut c_void) {
    if HAS_STARTED.load(Relaxed) {
        guarded(|| Ok(instance::end_main()));
    }
}

extern "C" fn region_begins() {
    if DEPTH.replace(DEPTH.get() + 1) > 0 || !is_outermost() {
        return;
    }
    guarded(|| {
        // With MPI, its start is the library's.
        if instance::main().is_err()
            && (!mpi::IS_WRAPPED.load(Relaxed) || mpi::is_only_to_time())
            && !HAS_STARTED.swap(true, Relaxed)
        {
            instance::start_main(0, None, "")?;
        }
        let instance = instance::main()?;
        if instance.has_drom {
            instance.follow_mask()?;
        }
        if is_led(instance) && instance.tuning.around_regions[0].load(Relaxed) {
            if instance.tuning.around_regions[1].load(Relaxed) {
                instance.act(Action::Reclaim, Which::All)?;
            }
            instance.act(Action::Borrow, Which::All)?;
        }
        Ok(Code::SUCCESS)
    });
}

fn is_outermost() -> bool {
    // SAFETY: it takes nothing.
    runtime().is_some_and(|it| unsafe { (it.level)() } == 0)
}

extern "C" fn region_ends() {
    if DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1 && is_outermost() {
        guarded(|| {
            let instance = instance::main()?.lender()?;
            if is_led(instance) && instance.tuning.around_regions[1].load(Relaxed) {
                instance.lend_spares();
            }
            Ok(Code::SUCCESS)
        });
    }
}

extern "C" fn task_changes(
    endpoint: c_int,
    _region: usize,
    _task: usize,
    _threads: c_uint,
    index: c_uint,
    flags: c_int,
) {
    // `ompt_scope_begin` and `ompt_task_implicit`.
    // SAFETY: it takes nothing.
    if endpoint == 1 && flags & 2 != 0 && runtime().is_some_and(|it| unsafe { (it.level)() } == 1) {
        take_place(index);
    }
}
