//! Rows of files, and their names.

use super::{
    Watched,
    maps::{BLANK_FILE, FILES, PURSES, RESERVED, add, entry, offset},
};
use crate::{maps::value, task::kernel};
use aya_ebpf::helpers::generated::{bpf_probe_read_kernel, bpf_probe_read_kernel_str};
use ballast_common::layer::{
    Layer,
    tally::{File, MAX_FILES, MAX_MINOR_FILES, NAME_BYTES, UNNAMED},
};

/// A path is followed through this many directories and mounts.
const MAX_STEPS: u32 = 40;
/// `NAME_MAX`, and a zero.
const PART_BYTES: u32 = 256;
/// Of a `struct path` its `dentry`, and of a `struct qstr` its `name`.
pub const SECOND_WORD: u32 = 8;

#[inline(always)]
pub fn row(watched: &Watched, layer: Layer, id: u64) -> Option<&'static mut File> {
    let key = watched.key(layer, id);
    value(if id <= UNNAMED { RESERVED.get_ptr_mut(key) } else { FILES.get_ptr_mut(key) })
}

/// Whether the layer may have one more row.
#[inline(always)]
pub fn has_room(watched: &Watched, layer: Layer, is_minor: bool) -> bool {
    let most = if is_minor { MAX_MINOR_FILES } else { MAX_FILES };
    value(PURSES.get_ptr_mut(watched.plan.watch)).is_some_and(|it| it.files[layer.index()] < most)
}

/// Makes a row with the name that the nest holds.
#[inline(always)]
pub fn make(watched: &Watched, layer: Layer, id: u64) -> Option<&'static mut File> {
    let file = entry!(FILES, watched.key(layer, id), BLANK_FILE.get(0)?)?;
    add(&mut value(PURSES.get_ptr_mut(watched.plan.watch))?.files[layer.index()], 1);
    let (to, from) = (&raw mut file.name, &raw const watched.nest.name);
    // SAFETY: both are names.
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    unsafe {
        bpf_probe_read_kernel(to.cast(), NAME_BYTES as u32, from.cast())
    };
    Some(file)
}

/// Empties the nest's name.
#[inline(always)]
pub fn clear_name(watched: &mut Watched) {
    // SAFETY: a read that fails fills its buffer with zeroes, in far fewer instructions.
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    unsafe {
        bpf_probe_read_kernel((&raw mut watched.nest.name).cast(), NAME_BYTES as u32, core::ptr::null())
    };
}

/// Adds the `struct path` at `path` to the nest's name, from byte `at`. `fs/d_path.c`, `__prepend_path`
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn add_path(path: u64, at: u64) -> u32 {
    let mut mount = kernel::<u64>(path, 0).wrapping_sub(offset!(mount_mnt).into());
    let (mut dentry, mut at): (u64, _) = (kernel(path, SECOND_WORD), at);
    for _ in 0..MAX_STEPS {
        if dentry == kernel::<u64>(mount, offset!(mount_mnt) + offset!(vfsmount_root)) {
            let parent: u64 = kernel(mount, offset!(mount_parent));
            if parent == mount {
                return 0;
            }
            (dentry, mount) = (kernel(mount, offset!(mount_mountpoint)), parent);
        } else {
            at = add_part(kernel(dentry, offset!(dentry_name) + SECOND_WORD), at).into();
            let parent: u64 = kernel(dentry, offset!(dentry_parent));
            if parent == dentry {
                return 0;
            }
            dentry = parent;
        }
    }
    // A name whose last word is not zero was cut short.
    if let Some(watched) = Watched::current() {
        watched.nest.name.0[NAME_BYTES / 8 - 1] |= 1 << 63;
    }
    0
}

/// Copies a string of the kernel's to byte `at` of the nest's name, and gives the byte after it.
#[unsafe(no_mangle)]
#[inline(never)]
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small lengths")]
extern "C" fn add_part(string: u64, at: u64) -> u32 {
    let Some(watched) = Watched::current().filter(|_| at < NAME_BYTES as u64) else {
        return NAME_BYTES as u32;
    };
    // The mask is for the verifier, and the compiler must not see that it is needless.
    let at = core::hint::black_box(at) as usize % NAME_BYTES;
    let to = (&raw mut watched.nest.name).cast::<u8>().wrapping_add(at);
    // SAFETY: a nest has room for one part after its name.
    let length = unsafe { bpf_probe_read_kernel_str(to.cast(), PART_BYTES, string as *const _) };
    at as u32 + length.max(0) as u32
}
