//! The memory that this process's sheet is on.

use crate::system::{self, PerProcess};
use ballast_common::sheet::{self, Sheet};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::{
    fs::File,
    io,
    mem::offset_of,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{OnceLock, atomic::Ordering::Relaxed},
};

static PAPER: PerProcess<OnceLock<Option<Paper>>> = PerProcess::new();

pub(crate) struct Paper {
    pub(crate) sheet: &'static Sheet,
    file: File,
    /// Where a copy is to be left, since `ballast run` is on another node.
    copy: Option<PathBuf>,
}

fn create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

fn make() -> io::Result<Paper> {
    let name = format!("{}-{}-{}", system::host(), system::pid(), system::now());
    let wanted = std::env::var_os(sheet::VARIABLE).map(PathBuf::from);
    let near = wanted
        .as_ref()
        .and_then(|it| create(&Path::new("/dev/shm").join(it.file_name()?).join(&name)).ok());
    let copy = wanted.filter(|_| near.is_none()).map(|it| it.join(name));
    let file =
        near.map_or_else(|| memfd_create(sheet::NAME, MFdFlags::MFD_CLOEXEC).map(File::from), Ok)?;
    file.set_len(size_of::<Sheet>() as u64)?;
    #[expect(unsafe_code, reason = "shared memory is mapped")]
    // SAFETY: the sheet consists of atomics, and padding that is never touched.
    let sheet: &Sheet = unsafe { system::map(&file, true) }?;
    sheet.head.pid.store(system::pid().0.into(), Relaxed);
    sheet.head.version.store(sheet::VERSION, Relaxed);
    Ok(Paper { sheet, file, copy })
}

/// The process's paper, which is made if need be.
pub(crate) fn get() -> Option<&'static Paper> {
    let make = || {
        make().inspect_err(|error| crate::warn(format_args!("nothing will be timed: {error}"))).ok()
    };
    PAPER.get_or_default().get_or_init(make).as_ref()
}

impl Paper {
    pub(crate) fn descriptor(&self) -> u32 {
        self.file.as_raw_fd().cast_unsigned()
    }

    pub(crate) fn leave_copy(&self) -> io::Result<()> {
        let Some(path) = &self.copy else { return Ok(()) };
        let lanes =
            usize::try_from(self.sheet.head.lanes.load(Relaxed)).unwrap_or(0).min(sheet::LANES);
        let mut bytes = vec![0; offset_of!(Sheet, lanes) + lanes * size_of::<sheet::Lane>()];
        self.file.read_exact_at(&mut bytes, 0)?;
        create(path)?.write_all_at(&bytes, 0)
    }
}
