//! Attaching to the user's shared segment, its lock, and its slots.
//!
//! The last process to detach from an empty segment removes its file.

use crate::{
    code::Code,
    lock,
    options::Options,
    system::{self, PerProcess},
    warn,
};
use ballast_common::{
    cpus::CpuSet,
    ownership::Step,
    segment::{Holder, PREFIX, Pool, Shared, Slot, name_of},
    thread::MAX_CPUS,
    units::{Cpu, Pid},
};
use itertools::Itertools;
use nix::unistd::Uid;
use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    ops::Deref,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    sync::{
        Mutex, MutexGuard,
        atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

/// The bytes that are locked to change the segment, and to be attached to it.
const CHANGING: i64 = 0;
const ATTACHED: i64 = 1;
const MAX_KEY_BYTES: usize = 64;

/// Closing any descriptor of a file ends the process's locks on it, so each is opened once.
static OPEN: PerProcess<Mutex<HashMap<String, (Segment, usize)>>> = PerProcess::new();

/// An attached segment. Each [`Segment::attach`] needs its [`Segment::detach`].
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) shared: &'static Shared,
    /// The mutex keeps this process's threads apart, as the file's lock keeps processes.
    file: &'static Mutex<Option<File>>,
}

/// The segment, while nobody else changes more than single words of it.
pub(crate) struct Locked(Segment, MutexGuard<'static, Option<File>>);

impl Deref for Locked {
    type Target = Segment;
    fn deref(&self) -> &Segment {
        &self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.1.iter().for_each(|file| _ = system::lock_byte(file, CHANGING, libc::F_UNLCK, false));
    }
}

fn open(path: &str) -> io::Result<Segment> {
    loop {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)?;
        let found = file.metadata()?;
        if found.uid() != Uid::effective().as_raw() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("others can use it: remove it, or choose a --shm-key"));
        }
        system::lock_byte(&file, ATTACHED, libc::F_RDLCK, true)?;
        // The last process may have removed it meanwhile.
        if file.metadata()?.nlink() > 0 {
            file.set_len(size_of::<Shared>() as u64)?;
            #[expect(unsafe_code, reason = "shared memory is mapped")]
            // SAFETY: the segment consists of atomics, and padding that is never touched.
            let shared = unsafe { system::map(&file, true) }?;
            return Ok(Segment { shared, file: Box::leak(Box::new(Mutex::new(Some(file)))) });
        }
    }
}

impl Segment {
    /// The one that `options` name. Processes meet only within a pid namespace.
    pub(crate) fn attach(options: &Options) -> Result<Self, Code> {
        let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
        let key =
            options.text("shm-key").bytes().take(MAX_KEY_BYTES).format_with("", |byte, out| {
                if byte.is_ascii_alphanumeric() {
                    out(&char::from(byte))
                } else {
                    out(&format_args!("%{byte:02x}"))
                }
            });
        let path = format!("{PREFIX}{}-{namespace}-{key}", Uid::effective());
        let all = &mut *lock(OPEN.get_or_default());
        if !all.contains_key(&path) {
            let segment =
                open(&path).inspect_err(|error| warn(format_args!("cannot use {path}: {error}")));
            all.insert(path.clone(), (segment.map_err(|_| Code::NO_SEGMENT)?, 0));
        }
        let (segment, users) = all.get_mut(&path).ok_or(Code::NO_SEGMENT)?;
        *users += 1;
        Ok(*segment)
    }

    pub(crate) fn detach(self) {
        let is_last = |_: &String, (segment, users): &mut (Self, usize)| {
            *users -= usize::from(std::ptr::eq(segment.shared, self.shared));
            *users == 0
        };
        for (path, _) in lock(OPEN.get_or_default()).extract_if(is_last) {
            let mut locked = self.lock();
            let is_alone =
                |file: &File| system::lock_byte(file, ATTACHED, libc::F_WRLCK, false).is_ok();
            if locked.1.as_ref().is_some_and(is_alone) && locked.reap().taken().next().is_none() {
                drop(fs::remove_file(path));
            }
            *locked.1 = None;
            #[expect(unsafe_code, reason = "shared memory is mapped")]
            // SAFETY: it came from `map`.
            unsafe {
                system::unshare(self.shared);
            }
        }
    }

