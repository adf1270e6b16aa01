//! The federation's members, by site and by peer id.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use intertie_protocol::{Card, Certificate, Listing, Signed, SiteId};
use libp2p::PeerId;
use libp2p::identity::{PublicKey, ed25519};

use crate::owner::Owner;

pub(super) struct Members {
    /// The owner holds the members' cards.
    owner: Arc<dyn Owner>,
    sites: HashMap<SiteId, PeerId>,
    peers: HashSet<PeerId>,
}

/// A site's working key is its key in libp2p too.
pub(super) fn peer_id(certificate: &Certificate) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(&certificate.key).ok()?).to_peer_id())
}

impl Members {
    pub(super) fn new(owner: Arc<dyn Owner>) -> Self {
        Self { owner, sites: HashMap::new(), peers: HashSet::new() }
    }

    pub(super) fn set(&mut self, site: SiteId, listing: Option<Listing>) {
        if let Some(peer) = self.sites.remove(&site) {
            self.peers.remove(&peer);
        }
        if let Some(peer) = listing.and_then(|listing| peer_id(&listing.certificate)) {
            self.peers.insert(peer);
            self.sites.insert(site, peer);
        }
    }

    pub(super) fn has(&self, peer: PeerId) -> bool {
        self.peers.contains(&peer)
    }

    pub(super) fn peer(&self, site: SiteId) -> Option<PeerId> {
        self.sites.get(&site).copied()
    }

    pub(super) fn card(&self, site: SiteId) -> Option<Signed<Card>> {
        self.owner.card(site)
    }

    /// Says whether `relay` relays for `site`. A site can be reached through each of its partners that relays.
    pub(super) fn relays_for(&self, relay: SiteId, site: SiteId) -> bool {
        self.card(relay).is_some_and(|card| card.relays && card.partners.contains(&site))
    }
}
