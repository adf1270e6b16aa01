//! Standing rules, by which the site approaches others and signs agreements without an admin.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Bounds, Deal, Reply, narrow};
use intertie_protocol::{Offer, Refusal, RuleName, Signed, SiteId, Span, Terms, Time};

use crate::agreements::{AgreementVersions, OfferStatus, lent_at};
use crate::base::Base;
use crate::config::StandingRule;
use crate::context::Context;
use crate::ids::{OfferId, SeriesId};
use crate::interface::Output;
use crate::peers::Peers;
use crate::records::Record;
use crate::timers::Timer;

const BY_RULE: &str = "by a standing rule";

#[derive(Default)]
pub(crate) struct StandingRules {
    /// The sites about which something has changed.
    due: BTreeSet<SiteId>,
    /// The sites that have been approached since the config was loaded, each with the time at which that site's own config
    /// was loaded. A site is asked once for each of its configs.
    approached: BTreeMap<SiteId, Time>,
    /// The offers that a rule has made or accepted.
    signed: BTreeSet<OfferId>,
}

fn rule_towards(base: &Base, site: SiteId) -> Option<&StandingRule> {
    base.cx.config.federation.standing.iter().find(|rule| {
        rule.sites.iter().any(|label| base.agreements.is_meant_by(&base.peers, label, site))
            && !rule.except.iter().any(|label| base.peers.is_named(label, site))
    })
}

/// Returns the terms that this site is committed to: its own open offer, or else the version in force.
fn commitment<'a>(cx: &Context, versions: &'a AgreementVersions) -> Option<&'a Signed<Offer>> {
    let offered = versions.open_offer(cx.now).filter(|offer| offer.signer() == cx.me);
    offered.or(versions.in_force(cx.now).map(|agreement| &agreement.offer))
}

impl StandingRules {
    pub(crate) fn restore(&mut self, offer: OfferId) {
        self.signed.insert(offer);
    }

    /// Looks at every site again, under a config that has just been put in force.
    pub(crate) fn restart(&mut self, peers: &Peers) {
        self.due = peers.members().map(|(site, _)| site).chain(peers.known()).collect();
        self.approached.clear();
    }

    pub(crate) fn review_soon(&mut self, site: SiteId) {
        self.due.insert(site);
    }

    pub(crate) fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    fn note_signed(&mut self, cx: &mut Context, offer: OfferId) {
        self.signed.insert(offer);
        cx.write(Record::ByRule(offer));
    }

    /// Whether this site's last signature in the agreement is an admin's, which no rule may undo.
    fn is_an_admins(&self, me: SiteId, versions: &AgreementVersions) -> bool {
        let is_signed = |offer: &&Signed<Offer>| offer.signer() == me || versions.agreement(offer).is_some();
        versions.offers().rfind(is_signed).is_some_and(|offer| !self.signed.contains(&offer.id()))
    }

    /// Returns the limits within which the standing rule may settle one agreement, or the reason why an admin must decide.
    fn bounds(&self, base: &Base, site: SiteId, series: Option<SeriesId>) -> Result<Bounds, String> {
        let Base { cx, peers, agreements, .. } = base;
        let rule = rule_towards(base, site).ok_or("no standing rule names the site")?;
        let mut ended = agreements.versions_with(site).flat_map(|(_, versions)| versions.terminations());
        if ended.any(|termination| termination.signer() == cx.me) {
            return Err("this site has ended an agreement with it".into());
        }
        if series.is_some_and(|id| self.is_an_admins(cx.me, agreements.versions(site, id))) {
            return Err("an admin has signed these terms or an earlier version, so no rule answers".into());
        }
        let theirs = peers.card_of(cx, site).map(|card| card.vo);
        let mut vos: Vec<_> = theirs.into_iter().chain([cx.own_vo()]).filter(|_| rule.own_vos).collect();
        vos.extend(
            rule.vos
                .iter()
                .filter_map(|label| label.whole_id().or_else(|| base.vos.meant_by(agreements, label))),
        );
        vos.sort();
        vos.dedup();
        if vos.is_empty() && !rule.give.transit {
            let why =
                "the standing rule names only VOs that this site neither keeps nor has an agreement for";
            return Err(format!("{why}; give their whole ids"));
        }
        let [mut give, mut take] = [(&rule.give, cx.me), (&rule.take, site)].map(|(terms, lender)| Terms {
            vos: vos.clone(),
            at_once: lent_at(cx, peers, lender, terms.at_once),
            ..terms.clone()
        });
        // Other agreements count against the rule. Each would otherwise bring its amounts, budget and credit anew.
        let others = agreements.versions_with(site).filter_map(|(_, other)| commitment(cx, other));
        for offer in others.filter(|offer| Some(offer.series) != series && offer.invitation.is_none()) {
            for (terms, lender) in [(&mut give, cx.me), (&mut take, site)] {
                let left = |most: u64, used| if most == u64::MAX { most } else { most.saturating_sub(used) };
                terms.at_once = terms.at_once.zip(offer.lent_by(lender).at_once, left);
            }
            if give.at_once.cpus == 0 || give.budget.is_some() {
                return Err(format!(
                    "agreement {} takes up what the standing rule lends",
                    offer.id().short()
                ));
            }
        }
        let expires = rule.lasts.map_or(Time::NEVER, |lasts| cx.now + lasts);
        Ok(Bounds { most: Deal { give, take, expires, notice: rule.notice }, least_take: rule.least_take })
    }

