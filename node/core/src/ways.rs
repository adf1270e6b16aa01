//! Ways to other sites' pools, straight or through partners, and which of them this site tells a partner of.
//!
//! Home picks the whole way. Only it knows the job's quota and price cap, and both depend on the pool at the end.

use std::collections::BTreeMap;

use intertie_policy::{narrow, rates, rule_for};
use intertie_protocol::{
    Card, Charter, Name, Offer, Rates, Reach, Refusal, Rule, Signed, SiteId, Span, Terms, Time, codec,
};

use super::Site;
use super::prospects::Route;

/// Of what one partner is told, nearest first.
const MOST_BYTES: usize = 192 << 10;

#[derive(Clone, Copy)]
pub(super) struct Way<'a> {
    /// The partner that it begins with, and the agreement with that.
    pub(super) site: SiteId,
    pub(super) offer: &'a Signed<Offer>,
    /// The site that would run the job, with its card and rules.
    pub(super) host: SiteId,
    pub(super) card: &'a Card,
    rules: &'a [Rule],
    reach: Option<&'a Reach>,
}

impl<'a> Way<'a> {
    fn via(self) -> &'a [(SiteId, Name)] {
        self.reach.map_or(&[], |reach| &reach.via)
    }

    /// The sites after the partner.
    pub(super) fn onward(self) -> Vec<SiteId> {
        self.via().iter().map(|(site, _)| *site).collect()
    }

    pub(super) fn hops(self) -> usize {
        1 + self.via().len()
    }

    pub(super) fn skew(self) -> Span {
        super::ledger::skew_over(self.hops(), self.offer.skew)
    }

    pub(super) fn first_terms(self) -> &'a Terms {
        self.offer.lent_by(self.site)
    }

    /// What all its agreements allow. No contract on it costs less than `rates`, and the host charges at most
    /// `top_rates`.
    pub(super) fn terms(self) -> Terms {
        let first = self.first_terms();
        self.reach.map_or_else(|| first.clone(), |reach| narrow(first, &reach.terms))
    }

    pub(super) fn expires(self) -> Time {
        self.offer.expires.min(self.reach.map_or(Time::NEVER, |reach| reach.expires))
    }

    fn range(self) -> (Rates, Rates) {
        self.reach.map_or((self.first_terms().rates, self.first_terms().top_rates), |reach| reach.range)
    }

    /// The host's rule for a VO.
    pub(super) fn rule(self, charter: &Signed<Charter>) -> &'a Rule {
        let rule = rule_for(self.rules, |rule| rule, &charter.name, charter.vo());
        rule.filter(|rule| charter.vo() != self.card.vo || rule.vo.precision() > 0).unwrap_or(Rule::OPEN)
    }

    /// Each site on the way charges what it pays, or the least that its agreement names.
    pub(super) fn price(self, rule: &Rule, load: u16) -> Result<Rates, Refusal> {
        let (asked, first) = (rates(rule, self.range(), load)?, self.first_terms());
        let Some(reach) = self.reach else { return Ok(asked) };
        let price = asked.zip(reach.terms.rates, u64::max).zip(first.rates, u64::max);
        if asked.within(reach.terms.top_rates) && price.within(first.top_rates) {
            return Ok(price);
        }
        let (which, top) = match price.within(first.top_rates) {
            true => ("an agreement further on", reach.terms.top_rates),
            false => ("this site's agreement with the first on the way", first.top_rates),
        };
        Err(Refusal::never("transit.price", format!("its price is {price}; {which} allows {top}")))
    }

    /// As this site would tell it. `None` if nothing could be passed on without a loss.
    fn told(self, name: Name) -> Option<Reach> {
        let terms = Terms { vos: vec![], budget: None, credit: None, ..self.terms() };
        let public = |rule: &Rule| Rule { banned_users: vec![], ..rule.clone() };
        let (issued, configured) = Default::default();
        terms.rates.within(self.first_terms().top_rates).then(|| Reach {
            via: [(self.site, name)].into_iter().chain(self.via().iter().cloned()).collect(),
            card: Card { issued, configured, addresses: vec![], partners: vec![], ..self.card.clone() },
            rules: self.rules.iter().map(public).collect(),
            terms,
            range: self.range(),
            expires: self.expires(),
        })
    }
}

