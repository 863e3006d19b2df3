//! The agent's configuration: one TOML file, which may be absent. `docs/agent.md` lists the keys.

use crate::{record::store::Bounds, report::words::plain, text_of};
use anyhow::{Context, Result, anyhow, ensure};
use ballast_common::wire::{DEFAULT_SOCKET, Permission};
use nix::unistd::{self, Group, Uid, User};
use serde::Deserialize;
use std::{
    ffi::CString,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

const DEFAULT_PATH: &str = "/etc/ballast/agent.toml";
const MAX_BYTES: u64 = 1 << 20;

/// A whole number from `LOW` to `HIGH`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct Within<const LOW: u32, const HIGH: u32>(pub u32);

impl<const LOW: u32, const HIGH: u32> TryFrom<i64> for Within<LOW, HIGH> {
    type Error = String;
    fn try_from(value: i64) -> Result<Self, String> {
        let inside = u32::try_from(value).ok().filter(|value| (LOW..=HIGH).contains(value));
        inside.map(Self).ok_or_else(|| format!("{value} is not between {LOW} and {HIGH}"))
    }
}

/// A small percentage.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Percent(pub f64);

impl TryFrom<f64> for Percent {
    type Error = String;
    fn try_from(value: f64) -> Result<Self, String> {
        (0.01..=5.0)
            .contains(&value)
            .then_some(Self(value))
            .ok_or_else(|| format!("{value} is not between 0.01 and 5"))
    }
}

/// A group that exists.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct GroupName(String);

impl TryFrom<String> for GroupName {
    type Error = String;
    fn try_from(name: String) -> Result<Self, String> {
        // A directory service that is down is no fault of the file.
        match Group::from_name(&name) {
            Ok(None) => Err(format!("there is no group {name:?}")),
            _ => Ok(Self(name)),
        }
    }
}

/// The secret that a scraper must show, read from the file that the configuration names.
#[derive(Clone, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct Token(pub String);

impl TryFrom<PathBuf> for Token {
    type Error = String;
    fn try_from(path: PathBuf) -> Result<Self, String> {
        let read = text_of(&path, MAX_BYTES).and_then(|text| {
            ensure!(!text.trim().is_empty(), "it is empty");
            Ok(Self(text.trim().to_owned()))
        });
        read.map_err(|error| format!("cannot read the token in {}: {error:#}", path.display()))
    }
}

/// The whole file.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where /metrics is served.
    pub listen: SocketAddr,
    /// Where clients connect.
    pub socket: PathBuf,
    /// Where records are kept.
    pub state_dir: PathBuf,
    /// How much of a job's time samples may take, unless it is under `ballast run`.
    pub sampling_percent: Percent,
    /// What /metrics shows.
    pub metrics: Metrics,
    store: Limits,
    allow: Allow,
}

impl Default for Config {
    fn default() -> Self {
        let (metrics, store, allow) = Default::default();
        Self {
            listen: ([127, 0, 0, 1], 9756).into(),
            socket: DEFAULT_SOCKET.into(),
            state_dir: "/var/lib/ballast".into(),
            sampling_percent: Percent(0.12),
            metrics,
            store,
            allow,
        }
    }
}

/// The table `[metrics]`.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    /// Whether each rank has series of its own.
    pub ranks: bool,
    /// How long a finished job stays.
    pub keep_finished_seconds: Within<1, 3600>,
    /// The bearer token.
    pub token_file: Option<Token>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { ranks: false, keep_finished_seconds: Within(180), token_file: None }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    max_mebibytes: Within<1, { u32::MAX }>,
    max_days: Within<1, 36_500>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_mebibytes: Within(1024), max_days: Within(30) }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Allow {
    probes: Vec<GroupName>,
    steering: Vec<GroupName>,
    sharing: Vec<GroupName>,
    sched_ext: Vec<GroupName>,
}

impl Config {
    /// How much the store may hold.
    pub fn bounds(&self) -> Bounds {
        let Limits { max_mebibytes, max_days } = self.store;
        Bounds {
            bytes: u64::from(max_mebibytes.0) << 20,
            age: Duration::from_hours(24 * u64::from(max_days.0)),
        }
    }

