//! The programs behind `--module`: an object of its own, which is loaded only when a job asks.
//!
//! | Module | Hooks |
//! |---|---|
//! | `library` | uprobes on functions' entries, on their `ret`s, and where they return to |
//! | `system` | `sys_enter` and `sys_exit` |
//!
//! Both open and close calls in the thread's nest, as this module does it.

mod files;
mod library;
mod maps;
mod system;

use crate::{
    maps::value,
    process::{process, tell},
    task::{self, Task},
};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use ballast_common::{
    call::Site,
    event::{FileKey, Kind},
    layer::{
        Cost, Key, Layer, Meaning, Plan,
        nest::{DEPTH, Frame, Nest},
    },
    units::Nanos,
    window::{Evidence, Process},
};
use maps::{BLANK_NEST, COSTS, NESTS, PLANS, PURSES, add, entry};

/// The agent hears that one process's probes cost too much at most once in this time.
const COMPLAINT_INTERVAL: Nanos = Nanos::millis(5);

/// A process that has modules.
#[derive(Clone, Copy)]
struct Planned {
    plan: &'static Plan,
    process: &'static Process,
}

impl Planned {
    #[inline(always)]
    fn current() -> Option<Self> {
        let tgid = task::current_tgid();
        Some(Self { plan: value(PLANS.get_ptr_mut(tgid))?, process: process(tgid)? })
    }

    /// Books what a probe has cost the thread, whether or not it counts anything.
    #[inline(always)]
    fn charge(self, layer: Layer, cost: u64, now: Nanos) {
        let Some(purse) = value(PURSES.get_ptr_mut(self.plan.watch)) else { return };
        add(&mut purse.spent[layer.index()], cost);
        add(&mut purse.total, cost);
        if self.plan.is_unbounded == 0
            && purse.is_overdrawn(layer, now - self.process.adopted)
            && now - purse.complained > COMPLAINT_INTERVAL
        {
            purse.complained = now;
            tell(Kind::COSTLY, Task::current(), 0, FileKey::default());
        }
    }

    /// The current thread, if its calls count.
    #[inline(always)]
    fn thread(self) -> Option<Watched> {
        let Self { plan, process: Process { window, .. } } = self;
        if !window.is_open() || window.init != Evidence::PROBE && plan.is_late == 0 {
            return None;
        }
        let key = Key { watch: plan.watch, layer: 0, id: bpf_get_current_pid_tgid() };
        Some(Watched { plan, nest: entry!(NESTS, key, BLANK_NEST.get(0)?)? })
    }
}

/// A thread of such a process, within its window.
struct Watched {
    plan: &'static Plan,
    nest: &'static mut Nest,
}

impl Watched {
    #[inline(always)]
    fn current() -> Option<Self> {
        Planned::current()?.thread()
    }

    #[inline(always)]
    fn key(&self, layer: Layer, id: u64) -> Key {
        Key { watch: self.plan.watch, layer: layer.0.into(), id }
    }

    /// The key of something that is forgotten when its layer is switched off.
    #[inline(always)]
    fn passing_key(&self, layer: Layer, id: u64) -> Key {
        let epoch = u32::from(self.plan.epochs[layer.index()]);
        Key { watch: self.plan.watch, layer: epoch << 8 | u32::from(layer.0), id }
    }

    #[inline(always)]
    fn is_active(&self, layer: Layer) -> bool {
        self.plan.active & layer.bit() != 0
    }

    /// Closes the calls that a thread at `site` has left unseen, by a jump or an exception.
    #[inline(always)]
    fn repair(&mut self, site: &Site) {
        for _ in 0..DEPTH {
            let Some(top) = self.nest.top() else { return };
            let in_slot = task::user_word(top.site.slot).unwrap_or(top.site.returns_to);
            if top.entry.meaning.layer != Layer::POSIX && top.site.contains(site, in_slot) {
                return;
            }
            close_call(0, 0);
        }
    }

    /// Counts the innermost call, and closes it. Without an `end`, its return was not seen.
    #[inline(always)]
    fn close(&mut self, end: Option<Nanos>, result: u64) {
        // The frame stays as it is until the thread's next call.
        let Some(frame) = value(self.nest.top().map(core::ptr::from_mut)) else { return };
        let meaning = frame.entry.meaning;
        if meaning.has(Meaning::TELLS_SIZE) {
            self.nest.pop(Nanos::ZERO);
            return library::learn_size(self, frame);
        }
        let (is_timed, end) = (end.is_some(), end.unwrap_or(frame.began));
        self.nest.pop(end - frame.began);
        if !self.is_active(meaning.layer) {
            return;
        }
        self.count(frame, end - frame.began, is_timed);
        if meaning.layer.0 < Layer::FIRST_LIBRARY && (!is_timed || meaning.layer.succeeded(result)) {
            if meaning.layer == Layer::POSIX {
                system::book(self, frame, end, is_timed.then_some(result));
            } else {
                library::book(self, frame, end, is_timed.then_some(result));
            }
        }
    }

    #[inline(always)]
    fn count(&self, frame: &Frame, time: Nanos, is_timed: bool) {
        let id = u64::from(frame.path) << 32 | u64::from(frame.entry.function);
        let key = self.key(frame.entry.meaning.layer, id);
        if let Some(cost) = entry!(COSTS, key, Cost::default()) {
            add(&mut cost.calls, 1);
            add(&mut cost.time_ns, time.0);
            add(&mut cost.own_ns, (time - frame.inner).0);
            if !is_timed {
                add(&mut cost.untimed_calls, 1);
            }
        } else if let Some(purse) = value(PURSES.get_ptr_mut(self.plan.watch)) {
            add(&mut purse.lost, 1);
        }
    }
}

/// Closes the current thread's innermost call, which ended at `end` unless that is zero. The verifier
/// checks an exported function once, not at each call.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn close_call(end: u64, result: u64) -> u32 {
    if let Some(mut watched) = Watched::current() {
        watched.close((end != 0).then_some(Nanos(end)), result);
    }
    0
}
