//! Calls of libraries' functions. Entry probes sit where the stack pointer points at the return
//! address and, in the I/O libraries, where the arguments are still in their registers.

use super::{
    Planned, Watched, close_call, files,
    maps::{ENTRIES, HANDLES, RETURNS, add, offset},
};
use crate::{
    maps::{NO_REPLACE, value},
    process::tell,
    registers::{ARGUMENTS, IP, RESULT, SP, probed},
    task::{self, Task, kernel},
};
use aya_ebpf::{
    helpers::generated::bpf_probe_read_user_str, macros::uprobe, programs::ProbeContext,
};
use ballast_common::{
    call::Site,
    event::{FileKey, Kind},
    layer::{
        Action, Layer, Meaning, item,
        nest::{DEPTH, Frame, Subject},
        tally::{NAME_BYTES, OBJECT_OVERFLOW, OVERFLOW, UNNAMED, mix},
    },
    units::Nanos,
    unwind::search,
};

const LOW_HALF: u64 = u32::MAX as u64;
/// `MPI_File_open`, `ncmpi_create` and `ncmpi_open` all store their handle through this argument.
const NEW_HANDLE: u8 = 5;

/// One more than the index of the entry at `address`, or zero.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_entry(first: u32, count: u32, address: u64) -> u32 {
    let index = search(first, count, |index| Some(ENTRIES.get(index)?.address <= address));
    let is_it = |index: &u32| ENTRIES.get(*index).is_some_and(|it| it.address == address);
    index.filter(|index| count != 0 && is_it(index)).map_or(0, |index| index + 1)
}

/// A handle, without the rubbish above one that is an `int`.
#[inline(always)]
fn handle(layer: Layer, word: u64) -> u64 {
    if layer == Layer::PNETCDF { word & LOW_HALF } else { word }
}

#[uprobe]
fn layer_begins(context: ProbeContext) -> u32 {
    begin(&context);
    0
}

#[inline(always)]
fn begin(context: &ProbeContext) -> Option<()> {
    let planned = Planned::current()?;
    let (ip, slot, plan) = (probed::<IP>(context), probed::<SP>(context), planned.plan);
    let entry = *ENTRIES.get(find_entry(plan.first_entry, plan.entries, ip).checked_sub(1)?)?;
    let (meaning, now) = (entry.meaning, task::now());
    planned.charge(meaning.layer, plan.probe_cost.0, now);
    let mut watched = planned.thread().filter(|it| it.is_active(meaning.layer))?;
    let site = Site { ip, slot, returns_to: task::user_word(slot)? };
    watched.repair(&site);
    let tells_size = meaning.has(Meaning::TELLS_SIZE);
    if tells_size && watched.nest.top()?.detail != 0 {
        return None;
    }
    let frame = value(watched.nest.push(site, entry, tells_size).map(core::ptr::from_mut))?;
    frame.arguments = [
        probed::<{ ARGUMENTS[0] }>(context),
        probed::<{ ARGUMENTS[1] }>(context),
        probed::<{ ARGUMENTS[2] }>(context),
        probed::<{ ARGUMENTS[3] }>(context),
        probed::<{ ARGUMENTS[4] }>(context),
        probed::<{ ARGUMENTS[5] }>(context),
        0,
        0,
    ];
    frame.began = now;
    if meaning.has(Meaning::INDIRECT) {
        frame.arguments[0] = task::user_word(frame.arguments[0]).unwrap_or(0);
    }
    if meaning.has(Meaning::HANDLE) {
        let key = watched.passing_key(meaning.layer, handle(meaning.layer, frame.arguments[0]));
        frame.subject = value(HANDLES.get_ptr_mut(key)).copied().unwrap_or_default();
    }
    let key = watched.passing_key(meaning.layer, site.returns_to);
    if meaning.has(Meaning::JUMPS_OUT) && RETURNS.insert(key, 0, NO_REPLACE).is_ok() {
        let address = u64::from(meaning.layer.0) << 56 | site.returns_to;
        tell(Kind::RETURNS_TO, Task::current(), address, FileKey::default());
    }
    if meaning.count != 0 {
        frame.detail = size_of_type(meaning, frame.argument(meaning.count + 1)).map_or(0, |it| it + 1);
    }
    Some(())
}

/// MPICH marks a handle as built in by its two top bits, and has the size in its second byte.
#[inline(always)]
fn size_of_type(meaning: Meaning, datatype: u64) -> Option<u64> {
    if meaning.has(Meaning::OPEN_MPI) {
        task::user_word(datatype.wrapping_add(Meaning::SIZE_OFFSET))
    } else {
        (meaning.has(Meaning::MPICH) && datatype >> 30 & 3 == 1).then_some(datatype >> 8 & 0xff)
    }
}

/// Takes the size that `frame`, which has just returned, found for its caller's datatype.
#[inline(always)]
pub fn learn_size(watched: &mut Watched, frame: &Frame) {
    if let Some(outer) = watched.nest.top()
        && outer.entry.meaning.count != 0
        && (outer.argument(outer.entry.meaning.count + 1) ^ frame.arguments[0]) & LOW_HALF == 0
    {
        outer.detail = task::user_word(frame.arguments[1]).map_or(0, |size| size.wrapping_add(1));
    }
}

