//! A federation is closed, and finds itself: a site lists only those that agreements have ever joined it to, and in
//! the end all that they still do.

use std::collections::BTreeSet;

use intertie_core::{Discovery, Record};
use intertie_protocol::{Offer, Signed, SiteId, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

pub(super) struct Members;

fn joined_to(
    start: SiteId,
    sites: &[Seen],
    counts: impl Fn(&Seen, &Signed<Offer>) -> bool,
) -> BTreeSet<SiteId> {
    let mut found = BTreeSet::from([start]);
    for own in sites.iter().cycle().take(sites.len().pow(2)) {
        if found.contains(&own.id) {
            let offers = own.agreements.values().map(|agreement| &agreement.offer);
            found.extend(offers.filter(|offer| counts(own, offer)).map(|offer| offer.other(own.id)));
        }
    }
    found
}

impl Checker for Members {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let Fact::Wrote(records) = fact else { return Ok(()) };
        records.iter().try_for_each(|record| {
            let Record::Listing(listed, Some(listing)) = record else { return Ok(()) };
            let is_joined = joined_to(sites[site].id, sites, |_, _| true).contains(listed);
            require(is_joined, || {
                format!("{} is listed without a chain of agreements", listing.certificate.name)
            })
        })
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        let discovers =
            |id| sites.iter().any(|one| one.id == id && one.policy.federation.discovery == Discovery::On);
        let lasts = |own: &Seen, offer: &Signed<Offer>| {
            let versions =
                || own.agreements.values().map(|one| &one.offer).filter(|one| one.series == offer.series);
            let is_endless = !own.has_ended(offer) && versions().all(|one| one.expires == Time::NEVER);
            is_endless && discovers(offer.signer()) && discovers(offer.partner)
        };
        for own in sites {
            let joined = joined_to(own.id, sites, lasts);
            for other in sites.iter().filter(|other| other.id != own.id && joined.contains(&other.id)) {
                require(own.members.contains(&other.id), || {
                    format!("{} never finds {}", own.name, other.name)
                })?;
            }
        }
        Ok(())
    }
}
