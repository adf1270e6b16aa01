//! Standing rules: whom the site approaches, and what it signs, without an admin.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Bounds, Deal, Reply, narrow};
use intertie_protocol::{Amount, Hash, Label, Offer, Refusal, Signed, SiteId, Span, Terms, Time};

use super::dossier::{Fate, Series};
use super::timers::Timer;
use super::{Output, Record, Site};

const BY_RULE: &str = "by a standing rule";

#[derive(Clone, Debug)]
pub struct StandingRule {
    pub sites: Vec<Label>,
    pub except: Vec<Label>,
    /// The site makes offers until it has so many partners, and renews what it has.
    pub approach: usize,
    /// The most in each direction, with the range of prices. Their VOs are left empty.
    pub give: Terms,
    pub take: Terms,
    pub least_take: Amount,
    /// Whether the two sites' own VOs are covered, besides `vos`.
    pub own_vos: bool,
    pub vos: Vec<Label>,
    pub lasts: Option<Span>,
    pub notice: Span,
}

#[derive(Default)]
pub(super) struct Standing {
    /// Sites about which something has changed.
    pub(super) due: BTreeSet<SiteId>,
    /// Since the policy was loaded, each with the time of its own policy. A site is asked once for each of those.
    approached: BTreeMap<SiteId, Time>,
    /// The offers that a rule has made or accepted.
    pub(super) signed: BTreeSet<Hash>,
}

impl Site {
    pub(super) fn restart_standing_rules(&mut self) {
        let sites = self.members().chain(self.peers.known.keys().copied());
        (self.standing.due, self.standing.approached) = (sites.collect(), BTreeMap::new());
    }

    fn note_signed(&mut self, offer: Hash) {
        self.standing.signed.insert(offer);
        self.effects.records.push(Record::ByRule(offer));
    }

    /// Whether this site's last signature in it is an admin's, which no rule may undo.
    fn is_an_admins(&self, series: &Series) -> bool {
        let is_signed =
            |offer: &&Signed<Offer>| offer.signer() == self.me || series.agreement(offer).is_some();
        series.offers().rfind(is_signed).is_some_and(|offer| !self.standing.signed.contains(&offer.id()))
    }

    fn rule_towards(&self, site: SiteId) -> Option<&StandingRule> {
        self.policy.federation.standing.iter().find(|rule| {
            rule.sites.iter().any(|label| self.is_meant_by(label, site))
                && !rule.except.iter().any(|label| self.is_named(label, site))
        })
    }

    /// What the rule leaves for one series, or why an admin must decide.
    fn bounds(&self, site: SiteId, series: Option<Hash>) -> Result<Bounds, String> {
        let rule = self.rule_towards(site).ok_or("no standing rule names the site")?;
        let mut ended = self.peers.series_with(site).flat_map(Series::terminations);
        if ended.any(|termination| termination.signer() == self.me) {
            return Err("this site has ended an agreement with it".into());
        }
        if series.is_some_and(|id| self.is_an_admins(&self.peers.dossiers[&site].series[&id])) {
            return Err("an admin has signed these terms or an earlier version, so no rule answers".into());
        }
        let theirs = self.card_of(site).map(|card| card.vo);
        let mut vos: Vec<_> = theirs.into_iter().chain([self.card.vo]).filter(|_| rule.own_vos).collect();
        vos.extend(rule.vos.iter().filter_map(|label| label.whole_id().or_else(|| self.vo_meant_by(label))));
        vos.sort();
        vos.dedup();
        if vos.is_empty() && !rule.give.transit {
            return Err(
                "the standing rule names only VOs that this site neither keeps nor has an agreement for; give their whole ids".into(),
            );
        }
        let [mut give, mut take] = [(&rule.give, self.me), (&rule.take, site)].map(|(terms, lender)| Terms {
            vos: vos.clone(),
            at_once: self.lent_at(lender, terms.at_once),
            ..terms.clone()
        });
        // Otherwise each further agreement would bring the rule's amounts, budget and credit anew.
        for offer in self.peers.series_with(site).filter_map(|other| self.commitment(other)) {
            if Some(offer.series) != series && offer.invitation.is_none() {
                for (terms, lender) in [(&mut give, self.me), (&mut take, site)] {
                    let left =
                        |most: u64, used| if most == u64::MAX { most } else { most.saturating_sub(used) };
                    terms.at_once = terms.at_once.zip(offer.lent_by(lender).at_once, left);
                }
                if give.at_once.cpus == 0 || give.budget.is_some() {
                    return Err(format!(
                        "agreement {} takes up what the standing rule lends",
                        offer.id().short()
                    ));
                }
            }
        }
        let expires = rule.lasts.map_or(Time::NEVER, |lasts| self.now + lasts);
        Ok(Bounds { most: Deal { give, take, expires, notice: rule.notice }, least_take: rule.least_take })
    }

