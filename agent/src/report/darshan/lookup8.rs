//! Bob Jenkins' public-domain hash lookup8 at level 0, by which Darshan makes a name a record's id.

use std::num::Wrapping;

type State = [Wrapping<u64>; 3];

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c13;
const BLOCK_BYTES: usize = 24;
/// In each round, every word takes in the one before it, shifted by so many bits.
const SHIFTS: [[usize; 3]; 4] = [[43, 9, 8], [38, 23, 5], [35, 49, 11], [12, 18, 22]];

fn absorb([mut a, mut b, mut c]: State, words: [u64; 3]) -> State {
    a += words[0];
    b += words[1];
    c += words[2];
    for [first, second, third] in SHIFTS {
        a = (a - b - c) ^ (c >> first);
        b = (b - c - a) ^ (a << second);
        c = (c - a - b) ^ (b >> third);
    }
    [a, b, c]
}

/// Up to a block of bytes, as little-endian words that are filled up with zeroes.
fn words(bytes: &[u8]) -> [u64; 3] {
    let mut block = [[0; 8]; 3];
    block.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    block.map(u64::from_le_bytes)
}

pub(super) fn hash(name: &str) -> u64 {
    let blocks = name.as_bytes().chunks_exact(BLOCK_BYTES);
    let [a, b, c] = words(blocks.remainder());
    // The last word's lowest byte is left for the length.
    let last = [a, b, (c << 8).wrapping_add(name.len() as u64)];
    blocks.map(words).chain([last]).fold([0, 0, GOLDEN_RATIO].map(Wrapping), absorb)[2].0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_those_in_darshans_own_logs() {
        for (name, id) in [
            ("<STDIN>", 14_734_109_647_742_566_553),
            ("<STDOUT>", 15_920_181_672_442_173_319),
            ("heatmap:POSIX", 16_592_106_915_301_738_621),
            ("/tmp/test/macsio-log.log", 12_580_831_639_222_665_179),
            ("/tmp/test/macsio_hdf5_000.h5:/constant", 9_271_460_256_448_564_466),
            (
                "/scratch2/scratchdirs/glock/tokioabc-s.4478544/vpicio/vpicio.hdf5",
                6_301_063_301_082_038_805,
            ),
        ] {
            assert_eq!(hash(name), id, "{name}");
        }
    }
}
