//! Which links decisions have needed, and having those measured.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Card, Feature, Message, SiteId, Span, Time};

use super::Links;
use crate::agreements::Agreements;
use crate::context::Context;
use crate::interface::Dropped;
use crate::peers::Peers;

/// The fewest bytes that make a link worth measuring. A probe would cost too much beside a smaller transfer.
const WORTH_MEASURING: u64 = 16 << 20;
/// The most links that are kept in mind as being seen to. Further links are guessed until some of these have lapsed.
const MOST_LINKS: usize = 4096;
/// How long a first measurement is taken to be on its way.
const PATIENCE: Span = Span::seconds(5);
/// The least time before a link that could not be measured is tried again.
pub(super) const AFTER_FAILURE: Span = Span::minutes(1);

/// The site that sends, and the site that receives.
type Direction = (SiteId, SiteId);

#[derive(Default)]
pub(super) struct Needs {
    /// The links that decisions have needed in the present step. Decisions only read the forecasts, so this is in a cell.
    noted: RefCell<BTreeSet<Direction>>,
    /// For each link that has been seen to, until when its measurement is awaited, and when it may be seen to again.
    seen_to: BTreeMap<Direction, (Time, Time)>,
}

impl Needs {
    pub(super) fn note(&self, cx: &Context, (from, to): Direction, bytes: u64) {
        let is_due = self.seen_to.get(&(from, to)).is_none_or(|(_, again)| *again <= cx.now);
        if bytes >= WORTH_MEASURING && from != to && cx.config.probing.budget > 0 && is_due {
            self.noted.borrow_mut().insert((from, to));
        }
    }

    /// Lets the next decision after a pause try again, since the partner may only have been busy.
    pub(super) fn note_failure(&mut self, cx: &Context, site: SiteId) {
        for direction in [(site, cx.me), (cx.me, site)] {
            if let Some((_, again)) = self.seen_to.get_mut(&direction) {
                *again = (cx.now + AFTER_FAILURE).min(*again);
            }
        }
    }
}

impl Links {
    /// Has each link measured that a decision has needed. The receiving end measures it, or the sending end if the receiving
    /// end cannot be asked.
    pub(crate) fn measure_what_was_needed(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        agreements: &Agreements,
    ) {
        let noted = self.needs.noted.take();
        if noted.is_empty() {
            return;
        }
        self.needs.seen_to.retain(|_, (_, again)| *again > cx.now);
        let can_measure = |site: SiteId| {
            site == cx.me
                || cx.is_connected(site)
                    && agreements.is_active_with(site, cx.now)
                    && peers.has_feature((site, site), Feature::OnDemand)
        };
        let has_link = |site: SiteId, other: SiteId| {
            peers.card_of(cx, site).is_some_and(|card| card.partners.contains(&other))
                || site == cx.me && agreements.is_active_with(other, cx.now)
        };
        let mut orders = BTreeMap::<SiteId, BTreeSet<SiteId>>::new();
        for (from, to) in noted.into_iter().take(MOST_LINKS - self.needs.seen_to.len()) {
            let (site, other) = if can_measure(to) { (to, from) } else { (from, to) };
            let times = if can_measure(site) && (other == cx.me || has_link(site, other)) {
                orders.entry(site).or_default().insert(other);
                (cx.now + PATIENCE, cx.now + cx.config.probing.every)
            } else {
                (cx.now, cx.now + AFTER_FAILURE)
            };
            self.needs.seen_to.insert((from, to), times);
        }
        for other in orders.remove(&cx.me).unwrap_or_default() {
            self.probe_if_stale(cx, agreements, other);
        }
        for (site, others) in orders {
            cx.send(site, Message::Measure(others.into_iter().take(Card::MOST_PARTNERS).collect()));
        }
    }

    /// Whether the first measurement of some needed link has just been ordered, and has not come yet.
    pub(crate) fn awaits_first_measurement(&self, cx: &Context) -> bool {
        let is_unknown = |(from, to): Direction| {
            self.measured(cx.me, from, to).or(self.measured(cx.me, to, from)).is_none()
        };
        self.needs.noted.borrow().iter().any(|direction| is_unknown(*direction))
            || self
                .needs
                .seen_to
                .iter()
                .any(|(direction, (until, _))| *until > cx.now && is_unknown(*direction))
    }

    /// Takes in a partner's wish to have links measured. It is told at once what is known already.
    pub(crate) fn on_measure(
        &mut self,
        cx: &mut Context,
        agreements: &Agreements,
        from: SiteId,
        sites: Vec<SiteId>,
    ) -> Result<(), Dropped> {
        if sites.len() > Card::MOST_PARTNERS {
            return Err(Dropped::Oversized("too many links"));
        }
        if agreements.is_active_with(from, cx.now) {
            for site in sites {
                self.probe_if_stale(cx, agreements, site);
            }
            self.send_forecasts(cx, from);
        }
        Ok(())
    }
}
