//! Parts never exceed their reservation: what is booked in a reservation fits its nodes and its time, and comes from
//! its holder or with its holder's sublease.

use std::collections::BTreeSet;

use intertie_core::{Entry, Stage};
use intertie_protocol::{Amount, Hash, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Sublets {
    granted: BTreeSet<Hash>,
}

fn nodes<'a>(host: &'a Seen, entry: &'a Entry) -> &'a [u32] {
    let slot = entry.booked.as_ref().or(host.tenancies.get(&entry.contract.id()).map(|own| &own.slot));
    slot.map_or(&[], |slot| &slot.nodes)
}

fn fits(host: &Seen, id: Hash) -> Finding {
    let (whole, name) = (&host.tenancies[&id], id.short());
    let parts = || host.hosted().filter(|entry| entry.contract.proposal.within() == Some(id));
    let time = |entry: &Entry| {
        let proposal = &entry.contract.proposal;
        proposal.not_before.max(entry.contract.grant.issued)..proposal.not_before + proposal.duration
    };
    for part in parts() {
        let (proposal, own) = (&part.contract.proposal, part.contract.id().short());
        let is_during = whole.proposal.not_before <= proposal.not_before && time(part).end <= whole.end();
        require(is_during && whole.stage != Stage::Over, || {
            format!("contract {own} outlasts reservation {name}")
        })?;
        let by = proposal.sublease().map_or(proposal.path[0], |sublease| sublease.signer());
        require(by == whole.proposal.path[0], || {
            format!("contract {own} is in another's reservation {name}")
        })?;
        for node in nodes(host, part) {
            let beside = parts()
                .filter(|other| nodes(host, other).contains(node) && time(other).contains(&time(part).start));
            let sum = beside.fold(Amount::ZERO, |sum, other| sum + other.contract.proposal.shape.each);
            require(whole.slot.nodes.contains(node) && sum.within(whole.proposal.shape.each), || {
                format!("contract {own} makes {sum} on node {node} of reservation {name}")
            })?;
        }
    }
    Ok(())
}

impl Checker for Sublets {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        for contract in
            entries(fact).map(|entry| &entry.contract).filter(|one| one.proposal.host() == host.id)
        {
            let proposal = &contract.proposal;
            if let Some(whole) = proposal.within().filter(|_| self.granted.insert(contract.id())) {
                require(host.tenancies.contains_key(&whole), || {
                    format!("contract {} is within nothing", contract.id().short())
                })?;
                fits(host, whole)?;
            }
            // The reservation may have been amended, or have ended.
            if host.tenancies.contains_key(&proposal.tenancy()) {
                fits(host, proposal.tenancy())?;
            }
        }
        Ok(())
    }
}
