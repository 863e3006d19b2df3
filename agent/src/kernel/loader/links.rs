//! Links that aya cannot make, or not for programs that it did not load. Each lasts for as long as its descriptor is open.

use super::{Code, Kind};
use crate::kernel::{
    btf::Types,
    programs::refused,
    sys::{self, blank, bpf, count, new_fd, number},
};
use anyhow::{Context, Result};
use aya_obj::{
    Object,
    generated::{BPF_F_SLEEPABLE, bpf_attach_type, bpf_cmd, bpf_map_type, bpf_prog_type},
};
use ballast_common::units::Pid;
use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

pub(super) const UPROBE_MULTI: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
/// `BPF_F_LINK`, include/uapi/linux/bpf.h.
const LINKED: u32 = 1 << 13;

/// Runs `program` at each of the `offsets` in the file at `path`, in process `pid` alone.
pub(in crate::kernel) fn uprobes(
    program: BorrowedFd,
    path: &CStr,
    offsets: &[u64],
    pid: Pid,
) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.link_create.__bindgen_anon_1.prog_fd = number(program);
    attr.link_create.attach_type = UPROBE_MULTI;
    attr.link_create.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
    attr.link_create.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
    attr.link_create.__bindgen_anon_3.uprobe_multi.cnt = count(offsets.len())?;
    attr.link_create.__bindgen_anon_3.uprobe_multi.pid = pid.0;
    // SAFETY: the path is terminated, the offsets are counted, and the command returns a descriptor.
    unsafe { new_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attr)) }
}

/// Runs `program` at the raw tracepoint `name`.
pub(in crate::kernel) fn tracepoint(program: BorrowedFd, name: &CStr) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.raw_tracepoint.name = name.as_ptr() as u64;
    attr.raw_tracepoint.prog_fd = number(program);
    // SAFETY: the name is terminated, and the command returns a descriptor.
    unsafe { new_fd(bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attr)) }
}

/// A kernel structure of callbacks, filled in and verified.
pub(in crate::kernel) struct StructOps(OwnedFd);

impl StructOps {
    /// Makes each program `ops_NAME` of `object` the member `NAME` of the kernel's `structure`.
    /// `types` is the object's BTF, and `fields` are the other members' bytes.
    pub(in crate::kernel) fn load(
        (object, types): (&Object, BorrowedFd),
        (kernel, structure): (&Types, &str),
        sleepable: &[&str],
        fields: &[(&str, &[u8])],
    ) -> Result<Self> {
        let wrapper = format!("bpf_struct_ops_{structure}");
        let (wrapper_id, size) = kernel.id_and_size(&wrapper)?;
        let mut value = vec![0; size as usize];
        let mut set = |member: &str, bytes: &[u8]| -> Result<()> {
            let at = kernel.offset(&wrapper, &["data"])? + kernel.offset(structure, &[member])?;
            value[at as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        };
        fields.iter().try_for_each(|(member, bytes)| set(member, bytes))?;
        let mut programs = Vec::new();
        for (name, member) in
            object.programs.keys().filter_map(|it| Some((it, it.strip_prefix("ops_")?)))
        {
            let kind = Kind {
                program_type: bpf_prog_type::BPF_PROG_TYPE_STRUCT_OPS as u32,
                attach_type: kernel.position(structure, member)?,
                structure: kernel.id_and_size(structure)?.0,
                flags: if sleepable.contains(&member) { BPF_F_SLEEPABLE } else { 0 },
                types: Some(types),
            };
            let program = Code::of(object, name)?.load(kind).with_context(|| refused(name))?;
            set(member, &u64::from(number(program.as_fd())).to_ne_bytes())?;
            programs.push(program);
        }

        let mut attr = blank();
        // SAFETY: every member of the union is integers.
        let create = unsafe { &mut attr.__bindgen_anon_1 };
        (create.map_type, create.map_flags) =
            (bpf_map_type::BPF_MAP_TYPE_STRUCT_OPS as u32, LINKED);
        (create.key_size, create.value_size, create.max_entries) = (4, size, 1);
        (create.btf_fd, create.btf_vmlinux_value_type_id) = (number(types), wrapper_id);
        // SAFETY: it holds no pointer, and the command returns a descriptor.
        let map = unsafe { new_fd(bpf(bpf_cmd::BPF_MAP_CREATE, &mut attr)) };
        let refusal = || format!("the kernel refused the {structure}");
        let map = map.with_context(refusal)?;
        // SAFETY: the map was made for keys and values of these sizes.
        unsafe { sys::map_store(map.as_fd(), &0_u32, Some(&*value)) }.with_context(refusal)?;
        Ok(Self(map))
    }

    /// Puts the callbacks to use.
    pub(in crate::kernel) fn link(&self) -> io::Result<OwnedFd> {
        let mut attr = blank();
        attr.link_create.__bindgen_anon_1.map_fd = number(self.0.as_fd());
        attr.link_create.attach_type = bpf_attach_type::BPF_STRUCT_OPS as u32;
        // SAFETY: it holds no pointer, and the command returns a descriptor.
        unsafe { new_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attr)) }
    }
}
