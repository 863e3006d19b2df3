//! Walking a user stack, and deciding from its frames whether the thread is in MPI.
//!
//! The agent compiles each file's `.eh_frame` into [`Rule`]s and sorted [`Row`]s, and describes
//! each process as sorted [`Span`]s. The kernel finds the [`Frame`] for an address and calls
//! [`Walk::step`]. Registers follow the x86-64 System V ABI.

use crate::activity::Activity;
use bytemuck::{Pod, Zeroable};

/// A walk gives up after this many frames.
pub const MAX_FRAMES: u32 = 96;
/// [`search`] can tell this many items apart.
pub const MAX_ROWS: u32 = 1 << 21;

/// How to find a function's caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Rule {
    /// Added to the register that `kind` names, to give the canonical frame address (CFA).
    pub cfa_offset: i32,
    /// Where the caller's frame pointer is saved, from the CFA; zero if it is in its register.
    pub fp_offset: i16,
    /// One of the constants below.
    pub kind: u16,
}

impl Rule {
    /// There is no way.
    pub const NONE: u16 = 0;
    /// The CFA is relative to the stack pointer.
    pub const SP: u16 = 1;
    /// The CFA is relative to the frame pointer.
    pub const FP: u16 = 2;
    /// The function realigned its stack: the CFA is stored relative to the frame pointer.
    pub const REALIGNED: u16 = 3;
    /// A lazy-binding stub, which pushes one word at its eleventh byte.
    pub const PLT: u16 = 4;
    /// The return from a signal handler: a `ucontext_t` is on top of the stack.
    pub const SIGNAL: u16 = 5;
    /// There is no caller.
    pub const OUTERMOST: u16 = 6;
    /// The agent has yet to load the table, or to hear of the code.
    pub const PENDING: u16 = 7;
}

/// What holds from one address up to the next row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Row {
    /// The address, as the file numbers it, less the file's lowest.
    pub address: u32,
    /// Which of the table's rules applies.
    pub rule: u16,
    /// The MPI function or the runtime that the code belongs to, or [`Activity::USEFUL`].
    pub activity: Activity,
}

/// Whose code something is, where its rows do not say that it is MPI's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Owner(u16);

impl Owner {
    /// MPI and the application may both call it, as they do libc.
    pub const SHARED: Self = Self(0);
    /// MPI reaches it only through a callback.
    pub const APPLICATION: Self = Self(1);
}

/// One executable mapping of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// Its first address.
    pub start: u64,
    /// The address after its last.
    pub end: u64,
    /// The inode number of its file.
    pub inode: u64,
    /// What to take from an address to get a [`Row::address`].
    pub base: u64,
    /// The word at which the table's rules begin.
    pub first_rule: u32,
    /// The word at which its rows begin.
    pub first_row: u32,
    /// How many rows there are.
    pub rows: u32,
    /// Whose code it is.
    pub owner: Owner,
    /// The kind of rule that applies if there are no rows.
    pub without_rows: u16,
}

/// A process's spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// The index of the first.
    pub first_span: u32,
    /// How many there are.
    pub spans: u32,
    /// Different for each layout that was ever published, and never zero.
    pub version: u32,
}

/// All that the tables say of one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    /// How to find the caller.
    pub rule: Rule,
    /// As in [`Row`].
    pub activity: Activity,
    /// As in [`Span`].
    pub owner: Owner,
    /// The version of the layout that it came from.
    pub version: u32,
}

/// The registers that unwinding follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    /// An address inside the instruction that the frame is at.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer.
    pub fp: u64,
}

/// A walk from the innermost frame outwards. The flags are zero or one.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    /// The frame that is next.
    pub at: Registers,
    /// The outermost MPI function so far.
    pub activity: Activity,
    /// What the innermost frames of an OpenMP or a GPU runtime say that the thread is doing.
    runtime: Activity,
    /// Those frames are behind.
    past_runtime: u8,
    /// An OpenMP runtime was met: the thread is in a parallel region, or waits for one.
    pub in_open_mp: u8,
    /// The application's code was met.
    pub saw_application: u8,
    /// The application's code was met inside MPI's.
    callback: u8,
    /// The walk reached the outermost frame.
    pub complete: u8,
    /// The walk stopped for want of something that the agent can supply.
    pub pending: u8,
    padding: [u8; 6],
}

// Offsets of RBP, RSP and RIP in `ucontext_t`: arch/x86/include/uapi/asm/sigcontext.h.
const CONTEXT_FP: u64 = 120;
const CONTEXT_SP: u64 = 160;
const CONTEXT_IP: u64 = 168;

impl Walk {
    /// A walk that starts at `at`.
    #[inline(always)]
    pub fn new(at: Registers) -> Self {
        Self { at, ..Self::default() }
    }

