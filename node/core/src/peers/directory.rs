//! The federation's members, and this site's own card.
//!
//! A site is a member if a member's card lists it as a partner, starting from this site's own card. Every first agreement
//! comes from an invitation, so only sites with a chain of invitations are heard.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{About, Card, Hash, Listing, Message, Name, Signed, SiteId, Span, Time, codec};

use super::Peers;
use crate::config::Discovery;
use crate::context::Context;
use crate::facts::Fact;
use crate::interface::{Dropped, Output, authorise};
use crate::records::{Peer, Record};
use crate::timers::Timer;

const MOST_MEMBERS: usize = 16_384;
/// Besides its partners, a site keeps links to the members that follow it by id, so that gossip needs no hub.
const NEIGHBOURS: usize = 12;

/// The least time between two cards, so that many agreements in a row make one card.
const LEAST_GAP: Span = Span::seconds(1);

/// How long a new card waits before it is published. A new partner's own new card can arrive meanwhile, so that both cards
/// go out together.
const PUBLISH_AFTER: Span = Span(250);

/// The most bytes of cards in one message, unless a single card is larger.
const MOST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Directory {
    /// Each card's rank and id, and its site's name. The cards themselves are in the store, so that a member costs little
    /// memory.
    listings: BTreeMap<SiteId, ((u32, Time), Hash, Name)>,
    /// The cards of the present batch, which the store does not have yet.
    unstored: BTreeMap<SiteId, Listing>,
    /// The members, with or without a card.
    listed: BTreeSet<SiteId>,
    /// The id of this site's previous card.
    earlier: Option<Hash>,
    /// The partners whose cards go out with this site's next card.
    introduced: Vec<SiteId>,
    /// The sites to which the driver keeps links, with their addresses.
    dialled: BTreeMap<SiteId, Vec<String>>,
    /// Whether the card's partners or the links may have to change.
    needs_review: bool,
}

/// The card that the config calls for, without its partners.
pub(super) fn card_from_config(cx: &Context, issued: Time) -> Card {
    Card {
        issued,
        configured: cx.now,
        version: env!("CARGO_PKG_VERSION").parse().expect("a release's number is a name"),
        partners: vec![],
        relays: cx.config.federation.relays,
        vo: cx.own_vo(),
        addresses: cx.config.addresses.clone(),
        pools: cx.config.pools.clone(),
        input_limit: cx.config.input_limit,
        output_limit: cx.config.output_limit,
        features: vec![],
        disk_limit: 0,
    }
}

fn discovers(cx: &Context) -> bool {
    cx.config.federation.discovery != Discovery::Off
}

fn passes_cards_on(cx: &Context) -> bool {
    cx.config.federation.discovery == Discovery::On
}

impl Peers {
    /// The members whose cards this site has, with their names.
    pub(crate) fn members(&self) -> impl ExactSizeIterator<Item = (SiteId, &Name)> {
        self.directory.listings.iter().map(|(site, (.., name))| (*site, name))
    }

    pub(super) fn member_name(&self, site: SiteId) -> Option<&Name> {
        self.directory.listings.get(&site).map(|(.., name)| name)
    }

    pub(crate) fn member(&self, cx: &Context, site: SiteId) -> Option<Listing> {
        self.directory.listings.get(&site)?;
        self.directory.unstored.get(&site).cloned().or_else(|| cx.store.listing(site))
    }

    pub(crate) fn is_member(&self, site: SiteId) -> bool {
        self.directory.listed.contains(&site)
    }

    /// The newest card of a member or a former partner.
    pub(crate) fn card_of(&self, cx: &Context, site: SiteId) -> Option<Signed<Card>> {
        let known = self.get(site).map(|peer| &peer.about.card);
        let is_listed = |card: &&Signed<Card>| {
            self.directory.listings.get(&site).is_none_or(|(_, id, _)| *id == card.id())
        };
        known.filter(is_listed).cloned().or_else(|| Some(self.member(cx, site)?.card))
    }

    /// Makes a record for a member from its gossiped card alone. Returns `None` if there is no card, or no room for one more
    /// known site.
    pub(crate) fn first_impression(&self, cx: &Context, site: SiteId) -> Option<Peer> {
        let Listing { certificate, card } =
            self.member(cx, site).filter(|_| self.known.len() < 2 * Card::MOST_PARTNERS)?;
        Some(Peer {
            certificates: vec![certificate],
            about: About { card, revision: 0, rules: vec![], reach: vec![] },
        })
    }

    fn own_listing(&self, cx: &Context) -> Listing {
        Listing { certificate: cx.identity.key.certificate().clone(), card: self.card.clone() }
    }

    pub(crate) fn restore_listing(&mut self, cx: &mut Context, listing: &Listing) {
        cx.emit(Output::Member(listing.site(), Some(listing.clone())));
        let name = listing.certificate.name.clone();
        self.directory.listings.insert(listing.site(), (listing.rank(), listing.card.id(), name));
    }

