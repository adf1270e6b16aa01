//! Joins the network to the state machine, neither of which knows the other.

use futures::FutureExt;
use futures::future::BoxFuture;
use intertie_core::{Event, StoreReader};
use intertie_net::{Drops, LinkNews, Owner, Ticket};
use intertie_protocol::{Card, Certificate, Message, Signed, SiteId};
use intertie_store::Store;

use super::engine::Engine;

pub(super) struct Switchboard {
    pub(super) engine: Engine,
    /// The members' cards are read from here, so that the network need not wait for the state machine.
    pub(super) store: Store,
}

impl Owner for Switchboard {
    fn ready(&self) -> BoxFuture<'_, ()> {
        self.engine.query(|_| ()).boxed()
    }

    fn card(&self, site: SiteId) -> Option<Signed<Card>> {
        Some(self.store.listing(site)?.card)
    }

    fn may_link(&self, shown: Signed<Certificate>) -> BoxFuture<'_, Result<(), String>> {
        let allowed = self.engine.query(move |own| own.may_link(&shown));
        allowed.map(|allowed| allowed.map_err(|why| why.to_string())).boxed()
    }

    fn knows(&self, site: SiteId) -> BoxFuture<'_, bool> {
        self.engine.query(move |own| own.knows(site)).boxed()
    }

    fn hear(&self, site: SiteId, message: Message, ticket: Ticket) -> BoxFuture<'_, ()> {
        self.engine.hear(site, message, ticket).boxed()
    }

    fn note(&self, news: LinkNews) -> BoxFuture<'_, ()> {
        let event = match news {
            LinkNews::Connected(certificate) => Event::Connected(certificate),
            LinkNews::Disconnected(site) => Event::Disconnected(site),
            LinkNews::Measured { site, round_trip, offset } => Event::Measured { site, round_trip, offset },
        };
        self.engine.event(event).boxed()
    }

    fn drops(&self) -> &Drops {
        &self.engine.drops
    }
}
