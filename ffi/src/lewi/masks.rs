//! DLB's lending calls, for programs that know their CPUs.

use super::steps::Outcome;
use crate::{
    code::{Answer, Code},
    instance::{Instance, Policy},
    team,
};
use ballast_common::{cpus::CpuSet, units::Cpu};
use itertools::Itertools;

/// The verb of a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Lend,
    Reclaim,
    Acquire,
    Borrow,
    Return,
    Check,
}

/// The CPUs that it is about.
#[derive(Clone, Copy)]
pub(crate) enum Which<'a> {
    All,
    /// So many, within a mask if there is one.
    Some(i32, Option<&'a CpuSet>),
    Mask(&'a CpuSet),
}

impl Instance {
    /// Tells the program what it has gained and lost.
    pub(super) fn tell(&'static self, gained: &CpuSet, lost: &CpuSet) {
        if self.policy == Policy::Counts {
            return self.tell_count();
        }
        for (cpus, is_gained) in [(gained, true), (lost, false)] {
            cpus.iter()
                .filter(|_| self.is_async)
                .for_each(|cpu| _ = self.lending.told.put(cpu, is_gained));
            self.callbacks.tell(cpus, is_gained);
        }
        if !gained.is_empty() || !lost.is_empty() {
            team::follow(self);
        }
    }

    /// Takes a step on each of `cpus`, and then tells the program.
    pub(super) fn change(
        &'static self,
        cpus: impl Iterator<Item = Cpu>,
        step: impl Fn(Cpu) -> Outcome,
    ) -> Code {
        self.change_some(cpus, usize::MAX, step).0
    }

    /// The same, until `count` have been gained. Gives how many were.
    pub(super) fn change_some(
        &'static self,
        cpus: impl Iterator<Item = Cpu>,
        count: usize,
        step: impl Fn(Cpu) -> Outcome,
    ) -> (Code, usize) {
        let (mut all, mut gains, mut changes) = (Code::NO_UPDATE, 0, <[CpuSet; 2]>::default());
        let _telling = self.telling();
        for cpu in cpus {
            if gains == count {
                break;
            }
            let (code, change) = step(cpu);
            all = all.and(code);
            if let Some(is_gained) = change {
                changes[usize::from(is_gained)].extend([cpu]);
                gains += usize::from(is_gained);
            }
        }
        self.tell(&changes[1], &changes[0]);
        (all, gains)
    }

    /// A call about one CPU.
    #[inline]
    pub(crate) fn act_on(&'static self, action: Action, cpu: i32) -> Answer {
        if self.lender()?.policy == Policy::Counts {
            return Err(Code::NO_POLICY);
        }
        let cpu = u32::try_from(cpu).ok().map(Cpu).filter(|it| self.lending.all.contains(*it));
        let (cpu, _telling) = (cpu.ok_or(Code::DENIED)?, self.telling());
        let (code, change) = match action {
            Action::Lend => self.offer(cpu, true),
            Action::Reclaim => self.reclaim(cpu),
            Action::Acquire => self.acquire(cpu),
            Action::Borrow => self.borrow(cpu),
            Action::Return if self.is_async => return Err(Code::INCOMPATIBLE),
            Action::Return if !self.uses(cpu) => return Err(Code::DENIED),
            Action::Return => self.give_back(cpu),
            Action::Check => (self.check(cpu), None),
        };
        if let Some(is_gained) = change {
            if self.is_async {
                self.lending.told.put(cpu, is_gained);
            }
            self.callbacks.tell_one(cpu, is_gained);
        }
        if self.leads_team {
            team::follow(self);
        }
        Ok(code)
    }

    /// A call about any number of CPUs.
    pub(crate) fn act(&'static self, action: Action, which: Which) -> Answer {
        if self.lender()?.policy == Policy::Counts {
            return self.act_by_count(action, which);
        }
        let (count, mask) = match which {
            Which::All => (None, None),
            Which::Some(count, mask) => (Some(usize::try_from(count).unwrap_or(0)), mask),
            Which::Mask(mask) => (None, Some(mask)),
        };
        let is_meant = |cpu: &Cpu| mask.is_none_or(|it| it.contains(*cpu));
        let cpus = self.known().filter(is_meant);
        Ok(match (action, which) {
            (Action::Lend, Which::Some(..)) | (Action::Check, _) => Code::NO_POLICY,
            (Action::Lend, _) => {
                self.change(cpus, |cpu| self.offer(cpu, true));
                team::follow(self);
                Code::SUCCESS
            }
            (Action::Reclaim, _) => {
                // Another's CPU is refused only if it could be taken for one that this has lent.
                let is_lent = |cpu: &Cpu| {
                    self.words.word(*cpu).is_lent() || self.words.word(*cpu).guest().is_some()
                };
                let cpus = cpus.filter(|cpu| self.owns(*cpu) || mask.is_some() && is_lent(cpu));
                self.change_some(cpus, count.unwrap_or(usize::MAX), |cpu| self.reclaim(cpu)).0
            }
            (Action::Return, _) if self.is_async => Code::INCOMPATIBLE,
            (Action::Return, _) => self.change(cpus, |cpu| self.give_back(cpu)),
            (Action::Acquire, Which::Some(0, None)) => {
                self.withdraw_requests();
                Code::SUCCESS
            }
            (Action::Acquire | Action::Borrow, _) => {
                // Within a mask, none means all.
                let count = count.filter(|_| !matches!(which, Which::Some(0, Some(_))));
                self.gather(
                    &self.order().iter().copied().filter(is_meant).collect_vec(),
                    count,
                    action == Action::Acquire,
                )
            }
        })
    }

    /// Takes `count` of `cpus`, or all that it can. One that `insists` takes back its own from their
    /// guests, and asks for what it then lacks.
    pub(super) fn gather(&'static self, cpus: &[Cpu], count: Option<usize>, insists: bool) -> Code {
        // A team that the library leads has nobody else to return its CPUs.
        let tidies = (team::is_led(self) || self.policy == Policy::Counts) && !self.is_async;
        let returned = if tidies {
            self.known().filter(|cpu| self.give_back(*cpu).1.is_some()).count()
        } else {
            0
        };
        let most = count.unwrap_or(usize::MAX).min(self.room());
        let is_taken = |cpu: &Cpu| self.owns(*cpu) && self.words.word(*cpu).guest().is_some();
        let own = cpus.iter().copied().filter(|cpu| self.owns(*cpu));
        let (occupied, idle): (Vec<_>, Vec<_>) = own.partition(is_taken);
        let others = cpus.iter().copied().filter(|cpu| !self.owns(*cpu));
        let cpus_in_turn =
            idle.into_iter().chain(occupied.into_iter().filter(|_| insists)).chain(others.clone());
        let (code, gains) = self.change_some(cpus_in_turn, most, |cpu| {
            match if insists && self.owns(cpu) { self.reclaim(cpu) } else { self.borrow(cpu) } {
                (_, None) => (Code::NO_UPDATE, None),
                gain => gain,
            }
        });
        if returned > 0 {
            team::follow(self);
        }
        let code = code.and(Code::done(returned > 0));
        match count {
            _ if !insists || !self.is_async || gains == most => code,
            Some(_) => code.and(self.ask_among(cpus, most - gains)),
            None => others
                .filter(|cpu| !self.uses(*cpu))
                .fold(code, |code, cpu| code.and(self.ask_for(cpu))),
        }
    }
}
