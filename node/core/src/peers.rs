//! Other sites: who they are, what they have said of themselves, and when they were last heard.

mod comparison;
mod directory;
mod features;
mod fetching;
mod gossip;
mod keys;

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{
    About, Card, Certificate, Features, Keyring, Label, Name, Reach, Refusal, Rule, Signed, SiteId, Time,
};

use self::comparison::Comparisons;
use self::directory::{Directory, card_from_config};
use self::fetching::Fetching;
use self::gossip::Spreading;
use crate::context::Context;
use crate::facts::Fact;
use crate::interface::{Dropped, authorise};
use crate::records::{Peer, Record};

/// What is known of a link since start-up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contact {
    pub last: Time,
    /// The link's round trip, in microseconds.
    pub round_trip: Option<u64>,
    /// The milliseconds by which the other site's clock is ahead of this site's.
    pub offset: Option<i64>,
}

pub(crate) struct Peers {
    me: SiteId,
    /// This site's own card.
    card: Signed<Card>,
    /// The keys of this site, of the known sites, and of the sites in its contracts. A stranger's key is not kept beyond its
    /// link.
    keys: Keyring,
    /// How many of the certificates in `keys` were stored on their own, as for a site that was met only in a chain of
    /// contracts.
    learned: usize,
    /// The sites with which a paper has been exchanged.
    known: BTreeMap<SiteId, Peer>,
    /// What the known sites have said of their features.
    features: BTreeMap<SiteId, Features>,
    /// The key with which each connected site has said hello.
    links: BTreeMap<SiteId, Signed<Certificate>>,
    /// The earlier keys of each connected site that is not known. Its old agreements may be signed with them.
    shown: BTreeMap<SiteId, Vec<Signed<Certificate>>>,
    contacts: BTreeMap<SiteId, Contact>,
    directory: Directory,
    spreading: Spreading,
    comparisons: Comparisons,
    fetching: Fetching,
}

impl Peers {
    /// Begins with no known site. `issued` is the time of the card that this site had when it last ran.
    pub(crate) fn new(cx: &Context, issued: Time) -> Self {
        let mut keys = Keyring::default();
        for certificate in cx.identity.earlier.iter().chain([cx.identity.key.certificate()]) {
            keys.add(certificate).expect("an identity's certificates are sound");
        }
        Self {
            me: cx.me,
            card: cx.sign(card_from_config(cx, issued)),
            keys,
            learned: 0,
            known: BTreeMap::new(),
            features: BTreeMap::new(),
            links: BTreeMap::new(),
            shown: BTreeMap::new(),
            contacts: BTreeMap::new(),
            directory: Directory::default(),
            spreading: Spreading::new(cx),
            comparisons: Comparisons::default(),
            fetching: Fetching::default(),
        }
    }

    pub(crate) fn own_card(&self) -> &Signed<Card> {
        &self.card
    }

    pub(crate) fn get(&self, site: SiteId) -> Option<&Peer> {
        self.known.get(&site)
    }

    /// The sites with which a paper has been exchanged.
    pub(crate) fn known(&self) -> impl Iterator<Item = SiteId> {
        self.known.keys().copied()
    }

    /// Whether the site is a member of the federation, or has exchanged a paper with this site.
    pub(crate) fn knows(&self, site: SiteId) -> bool {
        self.is_member(site) || self.known.contains_key(&site)
    }

    pub(crate) fn contact(&self, site: SiteId) -> Option<&Contact> {
        self.contacts.get(&site)
    }

    pub(crate) fn restore(&mut self, peer: Peer) {
        for certificate in &peer.certificates {
            self.keys.add(certificate).expect("certificates are checked before they are stored");
        }
        self.known.insert(peer.about.card.signer(), peer);
    }