    /// Any segment that this process is attached to.
    pub(crate) fn any() -> Option<Self> {
        lock(OPEN.get_or_default()).values().next().map(|it| it.0)
    }

    pub(crate) fn lock(self) -> Locked {
        let file = lock(self.file);
        file.iter().for_each(|file| _ = system::lock_byte(file, CHANGING, libc::F_WRLCK, true));
        Locked(self, file)
    }

    /// The slots that are in use, by number.
    pub(crate) fn taken(self) -> impl Iterator<Item = usize> + Clone {
        let holders = self.shared.holders.iter().take(self.shared.used.load(Acquire) as usize);
        holders.positions(|holder| holder.pid.load(Acquire) != 0)
    }

    pub(crate) fn holder(self, slot: usize) -> &'static Holder {
        &self.shared.holders[slot]
    }

    pub(crate) fn slot(self, slot: usize) -> &'static Slot {
        &self.shared.slots[slot]
    }

    pub(crate) fn pool(self, slot: usize) -> &'static Pool {
        &self.shared.pools[self.holder(slot).pool.load(Relaxed) as usize % self.shared.pools.len()]
    }

    /// The id by which DROM knows a slot.
    pub(crate) fn id(self, slot: usize) -> Pid {
        Pid(self.holder(slot).id.load(Relaxed))
    }

    pub(crate) fn find(self, id: Pid) -> Option<usize> {
        self.taken().find(|slot| self.id(*slot) == id)
    }

    /// The slot that goes by `name` in the ownership words.
    pub(crate) fn named(self, name: Pid) -> Option<usize> {
        (name.0 as usize).checked_sub(1).filter(|slot| *slot < self.shared.slots.len())
    }

    /// Whether a slot's process has ended. A reservation lasts while its sponsor does too.
    pub(crate) fn is_dead(self, slot: usize) -> bool {
        let (holder, sponsor) = (self.holder(slot), Pid(self.slot(slot).sponsor.load(Relaxed)));
        let known = holder.born.load(Relaxed);
        let lives = system::birth(Pid(holder.pid.load(Acquire)))
            .is_some_and(|born| born == known || born == 0 || known == 0);
        !lives && system::birth(sponsor).is_none()
    }

    /// Wakes a slot's helper thread, if it has one.
    pub(crate) fn ring(self, slot: usize) {
        let bell = &self.slot(slot).bell;
        if bell.load(Acquire) != 0 {
            bell.fetch_add(2, AcqRel);
            system::wake(bell);
        }
    }
}

impl Locked {
    /// Clears away the slots of processes that have ended.
    pub(crate) fn reap(&self) -> &Self {
        for slot in self.taken().filter(|slot| self.is_dead(*slot)) {
            crate::drom::release(self, slot, &self.slot(slot).future.get(), true);
            self.vacate(slot);
        }
        self
    }

    /// Gives an empty slot in the pool with this `key` to the process `pid`, which DROM knows as `id`.
    pub(crate) fn occupy(&self, pid: Pid, id: Pid, key: u64) -> Result<usize, Code> {
        let pools = self.taken().map(|slot| self.holder(slot).pool.load(Relaxed)).collect_vec();
        let known = pools.iter().copied().find(|it| {
            self.shared.pools.get(*it as usize).is_some_and(|it| it.key.load(Relaxed) == key)
        });
        let (number, pool) = (0..)
            .zip(&self.shared.pools)
            .find(|(number, _)| known.map_or(!pools.contains(number), |it| it == *number))
            .ok_or(Code::NO_ROOM)?;
        if known.is_none() {
            pool.key.store(key, Relaxed);
            pool.public.set(&CpuSet::default());
            pool.words().confine(|_| false);
            pool.words().confine(|_| true);
        }
        let (used, holder) = (1..)
            .zip(&self.shared.holders)
            .find(|(_, it)| it.pid.load(Relaxed) == 0)
            .ok_or(Code::NO_ROOM)?;
        let slot = used as usize - 1;
        self.wipe(slot);
        self.shared.used.fetch_max(used, Release);
        holder.pool.store(number, Relaxed);
        self.assign(slot, pid, id);
        Ok(slot)
    }

