//! Asking for cards, and supplying them. Each card is asked of one site at a time, so that it arrives once.

use std::collections::{BTreeMap, VecDeque};

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Gossip, Listing, Mark, Message, Prefix, Revision, SiteId, Span, Supplied, Time};

use super::Peers;
use super::directory::Rank;
use super::gossip::in_batches;
use crate::context::Context;
use crate::interface::Dropped;
use crate::timers::Timer;

/// How long a site has to supply a card before the next site is asked.
const SUPPLY_WITHIN: Span = Span::seconds(10);
/// The most sites that are kept in mind as holders of one card.
const MOST_HOLDERS: usize = 4;
/// For so long a site that did not supply what it had told of comes after all other holders.
const DOUBTED_FOR: Span = Span::minutes(30);
/// The wanted cards are gone through at most once in a millisecond for each so many of them.
const WALKED_IN_A_MILLISECOND: u64 = 256;
/// The most revisions that are kept. A card whose revision has been dropped is supplied whole.
const MOST_REVISIONS: usize = 128;

#[derive(Default)]
pub(super) struct Fetching {
    /// The members of which a newer card is to be had.
    wanted: BTreeMap<SiteId, Wanted>,
    /// How the latest cards differ from the cards that they have replaced. The newest comes last.
    revisions: VecDeque<Revision>,
    /// The sites that have failed to supply a card, each with the time at which that is forgotten. Nothing proves the rank in a
    /// site's news, so a few sites could otherwise crowd out all honest holders.
    doubted: BTreeMap<SiteId, Time>,
    /// The earliest time at which the wanted cards are gone through again.
    next_walk: Time,
}

#[derive(Default)]
struct Wanted {
    /// The site that has been asked, the rank that it has told of, and the time at which its turn ends.
    asked: Option<(SiteId, Rank, Time)>,
    /// The sites that can be asked next, each with the rank that it has told of.
    holders: VecDeque<(SiteId, Rank)>,
}

impl Fetching {
    /// Notes that a site's card has been replaced, or that it has its first.
    pub(super) fn note_change(&mut self, old: Option<&Listing>, new: &Listing) {
        self.revisions.retain(|revision| revision.site != new.site());
        self.revisions.extend(old.and_then(|old| Revision::between(old, new)));
        if self.revisions.len() > MOST_REVISIONS {
            self.revisions.pop_front();
        }
    }

    fn want(&mut self, cx: &mut Context, site: SiteId, holder: SiteId, rank: Rank) {
        let worth = |(holder, rank)| (!self.doubted.contains_key(&holder), rank);
        let holders = &mut self.wanted.entry(site).or_default().holders;
        if let Some((_, told)) = holders.iter_mut().find(|(known, _)| *known == holder) {
            *told = rank.max(*told);
        } else if holders.len() < MOST_HOLDERS {
            holders.push_back((holder, rank));
        } else if let Some(worst) = holders.iter_mut().min_by_key(|one| worth(**one))
            && worth(*worst) < worth((holder, rank))
        {
            *worst = (holder, rank);
        }
        self.walk_soon(cx);
    }

    fn note_answer(&mut self, cx: &mut Context, from: SiteId, about: Prefix) {
        for (_, wanted) in self.wanted.range_mut(about.sites()) {
            if let Some((.., until)) = wanted.asked.as_mut().filter(|(asked, ..)| *asked == from) {
                *until = cx.now;
            }
        }
        self.walk_soon(cx);
    }

    fn walk_soon(&self, cx: &mut Context) {
        cx.timers.no_later_than(Timer::Fetch, self.next_walk.max(cx.now));
    }
}

impl Peers {
    /// Has those of a holder's cards fetched that are newer than this site's.
    pub(super) fn fetch_newer(&mut self, cx: &mut Context, holder: SiteId, marks: &[Mark]) {
        for mark in marks {
            for site in self.members_within(mark.site.sites()) {
                let held = self.rank_of(site);
                if held < Some(mark.rank) && !(held.is_some() && is_planted(Bug::StaleCardKept)) {
                    self.fetching.want(cx, site, holder, mark.rank);
                }
            }
        }
    }

    /// Has the cards fetched that this site lacks of a card's partners. Whoever holds a card usually holds those too, and a
    /// linked partner is asked for its own.
    pub(super) fn fetch_missing(&mut self, cx: &mut Context, holder: SiteId, partners: &[SiteId]) {
        for &site in partners {
            if self.rank_of(site).is_none() {
                let holder = if self.spreading.asks(site) { site } else { holder };
                self.fetching.want(cx, site, holder, Rank::default());
            }
        }
    }

