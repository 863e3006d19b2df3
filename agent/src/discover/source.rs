//! Reads the bytes of a mapped file: from the file, or else from the memory of the process.
//!
//! The file is read and never mapped: a user who truncates it must not crash the agent.

use anyhow::{Context, Result, ensure};
use std::{fs::File, ops::Range, os::unix::fs::FileExt};

/// No single table of a file may be larger than this.
pub const MAX_READ_BYTES: u64 = 256 << 20;

/// A run of a file's bytes, and where to find it.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Its offsets in the file.
    pub offsets: Range<u64>,
    /// Where it begins in what is open.
    pub position: u64,
}

/// Something open that holds a file's bytes.
pub struct Source {
    file: File,
    pieces: Vec<Piece>,
}

impl Source {
    /// The file itself.
    pub fn whole(file: File) -> Self {
        Self::in_pieces(file, vec![Piece { offsets: 0..u64::MAX, position: 0 }])
    }

    /// A process's memory, in which `pieces` of the file are mapped.
    pub fn in_pieces(memory: File, pieces: Vec<Piece>) -> Self {
        Self { file: memory, pieces }
    }

    /// Where the file's first byte is. In memory, the loader has added this to some addresses.
    pub fn origin(&self) -> u64 {
        self.pieces.iter().find(|piece| piece.offsets.start == 0).map_or(0, |piece| piece.position)
    }

    /// Exactly `bytes` bytes from `offset`.
    pub fn read(&self, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        ensure!(
            bytes <= MAX_READ_BYTES,
            "a table of {bytes} bytes is past the limit of {MAX_READ_BYTES}"
        );
        let mut data = vec![0; usize::try_from(bytes)?];
        let (mut rest, mut offset) = (&mut data[..], offset);
        while !rest.is_empty() {
            // Two segments can share a page of the file. The later mapping is the one in use.
            let piece = self.pieces.iter().rfind(|piece| piece.offsets.contains(&offset));
            let piece = piece.context("that part of the file is not mapped")?;
            let length = (piece.offsets.end - offset).min(rest.len() as u64);
            let part;
            (part, rest) = rest.split_at_mut(usize::try_from(length)?);
            let position = piece.position.wrapping_add(offset - piece.offsets.start);
            self.file
                .read_exact_at(part, position)
                .context("the file is cut short or cannot be read")?;
            offset += length;
        }
        Ok(data)
    }
}
