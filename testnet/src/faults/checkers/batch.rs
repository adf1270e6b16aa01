//! The batch system is the authority: nothing is granted for now on nodes that it has filled or while it is down, and
//! no start is firm without its reservation.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Grade, Hash, Span, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::sim::Fact;

#[derive(Default)]
pub(super) struct Batch {
    /// By site and its own clock: whether it was told that its batch system is down, and that it is full.
    told: BTreeMap<(usize, Time), (bool, bool)>,
    reserved: BTreeSet<Hash>,
}

impl Checker for Batch {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        match fact {
            Fact::Surveyed(survey, clock) => drop(
                self.told.insert((site, *clock), (survey.outage.is_some(), !survey.load.taken.is_empty())),
            ),
            // It may have other pools now, of which it has heard nothing.
            Fact::Reloaded(_) => drop(self.told.insert((site, now + host.skew), (false, false))),
            Fact::Reserved(contract) => drop(self.reserved.insert(*contract)),
            Fact::Began(proposal, _) if proposal.grade == Grade::Firm && proposal.agreement.is_some() => {
                let is_shared =
                    host.policy.pools.iter().any(|pool| pool.name == proposal.pool && pool.queue.is_some());
                let around = |id: &Hash| host.tenancies.get(id)?.proposal.within();
                let outermost = std::iter::successors(proposal.within(), around).last();
                require(!is_shared || self.reserved.contains(&outermost.unwrap_or(proposal.id())), || {
                    format!("contract {} is firm without a reservation", proposal.id().short())
                })?;
            }
            _ => {}
        }
        for contract in
            entries(fact).map(|entry| &entry.contract).filter(|contract| contract.proposal.host() == host.id)
        {
            let (at, proposal) = (contract.grant.issued, &contract.proposal);
            // What happens in the instant of a survey may have come before it.
            let last = self
                .told
                .range((site, Time(0))..=(site, at))
                .next_back()
                .filter(|((_, since), _)| *since < at);
            let (is_down, is_full) = last.map_or((false, false), |(_, state)| *state);
            require(!is_down || proposal.added() == Span::ZERO, || {
                format!("contract {} is granted while the batch system is down", contract.id().short())
            })?;
            require(
                !is_full || proposal.appointment.is_some() || proposal.start_by > proposal.permit_by,
                || format!("contract {} is granted on nodes that are taken", contract.id().short()),
            )?;
        }
        Ok(())
    }
}
