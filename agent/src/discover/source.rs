//! Reads the bytes of a mapped file.
//!
//! The file is read and never mapped: a user who truncates it must not crash the agent.

use anyhow::{Context, Result, ensure};
use std::{fs::File, os::unix::fs::FileExt};

/// No single table of a file may be larger than this.
pub const MAX_READ_BYTES: u64 = 256 << 20;

/// An open file, or a part of one that stands for a whole.
pub struct Source {
    file: File,
    /// Where offset zero is.
    origin: u64,
}

impl Source {
    /// The bytes of `file` from `origin` on.
    pub fn new(file: File, origin: u64) -> Self {
        Self { file, origin }
    }

    /// Exactly `bytes` bytes from `offset`.
    pub fn read(&self, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        ensure!(
            bytes <= MAX_READ_BYTES,
            "a table of {bytes} bytes is past the limit of {MAX_READ_BYTES}"
        );
        let mut data = vec![0; usize::try_from(bytes)?];
        let at = self.origin.checked_add(offset).context("an offset is out of range")?;
        self.file
            .read_exact_at(&mut data, at)
            .context("the file is cut short or cannot be read")?;
        Ok(data)
    }
}
