//! Write, then speak. One thread runs the state machine and writes its records; a second syncs them and only then
//! lets outputs and replies out. Whatever piles up during one sync shares the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::{Daemon, now};
use crate::site::{Dropped, Effects, Event, Site};
use crate::store::or_stop;

const MOST_QUEUED: usize = 1024;
/// Bounds how long a batch delays its first output.
const MOST_IN_BATCH: usize = 128;

type Reply = Box<dyn FnOnce() + Send>;

enum Input {
    Event(Box<Event>),
    Call(Box<dyn FnOnce(&mut Site) -> Reply + Send>),
}

/// Messages from other sites that were ignored.
#[derive(Default)]
pub(crate) struct Drops {
    pub(crate) malformed: AtomicU64,
    pub(crate) oversized: AtomicU64,
    pub(crate) unauthorised: AtomicU64,
}

impl Drops {
    /// Logs ever more rarely, so that a flood cannot fill the disk.
    pub(crate) fn count(counter: &AtomicU64, why: impl std::fmt::Display) {
        let count = counter.fetch_add(1, Ordering::Relaxed) + 1;
        if count <= 8 || count.is_power_of_two() {
            tracing::warn!("dropped a message ({count} of its kind so far): {:?}", why.to_string());
        }
    }

    pub(crate) fn note(&self, dropped: Dropped) {
        let counter = match dropped {
            Dropped::Unauthorised(_) => &self.unauthorised,
            Dropped::Invalid(_) => &self.malformed,
            Dropped::Oversized(_) => &self.oversized,
        };
        Self::count(counter, dropped);
    }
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
        self.inputs.send(Input::Event(Box::new(event))).await.ok();
    }

    /// Returns once all that the site has written so far is durable, so no answer shows what a crash could undo.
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

impl Inbox {
    pub(super) fn start(self, site: Site, daemon: &Arc<Daemon>) -> std::io::Result<()> {
        let (written, unsynced) = std::sync::mpsc::sync_channel(64);
        let (handle, shared) = (Handle::current(), daemon.clone());
        std::thread::Builder::new()
            .name("site".into())
            .spawn(move || self.decide(site, &shared, &handle, &written))?;
        let (handle, shared) = (Handle::current(), daemon.clone());
        std::thread::Builder::new()
            .name("sync".into())
            .spawn(move || release(&shared, &handle, &unsynced))?;
        Ok(())
    }

    fn decide(
        mut self,
        mut site: Site,
        daemon: &Daemon,
        handle: &Handle,
        written: &std::sync::mpsc::SyncSender<Batch>,
    ) {
        let (mut inputs, mut replies) = (Vec::new(), Vec::new());
        loop {
            site.advance(now());
            let effects = site.take_effects();
            if !effects.records.is_empty() {
                or_stop(daemon.store.apply(&effects.records));
            }
            if written.send((effects, std::mem::take(&mut replies))).is_err() {
                return;
            }
            // The wall clock may be set while this sleeps, so it looks again now and then.
            let idle = site
                .next_wake()
                .map_or(Duration::MAX, |wake| (wake - now()).into())
                .min(Duration::from_secs(10));
            handle.block_on(async {
                tokio::time::timeout(idle, self.0.recv_many(&mut inputs, MOST_IN_BATCH)).await.ok()
            });
            for input in inputs.drain(..) {
                match input {
                    Input::Event(event) => {
                        site.handle(now(), *event).unwrap_or_else(|why| daemon.engine.drops.note(why))
                    }
                    Input::Call(call) => replies.push(call(&mut site)),
                }
            }
        }
    }
}

type Batch = (Effects, Vec<Reply>);

fn release(daemon: &Arc<Daemon>, handle: &Handle, unsynced: &std::sync::mpsc::Receiver<Batch>) {
    let _runtime = handle.enter();
    while let Ok(first) = unsynced.recv() {
        let batches: Vec<_> = [first].into_iter().chain(unsynced.try_iter().take(64)).collect();
        if batches.iter().any(|(effects, _)| !effects.records.is_empty()) {
            or_stop(daemon.store.sync());
        }
        for (effects, replies) in batches {
            daemon.carry_out(effects);
            replies.into_iter().for_each(|reply| reply());
        }
    }
}
