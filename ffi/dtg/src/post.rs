//! A rank's post in one task: its communicators, its callbacks, and its resizes.
//!
//! Callbacks call back into the API, so nothing is borrowed while one runs.

mod clock;
mod leader;

use crate::{
    layout::{Arena, Shared, Standing},
    library::{self, Function},
    line::Line,
    mpi::{Handle, Mpi},
    rank,
    watch::Watch,
};
use anyhow::{Context, Result, ensure};
use ballast_common::{
    hints::Hints,
    pool::{Callback, Coupling, FromRank, Layout, Spec, TASK, Times},
    units::Nanos,
};
use clock::Clock;
use leader::Leader;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ffi::{c_int, c_void},
    rc::Rc,
    time::{Duration, Instant},
};

/// How often a rank reports its times.
const PACE: Duration = Duration::from_millis(100);

/// What the first rank sends in the place of a layout's length, as the task ends.
const END: [u8; 8] = [u8::MAX; 8];

thread_local! {
    static CURRENT: RefCell<Option<Rc<Post>>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    /// Zero makes `getopt` start afresh.
    static mut optind: c_int;
}

/// What changes while the task runs.
struct State {
    layout: Layout,
    standing: Standing,
    /// The two communicators of each coupling that it is in.
    joints: Vec<[Handle; 2]>,
    values: BTreeMap<String, String>,
    efficiency: f64,
    leader: Leader,
    calls: u64,
    resizes: usize,
    next_pace: Instant,
    clock: Clock,
}

pub(crate) struct Post {
    mpi: &'static Mpi,
    line: &'static Line,
    gang: usize,
    /// Its task's position in the gang.
    member: usize,
    spec: Spec,
    functions: Vec<Option<Function>>,
    task: Shared,
    couplings: Vec<(Coupling, Shared)>,
    watch: Watch,
    state: RefCell<State>,
    /// Whether it is in `func`, and in no resize.
    may_adapt: Cell<bool>,
    _arena: Arena,
}

/// The post whose `dtg_task_t` this is.
#[inline]
pub(crate) fn of(task: *mut c_void) -> Result<Rc<Post>> {
    let post = CURRENT.with_borrow(Clone::clone).filter(|it| it.task.address == task);
    post.context("it takes the task that the callback was given, on the callback's thread")
}

impl Post {
    pub(crate) fn new(
        mpi: &'static Mpi,
        line: &'static Line,
        gang: usize,
        specs: &[Spec],
        couplings: Vec<Coupling>,
        is_dynamic: bool,
        layout: Layout,
    ) -> Result<Self> {
        let member = layout
            .iter()
            .position(|it| it.contains(&mpi.rank))
            .context("the rank is in no task")?;
        let (spec, mut arena) = (specs[member].clone(), Arena::default());
        let task = arena.task(mpi.has_pointers, &spec.id, &spec.argv, is_dynamic)?;
        let share = |it: Coupling| {
            let ids: Vec<_> = it.members.iter().map(|it| &specs[*it].id).collect();
            arena.coupling(mpi.has_pointers, &it.name, &ids).map(|shared| (it, shared))
        };
        let couplings: Vec<_> = couplings
            .into_iter()
            .filter(|it| it.members.contains(&member))
            .map(share)
            .collect::<Result<_>>()?;
        let (group, communicator) = (mpi.empty_group, mpi.no_communicator);
        let state = State {
            layout,
            standing: Standing {
                group,
                communicator,
                rank: -1,
                size: 0,
                added: group,
                removed: group,
            },
            joints: vec![[communicator; 2]; couplings.len()],
            values: spec.values.clone(),
            efficiency: f64::NAN,
            leader: Leader::new(),
            calls: 0,
            resizes: 0,
            next_pace: Instant::now(),
            clock: Clock::new(),
        };
        let (watch, functions) =
            (Watch::start(&format!("{TASK}{}", spec.id))?, library::load(&spec)?);
        Ok(Self {
            mpi,
            line,
            gang,
            member,
            spec,
            functions,
            task,
            couplings,
            watch,
            state: state.into(),
            may_adapt: false.into(),
            _arena: arena,
        })
    }

