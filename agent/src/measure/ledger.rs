//! The measured processes, and their times as of the last reading of the kernel's maps.
//!
//! The kernel only marks what has ended. Deleting it, once it has been read, is done here.

use super::{
    estimate::Counters,
    member::{Member, Node},
};
use crate::{
    discover::{identity::Identity, names::Functions},
    kernel::{self, maps::Maps, probe_cost::ProbeCost},
};
use anyhow::Result;
use ballast_common::{
    units::{KernelPid, Nanos},
    window::Evidence,
};
use std::collections::{BTreeMap, HashMap};

/// A process, and the terms on which it is measured.
#[derive(Clone, Debug)]
pub struct Admission {
    /// Who it is.
    pub identity: Identity,
    /// When measuring began.
    pub adopted: Nanos,
    /// Whether it was found as it loaded its MPI, so that Init was still to come.
    pub is_starting: bool,
    /// The share of its time that samples may take.
    pub budget: f64,
    /// Present if every call is probed.
    pub probe_cost: Option<ProbeCost>,
    /// Its MPI could not be read, so nothing tells MPI time from useful time.
    pub unseen: bool,
    /// Whether it has an OpenMP runtime.
    pub open_mp: bool,
}

/// The processes that are being measured.
#[derive(Default)]
pub struct Ledger {
    /// By their keys in the kernel's maps.
    pub members: HashMap<KernelPid, Member>,
    /// The entries that the last reading left in the maps.
    pub map_entries: usize,
    /// When the modules' rows are next worth reading.
    rows_due: Nanos,
}

impl Ledger {
    /// Opens an account.
    pub fn admit(&mut self, admission: Admission) {
        self.members.insert(admission.identity.tgid, Member::new(admission));
    }

    /// Reads the kernel's maps, and hands over the members that have ended. Those in `lost` end
    /// now, whatever the kernel thinks.
    pub fn read(
        &mut self,
        maps: &Maps,
        names: &Functions,
        lost: &[KernelPid],
        node: &Node,
    ) -> Result<Vec<Member>> {
        // Processes first: if one has ended by now, the threads that are read next are final.
        let mut processes = HashMap::new();
        maps.processes.visit(|tgid, process| processes.extend([(*tgid, *process)]))?;
        let now = kernel::now();
        let mut threads = HashMap::new();
        maps.threads.visit(|key, thread| {
            threads.insert(*key, Counters { thread: *thread, functions: BTreeMap::new() });
        })?;
        for tgid in lost {
            let process = processes.entry(*tgid).or_default();
            process.window.close(now, Evidence::NONE);
            process.ended = now;
        }

        let has_ended =
            |tgid| processes.get(&tgid).is_some_and(|process| process.ended != Nanos::ZERO);
        let mut dead_functions = Vec::new();
        maps.functions.visit(|key, function| match threads.get_mut(&key.thread) {
            Some(counters) => {
                counters.functions.insert(key.activity, *function);
                if counters.thread.ended != Nanos::ZERO || has_ended(key.thread.tgid) {
                    dead_functions.push(*key);
                }
            }
            None if !self.members.contains_key(&key.thread.tgid) => dead_functions.push(*key),
            None => {}
        })?;
        for key in &dead_functions {
            maps.functions.remove(key);
        }

        let functions: usize = threads.values().map(|counters| counters.functions.len()).sum();
        self.map_entries =
            (processes.len() + threads.len() + functions).saturating_sub(dead_functions.len());
        let mut by_process = HashMap::<_, Vec<_>>::new();
        for (key, counters) in threads {
            let known = self
                .members
                .get(&key.tgid)
                .is_some_and(|it| it.admission.adopted == counters.thread.adopted);
            // A newer thread belongs to a process whose news is still on its way.
            let orphan =
                !known && counters.thread.adopted < now && !processes.contains_key(&key.tgid);
            if orphan || known && (counters.thread.ended != Nanos::ZERO || has_ended(key.tgid)) {
                maps.threads.remove(&key);
                self.map_entries = self.map_entries.saturating_sub(1);
            }
            if known {
                by_process.entry(key.tgid).or_default().push(counters);
            }
        }
        for (tgid, member) in &mut self.members {
            if let Some(process) = processes.get(tgid) {
                member.take_in(*process, by_process.remove(tgid).unwrap_or_default(), now, names);
            }
        }
        self.find_neighbours();
        self.read_rows(now, node)?;
        let ended = self.members.extract_if(|tgid, _| has_ended(*tgid));
        Ok(ended
            .map(|(tgid, member)| {
                maps.processes.remove(&tgid);
                self.map_entries = self.map_entries.saturating_sub(1);
                member
            })
            .collect())
    }

    /// Only teams need them. Until Init has returned, MPI moves ranks over all CPUs.
    fn find_neighbours(&mut self) {
        if self.members.values().any(|it| it.admission.open_mp) {
            let ranks: Vec<_> = self.members.values_mut().filter(|it| it.is_past_init()).collect();
            let all: Vec<_> = ranks.iter().map(|it| it.cpus()).collect();
            for (rank, own) in ranks.into_iter().zip(&all).filter(|it| it.0.admission.open_mp) {
                rank.around.update(own, &all);
            }
        }
    }

    /// There can be many, so they are read within a small share of the time, and when a window closes.
    fn read_rows(&mut self, now: Nanos, node: &Node) -> Result<()> {
        let watched = || self.members.values().filter(|it| it.watch.is_some());
        let Some(watch) = watched().find_map(|it| it.watch.clone()) else { return Ok(()) };
        if now < self.rows_due && watched().all(Member::is_open) {
            return Ok(());
        }
        let (read, cost) = kernel::cost_of(|| {
            let mut rows = watch.bench().read()?;
            self.members.values_mut().for_each(|it| it.take_rows(&mut rows, node));
            Ok(())
        });
        self.rows_due = now + cost.scaled(500.0);
        read
    }
}