    /// Checks what a connected site says of itself. Returns its record, and a keyring with its keys and this site's keys.
    pub(crate) fn vet(&self, site: SiteId, about: About) -> Result<(Peer, Keyring), Dropped> {
        let mut keys = Keyring::default();
        let linked = self.links.get(&site).ok_or(Dropped::Unauthorised("a message without a hello"))?;
        let known = self.keys.certificates(site).chain(self.keys.certificates(self.me));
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
            // A description of the same age still replaces the stored description, since a site that joins cannot yet say
            // which of its rules name the other site.
            let order = |about: &About| (about.card.key_serial(), about.card.issued, about.revision);
            if order(&known.about) > order(&peer.about) {
                peer.about = known.about.clone();
            }
        }
        Ok((peer, keys))
    }

    /// Stores whatever is new of a peer that has been vetted.
    pub(crate) fn remember(&mut self, cx: &mut Context, peer: Peer) {
        let site = peer.about.card.signer();
        if self.get(site) == Some(&peer) {
            return;
        }
        let serves_alike = self.get(site).is_some_and(|Peer { about: old, .. }| {
            let new = &peer.about;
            (&old.card.pools, old.card.input_limit, &old.rules, &old.reach)
                == (&new.card.pools, new.card.input_limit, &new.rules, &new.reach)
        });
        cx.write(Record::Peer(peer.clone()));
        let listing = peer.listing();
        self.restore(peer);
        if let Some(listing) = listing {
            self.list(cx, site, listing);
        }
        self.review_directory_soon();
        cx.note(Fact::PeerChanged { site, serves_alike });
    }

    pub(crate) fn on_connected(
        &mut self,
        cx: &mut Context,
        certificate: Signed<Certificate>,
    ) -> Result<(), Dropped> {
        let site = certificate.signer();
        certificate.verify_root()?;
        self.may_link(cx, &certificate)?;
        if self.get(site).is_some() {
            self.keys_with(&[site], std::slice::from_ref(&certificate))?;
            self.learn(cx, std::slice::from_ref(&certificate));
        }
        self.links.insert(site, certificate);
        cx.set_connected(site, true);
        self.note_contact(cx, site);
        Ok(())
    }

    pub(crate) fn on_disconnected(&mut self, cx: &mut Context, site: SiteId) {
        cx.set_connected(site, false);
        self.links.remove(&site);
        self.shown.remove(&site);
        self.spreading.forget(site);
        // Its clock is measured anew on the next link.
        self.contacts.entry(site).and_modify(|contact| contact.offset = None);
        if !self.knows(site) {
            self.contacts.remove(&site);
        }
    }

    pub(crate) fn note_contact(&mut self, cx: &Context, site: SiteId) {
        if cx.is_connected(site) {
            self.contacts.entry(site).or_default().last = cx.now;
        }
    }

    pub(crate) fn on_measured(&mut self, cx: &Context, site: SiteId, round_trip: u64, offset: i64) {
        if cx.is_connected(site) {
            self.contacts
                .insert(site, Contact { last: cx.now, round_trip: Some(round_trip), offset: Some(offset) });
        }
    }

    /// The name in the site's certificate.
    pub(crate) fn certified_name(&self, site: SiteId) -> Option<&Name> {
        self.keys.name(site).or_else(|| self.member_name(site))
    }

    pub(crate) fn is_named(&self, label: &Label, site: SiteId) -> bool {
        self.certified_name(site).is_some_and(|name| label.matches(name, &site.0))
    }

    /// What the known sites have said lies beyond them.
    pub(crate) fn reaches(&self) -> impl Iterator<Item = &Reach> {
        self.known.values().flat_map(|peer| &peer.about.reach)
    }

    /// The site's name for a message, or else the beginning of its id.
    pub(crate) fn name_of(&self, site: SiteId) -> String {
        let told = || {
            self.reaches()
                .flat_map(|reach| &reach.via)
                .find(|(beyond, _)| *beyond == site)
                .map(|(_, name)| name)
        };
        self.certified_name(site).or_else(told).map_or_else(|| site.short(), Name::to_string)
    }

    /// Puts refusals into one line, with the name of each site.
    pub(crate) fn list_refusals(&self, refusals: &[(SiteId, Refusal)]) -> String {
        const SHOWN: usize = 8;
        let line = |(site, refusal): &(SiteId, Refusal)| format!("{}: {refusal}", self.name_of(*site));
        let more = (refusals.len() > SHOWN).then(|| format!("and {} more", refusals.len() - SHOWN));
        refusals.iter().take(SHOWN).map(line).chain(more).collect::<Vec<_>>().join(" | ")
    }
}
