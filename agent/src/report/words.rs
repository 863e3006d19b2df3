//! Numbers and users' text, as people read them.

pub use ballast_common::words::{count, plain};

use crate::record::{Rank, Record};
use ballast_common::{activity::Split, units::Nanos};
use itertools::Itertools;
use nix::sys::signal::Signal;

/// A time, to three or four digits.
pub fn time(time: Nanos) -> String {
    match time.seconds() {
        0.0 => "0".into(),
        seconds @ ..0.001 => format!("{:.0} µs", seconds * 1e6),
        seconds @ ..1.0 => format!("{:.1} ms", seconds * 1e3),
        seconds @ ..100.0 => format!("{seconds:.2} s"),
        seconds @ ..10_000.0 => format!("{seconds:.0} s"),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}

/// An amount of data, in powers of 1,024.
pub fn bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
    format!("{:.*} {unit}", power.min(1), bytes as f64 / (1_u64 << (10 * power)) as f64)
}

/// A share, as a percentage.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// An efficiency's error in percentage points, if that shows.
pub fn error(error: f64) -> Option<String> {
    (error >= 0.0005).then(|| format!("±{:.1}", error * 100.0))
}

/// One of three marks, for an efficiency that is good, fair or poor.
pub fn graded<T>(share: f64, [good, fair, poor]: [T; 3]) -> T {
    match share {
        0.8.. => good,
        0.6.. => fair,
        _ => poor,
    }
}

/// A job's command, as a shell would take it.
pub fn command(record: &Record) -> String {
    record.command.iter().map(|word| shlex::try_quote(word).unwrap_or(word.into())).join(" ")
}

/// So many of `of` steps as `share` stands for.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "a share of a small number"
)]
pub fn steps(share: f64, of: usize) -> usize {
    (share.clamp(0.0, 1.0) * of as f64).round() as usize
}

/// The useful, runtime, MPI and unknown parts of a bar that is `width` characters long.
pub fn bar(split: Split, width: usize) -> [String; 4] {
    let cells = |time: Nanos| steps(time.share_of(split.total()), width);
    let [useful, outside, classified] =
        [split.useful_ns, split.classified() - split.mpi_ns, split.classified()].map(cells);
    let outside = outside.max(useful);
    [("█", useful), ("▒", outside - useful), ("░", classified - outside), ("?", width - classified)]
        .map(|(c, n)| c.repeat(n))
}

/// "SIGKILL", or "signal 40" for one that has no name.
pub fn signal(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |it| it.to_string())
}

/// "rank 3", or the node where that is all that is known.
pub fn who(rank: &Rank) -> String {
    rank.group.map_or_else(|| format!("rank {}", rank.rank), |_| plain(&rank.host, 40))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_their_digits_at_any_size() {
        let times =
            [0, 12_000, 45_600_000, 7_891_000_000, 604_800_000_000_000].map(|ns| time(Nanos(ns)));
        assert_eq!(times, ["0", "12 µs", "45.6 ms", "7.89 s", "168.0 h"]);
        assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0 B", "1023 B", "1.5 KiB", "16.0 EiB"]);
    }
}
