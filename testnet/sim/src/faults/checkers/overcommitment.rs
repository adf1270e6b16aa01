//! No overcommitment: of a node, a pool or an agreement.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Entry, SiteRule, Stage};
use intertie_protocol::{Amount, Hash, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Overcommitment {
    /// For each site, what its present daemon has granted for a start now. A restart may move a booking within its window.
    granted: BTreeMap<usize, BTreeSet<Hash>>,
    known: BTreeSet<Hash>,
    launched: BTreeSet<Hash>,
    running: BTreeSet<Hash>,
}

/// Whether `entry` and those beside it fit. A resource that it does not ask for may be overdrawn from before.
pub(super) fn fits<'a>(entry: &Entry, together: impl Iterator<Item = &'a Entry>, limit: Amount) -> Finding {
    let sum = together.fold(Amount::ZERO, |sum, entry| sum + entry.contract.proposal.shape.total());
    within(entry, sum, limit)
}

fn within(entry: &Entry, sum: Amount, limit: Amount) -> Finding {
    let asked = sum.zip(entry.contract.proposal.shape.each, |sum, asked| if asked > 0 { sum } else { 0 });
    require(asked.within(limit), || {
        format!("contract {} makes {sum}, where the limit is {limit}", entry.contract.id().short())
    })
}

fn within_agreement<'a>(host: &Seen, entry: &Entry, others: impl Iterator<Item = &'a Entry>) -> Finding {
    let Some(agreement) = entry.contract.proposal.agreement.and_then(|id| host.agreements.get(&id)) else {
        return Ok(());
    };
    let versions = || {
        let all = host.agreements.values().map(|version| &version.offer);
        all.filter(|offer| {
            offer.series == agreement.offer.series && offer.other(host.id) == entry.contract.consumer()
        })
    };
    let alike =
        others.filter(|other| versions().any(|offer| other.contract.proposal.agreement == Some(offer.id())));
    // What was granted before an amendment keeps its place.
    let limit =
        versions().fold(Amount::ZERO, |most, offer| most.zip(offer.lent_by(host.id).at_once, u64::max));
    fits(entry, alike, limit).map_err(|what| format!("{what}, under its agreement"))
}

/// A simulated site has at most one rule: for the VO that spans the sites, or for all but its own.
fn within_cap(host: &Seen, entry: &Entry) -> Finding {
    let proposal = &entry.contract.proposal;
    let is_shared = proposal.group.starts_with("/atlas");
    let applies = |rule: &&SiteRule| {
        is_shared || rule.rule.vo.precision() == 0 && proposal.group != format!("/{}", host.name)
    };
    let alike = host.provided().filter(|other| {
        host.nodes_of(other).is_some_and(|nodes| !nodes.is_empty())
            && other.contract.proposal.vo == proposal.vo
    });
    let cap = host.policy.rules.iter().find(applies).map_or(Amount::UNLIMITED, |rule| rule.rule.cap);
    fits(entry, alike, cap).map_err(|what| format!("{what}, under the site's cap on its VO"))
}

fn on_nodes(host: &Seen, entry: &Entry) -> Finding {
    let name = &entry.contract.proposal.pool;
    let pool =
        host.policy.pools.iter().find(|pool| pool.name == *name).ok_or(format!("there is no pool {name}"))?;
    for node in host.nodes_of(entry).unwrap_or_default() {
        let here = |other: &&Entry| {
            other.contract.proposal.pool == *name
                && host.nodes_of(other).is_some_and(|nodes| nodes.contains(node))
        };
        // A cluster keeps its nodes beyond its contract, until it has been torn down.
        let built = host
            .tenancies
            .values()
            .filter(|one| matches!(one.stage, Stage::TearingDown(_) | Stage::HeldBack(_)));
        let built = built
            .filter(|one| one.proposal.pool == *name && one.slot.nodes.contains(node))
            .map(|one| &one.proposal);
        let all = host.provided().filter(here).map(|other| &other.contract.proposal).chain(built);
        let sum = all.fold(Amount::ZERO, |sum, other| sum + other.shape.each);
        let limit = if *node < pool.nodes { pool.node } else { Amount::ZERO };
        within(entry, sum, limit).map_err(|what| format!("{what}, on node {node}"))?;
    }
    Ok(())
}

impl Checker for Overcommitment {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        match fact {
            Fact::Started(..) | Fact::Reloaded(_) => drop(self.granted.remove(&site)),
            // A batch system's own load comes first, so a booking on the site's nodes may move back until it is launched.
            Fact::Surveyed(survey, _) if survey.load != Default::default() => {
                let stays = |entry: &Entry| entry.slot.is_some() || !entry.contract.onward.is_empty();
                self.granted.entry(site).or_default().retain(|id| host.entries.get(id).is_some_and(stays));
            }
            Fact::Finished(proposal, _) => drop(self.running.remove(&proposal.id())),
            Fact::Began(proposal, _) => {
                self.running.insert(proposal.id());
                let held =
                    host.provided().any(|entry| entry.contract.id() == proposal.id() && entry.slot.is_some());
                require(held, || {
                    format!("contract {} runs on nodes that it does not hold", proposal.id().short())
                })?;
            }
            _ => {}
        }
        for entry in host.touched(fact).filter(|entry| entry.contract.provider() == host.id) {
            let (id, proposal) = (entry.contract.id(), &entry.contract.proposal);
            if entry.contract.receipt.is_some() {
                require(!self.running.contains(&id), || {
                    format!("contract {} gave up its nodes while it runs", id.short())
                })?;
                continue;
            }
            if self.known.insert(id)
                && proposal.start_by == proposal.permit_by
                && proposal.appointment.is_none()
            {
                let granted = self.granted.entry(site).or_default();
                granted.insert(id);
                let at = entry.contract.grant.issued;
                let booked = |other: &&Entry| {
                    let from = other.contract.grant.issued.max(other.contract.proposal.not_before);
                    granted.contains(&other.contract.id())
                        && (from..from + other.contract.proposal.duration).contains(&at)
                        && other.reclaim_at.is_none()
// A site in between gives up its booking for want of a permit, and must still await the receipt.
&& (other.contract.onward.is_empty() || other.contract.permit.is_some() || at < other.contract.proposal.permit_by)
                };
                within_agreement(host, entry, host.provided().filter(booked))?;
            }
            if host.nodes_of(entry).is_some() && self.launched.insert(proposal.tenancy()) {
                within_agreement(
                    host,
                    entry,
                    host.provided().filter(|other| host.nodes_of(other).is_some()),
                )?;
                on_nodes(host, entry)?;
                within_cap(host, entry)?;
            }
        }
        Ok(())
    }
}
