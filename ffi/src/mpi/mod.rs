//! What happens around each MPI call: it is timed, and one that blocks lends the caller's CPUs.
//!
//! Only the outermost call counts, since a Fortran binding or an I/O layer may call MPI again.

mod life;
mod world;

pub use life::real;
pub(crate) use life::{IS_WRAPPED, is_only_to_time, world};

use crate::{
    code::{Code, guarded},
    instance::{self, Instance},
    talp::lane::{self, Thread},
};
use ballast_common::{
    calls::{self, Kind, MAX_CALLS},
    cpus::CpuSet,
    sheet::{self, Lane},
};
use std::{
    cell::RefCell,
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

static KINDS: LazyLock<[Kind; MAX_CALLS]> = LazyLock::new(|| {
    let mut kinds = calls::all().map(|(_, kind)| kind);
    std::array::from_fn(|_| kinds.next().unwrap_or(Kind::Local))
});

thread_local! {
    /// What this thread's call has lent.
    static LENT: RefCell<CpuSet> = RefCell::default();
    /// The call that a hook has begun, and how many more are open inside it.
    static HOOKED: RefCell<(Option<Call>, u32)> = RefCell::default();
}

/// An outermost call that is under way. It ends when this is dropped.
pub struct Call {
    function: usize,
    kind: Kind,
    /// The thread's lane, and its time in MPI before this call.
    timed: Option<(&'static Lane, u64)>,
    lender: Option<&'static Instance>,
}

impl Call {
    /// Begins the call of a function, unless that is within another. `stack` is an address in the
    /// caller's frame, and `target` the real function.
    #[inline]
    pub fn begin(function: usize, stack: usize, target: usize) -> Option<Self> {
        lane::with(|thread| {
            // A call that `longjmp` has left is over once the stack is no deeper than it was.
            if stack < thread.outer.get() {
                return None;
            }
            thread.outer.set(stack);
            let kind = KINDS[function % MAX_CALLS];
            let mut call = Self { function, kind, timed: None, lender: None };
            if kind <= Kind::Finalize {
                life::before(kind, target);
            } else if life::is_running() {
                call.enter(
                    thread,
                    instance::main().ok().filter(|it| {
                        kind as u8 <= it.tuning.lending_calls.load(Relaxed) && !is_only_to_time()
                    }),
                );
            }
            Some(call)
        })
    }

    /// Begins a wait in one of the library's own barriers, which TALP takes for time in MPI.
    pub(crate) fn node_barrier(lends: bool) -> Option<Self> {
        lane::with(|thread| {
            (thread.outer.get() == 0).then(|| {
                let mut call = Self {
                    function: calls::NODE_BARRIER,
                    kind: Kind::Barrier,
                    timed: None,
                    lender: None,
                };
                call.enter(thread, instance::main().ok().filter(|_| lends));
                call
            })
        })
    }

    #[inline]
    fn enter(&mut self, thread: &Thread, lender: Option<&'static Instance>) {
        if thread.is_observer.get() {
            return;
        }
        self.timed = thread.lane().map(|lane| {
            lane.function.store(self.function as u64, Relaxed);
            (lane, lane.mpi.set(true, thread.now().0))
        });
        self.lender = lender.and_then(|it| it.lender().ok());
        if let Some(lender) = self.lender {
            lend(lender);
        }
    }
}

#[inline(never)]
fn lend(instance: &'static Instance) {
    guarded(|| {
        LENT.try_with(|lent| lent.replace(instance.block()))
            .map(|_| Code::SUCCESS)
            .map_err(|_| Code::UNKNOWN)
    });
}

#[inline(never)]
fn reclaim(instance: &'static Instance) {
    guarded(|| {
        instance.live()?.unblock(&LENT.try_with(RefCell::take).unwrap_or_default());
        Ok(Code::SUCCESS)
    });
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Some(lender) = self.lender {
            reclaim(lender);
        }
        lane::with(|thread| {
            if let Some((lane, before)) = self.timed {
                let ([time, count], is_mpi) = (
                    &lane.functions[self.function % MAX_CALLS],
                    self.function != calls::NODE_BARRIER,
                );
                sheet::add(time, lane.mpi.set(false, thread.now().0).saturating_sub(before));
                sheet::add(count, is_mpi.into());
                sheet::add(&lane.calls, is_mpi.into());
            }
            if self.kind == Kind::Init {
                life::started();
            } else if self.kind < Kind::Local
                && let Some(instance) =
                    instance::main().ok().filter(|it| it.has_drom && !is_only_to_time())
            {
                guarded(|| instance.follow_mask());
            }
            thread.outer.set(0);
        });
    }
}

/// `DLB_MPI_*_enter` and `_leave`, for a tool that wraps MPI itself.
pub fn hook(function: usize, enters: bool) {
    let ended = HOOKED.try_with(|hooked| {
        let depth = hooked.borrow().1;
        if enters && depth == 0 {
            // A hook knows no stack, so all that comes until its end is within it.
            let call = (lane::with(|it| it.outer.get()) == 0)
                .then(|| Call::begin(function, usize::MAX, 0));
            hooked.borrow_mut().0 = call.flatten();
        }
        let (call, open) = &mut *hooked.borrow_mut();
        *open = if enters { depth + 1 } else { depth.saturating_sub(1) };
        call.take_if(|_| *open == 0)
    });
    drop(ended);
}
