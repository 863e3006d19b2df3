//! Tries a graph's libraries, starts its pool, and waits until every rank has parked.
//!
//! Libraries are loaded only by `dtg_rank`, as the user.

use crate::{
    cpus::CpuSet,
    tasks::{
        graph::Graph,
        host::{self, Host, Occasion},
        link::{Inbox, Link},
    },
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::{
    pool::{FromRank, Mpi, Trial, VARIABLE},
    units::Pid,
};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, HashMap},
    env, fs,
    io::{Read, Seek},
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process::Command,
};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

/// So many connections beyond the pool's own may be waiting to say who they are.
const STRANGERS: usize = 64;

pub(crate) struct Options {
    pub(crate) ranks: u32,
    /// The launcher's words. Without any, it is the `mpiexec` of the libraries' MPI.
    pub(crate) launcher: Vec<String>,
    pub(crate) is_local: bool,
    /// Where it runs, if it is local.
    pub(crate) cpus: CpuSet,
    /// Where ranks reach the runner.
    pub(crate) listen: Option<IpAddr>,
    /// The directory of `libdtg.so`.
    pub(crate) library: Option<PathBuf>,
}

/// A pool whose ranks are all parked.
pub(crate) struct Launched {
    pub(super) launcher: Pid,
    /// Each rank's connection and process.
    pub(super) ranks: Vec<(Link, Pid)>,
}

/// The words that run one rank.
fn rank_words(library: Option<&Path>) -> Result<Vec<String>> {
    let missing = "malleable tasks need libdtg.so and dtg_rank: install Ballast from a package, or from its tarball";
    let library = library.filter(|it| it.join("libdtg.so").exists()).context(missing)?;
    let programs =
        [library.join("examples"), library.with_file_name("bin")].map(|it| it.join("dtg_rank"));
    let program = programs.iter().find(|it| it.exists()).context(missing)?.display().to_string();
    let library = library.display().to_string();
    ensure!(
        !library.contains([' ', ':', '=']),
        "{library} cannot be preloaded from: its name has a space, a colon or ="
    );
    let own = ["libdtg.so", "libdlb_mpi.so"].map(|it| format!("{library}/{it}"));
    let preload = own.into_iter().chain(env::var("LD_PRELOAD").ok()).join(":");
    let timing =
        format!("DLB_ARGS=--talp --talp-summary=none {}", env::var("DLB_ARGS").unwrap_or_default());
    Ok(vec!["env".into(), format!("LD_PRELOAD={preload}"), timing, program])
}

/// Loads every library and finds every symbol, in a process of its own.
fn try_libraries(graph: &Graph, rank: &[String]) -> Result<Mpi> {
    let (members, mut file) = (graph.members().collect_vec(), tempfile::tempfile()?);
    serde_json::to_writer(&file, &members.iter().map(|it| &it.spec).collect_vec())?;
    let asked = file.stream_position()?;
    file.rewind()?;
    // The answer follows the question in the same file, since a library may print as it is loaded.
    let status = Command::new(&rank[0])
        .args(&rank[1..])
        .arg("--try")
        .stdin(file.try_clone()?)
        .stdout(std::io::stderr())
        .status()?;
    file.seek(std::io::SeekFrom::Start(asked))?;
    let answers =
        serde_json::Deserializer::from_reader(std::io::BufReader::new(file)).into_iter::<Trial>();
    let ended = || {
        format!(
            "its library cannot be loaded: {}",
            host::failure(status).unwrap_or("it exits".into())
        )
    };
    let answers = answers.map_while(Result::ok).chain(std::iter::repeat_with(|| Err(ended())));
    let mut found = None;
    for (member, answer) in members.iter().zip(answers) {
        let blame = |why: String| {
            graph.source.error(member.offset, format!("task {:?}: {why}", member.spec.id))
        };
        let mpi = answer.map_err(blame)?;
        let first: &Mpi = found.get_or_insert(mpi.clone());
        ensure!(
            mpi == *first,
            blame(format!(
                "it is linked with {}, and the tasks before it with {}",
                mpi.path.display(),
                first.path.display()
            ))
        );
    }
    found.context("the graph has no malleable task")
}