    /// What a user may have the agent do. This asks the system's user database, and may block.
    pub fn permissions(&self, uid: u32) -> Vec<Permission> {
        let groups = User::from_uid(Uid::from_raw(uid))
            .ok()
            .flatten()
            .and_then(|user| unistd::getgrouplist(&CString::new(user.name).ok()?, user.gid).ok());
        let is_member = |name: &GroupName| {
            let group = Group::from_name(&name.0).ok().flatten();
            group.zip(groups.as_ref()).is_some_and(|(group, groups)| groups.contains(&group.gid))
        };
        let Allow { probes, steering, sharing, sched_ext } = &self.allow;
        let all = [
            (Permission::Probes, probes),
            (Permission::Steering, steering),
            (Permission::Sharing, sharing),
            (Permission::SchedExt, sched_ext),
        ];
        all.into_iter()
            .filter(|(_, names)| uid == 0 || names.iter().any(is_member))
            .map(|(it, _)| it)
            .collect()
    }

    /// Decides whether a user may have the agent do `action`, and logs who asked and the answer.
    pub fn authorize(&self, uid: u32, permission: Permission, action: &str) -> bool {
        let allowed = uid == 0 || self.permissions(uid).contains(&permission);
        // The user chooses some of its words.
        tracing::info!(uid, ?permission, allowed, "{}", plain(action, 300));
        allowed
    }

    fn parse(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error| {
            let before =
                &text[..error.span().map_or(0, |span| text.floor_char_boundary(span.start))];
            anyhow!(
                "line {}: {}",
                before.matches('\n').count() + 1,
                error.message().trim().replace('\n', ", ")
            )
        })
    }
}

/// The file that the configuration comes from.
pub struct Source {
    /// `None` for the default file, which need not exist.
    given: Option<PathBuf>,
    loaded: Option<SystemTime>,
}

impl Source {
    /// The file at `given`, or else the default one.
    pub fn new(given: Option<PathBuf>) -> Self {
        Self { given, loaded: None }
    }

    fn path(&self) -> &Path {
        self.given.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
    }

    fn modified(&self) -> Option<SystemTime> {
        fs::metadata(self.path()).and_then(|file| file.modified()).ok()
    }

    /// Whether the file has been written, made or deleted since it was last loaded.
    pub fn has_changed(&self) -> bool {
        self.modified() != self.loaded
    }

    /// Reads the file.
    pub fn load(&mut self) -> Result<Config> {
        self.loaded = self.modified();
        if self.given.is_none() && self.path().try_exists().is_ok_and(|exists| !exists) {
            return Ok(Config::default());
        }
        let config = text_of(self.path(), MAX_BYTES).and_then(|text| Config::parse(&text));
        config.with_context(|| self.path().display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("\nlisten = 'nowhere'", "line 2: invalid socket address"),
            ("[metrics]\n# é\nrank = true", "line 3: unknown field `rank`"),
            ("sampling_percent = nan", "line 1: NaN is not between 0.01 and 5"),
            ("[store]\nmax_days = 0", "line 2: 0 is not between 1 and 36500"),
            (
                "[allow]\nprobes = ['root',\n 'no-such-group']",
                "there is no group \"no-such-group\"",
            ),
            (
                "[metrics]\ntoken_file = '/dev/null'",
                "line 2: cannot read the token in /dev/null: it is empty",
            ),
            ("[store]\nmax_days = ", "line 2: "),
        ] {
            let error = Config::parse(text).err().unwrap().to_string();
            assert!(error.starts_with("line ") && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn the_packaged_file_states_the_defaults_and_allows_only_root() {
        let packaged = include_str!("../../package/agent.toml");
        let stated = packaged.lines().filter_map(|line| {
            line.strip_prefix('#').map_or(Some(line), |it| (!it.starts_with(' ')).then_some(it))
        });
        let stated: Vec<_> = stated.filter(|line| !line.starts_with("token_file")).collect();
        let facts = |it: Config| {
            format!(
                "{:?}",
                (
                    it.listen,
                    &it.socket,
                    &it.state_dir,
                    it.sampling_percent,
                    it.metrics.ranks,
                    it.metrics.keep_finished_seconds,
                    it.bounds()
                )
            )
        };
        assert!(stated.iter().any(|line| line.starts_with("max_days")));
        assert_eq!(facts(Config::parse(&stated.join("\n")).unwrap()), facts(Config::default()));
        let config = Config::parse(packaged).unwrap();
        assert_eq!((config.permissions(0).len(), config.permissions(65534).len()), (4, 0));
    }

    #[test]
    fn a_group_grants_only_what_it_is_listed_for() {
        let nobody = User::from_name("nobody").unwrap().unwrap();
        let group = Group::from_gid(nobody.gid).unwrap().unwrap().name;
        let config =
            Config::parse(&format!("[allow]\nsteering = ['{group}']\nprobes = ['root']")).unwrap();
        assert_eq!(config.permissions(nobody.uid.as_raw()), [Permission::Steering]);
    }
}