    /// Asks for each wanted card that nobody is about to supply.
    pub(crate) fn request_cards(&mut self, cx: &mut Context) {
        let mut requests = BTreeMap::<SiteId, BTreeMap<Prefix, Option<Prefix>>>::new();
        let mut all = std::mem::take(&mut self.fetching.wanted);
        let mut doubted = std::mem::take(&mut self.fetching.doubted);
        doubted.retain(|_, until| *until > cx.now);
        self.fetching.next_walk = cx.now + Span(all.len() as u64 / WALKED_IN_A_MILLISECOND);
        all.retain(|site, Wanted { asked, holders }| {
            let over = asked.take_if(|(holder, _, until)| *until <= cx.now || !self.spreading.asks(*holder));
            // A holder with the default rank was only guessed, and has told of nothing.
            let is_broken = |rank: Rank| rank != Rank::default() && self.rank_of(*site) < Some(rank);
            if let Some((holder, ..)) = over.filter(|(_, rank, _)| is_broken(*rank)) {
                doubted.insert(holder, cx.now + DOUBTED_FOR);
            }
            holders
                .retain(|(holder, rank)| self.spreading.asks(*holder) && self.rank_of(*site) < Some(*rank));
            let next = holders.iter().position(|(holder, _)| !doubted.contains_key(holder)).unwrap_or(0);
            if asked.is_none()
                && self.is_member(*site)
                && let Some((holder, rank)) = holders.remove(next)
            {
                *asked = Some((holder, rank, cx.now + SUPPLY_WITHIN));
                let held = self.card_id_of(*site).map(|id| Prefix::of(&id.0));
                requests.entry(holder).or_default().insert(Prefix::of(&site.0), held);
            }
            asked.is_some()
        });
        let first_due = all.values().filter_map(|wanted| Some(wanted.asked?.2)).min();
        cx.timers.set(Timer::Fetch, first_due.unwrap_or(Time::NEVER));
        (self.fetching.wanted, self.fetching.doubted) = (all, doubted);
        for (holder, sites) in requests {
            for sites in Vec::from_iter(sites).chunks(Gossip::MOST_ENTRIES) {
                cx.send(holder, Message::Gossip(Gossip::Request(sites.into())));
            }
        }
    }

    pub(super) fn on_request(&self, cx: &mut Context, from: SiteId, sites: &[(Prefix, Option<Prefix>)]) {
        let mut answers = Vec::new();
        for &(prefix, held) in sites {
            let others = self.shown(cx, prefix.sites()).filter(|(.., id)| Some(Prefix::of(&id.0)) != held);
            let supplied: Vec<_> = others.filter_map(|(site, ..)| self.supply(cx, site, held)).collect();
            if supplied.is_empty() {
                answers.push(Supplied::Lacking(prefix));
            }
            answers.extend(supplied);
        }
        for answers in in_batches(answers) {
            cx.send(from, Message::Gossip(Gossip::Supply(answers)));
        }
    }

    fn supply(&self, cx: &Context, site: SiteId, held: Option<Prefix>) -> Option<Supplied> {
        match self.fetching.revisions.iter().rfind(|one| one.site == site && Some(one.base) == held) {
            Some(revision) => Some(Supplied::Revised(revision.clone())),
            None => self.shown_listing(cx, site).map(Supplied::Whole),
        }
    }

    pub(super) fn on_supply(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        answers: Vec<Supplied>,
    ) -> Result<(), Dropped> {
        for answer in answers {
            let (about, listing) = match answer {
                Supplied::Whole(listing) => (Prefix::of(&listing.site().0), Some(listing)),
                Supplied::Revised(revision) => {
                    (Prefix::of(&revision.site.0), self.revise(cx, from, &revision))
                }
                Supplied::Lacking(prefix) => (prefix, None),
            };
            if let Some(listing) = listing {
                self.take_in(cx, from, listing)?;
            }
            self.fetching.note_answer(cx, from, about);
        }
        Ok(())
    }

    /// Makes the card that a revision tells of. If its base has been replaced since the request, the card is asked for again.
    fn revise(&mut self, cx: &mut Context, from: SiteId, revision: &Revision) -> Option<Listing> {
        let held = self.member(cx, revision.site)?;
        let revised = revision.apply(&held);
        if revised.is_none() {
            self.fetching.want(cx, revision.site, from, (held.certificate.serial, revision.issued));
        }
        revised
    }
}
