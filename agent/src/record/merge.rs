//! Makes one record of several: the parts of a job from different nodes, steps and runs of an agent.

use super::{Rank, Record, World};
use ballast_common::units::{Nanos, Pid, RankId};
use foldhash::HashMap;
use itertools::Itertools;

/// Nodes' clocks may differ by this much.
const CLOCK_SKEW: Nanos = Nanos::millis(60_000);
/// A part is compared with so many of the latest worlds that have its name.
const MAX_NAMESAKES: usize = 256;

/// One record that holds all of `parts`. What several of them measured at once counts once.
pub fn merge(parts: Vec<Record>) -> Record {
    let mut parts = parts.into_iter().sorted_by_key(|part| part.start_unix_ns);
    let Some(mut whole) = parts.next() else { return Record::default() };
    let mut worlds = std::mem::take(&mut whole.worlds);
    for part in parts {
        let end =
            (whole.start_unix_ns + whole.elapsed_ns).max(part.start_unix_ns + part.elapsed_ns);
        whole.elapsed_ns = end - whole.start_unix_ns;
        whole.job = whole.job.filter(|job| Some(job) == part.job.as_ref());
        whole.user = whole.user.filter(|user| Some(user) == part.user.as_ref());
        // A failure anywhere is the job's.
        whole.outcome =
            [whole.outcome, part.outcome].into_iter().flatten().max_by_key(|it| it.failed());
        whole.cpu = whole.cpu.zip(part.cpu).map(|(a, b)| a + b);
        whole.drops = whole.drops.max(part.drops);
        whole.allocated_cpus.extend(part.allocated_cpus);
        whole.problems.extend(part.problems);
        worlds.extend(part.worlds);
    }
    whole.problems = whole.problems.into_iter().unique().collect();

    let (mut gathered, mut namesakes) = (Vec::<Gathering>::new(), HashMap::<_, Vec<_>>::default());
    for world in worlds {
        let known = namesakes.entry(world.id.clone()).or_default();
        let mut latest = known.iter().copied().tail(MAX_NAMESAKES);
        if let Some(index) = latest.find(|&index: &usize| gathered[index].is_one_with(&world)) {
            gathered[index].add(world.ranks);
        } else {
            known.push(gathered.len());
            gathered.push(Gathering::of(world));
        }
    }
    Record { worlds: gathered.into_iter().map(Gathering::finish).collect(), ..whole }
}

/// A world whose parts are still coming. Its ranks are in no order, and may be there twice.
struct Gathering {
    world: World,
    /// The host and the id of each rank's process.
    processes: HashMap<RankId, (String, Pid)>,
    span: Option<(Nanos, Nanos)>,
}

impl Gathering {
    fn of(mut world: World) -> Self {
        let ranks = std::mem::take(&mut world.ranks);
        let mut gathering = Self { world, processes: HashMap::default(), span: None };
        gathering.add(ranks);
        gathering
    }

    /// Launchers reuse names, so a name alone does not make two parts one world.
    fn is_one_with(&self, part: &World) -> bool {
        let shared = part.ranks.iter().filter_map(|rank| {
            self.processes.get(&rank.rank).map(|(host, pid)| (host, *pid) == (&rank.host, rank.pid))
        });
        let ((start, end), (part_start, part_end)) =
            (self.span.unwrap_or_default(), super::span(part.ranks.iter()));
        shared.min().unwrap_or(start <= part_end + CLOCK_SKEW && part_start <= end + CLOCK_SKEW)
    }

