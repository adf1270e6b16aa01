//! Finding the cards in which two directories differ. The two sites take turns, and each turn narrows the sectors that
//! differ to a sixteenth, so the cost grows with the differences and hardly with the federation.

use std::collections::BTreeMap;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Gossip, Hash, Mark, Message, Prefix, Sector, SiteId, Sketch, Span, Time};

use super::Peers;
use super::gossip::send_news;
use crate::context::Context;

/// A site compares with only as many sites within this time as it tells links of a new card. All the links of a site that
/// was down come back together, and each would find the same differences.
const WINDOW: Span = Span::seconds(10);

#[derive(Default)]
pub(super) struct Comparisons {
    window_ends: Time,
    /// How many each site has begun in this window.
    begun: BTreeMap<SiteId, usize>,
}

impl Comparisons {
    /// Admits up to `most` sites in a window, and each of them up to `most` times.
    fn admit(&mut self, site: SiteId, most: usize, now: Time) -> bool {
        if now >= self.window_ends {
            *self = Self { window_ends: now + WINDOW, begun: BTreeMap::new() };
        }
        if self.begun.len() >= most && !self.begun.contains_key(&site) {
            return false;
        }
        let begun = self.begun.entry(site).or_default();
        *begun += 1;
        *begun <= most
    }
}

impl Peers {
    fn may_begin_comparison(&mut self, from: SiteId, now: Time) -> bool {
        let most = self.fanout();
        self.comparisons.admit(from, most, now) && !is_planted(Bug::GossipNotRepaired)
    }

    pub(super) fn on_summary(&mut self, cx: &mut Context, from: SiteId, digest: Hash) {
        if digest == self.digest(self.card.id()) {
            return;
        }
        // A site that has just joined gets the whole directory this way, even if its inviter is too busy to compare.
        if let Some(listing) = self.member(cx, from) {
            self.fetch_missing(cx, from, &listing.card.partners);
        }
        if self.may_begin_comparison(from, cx.now) {
            let all = vec![(Sector::ALL, self.sketch(cx, Sector::ALL))];
            cx.send(from, Message::Gossip(Gossip::Compare(all)));
        }
    }

    pub(super) fn on_comparison(&mut self, cx: &mut Context, from: SiteId, sectors: Vec<(Sector, Sketch)>) {
        if sectors.first().is_some_and(|first| first.0 == Sector::ALL)
            && !self.may_begin_comparison(from, cx.now)
        {
            return;
        }
        let (mut narrower, mut newer) = (Vec::new(), Vec::new());
        for (sector, sketch) in sectors {
            match sketch {
                Sketch::Marks(theirs) => {
                    let is_newer = |own: &Mark| {
                        !theirs.iter().any(|mark| mark.site == own.site && mark.rank >= own.rank)
                    };
                    newer.extend(self.marks(cx, sector).filter(is_newer));
                    self.fetch_newer(cx, from, &theirs);
                }
                Sketch::Sums(theirs) => {
                    let own = self.sums(cx, sector);
                    let parts =
                        (0..16).filter(|digit| own[*digit] != theirs[*digit]).map(|digit| sector.part(digit));
                    narrower.extend(parts.map(|part| (part, self.sketch(cx, part))));
                }
            }
        }
        send_news(cx, from, &newer);
        for sectors in narrower.chunks(Gossip::MOST_SECTORS) {
            cx.send(from, Message::Gossip(Gossip::Compare(sectors.into())));
        }
    }

    fn sketch(&self, cx: &Context, sector: Sector) -> Sketch {
        let mut marks: Vec<_> = self.marks(cx, sector).take(Sketch::MOST_MARKS + 1).collect();
        if marks.len() > Sketch::MOST_MARKS && sector.depth < Sector::DEEPEST {
            return Sketch::Sums(self.sums(cx, sector));
        }
        marks.truncate(Sketch::MOST_MARKS);
        Sketch::Marks(marks)
    }

    fn marks(&self, cx: &Context, sector: Sector) -> impl Iterator<Item = Mark> {
        self.shown(cx, sector.sites()).map(|(site, rank, _)| Mark { site: Prefix::of(&site.0), rank })
    }

    fn sums(&self, cx: &Context, sector: Sector) -> [u64; 16] {
        let mut sums = [0; 16];
        for (site, _, id) in self.shown(cx, sector.sites()) {
            sums[sector.digit_of(site)] ^= Prefix::of(&id.0).0;
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_site_cannot_use_up_the_comparisons_of_the_others() {
        let mut all = Comparisons::default();
        let admitted = [1, 1, 1, 1, 2, 3].map(|site| all.admit(SiteId([site; 32]), 2, Time(0)));
        assert_eq!(admitted, [true, true, false, false, true, false]);
        assert!(all.admit(SiteId([3; 32]), 2, Time(0) + WINDOW));
    }
}