    /// Takes in the frame at `self.at.ip`, and moves to its caller. False when the walk is over.
    #[inline(always)]
    pub fn step(&mut self, frame: &Frame, read: impl Fn(u64) -> Option<u64>) -> bool {
        self.note_runtime(frame.activity);
        if frame.activity == Activity::USEFUL || frame.activity.is_runtime() {
            self.saw_application |= u8::from(frame.owner == Owner::APPLICATION);
        } else if self.activity == Activity::USEFUL {
            (self.activity, self.callback) = (frame.activity, self.saw_application);
        } else if frame.activity != Activity::INTERNAL {
            self.activity = frame.activity;
        }
        self.complete = u8::from(frame.rule.kind == Rule::OUTERMOST);
        self.pending = u8::from(frame.rule.kind == Rule::PENDING);
        self.climb(frame.rule, read).is_some()
    }

    /// The innermost frames of a runtime decide, unless they have called the application. A GPU
    /// runtime decides wherever it is.
    #[inline(always)]
    fn note_runtime(&mut self, activity: Activity) {
        let is_open_mp = activity >= Activity::OMP_INVOKE && activity <= Activity::OMP_WAITING;
        self.in_open_mp |= u8::from(is_open_mp);
        if activity == Activity::OFFLOAD {
            (self.runtime, self.past_runtime) = (activity, 1);
        } else if self.past_runtime != 0 {
        } else if activity == Activity::OMP_QUERY {
            (self.runtime, self.past_runtime, self.in_open_mp) = (Activity::USEFUL, 1, 0);
        } else if activity == Activity::OMP_INVOKE {
            self.past_runtime = 1;
        } else if is_open_mp {
            self.runtime = self.runtime.max(activity);
        } else {
            self.past_runtime = u8::from(self.runtime != Activity::USEFUL);
        }
    }

    #[inline(always)]
    fn climb(&mut self, rule: Rule, read: impl Fn(u64) -> Option<u64>) -> Option<()> {
        let Registers { ip, sp, fp } = self.at;
        let offset = i64::from(rule.cfa_offset);
        let cfa = match rule.kind {
            Rule::SP => sp.wrapping_add_signed(offset),
            Rule::FP => fp.wrapping_add_signed(offset),
            Rule::REALIGNED => read(fp.wrapping_add_signed(offset))?,
            Rule::PLT => sp.wrapping_add(if ip & 15 >= 11 { 16 } else { 8 }),
            Rule::SIGNAL => {
                self.at.ip = read(sp.wrapping_add(CONTEXT_IP))?;
                self.at.sp = read(sp.wrapping_add(CONTEXT_SP))?;
                self.at.fp = read(sp.wrapping_add(CONTEXT_FP))?;
                return Some(());
            }
            _ => return None,
        };
        if cfa <= sp {
            return None;
        }
        if rule.kind == Rule::REALIGNED {
            self.at.fp = read(fp)?;
        } else if rule.fp_offset != 0 {
            self.at.fp = read(cfa.wrapping_add_signed(i64::from(rule.fp_offset)))?;
        }
        // A return address may be the first byte of the next function; the call is before it.
        self.at.ip = read(cfa.wrapping_sub(8))?.wrapping_sub(1);
        self.at.sp = cfa;
        Some(())
    }

    /// What the thread is doing.
    ///
    /// A whole stack always gives an answer. A broken one does when its first telling frame is
    /// MPI's, or when it holds the application's code and none of MPI's. MPI outside the
    /// application's code on a broken stack may be a stale word that wrong tables led to.
    #[inline(always)]
    pub fn verdict(&self) -> Activity {
        let certain = self.complete != 0
            || if self.activity == Activity::USEFUL {
                self.saw_application != 0 && self.pending == 0
            } else {
                self.callback == 0
            };
        match self.activity {
            _ if !certain => Activity::UNKNOWN,
            Activity::USEFUL => self.runtime,
            Activity::UNTIMED => Activity::USEFUL,
            activity => activity,
        }
    }
}

