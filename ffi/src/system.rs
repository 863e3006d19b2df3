//! The system calls and symbols that Rust has no safe form of, and facts about the machine.

#![expect(unsafe_code, reason = "mmap, futexes and dlsym are raw")]

use ballast_common::{
    cpus::CpuSet,
    units::{Cpu, Nanos, Pid},
};
use nix::time::{ClockId, clock_gettime};
use std::{
    ffi::{CStr, c_void},
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU32,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
    time::Duration,
};

/// A `cpu_set_t` holds so many CPUs.
pub(crate) const MASK_CPUS: u32 = 1024;
/// The words of a `cpu_set_t`.
pub(crate) type Mask = [u64; MASK_CPUS as usize / 64];

/// How often this process has been the child of a fork since the library was first used.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Differs between a process and a child that it forks.
#[inline]
pub(crate) fn generation() -> u32 {
    FORKS.load(Relaxed)
}

/// A value that each process makes for itself. A child of a fork gets a new one, since its parent's
/// may be locked for good. None is ever freed.
pub(crate) struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or to a box that is never freed.
        let (made, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (*made == generation()).then_some(value)
    }

    fn boxed(value: T) -> *mut (u32, T) {
        static WATCHES: AtomicU32 = AtomicU32::new(0);
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
            crate::talp::lane::forget();
        }
        if WATCHES.swap(1, AcqRel) == 0 {
            // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        Box::into_raw(Box::new((generation(), value)))
    }

    pub(crate) fn set(&self, value: Option<T>) {
        self.0.store(value.map_or(ptr::null_mut(), Self::boxed), Release);
    }

    pub(crate) fn get_or_default(&self) -> &'static T
    where
        T: Default,
    {
        loop {
            let seen = self.0.load(Acquire);
            if let Some(value) = self.get() {
                return value;
            }
            let _ = self.0.compare_exchange(seen, Self::boxed(T::default()), AcqRel, Acquire);
        }
    }
}

/// Maps `file` for good. It must be as long as a `T`.
///
/// # Safety
/// `T` must consist of atomics alone, and must not be written to unless `is_writable`.
pub(crate) unsafe fn map<T>(file: &File, is_writable: bool) -> io::Result<&'static T> {
    let rights = libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 };
    // SAFETY: it makes a new mapping, and any bytes make a `T`.
    unsafe {
        match libc::mmap(
            ptr::null_mut(),
            size_of::<T>(),
            rights,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        ) {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(&*address.cast()),
        }
    }
}

/// Puts private zeroes in the place of a mapping, so that a thread that still uses it comes to no harm.
///
/// # Safety
/// It must have come from [`map`].
pub(crate) unsafe fn unshare<T>(mapped: &'static T) {
    let (rights, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    );
    // SAFETY: to other threads it is as if another process had written zeroes.
    unsafe {
        libc::mmap(ptr::from_ref(mapped).cast_mut().cast(), size_of::<T>(), rights, flags, -1, 0)
    };
}

/// Sleeps while `word` holds `value`, for at most `limit`. Says whether that was reached.
pub(crate) fn sleep_on(word: &AtomicU32, value: u32, limit: Nanos) -> bool {
    let limit = nix::sys::time::TimeSpec::from(Duration::from(limit));
    // SAFETY: the call only reads the word and the time.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAIT, value, limit.as_ref()) };
    result != 0 && nix::errno::Errno::last() == nix::errno::Errno::ETIMEDOUT
}

/// Wakes all who sleep on `word`.
pub(crate) fn wake(word: &AtomicU32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, i32::MAX) };
}

