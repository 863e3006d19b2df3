//! Finds a rank's OpenMP team, and why its threads were idle.
//!
//! A worker waits in the same code between regions as at the end of one, so its stack cannot tell
//! serial code from imbalance. The first thread's stack can: while that holds no frame of the
//! runtime, every worker is idle for want of a region. The rest of their waiting is imbalance.

use super::timed::Timed;
use crate::{
    cpus::CpuSet,
    record::{
        Rank, Role, combined_error,
        modules::{Section, catalogue::OPEN_MP},
    },
};
use ballast_common::{activity::Split, units::Nanos};
use itertools::Itertools;
use std::{cmp::Reverse, mem::take};

/// The ranks that a rank shares CPUs with.
#[derive(Clone, Debug, Default)]
pub(super) struct Neighbourhood {
    /// How many they are, beside itself.
    others: usize,
    /// All their CPUs.
    cpus: CpuSet,
}

impl Neighbourhood {
    /// Takes in the CPUs that each rank on the node has run on, of which `own` is one.
    pub(super) fn update(&mut self, own: &CpuSet, all: &[CpuSet]) {
        let sharing = all.iter().filter(|it| !(*it & own).is_empty()).collect_vec();
        self.others = self.others.max(sharing.len().saturating_sub(1));
        self.cpus = sharing.into_iter().fold(take(&mut self.cpus), |sum, it| &sum | it);
    }

    /// How many of the CPUs that it ran on are the rank's to waste.
    fn seats(&self, own: &CpuSet) -> usize {
        (&self.cpus | own).len().div_ceil(self.others + 1).min(own.len())
    }
}

/// The threads that work for the one at `first`.
///
/// An idle thread wastes nothing unless it has a CPU to waste. So of the workers that last, only as
/// many count as there are further CPUs, the busiest first.
fn followers(threads: &[Timed], first: usize, around: &Neighbourhood) -> Vec<usize> {
    let is_member = |&index: &usize| {
        let Timed { thread, parallel, .. } = &threads[index];
        index != first
            && matches!(thread.role, Role::Caller | Role::Worker)
            && parallel.inside.share_of(thread.total().classified()) > 0.5
    };
    let mut members = (0..threads.len()).filter(is_member).collect_vec();
    let cpus: CpuSet =
        members.iter().chain([&first]).flat_map(|&it| threads[it].thread.cpus.iter()).collect();
    members.sort_by_key(|&it| {
        (threads[it].thread.role, Reverse(threads[it].thread.total().useful_ns))
    });
    let (mut seated, seats) = (1, around.seats(&cpus));
    members.retain(|&it| {
        let Timed { thread, left_early, .. } = &threads[it];
        seated += usize::from(!left_early);
        seats > 1 && (*left_early || thread.role == Role::Caller || seated <= seats)
    });
    members
}

