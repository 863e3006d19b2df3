//! `ballast tasks wrap`: several programs that speak Sched's protocol, as one application.
//!
//! It is the server to them, and one client to the real server.

use super::{
    group::Program,
    protocol::{Client, FromClient, FromServer, GREETING, Listed},
};
use crate::{
    report::words::plain,
    tasks::{
        events::Log,
        host::{self, Host, Occasion},
        link::{Inbox, Link, Socket},
    },
};
use anyhow::{Context, Result, bail, ensure};
use ballast_common::units::{Nanos, Pid};
use itertools::Itertools;
use std::{
    collections::BTreeSet,
    fs::File,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
};
use tokio::net::UnixStream;

/// How long programs get to end once they have no tasks, if some were aborted.
const GRACE: Nanos = Nanos::millis(3000);

pub(crate) struct Places<'a> {
    pub(crate) server: &'a Path,
    pub(crate) own: &'a Path,
    /// Programs' output goes to `PREFIX_N.out` and `.err`.
    pub(crate) log_prefix: Option<&'a Path>,
}

#[derive(Default)]
struct Member {
    name: String,
    size: u64,
    pid: Option<Pid>,
    client: Option<Client>,
    count: usize,
    ids: Vec<usize>,
    open: BTreeSet<usize>,
    running: BTreeSet<usize>,
}

struct Wrap {
    host: Host,
    inbox: Inbox,
    server: Link,
    members: Vec<Member>,
    log: Log,
    failures: Vec<String>,
}

impl Wrap {
    fn fail(&mut self, member: usize, why: &str) {
        self.failures
            .push(plain(&format!("program {member} ({}): {why}", self.members[member].name), 400));
    }

    /// Gives the program that it was, if it was one.
    fn ended(&mut self, pid: Pid, status: ExitStatus) -> Option<usize> {
        let index = self.members.iter().position(|it| it.pid == Some(pid))?;
        let Member { name, size, ids, pid, open, .. } = &mut self.members[index];
        *pid = None;
        self.log.write(self.host.now(), "WRAPAPP", || {
            serde_json::json!({
                "tasks": ids, "name": name, "size": size, "status": status.code().unwrap_or(0), "endtask": open.is_empty(),
                "signaled": u8::from(status.signal().is_some()), "signaled_signal": status.signal().unwrap_or(0),
            })
        });
        host::failure(status).inspect(|why| self.fail(index, why));
        Some(index)
    }

    /// Starts the newest member, and waits for its list of tasks.
    async fn enlist(
        &mut self,
        socket: &Socket,
        places: &Places<'_>,
        program: &mut Program,
    ) -> Result<Vec<Listed>> {
        let index = self.members.len() - 1;
        if let Some(command) = &mut program.command {
            command
                .env("SCHED_TASKSIZE", program.size.to_string())
                .env("SCHED_SOCKET", std::path::absolute(places.own)?);
            if let Some(prefix) = places.log_prefix {
                let [out, err] = ["out", "err"].map(|end| {
                    let path = PathBuf::from_iter([[
                        prefix.as_os_str(),
                        format!("_{index}.{end}").as_ref(),
                    ]
                    .join("".as_ref())]);
                    File::create(&path)
                        .with_context(|| format!("cannot write to {}", path.display()))
                });
                command.stdout(out?).stderr(err?);
            }
            self.members[index].pid = Some(host::spawn(command, None)?);
        }
        loop {
            tokio::select! {
                stream = socket.accept(), if self.members[index].client.is_none() => {
                    self.members[index].client = Some(Client::new(self.inbox.link(stream, true)));
                }
                (link, heard) = self.inbox.next() => {
                    let Some(client) = self.members[index].client.as_mut().filter(|it| it.link.id == link) else {
                        bail!("the server or an earlier program has gone, or spoke out of turn");
                    };
                    match client.understand(heard)? {
                        None => {}
                        Some(FromClient::Tasklist { tasklist }) => return Ok(tasklist),
                        Some(_) => bail!("it did not begin with its list of tasks"),
                    }
                }
                occasion = self.host.next(None) => match occasion {
                    Occasion::Interrupt(signal) => bail!("interrupted by {signal}"),
                    Occasion::Ended(pid, status) if self.ended(pid, status) == Some(index) => {
                        bail!("it ended before it had listed its tasks: {}", host::failure(status).unwrap_or("exit status 0".into()))
                    }
                    _ => {}
                }
            }
        }
    }

    fn hear_server(&mut self, message: &FromServer) -> Result<()> {
        match message {
            FromServer::Quit => bail!("the server has ended the application: its log says why"),
            FromServer::Taskids { taskids } => {
                let count: usize = self.members.iter().map(|it| it.count).sum();
                ensure!(
                    taskids.len() == count,
                    "the server gave {} ids for {count} tasks",
                    taskids.len()
                );
                let mut ids = taskids.iter().copied();
                for member in &mut self.members {
                    member.ids = ids.by_ref().take(member.count).collect();
                    member.open = member.ids.iter().copied().collect();
                    member.client.iter().for_each(|it| {
                        it.link.send(&FromServer::Taskids { taskids: member.ids.clone() });
                    });
                }
                for index in self.members.iter().positions(|it| it.client.is_none()).collect_vec() {
                    self.dismiss(index, "it has gone");
                }
            }
            FromServer::TaskStart { id, .. }
            | FromServer::TaskSuspend { id }
            | FromServer::TaskAbort { id }
            | FromServer::TaskProgress { id } => {
                let Some(index) = self.members.iter().position(|it| it.open.contains(id)) else {
                    return Ok(());
                };
                let member = &mut self.members[index];
                member.client.iter().for_each(|it| it.link.send(message));
                member
                    .running
                    .extend(matches!(message, FromServer::TaskStart { .. }).then_some(*id));
                if let FromServer::TaskAbort { .. } = message {
                    member.open.remove(id);
                    if member.open.is_empty() {
                        self.dismiss(index, "");
                    }
                    self.fail(index, &format!("task {id} was aborted"));
                }
            }
        }
        Ok(())
    }

