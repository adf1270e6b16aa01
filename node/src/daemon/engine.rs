//! Write, then speak. One thread runs the state machine and writes its records; a second syncs them and only then
//! lets outputs and replies out. Whatever piles up during one sync shares the next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use intertie_core::command::Command;
use intertie_core::{Dropped, Effects, Event, Output, Site};
use intertie_host::clock::now;
use intertie_net::{Drops, Ticket};
use intertie_protocol::SiteId;
use intertie_store::or_stop;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::Daemon;
use super::news::{News, Reporter};

const MOST_QUEUED: usize = 1024;
/// What each other site, and all else together, gets of one batch. It is longer where a batch itself costs more.
const TURN: Duration = Duration::from_micros(200);
/// Of its site's pace: what a message costs that moves no contract, what one that is dropped costs besides, and what
/// one that moves a contract earns.
const IDLE_TALK: Duration = Duration::from_millis(1);
const NONSENSE: Duration = Duration::from_millis(4);
const BUSINESS: Duration = Duration::from_millis(4);

type Reply = Box<dyn FnOnce() + Send>;

enum Input {
    Event(Box<Event>, Option<Ticket>),
    Call(Box<dyn FnOnce(&mut Site) -> Reply + Send>),
}

#[derive(Clone)]
pub(crate) struct Engine {
    inputs: mpsc::Sender<Input>,
    pub(crate) drops: Arc<Drops>,
}

pub(super) struct Inbox(mpsc::Receiver<Input>);

impl Engine {
    pub(super) fn new() -> (Self, Inbox) {
        let (inputs, inbox) = mpsc::channel(MOST_QUEUED);
        (Self { inputs, drops: Arc::default() }, Inbox(inbox))
    }

    pub(crate) async fn event(&self, event: Event) {
        self.inputs.send(Input::Event(Box::new(event), None)).await.ok();
    }

    pub(crate) async fn hear(&self, site: SiteId, message: intertie_protocol::Message, ticket: Ticket) {
        self.inputs.send(Input::Event(Box::new(Event::Message(site, message)), Some(ticket))).await.ok();
    }

    /// Has the site carry out one command.
    pub(crate) async fn execute<C: Command<Reply: Send> + Send + 'static>(&self, command: C) -> C::Reply {
        self.call(move |site| site.execute(now(), command)).await
    }

    /// Reads the site, and cannot change it.
    pub(crate) async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Site) -> T + Send + 'static,
    ) -> T {
        self.call(|site| query(site)).await
    }

    /// Runs queries and commands with nothing else in between, as when a command needs a name looked up first.
    ///
    /// It returns once all that the site has written so far is durable, so no answer shows what a crash could undo.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Site) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        let input = Input::Call(Box::new(move |site| {
            let value = call(site);
            Box::new(move || drop(reply.send(value)))
        }));
        self.inputs.send(input).await.ok();
        match answer.await {
            Ok(value) => value,
            // The daemon is on its way out.
            Err(_) => std::future::pending().await,
        }
    }
}

impl Input {
    /// What concerns one link stays in its order.
    fn lane(&self) -> Option<SiteId> {
        match self {
            Self::Event(event, _) => match &**event {
                Event::Message(site, _) | Event::Disconnected(site) | Event::Measured { site, .. } => {
                    Some(*site)
                }
                Event::Connected(certificate) => Some(certificate.signer()),
                _ => None,
            },
            Self::Call(_) => None,
        }
    }

    fn give_to(self, site: &mut Site, drops: &Drops) -> Option<Reply> {
        let (event, ticket) = match self {
            Self::Event(event, ticket) => (event, ticket),
            Self::Call(call) => return Some(call(site)),
        };
        let (before, since) = (site.progress(), Instant::now());
        let is_dropped = site.handle(now(), *event).map_err(|why| count_drop(drops, why)).is_err();
        match ticket?.pace {
            pace if site.progress() > before => pace.refund(BUSINESS),
            pace => pace.charge(IDLE_TALK + since.elapsed() * 4 + NONSENSE * is_dropped.into()),
        }
        None
    }
}