    fn add(&mut self, ranks: Vec<Rank>) {
        self.processes.extend(ranks.iter().map(|it| (it.rank, (it.host.clone(), it.pid))));
        let spans = ranks.iter().map(|it| (it.window.start_unix_ns, it.window.end_unix_ns()));
        self.span = spans.chain(self.span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.world.ranks.extend(ranks);
    }

    fn finish(mut self) -> World {
        self.world.ranks.sort_by_cached_key(|rank| (rank.rank, rank.window.start_unix_ns));
        let mut ranks = Vec::<Rank>::with_capacity(self.world.ranks.len());
        for rank in self.world.ranks {
            let earlier =
                ranks.pop_if(|it| (it.rank, &it.host, it.pid) == (rank.rank, &rank.host, rank.pid));
            ranks.push(match earlier {
                Some(earlier) => join(earlier, rank),
                None => rank,
            });
        }
        World { ranks, ..self.world }
    }
}

/// One process, as measured twice. `earlier` began first.
fn join(mut earlier: Rank, later: Rank) -> Rank {
    if later.window.start_unix_ns < earlier.window.end_unix_ns()
        || earlier.window.start_unix_ns == later.window.start_unix_ns
    {
        return std::cmp::max_by_key(earlier, later, |rank| rank.window.elapsed_ns);
    }
    // After Finalize, a new agent sees only a process that holds an MPI.
    if earlier.window.is_finalized() {
        return earlier;
    }
    let length_ns = later.window.start_unix_ns - earlier.window.end_unix_ns();
    if !earlier.timeline.is_empty() {
        earlier.timeline.push(super::Spell { length_ns, useful_percent: None });
        earlier.timeline.extend(later.timeline);
    }
    earlier.modules.append(later.modules);
    let window = &mut earlier.window;
    window.gap_ns += later.window.start_unix_ns - window.end_unix_ns() + later.window.gap_ns;
    window.elapsed_ns += later.window.elapsed_ns;
    window.error_ns += later.window.error_ns;
    window.end = later.window.end;
    earlier.probes = earlier
        .probes
        .zip(later.probes)
        .map(|(a, b)| super::Probes { cost_ns: a.cost_ns + b.cost_ns, ..a });
    // The library counts from the start, whoever reads it.
    if !later.regions.is_empty() {
        earlier.regions.clone_from(&later.regions);
    }
    let lent_before = earlier.lending();
    let lending = later.steering.as_ref().and_then(|it| it.lending);
    let lending =
        lending.map(|it| lent_before.map_or(it, |before| it.after(&before))).or(lent_before);
    earlier.steering = earlier.steering.into_iter().chain(later.steering).reduce(|first, next| {
        let notes = first.notes.into_iter().chain(next.notes).unique().collect();
        super::Steering { cpus: next.cpus.or(first.cpus), notes, ..next }
    });
    earlier.steering.iter_mut().for_each(|it| it.lending = lending);
    earlier.problems = earlier.problems.into_iter().chain(later.problems).unique().collect();
    let places =
        earlier.threads.iter().enumerate().rev().filter_map(|(at, it)| Some((it.tid?, at)));
    let places: HashMap<_, _> = places.collect();
    for thread in later.threads {
        match thread.tid.and_then(|tid| earlier.threads.get_mut(*places.get(&tid)?)) {
            Some(known) => {
                let (tid, role, last_cpu) =
                    (thread.tid, known.role.min(thread.role), thread.last_cpu);
                known.is_in_team |= thread.is_in_team;
                known.absorb(&thread);
                (known.tid, known.count, known.role, known.last_cpu) = (tid, 1, role, last_cpu);
            }
            None => earlier.threads.push(thread),
        }
    }
    earlier
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Edge, examples::job};

    fn part(mut record: Record, ranks: &[u32]) -> Record {
        record.worlds[0].ranks.retain(|rank| ranks.contains(&rank.rank.0));
        record
    }

    fn later(mut record: Record, seconds: u64) -> Record {
        record.start_unix_ns += Nanos::millis(1000 * seconds);
        for rank in &mut record.worlds[0].ranks {
            rank.window.start_unix_ns = record.start_unix_ns;
        }
        record
    }

    #[test]
    fn the_nodes_parts_make_the_whole_in_any_order_and_however_often_given() {
        let whole = job(&[&[90, 50], &[40, 20]]);
        let [first, second] = [[0, 1], [2, 3]].map(|ranks| part(whole.clone(), &ranks));
        assert_eq!(merge(vec![second.clone(), first, second]), whole);
    }

    #[test]
    fn a_part_for_each_rank_makes_the_whole() {
        let whole = job(&[[50; 100].as_slice(); 100]);
        let empty = part(whole.clone(), &[]);
        let parts = whole.worlds[0].ranks.iter().rev().map(|rank| {
            let mut part = empty.clone();
            part.worlds[0].ranks.push(rank.clone());
            part
        });
        assert!(merge(parts.collect()) == whole);
    }

    #[test]
    fn a_reused_name_is_another_world() {
        let first = job(&[&[90, 50]]);
        let mut again = first.clone();
        again.worlds[0].ranks[0].pid.0 += 100;
        assert_eq!(merge(vec![first.clone(), again]).worlds.len(), 2);
        assert_eq!(
            merge(vec![part(first.clone(), &[0]), later(part(first, &[1]), 1000)]).worlds.len(),
            2
        );
    }

    #[test]
    fn a_rank_measured_before_and_after_a_restart_shows_the_gap() {
        let mut before = job(&[&[90]]);
        before.worlds[0].ranks[0].window.end = Edge::Open;
        let merged = merge(vec![later(job(&[&[50]]), 107), before]);
        let [rank] = &merged.worlds[0].ranks[..] else { panic!("{merged:?}") };
        assert_eq!(
            (rank.window.elapsed_ns, rank.window.gap_ns),
            (Nanos::millis(200_000), Nanos::millis(7000))
        );
        assert_eq!((rank.window.end, rank.threads.len()), (Edge::Exact, 1));
        assert_eq!(rank.threads[0].on_cpu.useful_ns, Nanos::millis(140_000));
    }
}