    /// Notes the id of the card that the site had when it last ran.
    pub(crate) fn restore_earlier_card(&mut self, id: Option<Hash>) {
        self.directory.earlier = id;
    }

    /// Notes that the store now has the cards of the present batch.
    pub(crate) fn flush(&mut self) {
        self.directory.unstored.clear();
    }

    fn is_news(&self, listing: &Listing) -> bool {
        self.is_member(listing.site())
            && self.directory.listings.get(&listing.site()).is_none_or(|(rank, ..)| *rank < listing.rank())
    }

    /// Stores a checked card if it is news.
    pub(super) fn list(&mut self, cx: &mut Context, listing: Listing) {
        if self.is_news(&listing) && self.store_listing(cx, listing) {
            self.count_members(cx);
        }
    }

    /// Stores a member's card. Returns true if it lacks a partner that the earlier card had, so that the members must be
    /// counted again.
    fn store_listing(&mut self, cx: &mut Context, listing: Listing) -> bool {
        let site = listing.site();
        let partners: BTreeSet<_> = listing.card.partners.iter().copied().collect();
        let has_lost = self
            .member(cx, site)
            .is_some_and(|old| !old.card.partners.iter().all(|one| partners.contains(one)));
        cx.write(Record::Listing(site, Some(listing.clone())));
        self.restore_listing(cx, &listing);
        self.directory.unstored.insert(site, listing);
        self.review_directory_soon();
        cx.note(Fact::CardListed(site));
        if !has_lost && discovers(cx) {
            for partner in partners {
                let listed = &mut self.directory.listed;
                if partner != self.me && listed.len() < MOST_MEMBERS && listed.insert(partner) {
                    self.send_directory(cx, partner);
                }
            }
        }
        has_lost
    }

    /// The sites that chains of cards lead to, nearest first.
    fn walk(&self, cx: &Context) -> Vec<SiteId> {
        let (mut found, mut seen) = (Vec::new(), BTreeSet::from([self.me]));
        let mut cards = VecDeque::from([self.card.clone()]);
        while let Some(card) = cards.pop_front() {
            let room = MOST_MEMBERS - found.len();
            for site in card.partners.iter().filter(|site| seen.insert(**site)).take(room) {
                found.push(*site);
                cards.extend(self.member(cx, *site).filter(|_| discovers(cx)).map(|listing| listing.card));
            }
        }
        found
    }

    /// Forgets the sites that no chain leads to any more, and lists the cards that partners have shown themselves.
    fn count_members(&mut self, cx: &mut Context) {
        let mut has_lost = true;
        while std::mem::take(&mut has_lost) {
            self.directory.listed = self.walk(cx).into_iter().collect();
            let Directory { listings, listed, .. } = &mut self.directory;
            for (site, _) in listings.extract_if(.., |site, _| !listed.contains(site)) {
                cx.write(Record::Listing(site, None));
                cx.emit(Output::Member(site, None));
            }
            let partners: Vec<_> =
                self.card.partners.iter().filter_map(|site| self.get(*site)?.listing()).collect();
            for listing in partners {
                has_lost |= self.is_news(&listing) && self.store_listing(cx, listing);
            }
        }
        self.review_directory_soon();
    }

    fn take_in(&mut self, cx: &mut Context, listings: Vec<Listing>) -> Result<(), Dropped> {
        for listing in listings {
            if discovers(cx) && self.is_news(&listing) {
                listing.verify()?;
                self.list(cx, listing);
            }
        }
        Ok(())
    }

    /// Takes in gossip, and says whether it may be passed on. It may be if all its cards are sound and belong to members,
    /// and at least one card is the newest that this site has of that member.
    pub(crate) fn hear(&mut self, cx: &mut Context, listings: Vec<Listing>) -> Result<bool, Dropped> {
        self.take_in(cx, listings.clone())?;
        let own = self.own_listing(cx);
        let held = |listing: &Listing| {
            self.member(cx, listing.site()).or((listing.site() == self.me).then(|| own.clone()))
        };
        let (newest, older): (Vec<_>, Vec<_>) =
            listings.iter().partition(|listing| held(listing).as_ref() == Some(listing));
        let is_worth_it = !newest.is_empty() && older.iter().all(|listing| held(listing).is_some());
        older.iter().filter(|_| is_worth_it).try_for_each(|listing| listing.verify())?;
        Ok(is_worth_it && passes_cards_on(cx))
    }

    /// Returns a digest of all the cards that this site has, taking `own` as the id of this site's card.
    fn digest(&self, own: Hash) -> Hash {
        let cards = self.directory.listings.values().map(|(_, id, _)| id);
        Hash(cards.fold(own.0, |sum, id| std::array::from_fn(|index| sum[index] ^ id.0[index])))
    }

    pub(crate) fn send_directory(&self, cx: &mut Context, site: SiteId) {
        if discovers(cx) && self.is_member(site) && cx.is_connected(site) {
            cx.send(
                site,
                Message::Directory { own: self.own_listing(cx), digest: self.digest(self.card.id()) },
            );
        }
    }

