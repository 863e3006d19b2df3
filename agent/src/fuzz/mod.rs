//! Property tests of everything that reads a user's input. Each starts from a sound input and damages
//! it where its structure is, so that most cases get past the first check.
//!
//! The seed is fixed. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another campaign.

mod damage;
mod library;
mod memory;
mod programs;
mod records;
mod texts;

use proptest::test_runner::{Config, RngSeed};
use std::io::Write;
use tempfile::NamedTempFile;

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn file_with(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}