/// A lock on one byte of a file. The kernel ends it with the process, and no child inherits it.
pub(crate) fn lock_byte(file: &File, byte: i64, kind: libc::c_int, waits: bool) -> nix::Result<()> {
    let lock = libc::flock {
        l_type: kind.try_into().unwrap_or(0),
        l_whence: 0,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    loop {
        let request = if waits { nix::fcntl::F_SETLKW(&lock) } else { nix::fcntl::F_SETLK(&lock) };
        match nix::fcntl::fcntl(file, request) {
            Err(nix::errno::Errno::EINTR) => {}
            result => return result.map(drop),
        }
    }
}

/// Where to look for a symbol.
#[derive(Clone, Copy)]
pub(crate) struct Scope(usize);

impl Scope {
    /// All that the program has loaded for all to see.
    pub(crate) const ALL: Self = Self(0);
    /// The part of that which comes after this library.
    pub(crate) const NEXT: Self = Self(usize::MAX);

    /// The library `name`, and those that it needs. Unless it `may_load` that, it must be there.
    pub(crate) fn of(name: &CStr, may_load: bool) -> Option<Self> {
        let mode = libc::RTLD_LAZY | if may_load { libc::RTLD_GLOBAL } else { libc::RTLD_NOLOAD };
        // SAFETY: the name is terminated.
        Some(Self(unsafe { libc::dlopen(name.as_ptr(), mode) }.expose_provenance()))
            .filter(|it| it.0 != 0)
    }

    /// The library that holds `address`, and those that it needs.
    pub(crate) fn around(address: usize) -> Option<Self> {
        // SAFETY: all zeroes is a `Dl_info`, and the name that it is given lasts while the library does.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            let is_known = libc::dladdr(address as *const c_void, &raw mut found) != 0
                && !found.dli_fname.is_null();
            is_known.then(|| Self::of(CStr::from_ptr(found.dli_fname), false))?
        }
    }

    /// The address of `name`.
    pub(crate) fn address(self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is dlopen's or one of dlsym's own, and the name is terminated.
        Some(unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) }.expose_provenance())
            .filter(|it| *it != 0)
    }

    /// The function `name`.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to it.
    pub(crate) unsafe fn function<F>(self, name: &CStr) -> Option<F> {
        // SAFETY: by this function's contract.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Whether the program or any of its libraries is linked with one whose name starts with `prefix`.
pub(crate) fn is_linked_with(prefix: &str) -> bool {
    const NEEDED: usize = 1;
    const STRINGS: usize = 5;
    unsafe extern "C" fn needs(
        object: *mut libc::dl_phdr_info,
        _: usize,
        prefix: *mut c_void,
    ) -> libc::c_int {
        // SAFETY: the loader describes an object that is mapped, whose dynamic table is pairs of a tag
        // and a value, up to a tag of zero. `prefix` is the one below.
        unsafe {
            let (object, prefix) = (&*object, *prefix.cast::<&str>());
            let (base, headers) = (
                object.dlpi_addr,
                std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
            );
            let Some(dynamic) = headers.iter().find(|it| it.p_type == libc::PT_DYNAMIC) else {
                return 0;
            };
            let table = base.wrapping_add(dynamic.p_vaddr) as *const [usize; 2];
            let entries = (0..usize::MAX).map(|at| *table.add(at)).take_while(|[tag, _]| *tag != 0);
            let values = |wanted| {
                entries.clone().filter(move |[tag, _]| *tag == wanted).map(|[_, value]| value)
            };
            // The loader relocates the table, unless that is read-only.
            let Some(strings) = values(STRINGS).next().map(|it| it as u64) else { return 0 };
            let strings =
                (if strings < base { base + strings } else { strings }) as *const libc::c_char;
            values(NEEDED)
                .any(|at| CStr::from_ptr(strings.add(at)).to_bytes().starts_with(prefix.as_bytes()))
                .into()
        }
    }
    // SAFETY: the callback only reads.
    unsafe { libc::dl_iterate_phdr(Some(needs), (&raw const prefix).cast_mut().cast()) != 0 }
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// The monotonic clock. Reading it takes no system call.
pub(crate) fn now() -> Nanos {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default().into()
}

/// The same, to within a tick, and several times as fast.
pub(crate) fn roughly_now() -> Nanos {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(Duration::from).unwrap_or_default().into()
}

pub(crate) fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn pid() -> Pid {
    Pid(std::process::id())
}

/// The CPUs that the machine has, online or not.
pub(crate) fn cpus() -> CpuSet {
    let count = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF).ok().flatten();
    (0..count.and_then(|it| u32::try_from(it).ok()).unwrap_or(1).min(MASK_CPUS)).map(Cpu).collect()
}

pub(crate) fn from_mask(mask: &Mask) -> CpuSet {
    CpuSet(std::array::from_fn(|word| mask.get(word).copied().unwrap_or(0)))
}

pub(crate) fn to_mask(cpus: &CpuSet) -> Mask {
    std::array::from_fn(|word| cpus.0[word])
}

/// The CPUs that this thread may run on.
pub(crate) fn affinity() -> CpuSet {
    let mut mask = Mask::default();
    // SAFETY: a `Mask` is a `cpu_set_t`.
    unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), (&raw mut mask).cast()) };
    from_mask(&mask)
}

/// Moves this thread, and says whether it could.
pub(crate) fn set_affinity(cpus: &CpuSet) -> bool {
    // SAFETY: a `Mask` is a `cpu_set_t`.
    unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), to_mask(cpus).as_ptr().cast()) == 0 }
}

fn cpu_list(path: impl AsRef<std::path::Path>) -> CpuSet {
    fs::read_to_string(path).ok().and_then(|list| list.parse().ok()).unwrap_or_default()
}

/// The CPUs that are offline, or outside this process's cpuset.
pub(crate) fn out_of_reach() -> CpuSet {
    let try_all = || set_affinity(&CpuSet::ALL).then(affinity);
    let reach = std::thread::Builder::new().spawn(try_all).ok().and_then(|it| it.join().ok()?);
    reach.map(|reach| &cpu_list("/sys/devices/system/cpu/possible") - &reach).unwrap_or_default()
}

/// The CPUs of each NUMA node.
pub(crate) fn nodes() -> Vec<CpuSet> {
    let numbers = cpu_list("/sys/devices/system/node/online");
    numbers
        .iter()
        .map(|node| cpu_list(format!("/sys/devices/system/node/node{node}/cpulist")))
        .collect()
}

/// When a process started, unless it has ended. That is zero if /proc does not tell.
pub(crate) fn birth(pid: Pid) -> Option<u64> {
    let process = procfs::process::Process::new(pid.raw());
    if let Ok(stat) = process.and_then(|it| it.stat()) {
        return (stat.state != 'Z' || stat.num_threads > 1).then_some(stat.starttime);
    }
    let probe = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.raw()), None);
    (pid.raw() > 0 && probe != Err(nix::errno::Errno::ESRCH)).then_some(0)
}
