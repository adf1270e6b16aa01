//! The federation's members, and this site's own card.
//!
//! A site is a member if a member's card lists it as a partner, starting from this site's own card. Every first agreement
//! comes from an invitation, so only sites with a chain of invitations are heard.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;

use intertie_protocol::{About, Card, Hash, Listing, Name, Signed, SiteId, Span, Time};

use super::Peers;
use crate::config::Discovery;
use crate::context::Context;
use crate::facts::Fact;
use crate::interface::{Dropped, Output};
use crate::records::{Peer, Record};
use crate::timers::Timer;

pub(super) const MOST_MEMBERS: usize = 16_384;
/// Besides its partners, a site keeps links to the members that follow it by id, so that gossip needs no hub.
const NEIGHBOURS: usize = 12;

/// The least time between two cards, so that many agreements in a row make one card.
const LEAST_GAP: Span = Span::seconds(1);

/// A card's [rank](Listing::rank).
pub(super) type Rank = (u32, Time);

#[derive(Default)]
pub(super) struct Directory {
    /// Each card's rank and id, and its site's name. The cards themselves are in the store, so that a member costs little
    /// memory.
    listings: BTreeMap<SiteId, (Rank, Hash, Name)>,
    /// The exclusive or of the ids in `listings`.
    sum: [u8; 32],
    /// The cards of the present batch, which the store does not have yet.
    unstored: BTreeMap<SiteId, Listing>,
    /// The members, with or without a card.
    listed: BTreeSet<SiteId>,
    /// The id of this site's previous card.
    earlier: Option<Hash>,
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

pub(super) fn discovers(cx: &Context) -> bool {
    cx.config.federation.discovery != Discovery::Off
}

pub(super) fn passes_cards_on(cx: &Context) -> bool {
    cx.config.federation.discovery == Discovery::On
}

fn xor(sum: [u8; 32], id: Hash) -> [u8; 32] {
    std::array::from_fn(|index| sum[index] ^ id.0[index])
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

    /// The members in a range of ids, with or without a card.
    pub(super) fn members_within(&self, ids: RangeInclusive<SiteId>) -> Vec<SiteId> {
        self.directory.listed.range(ids).copied().collect()
    }

    fn own_rank(&self) -> Rank {
        (self.card.key_serial(), self.card.issued)
    }

    /// The rank of a member's card, or of this site's own.
    pub(super) fn rank_of(&self, site: SiteId) -> Option<Rank> {
        if site == self.me { Some(self.own_rank()) } else { Some(self.directory.listings.get(&site)?.0) }
    }

    pub(super) fn card_id_of(&self, member: SiteId) -> Option<Hash> {
        Some(self.directory.listings.get(&member)?.1)
    }

    /// The site, rank and id of each card in a range that others may be told of. A gateway tells only of its own.
    pub(super) fn shown(
        &self,
        cx: &Context,
        ids: RangeInclusive<SiteId>,
    ) -> impl Iterator<Item = (SiteId, Rank, Hash)> {
        let own = ids.contains(&self.me).then(|| (self.me, self.own_rank(), self.card.id()));
        let others = passes_cards_on(cx).then(|| self.directory.listings.range(ids)).into_iter().flatten();
        own.into_iter().chain(others.map(|(site, (rank, id, _))| (*site, *rank, *id)))
    }

    /// Returns a site's card if others may be given it.
    pub(super) fn shown_listing(&self, cx: &Context, site: SiteId) -> Option<Listing> {
        match site == self.me {
            true => discovers(cx).then(|| self.own_listing(cx)),
            false => self.member(cx, site).filter(|_| passes_cards_on(cx)),
        }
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

    pub(super) fn own_listing(&self, cx: &Context) -> Listing {
        Listing { certificate: cx.identity.key.certificate().clone(), card: self.card.clone() }
    }

    pub(crate) fn restore_listing(&mut self, cx: &mut Context, listing: &Listing) {
        cx.emit(Output::Member(listing.site(), Some(listing.clone())));
        let name = listing.certificate.name.clone();
        let Directory { listings, sum, .. } = &mut self.directory;
        *sum = xor(*sum, listing.card.id());
        if let Some((_, replaced, _)) =
            listings.insert(listing.site(), (listing.rank(), listing.card.id(), name))
        {
            *sum = xor(*sum, replaced);
        }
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

    /// Stores a checked card if it is news. `source` is the site that it came from.
    pub(super) fn list(&mut self, cx: &mut Context, source: SiteId, listing: Listing) {
        if self.is_news(&listing) && self.store_listing(cx, source, listing) {
            self.count_members(cx);
        }
    }

    /// Stores a member's card. Returns true if it lacks a partner that the earlier card had, so that the members must be
    /// counted again.
    fn store_listing(&mut self, cx: &mut Context, source: SiteId, listing: Listing) -> bool {
        let site = listing.site();
        let partners: BTreeSet<_> = listing.card.partners.iter().copied().collect();
        let old = self.member(cx, site);
        let has_lost = old.iter().flat_map(|old| &old.card.partners).any(|one| !partners.contains(one));
        self.fetching.note_change(old.as_ref(), &listing);
        self.spreading.tell_soon(cx, site, source);
        if discovers(cx) {
            self.fetch_missing(cx, source, &listing.card.partners);
        }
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
    #[expect(clippy::disallowed_types, reason = "the set is only looked into, so its order cannot matter")]
    pub(super) fn walk(&self, cx: &Context) -> Vec<SiteId> {
        let (mut found, mut seen) = (Vec::new(), std::collections::HashSet::from([self.me]));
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
        let outsiders: Vec<_> = cx.connected().filter(|site| !self.is_member(*site)).collect();
        let mut has_lost = true;
        while std::mem::take(&mut has_lost) {
            self.directory.listed = self.walk(cx).into_iter().collect();
            let Directory { listings, listed, sum, .. } = &mut self.directory;
            for (site, (_, id, _)) in listings.extract_if(.., |site, _| !listed.contains(site)) {
                *sum = xor(*sum, id);
                cx.write(Record::Listing(site, None));
                cx.emit(Output::Member(site, None));
            }
            let partners: Vec<_> =
                self.card.partners.iter().filter_map(|site| self.get(*site)?.listing()).collect();
            for listing in partners {
                has_lost |= self.is_news(&listing) && self.store_listing(cx, listing.site(), listing);
            }
        }
        // Those that have become members are greeted as such.
        for site in outsiders {
            self.send_directory(cx, site);
        }
        self.review_directory_soon();
    }

    /// Checks and stores a card that a member has sent, if it is news.
    pub(super) fn take_in(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        listing: Listing,
    ) -> Result<(), Dropped> {
        if discovers(cx) && self.is_news(&listing) {
            listing.verify()?;
            self.list(cx, from, listing);
        }
        Ok(())
    }

    /// Returns a digest of all the cards that this site has, taking `own` as the id of this site's card.
    pub(super) fn digest(&self, own: Hash) -> Hash {
        Hash(xor(self.directory.sum, own))
    }

    /// Returns the digest of a site that lacks nothing but this site's newest card.
    pub(super) fn earlier_digest(&self) -> Option<Hash> {
        self.directory.earlier.map(|earlier| self.digest(earlier))
    }

    /// Issues a new card if the partners have changed, as soon as it may.
    pub(crate) fn review_card(&mut self, cx: &mut Context, partners: Vec<SiteId>) {
        if partners == self.card.partners {
            return;
        }
        // A site that has just joined is heard only through this card, so its card does not wait.
        if cx.now < self.card.issued + LEAST_GAP && partners.iter().all(|site| self.is_member(*site)) {
            return cx.timers.no_later_than(Timer::Directory, self.card.issued + LEAST_GAP);
        }
        self.issue_card(cx, Card { partners, ..Card::clone(&self.card) });
    }

    /// Issues the card for a config that has just been put in force.
    pub(crate) fn announce_config(&mut self, cx: &mut Context, partners: Vec<SiteId>) {
        self.issue_card(cx, Card { partners, ..card_from_config(cx, self.card.issued) });
    }

    fn issue_card(&mut self, cx: &mut Context, card: Card) {
        let earlier = self.own_listing(cx);
        self.directory.earlier = Some(self.card.id());
        self.card = cx.sign(Card { issued: cx.now.max(card.issued + Span(1)), ..card });
        cx.write(Record::Card(self.card.clone()));
        self.fetching.note_change(Some(&earlier), &self.own_listing(cx));
        self.spreading.tell_soon(cx, self.me, self.me);
        self.count_members(cx);
        cx.note(Fact::CardIssued);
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