impl Inbox {
    pub(super) fn start(self, site: Site, reporter: Reporter, daemon: &Arc<Daemon>) -> std::io::Result<()> {
        let (written, unsynced) = std::sync::mpsc::sync_channel(64);
        // The daemon's runtime shuts down while this thread waits, and a timer of that one would then panic.
        let (clock, shared) =
            (tokio::runtime::Builder::new_current_thread().enable_time().build()?, daemon.clone());
        std::thread::Builder::new()
            .name("site".into())
            .spawn(move || self.decide(site, reporter, &shared, &clock, &written))?;
        let (handle, shared) = (Handle::current(), daemon.clone());
        std::thread::Builder::new()
            .name("sync".into())
            .spawn(move || release(&shared, &handle, &unsynced))?;
        Ok(())
    }

    fn decide(
        mut self,
        mut site: Site,
        mut reporter: Reporter,
        daemon: &Daemon,
        clock: &tokio::runtime::Runtime,
        written: &std::sync::mpsc::SyncSender<Batch>,
    ) {
        let (mut inputs, mut replies) = (Vec::new(), Vec::new());
        let mut lanes = BTreeMap::<_, VecDeque<Input>>::new();
        loop {
            let since = Instant::now();
            site.advance(now());
            let effects = site.take_effects();
            if !effects.records.is_empty() {
                or_stop(daemon.store.apply(&effects.records));
            }
            daemon.audit.note_effects(&site, &effects);
            let news = effects.records.iter().filter_map(|record| reporter.report(&site, record)).collect();
            let turn = TURN.max(since.elapsed());
            if written.send((effects, news, std::mem::take(&mut replies))).is_err() {
                return;
            }
            // The wall clock may be set while this sleeps, so it looks again now and then.
            let idle = site
                .next_wake()
                .map_or(Duration::MAX, |wake| (wake - now()).into())
                .min(Duration::from_secs(10));
            if lanes.is_empty() {
                clock.block_on(async {
                    tokio::time::timeout(idle, self.0.recv_many(&mut inputs, 1)).await.ok()
                });
            }
            let queued = std::iter::from_fn(|| self.0.try_recv().ok()).take(MOST_QUEUED);
            inputs
                .drain(..)
                .chain(queued)
                .for_each(|input| lanes.entry(input.lane()).or_default().push_back(input));
            lanes.retain(|_, lane| {
                let since = Instant::now();
                while let Some(input) = lane.pop_front() {
                    replies.extend(input.give_to(&mut site, &daemon.engine.drops));
                    if since.elapsed() >= turn {
                        break;
                    }
                }
                !lane.is_empty()
            });
        }
    }
}

type Batch = (Effects, Vec<News>, Vec<Reply>);

fn release(daemon: &Arc<Daemon>, handle: &Handle, unsynced: &std::sync::mpsc::Receiver<Batch>) {
    let _runtime = handle.enter();
    while let Ok(first) = unsynced.recv() {
        let batches: Vec<_> = [first].into_iter().chain(unsynced.try_iter().take(64)).collect();
        daemon.audit.write();
        if batches.iter().any(|(effects, ..)| !effects.records.is_empty()) {
            daemon.counts.syncs.observe_closure_duration(|| or_stop(daemon.store.sync()));
        }
        for output in batches.iter().flat_map(|(effects, ..)| &effects.outputs) {
            if let Output::RolledBack(site, contract) = output {
                super::restart(&format!(
                    "site {} holds this site's signature on contract {}, which the store lacks: it was rolled back, or its key is in other hands",
                    site.short(),
                    contract.short()
                ));
            }
        }
        for (effects, news, replies) in batches {
            daemon.carry_out(effects);
            replies.into_iter().for_each(|reply| reply());
            news.into_iter().for_each(|news| daemon.announce(news));
        }
    }
}

fn count_drop(drops: &Drops, dropped: Dropped) {
    let counter = match dropped {
        Dropped::Unauthorised(_) => &drops.unauthorised,
        Dropped::Invalid(_) => &drops.malformed,
        Dropped::Oversized(_) => &drops.oversized,
    };
    Drops::count(counter, dropped);
}