    fn reply_to(&self, base: &Base, offer: &Signed<Offer>) -> Reply {
        let (Base { cx, peers, agreements, .. }, site) = (base, offer.signer());
        if agreements.versions(site, offer.series).in_force(cx.now).is_none()
            && let Some(name) = peers.certified_name(site)
            && let Err(refusal) = agreements.check_newcomer(cx, peers, site, name)
        {
            return Reply::Refer(refusal.reason);
        }
        let bounds = self.bounds(base, site, Some(offer.series));
        bounds.map_or_else(Reply::Refer, |bounds| bounds.answer(offer, &peers.name_of(cx.me)))
    }

    /// The offers that wait for an admin, each with the reason.
    pub(crate) fn inbox<'a>(&'a self, base: &'a Base) -> impl Iterator<Item = (&'a Signed<Offer>, String)> {
        let open =
            base.agreements.all_versions().filter_map(|(_, versions)| versions.open_offer(base.cx.now));
        open.filter(|offer| offer.partner == base.cx.me).map(|offer| match self.reply_to(base, offer) {
            Reply::Refer(why) => (offer, why),
            _ => (offer, "the standing rule's answer could not be made".into()),
        })
    }

    /// Applies the rules to the next site about which something has changed.
    pub(crate) fn apply_to_next(&mut self, base: &mut Base) {
        let Some(site) = self.due.pop_first() else { return };
        for series in base.agreements.versions_with(site).map(|(series, _)| series).collect::<Vec<_>>() {
            withdraw_lapsed(base, site, series);
            // A refusal leaves the offer in the inbox.
            self.answer(base, site, series).and(self.renew(base, site, series)).ok();
        }
        self.approach(base, site);
    }

    fn answer(&mut self, base: &mut Base, site: SiteId, series: SeriesId) -> Result<(), Refusal> {
        let open = base.agreements.versions(site, series).open_offer(base.cx.now);
        let Some(offer) = open.filter(|offer| offer.partner == base.cx.me) else { return Ok(()) };
        let (id, reply) = (offer.id(), self.reply_to(base, offer));
        let Base { cx, peers, agreements, .. } = base;
        let signed = match reply {
            Reply::Accept => agreements.accept(cx, peers, id).map(|()| id)?,
            Reply::Counter(deal, note) => agreements.counter(cx, peers, id, *deal, note)?,
            Reply::Decline(refusal) => {
                let noted = Output::DeclinedByRule(site, id, refusal.reason.clone());
                return agreements.reject(cx, peers, id, refusal).map(|()| cx.emit(noted));
            }
            Reply::Refer(_) => return Ok(()),
        };
        self.note_signed(cx, signed);
        Ok(())
    }

    /// Offers to renew an agreement, once, when a quarter of its term is left.
    fn renew(&mut self, base: &mut Base, site: SiteId, series: SeriesId) -> Result<(), Refusal> {
        let (versions, now) = (base.agreements.versions(site, series), base.cx.now);
        let renews = rule_towards(base, site).is_some_and(|rule| rule.approach > 0);
        let is_renewable = |last: &&Signed<Offer>| {
            matches!(versions.status(last, now), OfferStatus::Active | OfferStatus::Expired)
                && last.expires != Time::NEVER
                && last.invitation.is_none()
        };
        let Some(offer) = versions.offers().next_back().filter(|last| renews && is_renewable(last)).cloned()
        else {
            return Ok(());
        };
        let due = offer.expires - Span((offer.expires - offer.issued).0 / 4);
        if now < due {
            base.cx.timers.no_later_than(Timer::Standing(site), due);
            return Ok(());
        }
        let Ok(bounds) = self.bounds(base, site, Some(series)) else { return Ok(()) };
        let (give, take) = (offer.lent_by(base.cx.me), offer.lent_by(site));
        let is_allowed = narrow(give, &bounds.most.give) == *give && narrow(take, &bounds.most.take) == *take;
        let same =
            Deal { give: give.clone(), take: take.clone(), notice: offer.notice, ..bounds.most.clone() };
        if same.expires <= offer.expires + Span::minutes(1) {
            return Ok(());
        }
        let deal = if is_allowed { same } else { bounds.opening() };
        let renewal = base.agreements.counter(
            &mut base.cx,
            &base.peers,
            offer.id(),
            deal,
            format!("renewed {BY_RULE}"),
        )?;
        self.note_signed(&mut base.cx, renewal);
        Ok(())
    }

    /// Makes an offer, but only to a site with which nothing was ever signed, and whose offers no admin has turned down.
    fn approach(&mut self, base: &mut Base, site: SiteId) {
        let Some(most) = rule_towards(base, site).map(|rule| rule.approach).filter(|most| *most > 0) else {
            return;
        };
        let Some(configured) = base.peers.member(&base.cx, site).map(|listing| listing.card.configured)
        else {
            return;
        };
        if self.approached.get(&site) == Some(&configured) {
            return;
        }
        let committed =
            base.agreements.all_versions().filter(|(_, versions)| commitment(&base.cx, versions).is_some());
        if committed.map(|(site, _)| site).collect::<BTreeSet<_>>().len() >= most {
            return;
        }
        self.approached.insert(site, configured);
        let has_failed = |(_, versions): (_, &AgreementVersions)| {
            let status = versions.offers().next_back().map(|last| versions.status(last, base.cx.now));
            let by_rule = |refusal: &Refusal| {
                refusal.rule.starts_with("bargain.") || refusal.rule == RuleName::OfferLapsed
            };
            versions.current().is_none()
                && matches!(status, Some(OfferStatus::Declined(one)) if by_rule(&one.refusal))
        };
        if !base.agreements.versions_with(site).all(has_failed) {
            return;
        }
        let Ok(bounds) = self.bounds(base, site, None) else { return };
        let note = format!("offered {BY_RULE}");
        if let Ok(offer) =
            base.agreements.propose(&mut base.cx, &mut base.peers, site, bounds.opening(), note)
        {
            self.note_signed(&mut base.cx, offer);
        }
    }
}

/// Withdraws this site's offers whose time is up. A signed offer could otherwise be accepted years later, with an earlier
/// date on the acceptance.
fn withdraw_lapsed(Base { cx, agreements, .. }: &mut Base, site: SiteId, series: SeriesId) {
    let versions = agreements.versions(site, series);
    let current = versions.current().map(|agreement| agreement.offer.rank());
    let stands = |offer: &&Signed<Offer>| {
        offer.signer() == cx.me && Some(offer.rank()) > current && versions.decline_of(offer.id()).is_none()
    };
    let standing = versions.offers().filter(stands).filter(|_| versions.terminations().is_empty());
    for offer in standing.cloned().collect::<Vec<_>>() {
        // One more day is left for an acceptance that is on its way.
        let until = offer.issued + Offer::OPEN_FOR + Span::days(1);
        if until <= cx.now {
            agreements.decline_by_rule(
                cx,
                site,
                offer.id(),
                Refusal::never(RuleName::OfferLapsed, "it was not accepted in time"),
            );
        } else {
            cx.timers.no_later_than(Timer::Standing(site), until);
        }
    }
}
