//! Decides whether guests are out or at home. It has no effects.
//!
//! Out, they cost switches and the ushers' turns, and they hide whether ranks would wait without
//! them. So unless some rank is plainly the busier, they go home for a trial now and then. The
//! ushers end that as soon as they see a rank wait, so it costs a few milliseconds.

use ballast_common::units::Nanos;

/// Guests stay out while ranks give way for this share of their time.
const USED: f64 = 0.04;
/// They come out when ranks wait for this share.
pub const WANTED: f64 = 0.08;
/// Readings that are closer than this say too little.
pub const PERIOD: Nanos = Nanos::millis(80);
/// The time before a change that has been in vain doubles up to so many times.
const MOST_DOUBLINGS: u32 = 7;

/// What a period showed of a rank.
#[derive(Clone, Copy, Default)]
pub struct Period {
    /// Its length.
    pub elapsed: Nanos,
    /// Time in MPI.
    pub waited: Nanos,
    /// The part of that off the CPU.
    pub gave_way: Nanos,
    /// Whether it did clearly more work than its own CPUs could have.
    pub outgrown: bool,
}

impl Period {
    /// That of ranks that have had these.
    pub fn mean(periods: &[Self]) -> Self {
        let mean = |time: fn(&Self) -> Nanos| {
            periods.iter().map(time).sum::<Nanos>().scaled(1.0 / periods.len() as f64)
        };
        let outgrown = periods.iter().any(|it| it.outgrown);
        Self {
            elapsed: mean(|it| it.elapsed),
            waited: mean(|it| it.waited),
            gave_way: mean(|it| it.gave_way),
            outgrown,
        }
    }
}

/// Where the guests are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// At home, with the ushers watching for waits.
    #[default]
    Trial,
    /// On other ranks' CPUs.
    Out,
    /// At home.
    Home,
}

/// One world's gate.
#[derive(Default)]
pub struct Gate {
    /// Where the guests are.
    pub phase: Phase,
    seen: Period,
    /// How many trials in a row have sent them out again.
    failed_trials: u32,
    /// How many outings in a row were of no use.
    vain_outings: u32,
}

impl Gate {
    fn enter(&mut self, phase: Phase) {
        (self.phase, self.seen) = (phase, Period::default());
    }

    /// A rank was seen to wait during a trial.
    pub fn open(&mut self) {
        self.enter(Phase::Out);
    }

    /// Takes in a period.
    pub fn pass(&mut self, period: Period) {
        let seen = &mut self.seen;
        seen.elapsed += period.elapsed;
        seen.waited += period.waited;
        seen.gave_way += period.gave_way;
        let has_lasted =
            |doublings: u32| seen.elapsed >= Nanos(PERIOD.0 << doublings.min(MOST_DOUBLINGS));
        match self.phase {
            Phase::Out if period.outgrown => {
                self.vain_outings = 0;
                self.enter(Phase::Out);
            }
            Phase::Out if period.gave_way.share_of(period.elapsed) < USED => {
                self.vain_outings += 1;
                self.enter(Phase::Home);
            }
            Phase::Out if has_lasted(2 * self.failed_trials) => {
                (self.failed_trials, self.vain_outings) = (self.failed_trials + 1, 0);
                self.enter(Phase::Trial);
            }
            Phase::Trial => {
                self.failed_trials = 0;
                self.enter(Phase::Home);
            }
            Phase::Home if has_lasted(self.vain_outings) => {
                let is_wanted = seen.waited.share_of(seen.elapsed) >= WANTED;
                self.enter(if is_wanted { Phase::Out } else { Phase::Home });
            }
            Phase::Out | Phase::Home => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 1,000 periods guests are out, and how many trials there are, if ranks wait at
    /// home and give way when guests are out for so many percent.
    fn run(percents: impl Fn(u32) -> [u64; 2]) -> (u32, u32) {
        let (mut gate, mut out, mut trials) = (Gate::default(), 0, 0);
        for period in 0..1000 {
            let ([waited, gave_way], elapsed) =
                (percents(period).map(Nanos::millis), Nanos::millis(100));
            trials += u32::from(gate.phase == Phase::Trial);
            if gate.phase == Phase::Trial && waited.share_of(elapsed) > WANTED {
                gate.open();
            }
            out += u32::from(gate.phase == Phase::Out);
            gate.pass(Period { elapsed, waited, gave_way, outgrown: false });
        }
        (out, trials)
    }

    #[test]
    fn guests_are_out_only_while_that_is_of_use() {
        assert_eq!(
            run(|_| [2, 30]),
            (0, 1),
            "ranks that give way to one another need not have waited"
        );
        assert!(matches!(run(|_| [40, 35]), (1000, ..20)));
        assert!(run(|_| [50, 0]).0 < 20, "all ranks wait at once");
        assert!(matches!(run(|period| if period < 500 { [2, 1] } else { [40, 35] }).0, 495..=500));
        assert!(matches!(run(|period| if period < 500 { [40, 35] } else { [2, 30] }).0, 500..=610));
    }
}
