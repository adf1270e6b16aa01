//! No agreement, no service.

use intertie_protocol::Time;

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

pub(super) struct Agreed;

impl Checker for Agreed {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        if let Fact::Began(proposal, _) = fact {
            let home = sites.iter().find(|home| home.id == proposal.path[0]);
            let mut permits = home
                .into_iter()
                .flat_map(|home| home.entries.values())
                .flat_map(|entry| &entry.contract.permit);
            let permit = permits.find(|permit| permit.contract == proposal.id());
            return require(permit.is_some(), || {
                format!("contract {} started without its home's permit", proposal.id().short())
            });
        }
        let guests =
            entries(fact).map(|entry| &entry.contract).filter(|contract| contract.consumer() != host.id);
        for contract in guests {
            let proposal = &contract.proposal;
            let offer =
                proposal.agreement.and_then(|id| host.agreements.get(&id)).map(|agreement| &agreement.offer);
            let covered = offer.is_some_and(|offer| {
                let terms = offer.lent_by(host.id);
                offer.is_between(host.id, contract.consumer())
                    && (proposal.path.len() > 1 || terms.vos.contains(&proposal.vo))
                    && (terms.transit || proposal.path.len() + proposal.onward.len() == 1)
                    && (proposal.is_prepaid() || terms.rates.within(proposal.rates))
                    && proposal.rates.within(terms.top_rates)
                    && proposal.shape.total().within(terms.at_once)
                    && proposal.end_by() <= offer.expires
            });
            require(covered, || {
                format!("contract {} was granted, and no agreement covers it", contract.id().short())
            })?;
        }
        Ok(())
    }
}