/// A function that has jumped to another layer's shares its return with that.
#[uprobe]
fn layer_ends(context: ProbeContext) -> u32 {
    let Some(planned) = Planned::current() else { return 0 };
    let (ip, sp, result) = (probed::<IP>(&context), probed::<SP>(&context), probed::<RESULT>(&context));
    let (now, mut watched) = (task::now(), planned.thread());
    let top = watched.as_mut().and_then(|it| it.nest.top());
    planned.charge(top.map_or(Layer::STRAY, |it| it.entry.meaning.layer), planned.plan.probe_cost.0, now);
    let Some(watched) = watched else { return 0 };
    for _ in 0..DEPTH {
        let Some(top) = watched.nest.top() else { break };
        if top.site.ends_at(ip, sp) {
            close_call(now.0, result);
        } else if top.site.slot < sp {
            close_call(0, 0);
        } else {
            break;
        }
    }
    0
}

/// Adds a call that succeeded, or whose `result` was not seen, to its file and its dataset.
#[inline(always)]
pub fn book(watched: &mut Watched, frame: &mut Frame, end: Nanos, result: Option<u64>) {
    let meaning = frame.entry.meaning;
    let (layer, mut action) = (meaning.layer, meaning.action);
    if action.opens() {
        let Some(result) = result else { return };
        frame.subject = enrol(watched, frame);
        let new = if layer == Layer::HDF5 { Some(result) } else { task::user_word(frame.argument(NEW_HANDLE)) };
        let key = watched.passing_key(layer, handle(layer, new.unwrap_or(0)));
        let _ = HANDLES.insert(key, frame.subject, 0);
    } else if action == Action::CLOSE {
        let _ = HANDLES.remove(watched.passing_key(layer, handle(layer, frame.arguments[0])));
    }
    if let Some(object) = files::row(watched, layer, frame.subject.object) {
        object.count(action, frame.began, end, add);
        object.is_dataset |= u32::from(meaning.has(Meaning::DATASET));
        if action.direction().is_none() {
            action = Action::OTHER;
        }
    }
    // Such calls also come with handles that are no file's.
    let is_lost = frame.subject.file == 0 && action != Action::OTHER && action != Action::CLOSE && !action.opens();
    let Some(file) = files::row(watched, layer, if is_lost { UNNAMED } else { frame.subject.file }) else {
        return;
    };
    file.count(action, frame.began, end, add);
    if layer == Layer::PNETCDF && frame.subject.file != OVERFLOW {
        file.follow_mode(action, end, watched.plan.epochs[layer.index()]);
    }
    if let Some(direction) = action.direction().filter(|_| meaning.count != 0) {
        let count = frame.argument(meaning.count) & if meaning.has(Meaning::LARGE) { u64::MAX } else { LOW_HALF };
        if frame.detail != 0 || count == 0 {
            item(&mut file.flows, direction).count(count.wrapping_mul(frame.detail.wrapping_sub(1)), add);
        } else {
            add(&mut file.unsized_calls, 1);
        }
    }
}

/// The rows of what `frame` has opened. Its name is read now, since the library has paged it in.
#[inline(always)]
fn enrol(watched: &mut Watched, frame: &Frame) -> Subject {
    let (meaning, outer) = (frame.entry.meaning, frame.subject);
    let is_object = meaning.has(Meaning::HANDLE);
    if is_object && outer.file == 0 {
        return outer;
    }
    let parent = if outer.object == 0 { outer.file } else { outer.object };
    let id = mix(parent, read_name(frame.argument(meaning.name), (!is_object).into()));
    let is_known = files::row(watched, meaning.layer, id).is_some()
        || parent != OVERFLOW
            && parent != OBJECT_OVERFLOW
            && files::has_room(watched, meaning.layer, is_object)
            && files::make(watched, meaning.layer, id).map(|row| row.parent = parent).is_some();
    if is_object {
        Subject { file: outer.file, object: if is_known { id } else { OBJECT_OVERFLOW } }
    } else {
        Subject { file: if is_known { id } else { OVERFLOW }, object: 0 }
    }
}

/// Puts the user's string into the nest, with the working directory if it `is_path`, and gives its hash.
#[unsafe(no_mangle)]
#[inline(never)]
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small lengths")]
extern "C" fn read_name(string: u64, is_path: u64) -> u64 {
    let Some(mut watched) = Watched::current() else { return 0 };
    files::clear_name(&mut watched);
    let name = &raw mut watched.nest.name;
    // SAFETY: the buffer is that long, and the helper checks the address.
    let length = unsafe { bpf_probe_read_user_str(name.cast(), NAME_BYTES as u32, string as *const _) };
    if is_path != 0 && watched.nest.name.0[0] as u8 != b'/' {
        let state: u64 = kernel(Task::current().0, offset!(task_fs));
        files::add_path(state.wrapping_add(offset!(fs_directory).into()), length.max(0) as u64);
    }
    watched.nest.name.0.iter().fold(0, |hash, word| mix(hash, *word))
}