    /// Ends a member's connection, and gives up the tasks that it leaves.
    fn dismiss(&mut self, index: usize, why: &str) {
        let member = &mut self.members[index];
        member.client.take().into_iter().for_each(|it| it.link.send(&FromServer::Quit));
        let open = std::mem::take(&mut member.open);
        for id in &open {
            self.server.send(&FromClient::TaskAbort { id: *id });
        }
        if !open.is_empty() {
            self.fail(index, why);
        }
    }

    fn hear_member(&mut self, index: usize, message: Option<FromClient>) -> Result<()> {
        let (Some(message), member) = (message, &mut self.members[index]) else { return Ok(()) };
        let id =
            message.id().context("it quit, or listed tasks again, before its tasks had ended")?;
        ensure!(member.ids.contains(&id), "it spoke of task {id}, which is not its own");
        // The server would drop every program for this.
        let is_idle = member.open.contains(&id) && !member.running.contains(&id);
        let is_harmless =
            matches!(message, FromClient::Progress { .. } | FromClient::TaskAbort { .. });
        ensure!(
            is_harmless || !is_idle,
            "it spoke of task {id} as running, which it was not told to start"
        );
        match message {
            FromClient::TaskFinished { .. } => _ = member.open.remove(&id),
            FromClient::TaskSuspended { .. } => _ = member.running.remove(&id),
            _ => {}
        }
        self.server.send(&message);
        Ok(())
    }

    async fn run(&mut self, places: &Places<'_>, programs: Vec<Program>) -> Result<()> {
        let (socket, mut tasklist) = (Socket::bind(places.own)?, Vec::new());
        for (index, mut program) in programs.into_iter().enumerate() {
            let (first, count, name) = (tasklist.len(), program.after.len(), program.name.clone());
            self.members.push(Member { name, size: program.size, count, ..Member::default() });
            let about = format!("program {index} ({:?})", program.name);
            let listed = self.enlist(&socket, places, &mut program).await.context(about.clone())?;
            ensure!(
                listed.len() == count,
                "{about} lists {} tasks, and the group file has {count}",
                listed.len()
            );
            tasklist.extend(listed.into_iter().zip(program.after).map(|(task, after)| {
                let dependencies =
                    task.dependencies.iter().map(|it| first + it).chain(after).unique().collect();
                Listed { dependencies, ..task }
            }));
        }
        drop(socket);
        self.server.send(&FromClient::Tasklist { tasklist });
        let mut deadline = None;
        loop {
            let is_done =
                self.members.iter().all(|it| it.ids.len() == it.count && it.open.is_empty());
            if is_done && self.members.iter().all(|it| it.pid.is_none()) {
                return Ok(());
            }
            deadline = deadline
                .or((is_done && !self.failures.is_empty()).then(|| self.host.now() + GRACE));
            tokio::select! {
                biased;
                (link, heard) = self.inbox.next() => if link != self.server.id {
                    let clients = self.members.iter_mut().map(|it| it.client.as_mut().filter(|it| it.link.id == link));
                    let Some((index, client)) = clients.enumerate().find_map(|(index, it)| Some((index, it?))) else { continue };
                    if let Err(error) = client.understand(heard).and_then(|it| self.hear_member(index, it)) {
                        self.dismiss(index, &format!("{error:#}"));
                    }
                } else if !is_done {
                    let message = heard.and_then(|it| Ok(serde_json::from_slice(&it)?)).context("the server is lost")?;
                    self.hear_server(&message)?;
                },
                occasion = self.host.next(deadline) => match occasion {
                    Occasion::Interrupt(signal) => bail!("interrupted by {signal}"),
                    Occasion::Ended(pid, status) => _ = self.ended(pid, status),
                    Occasion::Alarm => return Ok(()),
                }
            }
        }
    }
}

pub(crate) async fn wrap(
    host: Host,
    places: &Places<'_>,
    programs: Vec<Program>,
    log: Log,
) -> Result<()> {
    let stream = UnixStream::connect(places.server).await;
    let stream = stream.with_context(|| {
        format!("no server answers at {}: start `ballast tasks serve`", places.server.display())
    })?;
    let mut inbox = Inbox::new();
    let server = inbox.link(stream, false);
    server.send_bytes(GREETING.into());
    let mut wrap = Wrap { host, inbox, server, members: Vec::new(), log, failures: Vec::new() };
    let result = wrap.run(places, programs).await;
    let Wrap { mut host, server, members, log, failures, .. } = wrap;
    server.send(&FromClient::Quit);
    let clients = members
        .into_iter()
        .filter_map(|it| Some(it.client?.link))
        .inspect(|it| it.send(&FromServer::Quit));
    Link::close(clients.chain([server])).await;
    host.end_all().await;
    result.and(log.end(host.now()))?;
    ensure!(failures.is_empty(), "{}", failures.iter().take(10).join("; "));
    Ok(())
}