    /// Hands a slot to a process.
    pub(crate) fn assign(&self, slot: usize, pid: Pid, id: Pid) {
        let holder = self.holder(slot);
        holder.id.store(id.0, Relaxed);
        holder.born.store(system::birth(pid).unwrap_or(0), Relaxed);
        holder.pid.store(pid.0, Release);
    }

    /// Frees a slot, and all that it has of any CPU. The slot goes last, so that a process that is
    /// killed here leaves the work for the next.
    pub(crate) fn vacate(&self, slot: usize) {
        self.wipe(slot);
        let words = self.pool(slot).words();
        for cpu in (0..MAX_CPUS).map(Cpu) {
            if [words.word(cpu).owner(), words.word(cpu).guest()].contains(&Some(name_of(slot))) {
                let _ = words.take(cpu, name_of(slot), Step::Leave);
            }
        }
        self.holder(slot).id.store(0, Relaxed);
        self.holder(slot).pid.store(0, Release);
        self.taken().for_each(|other| self.ring(other));
    }

    fn wipe(&self, slot: usize) {
        let it = self.slot(slot);
        for set in [&it.mask, &it.future, &it.stolen, &it.wanted, &it.acceptable] {
            set.set(&CpuSet::default());
        }
        let words = [
            &it.wanted_count,
            &it.bell,
            &it.is_dirty,
            &it.is_exclusive,
            &it.sponsor,
            &self.holder(slot).sheet,
        ];
        words.into_iter().chain(&it.arrivals).for_each(|word| word.store(0, Release));
        it.barriers.store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, sample::select};

    /// Nobody, this process, or one that cannot exist.
    fn process() -> impl Strategy<Value = u32> {
        select(vec![0, std::process::id(), 1 << 30, u32::MAX])
    }

    #[test]
    fn a_newcomer_gets_a_clean_slot_whatever_others_have_left() {
        let options = Options::read(&format!("--shm-key=rubbish{}", std::process::id())).0;
        let (segment, own) = (Segment::attach(&options).unwrap(), system::pid());
        let number = || prop_oneof![0..4_u32, any::<u32>()];
        let slot = ([process(), process()], [(); 5].map(|()| number()), any::<[u64; 3]>());
        proptest!(crate::cases(32), |(slots in vec(slot, 4), used in number())| {
            segment.shared.used.store(used, Relaxed);
            for (at, ([pid, sponsor], numbers, cpus)) in slots.into_iter().enumerate() {
                let (holder, slot) = (segment.holder(at), segment.slot(at));
                let words = [&holder.id, &holder.pool, &slot.bell, &slot.is_dirty, &slot.is_exclusive];
                words.into_iter().zip(numbers).for_each(|(word, value)| word.store(value, Relaxed));
                holder.pid.store(pid, Relaxed);
                slot.sponsor.store(sponsor, Relaxed);
                for (set, bits) in [&slot.mask, &slot.future, &slot.stolen].into_iter().zip(cpus) {
                    set.set(&CpuSet([bits; _]));
                }
            }
            let locked = segment.lock();
            let slot = locked.reap().occupy(own, own, 7).unwrap();
            prop_assert!(locked.taken().contains(&slot) && locked.slot(slot).mask.get().is_empty());
            prop_assert_eq!(locked.pool(slot).key.load(Relaxed), 7);
            segment.shared.used.store(5, Relaxed);
            locked.taken().for_each(|slot| locked.vacate(slot));
        });
        segment.detach();
    }
}