/// The `mpiexec` beside an MPI's library, or by Debian's name for it.
fn mpiexec(mpi: &Mpi) -> Result<Vec<String>> {
    let debian = format!("mpiexec.{}", if mpi.is_open_mpi { "openmpi" } else { "mpich" });
    let prefixes = mpi.path.ancestors().skip(2).take(2);
    let beside = prefixes
        .cartesian_product([&*debian, "mpiexec"])
        .map(|(prefix, name)| prefix.join("bin").join(name))
        .find(|it| it.exists());
    let program = beside.or_else(|| which::which("mpiexec").ok());
    let program = program.with_context(|| {
        format!("there is no mpiexec for {}: name one with --launcher", mpi.path.display())
    })?;
    let words =
        ["--bind-to", "none"].into_iter().chain(mpi.is_open_mpi.then_some("--oversubscribe"));
    Ok([program.display().to_string()].into_iter().chain(words.map(String::from)).collect())
}

fn secret() -> Result<String> {
    let mut bytes = [0; 16];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

pub(crate) async fn launch(
    host: &mut Host,
    inbox: &mut Inbox,
    graph: &Graph,
    options: &Options,
) -> Result<Launched> {
    let rank = rank_words(options.library.as_deref())?;
    let mpi = try_libraries(graph, &rank)?;
    let launcher =
        if options.launcher.is_empty() { mpiexec(&mpi)? } else { options.launcher.clone() };
    let address = options.listen.unwrap_or(
        if options.is_local { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED }.into(),
    );
    let listener = TcpListener::bind((address, 0))
        .await
        .with_context(|| format!("cannot listen at {address}"))?;
    let (own, secret, size) = (listener.local_addr()?, secret()?, options.ranks as usize);
    let name = nix::unistd::gethostname()?;
    let reach = if address.is_unspecified() {
        format!("{}:{}", name.display(), own.port())
    } else {
        own.to_string()
    };
    let mut command = Command::new(&launcher[0]);
    command.args(&launcher[1..]).args(["-n", &size.to_string()]).args(rank).arg(&mpi.path);
    command.env(VARIABLE, format!("{secret} {reach}"));
    let launcher = host::spawn(&mut command, options.is_local.then(|| options.cpus.clone()))?;
    let (mut strangers, mut ranks) = (BTreeMap::new(), HashMap::new());
    while ranks.len() < size {
        tokio::select! {
            accepted = listener.accept() => {
                let stream = accepted.context("cannot accept a rank's connection")?.0;
                drop(stream.set_nodelay(true));
                let link = inbox.link(stream, false);
                strangers.insert(link.id, link);
                if strangers.len() > size + STRANGERS {
                    strangers.pop_first();
                }
            }
            (id, heard) = inbox.next() => {
                let hello = heard.ok().and_then(|it| serde_json::from_slice(&it).ok());
                if let (Some(link), Some(FromRank::Hello { secret: given, rank, size: has, pid })) = (strangers.remove(&id), hello)
                    && given.as_bytes().ct_eq(secret.as_bytes()).into()
                {
                    ensure!(has == options.ranks, "the launcher made a world of {has} ranks, and not of {size}: is it that of {}?", mpi.path.display());
                    ranks.insert(rank, (link, Pid(pid)));
                }
            }
            occasion = host.next(None) => match occasion {
                Occasion::Interrupt(signal) => bail!("interrupted by {signal}"),
                Occasion::Ended(pid, status) if pid == launcher => {
                    bail!("the pool did not start: {}", host::failure(status).unwrap_or("its launcher has ended".into()))
                }
                _ => {}
            }
        }
    }
    Ok(Launched {
        launcher,
        ranks: ranks.into_iter().sorted_by_key(|it| it.0).map(|it| it.1).collect(),
    })
}
