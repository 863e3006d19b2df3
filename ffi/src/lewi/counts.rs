//! DLB's lending calls, for programs that know only how many threads they have.

use super::{Action, Which};
use crate::{
    code::{Answer, Code},
    instance::Instance,
    team,
};
use ballast_common::units::Cpu;
use std::sync::atomic::Ordering::Relaxed;

impl Instance {
    /// Tells the program how many threads to use, if that has changed.
    pub(super) fn tell_count(&'static self) {
        let count = u32::try_from(self.held().len()).unwrap_or(1);
        if self.lending.threads.swap(count, Relaxed) != count {
            self.callbacks.set_threads(count.max(1));
        }
        team::follow(self);
    }

    pub(super) fn act_by_count(&'static self, action: Action, which: Which) -> Answer {
        let count = match which {
            Which::All => None,
            Which::Some(count, None) => Some(count),
            Which::Some(..) | Which::Mask(_) => return Err(Code::NO_POLICY),
        };
        let (held, number) = (self.held().len(), count.map(|it| usize::try_from(it).unwrap_or(0)));
        Ok(match (action, count) {
            (Action::Lend, None) => Code::done(self.lend_all_but(1) || !self.is_async),
            (Action::Lend, Some(count)) if self.is_async => {
                match number.filter(|it| count >= 0 && *it <= held) {
                    Some(number) => Code::done(number > 0 && self.lend_all_but(held - number)),
                    None => Code::DENIED,
                }
            }
            (Action::Reclaim, None) if self.is_async => {
                let code = self.change(self.owned().iter(), |cpu| self.reclaim(cpu));
                self.resume_requests();
                Code::done(code != Code::NO_UPDATE)
            }
            (Action::Reclaim, None) => {
                self.return_from_call();
                Code::SUCCESS
            }
            (Action::Acquire, Some(0)) if self.is_async => {
                self.withdraw_requests();
                self.lending.shelved.store(0, Relaxed);
                Code::SUCCESS
            }
            (Action::Acquire, Some(1..)) if self.is_async => {
                let shelved = self.lending.shelved.swap(0, Relaxed) as usize;
                self.take_tokens(number.map(|it| it + shelved), true)
            }
            (Action::Borrow, _) => self.take_tokens(number, false),
            _ => Code::NO_POLICY,
        })
    }

    fn take_tokens(&'static self, count: Option<usize>, insists: bool) -> Code {
        let (order, tokens) =
            (self.order(), self.known().filter(|it| it.0 >= crate::system::MASK_CPUS));
        let all: Vec<Cpu> = order.iter().copied().chain(tokens).collect();
        match self.gather(&all, count, insists) {
            // Its own tokens are its own again at once, whoever had them.
            Code::NOTED if self.slot.wanted_count.load(Relaxed) == 0 => Code::SUCCESS,
            code => code,
        }
    }

    /// Says whether it had more than `keep`.
    pub(super) fn lend_all_but(&'static self, keep: usize) -> bool {
        self.shelve_requests();
        self.change(self.own_first().skip(keep), |cpu| self.lend(cpu)) == Code::SUCCESS
    }

    /// Has just the threads that it started with.
    pub(super) fn go_home(&'static self) {
        self.shelve_requests();
        self.change(
            self.known(),
            |cpu| if self.owns(cpu) { self.reclaim(cpu) } else { self.shed(cpu) },
        );
    }

    pub(super) fn return_from_call(&'static self) {
        self.go_home();
        self.resume_requests();
        if self.tuning.is_greedy.load(Relaxed) {
            self.take_tokens(None, false);
        }
    }

    fn shelve_requests(&self) {
        if self.is_async {
            self.lending.shelved.fetch_add(self.slot.wanted_count.swap(0, Relaxed), Relaxed);
        }
    }

    pub(super) fn resume_requests(&'static self) {
        if self.is_async
            && let count @ 1.. = self.lending.shelved.swap(0, Relaxed)
        {
            self.take_tokens(Some(count as usize), true);
        }
    }
}
