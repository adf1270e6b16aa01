//! Other sites: who they are, which agreements bind them, and whether they can be reached.

use std::collections::BTreeMap;

use intertie_policy::Cap;
use intertie_protocol::{
    About, Agreement, Certificate, Hash, Keyring, Message, Name, Offer, Rule, Signed, SiteId, Time,
};

use super::interface::authorise;
use super::{Dropped, Output, Peer, Record, Site};

/// Keeps a [`Message::Standing`] well below the largest message.
pub(super) const MOST_AGREEMENTS: usize = 32;

pub(super) struct Peers {
    /// Of this site and of `known`. A stranger's key is not kept beyond its link.
    pub(super) keys: Keyring,
    pub(super) known: BTreeMap<SiteId, Peer>,
    pub(super) agreements: BTreeMap<Hash, Agreement>,
    agreements_with: BTreeMap<SiteId, Vec<Hash>>,
    links: BTreeMap<SiteId, Signed<Certificate>>,
}

impl Peers {
    pub(super) fn new(own: &Signed<Certificate>) -> Self {
        let mut keys = Keyring::default();
        keys.add(own).expect("a working key has a sound certificate");
        let (known, agreements, agreements_with, links) = Default::default();
        Self { keys, known, agreements, agreements_with, links }
    }

    pub(super) fn get(&self, site: SiteId) -> Option<&Peer> {
        self.known.get(&site)
    }

    pub(super) fn is_connected(&self, site: SiteId) -> bool {
        self.links.contains_key(&site)
    }

    pub(super) fn agreements_with(&self, site: SiteId) -> impl Iterator<Item = &Agreement> {
        self.agreements_with.get(&site).into_iter().flatten().map(|id| &self.agreements[id])
    }

    pub(super) fn active_with(&self, site: SiteId, now: Time) -> impl Iterator<Item = &Signed<Offer>> {
        self.agreements_with(site).map(|agreement| &agreement.offer).filter(move |offer| offer.expires > now)
    }

    /// The record of a connected site, from what it says of itself; and a keyring for it and for `own`.
    pub(super) fn vet(&self, site: SiteId, about: About, own: SiteId) -> Result<(Peer, Keyring), Dropped> {
        let mut keys = Keyring::default();
        let linked = self.links.get(&site).ok_or(Dropped::Unauthorised("a message without a hello"))?;
        let known = self.keys.certificates(site).chain(self.keys.certificates(own));
        known.chain([linked]).try_for_each(|certificate| keys.add(certificate))?;
        keys.verify(&about.card, site)?;
        Rule::check_all(&about.rules)?;
        let mut peer = Peer { certificates: keys.certificates(site).cloned().collect(), about };
        if let Some(known) = self.get(site) {
            authorise(known.about.card.vo == peer.about.card.vo, "a site may not change its own VO")?;
            // A site that joins cannot yet say which of its rules name the other.
            if known.about.card.issued > peer.about.card.issued {
                peer.about = known.about.clone();
            }
        }
        Ok((peer, keys))
    }
}

impl Site {
    pub(super) fn restore_peer(&mut self, peer: Peer) {
        let site = peer.about.card.signer();
        for certificate in &peer.certificates {
            self.peers.keys.add(certificate).expect("certificates are checked before they are stored");
        }
        self.emit(Output::Dial(site, peer.about.card.addresses.clone()));
        self.peers.known.insert(site, peer);
    }

    pub(super) fn restore_agreement(&mut self, agreement: Agreement) {
        let offer = &agreement.offer;
        self.planner.set_cap(Cap::Agreement(agreement.id()), offer.lent_by(self.me).at_once);
        let ids = self.peers.agreements_with.entry(offer.other(self.me)).or_default();
        ids.push(agreement.id());
        ids.sort();
        self.peers.agreements.insert(agreement.id(), agreement);
    }