/// The last of the `count` items from index `first` that `is_at_or_before` a wanted key.
/// The first is returned if none is, and `None` if an item cannot be read.
#[inline(always)]
pub fn search(
    first: u32,
    count: u32,
    is_at_or_before: impl Fn(u32) -> Option<bool>,
) -> Option<u32> {
    let (mut low, mut left) = (first, count);
    for _ in 0..MAX_ROWS.ilog2() {
        if left <= 1 {
            break;
        }
        let half = left / 2;
        let middle = low.wrapping_add(half);
        if is_at_or_before(middle)? {
            low = middle;
        }
        left -= half;
    }
    Some(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: Activity = Activity(Activity::FIRST_NAMED);
    const WAIT: Activity = Activity(Activity::FIRST_NAMED + 1);
    const LIBC: (Activity, Owner) = (Activity::USEFUL, Owner::SHARED);
    const APP: (Activity, Owner) = (Activity::USEFUL, Owner::APPLICATION);

    fn mpi(activity: Activity) -> (Activity, Owner) {
        (activity, Owner::SHARED)
    }

    /// The verdict on `frames`, innermost first, where the last one's rule is of kind `end`.
    fn verdict(frames: &[(Activity, Owner)], end: u16) -> Activity {
        let mut walk = Walk::default();
        for (index, &(activity, owner)) in frames.iter().enumerate() {
            let last = index == frames.len() - 1;
            let rule =
                Rule { cfa_offset: 8, fp_offset: 0, kind: if last { end } else { Rule::SP } };
            assert_eq!(walk.step(&Frame { rule, activity, owner, version: 1 }, Some), !last);
        }
        walk.verdict()
    }

    #[test]
    fn the_outermost_entry_point_names_a_whole_stack() {
        let whole = |frames: &[_]| verdict(frames, Rule::OUTERMOST);
        assert_eq!(whole(&[LIBC, APP, LIBC]), Activity::USEFUL);
        assert_eq!(whole(&[LIBC, mpi(Activity::INTERNAL), mpi(WAIT), mpi(SEND), APP]), SEND);
        assert_eq!(whole(&[mpi(Activity::INTERNAL), APP]), Activity::INTERNAL);
        assert_eq!(whole(&[APP, mpi(SEND), APP]), SEND);
        assert_eq!(whole(&[mpi(Activity::INTERNAL), mpi(Activity::UNTIMED)]), Activity::USEFUL);
        assert_eq!(whole(&[mpi(Activity::UNTIMED), mpi(SEND), APP]), SEND);
    }

    #[test]
    fn a_broken_stack_is_unknown_unless_its_frames_settle_it() {
        assert_eq!(verdict(&[LIBC, LIBC], Rule::NONE), Activity::UNKNOWN);
        assert_eq!(verdict(&[LIBC, APP], Rule::NONE), Activity::USEFUL);
        assert_eq!(verdict(&[LIBC, APP], Rule::PENDING), Activity::UNKNOWN);
        assert_eq!(verdict(&[LIBC, mpi(SEND), APP], Rule::NONE), SEND);
        assert_eq!(verdict(&[APP, mpi(SEND)], Rule::NONE), Activity::UNKNOWN);
    }

    #[test]
    fn a_runtime_has_the_time_until_it_calls_the_application() {
        let [query, invoke, working, waiting, gpu] = [
            Activity::OMP_QUERY,
            Activity::OMP_INVOKE,
            Activity::OMP_WORKING,
            Activity::OMP_WAITING,
            Activity::OFFLOAD,
        ]
        .map(|it| (it, Owner::APPLICATION));
        let whole = |frames: &[_]| verdict(frames, Rule::OUTERMOST);
        assert_eq!(whole(&[LIBC, working, waiting, working, APP]), Activity::OMP_WAITING);
        assert_eq!(whole(&[working, APP, invoke, waiting, LIBC]), Activity::OMP_WORKING);
        assert_eq!(whole(&[LIBC, invoke, waiting, APP]), Activity::USEFUL);
        assert_eq!(whole(&[LIBC, working, query, APP, invoke]), Activity::USEFUL);
        assert_eq!(whole(&[LIBC, gpu, APP, invoke, working]), Activity::OFFLOAD);
        assert_eq!(whole(&[gpu, mpi(SEND), APP, invoke]), SEND);
    }

    #[test]
    fn each_kind_of_rule_finds_the_caller() {
        let climb = |kind, cfa_offset, fp_offset| {
            let mut walk = Walk::new(Registers { ip: 0x40b, sp: 1000, fp: 2000 });
            walk.climb(Rule { cfa_offset, fp_offset, kind }, |address| Some(address + 10_000))?;
            Some((walk.at.ip, walk.at.sp, walk.at.fp))
        };
        assert_eq!(climb(Rule::SP, 24, 0), Some((11_015, 1024, 2000)));
        assert_eq!(climb(Rule::FP, 16, -16), Some((12_007, 2016, 12_000)));
        assert_eq!(climb(Rule::REALIGNED, -8, 0), Some((21_983, 11_992, 12_000)));
        assert_eq!(climb(Rule::PLT, 0, 0), Some((11_007, 1016, 2000)));
        assert_eq!(climb(Rule::SIGNAL, 0, 0), Some((11_168, 11_160, 11_120)));
        assert_eq!(climb(Rule::SP, 0, 0), None, "a caller's frame lies above its callee's");
    }

    #[test]
    fn search_finds_the_last_item_at_or_before_the_key() {
        for count in [1, 2, 3, 7, 64, 1000, MAX_ROWS] {
            for key in [0, 1, 2, count / 3, count - 1, count + 5] {
                let found = search(9, count, |index| Some(index - 9 <= key));
                assert_eq!(found, Some(9 + key.min(count - 1)));
            }
        }
    }
}
