//! What aya 0.14 lacks: programs of a type or attach type that it does not know, calls to
//! [`kfuncs`], and the [`links`] for `uprobe_multi` and `struct_ops`.
//!
//! `aya_obj` still parses and relocates. Only the system calls are made here.

pub(super) mod kfuncs;
pub(super) mod links;

use super::{
    maps::{MapSet, map_data},
    sys::{self, blank, bpf, count, new_fd, number},
};
use anyhow::{Context, Result};
use aya::{Ebpf, maps::MapData};
use aya_obj::{
    Object,
    generated::{bpf_cmd, bpf_insn, bpf_prog_type},
};
use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

/// A refusal shows so many lines from the end of the verifier's log.
const LOG_LINES: usize = 30;

/// One program, with the functions that it calls and the descriptors of its maps.
#[derive(Default)]
pub(super) struct Code {
    instructions: Vec<bpf_insn>,
    license: CString,
    /// Where each function begins, and its type in the object's BTF.
    functions: Vec<[u32; 2]>,
}

/// What a program is loaded as.
#[derive(Clone, Copy, Default)]
pub(super) struct Kind<'a> {
    program_type: u32,
    attach_type: u32,
    /// The kernel's type that it is a member of.
    structure: u32,
    flags: u32,
    /// The object's BTF. Without it, no function is verified on its own, and none can be a callback.
    types: Option<BorrowedFd<'a>>,
}

impl<'a> Kind<'a> {
    /// A raw tracepoint's program.
    pub(super) fn tracepoint() -> Self {
        Self { program_type: bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT as u32, ..Self::default() }
    }

    /// The same, with its object's BTF.
    pub(super) fn with_types(self, types: BorrowedFd<'a>) -> Self {
        Self { types: Some(types), ..self }
    }

    /// A uprobe program, for `uprobe_multi` links or for perf events.
    pub(super) fn uprobe(multi: bool) -> Self {
        let attach_type = if multi { links::UPROBE_MULTI } else { 0 };
        Self {
            program_type: bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32,
            attach_type,
            ..Self::default()
        }
    }
}

/// Points an object's programs at the maps that `map` gives by name, and joins their functions to them.
pub(super) fn relocate<'a>(
    object: &mut Object,
    map: impl Fn(&str) -> Result<BorrowedFd<'a>>,
) -> Result<()> {
    let definitions: Vec<_> = object.maps.drain().collect();
    let maps = definitions.iter().map(|(name, it)| Ok((name.as_str(), map(name)?.as_raw_fd(), it)));
    let sections = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(maps.collect::<Result<Vec<_>>>()?.into_iter(), &sections)?;
    Ok(object.relocate_calls(&sections)?)
}

/// Handles on some of the maps of `ebpf`, for another object to use.
pub(super) fn share(ebpf: &Ebpf, names: &[&str]) -> Result<MapSet> {
    let share =
        |&name: &&str| Ok((name.into(), map_data(ebpf, name)?.fd().as_fd().try_clone_to_owned()?));
    names.iter().map(share).collect()
}

/// Sets an object's `globals`, makes the maps that are not `shared`, and relocates it. Gives its BTF
/// and all its maps. `size` may change a map's number of entries.
pub(super) fn instantiate<const N: usize>(
    object: &mut Object,
    globals: [(&str, &[u8]); N],
    shared: &MapSet,
    size: impl Fn(&str) -> Option<u32>,
) -> Result<(OwnedFd, MapSet)> {
    object.patch_map_data(globals.map(|(name, bytes)| (name, (bytes, true))).into())?;
    let (types, mut maps) = (load_types(object)?, MapSet::new());
    for (name, definition) in &object.maps {
        let mut definition = definition.clone();
        definition.set_max_entries(size(name).unwrap_or(definition.max_entries()));
        let make = || -> Result<OwnedFd> {
            let map = MapData::create(definition.clone(), name, Some(types.as_fd()))?;
            if !definition.data().is_empty() {
                // SAFETY: a section's map has one value, which is the section.
                unsafe { sys::map_store(map.fd().as_fd(), &0_u32, Some(definition.data())) }?;
                sys::map_freeze(map.fd().as_fd())?;
            }
            Ok(map.fd().as_fd().try_clone_to_owned()?)
        };
        maps.insert(name.clone(), shared.get(name).map_or_else(make, |fd| Ok(fd.try_clone()?))?);
    }
    relocate(object, |name| {
        maps.get(name).map(AsFd::as_fd).with_context(|| format!("no map {name}"))
    })?;
    Ok((types, maps))
}

