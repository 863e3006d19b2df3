//! The energy of the node's processors and memory, from the kernel's powercap counters.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// Names another directory, as where a container has the host's.
const VARIABLE: &str = "BALLAST_POWERCAP";
/// A counter wraps after minutes at the soonest.
const PERIOD: Duration = Duration::from_secs(5);

struct Zone {
    counter: PathBuf,
    range_uj: u64,
    last_uj: u64,
}

pub(crate) struct Meter {
    zones: Vec<Zone>,
    /// There is none if a counter could not be read.
    total_uj: Option<u64>,
    read_at: Instant,
    is_counting: bool,
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Meter {
    pub(crate) fn find() -> Self {
        Self::within(Path::new(&std::env::var_os(VARIABLE).unwrap_or("/sys/class/powercap".into())))
    }

    /// Other zones, and those of `intel-rapl-mmio`, count the same energy again. AMD's have these
    /// names too. Documentation/power/powercap/powercap.rst
    fn within(directory: &Path) -> Self {
        let is_wanted = |path: &PathBuf| {
            path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"intel-rapl:"))
                && fs::read_to_string(path.join("name"))
                    .is_ok_and(|it| it.starts_with("package") || it.trim() == "dram")
        };
        let zone = |path: PathBuf| {
            let counter = path.join("energy_uj");
            Some(Zone {
                last_uj: number(&counter)?,
                range_uj: number(&path.join("max_energy_range_uj"))?,
                counter,
            })
        };
        let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path());
        let zones =
            paths.filter(is_wanted).map(zone).collect::<Option<Vec<_>>>().unwrap_or_default();
        Self {
            total_uj: (!zones.is_empty()).then_some(0),
            zones,
            read_at: Instant::now(),
            is_counting: false,
        }
    }

    /// To be called every few seconds. Energy counts from now on only if there is work.
    pub(crate) fn read(&mut self, is_working: bool) {
        if is_working == self.is_counting && self.read_at.elapsed() < PERIOD {
            return;
        }
        for zone in &mut self.zones {
            let used = number(&zone.counter).map(|now| {
                let last = std::mem::replace(&mut zone.last_uj, now);
                now.checked_sub(last)
                    .unwrap_or(now.saturating_add(zone.range_uj.saturating_sub(last)))
            });
            let counted = used.map(|it| if self.is_counting { it } else { 0 });
            self.total_uj =
                self.total_uj.zip(counted).map(|(total, more)| total.saturating_add(more));
        }
        (self.read_at, self.is_counting) = (Instant::now(), is_working);
    }

    /// In joules.
    pub(crate) fn total(mut self) -> Option<f64> {
        self.read(false);
        self.total_uj.map(|it| it as f64 / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_and_memory_count_once_and_across_a_wrap() {
        let root = tempfile::tempdir().unwrap();
        let zones = [
            ("intel-rapl:0", "package-0"),
            ("intel-rapl:0:0", "core"),
            ("intel-rapl:0:1", "dram"),
            ("intel-rapl-mmio:0", "package-0"),
        ];
        let set = |counts: [u64; 4]| {
            for ((zone, name), count) in zones.iter().zip(counts) {
                fs::create_dir_all(root.path().join(zone)).unwrap();
                for (file, text) in [
                    ("name", (*name).into()),
                    ("energy_uj", count.to_string()),
                    ("max_energy_range_uj", "9000000".into()),
                ] {
                    fs::write(root.path().join(zone).join(file), text + "\n").unwrap();
                }
            }
        };
        assert_eq!(Meter::within(root.path()).total(), None);
        set([0; 4]);
        let mut meter = Meter::within(root.path());
        set([8_000_000, 0, 1_000_000, 0]);
        meter.read(true);
        set([2_000_000, 5_000_000, 1_500_000, 3_000_000]);
        assert_eq!(meter.total(), Some(3.5));
    }
}