#[derive(Default)]
pub(super) struct Reaches {
    /// Whether an agreement, a card, a link or a partner's reach has changed.
    pub(super) stale: bool,
    pub(super) told: BTreeMap<SiteId, Vec<Reach>>,
    pub(super) revision: u64,
}

impl Site {
    /// Under one agreement: to the partner itself, and with transit to what lies beyond it.
    pub(super) fn ways_under<'a>(&'a self, offer: &'a Signed<Offer>) -> impl Iterator<Item = Way<'a>> {
        let site = offer.other(self.me);
        let about = &self.peers.known[&site].about;
        let straight = Way { site, offer, host: site, card: &about.card, rules: &about.rules, reach: None };
        let further = about.reach.iter().filter(move |reach| {
            let loops = reach.via.iter().any(|(via, _)| [self.me, site].contains(via));
            let is_partner =
                reach.host().is_some_and(|host| self.peers.active_with(host, self.now).next().is_some());
            offer.lent_by(site).transit
                && !loops
                && !is_partner
                && reach.via.len() < self.policy.federation.hops
        });
        let way = move |reach: &'a Reach| {
            Some(Way {
                host: reach.host()?,
                card: &reach.card,
                rules: &reach.rules,
                reach: Some(reach),
                ..straight
            })
        };
        [straight].into_iter().chain(further.filter_map(way))
    }

    /// A waiting job's routes are made anew whenever a way changes.
    pub(super) fn way(&self, route: &Route) -> Way<'_> {
        let mut ways = self.ways_under(&self.peers.agreements[&route.agreement].offer);
        ways.find(|way| way.host == route.host).expect("a route follows a way")
    }

    /// Those on which this site may pass jobs on, the ones that are up and short first.
    pub(super) fn transit_ways(&self) -> Vec<Way<'_>> {
        let offers = self.peers.known.keys().flat_map(|site| self.peers.active_with(*site, self.now));
        let open = offers.filter(|offer| offer.lent_by(offer.other(self.me)).transit);
        let mut ways: Vec<_> = open.flat_map(|offer| self.ways_under(offer)).collect();
        ways.retain(|way| way.hops() < self.policy.federation.hops && !way.card.pools.is_empty());
        ways.sort_by_key(|way| (!self.peers.is_connected(way.site), way.hops()));
        ways
    }

    /// One way to each site. The partner's own partners are left out: its agreements with them are not to be bypassed.
    pub(super) fn reach_for(&self, partner: SiteId) -> Vec<Reach> {
        let offers = self.peers.active_with(partner, self.now).filter(|offer| offer.lent_by(self.me).transit);
        let (Some(notice), Some(card)) = (offers.map(|offer| offer.notice).max(), self.card_of(partner))
        else {
            return vec![];
        };
        let mut served: std::collections::BTreeSet<_> = card.partners.iter().copied().collect();
        let (mut reaches, mut bytes) = (Vec::new(), 0);
        for way in self.transit_ways() {
            let is_wanted =
                way.site != partner && !way.onward().contains(&partner) && !served.contains(&way.host);
            let told =
                self.certified_name(way.site).filter(|_| is_wanted).and_then(|name| way.told(name.clone()));
            let Some(mut reach) = told else { continue };
            reach.terms.preemptible &= way.offer.notice >= notice;
            bytes += codec::encode(&reach).len();
            if bytes > MOST_BYTES || reaches.len() == Reach::MOST {
                break;
            }
            served.insert(way.host);
            reaches.push(reach);
        }
        reaches
    }

    pub(super) fn review_reaches(&mut self) {
        if std::mem::take(&mut self.reaches.stale) {
            for site in self.connected_partners() {
                if self.reach_for(site) != self.reaches.told.get(&site).map_or(&[][..], Vec::as_slice) {
                    self.send_standing(site);
                    self.advertise_afresh(site);
                }
            }
        }
    }
}