    /// Gives how long the callback took, if there is one.
    fn call(&self, callback: Callback) -> Result<Duration> {
        let start = Instant::now();
        // SAFETY: the structure and its arena live as long as the post, and the function is a callback.
        let code = unsafe {
            self.task.show(&self.state.borrow().standing);
            self.functions[callback as usize].map_or(0, |it| it(self.task.address))
        };
        ensure!(
            code == 0,
            "{} returned {code}",
            self.spec.callbacks[callback as usize].as_deref().unwrap_or_default()
        );
        Ok(start.elapsed())
    }

    /// Frees its communicators, and makes those of `layout` if it has a place there. All ranks do so
    /// in the same order, so none waits for another for good.
    fn connect(&self, layout: Layout) -> Result<()> {
        let (mpi, state) = (self.mpi, &mut *self.state.borrow_mut());
        let (standing, ranks) =
            (&mut state.standing, layout.get(self.member).map_or(&[][..], Vec::as_slice));
        let place = ranks.iter().position(|it| *it == mpi.rank);
        // A task that keeps its size beside one that does not keeps its communicator too.
        if standing.rank < 0 || *ranks != state.layout[self.member] {
            mpi.free_group(&mut standing.group)
                .and(mpi.free_communicator(&mut standing.communicator))?;
            (standing.rank, standing.size) = (
                place.map_or(Ok(-1), c_int::try_from)?,
                place.map_or(0, |_| ranks.len()).try_into()?,
            );
            standing.group = mpi.group(place.map_or(&[], |_| ranks))?;
            standing.communicator = mpi.communicator(ranks, self.gang)?;
        }
        for ((coupling, shared), joints) in self.couplings.iter().zip(&mut state.joints) {
            let parts =
                coupling.members.iter().map(|it| layout.get(*it).map_or(&[][..], Vec::as_slice));
            let all: [Vec<u32>; 2] = [
                parts.clone().flatten().copied().collect(),
                parts.clone().filter_map(|it| it.first().copied()).collect(),
            ];
            for (joint, ranks) in joints.iter_mut().zip(all) {
                mpi.free_communicator(joint)?;
                *joint = mpi.communicator(&ranks, self.gang)?;
            }
            // SAFETY: it was made for so many tasks, in this post's arena.
            unsafe { shared.show_coupling(parts.map(<[u32]>::len), *joints) };
        }
        state.layout = layout;
        Ok(())
    }

    /// Sets the groups of those who come and go between two layouts, and gives whether there are any.
    fn note_change(&self, before: &Layout, after: &Layout) -> Result<[bool; 2]> {
        let (standing, before, after) =
            (&mut self.state.borrow_mut().standing, &before[self.member], &after[self.member]);
        let kept = before.len().min(after.len());
        self.mpi.free_group(&mut standing.added).and(self.mpi.free_group(&mut standing.removed))?;
        (standing.added, standing.removed) =
            (self.mpi.group(&after[kept..])?, self.mpi.group(&before[kept..])?);
        // SAFETY: the structure and its arena live as long as the post.
        unsafe { self.task.show(standing) };
        Ok([after.len() > kept, before.len() > kept])
    }

    fn times(&self) -> Times {
        let ([elapsed, mpi], state) = (self.watch.read(), self.state.borrow());
        Times { elapsed, mpi, calls: state.calls, size: state.standing.size.cast_unsigned() }
    }

    /// Runs the task on this rank, which joins ranks that were running `before`, if any were.
    pub(crate) fn fill(self, before: Option<&Layout>) -> Result<Times> {
        let post = Rc::new(self);
        CURRENT.set(Some(Rc::clone(&post)));
        let first = post.state.borrow().layout.clone();
        post.connect(first.clone())?;
        post.note_change(before.unwrap_or(&first), &first)?;
        // SAFETY: no code of the task is running.
        unsafe { optind = 0 };
        post.call(Callback::Init)?;
        if before.is_some() {
            post.call(Callback::ExpandRecv)?;
            post.note_change(&first, &first)?;
        }
        post.may_adapt.set(true);
        post.call(Callback::Func)?;
        post.may_adapt.set(false);
        // This takes the place of a call of `adapt`, in which a rank would otherwise wait for good.
        if !post.has_left() {
            let mut words = [END; 2];
            post.mpi
                .broadcast(words.as_flattened_mut(), post.state.borrow().standing.communicator)?;
            ensure!(
                words[0] == END,
                "it has returned from its function, but rank 0 still calls dtg_task_adapt"
            );
        }
        post.call(Callback::Finalize)?;
        rank::flush();
        post.connect(Layout::new())?;
        CURRENT.set(None);
        Ok(post.times())
    }