/// Gives the kernel an object's types.
fn load_types(object: &mut Object) -> Result<OwnedFd> {
    let features = aya::features().btf().context("the kernel takes no BTF")?;
    let bytes =
        object.fixup_and_sanitize_btf(features)?.context("the object has no BTF")?.to_bytes();
    let mut attr = blank();
    attr.__bindgen_anon_7.btf = bytes.as_ptr() as u64;
    attr.__bindgen_anon_7.btf_size = count(bytes.len())?;
    // SAFETY: the bytes are counted, and the command returns a descriptor.
    unsafe { new_fd(bpf(bpf_cmd::BPF_BTF_LOAD, &mut attr)) }.context("the kernel refused its BTF")
}

impl Code {
    /// The program `name` of an object that is relocated.
    pub(super) fn of(object: &Object, name: &str) -> Result<Self> {
        let program = object.programs.get(name).with_context(|| format!("no program {name}"))?;
        let function = &object.functions[&program.function_key()];
        let functions = function.func_info.func_info.iter().map(|it| [it.insn_off, it.type_id]);
        Ok(Self {
            instructions: function.instructions.clone(),
            license: program.license.clone(),
            functions: functions.collect(),
        })
    }

    /// A program of instructions that have no operands.
    pub(super) fn of_opcodes(opcodes: &[u8]) -> Self {
        let instruction = |&code| {
            let no_registers = bpf_insn::new_bitfield_1(0, 0);
            bpf_insn { code, _bitfield_align_1: [], _bitfield_1: no_registers, off: 0, imm: 0 }
        };
        Self { instructions: opcodes.iter().map(instruction).collect(), ..Self::default() }
    }

    /// Has the verifier check it. A refusal carries the end of the verifier's log.
    pub(super) fn load(&self, kind: Kind) -> io::Result<OwnedFd> {
        self.try_load(kind, &mut []).map_err(|error| {
            let mut log = vec![0; 16 << 20];
            drop(self.try_load(kind, &mut log));
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
            io::Error::new(error.kind(), format!("{error}\n{end}"))
        })
    }

    fn try_load(&self, kind: Kind, log: &mut [u8]) -> io::Result<OwnedFd> {
        let mut attr = blank();
        // SAFETY: every member of the union is integers.
        let load = unsafe { &mut attr.__bindgen_anon_3 };
        (load.prog_type, load.prog_flags) = (kind.program_type, kind.flags);
        (load.expected_attach_type, load.attach_btf_id) = (kind.attach_type, kind.structure);
        (load.insns, load.insn_cnt) =
            (self.instructions.as_ptr() as u64, count(self.instructions.len())?);
        load.license = self.license.as_ptr() as u64;
        if let Some(types) = kind.types {
            (load.prog_btf_fd, load.func_info_rec_size) =
                (number(types), count(size_of::<[u32; 2]>())?);
            (load.func_info, load.func_info_cnt) =
                (self.functions.as_ptr() as u64, count(self.functions.len())?);
        }
        if !log.is_empty() {
            (load.log_level, load.log_buf, load.log_size) =
                (1, log.as_mut_ptr() as u64, count(log.len())?);
        }
        // SAFETY: each pointer comes with its length, and the command returns a descriptor.
        unsafe { new_fd(bpf(bpf_cmd::BPF_PROG_LOAD, &mut attr)) }
    }
}
