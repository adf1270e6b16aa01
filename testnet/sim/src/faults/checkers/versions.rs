//! Negotiations end in one version, the same at both sites. What a site signs unasked is within its standing rule.

use std::collections::BTreeMap;

use intertie_core::Record;
use intertie_protocol::{Hash, Offer, Paper, Signed, Terms, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

/// The most rounds in a negotiation, which is far more than two standing rules need.
const MOST_ROUNDS: u8 = 8;

pub(super) struct Versions;

fn is_within(terms: &Terms, bound: &Terms) -> bool {
    let is_priced = bound.rates.within(terms.rates) && terms.top_rates.within(bound.top_rates);
    terms.at_once.within(bound.at_once)
        && (is_priced || terms.at_once.cpus == 0)
        && (bound.transit || !terms.transit)
        && (bound.preemptible || !terms.preemptible)
        && bound.credit.is_none_or(|most| terms.credit.is_some_and(|credit| credit <= most))
        && (bound.budget.is_none() || terms.budget.is_some())
}

fn by_rule(own: &Seen, offer: &Signed<Offer>) -> Finding {
    let (give, take) = (offer.lent_by(own.id), offer.lent_by(offer.other(own.id)));
    let rule = own.policy.federation.standing.first();
    let is_allowed = rule.is_some_and(|rule| is_within(give, &rule.give) && is_within(take, &rule.take));
    require(is_allowed, || format!("offer {} is signed by no admin and under no rule", offer.id().short()))?;
    require(offer.round <= MOST_ROUNDS, || format!("offer {} is one round too many", offer.id().short()))
}

/// Returns the highest version of each series that has been signed and not ended.
fn standing(own: &Seen, other: &Seen) -> BTreeMap<Hash, (u32, Hash)> {
    let offers = own.agreements.values().map(|agreement| &agreement.offer);
    let mut offers: Vec<_> =
        offers.filter(|offer| offer.other(own.id) == other.id && !own.has_ended(offer)).collect();
    offers.sort_by_key(|offer| (offer.version, offer.id()));
    offers.into_iter().map(|offer| (offer.series, (offer.version, offer.id()))).collect()
}

impl Checker for Versions {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let (own, Fact::Wrote(records)) = (&sites[site], fact) else { return Ok(()) };
        records.iter().try_for_each(|record| {
            let signed = match record {
                Record::Paper(Paper::Offer(offer)) if offer.signer() == own.id => offer,
                Record::Paper(Paper::Agreement(agreement)) if agreement.offer.partner == own.id => {
                    &agreement.offer
                }
                _ => return Ok(()),
            };
            if signed.invitation.is_some() || own.by_admin.contains(&signed.id()) {
                Ok(())
            } else {
                by_rule(own, signed)
            }
        })
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        for (one, other) in sites.iter().flat_map(|one| sites.iter().map(move |other| (one, other))) {
            // A site that crashed while it joined may never hear of an agreement that was over by its return.
            if one.agreements.values().any(|agreement| agreement.offer.is_between(one.id, other.id))
                && other.agreements.values().any(|agreement| agreement.offer.is_between(one.id, other.id))
            {
                let versions = (standing(one, other), standing(other, one));
                require(versions.0 == versions.1, || {
                    format!("{} and {} hold {versions:?}", one.name, other.name)
                })?;
                for (id, _) in one.papers.iter().filter(|(_, paper)| paper.other(one.id) == other.id) {
                    let is_held = other.papers.contains_key(id) || other.agreements.contains_key(id);
                    require(is_held, || {
                        format!("{} lacks paper {} of {}", other.name, id.short(), one.name)
                    })?;
                }
            } else {
                let lasts = |(_, id): &(u32, Hash)| one.agreements[id].offer.expires == Time::NEVER;
                let unknown = standing(one, other).into_values().find(lasts);
                require(unknown.is_none(), || {
                    format!("{} never hears of {unknown:?} with {}", other.name, one.name)
                })?;
            }
        }
        Ok(())
    }
}
