//! Finding the real MPI, and what the library does as that starts and ends.

use super::{Call, world::World};
use crate::{
    code::{Code, guarded},
    instance, lock,
    system::{self, PerProcess, Scope},
    talp::{self, lane, paper},
    warn,
};
use ballast_common::{
    calls::{self, Kind},
    sheet,
    units::Nanos,
};
use std::{
    ffi::{CStr, c_int},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

/// Whether this is `libdlb_mpi.so`.
pub(crate) static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// The real `MPI_Init`, of whichever binding.
static INIT: AtomicUsize = AtomicUsize::new(0);
/// Present from Init to Finalize. It says whether MPI has started the library.
static RUNNING: PerProcess<bool> = PerProcess::new();
/// Present for that time if TALP is on.
static WORLD: PerProcess<World> = PerProcess::new();

/// A linker drops a library whose every symbol this one has too: any of MPICH's, or one of Open MPI's.
const DROPPED: [&[&CStr]; 2] = [
    &[c"libmpich.so.12", c"libmpi.so.12", c"libmpichfort.so.12", c"libmpifort.so.12"],
    &[c"libmpi_mpifh.so.40"],
];
/// What launchers call a launch.
const LAUNCHES: [&str; 3] = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_STEP_ID"];

/// Stands for `MPI_Initialized` and `MPI_Finalized` while the process has no MPI.
extern "C" fn has_not(answer: Option<&mut c_int>) -> c_int {
    if let Some(answer) = answer {
        *answer = 0;
    }
    0
}

/// The address of the function `name` that the code at `caller` would call without this library, and
/// whether that will stay so. If there is none, the process ends as it would have.
#[cold]
pub fn real(name: &CStr, caller: usize) -> (usize, bool) {
    let own = Scope::ALL.address(name);
    let find = |scope: Scope| scope.address(name).filter(|it| Some(*it) != own);
    // Python's modules load their MPI for themselves alone.
    let found = Scope::NEXT.address(name).or_else(|| find(Scope::around(caller)?));
    let found = found.or_else(|| find(Scope::around(INIT.load(Relaxed))?));
    let dropped = || {
        let libraries = DROPPED[usize::from(Scope::ALL.address(c"ompi_mpi_comm_world").is_some())];
        let libraries = libraries.iter().filter(|_| system::is_linked_with("libdlb_mpi"));
        libraries.filter_map(|it| Scope::of(it, true)).find_map(find)
    };
    match found.or_else(dropped) {
        Some(address) => (address, true),
        None if [c"MPI_Initialized", c"MPI_Finalized"].contains(&name) => {
            ((has_not as *const ()).expose_provenance(), false)
        }
        None => {
            crate::say(format_args!(
                "{} was called, and no MPI library has it",
                name.to_string_lossy()
            ));
            std::process::exit(127)
        }
    }
}

#[inline]
pub(super) fn is_running() -> bool {
    RUNNING.get().is_some()
}

/// The ranks that collect figures together.
pub(crate) fn world() -> Option<&'static World> {
    WORLD.get()
}

#[cold]
pub(super) fn before(kind: Kind, target: usize) {
    guarded(|| {
        if kind == Kind::Init {
            INIT.store(target, Relaxed);
            paper::get();
        } else {
            finish();
        }
        Ok(Code::SUCCESS)
    });
}

/// Whether only `ballast run` wants this library. It then times MPI's calls, and does nothing else in them.
pub(crate) fn is_only_to_time() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let preloaded = std::env::var("LD_PRELOAD").unwrap_or_default();
        preloaded.contains(sheet::ONLY_TO_TIME)
            && preloaded.matches("libdlb_mpi").count() == 1
            && !system::is_linked_with("libdlb_mpi")
    });
    *ANSWER
}

/// What timing one call costs.
fn cost() -> Nanos {
    const ROUNDS: u64 = 32;
    let trial = |_| {
        lane::with(|thread| {
            let start = thread.now();
            let end = (0..2 * ROUNDS).fold(start, |_, _| std::hint::black_box(thread.now()));
            Nanos((end - start).0 / ROUNDS)
        })
    };
    (0..4).map(trial).min().unwrap_or_default()
}

#[cold]
pub(super) fn started() {
    guarded(|| {
        let library =
            Scope::around(INIT.load(Relaxed)).filter(|it| it.address(c"PMPI_Comm_rank").is_some());
        let Some(world) = World::find(library.unwrap_or(Scope::ALL)).filter(|_| !is_running())
        else {
            warn(
                "this MPI's ABI is not the standard's, Open MPI's or MPICH's, so its calls are left alone",
            );
            return Ok(Code::NO_UPDATE);
        };
        let is_wanted = !is_only_to_time();
        if is_wanted {
            WORLD.set(world.apart(instance::options().text("talp") != "none"));
        }
        let is_ours = is_wanted && instance::start_main(0, None, "").is_ok();
        let head = &paper::get().ok_or(Code::NO_ROOM)?.sheet.head;
        head.host.set(system::host().as_bytes());
        head.program.set(
            std::env::current_exe()
                .unwrap_or_default()
                .file_name()
                .unwrap_or_default()
                .as_encoded_bytes(),
        );
        head.launch
            .set(LAUNCHES.iter().find_map(std::env::var_os).unwrap_or_default().as_encoded_bytes());
        head.cost.store(cost().0, Relaxed);
        head.start_unix.store(
            Nanos::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()).0,
            Relaxed,
        );
        lane::with(|thread| {
            // TALP counts Init as a call.
            thread.lane().inspect(|lane| sheet::add(&lane.calls, 1));
            head.window.set(true, thread.now().0);
        });
        head.rank.store(world.rank.into(), Relaxed);
        head.size.store(world.size.into(), Relaxed);
        RUNNING.set(Some(is_ours));
        Ok(Code::SUCCESS)
    });
}

fn finish() {
    let Some((&is_ours, paper)) = RUNNING.get().zip(paper::get()) else { return };
    let instance = instance::main().ok();
    if let Some(world) = world() {
        // As in TALP, waiting for the last rank is time in MPI.
        let mut wait =
            Call { function: calls::FINALIZE, kind: Kind::Local, timed: None, lender: None };
        let outer = lane::with(|thread| {
            wait.enter(
                thread,
                instance.filter(|it| lock(&it.options).text("lewi-mpi-calls") != "none"),
            );
            thread.outer.get()
        });
        world.barrier();
        drop(wait);
        lane::with(|thread| thread.outer.set(outer));
    }
    RUNNING.set(None);
    let now = lane::with(lane::Thread::now).0;
    paper.sheet.head.window.set(false, now);
    instance.into_iter().filter(|_| world().is_some()).for_each(talp::report);
    WORLD.set(None);
    paper
        .sheet
        .lanes
        .iter()
        .take_while(|it| it.life.read(now) > 0)
        .for_each(|it| _ = it.life.set(false, now));
    if let Err(error) = paper.leave_copy() {
        warn(format_args!("cannot leave this rank's times for `ballast run`: {error}"));
    }
    if is_ours {
        instance::end_main();
    }
}
