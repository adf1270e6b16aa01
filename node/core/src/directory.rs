//! The federation's members. A site is one if a member's card lists it as a partner, starting from this site's own.
//! Every first agreement comes from an invitation, so only sites with a chain of invitations are heard.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use intertie_protocol::{About, Card, Hash, Listing, Message, Name, Signed, SiteId, Span, Time, codec};

use super::interface::authorise;
use super::timers::Timer;
use super::{Dropped, Output, Record, Site};

const MOST_MEMBERS: usize = 16_384;
/// Besides its partners, a site keeps links to the members that follow it by id, so that gossip needs no hub.
const NEIGHBOURS: usize = 12;
/// Many agreements in a row make one card.
const LEAST_GAP: Span = Span::seconds(1);
/// Time for a new partner's own new card to arrive, so that both go out together.
const PUBLISH_AFTER: Span = Span(250);
/// Of the cards in one message, unless one is larger.
const MOST_BYTES: usize = 256 << 10;
/// How long a site goes on dialling a former partner, which may not have heard of the end.
const FAREWELL: Span = Span::days(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Discovery {
    #[default]
    On,
    /// It hears cards and passes none on, so that the federations on its two sides stay apart.
    Gateway,
    /// It knows its partners only.
    Off,
}

#[derive(Default)]
pub(super) struct Directory {
    /// Each card's rank and id, and its site's name. The cards themselves are in the store, so that a member costs little memory.
    listings: BTreeMap<SiteId, ((u32, Time), Hash, Name)>,
    /// Those of the present batch.
    pub(super) unstored: BTreeMap<SiteId, Listing>,
    /// The members, with or without a card.
    listed: BTreeSet<SiteId>,
    /// The id of this site's card before its present one.
    pub(super) earlier: Option<Hash>,
    /// Partners whose cards go out with this site's next.
    introduced: Vec<SiteId>,
    dialled: BTreeMap<SiteId, Vec<String>>,
    /// Whether the card's partners or the links may have to change.
    pub(super) stale: bool,
}

impl Site {
    /// Those whose cards it has.
    pub fn members(&self) -> impl ExactSizeIterator<Item = SiteId> {
        self.directory.listings.keys().copied()
    }

    pub fn member_names(&self) -> impl Iterator<Item = (SiteId, &Name)> {
        self.directory.listings.iter().map(|(site, (.., name))| (*site, name))
    }

    pub fn member(&self, site: SiteId) -> Option<Listing> {
        self.directory.listings.get(&site)?;
        self.directory.unstored.get(&site).cloned().or_else(|| self.archive.listing(site))
    }

    pub(super) fn is_member(&self, site: SiteId) -> bool {
        self.directory.listed.contains(&site)
    }

    /// The newest of a member or a former partner.
    pub fn card_of(&self, site: SiteId) -> Option<Signed<Card>> {
        let known = self.peers.get(site).map(|peer| &peer.about.card);
        let is_listed = |card: &&Signed<Card>| {
            self.directory.listings.get(&site).is_none_or(|(_, id, _)| *id == card.id())
        };
        known.filter(is_listed).cloned().or_else(|| Some(self.member(site)?.card))
    }

    /// All that is known of a member before it has said anything, if there is room for one more.
    pub(super) fn first_impression(&self, site: SiteId) -> Option<About> {
        let listing = self.member(site).filter(|_| self.peers.known.len() < 2 * Card::MOST_PARTNERS)?;
        Some(About { card: listing.card, revision: 0, rules: vec![], reach: vec![] })
    }

    fn own_listing(&self) -> Listing {
        Listing { certificate: self.identity.key.certificate().clone(), card: self.card.clone() }
    }

    pub(super) fn restore_listing(&mut self, listing: &Listing) {
        self.emit(Output::Member(listing.site(), Some(listing.clone())));
        let name = listing.certificate.name.clone();
        self.directory.listings.insert(listing.site(), (listing.rank(), listing.card.id(), name));
    }

    fn is_news(&self, listing: &Listing) -> bool {
        self.is_member(listing.site())
            && self.directory.listings.get(&listing.site()).is_none_or(|(rank, ..)| *rank < listing.rank())
    }

    /// Stores a checked card if it is news.
    pub(super) fn list(&mut self, listing: Listing) {
        if !self.is_news(&listing) {
            return;
        }
        let (site, card) = (listing.site(), listing.card.clone());
        let partners: BTreeSet<_> = card.partners.iter().copied().collect();
        let has_lost =
            self.member(site).is_some_and(|old| !old.card.partners.iter().all(|one| partners.contains(one)));
        self.effects.records.push(Record::Listing(site, Some(listing.clone())));
        self.restore_listing(&listing);
        self.directory.unstored.insert(site, listing);
        self.directory.stale = true;
        self.reaches.stale |= self.is_partner(site);
        self.standing.due.insert(site);
        if has_lost {
            self.count_members();
        } else if self.policy.federation.discovery != Discovery::Off {
            partners.into_iter().for_each(|partner| self.admit_member(partner));
        }
    }

    fn admit_member(&mut self, site: SiteId) {
        if site != self.me && self.directory.listed.len() < MOST_MEMBERS && self.directory.listed.insert(site)
        {
            self.send_directory(site);
        }
    }

    /// Nearest first.
    fn walk(&self) -> Vec<SiteId> {
        let (mut found, mut seen) = (Vec::new(), BTreeSet::from([self.me]));
        let mut cards = VecDeque::from([self.card.clone()]);
        while let Some(card) = cards.pop_front() {
            let room = MOST_MEMBERS - found.len();
            for site in card.partners.iter().filter(|site| seen.insert(**site)).take(room) {
                found.push(*site);
                let further =
                    self.member(*site).filter(|_| self.policy.federation.discovery != Discovery::Off);
                cards.extend(further.map(|listing| listing.card));
            }
        }
        found
    }

    /// Forgets the sites that no chain leads to any more.
    pub(super) fn count_members(&mut self) {
        self.directory.listed = self.walk().into_iter().collect();
        let gone: Vec<_> = self.members().filter(|site| !self.is_member(*site)).collect();
        for site in gone {
            self.directory.listings.remove(&site);
            self.effects.records.push(Record::Listing(site, None));
            self.emit(Output::Member(site, None));
        }
        let partners: Vec<_> =
            self.card.partners.iter().filter_map(|site| self.peers.get(*site)?.listing()).collect();
        partners.into_iter().for_each(|listing| self.list(listing));
        self.directory.stale = true;
    }

    fn take_in(&mut self, listings: Vec<Listing>) -> Result<(), Dropped> {
        for listing in listings {
            if self.policy.federation.discovery != Discovery::Off && self.is_news(&listing) {
                listing.verify()?;
                self.list(listing);
            }
        }
        Ok(())
    }

    /// Takes in gossip. `true` if it may be passed on: all are sound cards of members, and one is the newest.
    pub fn hear(&mut self, listings: Vec<Listing>) -> Result<bool, Dropped> {
        self.take_in(listings.clone())?;
        let own = self.own_listing();
        let held = |listing: &Listing| {
            self.member(listing.site()).or((listing.site() == self.me).then(|| own.clone()))
        };
        let (newest, older): (Vec<_>, Vec<_>) =
            listings.iter().partition(|listing| held(listing).as_ref() == Some(listing));
        let is_worth_it = !newest.is_empty() && older.iter().all(|listing| held(listing).is_some());
        older.iter().filter(|_| is_worth_it).try_for_each(|listing| listing.verify())?;
        Ok(is_worth_it && self.policy.federation.discovery == Discovery::On)
    }

    /// With this id for the site's own card.
    fn digest(&self, own: Hash) -> Hash {
        let cards = self.directory.listings.values().map(|(_, id, _)| id);
        Hash(cards.fold(own.0, |sum, id| std::array::from_fn(|index| sum[index] ^ id.0[index])))
    }

    pub(super) fn send_directory(&mut self, site: SiteId) {
        if self.policy.federation.discovery != Discovery::Off
            && self.is_member(site)
            && self.peers.is_connected(site)
        {
            self.send(
                site,
                Message::Directory { own: self.own_listing(), digest: self.digest(self.card.id()) },
            );
        }
    }

    /// Makes up for gossip that was missed. A site that is no member yet may be one in a moment, and is ignored.
    pub(super) fn on_directory(&mut self, from: SiteId, own: Listing, digest: Hash) -> Result<(), Dropped> {
        authorise(own.site() == from, "another site's card as its own")?;
        self.take_in(vec![own])?;
        let discovery = self.policy.federation.discovery;
        if discovery != Discovery::Off && self.is_member(from) && digest != self.digest(self.card.id()) {
            // As after every restart, it may lack only this site's new card.
            let lacks_more = self.directory.earlier.is_none_or(|earlier| digest != self.digest(earlier));
            let others =
                (lacks_more && discovery == Discovery::On).then(|| self.walk()).into_iter().flatten();
            let others = others.filter_map(|site| self.member(site));
            for cards in in_batches([self.own_listing()].into_iter().chain(others)) {
                self.send(from, Message::Cards(cards));
            }
            // It may have dropped them for want of this site's card.
            self.send_open_offers(from);
        }
        Ok(())
    }

    pub(super) fn on_cards(&mut self, from: SiteId, cards: Vec<Listing>) -> Result<(), Dropped> {
        if self.is_member(from) { self.take_in(cards) } else { Ok(()) }
    }

    /// Those with an agreement in force, or with contracts that are still draining.
    pub(super) fn present_partners(&self) -> Vec<SiteId> {
        let (mut present, former): (BTreeSet<_>, BTreeSet<_>) = self
            .peers
            .known
            .keys()
            .partition(|site| self.peers.active_with(**site, self.now).next().is_some());
        let draining = self.live_entries().take_while(|_| !former.is_empty());
        let parties = draining.flat_map(|entry| [entry.contract.consumer(), entry.contract.provider()]);
        present.extend(parties.filter(|site| former.contains(site)));
        present.into_iter().take(Card::MOST_PARTNERS).collect()
    }

    /// Issues a new card if the partners have changed, as soon as it may.
    pub(super) fn review_card(&mut self) {
        let partners = self.present_partners();
        if partners == self.card.partners {
            return;
        }
        let new: Vec<_> =
            partners.iter().filter(|site| self.card.partners.binary_search(site).is_err()).collect();
        // A site that has just joined is heard only through this card.
        if self.now < self.card.issued + LEAST_GAP && new.iter().all(|site| self.is_member(**site)) {
            return self.timers.no_later_than(Timer::Directory, self.card.issued + LEAST_GAP);
        }
        self.directory.introduced.extend(new);
        self.issue_card(Card { partners, ..Card::clone(&self.card) });
    }

    pub(super) fn issue_card(&mut self, card: Card) {
        self.directory.earlier = Some(self.card.id());
        self.card = self.identity.key.sign(Card { issued: self.now.max(card.issued + Span(1)), ..card });
        self.effects.records.push(Record::Card(self.card.clone()));
        self.count_members();
        self.reaches.stale = true;
        self.timers.no_later_than(Timer::Publish, self.now + PUBLISH_AFTER);
    }

    pub(super) fn publish_card(&mut self) {
        let (introduced, discovery) =
            (std::mem::take(&mut self.directory.introduced), self.policy.federation.discovery);
        let others = introduced.into_iter().filter_map(|site| self.member(site));
        let cards = [self.own_listing()].into_iter().chain(others.filter(|_| discovery == Discovery::On));
        for cards in in_batches(cards.filter(|_| discovery != Discovery::Off)) {
            self.emit(Output::Publish(cards));
        }
    }

    fn wants_link(&self, site: SiteId) -> bool {
        self.card.partners.binary_search(&site).is_ok()
            || self.peers.series_with(site).any(|series| {
                let last = series.offers().next_back().map(|offer| offer.issued);
                let ended = series.terminations().iter().map(|termination| termination.issued);
                series.in_force(self.now).is_some() || ended.chain(last).any(|at| self.now < at + FAREWELL)
            })
    }

    pub(super) fn review_directory(&mut self) {
        if !self.directory.stale {
            return;
        }
        self.review_card();
        self.directory.stale = false;
        let listings = &self.directory.listings;
        let neighbours = listings.range(self.me..).chain(listings.range(..self.me)).take(NEIGHBOURS);
        let known = self.peers.known.keys().filter(|site| self.wants_link(**site));
        let sites = neighbours.map(|(site, _)| site).chain(known);
        let addresses = |site: &SiteId| Some((*site, self.card_of(*site)?.addresses.clone()));
        let wanted: BTreeMap<_, _> = sites.filter_map(addresses).chain(self.invitations.inviters()).collect();
        let earlier = std::mem::replace(&mut self.directory.dialled, wanted.clone());
        for site in earlier.keys().filter(|site| !wanted.contains_key(site)) {
            self.emit(Output::HangUp(*site));
        }
        for (site, addresses) in wanted.into_iter().filter(|(site, new)| earlier.get(site) != Some(new)) {
            self.emit(Output::Dial(site, addresses));
        }
    }
}

fn in_batches(listings: impl Iterator<Item = Listing>) -> Vec<Vec<Listing>> {
    let (mut batches, mut bytes) = (Vec::<Vec<Listing>>::new(), 0);
    for listing in listings {
        let size = codec::encode(&listing).len();
        match batches.last_mut().filter(|_| bytes + size <= MOST_BYTES) {
            Some(batch) => batch.push(listing),
            None => {
                bytes = 0;
                batches.push(vec![listing]);
            }
        }
        bytes += size;
    }
    batches
}
