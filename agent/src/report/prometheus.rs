//! Gets a job's record back from Prometheus: the last value of each of its series, on every node.
//! Ranks come added up by node.

use super::series::{self as s, Series};
use crate::record::{
    Edge, FunctionTime, Group, Lending, Modules, Rank, Record, Steering, Thread, Window, World,
    modules::{
        Section,
        catalogue::{GPU, OPEN_MP},
    },
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{
    activity::Split,
    units::{Nanos, RankId},
};
use itertools::Itertools;
use serde::Deserialize;
use std::{collections::BTreeMap, time::Duration};
use ureq::tls::{RootCerts, TlsConfig};

const LOOKBACK: &str = "90d";
const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Answer {
    data: Option<Data>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Sample>,
}

#[derive(Deserialize)]
struct Sample {
    metric: BTreeMap<String, String>,
    value: (f64, String),
}

impl Sample {
    fn label(&self, name: &str) -> &str {
        self.metric.get(name).map_or("", String::as_str)
    }

    fn number(&self) -> f64 {
        // Prometheus also has `NaN` and `+Inf`, which a record cannot hold.
        self.value.1.parse().ok().filter(|it: &f64| it.is_finite()).unwrap_or(0.0)
    }
}

/// The record of `job`, which may have `USER:` in front, from the Prometheus at `url`.
pub fn fetch(url: &str, job: &str) -> Result<Record> {
    let (user, id) = crate::record::user_and_job(job);
    // JSON's strings are PromQL's too.
    let matchers = [("job_id", Some(id)), ("user", user)].into_iter();
    let matchers = matchers
        .filter_map(|(label, value)| Some(format!("{label}={}", serde_json::json!(value?))))
        .join(",");
    let query =
        format!(r#"last_over_time({{__name__=~"ballast_(world|job)_.+",{matchers}}}[{LOOKBACK}])"#);
    let ask = || {
        let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = ureq::Agent::config_builder()
            .tls_config(roots)
            .timeout_global(Some(Duration::from_mins(1)))
            .http_status_as_error(false);
        let request =
            config.build().new_agent().get(format!("{}/api/v1/query", url.trim_end_matches('/')));
        let mut response = request.query("query", &query).call()?;
        let body = response.body_mut().with_config().limit(MAX_BYTES).read_to_vec()?;
        match serde_json::from_slice(&body) {
            Ok(Answer { data: Some(data), .. }) => Ok(data.result),
            Ok(Answer { error: Some(error), .. }) => bail!("{error}"),
            _ => bail!(
                "its answer, with status {}, is not that of Prometheus's query API",
                response.status()
            ),
        }
    };
    let samples = ask().with_context(|| format!("cannot query Prometheus at {url}"))?;
    ensure!(
        !samples.is_empty(),
        "Prometheus at {url} has nothing on job {job} from the last {LOOKBACK}"
    );
    let users = samples.iter().map(|sample| sample.label("user")).unique().collect_vec();
    ensure!(
        users.len() == 1,
        "users {} each have a job {id}: ask for USER:{id}",
        users.join(" and ")
    );
    Ok(Record { job: Some(id.into()), user: Some(users[0].into()), ..record(&samples) })
}

fn find(samples: &[&Sample], series: Series) -> Option<f64> {
    samples
        .iter()
        .find(|sample| sample.label("__name__") == series.name)
        .map(|sample| sample.number())
}

fn seconds(value: Option<f64>) -> Nanos {
    Nanos::millis(1000).scaled(value.unwrap_or(0.0))
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
fn whole(value: f64) -> u32 {
    value as u32
}

fn record(samples: &[Sample]) -> Record {
    let (mut record, mut worlds) = (Record::default(), BTreeMap::<&str, World>::new());
    let nodes = samples.iter().into_group_map_by(|sample| sample.label("instance"));
    for (instance, samples) in nodes.into_iter().sorted_by_key(|(instance, _)| *instance) {
        let mut by_world = samples.into_iter().into_group_map_by(|sample| sample.label("world"));
        let job = by_world.remove("").unwrap_or_default();
        let host = instance.strip_suffix(":9756").unwrap_or(instance);
        record
            .allocated_cpus
            .extend(find(&job, s::ALLOCATED).map(|cpus| (host.to_owned(), whole(cpus))));
        for (id, samples) in by_world {
            let world =
                worlds.entry(id).or_insert_with(|| World { id: id.into(), ..World::default() });
            world.size = world.size.or(find(&samples, s::SIZE).map(whole));
            let rank = RankId(u32::try_from(world.ranks.len()).unwrap_or(u32::MAX));
            world.ranks.push(Rank { rank, host: host.into(), ..node(&samples, &job) });
        }
    }
    record.worlds =
        worlds.into_values().sorted_by_key(|it| it.ranks[0].window.start_unix_ns).collect();
    record.span_its_ranks();
    record
}

/// One node's ranks of one world. Kinds of call are known for the job, and are shared out by MPI time.
fn node(world: &[&Sample], job: &[&Sample]) -> Rank {
    let time = |series| seconds(find(world, series));
    let idle = [
        ("serial_ns", s::SERIAL),
        ("imbalance_ns", s::IMBALANCE),
        ("scheduling_ns", s::SCHEDULING),
    ];
    let split = Split {
        useful_ns: time(s::USEFUL),
        mpi_ns: time(s::MPI),
        unknown_ns: time(s::UNKNOWN),
        open_mp_ns: idle.iter().map(|it| time(it.1)).sum(),
        offload_ns: time(s::OFFLOAD),
    };
    let sleeping = Split { useful_ns: time(s::ASLEEP).min(split.useful_ns), ..Split::default() };
    let awake = Split { useful_ns: split.useful_ns - sleeping.useful_ns, ..split };
    let runnable = awake.scaled(time(s::PREEMPTED).share_of(awake.total()).min(1.0));
    let by_kind = || job.iter().filter(|sample| sample.label("__name__") == s::BY_KIND.name);
    let all_mpi = seconds(Some(by_kind().map(|sample| sample.number()).sum()));
    let kinds = by_kind().map(|sample| {
        let time_ns = seconds(Some(sample.number())).scaled(split.mpi_ns.share_of(all_mpi));
        (
            format!("({} calls)", sample.label("kind").replace('_', "-")),
            FunctionTime { time_ns, calls: None },
        )
    });
    let ranks = find(world, s::RANKS).map_or(1, whole).max(1);
    let thread = Thread {
        count: ranks.into(),
        on_cpu: awake - runnable,
        runnable,
        sleeping,
        mpi_error_ns: time(s::ERROR),
        borrowed_ns: time(s::BORROWED),
        ..Thread::default()
    };

    let mut modules = Modules::default();
    modules.add_mpi_functions(kinds);
    // The one thread stands for the teams too. The error is that of all kinds of time.
    let team = idle.map(|(name, series)| (name, time(series).0));
    let team = team.into_iter().chain(find(world, s::SERIAL).map(|_| ("threads", 1)));
    let gpu = [("time_ns", split.offload_ns.0)];
    for (name, totals) in [(OPEN_MP.name, team.collect()), (GPU.name, gpu.into_iter().collect())] {
        modules.add(name, &Section { totals, ..Section::default() });
    }

    let is_set = |series| find(job, series).is_some_and(|it| it > 0.0);
    let finalized = find(world, s::FINALIZED);
    // Under lending the times are those of CPUs, of which a rank may have several.
    let lent = find(world, s::LENT).map(|_| time(s::LENT));
    let cpus = find(world, s::OWNED).unwrap_or(ranks.into()).max(1.0);
    let elapsed_ns = split.total().scaled(1.0 / cpus);
    let lending =
        lent.map(|lent_ns| Lending { cpus, lent_ns, lasted_ns: elapsed_ns, ..Lending::default() });
    let start_unix_ns =
        finalized.map_or(seconds(find(job, s::START)), |_| seconds(finalized) - elapsed_ns);
    let start = if is_set(s::PARTIAL) { Edge::Missed } else { Edge::Exact };
    let end = finalized
        .map_or(if is_set(s::RUNNING) { Edge::Open } else { Edge::Missed }, |_| Edge::Exact);
    Rank {
        window: Window { start_unix_ns, elapsed_ns, start, end, ..Window::default() },
        group: Some(Group { ranks, busiest: find(world, s::BUSIEST).unwrap_or(0.0) }),
        steering: lending.map(|_| Steering { lending, ..Steering::default() }),
        modules,
        threads: vec![thread],
        ..Rank::default()
    }
}
