//! Uprobes: on Init's exits and Finalize's entry always, and on every call for `--exact`.
//!
//! Entry probes sit where the stack pointer still points at the return address.

use crate::{
    measured::Measured,
    process::{ask, tell},
    registers::{IP, SP, probed},
    stack,
    task::{self, Task},
};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use ballast_common::{
    activity::Activity,
    call::{Calls, Site},
    event::{FileKey, Kind},
    units::Nanos,
    window::Evidence,
};

#[uprobe]
fn init_returns(_: ProbeContext) -> u32 {
    window_edge(Activity::INIT);
    tell(Kind::READY, Task::current(), 0, FileKey::default());
    0
}

#[uprobe]
fn finalize_called(_: ProbeContext) -> u32 {
    window_edge(Activity::FINALIZE);
    0
}

#[inline(always)]
fn window_edge(activity: Activity) {
    if let Some(measured) = Measured::current() {
        measured.thread.saw_entry = 1;
        measured.process.window.sight(activity, task::now(), Evidence::PROBE);
    }
}

/// The word in the open call's slot. One that cannot be read is taken to be unchanged.
#[inline(always)]
pub fn word_in_slot(calls: &Calls) -> u64 {
    let read = if calls.is_open() { task::user_word(calls.site.slot) } else { None };
    read.unwrap_or(calls.site.returns_to)
}

#[uprobe]
fn call_begins(context: ProbeContext) -> u32 {
    let now = task::now();
    let Some(measured) = probed_thread() else { return 0 };
    let (ip, slot) = (probed::<IP>(&context), probed::<SP>(&context));
    let site = Site { ip, slot, returns_to: task::user_word(slot).unwrap_or(0) };
    let calls = &mut measured.thread.calls;
    calls.entries += 1;
    if calls.contains(&site, word_in_slot(calls)) {
        return 0;
    }
    if calls.is_open() {
        let returned_to = calls.site.returns_to;
        let time = calls.repair(now, &measured.process.window);
        credit(&measured, time);
        ask(measured.process, Kind::MISSED_EXIT, returned_to, now);
    }
    let activity = activity_at(measured.key.tgid.0, ip);
    let activity = Activity(u16::try_from(activity).unwrap_or(Activity::INTERNAL.0));
    measured.thread.saw_entry = 1;
    measured.thread.calls.open(now, site, activity);
    if activity.is_named()
        && let Some(function) = measured.function(activity)
    {
        function.calls += 1;
    }
    0
}

/// The MPI function that an entry probe belongs to.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn activity_at(tgid: u32, address: u64) -> u32 {
    let layout = stack::layout(ballast_common::units::KernelPid(tgid));
    let frame = layout.and_then(|layout| stack::find(&layout, address));
    frame.map_or(Activity::INTERNAL, |frame| frame.activity.max(Activity::INTERNAL)).0.into()
}

#[uprobe]
fn call_ends(context: ProbeContext) -> u32 {
    let Some(measured) = probed_thread() else { return 0 };
    let (ip, sp) = (probed::<IP>(&context), probed::<SP>(&context));
    let calls = &mut measured.thread.calls;
    calls.exits += 1;
    if calls.ends_at(ip, sp) {
        let time = calls.close(task::now(), &measured.process.window);
        credit(&measured, time);
    }
    0
}

/// The current thread, if its calls count.
#[inline(always)]
fn probed_thread() -> Option<Measured> {
    let measured = Measured::current().filter(|measured| measured.process.window.is_open())?;
    measured.thread.calls.follow(&measured.process.window);
    Some(measured)
}

/// Gives `time` to the function of the call that was just closed.
#[inline(always)]
fn credit(measured: &Measured, time: Nanos) {
    let activity = measured.thread.calls.activity;
    if activity != Activity::INIT
        && let Some(function) = measured.function(activity)
    {
        function.known += time;
    }
}
