//! Runs each process's follower on a thread, one pass at a time, and gathers what they report.

use crate::{
    kernel, lock,
    measure::{
        follow::{Follower, News},
        workshop::Workshop,
    },
};
use anyhow::Result;
use ballast_common::{
    event::{Event, Kind},
    units::{KernelPid, Nanos, Pid},
};
use nix::sys::eventfd::EventFd;
use procfs::ProcError;
use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

/// Passes beyond this many at once wait their turn.
const MAX_THREADS: usize = 512;
const MAX_THREADS_UNHURRIED: usize = 8;
/// A pass that takes longer than this is caught in a file system, and no longer counts.
const STUCK: Nanos = Nanos::millis(10_000);
/// Of more events than this for one pass, only the fact that there were any is kept.
const MAX_EVENTS: usize = 1024;
/// `MPI_Init` loads libraries by the dozen. One pass serves all that come in this time.
const GATHERING: Duration = Duration::from_millis(5);

/// What the engine hears of a process.
pub(super) enum Report {
    News(News),
    /// It was adopted, and is gone or holds no MPI any more.
    Lost,
}

enum Message {
    News(News),
    /// The pass is over. The flag says whether the process holds an MPI.
    Home(Option<Box<Follower>>, bool),
}

#[derive(Default)]
struct Post {
    pid: Pid,
    events: Vec<Event>,
    follower: Option<Box<Follower>>,
    /// Since when the follower has been on a thread.
    away: Option<Nanos>,
    /// The program that the follower knows has ended.
    dismissed: bool,
}

pub(super) struct Crew {
    workshop: Arc<Workshop>,
    posts: HashMap<KernelPid, Post>,
    sender: mpsc::Sender<(KernelPid, Message)>,
    receiver: mpsc::Receiver<(KernelPid, Message)>,
    doorbell: Arc<EventFd>,
}

impl Crew {
    pub(super) fn new(workshop: Arc<Workshop>) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let doorbell = Arc::new(crate::doorbell()?);
        Ok(Self { workshop, posts: HashMap::new(), sender, receiver, doorbell })
    }

    /// Readable when there are reports.
    pub(super) fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Queues an event for its process's next pass.
    pub(super) fn post(&mut self, event: Event) {
        let post = self.posts.entry(event.tgid).or_default();
        post.pid = event.pid;
        if post.events.len() >= MAX_EVENTS {
            post.events = vec![Event { kind: Kind::UNSEEN, ..event }];
        }
        post.events.push(event);
    }

    /// Lets the follower of an ended program go. After exec, the next event gets a new one.
    pub(super) fn dismiss(&mut self, tgid: KernelPid) {
        if let Some(post) = self.posts.get_mut(&tgid) {
            post.dismissed = true;
        }
    }

    pub(super) fn take_reports(&mut self) -> Vec<(KernelPid, Report)> {
        let _ = self.doorbell.read();
        let mut reports = Vec::new();
        for (tgid, message) in self.receiver.try_iter() {
            let Some(post) = self.posts.get_mut(&tgid) else { continue };
            match message {
                Message::News(_) if post.dismissed => {}
                Message::News(news) => reports.push((tgid, Report::News(news))),
                Message::Home(follower, holds_mpi) => {
                    if !holds_mpi
                        && !post.dismissed
                        && follower.as_ref().is_some_and(|it| it.has_adopted())
                    {
                        reports.push((tgid, Report::Lost));
                    }
                    (post.follower, post.away) = (follower, None);
                    post.dismissed |= !holds_mpi;
                }
            }
        }
        reports
    }

    /// Whether no process is being followed, and no event waits.
    pub(super) fn is_idle(&self) -> bool {
        self.posts.is_empty()
    }

    /// Has the followers that want to look again do so.
    pub(super) fn retry(&mut self) {
        for (&tgid, post) in &mut self.posts {
            if post
                .follower
                .as_ref()
                .is_some_and(|it| it.wants_retry || it.wants_sheet() || it.is_shedding())
                && post.events.is_empty()
            {
                post.events.push(Event {
                    kind: Kind::UNSEEN,
                    tgid,
                    pid: post.pid,
                    tid: post.pid,
                    ..Event::default()
                });
            }
        }
    }

    /// The processes whose followers are stuck.
    pub(super) fn stuck(&self) -> Vec<KernelPid> {
        let is_stuck = |post: &Post| post.away.is_some_and(|since| kernel::now() - since >= STUCK);
        self.posts.iter().filter(|(_, post)| is_stuck(post)).map(|(tgid, _)| *tgid).collect()
    }

    /// Starts a pass for each process that has events.
    pub(super) fn dispatch(&mut self) {
        let now = kernel::now();
        let mut away = self
            .posts
            .values()
            .filter(|post| post.away.is_some_and(|since| now - since < STUCK))
            .count();
        for (&tgid, post) in self.posts.iter_mut().filter(|(_, post)| post.away.is_none()) {
            if std::mem::take(&mut post.dismissed) {
                lock(&self.workshop.retired)
                    .extend(post.follower.take().into_iter().flat_map(|it| it.into_attachments()));
            }
            // Nobody races Init for a process that was there before.
            let urgent = post.events.iter().any(|event| event.kind != Kind::UNSEEN);
            if post.events.is_empty()
                || away >= if urgent { MAX_THREADS } else { MAX_THREADS_UNHURRIED }
            {
                continue;
            }
            let (sender, doorbell) = (self.sender.clone(), Arc::clone(&self.doorbell));
            let send = move |message| {
                drop(sender.send((tgid, message)));
                let _ = doorbell.write(1);
            };
            let (workshop, pid) = (Arc::clone(&self.workshop), post.pid);
            let (follower, events) = (post.follower.take(), std::mem::take(&mut post.events));
            let work = move || {
                let new = || Follower::new(workshop, tgid, pid).ok().map(Box::new);
                let mut follower = follower.or_else(new);
                let holds_mpi = follower
                    .as_mut()
                    .is_some_and(|it| pass(it, &events, &|news| send(Message::News(news))));
                send(Message::Home(follower, holds_mpi));
            };
            match thread::Builder::new().name("follower".into()).spawn(work) {
                Ok(_) => (post.away, away) = (Some(now), away + 1),
                Err(error) => {
                    tracing::warn!("cannot start a thread to look at process {pid}: {error}");
                }
            }
        }
        self.posts.retain(|_, post| {
            post.away.is_some() || post.follower.is_some() || !post.events.is_empty()
        });
    }
}

/// One pass. A failure costs the process its detail and no more, unless the process is gone.
fn pass(follower: &mut Follower, events: &[Event], tell: &dyn Fn(News)) -> bool {
    if follower.has_adopted() && events.iter().all(|event| event.kind == Kind::MAPPED) {
        thread::sleep(GATHERING);
    }
    let holds_mpi = follower.pass(events, tell).unwrap_or_else(|error| {
        let alive = follower.is_alive();
        // Its files in /proc go one by one as it ends.
        if alive && !matches!(error.downcast_ref(), Some(ProcError::NotFound(_))) {
            tell(News::Problem(format!("{error:#}")));
        }
        alive && (follower.has_adopted() || follower.wants_retry)
    });
    // Launchers load libraries by the dozen too, but the next may be an MPI.
    if !holds_mpi && !follower.has_adopted() {
        thread::sleep(GATHERING / 2);
    }
    holds_mpi
}
