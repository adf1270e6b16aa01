//! Other sites: who they are, which agreements bind them, and whether they can be reached.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{
    About, Agreement, Certificate, Features, Hash, Keyring, Name, Offer, Reach, Rule, Signed, SiteId, Time,
};

use super::dossier::{Dossier, Series};
use super::interface::authorise;
use super::{Dropped, Peer, Record, Site};

/// In force with one site. Keeps a [`intertie_protocol::Message::Standing`] well below the largest message.
pub(super) const MOST_AGREEMENTS: usize = 32;
/// Of sites that this one has met only in a chain of contracts.
const MOST_CERTIFICATES: usize = 65_536;

/// What is known of a link since start-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contact {
    pub last: Time,
    /// In microseconds.
    pub round_trip: Option<u64>,
    /// The milliseconds by which its clock is ahead.
    pub offset: Option<i64>,
}

#[derive(Default)]
pub(super) struct Peers {
    /// Of this site, of `known`, and of the sites in its contracts. A stranger's key is not kept beyond its link.
    pub(super) keys: Keyring,
    /// The sites with which a paper has been exchanged.
    pub(super) known: BTreeMap<SiteId, Peer>,
    /// What those sites have said of their features.
    pub(super) features: BTreeMap<SiteId, Features>,
    pub(super) dossiers: BTreeMap<SiteId, Dossier>,
    /// Every version, since contracts name them.
    pub(super) agreements: BTreeMap<Hash, Agreement>,
    pub(super) links: BTreeMap<SiteId, Signed<Certificate>>,
    /// The earlier keys of a linked site that is not known, which its old agreements may bear.
    pub(super) shown: BTreeMap<SiteId, Vec<Signed<Certificate>>>,
    pub(super) contacts: BTreeMap<SiteId, Contact>,
    learned: usize,
}

impl Peers {
    pub(super) fn new(own: &super::Identity) -> Self {
        let mut peers = Self::default();
        for certificate in own.earlier.iter().chain([own.key.certificate()]) {
            peers.keys.add(certificate).expect("an identity's certificates are sound");
        }
        peers
    }

    pub(super) fn get(&self, site: SiteId) -> Option<&Peer> {
        self.known.get(&site)
    }

    pub(super) fn is_connected(&self, site: SiteId) -> bool {
        self.links.contains_key(&site)
    }

    pub(super) fn series_with(&self, site: SiteId) -> impl Iterator<Item = &Series> {
        self.dossiers.get(&site).into_iter().flat_map(|dossier| dossier.series.values())
    }

    /// The last version of each, in force or not.
    pub(super) fn agreements_with(&self, site: SiteId) -> impl Iterator<Item = &Agreement> {
        self.series_with(site).filter_map(Series::current)
    }

    pub(super) fn active_with(&self, site: SiteId, now: Time) -> impl Iterator<Item = &Signed<Offer>> {
        self.series_with(site).filter_map(move |series| Some(&series.in_force(now)?.offer))
    }

    /// The record of a connected site, from what it says of itself; and a keyring for it and for `own`.
    pub(super) fn vet(&self, site: SiteId, about: About, own: SiteId) -> Result<(Peer, Keyring), Dropped> {
        let mut keys = Keyring::default();
        let linked = self.links.get(&site).ok_or(Dropped::Unauthorised("a message without a hello"))?;
        let known = self.keys.certificates(site).chain(self.keys.certificates(own));
        let shown = self.shown.get(&site).into_iter().flatten();
        known.chain(shown).chain([linked]).try_for_each(|certificate| keys.add(certificate))?;
        keys.verify(&about.card, site)?;
        Rule::check_all(&about.rules)?;
        about.reach.iter().try_for_each(Reach::check)?;
        let hosts: BTreeSet<_> = about.reach.iter().map(Reach::host).collect();
        if about.reach.len() > hosts.len().min(Reach::MOST) {
            return Err(Dropped::Oversized("too many ways, or two to one site"));
        }
        let mut peer = Peer { certificates: keys.certificates(site).cloned().collect(), about };
        if let Some(known) = self.get(site) {
            authorise(known.about.card.vo == peer.about.card.vo, "a site may not change its own VO")?;
            // An equal one still counts: a site that joins cannot yet say which of its rules name the other.
            let order = |about: &About| (about.card.key_serial(), about.card.issued, about.revision);
            if order(&known.about) > order(&peer.about) {
                peer.about = known.about.clone();
            }
        }
        Ok((peer, keys))
    }

