//! Changes as server-sent events. An event says what to look at again, and none is kept for a client that is away.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{Event, Sse};
use futures::StreamExt;
use serde_json::json;
use tokio::sync::broadcast::Receiver;
use tokio::time::{Interval, MissedTickBehavior};

use super::access::{Caller, Who};
use super::openapi::{EventStream, Raw};
use super::{Failure, State};
use crate::daemon::{Daemon, News, Readers};
use crate::tokens::Right;

/// How often the caller is judged again, and an idle stream shows that it lives.
const PULSE: Duration = Duration::from_secs(10);

struct Follower {
    daemon: Arc<Daemon>,
    caller: Caller,
    news: Receiver<Arc<News>>,
    pulse: Interval,
}

impl Follower {
    fn may_see(&self, news: &News) -> bool {
        match &news.readers {
            Readers::All => true,
            Readers::Owner(user) => self.caller.owns(user),
            Readers::Admins => self.caller.is_admin,
        }
    }

    /// `None` once the caller would be refused.
    async fn next(&mut self) -> Option<Event> {
        loop {
            let news = tokio::select! {
                news = self.news.recv() => news,
                _ = self.pulse.tick() => {
                    self.caller = self.caller.proof.caller(&self.daemon).await.ok()?;
                    return Some(Event::default().comment(""));
                }
            };
            let (kind, data) = match news {
                Ok(news) if !self.may_see(&news) => continue,
                Ok(news) => (news.kind, json!({ "id": news.id.to_string(), "state": news.state })),
                Err(_) => ("lagged", json!({})),
            };
            return Some(Event::default().event(kind).data(data.to_string()));
        }
    }
}

pub(super) async fn stream(daemon: State, caller: Who) -> Result<Raw<EventStream>, Failure> {
    caller.may(Right::Read)?;
    let (news, mut pulse) = (daemon.news.subscribe(), tokio::time::interval(PULSE));
    pulse.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let follower = Follower { daemon: daemon.0, caller: caller.0, news, pulse };
    let events = futures::stream::unfold(follower, async |mut own| Some((own.next().await?, own)));
    Ok(Raw::new(Sse::new(events.map(Ok::<_, Infallible>))))
}
