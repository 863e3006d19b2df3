//! The system calls of the POSIX layer, by their numbers on x86-64. All but the opens take a
//! descriptor first.

use super::{Action, Manner};

const READ: Action = Action::transfer(false, Manner::Plain);
const WRITE: Action = Action::transfer(true, Manner::Plain);

/// Each one's number, name and action, and whether its fourth argument is an offset.
pub const CALLS: [(u16, &str, Action, bool); 26] = [
    (0, "read", READ, false),
    (1, "write", WRITE, false),
    (2, "open", Action::OPEN, false),
    (3, "close", Action::CLOSE, false),
    (5, "fstat", Action::STAT, false),
    (8, "lseek", Action::SEEK, false),
    (17, "pread", READ, true),
    (18, "pwrite", WRITE, true),
    (19, "readv", READ, false),
    (20, "writev", WRITE, false),
    (72, "fcntl", Action::OTHER, false),
    (73, "flock", Action::OTHER, false),
    (74, "fsync", Action::SYNC, false),
    (75, "fdatasync", Action::DATA_SYNC, false),
    (77, "ftruncate", Action::OTHER, false),
    (85, "creat", Action::OPEN, false),
    (257, "openat", Action::OPEN, false),
    (262, "fstatat", Action::STAT, false),
    (277, "sync_file_range", Action::OTHER, false),
    (285, "fallocate", Action::OTHER, false),
    (295, "preadv", READ, true),
    (296, "pwritev", WRITE, true),
    (327, "preadv2", READ, true),
    (328, "pwritev2", WRITE, true),
    (332, "statx", Action::STAT, false),
    (437, "openat2", Action::OPEN, false),
];

const WATCHED: u8 = 1 << 7;
const HAS_OFFSET: u8 = 1 << 6;

static BY_NUMBER: [u8; 512] = {
    let (mut table, mut index) = ([0; 512], 0);
    while index < CALLS.len() {
        let (number, _, action, has_offset) = CALLS[index];
        table[number as usize] = WATCHED | if has_offset { HAS_OFFSET } else { 0 } | action.0;
        index += 1;
    }
    table
};

/// The action of a system call that is watched, and whether it has an offset.
#[inline(always)]
pub fn find(number: u64) -> Option<(Action, bool)> {
    let code = *BY_NUMBER.get(usize::try_from(number).ok()?)?;
    (code != 0).then_some((Action(code & !(WATCHED | HAS_OFFSET)), code & HAS_OFFSET != 0))
}