    fn holds(&self, certificate: &Signed<Certificate>) -> bool {
        self.keys.certificates(certificate.signer()).any(|known| known == certificate)
    }

    /// The keys with which to check what a chain of `sites` has signed, given the certificates that came with it.
    pub(super) fn keys_with(
        &self,
        sites: &[SiteId],
        certificates: &[Signed<Certificate>],
    ) -> Result<Cow<'_, Keyring>, Dropped> {
        if certificates.iter().all(|certificate| self.holds(certificate)) {
            return Ok(Cow::Borrowed(&self.keys));
        }
        if certificates.len() > 8 * Certificate::MOST || self.learned >= MOST_CERTIFICATES {
            return Err(Dropped::Oversized("more certificates than this site keeps"));
        }
        let concerned = certificates.iter().all(|certificate| sites.contains(&certificate.signer()));
        authorise(concerned, "the certificate of a site that has no part in the contract")?;
        let (mut keys, known) =
            (Keyring::default(), sites.iter().flat_map(|site| self.keys.certificates(*site)));
        known.chain(certificates).try_for_each(|certificate| keys.add(certificate))?;
        Ok(Cow::Owned(keys))
    }

    pub(super) fn restore_certificate(&mut self, certificate: &Signed<Certificate>) {
        self.keys.add(certificate).expect("certificates are checked before they are stored");
        self.learned += 1;
    }
}

impl Site {
    pub(super) fn restore_peer(&mut self, peer: Peer) {
        for certificate in &peer.certificates {
            self.peers.keys.add(certificate).expect("certificates are checked before they are stored");
        }
        self.peers.known.insert(peer.about.card.signer(), peer);
    }

    /// Stores certificates that [`Peers::keys_with`] has taken.
    pub(super) fn learn(&mut self, certificates: &[Signed<Certificate>]) {
        for certificate in certificates {
            if !self.peers.holds(certificate) {
                self.peers.restore_certificate(certificate);
                self.effects.records.push(Record::Certificate(certificate.clone()));
            }
        }
    }

    /// Stores whatever is new of a vetted peer.
    pub(super) fn remember(&mut self, peer: Peer) {
        let site = peer.about.card.signer();
        if self.peers.get(site) == Some(&peer) {
            return;
        }
        let serves_alike = self.peers.get(site).is_some_and(|Peer { about: old, .. }| {
            let new = &peer.about;
            (&old.card.pools, old.card.input_limit, &old.rules, &old.reach)
                == (&new.card.pools, new.card.input_limit, &new.rules, &new.reach)
        });
        self.effects.records.push(Record::Peer(peer.clone()));
        let listing = peer.listing();
        self.restore_peer(peer);
        listing.into_iter().for_each(|listing| self.list(listing));
        (self.directory.stale, self.reaches.stale) = (true, true);
        if !serves_alike && self.is_partner(site) {
            self.advertise_afresh(site);
            self.reroute_waiting_jobs(None);
        }
    }

    /// Whether the holder of the certified key may have a link at all.
    pub fn may_link(&self, certificate: &Signed<Certificate>) -> Result<(), Dropped> {
        authorise(certificate.signer() != self.me, "a link from this site to itself")?;
        let gossiped = self.member(certificate.signer()).map(|listing| listing.certificate);
        let known = self.peers.keys.certificates(certificate.signer()).next_back();
        let newest = known.into_iter().chain(&gossiped).max_by_key(|one| one.serial);
        let current = newest.is_none_or(|newest| newest == certificate || newest.serial < certificate.serial);
        authorise(current, "a key that has been replaced")
    }

