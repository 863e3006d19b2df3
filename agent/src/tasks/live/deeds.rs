//! Has the ownership table grant a task its CPUs. That is done on a thread of its own, so that no
//! task waits for it, and not for a task that is over at once.

use crate::cpus::CpuSet;
use anyhow::Result;
use ballast_common::{
    order::{Enforcer, Order},
    units::{Nanos, Pid},
};
use std::{
    collections::{HashMap, HashSet},
    sync::mpsc,
    thread,
    time::Duration,
};

const DELAY: Nanos = Nanos::millis(40);
/// How long an agent that does not answer can hold up a move, or the end.
const PATIENCE: Duration = Duration::from_secs(2);

/// Has an order carried out.
pub(crate) type Give = fn(&Order) -> Result<()>;

enum Errand {
    Give(Order),
    Tell(mpsc::Sender<()>),
}

pub(super) struct Deeds {
    errands: mpsc::Sender<Errand>,
    due: HashMap<Pid, (Nanos, CpuSet)>,
    held: HashSet<Pid>,
}

impl Deeds {
    pub(super) fn new(give: Give) -> Self {
        let (errands, queue) = mpsc::channel();
        thread::spawn(move || {
            let mut has_warned = false;
            for errand in queue {
                match errand {
                    Errand::Tell(waiter) => _ = waiter.send(()),
                    Errand::Give(mut order) => {
                        let Err(error) = give(&order) else { continue };
                        let is_there = order
                            .pid()
                            .is_some_and(|it| !crate::tasks::host::family(*it).is_empty());
                        if is_there && !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!(
                                "tasks keep to their CPUs, but may not own them: {error:#}"
                            );
                        }
                    }
                }
            }
        });
        Self { errands, due: HashMap::new(), held: HashSet::new() }
    }

    pub(super) fn claim(&mut self, now: Nanos, pid: Pid, cpus: CpuSet) {
        self.due.insert(pid, (now + DELAY, cpus));
    }

    /// The table notices by itself that a process has ended.
    pub(super) fn forget(&mut self, pid: Pid) -> bool {
        self.due.remove(&pid);
        self.held.remove(&pid)
    }

    pub(super) fn give_up(&mut self, pid: Pid) {
        if self.forget(pid) {
            drop(self.errands.send(Errand::Give(Order::Reset(pid))));
        }
    }

    pub(super) fn tick(&mut self, now: Nanos) {
        for (pid, (_, cpus)) in self.due.extract_if(|_, it| it.0 <= now) {
            self.held.insert(pid);
            let order =
                Order::Set { pid, cpus: cpus.into(), steal: false, enforcer: Enforcer::Affinity };
            drop(self.errands.send(Errand::Give(order)));
        }
    }

    /// Waits for the orders that have been given.
    pub(super) fn settle(&self) {
        let (waiter, done) = mpsc::channel();
        drop(self.errands.send(Errand::Tell(waiter)));
        let _ = done.recv_timeout(PATIENCE);
    }
}
