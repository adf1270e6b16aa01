//! Spreading new cards. A site tells some of its links which cards it has just stored, and they ask for those that they
//! lack. Whatever that misses is found when two sites next compare their directories.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Feature, Gossip, Hash, Listing, Mark, Message, Prefix, SiteId, Span, Time, codec};

use super::Peers;
use super::directory::{MOST_MEMBERS, discovers, passes_cards_on};
use crate::context::Context;
use crate::interface::{Dropped, authorise};
use crate::timers::Timer;

/// The fewest links that are told of a new card. A site then misses about one card in 400 until its next comparison.
const FEWEST_TOLD: usize = 6;

/// How long news waits before it is told, so that cards which come together go out in one message.
const TELL_AFTER: Span = Span(250);

/// The most bytes of cards in one message, unless a single card is larger.
const MOST_BYTES: usize = 256 << 10;

/// Strangers make a site ask older sites for their cards at most this often.
const ASK_OLDER_EVERY: Span = Span::seconds(10);

/// How a linked site keeps its directory up to date.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    /// It asks for the cards that it lacks.
    Asks,
    /// The same, and its summary has come. A `Directory` that follows is only meant for a site that cannot read that.
    HasSummarised,
    /// It reads no [`Gossip`], so it is sent cards unasked.
    TakesAll,
}

pub(super) struct Spreading {
    /// Whether this site reads and sends [`Gossip`].
    is_on_demand: bool,
    /// The manner of each linked site that has shown it.
    manners: BTreeMap<SiteId, Manner>,
    /// The sites whose new cards are yet to be told of, each with the site from which the card came.
    untold: Vec<(SiteId, SiteId)>,
    /// When an older site may next be asked because of a stranger.
    may_ask_older: Time,
}

impl Spreading {
    pub(super) fn new(cx: &Context) -> Self {
        let is_on_demand = cx.config.features.contains(&Feature::OnDemand);
        Self { is_on_demand, manners: BTreeMap::new(), untold: Vec::new(), may_ask_older: Time(0) }
    }

    /// Whether the site is linked, and has shown that it reads [`Gossip`].
    pub(super) fn asks(&self, site: SiteId) -> bool {
        self.manners.get(&site).is_some_and(|manner| *manner != Manner::TakesAll)
    }

    pub(super) fn forget(&mut self, site: SiteId) {
        self.manners.remove(&site);
    }

    pub(super) fn tell_soon(&mut self, cx: &mut Context, site: SiteId, source: SiteId) {
        if passes_cards_on(cx) || site == cx.me && discovers(cx) {
            self.untold.push((site, source));
            cx.timers.no_later_than(Timer::Publish, cx.now + TELL_AFTER);
        }
    }
}

impl Peers {
    /// How many links are told of a new card. A large federation has more news, so each site tells fewer links, and the
    /// bytes for that stay level. In a small federation every link is told.
    pub(super) fn fanout(&self) -> usize {
        (MOST_MEMBERS / self.members().len().max(1)).max(FEWEST_TOLD)
    }

    /// Returns the linked members that ask for cards, and those that do not or have not said.
    fn linked_members(&self, cx: &Context) -> (Vec<SiteId>, Vec<SiteId>) {
        cx.connected().filter(|site| self.is_member(*site)).partition(|site| self.spreading.asks(*site))
    }

    fn pick(&self, cx: &mut Context, sites: Vec<SiteId>) -> Vec<SiteId> {
        if sites.len() > self.fanout() { cx.rng.choose_multiple(sites, self.fanout()) } else { sites }
    }

    /// Tells of the cards that have been stored or issued since the last time. Every link hears of this site's own card.
    pub(crate) fn tell_news(&mut self, cx: &mut Context) {
        let mut untold = std::mem::take(&mut self.spreading.untold);
        let mut seen = BTreeSet::new();
        untold.retain(|(site, _)| seen.insert(*site) && (*site == self.me || passes_cards_on(cx)));
        let news_for = |to: SiteId| {
            untold.iter().filter(move |(site, source)| *site != to && *source != to).map(|(site, _)| *site)
        };
        let (asking, others) = self.linked_members(cx);
        for to in if seen.contains(&self.me) { asking } else { self.pick(cx, asking) } {
            let marks: Vec<_> = news_for(to).filter_map(|site| self.mark_of(site)).collect();
            send_news(cx, to, &marks);
        }
        for to in others.into_iter().filter(|site| self.spreading.manners.contains_key(site)) {
            for cards in in_batches(news_for(to).filter_map(|site| self.shown_listing(cx, site)).collect()) {
                cx.send(to, Message::Cards(cards));
            }
        }
    }

    fn mark_of(&self, site: SiteId) -> Option<Mark> {
        Some(Mark { site: Prefix::of(&site.0), rank: self.rank_of(site)? })
    }

