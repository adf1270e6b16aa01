//! The network's copy of the federation's cards, by site and by peer id.

use std::collections::{HashMap, HashSet};

use intertie_protocol::{Card, Certificate, Listing, Signed, SiteId};
use libp2p::PeerId;
use libp2p::identity::{PublicKey, ed25519};

#[derive(Default)]
pub(super) struct Members {
    cards: HashMap<SiteId, (PeerId, Signed<Card>)>,
    peers: HashSet<PeerId>,
}

/// A site's working key is its key in libp2p too.
pub(super) fn peer_id(certificate: &Certificate) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(&certificate.key).ok()?).to_peer_id())
}

impl Members {
    pub(super) fn set(&mut self, site: SiteId, listing: Option<Listing>) {
        if let Some((peer, _)) = self.cards.remove(&site) {
            self.peers.remove(&peer);
        }
        if let Some(Listing { certificate, card }) = listing
            && let Some(peer) = peer_id(&certificate)
        {
            self.peers.insert(peer);
            self.cards.insert(site, (peer, card));
        }
    }

    pub(super) fn has(&self, peer: PeerId) -> bool {
        self.peers.contains(&peer)
    }

    pub(super) fn peer(&self, site: SiteId) -> Option<PeerId> {
        self.cards.get(&site).map(|(peer, _)| *peer)
    }

    pub(super) fn card(&self, site: SiteId) -> Option<&Card> {
        self.cards.get(&site).map(|(_, card)| &**card)
    }

    /// A site can be reached through each of its partners that relays.
    pub(super) fn relays_for(&self, relay: SiteId, site: SiteId) -> bool {
        self.card(relay).is_some_and(|card| card.relays && card.partners.contains(&site))
    }
}
