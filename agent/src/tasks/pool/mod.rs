//! The pool: one MPI world, whose ranks are lent to malleable tasks and sleep in between.
//!
//! To the planner a gang takes its least size. The ranks beyond all those are shared out here.

mod allot;
mod gang;
pub(crate) mod launch;
mod wishes;

use super::{
    graph::{Graph, Place, Work},
    history::Stay,
    host,
    link::{Heard, Link},
    model::TaskId,
    report::Account,
};

use crate::{control::target::Target, cpus::CpuSet, kernel::sched};
use ballast_common::{
    pool::{FromRank, Layout, Lead, Times, ToRank},
    units::{Nanos, Pid},
};
use gang::{Gang, Phase, size};
use itertools::Itertools;
use launch::Launched;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// One rank.
struct Seat {
    link: Link,
    /// Its process, if that is on this node.
    process: Option<Target>,
    /// Its gang, and its task's position there.
    post: Option<(TaskId, usize)>,
    /// Its last two reports, the latest first.
    paces: [Times; 2],
}

/// What the runner has to know.
pub(crate) enum News {
    Started(TaskId),
    Finished(TaskId),
    /// The pool is of no more use. It has the gang that is to blame, if one is.
    Failed(Option<TaskId>, String),

    Resized(String, u32),
}

pub(crate) struct Pool<'a> {
    graph: &'a Graph,
    pub(crate) launcher: Pid,
    seats: Vec<Seat>,
    by_link: HashMap<usize, u32>,
    gangs: BTreeMap<TaskId, Gang>,
    /// The gangs that have yet to start, in the planner's order.
    waiting: Vec<TaskId>,
    pub(crate) news: Vec<News>,
    stays: Vec<Stay>,
    accounts: Vec<Account>,
}

impl<'a> Pool<'a> {
    pub(crate) fn new(graph: &'a Graph, Launched { launcher, ranks }: Launched) -> Self {
        let by_link = ranks.iter().map(|it| it.0.id).zip(0..).collect();
        let mut local: HashMap<_, _> =
            host::family(launcher).into_iter().map(|it| (it.id.pid, it)).collect();
        let seats = ranks
            .into_iter()
            .map(|(link, pid)| Seat {
                link,
                process: local.remove(&pid),
                post: None,
                paces: Default::default(),
            })
            .collect();
        let (gangs, waiting, news, stays, accounts) = Default::default();
        Self { graph, launcher, seats, by_link, gangs, waiting, news, stays, accounts }
    }

    /// Has a gang start as soon as its ranks are free.
    pub(crate) fn admit(&mut self, id: TaskId) {
        if let Work::Gang { members, .. } = &self.graph.works[id] {
            self.gangs.insert(id, Gang::new(members));
            self.waiting.push(id);
        }
    }

    fn lead(&self, id: TaskId, lead: Lead) {
        let message = ToRank::Lead(id, lead);
        self.gangs[&id].layout.iter().for_each(|it| self.seats[it[0] as usize].link.send(&message));
    }

    /// Notes that a rank now has `post`.
    fn seat(&mut self, now: Nanos, rank: u32, post: Option<(TaskId, usize)>) {
        let seat = &mut self.seats[rank as usize];
        let Some((id, gang)) =
            post.or(seat.post).and_then(|(id, _)| Some((id, self.gangs.get_mut(&id)?)))
        else {
            return;
        };
        (seat.post, seat.paces) = (post, Default::default());
        // A bound rank owns its CPU in the table. Unbound, it would be woken beside its leader.
        if let (Place::Cpus(all), Some(process)) =
            (&self.graph.places[self.graph.tasks[id].modes[0].resource], &seat.process)
        {
            let cpus = all
                .iter()
                .nth(rank as usize)
                .filter(|_| post.is_some())
                .map_or(all.clone(), CpuSet::from);
            for tid in process.threads() {
                drop(process.touch(tid, || sched::set_affinity(tid, &cpus)));
            }
        }
        let ((width, start), mode) = (gang.held, self.graph.tasks[id].modes[0]);
        let watts =
            mode.cost.joules / mode.cost.compute.seconds().max(1e-9) / f64::from(mode.width);
        let joules = watts * f64::from(width) * (now - start).seconds();
        self.stays.extend((width > 0 && start < now).then_some(Stay {
            task: id,
            resource: mode.resource,
            width,
            start,
            end: now,
            joules,
        }));
        gang.held = (if post.is_some() { width + 1 } else { width - 1 }, now);
    }

