//! The structures of `dtg.h`, whose layout depends on the size of MPI's handles.
//!
//! The task may write to them, so they are reached only through pointers.

use crate::mpi::Handle;
use anyhow::Result;
use ballast_common::pool::ID_BYTES;
use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
};

#[repr(C)]
struct Task<H> {
    id: [u8; ID_BYTES],
    argv: *mut *mut c_char,
    argc: c_int,
    group: H,
    communicator: H,
    rank: c_int,
    size: c_int,
    is_dynamic: c_int,
    added: H,
    removed: H,
    user_data: *mut c_void,
    library_data: *mut c_void,
}

#[repr(C)]
struct Coupling<H> {
    name: *mut c_char,
    tasks: *mut *mut c_char,
    count: usize,
    sizes: *mut usize,
    communicators: [H; 2],
}

/// What a resize changes in a `dtg_task_t`.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    pub(crate) group: Handle,
    pub(crate) communicator: Handle,
    pub(crate) rank: c_int,
    pub(crate) size: c_int,
    pub(crate) added: Handle,
    pub(crate) removed: Handle,
}

/// Memory that C may read and write while this lives.
#[derive(Default)]
pub(crate) struct Arena(Vec<*mut [u64]>);

/// An address that is shared with C.
#[derive(Clone, Copy)]
pub(crate) struct Shared {
    pub(crate) address: *mut c_void,
    has_pointers: bool,
}

/// Does `body` with the type `H` and the function `handle` of one ABI or the other.
macro_rules! in_abi {
    ($has_pointers:expr, |$kind:ident, $handle:ident| $body:expr) => {
        if $has_pointers {
            type $kind = usize;
            let $handle = |it: Handle| it;
            $body
        } else {
            type $kind = u32;
            let $handle = |it: Handle| u32::try_from(it).unwrap_or(0);
            $body
        }
    };
}

impl Arena {
    /// `T` needs no more alignment than a word.
    fn keep<T>(&mut self, items: impl ExactSizeIterator<Item = T>) -> *mut T {
        let block = Box::into_raw(
            vec![0_u64; (items.len() * size_of::<T>()).div_ceil(8)].into_boxed_slice(),
        );
        self.0.push(block);
        // SAFETY: the block has room for them all.
        items.enumerate().for_each(|(index, it)| unsafe { block.cast::<T>().add(index).write(it) });
        block.cast()
    }

    fn string(&mut self, text: &str) -> Result<*mut c_char> {
        Ok(self.keep(CString::new(text)?.into_bytes_with_nul().into_iter()).cast())
    }

    /// With a null after the last.
    fn strings<'a>(&mut self, texts: impl Iterator<Item = &'a String>) -> Result<*mut *mut c_char> {
        let all = texts
            .map(|it| self.string(it))
            .chain([Ok(ptr::null_mut())])
            .collect::<Result<Vec<_>>>()?;
        Ok(self.keep(all.into_iter()))
    }

    /// A `dtg_task_t` that is yet to be [shown](Shared::show) its standing.
    pub(crate) fn task(
        &mut self,
        has_pointers: bool,
        id: &str,
        words: &[String],
        is_dynamic: bool,
    ) -> Result<Shared> {
        let (argv, argc, is_dynamic) =
            (self.strings(words.iter())?, words.len().try_into()?, is_dynamic.into());
        let id = std::array::from_fn(|index| id.as_bytes().get(index).copied().unwrap_or(0));
        let (user_data, library_data) = (ptr::null_mut(), ptr::null_mut());
        let address = in_abi!(has_pointers, |H, handle| {
            let none = handle(0);
            let task = Task::<H> {
                id,
                argv,
                argc,
                group: none,
                communicator: none,
                rank: 0,
                size: 0,
                is_dynamic,
                added: none,
                removed: none,
                user_data,
                library_data,
            };
            self.keep([task].into_iter()).cast()
        });
        Ok(Shared { address, has_pointers })
    }

    /// A `dtg_task_coupling_t` that is yet to be [shown](Shared::show_coupling) its sizes.
    pub(crate) fn coupling(
        &mut self,
        has_pointers: bool,
        name: &str,
        ids: &[&String],
    ) -> Result<Shared> {
        let (name, tasks, sizes) = (
            self.string(name)?,
            self.strings(ids.iter().copied())?,
            self.keep(ids.iter().map(|_| 0)),
        );
        let address = in_abi!(has_pointers, |H, handle| {
            self.keep(
                [Coupling::<H> {
                    name,
                    tasks,
                    count: ids.len(),
                    sizes,
                    communicators: [handle(0); 2],
                }]
                .into_iter(),
            )
            .cast()
        });
        Ok(Shared { address, has_pointers })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the task has ended.
        self.0.drain(..).for_each(|it| drop(unsafe { Box::from_raw(it) }));
    }
}

impl Shared {
    /// # Safety
    /// It is a task, whose arena lives.
    pub(crate) unsafe fn show(self, standing: &Standing) {
        in_abi!(self.has_pointers, |H, handle| {
            // SAFETY: as the caller promises. The task's code is not running.
            let task = unsafe { &mut *self.address.cast::<Task<H>>() };
            [task.group, task.communicator, task.added, task.removed] =
                [standing.group, standing.communicator, standing.added, standing.removed]
                    .map(handle);
            (task.rank, task.size) = (standing.rank, standing.size);
        });
    }

    /// # Safety
    /// It is a coupling of as many tasks as there are `sizes`, whose arena lives.
    pub(crate) unsafe fn show_coupling(
        self,
        sizes: impl Iterator<Item = usize>,
        communicators: [Handle; 2],
    ) {
        in_abi!(self.has_pointers, |H, handle| {
            // SAFETY: as the caller promises. The task's code is not running.
            let coupling = unsafe { &mut *self.address.cast::<Coupling<H>>() };
            coupling.communicators = communicators.map(handle);
            // SAFETY: there is room for each.
            sizes
                .enumerate()
                .for_each(|(index, it)| unsafe { coupling.sizes.add(index).write(it) });
        });
    }
}