    /// Begins a comparison with a linked member. Until the member has shown what it reads, it gets both kinds of digest.
    pub(crate) fn send_directory(&self, cx: &mut Context, site: SiteId) {
        if !discovers(cx) || !self.is_member(site) || !cx.is_connected(site) {
            return;
        }
        let digest = self.digest(self.card.id());
        if self.spreading.is_on_demand {
            cx.send(site, Message::Gossip(Gossip::Summary(digest)));
        }
        if !self.spreading.asks(site) {
            cx.send(site, Message::Directory { own: self.own_listing(cx), digest });
        }
    }

    /// Asks an older site for its cards if a site that is not known as a member has connected. It may have joined through an
    /// older site, and those announce a newcomer only to each other.
    pub(crate) fn ask_about_stranger(&mut self, cx: &mut Context, site: SiteId) {
        if self.is_member(site) || cx.now < self.spreading.may_ask_older {
            return;
        }
        let is_older = |site: &SiteId| self.spreading.manners.get(site) == Some(&Manner::TakesAll);
        let older: Vec<_> = self.linked_members(cx).1.into_iter().filter(is_older).collect();
        if let Some(older) = cx.rng.choice(older) {
            self.spreading.may_ask_older = cx.now + ASK_OLDER_EVERY;
            self.send_directory(cx, older);
        }
    }

    /// Begins the comparisons that make up for lost news.
    pub(crate) fn compare_directories(&self, cx: &mut Context) {
        let (asking, others) = self.linked_members(cx);
        for site in self.pick(cx, asking).into_iter().chain(others) {
            self.send_directory(cx, site);
        }
    }

    /// Takes in gossip, and says whether the sender has turned out to hold no card of this site. A sender that is no member
    /// is ignored and not refused, since it may become a member in a moment.
    pub(crate) fn on_gossip(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        gossip: Gossip,
    ) -> Result<bool, Dropped> {
        gossip.check()?;
        if !self.spreading.is_on_demand || !cx.is_connected(from) {
            return Ok(false);
        }
        if matches!(gossip, Gossip::Summary(_)) {
            self.spreading.manners.insert(from, Manner::HasSummarised);
        } else if !self.spreading.asks(from) {
            self.spreading.manners.insert(from, Manner::Asks);
        }
        if !discovers(cx) || !self.is_member(from) {
            return Ok(false);
        }
        match gossip {
            Gossip::Summary(digest) => self.on_summary(cx, from, digest),
            Gossip::Compare(sectors) => self.on_comparison(cx, from, sectors),
            Gossip::News(marks) => self.fetch_newer(cx, from, &marks),
            Gossip::Request(sites) => {
                self.on_request(cx, from, &sites);
                return Ok(sites.contains(&(Prefix::of(&self.me.0), None)));
            }
            Gossip::Supply(cards) => self.on_supply(cx, from, cards)?,
        }
        Ok(false)
    }

    /// Takes in the sender's card. If the sender cannot ask for cards and its digest differs, it is sent all of them, and
    /// the result is true.
    pub(crate) fn on_directory(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        own: Listing,
        digest: Hash,
    ) -> Result<bool, Dropped> {
        authorise(own.site() == from, "another site's card as its own")?;
        self.take_in(cx, from, own)?;
        let asks = self.spreading.manners.get(&from) == Some(&Manner::HasSummarised);
        if cx.is_connected(from) {
            self.spreading.manners.insert(from, if asks { Manner::Asks } else { Manner::TakesAll });
        }
        if asks || !discovers(cx) || !self.is_member(from) || digest == self.digest(self.card.id()) {
            return Ok(false);
        }
        let mut sites = vec![self.me];
        // The sender may lack only this site's newest card, as happens after every restart.
        if Some(digest) != self.earlier_digest() && !is_planted(Bug::GossipNotRepaired) {
            sites.extend(self.walk(cx));
        }
        for cards in in_batches(sites.into_iter().filter_map(|site| self.shown_listing(cx, site)).collect()) {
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
        if self.is_member(from) {
            for listing in cards {
                self.take_in(cx, from, listing)?;
            }
        }
        Ok(())
    }
}

pub(super) fn send_news(cx: &mut Context, to: SiteId, marks: &[Mark]) {
    for marks in marks.chunks(Gossip::MOST_ENTRIES) {
        cx.send(to, Message::Gossip(Gossip::News(marks.into())));
    }
}

/// Divides cards among messages, and keeps their order.
pub(super) fn in_batches<T: serde::Serialize>(cards: Vec<T>) -> Vec<Vec<T>> {
    let (mut batches, mut bytes) = (Vec::<Vec<T>>::new(), 0);
    for card in cards {
        let size = codec::encode(&card).len();
        match batches.last_mut() {
            Some(batch) if bytes + size <= MOST_BYTES && batch.len() < Gossip::MOST_ENTRIES => {
                batch.push(card)
            }
            _ => {
                bytes = 0;
                batches.push(vec![card]);
            }
        }
        bytes += size;
    }
    batches
}