    /// Wakes the ranks that `layout` adds to a gang.
    fn call(&mut self, now: Nanos, id: TaskId, layout: &Layout) {
        let Work::Gang { members, couplings } = &self.graph.works[id] else { return };
        let before = self.gangs[&id].layout.clone();
        let join = ToRank::Join {
            gang: id,
            specs: members.iter().map(|it| it.spec.clone()).collect(),
            couplings: couplings.clone(),
            before: Some(before.clone()).filter(|it| !it.is_empty()),
            layout: layout.clone(),
        };
        let bytes = serde_json::to_vec(&join).unwrap_or_default();
        for (index, ranks) in layout.iter().enumerate() {
            for &rank in ranks.iter().skip(before.get(index).map_or(0, Vec::len)) {
                self.seat(now, rank, Some((id, index)));
                self.seats[rank as usize].link.send_bytes(bytes.clone());
            }
        }
    }

    /// Sets the targets, and gives the gangs that should be on them. `spare` ranks are free, less those that others wait for.
    fn aim(&mut self, spare: i64) -> Vec<TaskId> {
        let running = self.gangs.iter().filter(|it| it.1.has_started() && it.1.is_malleable());
        let mut ids = running.map(|it| *it.0).collect_vec();
        let mut claims = ids.iter().flat_map(|it| self.gangs[it].claims()).collect_vec();
        let ranks = u32::try_from(
            claims.iter().filter_map(|it| it.size).map(i64::from).sum::<i64>() + spare,
        )
        .unwrap_or(0);
        let mut least: u32 = claims.iter().map(allot::Claim::least).sum();
        for id in &self.waiting {
            least += self.gangs[id].claims().map(|it| it.least()).sum::<u32>();
            if least > ranks {
                break;
            }
            ids.push(*id);
            claims.extend(self.gangs[id].claims());
        }
        let mut sizes = allot::allot(ranks, &claims).into_iter();
        for id in &ids {
            self.gangs.entry(*id).and_modify(|it| {
                it.tenants.iter_mut().zip(&mut sizes).for_each(|(it, size)| it.target = size);
            });
        }
        ids
    }

    /// Starts and resizes what can be. It takes ranks from `free`, but leaves so many for `others`.
    pub(crate) fn balance(&mut self, now: Nanos, free: &mut BTreeSet<u32>, others: usize) {
        for id in
            self.gangs.iter_mut().filter_map(|(id, it)| it.expire(now).then_some(*id)).collect_vec()
        {
            self.lead(id, Lead::Cancel);
            if self.gangs[&id].is_fixed {
                let name = &self.graph.tasks[id].name;
                tracing::warn!(
                    "{name:?} keep their sizes: coupled tasks must call dtg_task_adapt in step"
                );
            }
        }
        // Those that are on their way out of a task will soon be free too.
        let leaving = self.gangs.values().filter(|it| it.is_malleable());
        let leaving = leaving
            .map(|it| (it.held.0 as usize).saturating_sub(it.coming().iter().map(Vec::len).sum()))
            .sum::<usize>();
        let spare =
            i64::try_from(free.len() + leaving).unwrap_or(0) - i64::try_from(others).unwrap_or(0);
        for id in self.aim(spare) {
            let Some(gang) = self.gangs.get_mut(&id) else { continue };
            let ((lack, is_off), spare) = (gang.shortfall(), free.len().saturating_sub(others));
            let has_met = matches!(gang.phase, Phase::Meeting(0));
            let shrinks =
                gang.layout.iter().zip(&gang.tenants).any(|(ranks, it)| it.target < size(ranks));
            if !(has_met
                || matches!(gang.phase, Phase::Steady) && is_off && (lack <= spare || shrinks))
            {
                continue;
            }
            if gang.has_started() && !has_met {
                gang.prepare(now).into_iter().for_each(|it| self.lead(id, it));
                continue;
            }
            let next = gang.relaid(&mut free.iter().copied().take(spare));
            next.iter().flatten().for_each(|it| _ = free.remove(it));
            if !gang.has_started() {
                gang.tenants.iter_mut().for_each(|it| it.account.sizes.push(it.target));
                self.call(now, id, &next);
                self.gangs.entry(id).and_modify(|it| it.layout = next);
                self.waiting.retain(|it| *it != id);
                self.news.push(News::Started(id));
            } else if next == gang.layout {
                gang.cancel();
                self.lead(id, Lead::Cancel);
            } else {
                gang.phase = Phase::Resizing(next.clone(), next.len());
                self.call(now, id, &next);
                self.lead(id, Lead::Resize(next));
            }
        }
    }