    pub(super) fn on_connected(&mut self, certificate: Signed<Certificate>) -> Result<(), Dropped> {
        let site = certificate.signer();
        certificate.verify_root()?;
        self.may_link(&certificate)?;
        if self.peers.get(site).is_some() {
            self.peers.keys_with(&[site], std::slice::from_ref(&certificate))?;
            self.learn(std::slice::from_ref(&certificate));
        }
        self.peers.links.insert(site, certificate);
        self.send_latest(site);
        self.forwarding.shown.remove(&site);
        self.note_contact(site);
        self.resume_joins(site);
        self.refresh(site);
        if self.is_partner(site) {
            self.reaches.stale = true;
            self.send_charters(site);
            self.watch_link(site);
            self.send_forecasts(site);
            self.resume_contracts(site);
        }
        Ok(())
    }

    pub(super) fn on_disconnected(&mut self, site: SiteId) {
        self.peers.links.remove(&site);
        // Its clock is measured anew on the next link.
        self.peers.contacts.entry(site).and_modify(|contact| contact.offset = None);
        self.peers.shown.remove(&site);
        (!self.knows(site)).then(|| self.peers.contacts.remove(&site));
        self.forwarding.shown.remove(&site);
        self.adverts.forget(site);
        self.reaches.stale |= self.is_partner(site);
    }

    pub(super) fn note_contact(&mut self, site: SiteId) -> Option<&mut Contact> {
        let contact = self.peers.is_connected(site).then(|| self.peers.contacts.entry(site).or_default())?;
        contact.last = self.now;
        Some(contact)
    }

    pub(super) fn about(&mut self, to: SiteId) -> About {
        let (reach, told) = (self.reach_for(to), &mut self.reaches.told);
        let earlier = if reach.is_empty() { told.remove(&to) } else { told.insert(to, reach.clone()) };
        self.reaches.revision += u64::from(earlier.unwrap_or_default() != reach);
        About { card: self.card.clone(), revision: self.reaches.revision, rules: self.rules_for(to), reach }
    }

    /// Whether an agreement with the site is in force, or ever was.
    pub fn is_partner(&self, site: SiteId) -> bool {
        self.peers.agreements_with(site).next().is_some()
    }

    /// Whether the site is a member of the federation, or has exchanged a paper with this one.
    pub fn knows(&self, site: SiteId) -> bool {
        self.is_member(site) || self.peers.get(site).is_some()
    }

    pub(super) fn connected_partners(&self) -> Vec<SiteId> {
        self.peers.links.keys().copied().filter(|site| self.is_partner(*site)).collect()
    }

    pub fn id(&self) -> SiteId {
        self.me
    }

    /// The VO that holds the site's own users.
    pub fn own_vo(&self) -> intertie_protocol::VoId {
        self.card.vo
    }

    pub(super) fn certified_name(&self, site: SiteId) -> Option<Name> {
        self.peers.keys.name(site).cloned().or_else(|| Some(self.member(site)?.certificate.name.clone()))
    }

    /// The sites that partners would pass jobs through or to, by the names that they give them.
    pub fn sites_beyond(&self) -> impl Iterator<Item = &(SiteId, Name)> {
        self.peers.known.values().flat_map(|peer| &peer.about.reach).flat_map(|reach| &reach.via)
    }

    pub fn name_of(&self, site: SiteId) -> String {
        let told = || self.sites_beyond().find(|(beyond, _)| *beyond == site).map(|(_, name)| name.clone());
        self.certified_name(site).or_else(told).map_or_else(|| site.short(), |name| name.to_string())
    }

    /// This site or a partner, by name. No two of them have the same.
    pub fn site_named(&self, name: &str) -> Option<SiteId> {
        let mut sites = [&self.me].into_iter().chain(self.peers.known.keys()).copied();
        sites.find(|site| {
            self.peers.keys.name(*site).is_some_and(|known| known.matches(name))
                && (*site == self.me || self.is_partner(*site))
        })
    }
}
