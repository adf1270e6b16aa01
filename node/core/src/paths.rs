//! Paths to other sites' pools, straight or through partners.
//!
//! A job's home picks the whole path. Only it knows the job's quota and price cap, and both depend on the pool at the end.

use intertie_policy::{narrow, rates, rule_for};
use intertie_protocol::{
    About, Card, Charter, Label, Name, Offer, Rates, Reach, Refusal, Rule, RuleName, Signed, SiteId, Span,
    Terms, Time,
};

use crate::agreements::Agreements;
use crate::context::Context;
use crate::deadlines::skew_over;
use crate::peers::Peers;

#[derive(Clone, Copy)]
pub(crate) struct Path<'a> {
    /// The partner that the path begins with, and the agreement with that partner.
    pub(crate) site: SiteId,
    pub(crate) offer: &'a Signed<Offer>,
    /// The site that would run the job, with its card and its rules.
    pub(crate) host: SiteId,
    pub(crate) card: &'a Card,
    rules: &'a [Rule],
    /// What the partner has told of the rest of the path, unless the partner is the host.
    reach: Option<&'a Reach>,
}

impl<'a> Path<'a> {
    fn via(self) -> &'a [(SiteId, Name)] {
        self.reach.map_or(&[], |reach| &reach.via)
    }

    /// The sites on the path after the partner. The last of them is the host.
    pub(crate) fn onward(self) -> Vec<SiteId> {
        self.via().iter().map(|(site, _)| *site).collect()
    }

    pub(crate) fn hops(self) -> usize {
        1 + self.via().len()
    }

    pub(crate) fn skew(self) -> Span {
        skew_over(self.hops(), self.offer.skew)
    }

    pub(crate) fn first_terms(self) -> &'a Terms {
        self.offer.lent_by(self.site)
    }

    /// Returns the terms that all the agreements on the path allow together. No contract on the path costs less than their
    /// `rates`, and the host may charge at most their `top_rates`.
    pub(crate) fn terms(self) -> Terms {
        let first = self.first_terms();
        self.reach.map_or_else(|| first.clone(), |reach| narrow(first, &reach.terms))
    }

    pub(crate) fn expires(self) -> Time {
        self.offer.expires.min(self.reach.map_or(Time::NEVER, |reach| reach.expires))
    }

    fn range(self) -> (Rates, Rates) {
        self.reach.map_or((self.first_terms().rates, self.first_terms().top_rates), |reach| reach.range)
    }

    /// The host's rule for a VO.
    pub(crate) fn rule(self, charter: &Signed<Charter>) -> &'a Rule {
        let rule = rule_for(self.rules, |rule| rule, &charter.name, charter.vo());
        rule.filter(|rule| charter.vo() != self.card.vo || rule.vo.precision() > 0).unwrap_or(Rule::OPEN)
    }

    /// The label of the host's rule that says whether the VO's jobs may connect to other machines.
    pub(crate) fn outbound_label(self, charter: &Signed<Charter>) -> Option<&'a Label> {
        rule_for(self.rules, |rule| rule, &charter.name, charter.vo()).map(|rule| &rule.vo)
    }

    /// Returns the rates that this site would pay when the host has this load. Each site on the way charges what it pays
    /// itself, or its agreement's lowest rates if those are higher.
    pub(crate) fn price(self, rule: &Rule, load: u16) -> Result<Rates, Refusal> {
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
        Err(Refusal::never(RuleName::TransitPrice, format!("its price is {price}; {which} allows {top}")))
    }

    /// Describes the path as this site would offer it to another partner. `name` is the name of the partner that the path
    /// begins with. Returns `None` if no job could be passed on along the path without a loss.
    pub(crate) fn told(self, name: Name) -> Option<Reach> {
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

/// Returns the paths under one agreement. One path leads to the partner itself. If the agreement allows transit, further
/// paths lead to the hosts beyond the partner.
pub(crate) fn paths_under<'a>(
    cx: &'a Context,
    peers: &'a Peers,
    agreements: &'a Agreements,
    offer: &'a Signed<Offer>,
) -> impl Iterator<Item = Path<'a>> {
    // An agreement that has come with an imported ledger leads nowhere until the partner has sent its card.
    let about = peers.get(offer.other(cx.me)).map(|peer| &peer.about);
    about.into_iter().flat_map(move |about| paths_told(cx, agreements, offer, about))
}

fn paths_told<'a>(
    cx: &'a Context,
    agreements: &'a Agreements,
    offer: &'a Signed<Offer>,
    about: &'a About,
) -> impl Iterator<Item = Path<'a>> {
    let site = offer.other(cx.me);
    let straight = Path { site, offer, host: site, card: &about.card, rules: &about.rules, reach: None };
    let further = about.reach.iter().filter(move |reach| {
        let loops = reach.via.iter().any(|(via, _)| [cx.me, site].contains(via));
        let is_partner = reach.host().is_some_and(|host| agreements.is_active_with(host, cx.now));
        offer.lent_by(site).transit && !loops && !is_partner && reach.via.len() < cx.config.federation.hops
    });
    let path = move |reach: &'a Reach| {
        Some(Path {
            host: reach.host()?,
            card: &reach.card,
            rules: &reach.rules,
            reach: Some(reach),
            ..straight
        })
    };
    [straight].into_iter().chain(further.filter_map(path))
}
