//! Calls from Rust to the kernel's functions. rustc leaves each as a call to an undefined symbol,
//! which is rewritten here to name the function's type in the running kernel.
//!
//! `sched_ext` promises no stable API, and has changed functions' arguments under the same name. So a
//! function must match by its signature too.

use crate::kernel::btf::Types;
use anyhow::{Context, Result, bail};
use aya_obj::generated::BPF_PSEUDO_KFUNC_CALL;
use itertools::Itertools;
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};

/// Each name of `ebpf/src/scheduler/kfuncs.rs`, with a declaration that will do for it. Of several,
/// the newest comes first. Integers are given by their bits. An argument that the kernel lacks is
/// ignored, and so is a result that the scheduler does not use.
const KNOWN: [(&str, &str); 17] = [
    ("create_queue", "32 scx_bpf_create_dsq(64, 32)"),
    ("queue_length", "32 scx_bpf_dsq_nr_queued(64)"),
    ("insert", "8 scx_bpf_dsq_insert___v2(*task_struct, 64, 64, 64)"),
    ("insert", "void scx_bpf_dsq_insert(*task_struct, 64, 64, 64)"),
    ("insert_by_vtime", "void scx_bpf_dsq_insert_vtime(*task_struct, 64, 64, 64, 64)"),
    ("move_to_local", "8 scx_bpf_dsq_move_to_local___v2(64, 64)"),
    ("move_to_local", "8 scx_bpf_dsq_move_to_local(64)"),
    ("requeue_local", "void scx_bpf_reenqueue_local___v2()"),
    ("requeue_local", "32 scx_bpf_reenqueue_local()"),
    ("kick_cpu", "void scx_bpf_kick_cpu(32, 64)"),
    ("task_cpu", "32 scx_bpf_task_cpu(*task_struct)"),
    ("cursor_open", "32 bpf_iter_scx_dsq_new(*bpf_iter_scx_dsq, 64, 64)"),
    ("cursor_next", "*task_struct bpf_iter_scx_dsq_next(*bpf_iter_scx_dsq)"),
    ("cursor_close", "void bpf_iter_scx_dsq_destroy(*bpf_iter_scx_dsq)"),
    ("cursor_set_vtime", "void scx_bpf_dsq_move_set_vtime(*bpf_iter_scx_dsq, 64)"),
    ("cursor_move", "8 scx_bpf_dsq_move(*bpf_iter_scx_dsq, *task_struct, 64, 64)"),
    ("cursor_move_by_vtime", "8 scx_bpf_dsq_move_vtime(*bpf_iter_scx_dsq, *task_struct, 64, 64)"),
];

/// The id of the kernel's function for `ours`. `function` gives a function's id and declaration.
fn resolve(ours: &str, function: impl Fn(&str) -> Option<(u32, String)>) -> Result<u32> {
    let wanted = KNOWN.iter().filter(|it| it.0 == ours).map(|it| it.1).collect_vec();
    let found = wanted.iter().filter_map(|it| function(it.split([' ', '(']).nth(1)?)).collect_vec();
    match found.iter().find(|(_, declaration)| wanted.contains(&declaration.as_str())) {
        Some((id, _)) => Ok(*id),
        None if found.is_empty() => bail!("the kernel has no `{}`", wanted.join("` and no `")),
        None => {
            bail!("the kernel has `{}`, and Ballast needs `{}`", found[0].1, wanted.join("` or `"))
        }
    }
}

/// `elf` with its calls to undefined symbols made calls to the functions of `kernel`.
pub(in crate::kernel) fn link(elf: &[u8], kernel: &Types) -> Result<Vec<u8>> {
    rewrite(elf, |name| resolve(name, |name| kernel.function(name)))
}

fn rewrite(elf: &[u8], id_of: impl Fn(&str) -> Result<u32>) -> Result<Vec<u8>> {
    let (file, mut linked) = (object::File::parse(elf)?, elf.to_vec());
    for section in file.sections().filter(|it| it.kind() == SectionKind::Text) {
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(index) = relocation.target() else { continue };
            let symbol = file.symbol_by_index(index)?;
            if symbol.is_undefined() {
                let at = usize::try_from(section.file_range().context("no code")?.0 + offset)?;
                // The source register says what kind of call it is, and the operand names the callee.
                linked[at + 1] = u8::try_from(BPF_PSEUDO_KFUNC_CALL << 4)?;
                linked[at + 4..at + 8].copy_from_slice(&id_of(symbol.name()?)?.to_le_bytes());
            }
        }
    }
    Ok(linked)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{cell::RefCell, collections::BTreeSet};

    #[test]
    fn the_newest_function_with_the_right_signature_is_taken() {
        let on = |kernel: &[&str]| {
            let function = |name: &str| {
                let mut all = (1..).zip(kernel.iter().map(ToString::to_string));
                all.find(|(_, it)| it.contains(&format!(" {name}(")))
            };
            resolve("move_to_local", function).map_err(|error| error.to_string())
        };
        let [old, new] =
            ["8 scx_bpf_dsq_move_to_local(64)", "8 scx_bpf_dsq_move_to_local___v2(64, 64)"];
        let changed = "8 scx_bpf_dsq_move_to_local___v2(32, *cpumask)";
        assert_eq!([on(&[old]), on(&[old, new]), on(&[changed, old])], [Ok(1), Ok(2), Ok(2)]);
        assert!(
            on(&[changed]).unwrap_err().starts_with(&format!("the kernel has `{changed}`, and"))
        );
        assert!(on(&[]).unwrap_err().starts_with("the kernel has no `"));
    }

    #[test]
    fn every_call_of_the_scheduler_is_known_and_rewritten() {
        let called = RefCell::new(BTreeSet::new());
        let note = |name: &str| Ok(u32::from(called.borrow_mut().insert(name.to_owned())) | 0x7000);
        let linked = rewrite(crate::kernel::sched_ext::OBJECT, note).unwrap();
        assert_eq!(called.take(), KNOWN.iter().map(|it| it.0.to_owned()).collect());
        let first_calls =
            linked.as_chunks().0.iter().filter(|it| **it == [0x85, 0x20, 0, 0, 1, 0x70, 0, 0]);
        assert_eq!(first_calls.count(), KNOWN.iter().unique_by(|it| it.0).count());
    }
}
