//! A task's stay on a resource while it is under way: how far it should be, and when it is to stop.

use super::model::{GUESS, Task};
use ballast_common::units::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    ByItself,
    WhenTold,
    HasBeenTold,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stint {
    pub(crate) mode: usize,
    /// The checkpoints that it runs between.
    pub(crate) from: u32,
    pub(crate) to: u32,
    pub(crate) start: Nanos,
    /// The last checkpoint that it is known to pass, and when.
    passed: (u32, Nanos),
    stop: Stop,
}

impl Stint {
    pub(super) fn new(
        task: &Task,
        mode: usize,
        [from, to]: [u32; 2],
        start: Nanos,
        by_timer: bool,
    ) -> Self {
        let stop = if by_timer && to < task.checkpoints { Stop::WhenTold } else { Stop::ByItself };
        Self { mode, from, to, start, passed: (from, start + task.modes[mode].cost.init), stop }
    }

    pub(super) fn pass(&mut self, now: Nanos, checkpoint: u32) {
        self.passed = (checkpoint.clamp(self.from, self.to), now);
    }

    pub(super) fn is_last(&self, task: &Task) -> bool {
        self.to == task.checkpoints
    }

    pub(super) fn reaches(&self, task: &Task, checkpoint: u32) -> Nanos {
        self.passed.1 + task.compute(self.mode, checkpoint.saturating_sub(self.passed.0))
    }

    /// When it leaves its resource, if it stops at `checkpoint`.
    pub(super) fn leaves(&self, task: &Task, checkpoint: u32) -> Nanos {
        (self.reaches(task, checkpoint) + task.modes[self.mode].cost.fini)
            .max(self.start + Nanos(1))
    }

    /// The first checkpoint at which it can still stop.
    pub(super) fn next_checkpoint(&self, task: &Task, now: Nanos) -> u32 {
        let behind = task.steps_within(self.mode, now - self.passed.1 - Nanos(1));
        self.passed.0.saturating_add(behind).saturating_add(1).min(self.to)
    }

    /// By which share of its estimate it is overdue.
    pub(super) fn overrun(&self, task: &Task, now: Nanos) -> f64 {
        let end = self.leaves(task, self.to);
        (now - end).share_of(end - self.start)
    }

    /// A task that is overdue is expected to be as late again. Of a guess, time tells nothing.
    pub(super) fn expected_end(&self, task: &Task, checkpoint: u32, now: Nanos) -> Nanos {
        let end = self.leaves(task, checkpoint);
        if task.is_guess { now + GUESS } else { end.max(now + (now - end).max(Nanos(1))) }
    }

    /// Has it stop sooner than it was first asked to.
    pub(super) fn stop_at(&mut self, task: &Task, checkpoint: u32) {
        if checkpoint < task.checkpoints {
            (self.to, self.stop) = (checkpoint, Stop::WhenTold);
        }
    }

    /// When it has to be told to stop.
    pub(super) fn alarm(&self, task: &Task) -> Option<Nanos> {
        (self.stop == Stop::WhenTold).then(|| self.reaches(task, self.to))
    }

    /// Whether it is to be told now. That is so only once.
    pub(super) fn is_due(&mut self, task: &Task, now: Nanos) -> bool {
        let is_due = self.alarm(task).is_some_and(|it| it <= now);
        if is_due {
            self.stop = Stop::HasBeenTold;
        }
        is_due
    }
}