/// Marks the team among `threads`, and gives `rank` its module. With no team, nobody is kept waiting
/// by the time in the runtime, which is then useful.
pub(super) fn form(threads: &mut [Timed], around: &Neighbourhood, rank: &mut Rank) {
    let Some(first) = threads.iter().position(|it| it.thread.role == Role::Caller) else { return };
    let (followers, elapsed) = (followers(threads, first, around), rank.window.elapsed_ns);
    if followers.is_empty() {
        for Timed { thread, .. } in threads.iter_mut().filter(|it| it.thread.counts()) {
            for state in [&mut thread.on_cpu, &mut thread.runnable, &mut thread.sleeping] {
                state.useful_ns += take(&mut state.open_mp_ns);
            }
        }
        return;
    }
    for &index in &followers {
        let thread = &mut threads[index].thread;
        thread.sleeping.open_mp_ns += take(&mut thread.sleeping.unknown_ns);
        if thread.role == Role::Worker {
            (thread.is_in_team, thread.mpi_error_ns) = (true, Nanos::ZERO);
        }
    }
    let team = || followers.iter().map(|&it| &threads[it]);
    let counted = || threads.iter().filter(|it| it.thread.counts());
    let waiting = |it: &Timed| it.thread.total().open_mp_ns - it.parallel.scheduling;

    // Runtimes start their workers at the first region. Until then, their CPUs were idle too.
    let lasting = team().filter(|it| !it.left_early).count() as u64;
    let lived = team().map(|it| it.thread.total()).sum::<Split>().total();
    let unborn = elapsed.scaled(lasting as f64) - lived;
    let (idle, width) =
        (team().map(waiting).sum::<Nanos>() + unborn, (lived + unborn).share_of(elapsed));

    let (own, parallel) = (threads[first].thread.total(), threads[first].parallel);
    let mpi_wait = (own.mpi_ns - parallel.mpi).scaled(width).min(idle);
    let alone = own.classified() - own.mpi_ns - (parallel.inside - parallel.mpi);
    let serial = alone.scaled(width).min(idle - mpi_wait);
    let all = counted().map(|it| it.thread.total().open_mp_ns).sum::<Nanos>() + unborn;
    let imbalance = counted().map(waiting).sum::<Nanos>() + unborn - mpi_wait - serial;
    let errors = counted().map(|it| it.runtime_error);
    let error = combined_error(errors.chain([threads[first].serial_error.scaled(width)]));
    let times = [
        ("serial_ns", serial),
        ("imbalance_ns", imbalance),
        ("scheduling_ns", all - mpi_wait - serial - imbalance),
        ("mpi_wait_ns", mpi_wait),
        ("error_ns", error),
    ];
    let totals = times.into_iter().map(|(name, time)| (name, time.0));
    let totals = totals.chain([("threads", lasting + 1)]).collect();
    rank.modules.add(OPEN_MP.name, &Section { totals, ..Section::default() });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Thread, Window};
    use ballast_common::{thread::Parallel, units::Cpu};

    /// A thread's useful, MPI and OpenMP time, and how much of all that is inside the runtime.
    fn thread(role: Role, cpu: u32, [useful, mpi, open_mp, inside]: [u64; 4]) -> Timed {
        let [useful_ns, mpi_ns, open_mp_ns] = [useful, mpi, open_mp].map(Nanos);
        let on_cpu = Split { useful_ns, mpi_ns, open_mp_ns, ..Split::default() };
        let cpus = [Cpu(cpu)].into_iter().collect();
        Timed {
            thread: Thread { role, cpus, on_cpu, ..Thread::default() },
            parallel: Parallel { inside: Nanos(inside), ..Parallel::default() },
            ..Timed::default()
        }
    }

    fn causes(threads: &mut [Timed]) -> Option<[u64; 4]> {
        let window = Window { elapsed_ns: Nanos(100), ..Window::default() };
        let mut rank = Rank { window, ..Rank::default() };
        form(threads, &Neighbourhood::default(), &mut rank);
        let totals = &rank.modules.get(OPEN_MP.name)?.totals;
        Some(["threads", "mpi_wait_ns", "serial_ns", "imbalance_ns"].map(|it| totals.get(it)))
    }

    #[test]
    fn the_first_thread_tells_why_a_worker_waits_even_before_it_is_born() {
        let first = thread(Role::Caller, 0, [85, 10, 5, 60]);
        for worker in [[35, 0, 65, 100], [35, 0, 45, 80]] {
            let mut threads = [first.clone(), thread(Role::Worker, 1, worker)];
            assert_eq!(causes(&mut threads), Some([2, 10, 30, 30]));
        }
    }

    #[test]
    fn ranks_that_roam_over_the_same_cpus_share_them() {
        let seats = |lists: &[&str]| {
            let all = lists.iter().map(|it| it.parse().unwrap()).collect_vec();
            let mut around = Neighbourhood::default();
            around.update(&all[0], &all);
            around.seats(&all[0])
        };
        assert_eq!([seats(&["0-7"; 8]), seats(&["0-3", "0-7"]), seats(&["0-5", "6-7"])], [1, 4, 6]);
    }

    #[test]
    fn threads_beyond_the_cpus_are_no_waste() {
        let first = thread(Role::Caller, 0, [90, 0, 10, 100]);
        let worker = |cpu, useful| thread(Role::Worker, cpu, [useful, 0, 100 - useful, 100]);
        let mut pool = [first.clone(), worker(1, 0), worker(1, 100), worker(0, 0)];
        assert_eq!(causes(&mut pool), Some([2, 0, 0, 10]));
        let mut piled = [first, worker(0, 50)];
        assert_eq!(causes(&mut piled), None);
        assert_eq!(piled[0].thread.on_cpu.useful_ns, Nanos(100));
    }
}
