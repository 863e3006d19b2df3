//! What the node's agent adds, where there is one: the jobs that do not use this library.

use crate::{
    code::{Answer, Code},
    instance::{Instance, Policy},
    lock, system, warn,
};
use ballast_common::{
    bulletin::Bulletin,
    client,
    cpus::CpuSet,
    order::{Enforcer, Order, Outcome},
    units::{Cpu, Pid},
    wire::{Permission, RankTimes, Request, Welcome},
};
use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// One instance's tie to the agent. Once made, it outlasts the agent's restarts.
#[derive(Default)]
pub(crate) struct Link(OnceLock<Tie>);

struct Tie {
    socket: PathBuf,
    bulletin: &'static Bulletin,
    /// The process, as the agent numbers it.
    pid: Pid,
    borrows: bool,
    edition: AtomicU64,
    /// The mask that the agent last held it to, or none.
    mask: Mutex<CpuSet>,
}

fn order(socket: &Path, order: Order) -> Option<Outcome> {
    client::ask_at(socket, &Request::Steer(order)).ok()?
}

/// Tells the agent of a process that lends or follows masks. That is done on the side, since an agent
/// that is frozen must not hold a job up.
pub(crate) fn announce(instance: &'static Instance) {
    let (socket, borrows) = (client::socket(), instance.policy == Policy::Masks);
    if !(borrows || instance.has_drom) || !socket.exists() {
        return;
    }
    let tie = move || {
        let welcome: Welcome = client::ask_at(&socket, &Request::Hello).ok()??;
        let borrows = borrows && welcome.permissions.contains(&Permission::Steering);
        let file = File::open(Bulletin::beside(&socket)).ok().filter(|_| welcome.watches_caller)?;
        file.metadata().ok().filter(|it| it.len() == size_of::<Bulletin>() as u64)?;
        #[expect(unsafe_code, reason = "shared memory is mapped")]
        // SAFETY: the bulletin consists of atomics, which are only read here.
        let bulletin: &Bulletin = unsafe { system::map(&file, false) }.ok()?;
        let (edition, own) = (bulletin.edition.load(Relaxed).into(), system::pid());
        let line = order(&socket, if borrows { Order::Cooperate(own) } else { Order::Get(own) })?
            .lines
            .pop()?;
        instance
            .link
            .0
            .set(Tie {
                socket,
                bulletin,
                pid: line.pid,
                borrows,
                edition,
                mask: Mutex::new(line.enforcer.map(|_| line.mask).unwrap_or_default()),
            })
            .ok()
    };
    drop(std::thread::Builder::new().name("dlb-hello".into()).spawn(tie));
}

impl Link {
    /// Whether another job's rank waits on `cpu`, and the agent lets this process have it.
    #[inline]
    pub(crate) fn is_offered(&self, cpu: Cpu) -> bool {
        self.0.get().is_some_and(|tie| tie.bulletin.is_offered(cpu, tie.pid, system::roughly_now))
    }

    /// Whether a job lends to this process.
    pub(crate) fn has_offers(&self) -> bool {
        self.0.get().is_some_and(|tie| {
            tie.borrows && tie.bulletin.is_courted(tie.pid, system::roughly_now())
        })
    }

    /// The mask that the agent has given the process, if that is new.
    #[inline]
    pub(crate) fn news(&self) -> Option<CpuSet> {
        let tie = self.0.get()?;
        let edition = tie.bulletin.edition.load(Relaxed);
        if tie.edition.load(Relaxed) == edition {
            return None;
        }
        tie.edition.store(edition, Relaxed);
        let line = order(&tie.socket, Order::Get(system::pid()))?.lines.pop()?;
        // Unless the agent holds it somewhere, its threads are where it has put them itself.
        let mask = if line.enforcer.is_some() { line.mask } else { CpuSet::default() };
        let before = std::mem::replace(&mut *lock(&tie.mask), mask.clone());
        (before != mask).then(|| if mask.is_empty() { line.start } else { mask })
    }
}

/// The user's ranks.
pub(crate) fn ranks() -> impl Iterator<Item = Pid> {
    let user = nix::unistd::getuid().as_raw();
    let lines = order(&client::socket(), Order::List).unwrap_or_default().lines.into_iter();
    lines.filter(move |line| line.rank.is_some() && line.uid == user).map(|line| line.pid)
}

pub(crate) fn mask_of(pid: Pid) -> Result<CpuSet, Code> {
    let is_rank = ranks().any(|rank| rank == pid);
    let line = is_rank.then(|| order(&client::socket(), Order::Get(pid))?.lines.pop()).flatten();
    line.map(|it| it.mask).ok_or(Code::NO_PROCESS)
}

pub(crate) fn set_mask(pid: Pid, cpus: &CpuSet) -> Answer {
    mask_of(pid)?;
    let order =
        Order::Set { pid, cpus: cpus.clone().into(), steal: true, enforcer: Enforcer::Auto };
    client::ask::<Outcome>(&Request::Steer(order)).map(|_| Code::SUCCESS).map_err(|error| {
        warn(format_args!("{error:#}"));
        Code::DENIED
    })
}

/// The times of the user's ranks.
pub(crate) fn times() -> Vec<RankTimes> {
    client::ask_if_there(&Request::Times).ok().flatten().unwrap_or_default()
}
