//! Finding addresses in the unwind tables, and walking the current thread's stack with them.

use crate::{
    maps::{self, LAYOUTS, SPANS, TABLES},
    task,
};
use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use ballast_common::{
    activity::Activity,
    desk::moves_data,
    units::KernelPid,
    unwind::{Frame, Layout, MAX_FRAMES, Registers, Row, Rule, Span, Walk, search},
};

const CACHE_BITS: u32 = 9;

#[repr(C)]
struct Scratch {
    walk: Walk,
    layout: Layout,
}

#[repr(C)]
struct Cached {
    address: u64,
    frame: Frame,
}

#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();
/// Return addresses recur, and a search of cold tables costs more than the rest of a walk.
#[btf_map]
static FRAME_CACHE: PerCpuArray<Cached, { 1 << CACHE_BITS }> = PerCpuArray::new();

/// The process's layout, if the agent has published one.
#[inline(always)]
pub fn layout(tgid: KernelPid) -> Option<Layout> {
    maps::value(LAYOUTS.get_ptr_mut(tgid)).copied()
}

/// The span that holds `address`.
#[inline(always)]
pub fn find_span(layout: &Layout, address: u64) -> Option<&'static Span> {
    let starts_before = |index| Some(SPANS.get(index)?.start <= address);
    let span = SPANS.get(search(layout.first_span, layout.spans, starts_before)?)?;
    (span.start..span.end).contains(&address).then_some(span)
}

/// What the tables say of `address`, or `None` if it is in no span.
#[inline(always)]
pub fn find(layout: &Layout, address: u64) -> Option<Frame> {
    let span = find_span(layout, address)?;
    let mut frame = Frame { owner: span.owner, version: layout.version, ..Frame::default() };
    if span.rows == 0 {
        frame.rule.kind = span.without_rows;
    } else {
        let row = find_row(span, address.wrapping_sub(span.base))?;
        frame.activity = row.activity;
        frame.rule = bytemuck::cast(*TABLES.get(span.first_rule.wrapping_add(row.rule.into()))?);
    }
    Some(frame)
}

#[inline(always)]
fn find_row(span: &Span, address: u64) -> Option<Row> {
    let row = |index| TABLES.get(index).map(|word| bytemuck::cast::<u64, Row>(*word));
    row(search(span.first_row, span.rows, |index| Some(u64::from(row(index)?.address) <= address))?)
}

/// Whether the current thread, whose stack shows `activity` at `ip`, waits in MPI.
#[inline(always)]
pub fn polls(activity: Activity, ip: u64) -> bool {
    activity.is_mpi() && !moves_data(task::user_word(ip).unwrap_or(0), task::system_call())
}

/// Walks the current thread's stack.
#[inline(always)]
pub fn walk(tgid: KernelPid, registers: Registers) -> Option<&'static Walk> {
    let scratch = maps::local(&SCRATCH, 0)?;
    scratch.layout = layout(tgid)?;
    scratch.walk = Walk::new(registers);
    walk_frames();
    Some(&scratch.walk)
}

// The verifier checks an exported function once, not at each call or turn of a loop. In 5.10 such
// a function takes no pointers, so the walk lives in a map.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frames() -> u32 {
    for depth in 0..MAX_FRAMES {
        if walk_frame(depth) == 0 {
            return depth;
        }
    }
    MAX_FRAMES
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frame(depth: u32) -> u32 {
    let Some(Scratch { walk, layout }) = maps::local(&SCRATCH, 0) else { return 0 };
    let address = walk.at.ip;
    let slot = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32 >> (32 - CACHE_BITS);
    let Some(cached) = maps::local(&FRAME_CACHE, slot) else { return 0 };
    if cached.address != address || cached.frame.version != layout.version {
        let Some(frame) = find(layout, address) else {
            // A thread runs only in code, so that is new. A return address may be any rubbish.
            let kind = if depth == 0 { Rule::PENDING } else { Rule::NONE };
            let rule = Rule { kind, ..Rule::default() };
            walk.step(&Frame { rule, ..Frame::default() }, |_| None);
            return 0;
        };
        *cached = Cached { address, frame };
    }
    u32::from(walk.step(&cached.frame, task::user_word))
}
