//! Lends the CPUs of ranks that wait in MPI.
//!
//! [`terms`] enters a world in the table, and a [`borrower`] beside it. One of two enforcers then
//! makes that true: `stock` on the stock scheduler, or [`in_kernel`] through `sched_ext`.

pub mod borrower;
pub mod bridge;
pub mod gate;
pub mod in_kernel;
pub mod layout;
mod member;
pub mod rivals;
mod stock;
pub mod terms;
pub mod trial;
pub mod usher;
pub mod visitors;

use super::{
    journal::Journal, order::Rank, reading::Reading, steward::Steward, target::ProcessId,
    topology::Topology,
};
use crate::{
    cpus::CpuSet,
    kernel::{
        self,
        desks::Desks,
        sched_ext::{Reign, SchedExt},
    },
    record::Lending,
};
use anyhow::{Error, Result};
use ballast_common::{
    bulletin::Bulletin,
    units::{Nanos, Pid},
};
use borrower::Borrower;
use in_kernel::InKernel;
use itertools::Itertools;
use member::Member;
use std::collections::HashSet;
use std::sync::{Arc, atomic::Ordering::Relaxed, mpsc::SyncSender};
use stock::Stock;
use terms::{Help, Holding};

/// What the operator lets a user do, beyond steering their own jobs.
pub struct Consent {
    /// Lend and borrow across users and cpusets.
    pub sharing: Box<dyn Fn(u32) -> bool + Send + Sync>,
    /// Have the whole node scheduled by `sched_ext`.
    pub sched_ext: Box<dyn Fn(u32) -> bool + Send + Sync>,
}

/// What lending has to work with.
pub struct Means {
    /// The journal.
    pub journal: Journal,
    /// This process.
    pub engine: ProcessId,
    /// The kernel programs' desks, if there are any.
    pub desks: Option<Arc<Desks>>,
    /// `true` has the next step taken at once, and `false` ends the steps.
    pub alarm: SyncSender<bool>,
    /// The kernel programs' scheduler, likewise.
    pub sched_ext: Option<Arc<SchedExt>>,
    /// Where the DLB library is told of offers. Only the agent has that.
    pub bulletin: Option<&'static Bulletin>,
    /// What the operator allows.
    pub consent: Consent,
}

impl Means {
    /// Whether two users' jobs may share CPUs that are not both jobs'.
    pub fn lets_share(&self, users: [u32; 2]) -> bool {
        users.into_iter().all(&self.consent.sharing)
    }

    /// What makes waiters give way.
    pub fn help(&self, in_kernel: bool) -> Help {
        match self.desks {
            None => Help::None,
            Some(_) if in_kernel => Help::SchedExt,
            Some(_) => Help::Ushers,
        }
    }
}

enum Enforcer {
    Stock(Stock),
    InKernel(InKernel),
}

/// One world that lends. It must be ended with [`Session::end`].
pub struct Session {
    members: Vec<Member>,
    borrower: Option<Borrower>,
    enforcer: Enforcer,
    began: Nanos,
}

impl Session {
    /// Enters `ranks` in the table as lenders, among `all` the node's. If `asker` cannot borrow from
    /// them, the error says why. What is entered and not used is left for the caller to undo.
    /// With a `reign`, the kernel's scheduler does the lending.
    pub fn begin(
        means: &Means,
        ranks: &[Rank],
        all: &[Rank],
        asker: Option<ProcessId>,
        reign: Option<Arc<Reign>>,
    ) -> Result<(Self, Option<Error>)> {
        let (topology, mut steward) = (Topology::of_this_node()?, Steward::open(&means.journal)?);
        // The guard may have yet to get to those of the last agent.
        steward.end_orphaned_loans();
        let root = asker.filter(|_| means.desks.is_some()).and_then(|it| steward.target(it.pid));
        let family: HashSet<_> =
            root.iter().flat_map(|it| it.family(|_| true)).map(|it| it.id).chain(asker).collect();
        let others = all.iter().map(|it| &it.target).filter(|it| !family.contains(&it.id));
        steward.survey(&CpuSet::ALL, others);
        let help = means.help(reign.is_some());
        let (holdings, merging) = terms::hold(&mut steward, means.engine, ranks, help)?;
        steward.commit(None)?;
        merging.map_or(Ok(()), |lever| lever.set(true))?;
        let lent = holdings.iter().map(|it| &it.own).collect();
        let root = root.filter(|_| !family.contains(&ranks[0].target.id));
        let admitted = root
            .map(|root| terms::admit(&mut steward, means, ranks, &lent, root, help))
            .transpose();
        let (borrower, refusal) =
            admitted.map_or_else(|error| (None, Some(error)), |it| (it, None));
        let members = holdings.into_iter().map(Member::new).collect_vec();
        let enforcer = match reign {
            Some(reign) => Enforcer::InKernel(InKernel::new(means, reign, &members)?),
            None => Enforcer::Stock(Stock::new(topology)),
        };
        Ok((Self { members, borrower, enforcer, began: kernel::now() }, refusal))
    }

    /// Takes in the ranks' latest `readings`, and moves what has to move.
    pub fn step(&mut self, means: &Means, readings: &[&Reading]) -> Result<()> {
        let (members, borrower) = (&mut self.members, self.borrower.as_mut());
        if let Some(borrower) = &borrower {
            borrower.renew_promises();
        }
        match &mut self.enforcer {
            Enforcer::Stock(stock) => stock.step(means, members, readings, borrower),
            Enforcer::InKernel(entries) => entries.step(means, members, readings, borrower),
        }
    }

    /// The process whose family borrows.
    pub fn borrower(&self) -> Option<ProcessId> {
        self.borrower.as_ref().map(|it| it.root.id)
    }

    /// What each rank has lent in this session.
    pub fn accounts(&self, means: &Means) -> impl Iterator<Item = (Pid, Lending)> {
        let lasted_ns = kernel::now() - self.began;
        self.members.iter().map(move |member| {
            let Holding { owner, own, .. } = &member.holding;
            let mut lending = Lending { cpus: own.len() as f64, lasted_ns, ..Lending::default() };
            match &self.enforcer {
                Enforcer::Stock(stock) => {
                    (lending.lent_ns, lending.stock_ns) = (stock.lent(means, member), lasted_ns);
                    lending.lent_to_jobs_ns = Nanos(owner.visited.load(Relaxed));
                }
                Enforcer::InKernel(entries) => {
                    (lending.sched_ext, lending.lent_ns, lending.lent_to_jobs_ns) =
                        entries.account(own, lasted_ns);
                }
            }
            (owner.target.id.pid, lending)
        })
    }

    /// The processes that it has loans on.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        let borrowers = self.borrower.iter().flat_map(Borrower::pids);
        borrowers.chain(self.members.iter().map(|it| it.holding.owner.target.id.pid))
    }

    /// Undoes everything.
    pub fn end(&mut self, means: &Means) -> Result<()> {
        if let Enforcer::Stock(stock) = &mut self.enforcer {
            stock.dismiss_ushers(means, &mut self.members);
        }
        self.borrower.iter().for_each(|it| _ = it.offer(&CpuSet::default()));
        Steward::open(&means.journal)?.end_loans(self.pids(), means.engine)
    }
}