    /// Learns how a task scales from its ranks' latest reports, if all are of its present size.
    fn measure(&mut self, id: TaskId, index: usize) {
        let Some(gang) = self.gangs.get_mut(&id) else { return };
        let (ranks, tenant) = (&gang.layout[index], &mut gang.tenants[index]);
        let paces = ranks.iter().map(|it| self.seats[*it as usize].paces);
        if paces.clone().flatten().all(|it| it.size == size(ranks)) {
            let [elapsed, mpi] = [|it: Times| it.elapsed, |it: Times| it.mpi]
                .map(|part| paces.clone().map(|[new, old]| part(new) - part(old)).sum::<Nanos>());
            let leader = &self.seats[ranks[0] as usize];
            let [new, old] = leader.paces;
            let (efficiency, step) = (
                1.0 - mpi.share_of(elapsed).min(1.0),
                Nanos((new.elapsed - old.elapsed).0 / new.calls.saturating_sub(old.calls).max(1)),
            );
            tenant.scaling.note(size(ranks), efficiency, step);
            tenant.step = Some(step);
            leader.link.send(&ToRank::Lead(id, Lead::Efficiency(efficiency)));
        }
    }

    fn leave(
        &mut self,
        now: Nanos,
        rank: u32,
        (id, index): (TaskId, usize),
        free: &mut BTreeSet<u32>,
    ) {
        let Some(gang) = self.gangs.get_mut(&id) else { return };
        // One that was to stay shows that its task ends.
        if gang.coming()[index].contains(&rank) {
            gang.is_fixed = true;
            if gang.cancel() {
                self.lead(id, Lead::Cancel);
            }
        }
        self.seat(now, rank, None);
        free.insert(rank);
        if self.gangs[&id].held.0 == 0 {
            self.accounts.extend(
                self.gangs.remove(&id).into_iter().flat_map(|it| it.tenants).map(|it| it.account),
            );
            self.news.push(News::Finished(id));
        }
    }

    pub(crate) fn has_link(&self, link: usize) -> bool {
        self.by_link.contains_key(&link)
    }

    pub(crate) fn hear(&mut self, now: Nanos, link: usize, heard: Heard, free: &mut BTreeSet<u32>) {
        let rank = self.by_link[&link];
        let message = heard.ok().and_then(|it| serde_json::from_slice(&it).ok());
        let seat = &mut self.seats[rank as usize];
        let Some((gang, (id, index))) =
            seat.post.and_then(|it| Some((self.gangs.get_mut(&it.0)?, it)))
        else {
            return self.news.push(News::Failed(
                None,
                format!("rank {rank} of the pool ended while it was parked"),
            ));
        };
        let own = [&gang.layout[index], &gang.coming()[index]]
            .iter()
            .find_map(|it| it.iter().position(|it| *it == rank));
        let tenant = &mut gang.tenants[index];
        match message.unwrap_or(FromRank::Failed("it crashed, exited or was killed".into())) {
            FromRank::Failed(why) => {
                let who =
                    own.map_or("a rank that was leaving".into(), |it| format!("its rank {it}"));
                self.news.push(News::Failed(
                    Some(id),
                    format!("in {:?}, on {who}: {why}", tenant.account.name),
                ));
            }
            FromRank::Hint(key, value) => drop(tenant.hints.set(&key, &value)),
            FromRank::Pace(times) => {
                seat.paces = [times, seat.paces[0]];
                if own == Some(0) {
                    tenant.adapts = true;
                    self.measure(id, index);
                }
            }
            FromRank::Prepared(round, call) => {
                gang.prepared(now, round, call).into_iter().for_each(|it| self.lead(id, it));
            }
            FromRank::Met(round) => gang.met(round),
            FromRank::Resized(time) => {
                let Phase::Resizing(next, missing) = &mut gang.phase else { return };
                if next[index].len() != gang.layout[index].len() {
                    tenant.account.sizes.push(size(&next[index]));
                    tenant.account.resize_ns.push(time);
                    self.news.push(News::Resized(tenant.account.name.clone(), size(&next[index])));
                }
                *missing -= 1;
                if *missing == 0 {
                    (gang.layout, gang.phase) = (std::mem::take(next), Phase::Steady);
                }
            }
            FromRank::Left(times) => {
                tenant.account.add(times);
                self.leave(now, rank, (id, index), free);
            }
            FromRank::Hello { .. } => {}
        }
    }

    pub(crate) fn quit(&self) {
        self.seats.iter().for_each(|it| it.link.send(&ToRank::Quit));
    }

    /// Gives where the gangs ran, and each task's times.
    pub(crate) fn end(mut self, now: Nanos) -> (Vec<Stay>, Vec<Account>) {
        // Of a task that has not ended, its ranks' last reports count.
        for seat in &self.seats {
            if let Some((gang, index)) =
                seat.post.and_then(|(id, index)| Some((self.gangs.get_mut(&id)?, index)))
            {
                gang.tenants[index].account.add(seat.paces[0]);
            }
        }
        (0..).take(self.seats.len()).for_each(|rank| self.seat(now, rank, None));
        let open = self.gangs.into_values().filter(Gang::has_started).flat_map(|it| it.tenants);
        self.accounts.extend(open.map(|it| it.account));
        (self.stays, self.accounts)
    }
}
