//! What the network needs from the site that it serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::BoxFuture;
use intertie_protocol::{Card, Certificate, Message, Signed, SiteId};
use tokio::sync::OwnedSemaphorePermit;

use crate::pace::Pace;

/// The site that a network serves. It judges who may link, and hears all that arrives.
pub trait Owner: Send + Sync + 'static {
    /// Returns once the site has told the network who its members are.
    fn ready(&self) -> BoxFuture<'_, ()>;
    /// Returns a member's card.
    fn card(&self, site: SiteId) -> Option<Signed<Card>>;
    /// Says why the holder of this certificate may have no link, if it may not.
    fn may_link(&self, certificate: Signed<Certificate>) -> BoxFuture<'_, Result<(), String>>;
    /// Says whether a site that is no member still has a reason to keep its link.
    fn knows(&self, site: SiteId) -> BoxFuture<'_, bool>;
    /// Takes a message. The site keeps the ticket until it has dealt with the message.
    fn hear(&self, site: SiteId, message: Message, ticket: Ticket) -> BoxFuture<'_, ()>;
    fn note(&self, news: LinkNews) -> BoxFuture<'_, ()>;
    fn drops(&self) -> &Drops;
}

pub enum LinkNews {
    /// The best link to a site is now one under this certificate.
    Connected(Signed<Certificate>),
    /// The last link to a site has ended.
    Disconnected(SiteId),
    Measured {
        site: SiteId,
        /// The time for a question and its answer, in microseconds.
        round_trip: u64,
        /// How far the other site's clock is ahead, in milliseconds.
        offset: i64,
    },
}

/// A message's place in its site's window, and the pace to charge for it.
pub struct Ticket {
    pub(crate) _place: OwnedSemaphorePermit,
    pub pace: Arc<Pace>,
}

/// Counts the messages from other sites that were ignored.
#[derive(Default)]
pub struct Drops {
    pub malformed: AtomicU64,
    pub oversized: AtomicU64,
    pub unauthorised: AtomicU64,
}

impl Drops {
    /// Logs ever more rarely, so that a flood cannot fill the disk.
    pub fn count(counter: &AtomicU64, why: impl std::fmt::Display) {
        let count = counter.fetch_add(1, Ordering::Relaxed) + 1;
        if count <= 8 || count.is_power_of_two() {
            tracing::warn!("dropped a message ({count} of its kind so far): {:?}", why.to_string());
        }
    }

    pub fn by_kind(&self) -> [(&'static str, &AtomicU64); 3] {
        [("malformed", &self.malformed), ("oversized", &self.oversized), ("unauthorised", &self.unauthorised)]
    }
}