    fn resize(&self, layout: &Layout, start: Instant) -> Result<()> {
        let before = self.state.borrow().layout.clone();
        let ([grows, shrinks], stays) =
            (self.note_change(&before, layout)?, layout[self.member].contains(&self.mpi.rank));
        let mut in_callbacks = Duration::ZERO;
        if shrinks {
            in_callbacks +=
                self.call(if stays { Callback::ShrinkRecv } else { Callback::ShrinkSend })?;
        }
        self.connect(layout.clone())?;
        if grows {
            in_callbacks += self.call(Callback::ExpandSend)?;
        }
        self.note_change(layout, layout)?;
        let state = &mut *self.state.borrow_mut();
        (state.resizes, state.efficiency, state.next_pace) = (state.resizes + 1, f64::NAN, start);
        state.leader.efficiency = f64::NAN;
        if state.standing.rank == 0 {
            self.line
                .send(&FromRank::Resized(start.elapsed().saturating_sub(in_callbacks).into()))?;
        }
        Ok(())
    }

    /// Gives whether there was a resize. With none, this is one broadcast of sixteen bytes.
    #[inline]
    fn follow(&self) -> Result<bool> {
        let mut state = self.state.borrow_mut();
        let now = state.clock.read();
        state.calls += 1;
        let (Standing { communicator, rank, .. }, calls) = (state.standing, state.calls);
        let layout =
            if rank == 0 { state.leader.hear(self.line, self.gang, calls, now)? } else { None };
        let mut bytes = layout.map(|it| serde_json::to_vec(&it)).transpose()?.unwrap_or_default();
        let mut words = [bytes.len().to_le_bytes(), state.leader.efficiency.to_le_bytes()];
        self.mpi.broadcast(words.as_flattened_mut(), communicator)?;
        state.efficiency = f64::from_le_bytes(words[1]);
        ensure!(
            words[0] != END,
            "it calls dtg_task_adapt, but rank 0 has returned from its function"
        );
        bytes.resize(usize::from_le_bytes(words[0]), 0);
        let is_due = now >= state.next_pace;
        drop(state);
        if !bytes.is_empty() {
            self.mpi.broadcast(&mut bytes, communicator)?;
            self.resize(&serde_json::from_slice(&bytes)?, now)?;
        }
        if (is_due || !bytes.is_empty()) && !self.has_left() {
            self.line.send(&FromRank::Pace(self.times()))?;
            self.state.borrow_mut().next_pace = Instant::now() + PACE;
        }
        Ok(!bytes.is_empty())
    }

    #[inline]
    pub(crate) fn adapt(&self) -> Result<bool> {
        ensure!(
            self.may_adapt.replace(false),
            "it is for `func` alone, and not for the other callbacks"
        );
        // After half a resize, the ranks no longer agree on who they are.
        let has_resized =
            self.has_left() || self.follow().unwrap_or_else(|error| rank::fail(&error));
        self.may_adapt.set(true);
        Ok(has_resized)
    }

    pub(crate) fn has_left(&self) -> bool {
        self.state.borrow().standing.rank < 0
    }

    pub(crate) fn set(&self, key: &str, value: &str) -> Result<()> {
        if Hints::default().set(key, value)? {
            self.line.send(&FromRank::Hint(key.into(), value.into()))?;
        }
        self.state.borrow_mut().values.insert(key.into(), value.into());
        Ok(())
    }

    pub(crate) fn get(&self, key: &str) -> Option<String> {
        let (state, seconds) = (self.state.borrow(), |part: fn(Times) -> Nanos| {
            Some(format!("{:.9}", part(self.times()).seconds()))
        });
        state.values.get(key).cloned().or_else(|| match key {
            "elapsed_seconds" => seconds(|it| it.elapsed),
            "mpi_seconds" => seconds(|it| it.mpi),
            "useful_seconds" => seconds(|it| it.elapsed - it.mpi),
            "efficiency" => {
                (!state.efficiency.is_nan()).then(|| format!("{:.4}", state.efficiency))
            }
            "resizes" => Some(state.resizes.to_string()),
            "pool_size" => Some(self.mpi.size.to_string()),
            _ => None,
        })
    }

    pub(crate) fn coupling(&self, name: &str) -> Option<*mut c_void> {
        self.couplings.iter().find(|it| it.0.name == name).map(|it| it.1.address)
    }
}