    /// Stores whatever is new of a vetted peer and its checked agreements.
    pub(super) fn remember(&mut self, peer: Peer, mut agreements: Vec<Agreement>) {
        let site = peer.about.card.signer();
        agreements.sort_by_key(Agreement::id);
        agreements.dedup_by_key(|agreement| agreement.id());
        agreements.retain(|agreement| !self.peers.agreements.contains_key(&agreement.id()));
        if agreements.is_empty() && self.peers.get(site) == Some(&peer) {
            return;
        }
        self.effects.records.push(Record::Peer(peer.clone()));
        self.restore_peer(peer);
        let signed = !agreements.is_empty();
        for agreement in agreements {
            self.effects.records.push(Record::Agreement(agreement.clone()));
            self.restore_agreement(agreement.clone());
            self.finish_join(&agreement);
        }
        if signed {
            self.send_standing(site);
            self.send_charters(site);
        }
        self.advertise_afresh(site);
        self.reroute_waiting_jobs(None);
    }

    /// Whether the holder of the certified key may have a link at all.
    pub fn may_link(&self, certificate: &Signed<Certificate>) -> Result<(), Dropped> {
        authorise(certificate.signer() != self.me, "a link from this site to itself")?;
        let newest = self.peers.keys.certificates(certificate.signer()).next_back();
        let current = newest.is_none_or(|newest| newest == certificate || newest.serial < certificate.serial);
        authorise(current, "a key that has been replaced")
    }

    pub(super) fn on_connected(&mut self, certificate: Signed<Certificate>) -> Result<(), Dropped> {
        let site = certificate.signer();
        certificate.verify_root()?;
        self.may_link(&certificate)?;
        self.peers.links.insert(site, certificate);
        self.resume_joins(site);
        if self.peers.get(site).is_some() {
            self.send_standing(site);
            self.send_charters(site);
            self.advertise_afresh(site);
            self.resume_contracts(site);
        }
        Ok(())
    }

    pub(super) fn on_disconnected(&mut self, site: SiteId) {
        self.peers.links.remove(&site);
        self.adverts.forget(site);
    }

    pub(super) fn send_standing(&mut self, site: SiteId) {
        let agreements = self.peers.agreements_with(site).cloned().collect();
        self.send(site, Message::Standing { about: self.about(site), agreements });
    }

    pub(super) fn about(&self, to: SiteId) -> About {
        About { card: self.card.clone(), rules: self.rules_for(to) }
    }

    pub(super) fn connected_partners(&self) -> Vec<SiteId> {
        self.peers.known.keys().copied().filter(|site| self.peers.is_connected(*site)).collect()
    }

    /// A stranger is heard if it brings an agreement that this site signed: the answer to a join.
    pub(super) fn on_standing(
        &mut self,
        from: SiteId,
        about: About,
        mut agreements: Vec<Agreement>,
    ) -> Result<(), Dropped> {
        if agreements.len() > MOST_AGREEMENTS {
            return Err(Dropped::Oversized("too many agreements"));
        }
        agreements.retain(|agreement| !self.peers.agreements.contains_key(&agreement.id()));
        match self.peers.get(from) {
            Some(known) if known.about == about && agreements.is_empty() => return Ok(()),
            known => authorise(known.is_some() || !agreements.is_empty(), "no agreement with that site")?,
        }
        let (peer, keys) = self.peers.vet(from, about, self.me)?;
        for agreement in &agreements {
            authorise(agreement.offer.is_between(self.me, from), "an agreement between other sites")?;
            agreement.verify(&keys)?;
        }
        self.remember(peer, agreements);
        Ok(())
    }

    pub fn id(&self) -> SiteId {
        self.me
    }

    /// The VO that holds the site's own users.
    pub fn own_vo(&self) -> intertie_protocol::VoId {
        self.card.vo
    }

    /// The name of this site or of a partner.
    pub fn name_of(&self, site: SiteId) -> String {
        self.peers.keys.name(site).map_or_else(|| site.short(), Name::to_string)
    }

    /// This site or a partner, by name.
    pub fn site_named(&self, name: &str) -> Option<SiteId> {
        let mut sites = [&self.me].into_iter().chain(self.peers.known.keys()).copied();
        sites.find(|site| self.peers.keys.name(*site).is_some_and(|known| known.matches(name)))
    }
}
