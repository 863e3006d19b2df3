//! The memory in which one user's cooperative processes meet. All zeroes is an empty one.
//!
//! Each process has a slot, and goes by its slot's number in the [ownership](crate::ownership) words.
//! Lending changes only single words. Whatever takes more is done under a lock that the kernel gives
//! up with the process, and the next holder clears away what the dead have left.

use crate::{
    cpus::CpuSet,
    ownership::Segment,
    thread::MAX_CPUS,
    units::{Cpu, Pid},
};
use std::{
    fs::File,
    io,
    mem::offset_of,
    os::unix::fs::FileExt,
    sync::atomic::{
        AtomicU8, AtomicU32, AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Each segment's file starts with this. The number changes with the layout.
pub const PREFIX: &str = "/dev/shm/ballast-dlb-1-";
/// So many processes and handles at once.
pub const SLOTS: usize = 1024;
/// So many colours at once, each counted twice if it has both of the policies.
pub const POOLS: usize = 64;
/// So many barriers at once.
pub const BARRIERS: usize = 64;

/// Text in shared memory. What does not fit is cut off.
#[derive(FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct Text<const N: usize>([AtomicU8; N]);

impl<const N: usize> Text<N> {
    /// As much of `bytes` as one holds.
    pub fn cut(bytes: &[u8]) -> &[u8] {
        &bytes[..bytes.len().min(N - 1)]
    }

    /// Replaces it.
    pub fn set(&self, bytes: &[u8]) {
        let padded = Self::cut(bytes).iter().chain(std::iter::repeat(&0));
        self.0.iter().zip(padded).for_each(|(place, byte)| place.store(*byte, Relaxed));
    }

    /// Its bytes.
    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(|it| it.load(Relaxed)).take_while(|byte| *byte != 0).collect()
    }

    /// It, for people. Bytes that are not UTF-8 are spelt out, so that names stay apart.
    pub fn text(&self) -> String {
        let spelt =
            |it: std::str::Utf8Chunk| format!("{}{}", it.valid(), it.invalid().escape_ascii());
        self.bytes().utf8_chunks().map(spelt).collect()
    }
}

/// A set of CPUs in shared memory. Only changes of one CPU are atomic.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct SharedSet([AtomicU64; MAX_CPUS as usize / 64]);

impl SharedSet {
    /// A copy.
    pub fn get(&self) -> CpuSet {
        CpuSet(self.0.each_ref().map(|word| word.load(Acquire)))
    }

    /// Replaces it.
    pub fn set(&self, cpus: &CpuSet) {
        self.0.iter().zip(cpus.0).for_each(|(word, bits)| word.store(bits, Release));
    }

    /// Whether `cpu` is in it.
    pub fn contains(&self, cpu: Cpu) -> bool {
        self.0.get(cpu.0 as usize / 64).is_some_and(|it| it.load(Acquire) >> (cpu.0 % 64) & 1 == 1)
    }

    /// Puts `cpu` in or takes it out, and says whether that changed anything.
    pub fn put(&self, cpu: Cpu, is_in: bool) -> bool {
        let Some(word) = self.0.get(cpu.0 as usize / 64).filter(|_| self.contains(cpu) != is_in)
        else {
            return false;
        };
        let bit = 1 << (cpu.0 % 64);
        let before = if is_in { word.fetch_or(bit, AcqRel) } else { word.fetch_and(!bit, AcqRel) };
        (before & bit != 0) != is_in
    }
}

/// Who has a slot.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Holder {
    /// The process, or zero if the slot is free. It is written last.
    pub pid: AtomicU32,
    /// The id by which DROM knows it. A process's first handle has the process's own.
    pub id: AtomicU32,
    /// When the process started, in clock ticks.
    pub born: AtomicU64,
    /// Its pool's number.
    pub pool: AtomicU32,
    /// Its sheet's descriptor and one, or zero.
    pub sheet: AtomicU32,
}

