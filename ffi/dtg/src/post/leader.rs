//! What a task's first rank hears from the runner, in `dtg_task_adapt`.

use crate::line::Line;
use anyhow::Result;
use ballast_common::pool::{FromRank, Layout, Lead, ToRank};
use std::time::{Duration, Instant};

/// It looks for word no more often than this, since looking costs more than a broadcast.
const REST: Duration = Duration::from_micros(200);

pub(super) struct Leader {
    /// The latest that it has been told, or not a number.
    pub(super) efficiency: f64,
    /// The call in which it is to wait for word, and the round in which it has yet to say that it is there.
    halt: Option<(u64, Option<u32>)>,
    next_look: Instant,
}

impl Leader {
    pub(super) fn new() -> Self {
        Self { efficiency: f64::NAN, halt: None, next_look: Instant::now() }
    }

    /// The layout to change to in this `call`, if there is one.
    #[inline]
    pub(super) fn hear(
        &mut self,
        line: &Line,
        gang: usize,
        call: u64,
        now: Instant,
    ) -> Result<Option<Layout>> {
        if self.halt.is_none() && now < self.next_look {
            return Ok(None);
        }
        self.next_look = now + REST;
        loop {
            let halt = self.halt.as_mut().filter(|it| it.0 <= call);
            let waits = halt.is_some();
            if let Some(round) = halt.and_then(|it| it.1.take()) {
                line.send(&FromRank::Met(round))?;
            }
            let Some(message) = line.receive(waits)? else { return Ok(None) };
            let ToRank::Lead(whose, lead) = message else { continue };
            match lead {
                _ if whose != gang => {}
                Lead::Efficiency(share) => self.efficiency = share,
                Lead::Prepare(round) => {
                    line.send(&FromRank::Prepared(round, call))?;
                    self.halt = Some((call + 1, None));
                }
                Lead::Meet(round, call) => self.halt = Some((call, Some(round))),
                Lead::Cancel => self.halt = None,
                Lead::Resize(layout) => {
                    self.halt = None;
                    return Ok(Some(layout));
                }
            }
        }
    }
}