    /// The terms that this site has signed, and that are or could come in force.
    fn commitment<'a>(&self, series: &'a Series) -> Option<&'a Signed<Offer>> {
        let offered = series.open_offer(self.now).filter(|offer| offer.signer() == self.me);
        offered.or(series.in_force(self.now).map(|agreement| &agreement.offer))
    }

    fn reply_to(&self, offer: &Signed<Offer>) -> Reply {
        let (site, name) = (offer.signer(), self.name_of(self.me));
        let series = &self.peers.dossiers[&site].series[&offer.series];
        let is_new = series.in_force(self.now).is_none();
        let crowded = self
            .certified_name(site)
            .filter(|_| is_new)
            .and_then(|name| self.check_newcomer(site, &name).err());
        let bounds = crowded.map_or(Ok(()), |refusal| Err(refusal.reason));
        let bounds = bounds.and_then(|()| self.bounds(site, Some(offer.series)));
        bounds.map_or_else(Reply::Refer, |bounds| bounds.answer(offer, &name))
    }

    /// The offers that wait for an admin, each with the reason.
    pub fn inbox(&self) -> impl Iterator<Item = (&Signed<Offer>, String)> {
        let open = self.all_series().filter_map(|(_, series)| series.open_offer(self.now));
        open.filter(|offer| offer.partner == self.me).map(|offer| match self.reply_to(offer) {
            Reply::Refer(why) => (offer, why),
            _ => (offer, "the standing rule's answer could not be made".into()),
        })
    }

    pub(super) fn apply_standing_rules(&mut self) {
        while let Some(site) = self.standing.due.pop_first() {
            let ids: Vec<_> =
                self.peers.dossiers.get(&site).iter().flat_map(|all| all.series.keys()).copied().collect();
            for series in ids {
                self.withdraw_lapsed(site, series);
                // A refusal leaves the offer in the inbox.
                self.answer_by_rule(site, series).and(self.renew_by_rule(site, series)).ok();
            }
            self.approach(site);
        }
    }

    /// A signed offer could otherwise be accepted years later, with an earlier date on the acceptance.
    fn withdraw_lapsed(&mut self, site: SiteId, id: Hash) {
        let series = &self.peers.dossiers[&site].series[&id];
        let current = series.current().map(|agreement| agreement.offer.rank());
        let stands = |offer: &&Signed<Offer>| {
            offer.signer() == self.me
                && Some(offer.rank()) > current
                && series.decline_of(offer.id()).is_none()
        };
        let standing = series.offers().filter(stands).filter(|_| series.terminations().is_empty());
        for offer in standing.cloned().collect::<Vec<_>>() {
            // A day more, for an acceptance that is on its way.
            let until = offer.issued + Offer::OPEN_FOR + Span::days(1);
            if until <= self.now {
                let refusal = Refusal::never("offer.lapsed", "it was not accepted in time");
                self.emit(Output::DeclinedByRule(site, offer.id(), refusal.reason.clone()));
                self.decline(site, offer.id(), refusal);
            } else {
                self.timers.no_later_than(Timer::Standing(site), until);
            }
        }
    }

    fn answer_by_rule(&mut self, site: SiteId, series: Hash) -> Result<(), Refusal> {
        let open = self.peers.dossiers[&site].series[&series].open_offer(self.now);
        let Some(offer) = open.filter(|offer| offer.partner == self.me) else { return Ok(()) };
        let id = offer.id();
        let signed = match self.reply_to(offer) {
            Reply::Accept => self.accept(self.now, id).map(|()| id),
            Reply::Counter(deal, note) => self.counter(self.now, id, *deal, note),
            Reply::Decline(refusal) => {
                let noted = Output::DeclinedByRule(site, id, refusal.reason.clone());
                return self.reject(self.now, id, refusal).map(|()| self.emit(noted));
            }
            Reply::Refer(_) => return Ok(()),
        };
        signed.map(|offer| self.note_signed(offer))
    }

    /// Once, when a quarter of the term is left.
    fn renew_by_rule(&mut self, site: SiteId, id: Hash) -> Result<(), Refusal> {
        let series = &self.peers.dossiers[&site].series[&id];
        let last = series.offers().next_back();
        let last = last.filter(|last| matches!(series.fate(last, self.now), Fate::Active | Fate::Expired));
        let renews = self.rule_towards(site).is_some_and(|rule| rule.approach > 0);
        let Some(offer) =
            last.filter(|last| renews && last.expires != Time::NEVER && last.invitation.is_none())
        else {
            return Ok(());
        };
        let due = offer.expires - Span((offer.expires - offer.issued).0 / 4);
        if self.now < due {
            self.timers.no_later_than(Timer::Standing(site), due);
            return Ok(());
        }
        let Ok(bounds) = self.bounds(site, Some(id)) else { return Ok(()) };
        let (give, take) = (offer.lent_by(self.me), offer.lent_by(site));
        let is_allowed = narrow(give, &bounds.most.give) == *give && narrow(take, &bounds.most.take) == *take;
        let same =
            Deal { give: give.clone(), take: take.clone(), notice: offer.notice, ..bounds.most.clone() };
        if same.expires <= offer.expires + Span::minutes(1) {
            return Ok(());
        }
        let deal = if is_allowed { same } else { bounds.opening() };
        self.counter(self.now, offer.id(), deal, format!("renewed {BY_RULE}"))
            .map(|offer| self.note_signed(offer))
    }

    /// Only a site with which nothing was ever signed, and whose offers no admin has turned down.
    fn approach(&mut self, site: SiteId) {
        let Some((rule, listing)) = self.rule_towards(site).and_then(|rule| Some((rule, self.member(site)?)))
        else {
            return;
        };
        let has_failed = |series: &Series| {
            let fate = series.offers().next_back().map(|last| series.fate(last, self.now));
            let by_rule = |rule: &str| rule.starts_with("bargain.") || rule == "offer.lapsed";
            let is_over = matches!(fate, Some(Fate::Declined(decline)) if by_rule(&decline.refusal.rule));
            series.current().is_none() && is_over
        };
        let (most, configured) = (rule.approach, listing.card.configured);
        if most == 0 || self.standing.approached.get(&site) == Some(&configured) {
            return;
        }
        let committed = self.all_series().filter(|(_, series)| self.commitment(series).is_some());
        if committed.map(|(site, _)| site).collect::<BTreeSet<_>>().len() >= most {
            return;
        }
        self.standing.approached.insert(site, configured);
        if self.peers.series_with(site).all(has_failed)
            && let Ok(bounds) = self.bounds(site, None)
            && let Ok(offer) = self.propose(self.now, site, bounds.opening(), format!("offered {BY_RULE}"))
        {
            self.note_signed(offer);
        }
    }
}