/// One process, or one handle of a process.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Slot {
    /// The CPUs that it knows to be its own.
    pub mask: SharedSet,
    /// Those that it is to have, once it has polled.
    pub future: SharedSet,
    /// Those that were taken from it.
    pub stolen: SharedSet,
    /// The CPUs that it has asked for one by one.
    pub wanted: SharedSet,
    /// Those among which it wants `wanted_count` more.
    pub acceptable: SharedSet,
    /// When it asked, so that the first to ask is served first.
    pub asked: AtomicU64,
    /// A bit for each barrier that it takes part in.
    pub barriers: AtomicU64,
    /// For each barrier, one more than the round in which it last arrived.
    pub arrivals: [AtomicU32; BARRIERS],
    /// See `acceptable`.
    pub wanted_count: AtomicU32,
    /// Its helper thread sleeps on this. It is zero if there is none.
    pub bell: AtomicU32,
    /// Not zero if it has yet to poll for `future`.
    pub is_dirty: AtomicU32,
    /// Not zero if no other such slot has any of its CPUs.
    pub is_exclusive: AtomicU32,
    /// If it is reserved for a process that is still to come: the process that reserved it.
    pub sponsor: AtomicU32,
    padding: [u32; 7],
}

/// The CPUs that the processes of one colour and policy share.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Pool {
    words: [AtomicU64; MAX_CPUS as usize],
    /// The CPUs that may be borrowed while they have no owner.
    pub public: SharedSet,
    /// Its colour and its policy, as one number.
    pub key: AtomicU64,
    /// Not zero if any of its processes may have asked for CPUs.
    pub has_requests: AtomicU32,
    /// How many words past the CPUs' have ever stood for threads.
    pub tokens: AtomicU32,
    padding: [u64; 6],
}

impl Pool {
    /// Its ownership words.
    pub fn words(&self) -> Segment<'_> {
        Segment(&self.words)
    }
}

/// One barrier. It is free if no slot takes part in it.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Barrier {
    /// Its name.
    pub name: Text<56>,
    /// How often all have arrived. Those who wait sleep on this.
    pub round: AtomicU32,
    /// Not zero if they lend their CPUs meanwhile.
    pub lends: AtomicU32,
}

/// The whole segment. Only the pages that are in use take memory.
#[repr(C, align(64))]
pub struct Shared {
    /// Who has each slot.
    pub holders: [Holder; SLOTS],
    /// The slots.
    pub slots: [Slot; SLOTS],
    /// The pools.
    pub pools: [Pool; POOLS],
    /// The barriers.
    pub barriers: [Barrier; BARRIERS],
    /// No slot from this number on has ever been used.
    pub used: AtomicU32,
}

/// The name that a slot goes by in the ownership words.
pub fn name_of(slot: usize) -> Pid {
    Pid(u32::try_from(slot + 1).unwrap_or(0))
}

/// One process's place in a segment, for a reader that cannot trust the file, and so does not map it.
pub struct Place {
    name: Pid,
    words_at: u64,
}

impl Place {
    /// That of the first handle of `process`.
    pub fn find(file: &File, process: Pid) -> io::Result<Option<Self>> {
        let mut holders = Holder::new_vec_zeroed(SLOTS).map_err(|_| io::ErrorKind::OutOfMemory)?;
        file.read_exact_at(holders.as_mut_bytes(), offset_of!(Shared, holders) as u64)?;
        let slot = holders.iter().position(|it| it.id.load(Relaxed) == process.0);
        Ok(slot.map(|slot| {
            let pool = holders[slot].pool.load(Relaxed) as usize % POOLS;
            let words_at =
                offset_of!(Shared, pools) + pool * size_of::<Pool>() + offset_of!(Pool, words);
            Self { name: name_of(slot), words_at: words_at as u64 }
        }))
    }

    /// Those of `cpus` that the process has lent, and that no guest has taken.
    pub fn idle(&self, file: &File, cpus: &CpuSet) -> io::Result<CpuSet> {
        let count = cpus.iter().last().map_or(0, |cpu| cpu.0 as usize + 1);
        let mut words: Vec<_> = std::iter::repeat_with(AtomicU64::default).take(count).collect();
        file.read_exact_at(words.as_mut_bytes(), self.words_at)?;
        let is_idle = |cpu: &Cpu| {
            let word = Segment(&words).word(*cpu);
            word.owner() == Some(self.name) && word.is_lent() && word.guest().is_none()
        };
        Ok(cpus.iter().filter(is_idle).collect())
    }
}
