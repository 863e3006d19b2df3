//! System calls on regular files. Every system call on the node comes by here while the hooks are in,
//! so those of other processes leave after two array lookups.

use super::{
    Planned, Watched, close_call,
    files::{self, SECOND_WORD},
    maps::{add, offset},
};
use crate::{
    maps::setting,
    process::may_be_measured,
    registers::{ARGUMENTS, FOURTH_OF_SYSTEM_CALL, SP, SYSTEM_CALL, saved},
    task::{self, Task, kernel},
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use ballast_common::{
    call::Site,
    layer::{
        Action, Entry, Layer, Meaning, item,
        nest::Frame,
        system,
        tally::{OVERFLOW, mix},
    },
    units::Nanos,
};

/// `S_IFMT` and `S_IFREG`, include/uapi/linux/stat.h.
const REGULAR: [u16; 2] = [0o170_000, 0o100_000];
/// `FMODE_WRITE`, include/linux/fs.h.
const WRITABLE: u32 = 2;
/// procfs, sysfs and the two cgroup file systems: include/uapi/linux/magic.h.
const PSEUDO: [u64; 4] = [0x9fa0, 0x6265_6572, 0x0027_e0eb, 0x6367_7270];
/// Watching a system call costs about this fraction of one uprobe.
const CHEAPER: u64 = 6;

/// The `struct file` of a descriptor, if it is a regular file that holds data, and its row's id.
#[inline(always)]
fn find(descriptor: u64) -> Option<(u64, u64)> {
    let table = kernel(kernel(Task::current().0, offset!(task_files)), offset!(files_table));
    let descriptor = descriptor & u64::from(u32::MAX);
    if descriptor >= kernel::<u32>(table, offset!(table_size)).into() {
        return None;
    }
    let file: u64 = kernel(kernel::<u64>(table, offset!(table_files)).wrapping_add(8 * descriptor), 0);
    let inode = kernel(file, setting!(offsets.file_inode));
    if kernel::<u16>(inode, offset!(inode_mode)) & REGULAR[0] != REGULAR[1] {
        return None;
    }
    let system = kernel(inode, setting!(offsets.inode_sb));
    let magic: u64 = kernel(system, offset!(sb_magic));
    if PSEUDO.contains(&magic) {
        return None;
    }
    // A file that is made anew at each step keeps its row: the id is of its directory and its name's hash.
    let dentry = kernel(file, offset!(file_path) + SECOND_WORD);
    let directory = kernel(kernel(dentry, offset!(dentry_parent)), offset!(dentry_inode));
    let place = mix(mix(0, system), kernel(directory, setting!(offsets.inode_number)));
    Some((file, mix(place, kernel(dentry, offset!(dentry_name)))))
}

/// The id of the row that a file is counted in, which is made if need be.
#[inline(always)]
fn enrol(watched: &mut Watched, (file, id): (u64, u64)) -> u64 {
    if files::row(watched, Layer::POSIX, id).is_some() {
        return id;
    }
    if !files::has_room(watched, Layer::POSIX, kernel::<u32>(file, offset!(file_mode)) & WRITABLE == 0) {
        return OVERFLOW;
    }
    files::clear_name(watched);
    files::add_path(file.wrapping_add(offset!(file_path).into()), 0);
    files::make(watched, Layer::POSIX, id).map_or(OVERFLOW, |_| id)
}

#[raw_tracepoint(tracepoint = "sys_enter")]
fn system_call_begins(context: RawTracePointContext) -> i32 {
    let number: u64 = context.arg(1);
    if system::find(number).is_some() && may_be_measured(task::current_tgid()) {
        begin(context.arg(0), number);
    }
    0
}

#[inline(always)]
fn begin(registers: u64, number: u64) -> Option<()> {
    let (action, has_offset) = system::find(number)?;
    let mut watched = Watched::current().filter(|it| it.is_active(Layer::POSIX))?;
    let found =
        if action.opens() { None } else { Some(find(saved(registers, ARGUMENTS[0]))?) };
    let id = found.map_or(0, |found| enrol(&mut watched, found));
    if watched.nest.top().is_some() {
        watched.repair(&Site { slot: saved(registers, SP), ..Site::default() });
    }
    let meaning = Meaning { layer: Layer::POSIX, action, ..Meaning::default() };
    let entry = Entry { address: 0, function: u16::try_from(number).ok()?, meaning };
    let frame = watched.nest.push(Site::default(), entry, false)?;
    (frame.subject.file, frame.detail) = (id, found.map_or(0, |(file, _)| file));
    // To `preadv2`, an offset of -1 means the file's own.
    frame.arguments[3] = if has_offset { saved(registers, FOURTH_OF_SYSTEM_CALL) } else { u64::MAX };
    frame.arguments[0] = watched.plan.epochs[Layer::POSIX.index()].into();
    frame.began = task::now();
    Some(())
}

#[raw_tracepoint(tracepoint = "sys_exit")]
fn system_call_ends(context: RawTracePointContext) -> i32 {
    if may_be_measured(task::current_tgid())
        && system::find(saved(context.arg(0), SYSTEM_CALL)).is_some()
    {
        end(context.arg(1));
    }
    0
}

#[inline(always)]
fn end(result: u64) -> Option<()> {
    let planned = Planned::current()?;
    let mut watched = planned.thread()?;
    let top = watched.nest.top().filter(|it| it.entry.meaning.layer == Layer::POSIX)?;
    // The hooks may have been out since it began, and this is then the end of another call.
    if top.arguments[0] != u64::from(planned.plan.epochs[Layer::POSIX.index()]) {
        return None;
    }
    let (now, opens) = (task::now(), top.entry.meaning.action.opens());
    planned.charge(Layer::POSIX, planned.plan.probe_cost.0 / CHEAPER, now);
    if opens {
        let Some(found) = find(result) else {
            watched.nest.pop(Nanos::ZERO);
            return None;
        };
        let id = enrol(&mut watched, found);
        watched.nest.top()?.subject.file = id;
    }
    close_call(now.0, result);
    Some(())
}

/// Adds a call that succeeded to its file.
#[inline(always)]
pub fn book(watched: &Watched, frame: &Frame, end: Nanos, result: Option<u64>) {
    let action: Action = frame.entry.meaning.action;
    let Some((file, bytes)) = files::row(watched, Layer::POSIX, frame.subject.file).zip(result) else {
        return;
    };
    file.count(action, frame.began, end, add);
    if let Some(direction) = action.direction() {
        let flow = item(&mut file.flows, direction);
        flow.count(bytes, add);
        // Only now is the position right for a file that is appended to.
        let offset = match frame.arguments[3] {
            u64::MAX => kernel::<u64>(frame.detail, offset!(file_position)).wrapping_sub(bytes),
            given => given,
        };
        if frame.subject.file != OVERFLOW {
            flow.place(offset, bytes, add);
        }
    }
}