    /// Sends the cards that the sender may have missed in gossip, and says whether its digest differed. A sender that is no
    /// member is ignored and not refused, since it may become a member in a moment.
    pub(crate) fn on_directory(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        own: Listing,
        digest: Hash,
    ) -> Result<bool, Dropped> {
        authorise(own.site() == from, "another site's card as its own")?;
        self.take_in(cx, vec![own])?;
        if !discovers(cx) || !self.is_member(from) || digest == self.digest(self.card.id()) {
            return Ok(false);
        }
        // The sender may lack only this site's newest card, as happens after every restart.
        let lacks_more = self.directory.earlier.is_none_or(|earlier| digest != self.digest(earlier));
        let sends_others = lacks_more && passes_cards_on(cx) && !is_planted(Bug::GossipNotRepaired);
        let others = sends_others
            .then(|| self.walk(cx))
            .into_iter()
            .flatten()
            .filter_map(|site| self.member(cx, site));
        for cards in in_batches([self.own_listing(cx)].into_iter().chain(others)) {
            cx.send(from, Message::Cards(cards));
        }
        Ok(true)
    }

    pub(crate) fn on_cards(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        cards: Vec<Listing>,
    ) -> Result<(), Dropped> {
        if self.is_member(from) { self.take_in(cx, cards) } else { Ok(()) }
    }

    /// Issues a new card if the partners have changed, as soon as it may.
    pub(crate) fn review_card(&mut self, cx: &mut Context, partners: Vec<SiteId>) {
        if partners == self.card.partners {
            return;
        }
        let new: Vec<_> =
            partners.iter().filter(|site| self.card.partners.binary_search(site).is_err()).collect();
        // A site that has just joined is heard only through this card, so its card does not wait.
        if cx.now < self.card.issued + LEAST_GAP && new.iter().all(|site| self.is_member(**site)) {
            return cx.timers.no_later_than(Timer::Directory, self.card.issued + LEAST_GAP);
        }
        self.directory.introduced.extend(new);
        self.issue_card(cx, Card { partners, ..Card::clone(&self.card) });
    }

    /// Issues the card for a config that has just been put in force.
    pub(crate) fn announce_config(&mut self, cx: &mut Context, partners: Vec<SiteId>) {
        self.issue_card(cx, Card { partners, ..card_from_config(cx, self.card.issued) });
    }

    fn issue_card(&mut self, cx: &mut Context, card: Card) {
        self.directory.earlier = Some(self.card.id());
        self.card = cx.sign(Card { issued: cx.now.max(card.issued + Span(1)), ..card });
        cx.write(Record::Card(self.card.clone()));
        self.count_members(cx);
        cx.note(Fact::CardIssued);
        cx.timers.no_later_than(Timer::Publish, cx.now + PUBLISH_AFTER);
    }

    pub(crate) fn publish_card(&mut self, cx: &mut Context) {
        let introduced = std::mem::take(&mut self.directory.introduced);
        let others =
            introduced.into_iter().filter(|_| passes_cards_on(cx)).filter_map(|site| self.member(cx, site));
        let cards = [self.own_listing(cx)].into_iter().chain(others);
        for cards in in_batches(cards.filter(|_| discovers(cx))) {
            cx.emit(Output::Publish(cards));
        }
    }

    /// Has the card and the links looked at before the present step ends.
    pub(crate) fn review_directory_soon(&mut self) {
        self.directory.needs_review = true;
    }

    pub(crate) fn is_directory_due(&self) -> bool {
        self.directory.needs_review
    }

    /// Keeps links to the site's partners and neighbours, to the known sites for which `has_business` is true, and to the
    /// `inviters`.
    pub(crate) fn review_links(
        &mut self,
        cx: &mut Context,
        has_business: impl Fn(SiteId) -> bool,
        inviters: impl Iterator<Item = (SiteId, Vec<String>)>,
    ) {
        self.directory.needs_review = false;
        let listings = &self.directory.listings;
        let neighbours = listings.range(self.me..).chain(listings.range(..self.me)).take(NEIGHBOURS);
        let known =
            self.known().filter(|site| self.card.partners.binary_search(site).is_ok() || has_business(*site));
        let addresses = |site| Some((site, self.card_of(cx, site)?.addresses.clone()));
        let wanted: BTreeMap<_, _> =
            neighbours.map(|(site, _)| *site).chain(known).filter_map(addresses).chain(inviters).collect();
        let earlier = std::mem::replace(&mut self.directory.dialled, wanted.clone());
        for site in earlier.keys().filter(|site| !wanted.contains_key(site)) {
            cx.emit(Output::HangUp(*site));
        }
        for (site, addresses) in wanted.into_iter().filter(|(site, new)| earlier.get(site) != Some(new)) {
            cx.emit(Output::Dial(site, addresses));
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
