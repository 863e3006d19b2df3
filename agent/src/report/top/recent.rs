//! What a running job has done lately.
//!
//! "Now" is the difference between the newest record and the one a few refreshes back, since one
//! refresh holds too few samples.

use crate::record::{Rank, Record, Role, Thread, summary::JobSummary};
use ballast_common::activity::Split;
use std::collections::{HashMap, VecDeque};

const RECENT_REFRESHES: usize = 4;
const HISTORY: usize = 512;

#[derive(Default)]
pub(super) struct Job {
    /// Its last few records, the newest last.
    recent: VecDeque<Record>,
    /// Its efficiency "now", at each refresh.
    pub(super) history: VecDeque<Option<f64>>,
}

/// A thread's time in each state since the oldest recent record: on a CPU, runnable, asleep.
pub(super) type Recent = [Split; 3];

pub(super) fn total(states: Recent) -> Split {
    states.into_iter().sum()
}

pub(super) fn useful_share(split: Split) -> Option<f64> {
    ballast_common::pop::Load { useful: split.useful_ns, mpi: split.mpi_ns }.efficiency()
}

impl Job {
    /// Takes in its newest record. A job is shown only once it has one.
    pub(super) fn refresh(&mut self, record: Record) {
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_REFRESHES));
        self.recent.push_back(record);
        self.history.truncate(HISTORY);
        self.history.push_front(useful_share(self.split_now()));
    }

    pub(super) fn record(&self) -> &Record {
        &self.recent[self.recent.len() - 1]
    }

    /// Its recent time, as its efficiency counts it.
    fn split_now(&self) -> Split {
        let times = |record| JobSummary::of(record).figures.times;
        let (old, new) = (times(&self.recent[0]), times(self.record()));
        match (old.shared, new.shared) {
            (Some(_), Some(_)) if self.recent.len() > 1 => new.split - old.split,
            (_, Some(_)) => new.split,
            (_, None) => self.ranks().iter().map(|(_, threads)| total(of_callers(threads))).sum(),
        }
    }

    /// The threads of each rank, with their recent times.
    pub(super) fn ranks(&self) -> Vec<(&Rank, Vec<(&Thread, Recent)>)> {
        let old =
            self.recent.iter().take(usize::from(self.recent.len() > 1)).flat_map(Record::ranks);
        let old: HashMap<_, _> =
            old.flat_map(|rank| rank.threads.iter().map(|it| ((rank.pid, it.tid), it))).collect();
        let states = |thread: &Thread| [thread.on_cpu, thread.runnable, thread.sleeping];
        let recent = |rank: &Rank, thread: &Thread| {
            let before = old.get(&(rank.pid, thread.tid)).map(|it| states(it)).unwrap_or_default();
            std::array::from_fn(|state| states(thread)[state] - before[state])
        };
        self.record()
            .ranks()
            .map(|rank| (rank, rank.threads.iter().map(|it| (it, recent(rank, it))).collect()))
            .collect()
    }
}

pub(super) fn of_callers(threads: &[(&Thread, Recent)]) -> Recent {
    std::array::from_fn(|state| {
        threads.iter().filter(|(it, _)| it.role == Role::Caller).map(|(_, it)| it[state]).sum()
    })
}
