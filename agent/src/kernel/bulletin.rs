//! Maps the bulletin, which the DLB library reads.

use anyhow::{Context, Result, ensure};
use ballast_common::bulletin::Bulletin;
use memmap2::MmapRaw;
use std::{
    fs::{File, Permissions},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

/// The bulletin beside `socket`, for as long as the process lives. The file stays from one agent to
/// the next, since running programs have it mapped.
pub fn open(socket: &Path) -> Result<&'static Bulletin> {
    let path = Bulletin::beside(socket);
    let map = || {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .mode(0o644)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&path)?;
        // Whoever could cut it short could crash the agent.
        let found = file.metadata()?;
        ensure!(
            found.uid() == nix::unistd::geteuid().as_raw() && found.mode() & 0o022 == 0,
            "others can write to it"
        );
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.set_len(size_of::<Bulletin>() as u64)?;
        // On a full tmpfs, touching a hole would end the agent or a job with SIGBUS.
        nix::fcntl::posix_fallocate(&file, 0, size_of::<Bulletin>().try_into()?)?;
        Ok(Box::leak(Box::new(MmapRaw::map_raw(&file)?)))
    };
    let memory = map().with_context(|| format!("cannot use {}", path.display()))?;
    #[expect(clippy::cast_ptr_alignment, reason = "a mapping starts at a page")]
    // SAFETY: the mapping is as long as a bulletin, which consists of atomics, and it never ends.
    Ok(unsafe { &*memory.as_ptr().cast::<Bulletin>() })
}
