//! A federation is closed, and finds itself: a site lists only those that agreements have ever joined it to, and in
//! the end all that they still do, each by its newest card. A gateway tells of no card but its own.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Discovery, Output, Record};
use intertie_protocol::{
    Gossip, Listing, Message, Offer, Prefix, Signed, SiteId, Sketch, Span, Supplied, Time,
};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

/// A card that is lost is made up for within this time, on each link that it must cross.
const FOR_EACH_LINK: Span = Span::minutes(6);

/// A message that was written before a reload may wait for the disk until so long after it.
const LONGEST_SYNC: Span = Span::seconds(5);

#[derive(Default)]
pub(super) struct Members {
    /// When each site was last seen with a config that lets it pass cards on.
    passed_on: BTreeMap<SiteId, Time>,
    /// When each card that a site has issued was made durable, and the time that it bears.
    issued: BTreeMap<SiteId, Vec<(Time, Time)>>,
    /// The time on the card that the first site holds of the second.
    held: BTreeMap<(SiteId, SiteId), Time>,
    now: Time,
}

/// Returns the sites whose cards a message holds or tells of.
fn told_of(message: &Message) -> Vec<Prefix> {
    let of = |listing: &Listing| Prefix::of(&listing.site().0);
    match message {
        Message::Cards(cards) => cards.iter().map(of).collect(),
        Message::Gossip(Gossip::News(marks)) => marks.iter().map(|mark| mark.site).collect(),
        Message::Gossip(Gossip::Compare(sectors)) => {
            let marks = sectors.iter().flat_map(|(_, sketch)| match sketch {
                Sketch::Marks(marks) => &marks[..],
                Sketch::Sums(_) => &[],
            });
            marks.map(|mark| mark.site).collect()
        }
        Message::Gossip(Gossip::Supply(answers)) => {
            let sites = answers.iter().filter_map(|answer| match answer {
                Supplied::Whole(listing) => Some(of(listing)),
                Supplied::Revised(revision) => Some(Prefix::of(&revision.site.0)),
                Supplied::Lacking(_) => None,
            });
            sites.collect()
        }
        _ => vec![],
    }
}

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
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let own = &sites[site];
        self.now = now;
        if own.policy.federation.discovery == Discovery::On {
            self.passed_on.insert(own.id, now);
        } else if let Fact::Spoke(Output::Send(_, message)) = fact
            && self.passed_on.get(&own.id).is_none_or(|last| *last + LONGEST_SYNC < now)
        {
            let is_discreet = told_of(message).iter().all(|site| *site == Prefix::of(&own.id.0));
            require(is_discreet, || "another site's card is passed on against the config".into())?;
        }
        let Fact::Wrote(records) = fact else { return Ok(()) };
        for record in *records {
            match record {
                Record::Card(card) => self.issued.entry(own.id).or_default().push((now, card.issued)),
                Record::Listing(listed, Some(listing)) => {
                    let name = &listing.certificate.name;
                    let is_joined = joined_to(own.id, sites, |_, _| true).contains(listed);
                    require(is_joined, || format!("{name} is listed without a chain of agreements"))?;
                    require(listing.verify().is_ok(), || {
                        format!("{name} is listed by a card that it never signed")
                    })?;
                    self.held.insert((own.id, *listed), listing.card.issued);
                }
                _ => {}
            }
        }
        Ok(())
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
                let has_had_time =
                    |(at, _): &&(Time, Time)| *at + FOR_EACH_LINK * (sites.len() as u64 - 1) <= self.now;
                let due = self.issued[&other.id].iter().rfind(has_had_time).map(|(_, issued)| issued);
                require(self.held.get(&(own.id, other.id)) >= due, || {
                    format!("{} keeps an old card of {}", own.name, other.name)
                })?;
            }
        }
        Ok(())
    }
}
